"""The likeliest of given labels for each row."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from vlmbatch.errors import RowError, UsageError
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Steps, Task
from vlmbatch.tasks.judges import BestOf, EachAlone
from vlmbatch.tasks.labels import as_labels
from vlmbatch.tasks.polls import Facts
from vlmbatch.tasks.templates import cell_text, named_cells, require_column

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter

_SCORES = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())]))
_LIKELIER_THAN_NOT = 0.5


class Classify(Task):
    name = "classify"

    def __init__(
        self,
        labels: Iterable[Any],
        *,
        prompt: str | None = None,
        text_column: str | None = None,
        multi_label: bool = False,
        top_k: int | None = None,
        min_score: float | None = None,
        system: str | None = None,
        embeddings: bool = False,
    ) -> None:
        self._labels, self._prompt, self._text_column = as_labels(labels), prompt, text_column
        if not self._labels:
            raise UsageError("There are no labels to choose from.")
        if len(self._labels) == 1 and not multi_label:
            raise UsageError("One label would always win; give two or more, or add --multi-label.")
        self._multi_label, self._top_k, self._min_score = multi_label, top_k, min_score
        self._system, self.embeddings = system, embeddings

    def settings(self) -> dict[str, Any]:
        return {
            "labels": [label.name for label in self._labels],
            "descriptions": {label.name: label.description for label in self._labels if label.description},
            "prompt": self._prompt,
            "text_column": self._text_column,
            "multi_label": self._multi_label,
            "top_k": self._top_k,
            "min_score": self._min_score,
            "system": self._system,
            "embeddings": self.embeddings,
        }

    def check_columns(self, names: Iterable[str]) -> None:
        require_column(self._text_column, names)

    def used_cells(self, row: Row) -> dict[str, Any]:
        text = {self._text_column: row.cell(self._text_column)} if self._text_column else {}
        return named_cells(self._prompt or "", row) | text

    def columns(self, model: Prompter) -> list[pa.Field]:
        several = [pa.field("labels", pa.list_(pa.string()))] if self._multi_label else []
        return [
            pa.field("label", pa.string()),
            pa.field("score", pa.float64()),
            pa.field("scores", _SCORES),
            *several,
        ]

    def prepare(self, model: Prompter) -> Steps[BestOf | EachAlone]:
        if self._multi_label:
            return EachAlone(model, self._labels, self._prompt or "", self._system)
        judge = BestOf(model, self._labels, self._prompt or "", self._system)
        yield from judge.prepare(reads_text=self._text_column is not None)
        return judge

    def work(self, sample: Sample, model: Prompter) -> Steps[None]:
        text = cell_text(sample.row.cell(self._text_column)).strip() if self._text_column else ""
        facts = Facts(sample.media, text, named_cells(self._prompt or "", sample.row))
        if not any(facts):
            raise RowError("manifest", "The row has neither media nor text; --text-column names its text.")
        chances = yield from sample.prepared.chances(facts, functools.partial(self.run, sample))
        order = np.argsort(-chances, kind="stable")[: self._top_k]
        scores = [{"label": self._labels[index].name, "score": float(chances[index])} for index in order]
        usual = _LIKELIER_THAN_NOT if self._multi_label else 0
        least = usual if self._min_score is None else self._min_score
        passed = [scores[place] for place, index in enumerate(order) if chances[index] >= least]
        sample.record.update(passed[0] if passed else {"label": None, "score": None}, scores=scores)
        if self._multi_label:
            sample.record["labels"] = [one["label"] for one in passed]
