"""Turns a row into its labels' probabilities, from the labels' words, from examples, or from both."""

from typing import NamedTuple

import numpy as np

from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.models.encoders import DualEncoder
from vlmbatch.models.prompter import Prompter
from vlmbatch.options.tasks import ClassifyOptions
from vlmbatch.tasks.base import Note, Work, features_of, unit_vector
from vlmbatch.tasks.classify.choice import ChoiceScorer
from vlmbatch.tasks.classify.likelihood import LikelihoodScorer, RowContent
from vlmbatch.tasks.classify.probe import LinearProbe
from vlmbatch.tasks.classify.similarity import SimilarityScorer
from vlmbatch.tasks.labels import Label


class Evidence(NamedTuple):
    """What the model makes of one row."""

    vector: np.ndarray | None
    logits: np.ndarray | None  # of the labels' words
    is_known: np.ndarray | None = None  # for each, where some are only bounds


LabelledEvidence = tuple[Evidence, set[str]]  # of an example, with the names of its labels


class Classifier:
    def __init__(
        self, options: ClassifyOptions, model: Prompter | DualEncoder, labels: list[Label], other: str | None
    ) -> None:
        self._options, self._model, self._labels, self.other = options, model, labels, other
        # Under --multi-label, `other` only stands in for no label. Otherwise it is one more to choose from.
        self._ranks_other = other is not None and not options.multi_label
        self.names = [label.name for label in labels] + ([str(other)] if self._ranks_other else [])
        usual_min_score = 0.5 if options.multi_label else 0
        self.min_score = usual_min_score if options.min_score is None else options.min_score
        self.notes: list[Note] = []
        self._words: SimilarityScorer | LikelihoodScorer | ChoiceScorer | None = None
        self._probe: LinearProbe | None = None

    def prepare_words(self) -> Work[None]:
        if isinstance(self._model, DualEncoder):
            self._words = SimilarityScorer(self._model, self._labels, self._options.multi_label)
        elif not self._model.can_score:
            other = self.other if self._ranks_other else None
            self._words = ChoiceScorer(self._options, self._model, self._labels, other)
        else:
            self._words = LikelihoodScorer(self._options, self._model, self._labels, self._ranks_other)
        return self._words.prepare()

    def learn(self, examples: list[LabelledEvidence]) -> None:
        examples = [(evidence, names) for evidence, names in examples if evidence.vector is not None]
        truth = np.array([[name in names for name in self.names] for _, names in examples])
        if not truth.any():
            if self._words is None:
                raise UsageError(f"No labelled image of {option_name('examples')} could be read.")
            return
        # With one label, a dual encoder can still tell its examples' like from what the words or `other` get.
        has_rival = self._words or self.other or self._options.multi_label or self._options.precision
        if truth.any(axis=0).sum() < 2 and not (has_rival and isinstance(self._model, DualEncoder)):
            raise UsageError(f"{option_name('examples')} needs readable images of at least two labels.")
        vectors = np.array([evidence.vector for evidence, _ in examples])
        words = np.array([evidence.logits for evidence, _ in examples]) if self._words else None
        self._probe = LinearProbe(vectors, truth, words, self._options.multi_label)

    def evidence(self, content: RowContent) -> Work[Evidence]:
        needs_vector = content.media and (isinstance(self._model, DualEncoder) or self._options.examples)
        pooled = (yield from features_of(content.media, "pooled")) if needs_vector else []
        vector = np.array(unit_vector(np.mean(pooled, axis=0))) if pooled else None
        if isinstance(self._words, LikelihoodScorer):
            return Evidence(vector, (yield from self._words.logits(content)))
        if isinstance(self._words, ChoiceScorer):
            return Evidence(vector, *(yield from self._words.logits(content)))
        if vector is None:
            raise RowError("unsupported", "The row has no image or video to compare with the labels.")
        if self._words is None:
            return Evidence(vector, None)
        return Evidence(vector, np.append(self._words.logits(vector), [0] * self._ranks_other))

    def probabilities(self, evidence: Evidence) -> np.ndarray:
        vector, logits, _ = evidence
        if self._probe and vector is not None:
            logits = self._probe.logits(vector, logits)
        assert logits is not None
        if self._ranks_other and self._words is None:
            logits[-1] = max(logits[-1], 0)
        total = np.logaddexp(0, logits) if self._options.multi_label else np.logaddexp.reduce(logits)
        return np.exp(logits - total)
