"""The words that a PDF page says it holds, and where. Whether they are true is for the reader to judge."""

import ctypes
import itertools
import math
import re
import unicodedata
from contextlib import closing
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from vlmbatch.media.decoded import Size, Word

_HYPHEN = "\x02"  # PDFium's mark for one at the end of a line, after which it puts no line break
_WORD = re.compile(f"[^ \t\r\n\xa0\u2000-\u200a\u3000{_HYPHEN}]+{_HYPHEN}?")
_AFTER_A_LETTER = re.compile(r"\S(?=(?:\r\n)?([-−]?[0-9]{1,4}))")
_RAISED = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
_LEFTWARD = {"R", "AL", "NSM"}
_FINE = 64  # PDFium maps points only to whole pixels


class _Pen(NamedTuple):
    """How one of the page's objects writes its words."""

    forward: complex  # of length 1
    em: float
    font: int
    is_invisible: bool


def words_of(page: pypdfium2.PdfPage, size: Size, flat: pypdfium2.PdfPage | None = None) -> list[Word]:
    """Gives them in the file's own order, in the pixels of the page as it is shown at `size`.

    `flat` is a flattened copy to take them from.
    Each call to PDFium gives up the interpreter's lock, so it makes few.
    """
    origin, right, up = (shown_at(page, size, *point) for point in ((0, 0), (1000, 0), (0, 1000)))
    right, up = (right - origin) / 1000, (up - origin) / 1000
    box, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    words, pens = [], dict[int, _Pen | None]()
    with closing((flat or page).get_textpage()) as layer:
        text = _with_raised_digits(_letters(layer), handle := layer.raw)
        for found in _WORD.finditer(text):
            first, corners = found.start(), []
            if not (drawn := raw.FPDFText_GetTextObject(handle, first)):
                continue
            if (key := ctypes.addressof(drawn.contents)) not in pens:
                pens[key] = _pen(handle, first, drawn, right, up)
            if not (pen := pens[key]):
                continue
            raw.FPDFText_GetCharOrigin(handle, first, x, y)
            for index in (first, found.end() - 1):
                raw.FPDFText_GetLooseCharBox(handle, index, box)
                sides = itertools.product((box.left, box.right), (box.bottom, box.top))
                corners += [((a - x.value) * right + (b - y.value) * up) / pen.forward for a, b in sides]
            start, end, em = _baseline(corners, pen.em, found[0])
            base, letters = origin + x.value * right + y.value * up, _spelled(found[0], corners)
            ends, follows_space = (
                (base + start * pen.forward, base + end * pen.forward),
                text[first - 1] not in "\r\n",
            )
            words.append(Word(letters, *ends, em, pen.font, follows_space, pen.is_invisible))
    return words


def _letters(layer: pypdfium2.PdfTextPage) -> str:
    """Gives a letter for each index. The text as a whole may leave some out, or put a mark in their place."""

    def letter(index: int) -> str:
        return chr(code) if (code := raw.FPDFText_GetUnicode(layer.raw, index)) < 0x110000 else "\0"

    if len(text := layer.get_text_range()) != (count := layer.count_chars()):
        return "".join(map(letter, range(count)))
    return re.sub("\ufffe", lambda found: letter(found.start()), text)


def _pen(layer: Any, index: int, drawn: Any, right: complex, up: complex) -> _Pen | None:
    raw.FPDFText_GetMatrix(layer, index, matrix := raw.FS_MATRIX())
    size, forward = raw.FPDFText_GetFontSize(layer, index), matrix.a * right + matrix.b * up
    if not (area := abs((matrix.a * matrix.d - matrix.b * matrix.c) * size) * abs(right) ** 2):
        return None
    return _Pen(
        forward / abs(forward) * math.copysign(1, size),
        area / abs(forward),
        ctypes.cast(raw.FPDFTextObj_GetFont(drawn), ctypes.c_void_p).value or 0,
        raw.FPDFTextObj_GetTextRenderMode(drawn) == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
    )


def _spelled(word: str, corners: list[complex]) -> str:
    if (word := word.replace(_HYPHEN, "-")).isascii():
        return word
    word = word.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    # PDFium puts some words of Arabic back to front.
    is_reversed = corners[4].real > corners[0].real and {*map(unicodedata.bidirectional, word)} <= _LEFTWARD
    return word[::-1] if is_reversed else word


def _with_raised_digits(text: str, layer: Any) -> str:
    """Ten squared must not become 102."""
    letters, matrix, x, y = list(text), raw.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()

    def frame(index: int) -> tuple[complex, complex]:
        """Gives a letter's origin, and an em along its line."""
        raw.FPDFText_GetMatrix(layer, index, matrix)
        raw.FPDFText_GetCharOrigin(layer, index, x, y)
        return complex(x.value, y.value), complex(matrix.a, matrix.b) * raw.FPDFText_GetFontSize(layer, index)

    for found in _AFTER_A_LETTER.finditer(text):
        origin, em = frame(found.start())
        for index in range(*found.span(1)) if em else ():
            own_origin, own_em = frame(index)
            offset = (own_origin - origin) / em
            if not (0.2 < offset.imag < 0.7 and 0 < offset.real < 4 and abs(own_em) < 0.85 * abs(em)):
                break
            letters[index] = text[index].translate(_RAISED)
    return "".join(letters)


def _baseline(corners: list[complex], em: float, text: str) -> tuple[complex, complex, float]:
    """Takes the corners of a word's first and last letter, as seen from its origin along its line."""
    along, across = [corner.real for corner in corners], [corner.imag for corner in corners]
    length, height = max(along) - min(along), max(across) - min(across)
    if len(text) > 2 and height > max(3 * em, 2 * length) and length < 2 * em:  # it is written downwards
        left = min(along) + 0.2 * length
        return complex(left, min(across)), complex(left, max(across)), length
    # The size of a font that is drawn by the file itself may mean anything.
    return min(along), max(along), em if 0.3 * em < height < 8 * em else max(height, length / len(text), 1)


def shown_at(page: pypdfium2.PdfPage, size: Size, x: float, y: float) -> complex:
    across, down = ctypes.c_int(), ctypes.c_int()
    raw.FPDF_PageToDevice(page, 0, 0, size[0] * _FINE, size[1] * _FINE, 0, x, y, across, down)
    return complex(across.value, down.value) / _FINE
