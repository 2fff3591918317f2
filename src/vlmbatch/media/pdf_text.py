"""The words that a PDF page says it holds, and where. Whether they are true is for the reader to judge."""

import ctypes
import math
import re
import unicodedata
from contextlib import closing
from typing import Any

import pypdfium2
from pypdfium2 import raw

from vlmbatch.media.decoded import Size, Word

_HYPHEN = "\x02"  # PDFium's mark for one at the end of a line, after which it puts no line break
_WORD = re.compile(f"[^ \t\r\n\xa0\u2000-\u200a\u3000{_HYPHEN}]+{_HYPHEN}?")
_AFTER_A_LETTER = re.compile(r"\S(?=(?:\r\n)?([-−]?[0-9]{1,4}))")
_RAISED = str.maketrans("0123456789-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻")
_FINE = 64  # PDFium maps points only to whole pixels


def words_of(page: pypdfium2.PdfPage, size: Size) -> list[Word]:
    """Gives them in the file's own order, in the pixels of the page as it is shown at `size`."""
    origin, right, up = (_shown(page, size, *point) for point in ((0, 0), (1000, 0), (0, 1000)))
    right, up = (right - origin) / 1000, (up - origin) / 1000
    with closing(page.get_textpage()) as layer:
        handle, matrix, box = layer.raw, raw.FS_MATRIX(), raw.FS_RECTF()
        x, y = ctypes.c_double(), ctypes.c_double()
        codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(layer.count_chars()))
        text = _with_raised_digits("".join(chr(code if code < 0x110000 else 0) for code in codes), handle)
        words = []
        for found in _WORD.finditer(text):
            first, corners = found.start(), []
            if not (drawn := raw.FPDFText_GetTextObject(handle, first)):
                continue
            for index in (first, found.end() - 1):
                raw.FPDFText_GetLooseCharBox(handle, index, box)
                corners += [a * right + b * up for a in (box.left, box.right) for b in (box.bottom, box.top)]
            raw.FPDFText_GetMatrix(handle, first, matrix)
            raw.FPDFText_GetCharOrigin(handle, first, x, y)
            base, forward = x.value * right + y.value * up, matrix.a * right + matrix.b * up
            font_size = raw.FPDFText_GetFontSize(handle, first)
            if not (
                area := abs(matrix.a * matrix.d - matrix.b * matrix.c) * abs(right) ** 2 * abs(font_size)
            ):
                continue
            em, forward = area / abs(forward), forward / abs(forward) * math.copysign(1, font_size)
            start, end, em = _baseline([(corner - base) / forward for corner in corners], em, found[0])
            letters = (
                found[0].replace(_HYPHEN, "-").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
            is_rightward = (corners[4] / forward).real > (corners[0] / forward).real
            if is_rightward and {*map(unicodedata.bidirectional, letters)} <= {"R", "AL", "NSM"}:
                letters = letters[::-1]  # PDFium puts some words of Arabic back to front
            words.append(
                Word(
                    letters,
                    origin + base + start * forward,
                    origin + base + end * forward,
                    em,
                    font=ctypes.cast(raw.FPDFTextObj_GetFont(drawn), ctypes.c_void_p).value or 0,
                    follows_space=text[first - 1] not in "\r\n",
                    is_invisible=raw.FPDFTextObj_GetTextRenderMode(drawn)
                    == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
                )
            )
    return words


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


def _shown(page: pypdfium2.PdfPage, size: Size, x: float, y: float) -> complex:
    across, down = ctypes.c_int(), ctypes.c_int()
    raw.FPDF_PageToDevice(page, 0, 0, size[0] * _FINE, size[1] * _FINE, 0, x, y, across, down)
    return complex(across.value, down.value) / _FINE
