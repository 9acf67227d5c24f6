"""Finding objects as boxes: decoding, the loss, average precision and pictures."""

from qcompile.tasks.detection.detector import Detector
from qcompile.tasks.detection.task import Detection

__all__ = ["Detection", "Detector"]
