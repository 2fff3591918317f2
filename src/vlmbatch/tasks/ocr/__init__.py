"""The text of each picture or page."""

from vlmbatch.tasks.ocr.task import Ocr

__all__ = ["Ocr"]
