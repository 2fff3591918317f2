"""The task: it settles the labels, teaches the classifier its examples, and fills a row's columns."""

import hashlib
from contextlib import closing
from logging import INFO, WARNING
from typing import Any

import numpy as np
import pyarrow as pa

from vlmbatch.errors import RowError, UsageError, VlmbatchError, option_name
from vlmbatch.media import MediaLoader
from vlmbatch.models.encoders import DualEncoder
from vlmbatch.models.prompter import PreparedMedia, Preprocessor, Prompter
from vlmbatch.options import MediaOptions
from vlmbatch.options.run import Purpose
from vlmbatch.options.tasks import ClassifyOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.results.terminal import counted
from vlmbatch.tasks.accuracy import label_key
from vlmbatch.tasks.base import Note, Sample, Task, Work
from vlmbatch.tasks.classify.classifier import Classifier, Evidence, LabelledEvidence
from vlmbatch.tasks.classify.examples import read_examples
from vlmbatch.tasks.classify.likelihood import RowContent
from vlmbatch.tasks.classify.precision import find_promise, rows_to_learn_from
from vlmbatch.tasks.labels import OTHER_LABEL, Label, as_labels
from vlmbatch.tasks.templates import cell_text, named_cells

LabelModel = Prompter | DualEncoder
_SCORES = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())]))


