"""Scores labels with a dual encoder, by how near a row's vector is to that of each label's words."""

import numpy as np

from vlmbatch.models.encoders import DualEncoder
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.labels import Label
from vlmbatch.tasks.scoring import spoken, without_article
from vlmbatch.tasks.vectors import kept_text_vectors

# A text's vector is the mean of these prompts'. Alone, the bare words find things best, at half the cost.
_PROMPTS, _MULTI_LABEL_PROMPTS = ("{}", "a photo of a {}"), ("{}",)
# Platt scaling, from a match's logit to the log-odds that the thing is in a photo. It was fitted on COCO.
_SLOPE, _SHIFT = 0.72, 1.8


class SimilarityScorer:
    """Its logits are above 0 where a label fits, and below where it does not."""

    def __init__(self, model: DualEncoder, labels: list[Label], multi_label: bool) -> None:
        self._model, self._multi_label = model, multi_label
        self._texts = [[text for text in (spoken(label.name), label.description) if text] for label in labels]

    def prepare(self) -> Steps[None]:
        prompts = _MULTI_LABEL_PROMPTS if self._multi_label else _PROMPTS
        texts = [without_article(text) for own in self._texts for text in own]
        vectors = yield from kept_text_vectors(
            self._model, [one.format(text) for text in texts for one in prompts]
        )
        means = vectors.reshape(len(texts), len(prompts), -1).mean(axis=1)
        self._vectors = means / np.linalg.norm(means, axis=1, keepdims=True)
        self._first_texts = np.cumsum([0, *map(len, self._texts)])[:-1]

    def logits(self, vector: np.ndarray) -> np.ndarray:
        """Of a label's name and its description, the one that fits better counts."""
        # Unlike a matrix product, this starts no threads, which would slow down the kernels' own.
        cosines = np.einsum("td,d->t", self._vectors, vector.astype(np.float32))
        logits = self._model.match_logits(np.maximum.reduceat(cosines, self._first_texts).astype(np.float64))
        return _SLOPE * (logits - _SHIFT) if self._multi_label else logits
