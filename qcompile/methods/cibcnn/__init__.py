"""Channel-wise interactions for binary networks, mined by reinforcement learning."""

from qcompile.methods.cibcnn.method import CIBCNN

__all__ = ["CIBCNN"]
