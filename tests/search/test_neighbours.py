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
