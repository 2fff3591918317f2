"""Turns a row into its labels' probabilities, from the labels' words, from examples, or from both."""

from dataclasses import dataclass

import numpy as np

from vlmbatch.engine.requests import Request
from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.models.encoders import DualEncoder
from vlmbatch.models.prompter import Prompter
from vlmbatch.options.tasks import ClassifyOptions
from vlmbatch.tasks.base import Note, RunRequest, Work, unit_vector, visuals_of
from vlmbatch.tasks.classify.likelihood import MultiLabelScorer, RowContent, SingleLabelScorer
from vlmbatch.tasks.classify.probe import LinearProbe
from vlmbatch.tasks.classify.similarity import SimilarityScorer
from vlmbatch.tasks.labels import Label

_TINY = 1e-30  # keeps the logarithm of a probability finite


@dataclass(frozen=True)
class Evidence:
    """What the model makes of one row. The logits and probabilities are those of the labels' words."""

    vector: np.ndarray | None = None
    logits: np.ndarray | None = None
    probabilities: np.ndarray | None = None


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
        self._words: SimilarityScorer | SingleLabelScorer | MultiLabelScorer | None = None
        self._presence: MultiLabelScorer | None = None
        self._probe: LinearProbe | None = None

    def prepare_words(self) -> Work[None]:
        options, model = self._options, self._model
        if isinstance(model, DualEncoder):
            self._words = SimilarityScorer(model, self._labels, options.multi_label)
            yield from self._words.prepare()
            return
        arguments = model, self._labels, options.prompt or "", options.system
        if options.multi_label:
            self._words = MultiLabelScorer(*arguments)
            yield from self._words.prepare()
            return
        self._words = SingleLabelScorer(*arguments)
        if self._ranks_other:
            self._presence = MultiLabelScorer(*arguments)
            yield from self._presence.prepare()
        yield from self._words.prepare(reads_text=options.text_column is not None)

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

    def evidence(self, content: RowContent, run: RunRequest) -> Work[Evidence]:
        vector, words = None, self._words
        if content.media and (isinstance(self._model, DualEncoder) or self._options.examples):
            completion = yield from run(Request([], visuals_of(content.media), ("pooled",)))
            if pooled := [features["pooled"] for features in completion.features if "pooled" in features]:
                vector = np.array(unit_vector(np.mean(pooled, axis=0)))
        if isinstance(words, SingleLabelScorer | MultiLabelScorer):
            probabilities = yield from words.probabilities(content, run)
            if self._presence:
                # Likelihoods only rank the labels, so the model is asked whether the best one is there.
                (fits,) = yield from self._presence.probabilities(content, run, int(probabilities.argmax()))
                probabilities = np.append(probabilities * fits, 1 - fits)
            logits = np.log(np.maximum(probabilities, _TINY))
            if self._options.multi_label:
                logits -= np.log(np.maximum(1 - probabilities, _TINY))
            return Evidence(vector, logits, probabilities)
        if vector is None:
            raise RowError("unsupported", "The row has no image or video to compare with the labels.")
        if words is None:
            return Evidence(vector)
        logits = np.append(words.logits(vector), [0] * self._ranks_other)
        return Evidence(vector, logits, self._normalised(logits))

    def probabilities(self, evidence: Evidence) -> np.ndarray:
        if self._probe is None or evidence.vector is None:
            assert evidence.probabilities is not None
            return evidence.probabilities
        logits = self._probe.logits(evidence.vector, evidence.logits)
        if self._ranks_other and self._words is None:
            logits[-1] = max(logits[-1], 0)
        return self._normalised(logits)

    def _normalised(self, logits: np.ndarray) -> np.ndarray:
        total = np.logaddexp(0, logits) if self._options.multi_label else np.logaddexp.reduce(logits)
        return np.exp(logits - total)
