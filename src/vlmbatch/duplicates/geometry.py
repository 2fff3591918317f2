"""Where a copy lies within its original: turned or mirrored, and cut to a box."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from PIL import Image

from vlmbatch.media.decoded import Picture

Edges = tuple[float, float, float, float]  # left, top, right and bottom, as shares of a picture's sides
UNCROPPED: Edges = (0.0, 0.0, 1.0, 1.0)


def turned(pixels: np.ndarray, turn: int) -> np.ndarray:
    """There are eight turns: bit 0 mirrors, bit 1 flips, and bit 2 then swaps the axes."""
    if turn & 3:
        pixels = cv2.flip(pixels, (1, 0, -1)[(turn & 3) - 1])
    return cv2.transpose(pixels) if turn & 4 else pixels


def turned_back(turn: int) -> int:
    return {5: 6, 6: 5}.get(turn, turn)


@dataclass(frozen=True, slots=True)
class Placement:
    """One picture, after `turn`, shows what another has within `edges`."""

    turn: int
    edges: Edges

    def inverse(self) -> Self:
        """Places the other picture in the first. Its edges lie outside if it shows more."""
        left, top, right, bottom = self.edges
        width, height, turn = right - left, bottom - top, turned_back(self.turn)
        around = -left / width, -top / height, (1 - left) / width, (1 - top) / height
        return type(self)(turn, Placement(turn, UNCROPPED).of(around))

    def of(self, own: Edges) -> Edges:
        """Gives where a box of the picture lies in the other."""
        across, down = own[::2], own[1::2]
        if self.turn & 1:
            across = (1 - across[1], 1 - across[0])
        if self.turn & 2:
            down = (1 - down[1], 1 - down[0])
        if self.turn & 4:
            across, down = down, across
        left, top, right, bottom = self.edges
        width, height = right - left, bottom - top
        return (
            left + across[0] * width,
            top + down[0] * height,
            left + across[1] * width,
            top + down[1] * height,
        )

    def shortfall(self, width: float, height: float) -> float:
        """How far it stays inside the other picture's edges, if that has this size."""
        left, top, right, bottom = self.edges
        return max(left * width, top * height, (1 - right) * width, (1 - bottom) * height)

    def overhang(self, width: float = 1, height: float = 1) -> float:
        """How far it reaches beyond the other picture, if that has this size."""
        left, top, right, bottom = self.edges
        return max(-left * width, -top * height, (right - 1) * width, (bottom - 1) * height)


def reduction(picture: Picture) -> int:
    """How many of the original's pixels lie along one that was decoded, or 0 if no whole number."""
    whole = max(1, round(picture.width / picture.image.width))
    # A reduction by a whole factor rounds the size up, so its last row and column reach beyond the picture.
    is_whole = (-(-picture.width // whole), -(-picture.height // whole)) == picture.image.size
    return whole if is_whole else 0


def extent(picture: Picture) -> tuple[float, float]:
    """The picture's size in decoded pixels, which need not be whole."""
    factor = reduction(picture)
    return (picture.width / factor, picture.height / factor) if factor else picture.image.size


def grey_of(picture: Picture, size: tuple[int, int]) -> np.ndarray:
    box = (0, 0, *extent(picture))
    return np.asarray(picture.image.convert("L").resize(size, Image.Resampling.BILINEAR, box))
