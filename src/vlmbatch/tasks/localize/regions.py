"""From a coarse map of attention to boxes."""

import numpy as np

from vlmbatch.tasks.localize.found import Edges


def outline(seed: np.ndarray, patches: np.ndarray) -> tuple[np.ndarray, list[tuple[Edges, float]]]:
    """A map from 0 to 1, and boxes with their strength."""
    heat = seed / max(float(seed.max()), 1e-12)
    rows, columns = np.nonzero(heat >= 0.3 * heat.max())
    height, width = heat.shape
    box = columns.min() / width, rows.min() / height, (columns.max() + 1) / width, (rows.max() + 1) / height
    return heat, [(box, 1.0)]
