"""Generated pictures in which the place of every thing is known."""

import math

import numpy as np
from PIL import Image, ImageDraw

from vlmbatch.media.decoded import Picture
from vlmbatch.tasks.localize.found import Edges

_SIDE = 512
_COLOURS = ("red", "blue", "green", "yellow", "black", "white")


def _around(radii: list[float]) -> list[tuple[float, float]]:
    angles = [2 * math.pi * index / len(radii) for index in range(len(radii))]
    return [(0.5 + r * math.sin(a), 0.5 - r * math.cos(a)) for r, a in zip(radii, angles, strict=True)]


_OUTLINES = {  # each within the unit square
    "circle": _around([0.5] * 90),
    "square": [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0)],
    "triangle": [(0.0, 1.0), (1.0, 1.0), (0.5, 0.0)],
    "star": _around([0.5, 0.225] * 5),
}


def scene(number: int) -> tuple[Picture, dict[str, Edges]]:
    """Four coloured shapes, one in each quarter. The same number always gives the same picture."""
    dice = np.random.RandomState(number)  # unlike numpy's newer generators, its stream never changes
    ground = dice.randint(45, 95, (6, 6, 3)) + dice.randint(40, 90, (6, 6, 1))
    image = Image.fromarray(ground.astype(np.uint8)).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pen, colours, places = ImageDraw.Draw(image), dice.permutation(len(_COLOURS)), {}
    for index, (name, outline) in enumerate(_OUTLINES.items()):
        # Each shape moves on from scene to scene, so that a head that stares at one spot scores badly.
        row, column = divmod(index ^ (3 * number) % 4, 2)
        size = dice.uniform(0.3, 0.41)
        x, y = (half / 2 + dice.uniform(0.015, 0.485 - size) for half in (column, row))
        corners = [((x + across * size) * _SIDE, (y + down * size) * _SIDE) for across, down in outline]
        pen.polygon(corners, _COLOURS[colours[index]])
        places[name] = x, y, x + size, y + size
    return Picture.of(image, image.size), places
