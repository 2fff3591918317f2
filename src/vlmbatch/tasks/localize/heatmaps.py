"""Turns attention into a relevance map, and a map into boxes.

Attention marks only a few spots on a thing. Spreading it among patches that look alike gives the whole thing.
"""

import numpy as np
import scipy  # which imports `ndimage` only when it is used
from PIL import Image

from vlmbatch.models.grounding import Edges
from vlmbatch.tasks.localize.detections import areas, shared_areas
from vlmbatch.tasks.vectors import unit

_MOST_PATCHES = 1600
_COMPONENTS, _SMOOTHEST = 96, 32
_COLOUR_WEIGHTS = np.array([2, 4, 4])  # of Y, Cb and Cr
_DISTANCE_WEIGHT = 2**0.5
_NEIGHBOUR_SHARE = 1 / 32
_STEPS, _BLUR = 7, (0.2, 0.6, 0.2)
_LEVEL = 0.5  # each region above it is one thing
_OUTLINE_LEVELS = (0.35, 0.45, 0.55, 0.65)  # its box is the mean of those at these levels
_STRAY_SHARE = 0.02  # of a region's cells, which may lie beyond each edge of its box
_LEAST_STRENGTH = 0.2
_MOST_BOXES = 10


class PatchGraph:
    """Links each patch of one image to those that are nearest in features, colour and place."""

    def __init__(self, patches: np.ndarray, seen: Image.Image) -> None:
        """`patches` is [row, column, width], and `seen` shows the same area."""
        patches = _fewer(patches.astype(np.float32))
        self.shape = rows, columns = patches.shape[:2]
        colours = np.asarray(seen.resize((columns, rows), Image.Resampling.BOX).convert("YCbCr")) / 255
        places = np.moveaxis(np.indices(self.shape), 0, -1) / (rows * columns) ** 0.5
        parts = [_smooth_part(patches) / 2**0.5, colours * _COLOUR_WEIGHTS, places * _DISTANCE_WEIGHT]
        points = np.concatenate([part.reshape(rows * columns, -1) for part in parts], 1, dtype=np.float32)
        # Squared distance, less a term that is the same along each row.
        distances = (points**2).sum(axis=1) - 2 * points @ points.T
        count = max(1, round(len(points) * _NEIGHBOUR_SHARE))
        if len(points) > 1:
            np.fill_diagonal(distances, np.inf)
        self._nearest = np.argpartition(distances, count - 1, axis=1)[:, :count].copy()

    def spread(self, seed: np.ndarray) -> np.ndarray:
        """From a map on any grid to one on the patches'. Links count both ways."""
        rows, columns = self.shape
        values = np.asarray(
            Image.fromarray(seed.astype(np.float32)).resize((columns, rows), Image.Resampling.BOX)
        )
        values, nearest = values.ravel(), self._nearest
        links = nearest.shape[1] + np.bincount(nearest.ravel(), minlength=len(values))
        for _ in range(_STEPS):
            received = np.bincount(nearest.ravel(), np.repeat(values, nearest.shape[1]), len(values))
            values = (values[nearest].sum(axis=1) + received) / links
        return scipy.ndimage.convolve(values.reshape(self.shape), np.outer(_BLUR, _BLUR), mode="nearest")


def _fewer(patches: np.ndarray) -> np.ndarray:
    while patches.shape[0] * patches.shape[1] > _MOST_PATCHES:
        for axis in (0, 1):
            patches = np.add.reduceat(patches, range(0, patches.shape[axis], 2), axis)
    return patches


def _smooth_part(patches: np.ndarray) -> np.ndarray:
    """The directions in which neighbours differ least. A tower's last layer is mostly speckle in the rest."""
    flat = patches.reshape(-1, patches.shape[-1])
    flat = unit(flat - flat.mean(axis=0))
    whitened = _components(flat).reshape(*patches.shape[:2], -1)
    if not whitened.size:  # every patch is the same
        return np.zeros((len(flat), 1))
    steps = np.concatenate([np.diff(whitened, axis=axis).reshape(-1, whitened.shape[-1]) for axis in (0, 1)])
    roughness, directions = np.linalg.eigh(steps.T @ steps)
    scales = np.sqrt(np.maximum(roughness[:_SMOOTHEST], 1e-6))
    return unit(whitened.reshape(len(flat), -1) @ (directions[:, :_SMOOTHEST] / scales))


def _components(flat: np.ndarray) -> np.ndarray:
    """The main components, each of length 1. A random sketch finds them far sooner than a full SVD."""
    sketch = np.random.RandomState(0).standard_normal((flat.shape[1], _COMPONENTS + 16)).astype(np.float32)
    basis = np.linalg.qr(flat @ (flat.T @ (flat @ sketch)))[0]
    inner = basis.T @ flat
    variances, directions = np.linalg.eigh(inner @ inner.T)
    return basis @ directions[:, variances > 1e-5 * variances[-1]][:, -_COMPONENTS:]


def as_heat(values: np.ndarray) -> np.ndarray:
    """From 0 at the least to 1 at the most. A flat map says that the thing is everywhere. NaN becomes 0."""
    low, high = np.nanmin(values), np.nanmax(values)
    is_flat = high - low <= 1e-6 * abs(high)
    heat = np.nan_to_num(values * 0 + 1 if is_flat else values - low)
    # Models give the rim of a picture more attention than its content earns.
    down, across = ((np.arange(count) + 0.5) / count - 0.5 for count in heat.shape)
    heat = heat * (1 - down[:, None] ** 2 - across**2)
    return heat / heat.max()


def boxes_in(heat: np.ndarray) -> list[tuple[Edges, float]]:
    """Each separate region's box, and its mass as a share of the first's. `heat` is from 0 to 1."""
    labels, *levels = (scipy.ndimage.label(heat >= level)[0] for level in (_LEVEL, *_OUTLINE_LEVELS))
    masses = np.bincount(labels.ravel(), heat.ravel())[1:]
    order = [index for index in np.argsort(-masses) if masses[index] >= _LEAST_STRENGTH * masses.max()]
    regions = [labels == index + 1 for index in order[:_MOST_BOXES]]
    found: list[tuple[Edges, float]] = []
    for region, index in zip(regions, order, strict=False):
        others = np.any([other for other in regions if other is not region] or [region & False], axis=0)
        forms = [_continuing(region, others, labelled, heat) for labelled in levels]
        box = np.mean([_box(form) for form in forms], axis=0)
        if not any(shared_areas(box, np.array(better)) > areas(box) / 2 for better, _ in found):
            found.append((tuple(box.tolist()), float(masses[index] / masses.max())))
    return found


def _continuing(region: np.ndarray, others: np.ndarray, labels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """What a region becomes at another level. It stays as it is where it would vanish or join another."""
    masses = np.bincount(labels[region], heat[region])[1:]
    if not masses.any():
        return region
    form = labels == masses.argmax() + 1
    return region if (form & others).any() else form


def _box(region: np.ndarray) -> list[float]:
    """Edges in the order left, top, right, bottom."""
    spans = []
    for counts in (region.sum(axis=0), region.sum(axis=1)):
        passed = np.concatenate([[0], counts.cumsum()]) / counts.sum()
        spans.append(np.interp([_STRAY_SHARE, 1 - _STRAY_SHARE], passed, np.linspace(0, 1, len(passed))))
    return list(np.transpose(spans).ravel())
