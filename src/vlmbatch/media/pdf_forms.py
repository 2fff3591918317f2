"""What was filled in on a PDF page, which is no part of the page's own text."""

import ctypes
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pypdfium2
from pypdfium2 import raw

from vlmbatch.media.decoded import Size, Word
from vlmbatch.media.pdf_text import shown_at, words_of

_TYPED = raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_OFF = "Off\0".encode("utf-16-le")


def words_with_fields(page: pypdfium2.PdfPage, index: int, size: Size) -> list[Word]:
    """Flattens a copy of a page that has fields or typed notes. A check box becomes a sign."""
    if not any(raw.FPDFAnnot_GetSubtype(one) in _TYPED for _, one in _annotations(page)):
        return words_of(page, size)
    with closing(pypdfium2.PdfDocument.new()) as copy:
        copy.import_pages(page.pdf, [index])
        with closing(copy[0]) as own:
            boxes = list(_take_check_boxes(own, size))
            raw.FPDFPage_Flatten(own, raw.FLAT_NORMALDISPLAY)
        with closing(copy[0]) as flat:
            words = words_of(page, size, flat)
    along = sum(word.end - word.start for word in words) or 1
    for sign, middle, em in reversed(boxes):
        step = along / abs(along) * em
        words.append(
            Word(sign, middle + step * (0.3j - 0.5), middle + step * (0.3j + 0.5), em, 0, True, False)
        )
    return words


def _take_check_boxes(page: pypdfium2.PdfPage, size: Size) -> Iterator[tuple[str, complex, float]]:
    """Gives each one's sign, middle and em. It removes them, as a tick's font may spell it as 4."""
    box, state = raw.FS_RECTF(), (ctypes.c_ushort * 4)()
    for index, one in _annotations(page):
        if raw.FPDFAnnot_GetSubtype(one) != raw.FPDF_ANNOT_WIDGET or not raw.FPDFAnnot_HasKey(one, b"AS"):
            continue
        length = raw.FPDFAnnot_GetStringValue(one, b"AS", state, len(_OFF))
        is_off = length <= 2 or (length == len(_OFF) and bytes(state) == _OFF)
        if not raw.FPDFAnnot_GetFlags(one) & _UNSEEN and raw.FPDFAnnot_GetRect(one, box):
            a, b = shown_at(page, size, box.left, box.top), shown_at(page, size, box.right, box.bottom)
            short, long = sorted((abs((b - a).real), abs((b - a).imag)))
            if long > 3 * short:  # some programs give a state to a field of text too
                continue
            yield "☐" if is_off else "☑", (a + b) / 2, 0.8 * short
        raw.FPDFPage_RemoveAnnot(page, index)


def _annotations(page: pypdfium2.PdfPage) -> Iterator[tuple[int, Any]]:
    """Gives the last first, so that each may be removed."""
    for index in reversed(range(raw.FPDFPage_GetAnnotCount(page))):
        one = raw.FPDFPage_GetAnnot(page, index)
        try:
            yield index, one
        finally:
            raw.FPDFPage_CloseAnnot(one)
