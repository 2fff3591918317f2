"""Render the pages of a PDF with PDFium."""

import os
import threading
import weakref
from contextlib import closing
from typing import IO

import pypdfium2

from vlmbatch.errors import RowError
from vlmbatch.media import images, limits
from vlmbatch.media.decoded import MinSize, Picture, Size, Word
from vlmbatch.media.pdf_forms import words_with_fields
from vlmbatch.media.readers import FINISHED

_DPI = 200
_MAX_SIDE = 10_000  # pixels; a poster or a plan gets a lower resolution
_OVERSAMPLING = 2  # small print is clearer when it is rendered large and then shrunk
_PIXEL_BYTES = 16  # PDFium's bitmap and our copies
_PAGE_BYTES = 2_000  # of the parsed page tree
_LOCKED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
_pdfium = threading.RLock()  # PDFium is not thread-safe, even for different documents


class Pdf:
    position = 0.0

    def __init__(self, file: IO[bytes], budget: limits.MemoryBudget) -> None:
        self._budget = budget
        with _pdfium:
            try:
                self._document = pypdfium2.PdfDocument(file)
            except pypdfium2.PdfiumError as error:
                if error.err_code in _LOCKED:
                    raise RowError("unsupported", "it is a PDF that is locked with a password") from error
                raise RowError("decode", "it is a PDF that is damaged or cut short") from error
            # pypdfium2's own finalizer would not take the lock.
            self.close = weakref.finalize(self, _close, self._document)
            self.count = len(self._document)
            limits.check_page(1, self.count)
            self._document.init_forms()  # or what was typed into a form is not drawn
        # PDFium keeps all that it has read, so a long document is opened afresh, up to 32 times.
        self._most_pages = min(self.count, max(32, self.count // 32))
        self.cost = file.seek(0, os.SEEK_END) * self._most_pages // self.count + _PAGE_BYTES * self.count
        self._rendered: set[int] = set()

    def decode(self, number: int, min_size: MinSize | None) -> Picture:
        self._rendered.add(number)
        if number == self.count or len(self._rendered) >= self._most_pages:
            self.position = FINISHED
        with _pdfium, closing(self._document[number - 1]) as page:
            width, height = page.get_size()
            size = _size_of(page)
            least = images.stored_min_size(size, 1, min_size)
            shrink = min(1, _OVERSAMPLING * max(least[0] / size[0], least[1] / size[1]))
            with self._budget.reserve(round(_PIXEL_BYTES * size[0] * size[1] * shrink**2)):
                # pypdfium2 rounds each side up, so aim just under the size.
                scale = min((size[0] - 0.01) / width, (size[1] - 0.01) / height) * shrink
                with closing(page.render(scale, rev_byteorder=True)) as bitmap:
                    return Picture.of(bitmap.to_pil().convert("RGB"), size)

    def words(self, number: int) -> list[Word]:
        with _pdfium, closing(self._document[number - 1]) as page:
            return words_with_fields(page, number - 1, _size_of(page))


def _size_of(page: pypdfium2.PdfPage) -> Size:
    width, height = page.get_size()
    scale = min(_DPI / 72, _MAX_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _close(document: pypdfium2.PdfDocument) -> None:
    with _pdfium:
        document.close()