class Classify(ClassifyOptions, Task[LabelModel, PreparedMedia, Classifier]):
    name = "classify"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_options()
        self._given = [] if self.labels is None else as_labels(self.labels, self.encoding)
        self._examples = {}
        if self.examples:
            self._examples = read_examples(self.examples, self.multi_label, self.encoding)
        known = {label_key(label.name) for label in self._given}
        named = {key: name for one in self._examples.values() for key, name in one.labels.items()}
        self._added = sorted(Label(name) for key, name in named.items() if key not in known)
        self._are_examples_checked = all(example.is_checked for example in self._examples.values())
        labels = self._labels_besides(self.other)
        if not labels:
            raise UsageError("There are no labels to choose from.")
        if len(labels) == 1 and not self.multi_label and self.other is None:
            advice = f"give two or more, or add {option_name('multi_label')} or {option_name('other')}"
            raise UsageError(f"One label would always win; {advice}.")
        if self.precision and not self._are_examples_checked:
            advice = "accept or correct some of its rows with `vlmbatch review`"
            raise UsageError(f"{self.examples} has only a model's own labels; {advice}.")

    def settings(self) -> dict[str, Any]:
        examples = ascii([(digest, sorted(one.labels.values())) for digest, one in self._examples.items()])
        return super().settings() | {
            "labels": [label.name for label in self._given] or None,
            "descriptions": {label.name: label.description for label in self._given if label.description},
            "examples": hashlib.sha256(examples.encode()).hexdigest()[:16] if self._examples else None,
        }

    @property
    def why_local(self) -> str | None:
        return option_name("examples") if self.examples else super().why_local

    @property
    def capabilities(self) -> tuple[type[Preprocessor], ...]:
        reads_text = any(text is not None for text in (self.prompt, self.system, self.text_column))
        return (Prompter,) if reads_text else (DualEncoder, Prompter)

    def default_model(self, on_gpu: bool) -> Purpose:
        return "dual_encoder" if DualEncoder in self.capabilities else "answering"

    def kind(self, is_named: bool) -> Kind:
        return KINDS["labels" if self.multi_label else "label"]

    def columns(self, model: LabelModel | None) -> list[pa.Field]:
        if self.min_score and isinstance(model, Prompter) and not model.gives_logprobs:
            cause = "The server gives no log-probabilities, so there is no score"
            raise UsageError(f"{cause} for {option_name('min_score')} to compare.")
        best = [pa.field("label", pa.string()), pa.field("score", pa.float64())]
        several = [pa.field("labels", pa.list_(pa.string()))] if self.multi_label else []
        return [*best, pa.field("scores", _SCORES), *several]

    def prepare(self, model: LabelModel) -> Work[Classifier]:
        other, labels = self.other, self._labels_besides(None)
        if other is None and isinstance(model, DualEncoder) and len(labels) > 1:
            other = next(
                (label.name for label in labels if OTHER_LABEL.fullmatch(label_key(label.name))), None
            )
        classifier = Classifier(self, model, self._labels_besides(other), other)
        if other != self.other:
            classifier.notes.append((INFO, f"The label {other!r} goes to the rows that no other label fits."))
        if self._given:
            yield from classifier.prepare_words()
        if self._examples:
            self._teach(classifier, (yield from self._run_examples(classifier, model)))
        return classifier

    def notes(self, prepared: Classifier) -> list[Note]:
        return prepared.notes

    def work(self, sample: Sample[PreparedMedia, Classifier], model: LabelModel) -> Work[None]:
        classifier, evidence = sample.prepared, (yield from self._evidence(sample))
        probabilities = classifier.probabilities(evidence)
        is_known = np.ones(len(probabilities), bool) if evidence.is_known is None else evidence.is_known
        if self.min_score and not is_known.any():
            raise RowError("parse", "The server gave no log-probabilities for this row, so it has no score.")
        order = np.argsort(-probabilities, kind="stable")[: self.top_k]
        ranked = zip(order.tolist(), probabilities[order].tolist(), strict=True)
        scores = [
            {"label": classifier.names[at], "score": own if is_known[at] else None} for at, own in ranked
        ]
        passed = scores[: np.count_nonzero(probabilities >= classifier.min_score)]
        if self.multi_label and not passed and classifier.other is not None:
            passed = [
                {
                    "label": classifier.other,
                    "score": 1 - float(probabilities.max()) if is_known.all() else None,
                }
            ]
        sample.record.update(passed[0] if passed else {"label": None, "score": None}, scores=scores)
        if self.multi_label:
            sample.record["labels"] = [one["label"] for one in passed]

    def _check_options(self) -> None:
        labels, examples, precision = map(option_name, ("labels", "examples", "precision"))
        self.refuse_both("precision", "min_score")
        if self.labels is None and self.examples is None:
            raise UsageError(f"Give {labels} or {examples}.")
        if self.labels is None and DualEncoder not in self.capabilities:
            raise UsageError(f"Examples teach by their images alone; a prompt or a text needs {labels} too.")
        if self.other is not None and not self.other.strip():
            raise UsageError(f"{option_name('other')} must be a name, and cannot be empty.")
        if self.precision == 1:
            raise UsageError(f"No number of checked rows can show a precision of 1; lower {precision}.")
        if self.precision and self.examples is None:
            raise UsageError(f"{precision} needs checked rows; give them with {examples}.")
        if self.precision and self.multi_label:
            raise UsageError(f"{precision} is for one label a row, and not for {option_name('multi_label')}.")

    def _labels_besides(self, other: str | None) -> list[Label]:
        labels = sorted([*self._given, *self._added])
        return [label for label in labels if other is None or label_key(label.name) != label_key(other)]

    def _evidence(self, sample: Sample[PreparedMedia, Classifier]) -> Work[Evidence]:
        text = cell_text(sample.row.cell(self.text_column)).strip() if self.text_column else ""
        content = RowContent(sample.media, text, named_cells(self.prompt or "", sample.row))
        if not any(content):
            raise RowError("manifest", "The row has neither media nor text; --text-column names its text.")
        return self.run(sample, sample.media, sample.prepared.evidence(content))

    def _run_examples(self, classifier: Classifier, model: LabelModel) -> Work[list[LabelledEvidence]]:
        names, found, failures = {label_key(name): name for name in classifier.names}, [], []
        options = MediaOptions(no_remote=self.no_remote, allow_paths=self.allow_paths)
        with closing(MediaLoader(options)) as loader:
            for example in self._examples.values():
                try:
                    sample = Sample(example.row, example.preprocess(loader, model), classifier)
                    evidence = yield from self._evidence(sample)
                    found.append((evidence, {names[key] for key in example.labels if key in names}))
                except RowError as error:
                    failures.append(f"{example.row.origin or example.row.id}: {error.message}")
                    # After a failure that may pass, a rerun would go on with another classifier.
                    if error.kind in ("fetch", "out_of_memory"):
                        raise VlmbatchError(f"An example cannot be read. {failures[-1]}") from error
        if failures:
            count = counted(len(failures), "example")
            classifier.notes.append((WARNING, f"Left out {count} that failed, such as {min(failures)}"))
        return found

    def _teach(self, classifier: Classifier, examples: list[LabelledEvidence]) -> None:
        """Under --precision, it learns from only some of the examples, and is checked on the rest."""
        learnt, has_words, notes = len(examples), bool(self._given), classifier.notes
        if self.precision:
            learnt = rows_to_learn_from(len(examples), self.precision, has_words)
        classifier.learn(examples[:learnt])
        if taught := {name for _, names in examples[:learnt] for name in names}:
            notes.append((INFO, f"Learnt {counted(len(taught), 'label')} from {counted(learnt, 'example')}."))
        if has_words and (added := [one.name for one in self._added if one.name != classifier.other]):
            notes.append((WARNING, f"The examples add to the labels: {', '.join(added)}."))
        if not self._are_examples_checked:
            notes.append((WARNING, f"{self.examples} has no corrections, so its labels are a model's own."))
        if self.precision:
            checked = [(classifier.probabilities(evidence), names) for evidence, names in examples[learnt:]]
            scores = np.array([one.max() for one, _ in checked])
            is_right = np.array([classifier.names[one.argmax()] in names for one, names in checked], bool)
            promise = find_promise(scores, is_right, self.precision, learnt, has_words)
            classifier.min_score = promise.min_score
            notes.append((WARNING, promise.message))  # it was asked for, so --quiet leaves it
