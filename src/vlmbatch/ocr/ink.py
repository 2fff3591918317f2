"""Find, with no network, where a picture may have print."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from vlmbatch.ocr.strips import Area

CELL = 16  # pixels
_INKY_CELL = 10  # inked pixels
_MOST_AREAS = 8


def ink_of(image: Image.Image) -> np.ndarray:
    """Gives a map that is zero on plain ground and along a rule, and large around letters."""
    return np.abs(np.diff(np.diff(np.asarray(image.convert("L"), np.int16), axis=0), axis=1))


def within(area: Area, scale: float = 1) -> tuple[slice, slice]:
    left, top, right, bottom = (max(0, side * scale) for side in area)
    return slice(int(top), math.ceil(bottom)), slice(int(left), math.ceil(right))


def inky_cells(inked: np.ndarray) -> np.ndarray:
    return _counts(inked) >= _INKY_CELL


def sharp_areas(image: Image.Image, known: Iterable[Area]) -> list[Area]:
    """Gives the other areas with sharp marks on plain ground, as in a screenshot and hardly in a photo."""
    ink = ink_of(image)
    inked = ink > 48
    for area in known:
        inked[within(area)] = False
    if not (cells := inky_cells(inked)).any():
        return []
    return areas_of(cells & (_counts(ink <= 1) > 0.45 * CELL**2), image.size)


def areas_of(cells: np.ndarray, size: tuple[int, int], scale: float = 1) -> list[Area]:
    """Joins the cells into a few areas, with room around them, in a picture of this size."""
    if not cells.any():
        return []
    from scipy import ndimage

    for reach in (2, 4, 8, 16, max(cells.shape)):
        areas = ndimage.find_objects(ndimage.label(ndimage.maximum_filter(cells, 2 * reach + 1))[0])
        if len(areas) <= _MOST_AREAS:
            break
    unit = CELL / scale
    return [
        (x.start * unit, y.start * unit, min(size[0], x.stop * unit), min(size[1], y.stop * unit))
        for y, x in areas
    ]


def _counts(marked: np.ndarray) -> np.ndarray:
    padded = np.pad(marked, [(0, CELL - side % CELL) for side in marked.shape])
    rows = padded.view(np.uint8).reshape(-1, CELL, padded.shape[1]).sum(axis=1, dtype=np.uint8)
    return rows.reshape(len(rows), -1, CELL).sum(axis=2)
