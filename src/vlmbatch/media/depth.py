"""Scale arrays, and images of more than 8 bits a channel, to 8 bits."""

import numpy as np
from PIL import Image

from vlmbatch.errors import RowError
from vlmbatch.media.decoded import bands

Levels = tuple[float, float]  # the values shown as black and as white

DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_CHANNELS = (1, 2, 3, 4)


def levels_of(image: Image.Image) -> Levels:
    lows, highs = zip(*(_extremes(np.asarray(band)) for _, band in bands(image)), strict=True)
    return _levels(min(lows), max(highs), is_float=image.mode == "F")


def to_grey(image: Image.Image, levels: Levels) -> Image.Image:
    """Scale an image in a deep mode to 8 bits. A transparent value becomes alpha."""
    values = np.asarray(image)
    grey = Image.fromarray(_to_bytes(values, levels))
    if isinstance(key := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(values != key))
    return grey


def from_array(array: np.ndarray, bits: int = 16) -> Image.Image:
    """Turn an HW, HWC or CHW array into an 8-bit image. Where both layouts fit, HWC is meant.

    `bits` says how many bits its values use, and matters only below 8.
    """
    if array.dtype.kind not in "buif":
        raise RowError("unsupported", f"an array of {array.dtype} is not an image")
    shape = array.shape
    if array.ndim == 4 and shape[0] == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise RowError("unsupported", f"an array of shape {shape} is not an HW, HWC or CHW image")
    if array.dtype == bool or bits < 8:
        array = _to_bytes(array, (0, 1 if array.dtype == bool else 2**bits - 1))
    elif array.dtype != np.uint8:
        array = _to_bytes(array, _levels(*_extremes(array), is_float=array.dtype.kind == "f"))
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else (np.inf, -np.inf)


def _levels(low: float, high: float, is_float: bool) -> Levels:
    """Choose the nominal range that the values fit, or else their own range."""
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
