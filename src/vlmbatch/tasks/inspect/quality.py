"""How sharp and how bright a picture is."""

import cv2
import numpy as np
from PIL import Image

from vlmbatch.media.decoded import Size

_PIXELS = 256 * 256  # every larger picture is measured at this size
_REBLUR = 1.5  # pixels
_TILE = 16
_SHARPEST_SHARE = 0.04  # of the tiles, as a sharp subject may be small
_FAINT = 0.1  # of the strongest tiles' edges; fainter ones may be noise, and count for less
_ROUNDING = 0.25  # what eight bits and JPEG add to the squared difference of two pixels
_GAMMA = 2.2


def measured_size(width: int, height: int) -> Size:
    scale = min(1, (_PIXELS / (width * height)) ** 0.5)
    return max(1, round(width * scale)), max(1, round(height * scale))


def measure(image: Image.Image) -> tuple[float, float]:
    """Gives the sharpness and the brightness, each from 0 to 1."""
    grey = np.asarray(image.convert("F").resize(measured_size(*image.size), Image.Resampling.BICUBIC))
    light = np.mean((grey.clip(0, 255) / 255) ** _GAMMA)
    return _sharpness(grey), float(light ** (1 / _GAMMA))


def _sharpness(grey: np.ndarray) -> float:
    """Gives the share of their steepness that edges lose to a slight blur. Those that are soft lose little.

    It is a ratio, so neither contrast nor the number of edges counts. It takes the sharpest tiles, and the
    worst of four directions, as a shaken camera leaves the edges along its way sharp.
    """
    if min(grey.shape) < 2:
        return 0.0
    own = (_edge_energy(grey) - _ROUNDING).clip(0)
    blurred = _edge_energy(cv2.GaussianBlur(grey, (0, 0), _REBLUR))
    count = max(1, round(_SHARPEST_SHARE * own.shape[1]))

    def of_best(values: np.ndarray) -> np.ndarray:
        return np.sort(values)[:, -count:].mean(1)

    strongest = of_best(own)
    floor = _FAINT * strongest[:, None] + 1e-6
    ratios = of_best(np.sqrt((own + floor) / (blurred + floor)))
    # Stripes have no edge in one direction, and are no less sharp for it.
    return max(0.0, float(1 - 1 / ratios[strongest >= 0.01 * strongest.max()].min()))


def _edge_energy(grey: np.ndarray) -> np.ndarray:
    """Gives the mean squared difference of neighbouring pixels, for each direction and tile."""
    grid = tuple(max(1, round(side / _TILE)) for side in grey.shape[::-1])
    straight = grey[:, 1:] - grey[:, :-1], grey[1:] - grey[:-1]
    diagonal = grey[1:, 1:] - grey[:-1, :-1], grey[1:, :-1] - grey[:-1, 1:]
    tiles = (cv2.resize(one * one, grid, interpolation=cv2.INTER_AREA) for one in (*straight, *diagonal))
    return np.stack([one.ravel() for one in tiles])
