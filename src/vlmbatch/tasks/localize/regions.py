"""From a relevance map to boxes."""

import numpy as np

from vlmbatch.tasks.localize.found import Edges

_LEVEL = 0.5  # each region above it is one thing
_OUTLINE_LEVELS = (0.35, 0.45, 0.55, 0.65)  # its box is the mean of those at these levels
_STRAY_SHARE = 0.02  # of a region's cells, which may lie beyond each edge of its box
_LEAST_STRENGTH = 0.2
_MOST_BOXES = 10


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
    labels = _labelled(heat >= _LEVEL)
    masses = np.bincount(labels.ravel(), heat.ravel())[1:]
    levels = [_labelled(heat >= level) for level in _OUTLINE_LEVELS]
    order = [index for index in np.argsort(-masses) if masses[index] >= _LEAST_STRENGTH * masses.max()]
    regions = [labels == index + 1 for index in order[:_MOST_BOXES]]
    found: list[tuple[Edges, float]] = []
    for region, index in zip(regions, order, strict=False):
        others = np.any([other for other in regions if other is not region] or [region & False], axis=0)
        forms = [_continuing(region, others, labelled, heat) for labelled in levels]
        x1, y1, x2, y2 = np.mean([_box(form) for form in forms], axis=0).tolist()
        if not any(_overlap((x1, y1, x2, y2), better) > 0.5 for better, _ in found):
            found.append(((x1, y1, x2, y2), float(masses[index] / masses.max())))
    return found


def _labelled(mask: np.ndarray) -> np.ndarray:
    """0 outside the mask, and in it a number for each region of cells that share edges."""
    labels, left = np.zeros(mask.shape, np.int64), set(map(tuple, np.argwhere(mask).tolist()))
    while left:
        region = [min(left)]
        left.remove(region[0])
        for row, column in region:  # which grows meanwhile
            beside = left & {(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)}
            left -= beside
            region += beside
        labels[tuple(zip(*region, strict=True))] = labels.max() + 1
    return labels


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


def _overlap(box: Edges, other: Edges) -> float:
    """The share of `box` that lies in `other`."""
    width = min(box[2], other[2]) - max(box[0], other[0])
    height = min(box[3], other[3]) - max(box[1], other[1])
    return max(0, width) * max(0, height) / ((box[2] - box[0]) * (box[3] - box[1]))
