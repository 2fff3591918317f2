"""What the media stage hands to the tasks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

Size = tuple[int, int]
Span = tuple[float, float]
# Maps the width and height of the upright original to the smallest size that the model needs.
MinSize = Callable[[int, int], Size]
BAND_PIXELS = 2**20


def bands(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Yield the top row and pixels of each band. All but the last have a multiple of `multiple` rows."""
    rows = max(1, BAND_PIXELS // (image.width * multiple)) * multiple
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


@dataclass(frozen=True, slots=True)
class Picture:
    image: Image.Image  # RGB and upright; smaller than the original where the model needs no more
    width: int  # of the upright original
    height: int
    digest: str  # of the pixels in `image`
    pages: int = 1  # in the PDF or TIFF that it comes from

    @classmethod
    def of(cls, image: Image.Image, original: Size) -> Picture:
        digest = hashlib.sha256(f"{image.width}x{image.height} of {original[0]}x{original[1]}".encode())
        for _, band in bands(image):  # `tobytes` holds two more copies of whatever it is given
            digest.update(band.tobytes())
        return cls(image, *original, digest.hexdigest())


@dataclass(frozen=True, slots=True)
class Word:
    """A word of a PDF's own text, in the pixels of its page."""

    text: str
    start: complex  # of its baseline, as x + yj
    end: complex
    em: float
    font: int  # tells the fonts of a page apart
    follows_space: bool  # and not a line break, which a raised letter also brings
    is_invisible: bool  # as the text that a scanner lays over its picture is


@dataclass(frozen=True, slots=True)
class Clip:
    """Frames sampled from a segment of video. All times are seconds from the video's first frame."""

    frames: list[Picture]
    times: list[float]
    start: float
    end: float
    duration: float  # of the whole video
    fps: float  # the video's own average frame rate, not the rate of sampling

    @classmethod
    def still(cls, picture: Picture) -> Clip:
        return cls([picture], [0.0], 0.0, 0.0, 0.0, 1.0)


@dataclass(frozen=True, slots=True)
class Sound:
    samples: np.ndarray  # float32, mono
    rate: int
    digest: str
