"""The likeliest of given labels for each row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from vlmbatch.engine.requests import Branch, Score
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Steps, Task
from vlmbatch.tasks.labels import as_labels
from vlmbatch.tasks.templates import cell_text, message, named_cells, require_column

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter

_SCORES = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float64())]))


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

    def work(self, sample: Sample, model: Prompter) -> Steps[None]:
        text = cell_text(sample.row.cell(self._text_column)) if self._text_column else ""
        question, lead = (self._prompt, "") if self._prompt else ("What is this?", "A photo of a")
        parts = message(question, sample.shown, named_cells(question, sample.row), text)
        answers = tuple(model.vocabulary.continuation("a", f" {label.name}") for label in self._labels)
        branch = Branch(model.prompt(parts, self._system, lead), Score(answers))
        (found,) = yield from self.run(sample, sample.shown, [branch])
        sums = np.array([one.sum() for one in found], float)
        chances = np.exp(sums - np.logaddexp.reduce(sums))
        order = np.argsort(-chances, kind="stable")[: self._top_k]
        scores = [{"label": self._labels[index].name, "score": float(chances[index])} for index in order]
        sample.record["scores"] = scores
        if scores[0]["score"] >= (self._min_score or 0):
            sample.record.update(scores[0])
        if self._multi_label:
            sample.record["labels"] = [
                one["label"] for one in scores if one["score"] >= (self._min_score or 0.5)
            ]
