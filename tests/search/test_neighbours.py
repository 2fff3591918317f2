import numpy as np
import pyarrow as pa
import pytest

from vlmbatch.search import neighbours
from vlmbatch.search.vectors import Batch


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("least", [-1, 0.5])
def test_the_best_accepted_rows_do_not_depend_on_the_batches(least):
    rng = np.random.default_rng(0)
    vectors, queries = unit(rng.normal(size=(98, 2, 8))), unit(rng.normal(size=(3, 8)))
    batches = [
        Batch(pa.table({"id": range(at, at + 7)}), np.vstack(vectors[at : at + 7]), np.arange(0, 14, 2), None)
        for at in range(0, 98, 7)
    ]
    found = neighbours.best_matches(batches, queries, 20, lambda _, cosines: cosines >= least)
    for table, scores in zip(found, (vectors @ queries.T).max(axis=1).T, strict=True):
        assert table["id"].to_pylist() == [row for row in np.argsort(-scores)[:20] if scores[row] >= least]


@pytest.mark.parametrize("exact_rows", [10**6, 0])
def test_exact_and_approximate_search_find_the_planted_groups(monkeypatch, exact_rows):
    monkeypatch.setattr(neighbours, "EXACT_ROWS", exact_rows)
    rng = np.random.default_rng(0)
    kinds = rng.permutation(np.concatenate([np.arange(1500), rng.integers(0, 100, 300), np.zeros(60, int)]))
    vectors = unit(rng.normal(size=(1500, 64))[kinds] + 0.1 * rng.normal(size=(len(kinds), 64)))
    groups, scores = neighbours.near_groups(vectors, lambda a, b: vectors[a] @ vectors[b], 0.95)
    assert groups.tolist() == np.unique(kinds, return_index=True)[1][kinds].tolist()
    assert ((scores > 0.95) == (np.bincount(kinds)[kinds] > 1)).all()


def test_twins_of_twins_are_one_group():
    angles = np.array([0.6, 2, 0.2, 0, 0.4])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert neighbours.near_groups(vectors, lambda a, b: vectors[a] @ vectors[b], np.cos(0.21))[
        0
    ].tolist() == [0, 1, 0, 0, 0]
