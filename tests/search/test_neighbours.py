import numpy as np
import pyarrow as pa
import pytest

from vlmbatch.search import neighbours


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def test_the_best_rows_do_not_depend_on_the_batches():
    rng = np.random.default_rng(0)
    vectors, queries = unit(rng.normal(size=(100, 8))), unit(rng.normal(size=(3, 8)))
    batches = [
        (pa.table({"id": np.arange(100)[at : at + 7]}), vectors[at : at + 7]) for at in range(0, 100, 7)
    ]
    found = [table["id"].to_pylist() for table in neighbours.best_matches(batches, queries, 10)]
    assert found == np.argsort(-queries @ vectors.T)[:, :10].tolist()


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
