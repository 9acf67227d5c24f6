"""From a detector's raw outputs to boxes, their average precision, and pictures of them."""

from qcompile.detection.detector import Detector

__all__ = ["Detector"]
