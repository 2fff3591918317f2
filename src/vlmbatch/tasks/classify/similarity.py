"""Scores labels with a dual encoder, by how near a row's vector is to that of each label's words."""

import numpy as np

from vlmbatch.models.encoders import DualEncoder
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.labels import Label
from vlmbatch.tasks.phrases import PROMPTS, Phrases
from vlmbatch.tasks.scoring import spoken

_MULTI_LABEL_PROMPTS = ("{}",)  # alone, the bare words find things best, at half the cost
_HANDICAP = 0.02  # the least at which a broad label takes no more foreign photos than its own word does
# Platt scaling, from a match's logit to the log-odds that the thing is in a photo. It was fitted on COCO.
_SLOPE, _SHIFT = 0.72, 1.8


class SimilarityScorer:
    """Its logits are above 0 where a label fits, and below where it does not."""

    def __init__(self, model: DualEncoder, labels: list[Label], multi_label: bool) -> None:
        self._model, self._multi_label = model, multi_label
        self._texts = [[text for text in (spoken(label.name), label.description) if text] for label in labels]
        self._first_texts = np.cumsum([0, *map(len, self._texts)])[:-1]
        self._phrases = Phrases(model, _HANDICAP, _MULTI_LABEL_PROMPTS if multi_label else PROMPTS)

    def prepare(self) -> Work[None]:
        yield from self._phrases.prepare([text for own in self._texts for text in own], keep=True)

    def logits(self, vector: np.ndarray) -> np.ndarray:
        """Of a label's name and its description, the one that fits better counts."""
        (cosines,) = self._phrases.cosines(vector.astype(np.float32)[None])
        logits = self._model.match_logits(np.maximum.reduceat(cosines, self._first_texts).astype(np.float64))
        return _SLOPE * (logits - _SHIFT) if self._multi_label else logits
