"""Finds pictures that show a vision tower nothing new: blank paper, and the frames of a still scene.

Each decision is made within one page or clip, so no row depends on another.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

# All are in levels of 255.
_DARKEST_PAPER = 176
_SHADING, _GRAIN = 8, 32  # how far blank paper strays from its colour: over 4 by 4 pixels, and in one
_MOST_NOISE, _NOISE_IN_THE_DARK, _NOISE_SHARE = 10, 2, 1 / 12  # of a video, where its picture is flat
_SHAKE = 0.5  # of a cell: one pixel
_EXPOSURE = 0.1  # the share by which a camera may brighten or darken the whole scene


def with_blanks_alike(tiles: Sequence[Image.Image]) -> list[Image.Image]:
    """Gives one flat tile in the place of those that have only the grain of the page's paper."""
    cells = [np.asarray(tile.reduce(4)).reshape(-1, 3).T.copy() for tile in tiles]
    ranges = np.array([(one.min(axis=1), one.max(axis=1)) for one in cells], int)
    is_flat = (ranges[:, 1] - ranges[:, 0] <= 2 * _SHADING) & (ranges[:, 0] >= _DARKEST_PAPER)
    if not (flat := np.flatnonzero(is_flat.all(axis=1)).tolist()):
        return list(tiles)
    paper = np.median([cells[index].mean(axis=1) for index in flat], axis=0).round().astype(int)
    blank = Image.new("RGB", tiles[0].size, tuple(paper.tolist()))

    def is_blank(index: int) -> bool:
        is_even = np.abs(ranges[index] - paper).max() <= _SHADING
        return bool(is_even and np.abs(np.transpose(tiles[index].getextrema()) - paper).max() <= _GRAIN)

    return [blank if index in flat and is_blank(index) else tile for index, tile in enumerate(tiles)]


def first_like_frames(frames: Sequence[np.ndarray]) -> list[int]:
    """Gives for each frame the first one since which nothing has changed anywhere, in cells of 2 by 2 pixels.

    A frame is compared with that one and not with the one before it, so a slow change adds up.
    """
    firsts: list[int] = []
    first = allowed = np.zeros(0, np.float32)
    for index, frame in enumerate(frames):
        cells = np.asarray(Image.fromarray(frame).reduce(2), np.float32)
        if cells.shape == first.shape:
            gain = np.clip((cells.mean() + 1) / (first.mean() + 1), 1 - _EXPOSURE, 1 + _EXPOSURE)
            if (np.abs(cells - gain * first) <= allowed).all():
                firsts.append(firsts[-1])
                continue
        noise = np.minimum(_NOISE_IN_THE_DARK + _NOISE_SHARE * cells, _MOST_NOISE)
        first, allowed = cells, noise + _SHAKE * _contrast(cells)
        firsts.append(index)
    return firsts


def _contrast(cells: np.ndarray) -> np.ndarray:
    """Gives the range of each cell and its eight neighbours."""
    padded, extremes = np.pad(cells, [(1, 1), (1, 1), (0, 0)], "edge"), []
    for pick in (np.maximum, np.minimum):
        down = pick(pick(padded[:-2], padded[1:-1]), padded[2:])
        extremes.append(pick(pick(down[:, :-2], down[:, 1:-1]), down[:, 2:]))
    return extremes[0] - extremes[1]
