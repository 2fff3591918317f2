"""Decides whether a row fits a query, from those two alone."""

import numpy as np

from vlmbatch.models.encoders import DualEncoder
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.phrases import Phrases
from vlmbatch.tasks.vectors import dot, unit

# `benchmarks/search.py` says how these were chosen.
FITTING_LOGIT, FITTING_COSINE = 3.3, 0.7  # for words, and for an example
_RIVALS, _RIVALS_SHARE = 6, 0.5
_HANDICAP = 0.005
_DILUTION = 0.7  # the logit that a thing loses in the mean of frames, if only some of them show it
# A vector that `embed` made from a text is nearer to every text than any image is, so it has its own test.
_TEXT_LOGIT, _FITTING_TEXT_COSINE = 8, 0.4


class HitTest:
    """Its margins are above 0 where a vector fits a query.

    Some images, such as an empty road, are fairly near to many texts. So words are measured against the
    general words that suit the image best.
    """

    def __init__(self, model: DualEncoder, examples: np.ndarray) -> None:
        self._model, self._examples = model, examples
        self._phrases: Phrases | None = None

    def prepare(self, texts: list[str]) -> Work[None]:
        if texts:
            self._phrases = Phrases(self._model, _HANDICAP)
            yield from self._phrases.prepare(texts, keep=False)
            self._categories = yield from self._phrases.categories()

    def margins(self, vectors: np.ndarray, is_mean: np.ndarray) -> np.ndarray:
        """Gives [vector, query], with the texts first. `is_mean` marks the means of a video's frames."""
        likeness = dot(vectors, self._examples) - FITTING_COSINE
        if self._phrases is None:
            return likeness
        logits = self._model.match_logits
        rivals = logits(np.sort(dot(vectors, self._categories))[:, -_RIVALS:].mean(axis=1))
        needed = FITTING_LOGIT + _RIVALS_SHARE * rivals - _DILUTION * is_mean
        words = logits(self._phrases.cosines(vectors)) - needed[:, None]
        if (has_text := rivals > _TEXT_LOGIT).any():
            own, queries = map(self._meaning, (vectors[has_text], self._phrases.vectors))
            words[has_text] = dot(own, queries) - _FITTING_TEXT_COSINE
        return np.hstack([words, likeness])

    def _meaning(self, vectors: np.ndarray) -> np.ndarray:
        """Removes the direction that all texts share."""
        common = unit(self._categories.mean(axis=0, keepdims=True))
        return unit(vectors - dot(vectors, common) * common)
