"""From the detector's map, which marks the core of each run of text, to strips."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from vlmbatch.ocr.strips import Strip, main_angle

_MARKED = 0.3  # the probability from which a pixel is in a core
_GROWTH = 1.6  # from a core to its text, as the detector was trained
_LEAST_PIXELS = 6


class _Core(NamedTuple):
    points: np.ndarray  # [x and y, pixel]
    score: float

    def strip(self, angle: float | None = None) -> Strip:
        """It lies along its own axis, unless it is given an angle."""
        if angle is None:
            (xx, xy), (_, yy) = np.cov(self.points)
            angle = math.atan2(2 * xy, xx - yy) / 2
        along, across = _turn(angle) @ self.points
        length, middle = float(np.ptp(along)) + 1, float(along.max() + along.min()) / 2
        level, bend = float(across.mean()), 0.0
        if length**2 > 20 * len(along):  # a long line may follow a curled page
            bend = float(np.polyfit(2 * (along - middle) / length, across, 2)[0])
        height = min(float(np.ptp(across)) + 1, 1.15 * len(along) / length)
        growth = _GROWTH * length * height / (length + height)
        x, y = (_turn(-angle) @ (middle, level)).tolist()
        bend *= abs(bend) > height / 4
        return Strip(x, y, length + growth, height + growth, angle, self.score, bend=bend)


def strips_in(probabilities: np.ndarray, image: Image.Image) -> list[Strip]:
    if not (marked := probabilities > _MARKED).any():
        return []
    from scipy import ndimage

    labels, _ = ndimage.label(marked)
    cores = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        y, x = np.nonzero(labels[rows, columns] == label)
        if len(x) >= _LEAST_PIXELS:
            points = np.array([x + columns.start + 0.5, y + rows.start + 0.5])
            cores.append(_Core(points, float(probabilities[rows, columns][y, x].mean())))
    strips = [core.strip() for core in cores]
    page = main_angle([one for one in strips if one.is_long], math.pi / 2)
    gutters, found = _Gutters(strips, page, image), []
    for core, strip in zip(cores, strips, strict=True):
        parts = [(part, part.strip()) for part in gutters.parts_of(core)] or [(core, strip)]
        # A short word or a single letter lies as the rest of the page does.
        found += [one if one.is_long else part.strip(page) for part, one in parts]
    long = [one for one in found if one.is_long]
    return [one for one in found if one.is_long or not any(line.contains(one) for line in long)]


def _turn(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])


class _Gutters:
    """The detector may join lines across a narrow gutter: a blank channel just before where others start."""

    def __init__(self, strips: list[Strip], page: float, image: Image.Image) -> None:
        long = [
            one for one in strips if one.length > 6 * one.height and abs(math.cos(one.angle - page)) > 0.9
        ]
        self._page, self._image = page, image
        self._height = float(np.median([one.height for one in long] or [0]))
        x, self._levels = _turn(page) @ np.array([(one.x, one.y) for one in long]).reshape(-1, 2).T
        self._starts = x - np.array([one.length - 0.4 * one.height for one in long]) / 2

    def parts_of(self, core: _Core) -> list[_Core]:
        """Gives none for a core that crosses no gutter."""
        height, (along, across) = self._height, _turn(self._page) @ core.points
        gaps: list[tuple[float, float]] = []
        for side in (-1, 1):
            distances = side * (self._levels - across.mean()) / max(height, 1)
            near = np.sort(self._starts[(distances > 0.3) & (distances < 4)])
            near = near[(near > along.min() + 0.6 * height) & (near < along.max() + 0.6 * height)]
            for start, following in itertools.pairwise(near.tolist()):
                if following - start < 0.5 * height and not any(abs(start - end) < height for _, end in gaps):
                    level = float(across[abs(along - start).argsort()[:20]].mean())
                    gaps += self._blank(start - 0.3 * height, level + side * height)
        if not gaps:
            return []
        edges = [-math.inf, *itertools.chain(*sorted(gaps)), math.inf]
        parts = ((along > start) & (along < end) for start, end in zip(edges[::2], edges[1::2], strict=True))
        return [_Core(core.points[:, own], core.score) for own in parts if own.sum() >= _LEAST_PIXELS]

    def _blank(self, along: float, across: float) -> list[tuple[float, float]]:
        """Gives the bounds of a channel there that is three lines long and wider than a space, if any."""
        height, (x, y) = self._height, (_turn(-self._page) @ (along, across)).tolist()
        around = Strip(x, y, 4 * height, 2.6 * height, self._page).cut_from(self._image, (80, 52))
        contrast = np.ptp(np.asarray(around.convert("L")), axis=0)
        inked = [27, *(28 + np.flatnonzero(contrast[28:52] > 0.3 * contrast.max())).tolist(), 52]
        left, right = max(itertools.pairwise(inked), key=lambda pair: pair[1] - pair[0])
        return [(along + (left - 40) * height / 20, along + (right - 39) * height / 20)] * (right - left > 9)
