"""Lays two pictures over each other, to a small fraction of a pixel."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from vlmbatch.duplicates.geometry import UNCROPPED, Placement, extent, turned, turned_back
from vlmbatch.media.decoded import Picture, Size

_EXACT = 0.06  # pixels by which the two may lie apart
_UNFILTERED = -1  # interpolation with no regard to aliasing, as OpenCV's resize has by default
_METHODS = (
    *(Image.Resampling[one] for one in ("BICUBIC", "LANCZOS", "BILINEAR", "BOX", "NEAREST")),
    _UNFILTERED,
)
_SAMPLE = 128
_PATCHES, _PATCH = 8, 21  # along each axis; the side of one


@dataclass(frozen=True, eq=False)
class Overlay:
    """`other`, resampled to the pixels of `base`. `placement` is where the base lies in it."""

    base: Picture
    other: Picture
    placement: Placement
    method: int = Image.Resampling.BICUBIC

    @cached_property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the base that both show."""
        (width, height), (left, top, right, bottom) = extent(self.base), self.placement.inverse().edges
        return _within(top, bottom, height), _within(left, right, width)

    @cached_property
    def size(self) -> Size:
        rows, columns = self.region
        return columns.stop - columns.start, rows.stop - rows.start

    @cached_property
    def colours(self) -> tuple[np.ndarray, np.ndarray]:
        """The two as YCrCb."""
        pair = np.asarray(self.base.image)[self.region], self._resampled(*self.region, self.method)
        return cv2.cvtColor(pair[0], cv2.COLOR_RGB2YCrCb), cv2.cvtColor(pair[1], cv2.COLOR_RGB2YCrCb)

    @cached_property
    def greys(self) -> tuple[np.ndarray, np.ndarray]:
        return cv2.extractChannel(self.colours[0], 0), cv2.extractChannel(self.colours[1], 0)

    @cached_property
    def is_identical(self) -> bool:
        return min(self.size) > 0 and np.array_equal(*self.colours)

    def swapped(self) -> "Overlay":
        return Overlay(self.other, self.base, self.placement.inverse())

    def refined(self) -> "Overlay":
        """Follows patches from one to the other, and fits a shift and a scale to each axis."""
        if min(self.size) < _PATCH or self.is_identical:
            return self
        one, other = (cv2.GaussianBlur(grey, (5, 5), 1) for grey in self.greys)
        points = _textured_points(one)
        if len(points) < 3:
            return self
        levels, criteria = max(0, round(math.log2(max(self.size) / 400))), (3, 10, 0.01)
        moved, found, _ = cv2.calcOpticalFlowPyrLK(
            one, other, points, None, winSize=(_PATCH, _PATCH), maxLevel=levels, criteria=criteria
        )
        if (is_found := found[:, 0] == 1).sum() < 3:
            return self
        places, shifts = points[is_found] + 0.5, (moved - points)[is_found]
        starts, lengths, ends = (self.region[1].start, self.region[0].start), extent(self.base), []
        for axis in (0, 1):
            ends.append(_shifts_at_ends((places[:, axis] + starts[axis]) / lengths[axis], shifts[:, axis]))
        if np.abs(ends).max() < _EXACT or np.abs(ends).max() > 0.05 * min(lengths):
            return self
        edges = np.array(UNCROPPED) + (np.array(ends).T / lengths).ravel()
        return replace(
            self, placement=Placement(self.placement.turn, self.placement.of(tuple(edges.tolist())))
        )

    def moved_from(self, before: "Overlay") -> float:
        """In pixels of the other picture."""
        return float(np.abs(self.box_in_other(*self.region) - before.box_in_other(*self.region)).max())

    def best_method(self) -> "Overlay":
        """Finds how the base was resized, by a sample. The same way then gives the same jagged lines."""
        if min(self.size) < _PATCH:
            return self
        rows, columns = self.detailed_patch(_SAMPLE)
        wanted = np.asarray(self.base.image.crop((columns.start, rows.start, columns.stop, rows.stop)))

        def error(method: int) -> float:
            change = cv2.subtract(wanted, self._resampled(rows, columns, method), dtype=cv2.CV_32F)
            return cv2.norm(cv2.GaussianBlur(change, (5, 5), 1))

        best = min(_METHODS, key=error)
        return self if best == self.method else replace(self, method=best)

    def detailed_patch(self, side: int) -> tuple[slice, slice]:
        """Gives the rows and columns of the base where a square of this side has the most detail."""
        step, (rows, columns) = 8, self.region
        small = np.asarray(self.base.image.reduce(step, (columns.start, rows.start, columns.stop, rows.stop)))
        height, width = min(side, self.size[1]), min(side, self.size[0])
        detail = np.abs(cv2.Laplacian(cv2.extractChannel(small, 1), cv2.CV_32F))
        sums = cv2.blur(
            detail, (max(1, width // step), max(1, height // step)), borderType=cv2.BORDER_CONSTANT
        )
        x, y = cv2.minMaxLoc(sums)[3]
        top = rows.start + min(max(0, y * step - height // 2), self.size[1] - height)
        left = columns.start + min(max(0, x * step - width // 2), self.size[0] - width)
        return slice(top, top + height), slice(left, left + width)

    def box_in_other(self, rows: slice, columns: slice) -> np.ndarray:
        width, height = extent(self.base)
        shown = columns.start / width, rows.start / height, columns.stop / width, rows.stop / height
        return np.array(self.placement.of(shown)) * (extent(self.other) * 2)

    def _resampled(self, rows: slice, columns: slice, method: int) -> np.ndarray:
        box, turn, image = self.box_in_other(rows, columns), self.placement.turn, self.other.image
        size = (columns.stop - columns.start, rows.stop - rows.start)[:: -1 if turn & 4 else 1]
        if np.abs(box - box.round()).max() < _EXACT and tuple((box[2:] - box[:2]).round()) == size:
            pixels = np.asarray(image if size == image.size else image.crop(tuple(box.round())))
        elif method == _UNFILTERED:
            scales = (box[2:] - box[:2]) / size
            warp = np.column_stack([np.diag(scales), box[:2] + scales / 2 - 0.5])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            pixels = cv2.warpAffine(
                np.asarray(image), warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
        else:
            pixels = np.asarray(image.resize(size, method, tuple(box.clip(0, image.size * 2))))
        return turned(pixels, turned_back(turn))


def _within(start: float, end: float, length: float) -> slice:
    first = max(0, math.ceil(start * length - _EXACT))
    return slice(first, max(first, math.floor(min(end, 1) * length + _EXACT)))


def _textured_points(grey: np.ndarray) -> np.ndarray:
    """Gives corners that are spread over the picture, without those on a mere line, which could slide."""
    step = max(1, round(math.sqrt(grey.size) / 200))
    small = cv2.resize(
        grey[: len(grey) // step * step], None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA
    )
    corners = cv2.goodFeaturesToTrack(small, _PATCHES**2, 0.03, math.sqrt(small.size) / (2 * _PATCHES))
    return np.empty((0, 2), np.float32) if corners is None else (corners.reshape(-1, 2) + 0.5) * step - 0.5


def _shifts_at_ends(places: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Fits a line that outliers do not pull, and that stays level if the places lie close together."""
    weights, design = np.ones(len(places)), np.column_stack([1 - places, places])
    level = 0.002 * np.array([[1, -1], [-1, 1]])
    for _ in range(5):
        ends = np.linalg.solve(design.T * weights @ design + level, design.T * weights @ shifts)
        errors = np.abs(shifts - design @ ends)
        weights = 1 / (1 + (errors / (2 * errors.mean() + 0.01)) ** 4)
    return ends
