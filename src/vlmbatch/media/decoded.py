"""What the media stage hands to the tasks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

Size = tuple[int, int]
Span = tuple[float, float]
# From the width and height of the upright original, the least size that the model needs.
Needed = Callable[[int, int], Size]


@dataclass(frozen=True, slots=True)
class Picture:
    image: Image.Image  # RGB and upright; smaller than the original where the model needs no more
    width: int  # of the upright original
    height: int
    digest: str  # of the pixels in `image`

    @classmethod
    def of(cls, image: Image.Image, original: Size) -> Picture:
        digest = hashlib.sha256(f"{image.width}x{image.height} of {original[0]}x{original[1]}".encode())
        # In bands, because `tobytes` holds two more copies of whatever it is given.
        rows = max(1, 2**20 // image.width)
        for top in range(0, image.height, rows):
            digest.update(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
        return cls(image, *original, digest.hexdigest())


@dataclass(frozen=True, slots=True)
class Clip:
    """Frames sampled from a stretch of video. All times are seconds from the video's first frame."""

    frames: list[Picture]
    times: list[float]
    start: float
    end: float
    duration: float  # of the whole video
    fps: float  # the video's own average frame rate, not the rate of sampling


@dataclass(frozen=True, slots=True)
class Sound:
    samples: np.ndarray  # float32, mono
    rate: int
    digest: str
