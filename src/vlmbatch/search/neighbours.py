"""Nearest neighbours among vectors of length 1. Scores are cosines."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from vlmbatch.errors import UsageError
from vlmbatch.search.vectors import Batch

Accepts = Callable[[Batch, np.ndarray], np.ndarray]  # from cosines to booleans, both [vector, query]


def best_matches(
    batches: Iterable[Batch], queries: np.ndarray, count: int, accepts: Accepts
) -> list[pa.Table]:
    """Gives each query's best rows, best first, with a `score` column. It reads the vectors once.

    A row of several vectors has the score of its best, and counts if any of them is accepted.
    """
    best: list[list[pa.Table]] = [[] for _ in queries]
    for batch in batches:
        if batch.vectors.shape[1] != queries.shape[1]:
            raise UsageError("The vectors were made by another model than the query's.")
        cosines = (batch.vectors @ queries.T).clip(-1, 1)
        passes = np.logical_or.reduceat(accepts(batch, cosines), batch.starts)
        for kept, scores, passed in zip(
            best, np.maximum.reduceat(cosines, batch.starts).T, passes.T, strict=True
        ):
            rows = np.flatnonzero(passed)
            top = rows[np.argsort(-scores[rows], kind="stable")[:count]]
            kept.append(batch.places.take(top).append_column("score", pa.array(scores[top], pa.float64())))
            kept[:] = [pa.concat_tables(kept).sort_by([("score", "descending")])[:count]]
    return [kept[0] if kept else pa.table({}) for kept in best]
