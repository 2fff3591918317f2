"""Find the runs of text. The detector marks the core of each, and looks closer only where print is small."""

import itertools
import math

import numpy as np
from PIL import Image

from vlmbatch.ocr.networks import DETECTOR, on_all_cores
from vlmbatch.ocr.strips import Area, Strip, ground_colour, main_angle

PIXELS = 700_000  # of the first look
_LEAST_SIDE = 512  # which a long picture keeps
_STRIDE = 32  # the detector takes only multiples of it
_MARGIN = 8  # it misses print that touches the edge
_TILE_SIDE, _TILE_PIXELS, _OVERLAP = 2048, 1_100_000, 64
_MARKED = 0.3  # the probability from which a pixel is in a core
_SURE = 0.6  # and the mean probability from which a core is text
_GROWTH = 1.6  # from a core to its text, as the detector was trained
_SMALL = 11  # pixels; lower strips may be broken or run together
_MOST_ZOOM, _MOST_PIXELS = 2, 8_000_000


def find_lines(image: Image.Image, pixels: int = PIXELS) -> list[Strip]:
    """Takes one look at about so many pixels, which the time is in proportion to."""
    scale = min(1, math.sqrt(pixels / (image.width * image.height)))
    return [one for one in _detect(image, (0, 0, *image.size), scale) if one.score >= _SURE]


def find_all_lines(image: Image.Image, area: Area | None = None) -> list[Strip]:
    """Looks at the picture, or at an area of it. Which end of a strip is its start remains open."""
    whole = area or (0, 0, *image.size)
    scale = min(1, max(math.sqrt(PIXELS / _pixels(whole)), _LEAST_SIDE / _shorter_side(whole)))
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
        found = kept + [one for one in new if not any(old.contains(one) or one.contains(old) for old in kept)]
        scale = closer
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
    strips = _cores(_probabilities(canvas))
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


def _cores(probabilities: np.ndarray) -> list[Strip]:
    if not (marked := probabilities > _MARKED).any():
        return []
    from scipy import ndimage

    labels, _ = ndimage.label(marked)
    cores = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        y, x = np.nonzero(labels[rows, columns] == label)
        if len(x) >= 6:
            points = np.array([x + columns.start + 0.5, y + rows.start + 0.5])
            cores.append((points, float(probabilities[rows, columns][y, x].mean())))
    strips = [_around(points, score, _axis(points)) for points, score in cores]
    # A short word or a single letter lies as the rest of the page does.
    page = main_angle([one for one in strips if one.is_long], math.pi / 2)
    return [
        _around(points, score, page) if not one.is_long else one
        for one, (points, score) in zip(strips, cores, strict=True)
    ]


def _axis(points: np.ndarray) -> float:
    (xx, xy), (_, yy) = np.cov(points)
    return math.atan2(2 * xy, xx - yy) / 2


def _around(points: np.ndarray, score: float, angle: float) -> Strip:
    cos, sin = math.cos(angle), math.sin(angle)
    along, across = np.array([[cos, sin], [-sin, cos]]) @ points
    length, middle = float(np.ptp(along)) + 1, float(along.max() + along.min()) / 2
    level, bend = float(across.mean()), 0.0
    if length**2 > 20 * len(along):  # a long line may follow a curled page
        bend = float(np.polyfit(2 * (along - middle) / length, across, 2)[0])
    height = min(float(np.ptp(across)) + 1, 1.15 * len(along) / length)
    growth = 2 * _GROWTH * length * height / (2 * (length + height))
    x, y = middle * cos - level * sin, middle * sin + level * cos
    return Strip(x, y, length + growth, height + growth, angle, score, bend=bend * (abs(bend) > height / 4))
