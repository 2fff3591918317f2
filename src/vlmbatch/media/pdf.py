"""Render the pages of a PDF with PDFium."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import IO

import pypdfium2

from vlmbatch.errors import RowError
from vlmbatch.media import images, limits
from vlmbatch.media.decoded import MinSize, Picture

_DPI = 200
_MAX_SIDE = 10_000  # pixels; a poster or a plan gets a lower resolution
_OVERSAMPLING = 2  # small print is clearer when it is rendered large and then shrunk
_PIXEL_BYTES = 16  # PDFium's bitmap and our copies
_LOCKED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
_pdfium = threading.Lock()  # PDFium is not thread-safe, even for different documents


def count_pages(file: IO[bytes]) -> int:
    with _document(file) as document:
        limits.check_page(1, len(document))
        return len(document)


def render_page(
    file: IO[bytes], number: int, min_size: MinSize | None, budget: limits.MemoryBudget
) -> Picture:
    with _document(file) as document:
        limits.check_page(number, len(document))
        document.init_forms()  # or what was typed into a form is not drawn
        with closing(document[number - 1]) as page:
            width, height = page.get_size()
            scale = min(_DPI / 72, _MAX_SIDE / max(width, height))
            size = max(1, round(width * scale)), max(1, round(height * scale))
            least = images.stored_min_size(size, 1, min_size)
            shrink = min(1, _OVERSAMPLING * max(least[0] / size[0], least[1] / size[1]))
            with budget.reserve(round(_PIXEL_BYTES * size[0] * size[1] * shrink**2)):
                # pypdfium2 rounds each side up, so aim just under the size.
                scale = min((size[0] - 0.01) / width, (size[1] - 0.01) / height) * shrink
                with closing(page.render(scale, rev_byteorder=True)) as bitmap:
                    image = bitmap.to_pil().convert("RGB")
                return replace(Picture.of(image, size), pages=len(document))


@contextmanager
def _document(file: IO[bytes]) -> Iterator[pypdfium2.PdfDocument]:
    with _pdfium:
        try:
            document = pypdfium2.PdfDocument(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code in _LOCKED:
                raise RowError("unsupported", "it is a PDF that is locked with a password") from error
            raise RowError("decode", "it is a PDF that is damaged or cut short") from error
        with closing(document):
            yield document
