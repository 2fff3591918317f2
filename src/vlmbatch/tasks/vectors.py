"""Gets the vectors of texts from a model's text tower, and compares vectors."""

from collections.abc import Iterable

import numpy as np

from vlmbatch.engine.requests import Request, Visual
from vlmbatch.errors import RowError
from vlmbatch.models.encoders import TwoTowers
from vlmbatch.tasks.base import Work

_TEXTS_IN_A_REQUEST = 64  # so that a long list neither holds up other rows nor delays an interrupt
_MOST_CHARACTERS = 100_000  # of one text, which then costs as much as a hundred images


def text_vectors(model: TwoTowers, texts: Iterable[str]) -> Work[np.ndarray]:
    """Gives a row of length 1 for each text. A long text gets the mean of its parts', by their length."""
    parts = [_parts(model, text) for text in texts]
    inputs, vectors = tuple(visual for own in parts for visual, _ in own), []
    for first in range(0, len(inputs), _TEXTS_IN_A_REQUEST):
        completion = yield Request([], inputs[first : first + _TEXTS_IN_A_REQUEST], ("pooled",))
        vectors += [features["pooled"] for features in completion.features]
    weights = np.array([[length] for own in parts for _, length in own], np.float32)
    return unit(np.add.reduceat(weights * vectors, np.cumsum([0, *map(len, parts)])[:-1]))


def _parts(model: TwoTowers, text: str) -> list[tuple[Visual, int]]:
    if len(text) > _MOST_CHARACTERS:
        raise RowError(
            "too_large", f"A text has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}."
        )
    return [(model.text(text), 1)] if model.reads_whole(text) else model.text_parts(text)


def kept_text_vectors(model: TwoTowers, texts: list[str]) -> Work[np.ndarray]:
    """Keeps them for later runs too, which then need neither the tokenizer nor the text tower."""
    vectors = model.kept_vectors(texts)
    if vectors is None:
        vectors = yield from text_vectors(model, texts)
        model.keep_vectors(texts, vectors)
    return vectors


def dot(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Unlike a matrix product, `einsum` starts no threads, which would slow the kernels beside it."""
    return np.einsum("id,td->it", rows, others) if len(rows) == 1 else rows @ others.T


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
