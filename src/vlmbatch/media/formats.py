"""Choose the decoder for a file. Each is imported when a file needs it."""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any

from vlmbatch.errors import RowError
from vlmbatch.media import animation, images, limits, tiff
from vlmbatch.media.decoded import MinSize, Picture, Word
from vlmbatch.media.readers import FINISHED

if TYPE_CHECKING:
    from vlmbatch.media.pdf import Pdf
    from vlmbatch.media.video import Video


def open_document(file: IO[bytes], budget: limits.MemoryBudget) -> Pdf | Tiff | None:
    """Return None for a file without pages."""
    match images.format_of(file):
        case "pdf":
            from vlmbatch.media.pdf import Pdf

            return Pdf(file, budget)
        case "tiff" if not tiff.is_raw(file):
            return Tiff(file, budget)
    return None


def open_video(file: IO[bytes], budget: limits.MemoryBudget) -> animation.Animation | Video | None:
    """Return None for a still image."""
    if images.format_of(file) not in (None, "video"):
        return None
    if images.head_of(file).startswith(b"\x89PNG"):
        from vlmbatch.media.irregular import strip_png

        file = strip_png(file)[0]
    try:
        image = images.open_image(file)
    except RowError:
        return None  # it may be irregular, and otherwise fails as a still
    if image is not None:
        return animation.Animation(file, image, budget) if animation.is_animated(image) else None
    from vlmbatch.media.video import Video

    return Video(file, budget)


def decode_still(file: IO[bytes], min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    if format := images.format_of(file):
        limits.check_bytes(file.seek(0, os.SEEK_END), limits.IMAGE_BYTES)
    if format == "jxl":
        from vlmbatch.media.jxl import decode_jxl

        return decode_jxl(file, min_size, budget)
    if format == "raw" or (format == "tiff" and tiff.may_be_raw(file)):
        from vlmbatch.media.raw import decode_raw

        if picture := decode_raw(file, min_size, budget):
            return picture
        if format == "tiff":
            tiff.require_sensor_directory(file)
        if format == "raw" or tiff.is_raw(file):
            raise RowError("unsupported", "it is a camera RAW file that LibRaw does not know")
    return images.decode_file(file, min_size, budget)


class Tiff:
    position = 0.0

    def __init__(self, file: IO[bytes], budget: limits.MemoryBudget) -> None:
        self._file, self._budget, self._offsets = file, budget, tiff.page_offsets(file)
        self.count = len(self._offsets)
        self.cost = 40 * self.count

    def decode(self, number: int, min_size: MinSize | None) -> Picture:
        if number == self.count:
            self.position = FINISHED
        page: Any = tiff.Page(self._file, self._offsets[number - 1])
        return decode_still(page, min_size, self._budget)

    def words(self, number: int) -> list[Word]:
        return []

    def close(self) -> None:
        self._offsets.clear()
