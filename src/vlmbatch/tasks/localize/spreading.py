"""Attention marks a few spots on a thing. Spreading it among patches that look alike gives the thing."""

import numpy as np
from PIL import Image

_MOST_PATCHES = 1600
_COMPONENTS, _SMOOTHEST = 96, 32
_COLOUR_WEIGHTS = np.array([2, 4, 4])  # of Y, Cb and Cr
_DISTANCE_WEIGHT = 2**0.5
_NEIGHBOUR_SHARE = 1 / 32
_STEPS = 7


class Likeness:
    """Each patch of one picture, linked to those that are nearest in features, colour and place."""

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
        return _blurred(_blurred(values.reshape(self.shape)).T).T


def _blurred(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((1, 1), (0, 0)), "edge")
    return 0.6 * values + 0.2 * (padded[:-2] + padded[2:])


def _fewer(patches: np.ndarray) -> np.ndarray:
    while patches.shape[0] * patches.shape[1] > _MOST_PATCHES:
        for axis in (0, 1):
            patches = np.add.reduceat(patches, range(0, patches.shape[axis], 2), axis)
    return patches


def _smooth_part(patches: np.ndarray) -> np.ndarray:
    """The directions in which neighbours differ least. A tower's last layer is mostly speckle in the rest."""
    flat = patches.reshape(-1, patches.shape[-1])
    flat = _unit(flat - flat.mean(axis=0))
    whitened = _components(flat).reshape(*patches.shape[:2], -1)
    if not whitened.size:  # every patch is the same
        return np.zeros((len(flat), 1))
    steps = np.concatenate([np.diff(whitened, axis=axis).reshape(-1, whitened.shape[-1]) for axis in (0, 1)])
    roughness, directions = np.linalg.eigh(steps.T @ steps)
    scales = np.sqrt(np.maximum(roughness[:_SMOOTHEST], 1e-6))
    return _unit(whitened.reshape(len(flat), -1) @ (directions[:, :_SMOOTHEST] / scales))


def _components(flat: np.ndarray) -> np.ndarray:
    """The main components, each of length 1. A random sketch finds them far sooner than a full SVD."""
    sketch = np.random.RandomState(0).standard_normal((flat.shape[1], _COMPONENTS + 16)).astype(np.float32)
    basis = np.linalg.qr(flat @ (flat.T @ (flat @ sketch)))[0]
    inner = basis.T @ flat
    variances, directions = np.linalg.eigh(inner @ inner.T)
    return basis @ directions[:, variances > 1e-5 * variances[-1]][:, -_COMPONENTS:]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
