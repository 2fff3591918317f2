"""Choose the decoder for a PDF, TIFF, JPEG XL or camera RAW file. Each is imported when a file needs it."""

import os
from dataclasses import replace
from typing import IO

from vlmbatch.errors import RowError
from vlmbatch.media import images, limits, tiff
from vlmbatch.media.decoded import MinSize, Picture


def count_pages(file: IO[bytes]) -> int | None:
    match images.format_of(file):
        case "pdf":
            from vlmbatch.media import pdf

            return pdf.count_pages(file)
        case "tiff" if not tiff.is_raw(file):
            return len(tiff.page_indices(file))
    return None


def decode_page(file: IO[bytes], page: int, min_size: MinSize | None, budget: limits.MemoryBudget) -> Picture:
    format = images.format_of(file)
    if format == "pdf":
        from vlmbatch.media.pdf import render_page

        return render_page(file, page, min_size, budget)
    limits.check_bytes(file.seek(0, os.SEEK_END), limits.IMAGE_BYTES)
    indices = tiff.page_indices(file) if format == "tiff" else [0]
    limits.check_page(page, len(indices))
    if format == "jxl":
        from vlmbatch.media.jxl import decode_jxl

        return decode_jxl(file, min_size, budget)
    if format == "raw" or tiff.may_be_raw(file):
        from vlmbatch.media.raw import decode_raw

        if picture := decode_raw(file, min_size, budget):
            return picture
        if format == "tiff":
            tiff.require_sensor_directory(file)
        if format == "raw" or tiff.is_raw(file):
            raise RowError("unsupported", "it is a camera RAW file that LibRaw does not know")
    return replace(images.decode_file(file, min_size, budget, indices[page - 1]), pages=len(indices))
