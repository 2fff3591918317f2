"""Models with an image tower, a text tower and no decoder: dual encoders, and the detectors built on them."""

from vlmbatch.models.encoders.preprocessing import CLASSES, Detector, DualEncoder, TwoTowers

__all__ = ["CLASSES", "Detector", "DualEncoder", "TwoTowers"]
