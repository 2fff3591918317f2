"""Tell at a tenth of the cost of reading whether a picture holds lines of print.

On a shrunken page the detector misses small print, and at full size it is slow. So simple arithmetic picks
the few places that look most like print, and the detector sees just those, unshrunk.
"""

import math

import numpy as np
from PIL import Image

from vlmbatch.media.decoded import Picture
from vlmbatch.ocr.detection import find_lines

_PIXELS = 550_000  # at which the print of a letter is about ten pixels high
_CELL, _CELLS, _WINDOWS = 16, 7, 3  # pixels; a window's side in cells; how many are looked at
_EDGE, _FLAT = 20, 4  # differences between neighbouring pixels
_LEAST_LIKENESS = 0.05
_LEAST_LENGTH = 9  # of all lines together, in their own heights; that is some twenty letters


def holds_print(picture: Picture) -> bool:
    """A sign with a word or two is not enough."""
    image, side = picture.image, _CELL * _CELLS
    scale = min(math.sqrt(_PIXELS / (image.width * image.height)), picture.width / image.width)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    grey = image.convert("L").resize(size, Image.Resampling.BILINEAR)
    if not (corners := _likeliest_windows(np.asarray(grey, np.int16))):
        return False
    sheet = Image.new("L", (side * len(corners), side))
    for number, (left, top) in enumerate(corners):
        sheet.paste(grey.crop((left, top, left + side, top + side)), (side * number, 0))
    lines = [one for one in find_lines(sheet.convert("RGB")) if one.is_long]
    return sum(one.length / one.height for one in lines) >= _LEAST_LENGTH


def _likeliest_windows(grey: np.ndarray) -> list[tuple[int, int]]:
    """Print has many sharp edges in both directions, and a flat ground between them."""
    rows, columns = ((side - 1) // _CELL for side in grey.shape)
    if not (rows and columns):
        return []
    grey = grey[: rows * _CELL + 1, : columns * _CELL + 1]
    across, down = np.abs(np.diff(grey[:-1], axis=1)), np.abs(np.diff(grey[:, :-1], axis=0))

    def share(marked: np.ndarray) -> np.ndarray:
        return marked.reshape(rows, _CELL, -1).sum(1).reshape(rows, columns, _CELL).sum(2) / _CELL**2

    edges = np.minimum(share(across > _EDGE), share(down > _EDGE))
    likeness = np.minimum(edges, 0.15) * np.minimum(share(np.maximum(across, down) <= _FLAT), 0.5) ** 2 * 4
    likeness = np.pad(likeness, [(0, max(0, _CELLS - rows)), (0, max(0, _CELLS - columns))])
    corners = []
    for _ in range(_WINDOWS):
        sums = np.lib.stride_tricks.sliding_window_view(likeness, (_CELLS, _CELLS)).sum((2, 3))
        row, column = map(int, np.unravel_index(sums.argmax(), sums.shape))
        if sums[row, column] < _LEAST_LIKENESS:
            break
        corners.append((column * _CELL, row * _CELL))
        likeness[row : row + _CELLS, column : column + _CELLS] = 0
    return corners
