"""Gets vectors from a model's towers."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from vlmbatch.engine.requests import Request, Visual
from vlmbatch.errors import RowError
from vlmbatch.models.encoders import TwoTowers
from vlmbatch.tasks.base import Work

_TEXTS_IN_A_REQUEST = 64  # so that a long list neither holds up other rows nor delays an interrupt
_REMEMBERED_TEXTS = 4096
_MOST_CHARACTERS = 100_000  # of one text, which then costs as much as a hundred images


def text_vectors(model: TwoTowers, texts: Iterable[str]) -> Work[np.ndarray]:
    """Gives a row of length 1 for each text. A long text gets the mean of its parts', by their length."""
    parts = [_parts(model, text) for text in texts]
    inputs, vectors = tuple(visual for own in parts for visual, _ in own), []
    for first in range(0, len(inputs), _TEXTS_IN_A_REQUEST):
        completion = yield Request([], inputs[first : first + _TEXTS_IN_A_REQUEST], ("pooled",))
        vectors += [features["pooled"] for features in completion.features]
    weights = np.array([[length] for own in parts for _, length in own], np.float32)
    sums = np.add.reduceat(weights * vectors, np.cumsum([0, *map(len, parts)])[:-1])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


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


class TextVectorCache:
    """Remembers the vectors of recent texts, for a task whose rows bring their own."""

    def __init__(self, model: TwoTowers) -> None:
        self._model, self._lock = model, threading.Lock()
        self._vectors: OrderedDict[str, np.ndarray] = OrderedDict()

    def of(self, texts: list[str]) -> Work[list[np.ndarray]]:
        with self._lock:
            known = {text: self._vectors[text] for text in texts if text in self._vectors}
        if missing := [text for text in texts if text not in known]:
            known.update(zip(missing, (yield from text_vectors(self._model, missing)), strict=True))
        with self._lock:
            for text, vector in known.items():
                self._vectors[text] = vector
                self._vectors.move_to_end(text)
            while len(self._vectors) > _REMEMBERED_TEXTS:
                self._vectors.popitem(last=False)
        return [known[text] for text in texts]
