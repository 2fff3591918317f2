"""The task: it picks a scorer for the model, and turns probabilities into a row's columns."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.tasks import ClassifyOptions
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Steps, Task
from vlmbatch.tasks.classify.likelihood import MultiLabelScorer, RowContent, SingleLabelScorer
from vlmbatch.tasks.labels import as_labels
from vlmbatch.tasks.templates import cell_text, named_cells, require_column

_SCORES = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())]))
_LIKELIER_THAN_NOT = 0.5
Scorer = SingleLabelScorer | MultiLabelScorer


class Classify(ClassifyOptions, Task[Prompter, PreparedMedia, Scorer]):
    name = "classify"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._labels = as_labels(self.labels, self.encoding)
        if not self._labels:
            raise UsageError("There are no labels to choose from.")
        if len(self._labels) == 1 and not self.multi_label:
            advice = f"give two or more, or add {option_name('multi_label')}"
            raise UsageError(f"One label would always win; {advice}.")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "labels": [label.name for label in self._labels],
            "descriptions": {label.name: label.description for label in self._labels if label.description},
        }

    def check_columns(self, names: Iterable[str]) -> None:
        require_column(self.text_column, names)

    def used_cells(self, row: Row) -> dict[str, Any]:
        text = {self.text_column: row.cell(self.text_column)} if self.text_column else {}
        return named_cells(self.prompt or "", row) | text

    def columns(self, model: Prompter) -> list[pa.Field]:
        several = [pa.field("labels", pa.list_(pa.string()))] if self.multi_label else []
        return [
            pa.field("label", pa.string()),
            pa.field("score", pa.float64()),
            pa.field("scores", _SCORES),
            *several,
        ]

    def prepare(self, model: Prompter) -> Steps[Scorer]:
        if self.multi_label:
            return MultiLabelScorer(model, self._labels, self.prompt or "", self.system)
        scorer = SingleLabelScorer(model, self._labels, self.prompt or "", self.system)
        yield from scorer.prepare(reads_text=self.text_column is not None)
        return scorer

    def work(self, sample: Sample[PreparedMedia, Scorer], model: Prompter) -> Steps[None]:
        text = cell_text(sample.row.cell(self.text_column)).strip() if self.text_column else ""
        content = RowContent(sample.media, text, named_cells(self.prompt or "", sample.row))
        if not any(content):
            raise RowError("manifest", "The row has neither media nor text; --text-column names its text.")
        probabilities = yield from sample.prepared.probabilities(content, functools.partial(self.run, sample))
        order = np.argsort(-probabilities, kind="stable")[: self.top_k]
        scores = [
            {"label": self._labels[index].name, "score": float(probabilities[index])} for index in order
        ]
        usual = _LIKELIER_THAN_NOT if self.multi_label else 0
        least = usual if self.min_score is None else self.min_score
        passed = [scores[place] for place, index in enumerate(order) if probabilities[index] >= least]
        sample.record.update(passed[0] if passed else {"label": None, "score": None}, scores=scores)
        if self.multi_label:
            sample.record["labels"] = [one["label"] for one in passed]
