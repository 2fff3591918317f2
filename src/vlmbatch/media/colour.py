"""From any pixel format to the 8-bit sRGB that a viewer shows."""

import functools
import io
import itertools
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageCms

from vlmbatch.errors import RowError

Levels = tuple[float, float]  # the values shown as black and as white

_DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_CHANNELS = (1, 2, 3, 4)


def levels_of(mode: str, bands: Iterable[Image.Image]) -> Levels | None:
    """How to scale an image of more than 8 bits; None for any other."""
    if mode not in _DEEP_MODES:
        return None
    lows, highs = zip(*(_extremes(np.asarray(band)) for band in bands), strict=True)
    return _levels(min(lows), max(highs), is_float=mode == "F")


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else (np.inf, -np.inf)


def _levels(low: float, high: float, is_float: bool) -> Levels:
    """The nominal range that the values fit, or else their own."""
    if is_float:
        if low >= -0.1 and high <= 1.1:  # resampling overshoots a little
            return 0, 1
        if low >= -25 and 16 < high <= 280:
            return 0, 255
    else:
        # Sensors store 8, 10 or 12 bits in 16, which at full scale would be all but black.
        for white in (255, 1023, 4095, 65535):
            if low >= 0 and high <= white:
                return 0, white
    return (low, high) if high > low else (min(low, 0), max(high, 0))


def _to_bytes(values: np.ndarray, levels: Levels) -> np.ndarray:
    black, white = levels
    scaled: np.ndarray = values.astype(np.float64 if values.itemsize > 2 else np.float32)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.nan_to_num(scaled.clip(0, 255, out=scaled), copy=False).round(out=scaled).astype(np.uint8)


def to_plain(image: Image.Image, levels: Levels | None) -> Image.Image:
    """The same picture in a mode whose pixels can be averaged, with any transparency as alpha."""
    key = image.info.get("transparency")
    if levels:
        values = np.asarray(image)
        grey = Image.fromarray(_to_bytes(values, levels))
        if isinstance(key, int):
            grey.putalpha(Image.fromarray(values != key))
        return grey
    if image.mode in ("1", "L", "La"):
        mode = "LA" if image.has_transparency_data else "L"
    elif image.mode in ("LA", "CMYK"):
        mode = image.mode
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def to_srgb(image: Image.Image, profile: object = None) -> Image.Image:
    """A plain image through its ICC profile, and onto white. An sRGB one is returned as it is."""
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if alpha is not None:
        image = image.convert(image.mode[:-1])
    transform = _transform(profile, image.mode) if profile and isinstance(profile, bytes) else None
    if transform:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB in effect, or unusable, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        named_srgb = "srgb" in (source.profile.profile_description or "").lower()
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK":
        return transform
    steps = itertools.product(range(0, 256, 51), repeat=len(mode))
    probe = Image.frombytes(mode, (6 ** len(mode), 1), bytes(itertools.chain.from_iterable(steps)))
    change = np.abs(np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))).max()
    # The compact sRGB profiles that websites embed are coarse approximations of the curve.
    return None if change <= (16 if named_srgb else 2) else transform


def from_array(array: np.ndarray) -> Image.Image:
    """An HW, HWC or CHW array as a plain image. Where both layouts fit, HWC is meant."""
    if array.dtype.kind not in "buif":
        raise RowError("unsupported", f"an array of {array.dtype} is not an image")
    shape = array.shape
    if array.ndim == 4 and shape[0] == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise RowError("unsupported", f"an array of shape {shape} is not an HW, HWC or CHW image")
    if array.dtype != np.uint8:
        array = _to_bytes(
            array,
            (0, 1) if array.dtype == bool else _levels(*_extremes(array), is_float=array.dtype.kind == "f"),
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
