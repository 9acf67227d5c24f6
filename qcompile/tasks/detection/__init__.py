"""From a detector's raw outputs to boxes, their average precision, and pictures of them."""

from qcompile.tasks.detection.detector import Detector

__all__ = ["Detector"]
