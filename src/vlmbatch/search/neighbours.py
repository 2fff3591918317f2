"""Nearest neighbours among vectors of length 1. Scores are cosines."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from vlmbatch import machine
from vlmbatch.errors import UsageError
from vlmbatch.search.vectors import Batch

EXACT_ROWS = 20_000  # up to which comparing every pair takes a few seconds
_BLOCK_ROWS = 1024
_NEIGHBOURS = 32  # of each row; larger groups still join through them
_LEAST_COSINE = 0.75  # of a copy, however it was resized or cropped

Accepts = Callable[[Batch, np.ndarray], np.ndarray]  # from cosines to booleans, both [vector, query]
Neighbours = tuple[np.ndarray, np.ndarray]  # for each of some rows, other rows' numbers and their cosines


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


def near_groups(
    vectors: np.ndarray, score: Callable[[int, int], float], min_score: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each row the first row of its group, and its best score, which is -inf if it has no twin.

    The vectors propose pairs. `score` is given two rows' numbers and decides.
    """
    parents, best = list(range(len(vectors))), np.full(len(vectors), -np.inf)

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for row, (others, cosines) in enumerate(
        (_exact if len(vectors) <= EXACT_ROWS else _approximate)(vectors)
    ):
        is_near = (cosines >= _LEAST_COSINE) & (others != row)
        for rank, other in enumerate(others[is_near].tolist()):
            low, high = sorted((root(row), root(other)))
            # Within a group, only the nearest is scored, for the row's own `score`.
            if (low != high or rank == 0) and (found := score(row, other)) >= min_score:
                parents[high] = low
                best[[row, other]] = np.maximum(best[[row, other]], found)
    return np.array([root(row) for row in range(len(vectors))], int), best


def _exact(vectors: np.ndarray) -> Iterator[Neighbours]:
    count = min(_NEIGHBOURS, len(vectors))
    for start in range(0, len(vectors), _BLOCK_ROWS):
        cosines = vectors[start : start + _BLOCK_ROWS] @ vectors.T
        keys = np.argpartition(-cosines, count - 1)[:, :count]
        yield from _nearest_first(keys, np.take_along_axis(cosines, keys, 1))


def _approximate(vectors: np.ndarray) -> Iterator[Neighbours]:
    from usearch.index import Index

    index = Index(ndim=vectors.shape[1], metric="cos", dtype="i8")
    index.add(np.arange(len(vectors)), vectors, threads=machine.cores())
    for start in range(0, len(vectors), _BLOCK_ROWS):
        block = vectors[start : start + _BLOCK_ROWS]
        found = index.search(block, _NEIGHBOURS, threads=machine.cores())
        # Where fewer are found, the other keys are arbitrary, and at worst name a row that is not near.
        keys = np.minimum(np.atleast_2d(found.keys), len(vectors) - 1).astype(np.intp)
        yield from _nearest_first(keys, np.einsum("nd,nkd->nk", block, vectors[keys]))


def _nearest_first(keys: np.ndarray, cosines: np.ndarray) -> Iterator[Neighbours]:
    order = np.argsort(-cosines, kind="stable")
    return zip(np.take_along_axis(keys, order, 1), np.take_along_axis(cosines, order, 1), strict=True)
