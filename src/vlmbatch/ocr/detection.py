"""Find the runs of text. The detector looks closer only where print is small."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from vlmbatch.ocr.cores import strips_in
from vlmbatch.ocr.ink import sharp_areas
from vlmbatch.ocr.networks import DETECTOR, on_all_cores
from vlmbatch.ocr.strips import Area, Strip, ground_colour

PIXELS = 700_000  # of the first look
_LEAST_SIDE = 512  # which a long picture keeps
_STRIDE = 32  # the detector takes only multiples of it
_MARGIN = 8  # it misses print that touches the edge
_TILE_SIDE, _TILE_PIXELS, _OVERLAP = 2048, 1_100_000, 64
_SURE = 0.6  # the mean probability from which a core is text
_BLIND = 0.55  # the scale of a first look that may miss print
_SMALL = 11  # pixels; lower strips may be broken or run together
_MOST_ZOOM, _MOST_PIXELS = 2, 8_000_000


def find_lines(image: Image.Image, pixels: int = PIXELS) -> list[Strip]:
    """Takes one look at about so many pixels, which the time is in proportion to."""
    scale = min(1, math.sqrt(pixels / (image.width * image.height)))
    return [one for one in _detect(image, (0, 0, *image.size), scale) if one.score >= _SURE]


def find_all_lines(image: Image.Image, areas: Sequence[Area] = ()) -> list[Strip]:
    """Looks at the picture, or at these areas of it. Which end of a strip is its start remains open."""
    found: list[Strip] = []
    for area in areas or [(0, 0, *image.size)]:
        found = _with_new(found, _look_at(image, area))
    return found


def find_missed_lines(image: Image.Image, known: list[Strip]) -> list[Strip]:
    """A large screen's print may be too small to leave a trace in the first look, or only a blur."""
    if _first_scale((0, 0, *image.size)) > _BLIND:
        return []
    areas, found = sharp_areas(image, (one.bounds() for one in known)), known
    scale = min(1, math.sqrt(_MOST_PIXELS / 2 / max(1, sum(map(_pixels, areas)))))
    for area in areas:
        found = _with_new(found, [one for one in _detect(image, area, scale) if one.score >= _SURE])
    return found[len(known) :]


def _with_new(found: list[Strip], more: list[Strip]) -> list[Strip]:
    return found + [one for one in more if not any(old.contains(one) or one.contains(old) for old in found)]


def _first_scale(area: Area) -> float:
    return min(1, max(math.sqrt(PIXELS / _pixels(area)), _LEAST_SIDE / _shorter_side(area)))


def _look_at(image: Image.Image, whole: Area) -> list[Strip]:
    scale = _first_scale(whole)
    found = _detect(image, whole, scale)
    if not any(one.score >= _SURE for one in found):  # the letters may be too large for it
        found += [one for one in _detect(image, whole, scale / 4) if one.height * scale > 4 * _SMALL]
    for _ in range(2):
        small = [one for one in found if one.height * scale < _SMALL]
        bands = _bands(small, whole)
        closer = min(2 * scale, _MOST_ZOOM, math.sqrt(_MOST_PIXELS / max(1, sum(map(_pixels, bands)))))
        if not bands or closer < 1.2 * scale:
            break
        is_mostly_small = 2 * sum(one.length for one in small) > sum(one.length for one in found)
        kept = [one for one in found if one.height * scale >= _SMALL and one.score >= _SURE]
        if is_mostly_small:  # then a higher strip may be several lines
            kept = [one for one in kept if one.height * scale >= 4 * _SMALL or not _is_in(one, bands)]
        new = [one for band in bands for one in _detect(image, band, closer) if not _is_cut(one, band, whole)]
        found, scale = _with_new(kept, new), closer
    return [one for one in found if one.score >= _SURE]


def _bands(strips: list[Strip], whole: Area) -> list[Area]:
    """Gives areas around the strips, as wide as the whole, since a line may have shown only in part."""
    spans: list[list[float]] = []
    for top, bottom in sorted(
        (one.bounds()[1] - 4 * one.height, one.bounds()[3] + 4 * one.height) for one in strips
    ):
        if spans and top <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], bottom)
        else:
            spans.append([top, bottom])
    return [(whole[0], max(whole[1], top), whole[2], min(whole[3], bottom)) for top, bottom in spans]


def _is_in(strip: Strip, bands: list[Area]) -> bool:
    _, top, _, bottom = strip.bounds()
    return any(band[1] <= top and bottom <= band[3] for band in bands)


def _is_cut(strip: Strip, band: Area, whole: Area) -> bool:
    _, top, _, bottom = strip.bounds()
    return whole[1] < band[1] > top or whole[3] > band[3] < bottom


def _pixels(area: Area) -> float:
    return (area[2] - area[0]) * (area[3] - area[1])


def _shorter_side(area: Area) -> float:
    return min(area[2] - area[0], area[3] - area[1])


def _detect(image: Image.Image, area: Area, scale: float) -> list[Strip]:
    size = max(1, round((area[2] - area[0]) * scale)), max(1, round((area[3] - area[1]) * scale))
    width, height = (_rounded_up(side + 2 * _MARGIN) for side in size)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    canvas = Image.new("RGB", (width, height), ground_colour(image, area))
    canvas.paste(image.resize(size, Image.Resampling.BILINEAR, area), (left, top))
    strips = strips_in(_probabilities(canvas), canvas)
    return [one.scaled(1 / scale, area[0] - left / scale, area[1] - top / scale) for one in strips]


def _rounded_up(side: float) -> int:
    return math.ceil(side / _STRIDE) * _STRIDE


def _probabilities(canvas: Image.Image) -> np.ndarray:
    """A large picture goes in tiles, which bounds the memory. Their maps are joined, so no line is cut."""
    columns = _spans(canvas.width, _TILE_SIDE)
    rows = _spans(canvas.height, _TILE_PIXELS // columns[0][1])
    whole = np.empty((canvas.height, canvas.width), np.float32)

    def fill(tile: tuple[tuple[int, int], tuple[int, int]]) -> None:
        (left, right), (top, bottom) = tile
        x, y = max(0, left - _OVERLAP), max(0, top - _OVERLAP)
        box = x, y, min(canvas.width, right + _OVERLAP), min(canvas.height, bottom + _OVERLAP)
        whole[top:bottom, left:right] = DETECTOR(canvas.crop(box))[
            0, top - y : bottom - y, left - x : right - x
        ]

    on_all_cores(fill, list(itertools.product(columns, rows)))
    return whole


def _spans(side: int, most: int) -> list[tuple[int, int]]:
    step = _rounded_up(side / math.ceil(side / most))
    return [(start, min(side, start + step)) for start in range(0, side, step)]
