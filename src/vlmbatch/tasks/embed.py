"""One vector of length 1 for each row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from vlmbatch.engine.requests import Branch, Pool
from vlmbatch.errors import RowError, UsageError
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Steps, Task, unit_vector
from vlmbatch.tasks.templates import cell_text, message, named_cells, require_column

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter

_POOLS = ("vision", "mean", "last")
# The last state is about the next word, so it sums up the row only if that word is meant to.
_SUMMING_UP = "Sum up the above in one word."


class Embed(Task):
    name = "embed"

    def __init__(
        self,
        pool: Literal["vision", "mean", "last"] = "vision",
        prompt: str | None = None,
        text_column: str | None = None,
    ) -> None:
        if pool not in _POOLS:
            raise UsageError(f"There is no pool {pool!r}; choose from {', '.join(_POOLS)}.")
        if pool == "vision" and (prompt is not None or text_column is not None):
            raise UsageError("The vision tower reads no text; add --pool mean or --pool last.")
        self._pool, self._prompt, self._text_column = pool, prompt, text_column
        self.embeddings = pool == "vision"

    def settings(self) -> dict[str, Any]:
        return {"pool": self._pool, "prompt": self._prompt, "text_column": self._text_column}

    def check_columns(self, names: Iterable[str]) -> None:
        require_column(self._text_column, names)

    def used_cells(self, row: Row) -> dict[str, Any]:
        text = {self._text_column or "text": text} if (text := self._text(row)) else {}
        return named_cells(self._prompt or "", row) | text

    def columns(self, model: Prompter) -> list[pa.Field]:
        if self._pool == "vision":
            return []
        if model.language_width is None:
            raise UsageError(f"This model ({model.model_type}) gives no embeddings of its language model.")
        return [pa.field("embedding", pa.list_(pa.float32(), model.language_width))]

    def work(self, sample: Sample, model: Prompter) -> Steps[None]:
        if self._pool == "vision":
            yield from self.run(sample, sample.media, [])
            if "embedding" not in sample.record:
                raise RowError("unsupported", "The row has no image or video; --pool mean embeds text.")
            return
        row, text = sample.row, self._text(sample.row)
        template = (_SUMMING_UP if self._pool == "last" else "") if self._prompt is None else self._prompt
        cells = named_cells(template, row)
        if not (sample.media or text or cells):
            raise RowError("manifest", "The row has neither media nor text.")
        prompt = model.prompt(message(template, sample.media, cells, lead=text))
        results = yield from self.run(sample, sample.media, [Branch(prompt, Pool(self._pool))])
        sample.record["embedding"] = unit_vector(results[0])

    def _text(self, row: Row) -> str:
        return "" if self._pool == "vision" else cell_text(row.cell(self._text_column or "text")).strip()
