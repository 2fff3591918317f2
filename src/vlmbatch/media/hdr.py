"""Convert HDR and wide-gamut signals to 8-bit sRGB."""

from typing import NamedTuple

import numpy as np

# Transfer functions and primaries go by their numbers in ITU-T H.273.
LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18
Primaries = tuple[float, ...]  # the x and y of red, green and blue
BT709 = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
BT2020 = (0.708, 0.292, 0.17, 0.797, 0.131, 0.046)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
PRIMARIES: dict[int, Primaries] = {1: BT709, 9: BT2020, 11: _P3, 12: _P3}

_D65 = (0.9505, 1.0, 1.089)
_WHITE_NITS = 203  # a sheet of paper in an HDR scene, by ITU-R BT.2408
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_KNEE = 0.7  # light below this share of white is kept as it is
_BAND_PIXELS = 2**16


class ColourSpace(NamedTuple):
    primaries: Primaries
    transfer: int = SRGB
    gamma: float | None = None  # a plain power, in place of `transfer`


def hdr_space(primaries: int, transfer: int) -> ColourSpace | None:
    """Return the colour space that these H.273 numbers name, or None if it is not HDR."""
    return ColourSpace(PRIMARIES.get(primaries, BT2020), transfer) if transfer in (PQ, HLG) else None


def to_srgb(signal: np.ndarray, white: float, space: ColourSpace) -> np.ndarray:
    """Convert HWC RGB values that run from 0 to `white`. Highlights are compressed rather than clipped."""
    matrix = np.linalg.solve(_to_xyz(BT709), _to_xyz(space.primaries)).astype(np.float32)
    peak = _peak(signal, white, space) if space.transfer in (PQ, HLG) else None
    result = np.empty(signal.shape, np.uint8)
    rows = max(1, _BAND_PIXELS // signal.shape[1])
    for top in range(0, len(signal), rows):
        values = np.nan_to_num(signal[top : top + rows].astype(np.float32) / np.float32(white))
        light = np.maximum(_to_light(values.clip(0, 1), space) @ matrix.T, 0)
        light = _compress(light, peak) if peak else np.minimum(light, 1)
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        result[top : top + rows] = encoded * 255 + 0.5
    return result


def _to_xyz(primaries: Primaries) -> np.ndarray:
    x, y = np.array(primaries[::2]), np.array(primaries[1::2])
    columns = np.stack([x, y, 1 - x - y])
    return columns * np.linalg.solve(columns, _D65)


def _to_light(values: np.ndarray, space: ColourSpace) -> np.ndarray:
    """Undo the transfer function, so that 1 is paper white. PQ and HLG follow ITU-R BT.2100."""
    if space.gamma:
        return values**space.gamma
    if space.transfer == LINEAR:
        return values
    if space.transfer == PQ:
        power = values ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return light * (10_000 / _WHITE_NITS)
    if space.transfer == HLG:
        upper = (np.exp((values - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(values <= 0.5, values**2 / 3, upper)
        luminance = scene @ _to_xyz(space.primaries)[1].astype(np.float32)
        return scene * luminance[..., None] ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def _peak(signal: np.ndarray, white: float, space: ColourSpace) -> float:
    """Find the light that is to be shown as white: the picture's brightest, apart from a few sparks."""
    step = max(1, round((signal.size / _BAND_PIXELS) ** 0.5))
    brightest = np.percentile(np.nan_to_num(signal[::step, ::step].astype(np.float32)).max(axis=2), 99.5)
    return max(1.0, float(_to_light(np.full((1, 3), np.clip(brightest / white, 0, 1)), space).max()))


def _compress(light: np.ndarray, peak: float) -> np.ndarray:
    """Bend the brightest channel above the knee so that `peak` becomes 1. The others follow, to keep hue."""
    value = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess, most = (value - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    bent = np.minimum(excess * (1 + excess / most**2) / (1 + excess), 1)  # Reinhard's curve
    return light * ((_KNEE + (1 - _KNEE) * bent) / value)[..., None]
