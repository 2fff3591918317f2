"""Tells copies from look-alikes by their pixels. Vectors cannot: two churches can be closer than a copy."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from vlmbatch.media.decoded import Clip, Picture, Sound
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.search.vectors import EmbedWithParts
from vlmbatch.tasks.base import Sample, Steps

SIDE = 32  # of a thumbnail
_EDGE_CROPS = np.linspace(0, 0.2, 9)  # the shares that a copy may have lost at each edge
_OTHER_LAYOUT = 35  # a mean difference of broad areas, in levels of 255, that saves trying any crop
_FLAT = 2.0  # the variance of detail, in levels of 255, below which an image counts as plain


class EmbedWithThumbnail(EmbedWithParts):
    """Adds a thumbnail to each vector, from the pixels that were decoded for it."""

    def columns(self, model: Preprocessor) -> list[pa.Field]:
        return [*super().columns(model), pa.field("thumbnail", pa.binary())]

    def preprocess(self, model: Preprocessor, media: Picture | Clip | Sound) -> Any:
        picture = media.frames[len(media.frames) // 2] if isinstance(media, Clip) else media
        return super().preprocess(model, media), thumbnail(picture.image) if isinstance(
            picture, Picture
        ) else None

    def work(self, sample: Sample, model: Preprocessor) -> Steps[None]:
        sample.record["thumbnail"] = sample.media[0][1] if sample.media else None
        yield from super().work(replace(sample, media=[prepared for prepared, _ in sample.media]), model)


def thumbnail(image: Image.Image) -> bytes:
    return image.resize((SIDE, SIDE), Image.Resampling.BICUBIC).tobytes()


def likeness(one: bytes, other: bytes) -> float:
    """Compares two thumbnails' detail and colour where they overlap best. Equal ones score 1."""
    if one == other:
        return 1.0
    first, second = (
        np.frombuffer(each, np.uint8).reshape(SIDE, SIDE, 3).transpose(2, 0, 1) for each in (one, other)
    )
    if np.abs(_COARSE @ (first.astype(np.float32) - second) @ _COARSE.T).mean() > _OTHER_LAYOUT:
        return 0.0
    return max(_as_crop(first, second), _as_crop(second, first))


def _as_crop(part: np.ndarray, whole: np.ndarray) -> float:
    """Scores `part` against the crop of `whole` that is most like it."""
    detail, grey = _detail(part.mean(axis=0, dtype=np.float32)), _detail(whole.mean(axis=0, dtype=np.float32))
    # Cropping rows and columns are two matrix products, so all crops are tried in two more.
    narrowed = grey @ _CROPS.transpose(0, 2, 1)
    products = _flat(_CROPS.transpose(0, 2, 1) @ detail) @ _flat(narrowed).T
    energies = _CROP_SQUARES @ _flat(narrowed @ narrowed.transpose(0, 2, 1)).T
    rows, columns = np.unravel_index((products / np.sqrt(np.abs(energies) + 1)).argmax(), products.shape)
    crop = _CROPS[rows] @ whole @ _CROPS[columns].T
    a, b = _detail(part.astype(np.float32)), _detail(crop)
    structure = (2 * (a * b).mean() + _FLAT) / ((a * a).mean() + (b * b).mean() + _FLAT)
    return float(structure - np.abs(_WIDE @ (part - crop) @ _WIDE.T).mean() / 255)


def _flat(matrices: np.ndarray) -> np.ndarray:
    return matrices.reshape(len(matrices), -1)


def _detail(pixels: np.ndarray) -> np.ndarray:
    """Leaves out the finest grain, which resampling changes, and the broad layout, which photos share."""
    return _NARROW @ pixels @ _NARROW.T - _WIDE @ pixels @ _WIDE.T


def _sampling(start: float, end: float, blur: float) -> np.ndarray:
    """Gives the matrix that stretches a part of an axis over the whole, with a Gaussian blur in pixels."""
    centres = np.arange(SIDE) + 0.5
    places = start * SIDE + centres * (end - start)
    weights = np.exp(-0.5 * ((places[:, None] - centres) / blur) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


_NARROW, _WIDE = _sampling(0, 1, 0.8), _sampling(0, 1, 2.5)
_COARSE = _sampling(0, 1, 6)[4::8]
_CROPS = np.array([_sampling(start, 1 - end, 0.4) for start, end in itertools.product(_EDGE_CROPS, repeat=2)])
_CROP_SQUARES = _flat(_CROPS.transpose(0, 2, 1) @ _CROPS)
