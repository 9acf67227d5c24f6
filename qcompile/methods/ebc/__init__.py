"""Enhanced Bayesian compression: codewords as reinforcement-learning agents."""

from qcompile.methods.ebc.method import EBC

__all__ = ["EBC"]
