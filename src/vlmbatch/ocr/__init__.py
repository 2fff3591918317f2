"""Read the text in a picture or a page, in reading order. It needs no vision-language model."""

from vlmbatch.ocr.detection import find_lines
from vlmbatch.ocr.glance import holds_print
from vlmbatch.ocr.reader import Reading, min_size, read, read_picture

__all__ = ["Reading", "find_lines", "holds_print", "min_size", "read", "read_picture"]
