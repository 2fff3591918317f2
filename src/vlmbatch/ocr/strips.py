"""Where a run of text lies in a picture."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

Area = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True, slots=True)
class Strip:
    """A rectangle at any angle, in pixels."""

    x: float  # of its centre
    y: float
    length: float
    height: float  # with some room above and below the letters
    angle: float  # of the direction of reading, in radians clockwise from the right
    score: float = 1.0
    text: str = ""
    bend: float = 0.0  # how far its ends lie below its middle
    lost: int = 0  # letters of its print that its text is known to lack

    @property
    def is_long(self) -> bool:
        """Only then does its shape show its direction."""
        return self.length >= 2 * self.height

    def point(self, along: float, across: float) -> tuple[float, float]:
        """Takes distances from the centre."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        across += self.bend * ((2 * along / self.length) ** 2 - 1 / 3)
        return self.x + along * cos - across * sin, self.y + along * sin + across * cos

    def bounds(self) -> Area:
        cos, sin, height = abs(math.cos(self.angle)), abs(math.sin(self.angle)), self.height + abs(self.bend)
        wide, high = (self.length * cos + height * sin) / 2, (self.length * sin + height * cos) / 2
        return self.x - wide, self.y - high, self.x + wide, self.y + high

    def contains(self, other: "Strip") -> bool:
        """Tells whether the other's centre is in it."""
        cos, sin, x, y = math.cos(self.angle), math.sin(self.angle), other.x - self.x, other.y - self.y
        return abs(x * cos + y * sin) <= self.length / 2 and abs(y * cos - x * sin) <= self.height / 2

    def turned(self, quarters: int) -> "Strip":
        """Gives the same rectangle, read in another direction."""
        length, height = (self.height, self.length) if quarters % 2 else (self.length, self.height)
        bend = 0.0 if quarters % 2 else self.bend * (1 - quarters % 4)
        return replace(
            self, length=length, height=height, angle=self.angle + quarters * math.pi / 2, bend=bend
        )

    def scaled(self, scale: float, left: float = 0, top: float = 0) -> "Strip":
        x, y, length, height, bend = (
            scale * n for n in (self.x, self.y, self.length, self.height, self.bend)
        )
        return replace(self, x=left + x, y=top + y, length=length, height=height, bend=bend)

    def cut_from(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Gives its pixels, upright and straight."""
        factor = max(1, round(self.height / size[1]))  # a transform does not smooth what it shrinks
        width, height = size[0] * factor, size[1] * factor
        edges = np.linspace(0, width, 9 if self.bend else 2).round().astype(int).tolist()
        mesh = []
        for left, right in itertools.pairwise(edges):
            corners = (left, -0.5), (left, 0.5), (right, 0.5), (right, -0.5)
            points = (self.point((x / width - 0.5) * self.length, y * self.height) for x, y in corners)
            mesh.append(((left, 0, right, height), [value for point in points for value in point]))
        # Black beyond the picture's edge would be read as a letter.
        fill = None if self._is_within(image) else ground_colour(image, self.bounds())
        cut = image.transform(
            (width, height), Image.Transform.MESH, mesh, Image.Resampling.BILINEAR, fillcolor=fill
        )
        return cut.reduce(factor) if factor > 1 else cut

    def _is_within(self, image: Image.Image) -> bool:
        left, top, right, bottom = self.bounds()
        return left >= 0 and top >= 0 and right <= image.width and bottom <= image.height


def ground_colour(image: Image.Image, area: Area) -> tuple[int, ...]:
    left, top = min(max(0, area[0]), image.width - 1), min(max(0, area[1]), image.height - 1)
    box = left, top, min(max(left + 1, area[2]), image.width), min(max(top + 1, area[3]), image.height)
    samples = np.asarray(image.resize((16, 16), Image.Resampling.NEAREST, box))
    return tuple(np.median(samples, axis=(0, 1)).astype(int).tolist())


def main_angle(strips: Sequence[Strip], period: float = 2 * math.pi) -> float:
    """Gives the direction of most of the text. Angles that differ by `period` count as one."""
    long = [one for one in strips if one.is_long] or strips
    if not long:
        return 0.0
    angles, weights = np.array([(one.angle, one.length) for one in long]).T
    offsets = (angles[None] - angles[:, None][:: len(long) // 200 + 1] + period / 2) % period - period / 2
    best = int(((abs(offsets) < 0.2) @ weights).argmax())
    order = np.argsort(offsets[best])
    shares = np.cumsum((weights * (abs(offsets[best]) < 0.2))[order])
    angle = angles[order[np.searchsorted(shares, shares[-1] / 2)]]
    return float((angle + period / 2) % period - period / 2)
