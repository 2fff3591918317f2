"""One vector of length 1 for each row."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from vlmbatch.engine.requests import Branch, Pool
from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.tasks import EmbedOptions
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Steps, Task, embedding_field, unit_vector
from vlmbatch.tasks.templates import cell_text, message, named_cells, require_column

# The last state is about the next word, so it sums up the row only if that word is meant to.
_SUMMING_UP = "Sum up the above in one word."


class Embed(EmbedOptions, Task[Prompter, PreparedMedia, None]):
    name = "embed"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool == "vision" and (self.prompt is not None or self.text_column is not None):
            pools = " or ".join(option_name("pool", pool) for pool in ("mean", "last"))
            raise UsageError(f"The vision tower reads no text; add {pools}.")
        self.embeddings = self.pool == "vision"

    def check_columns(self, names: Iterable[str]) -> None:
        require_column(self.text_column, names)

    def used_cells(self, row: Row) -> dict[str, Any]:
        text = {self.text_column or "text": text} if (text := self._text(row)) else {}
        return named_cells(self.prompt or "", row) | text

    def columns(self, model: Prompter) -> list[pa.Field]:
        if self.pool == "vision":
            return []
        if model.language_width is None:
            raise UsageError(f"This model ({model.model_type}) gives no embeddings of its language model.")
        return [embedding_field(model.language_width)]

    def work(self, sample: Sample[PreparedMedia, None], model: Prompter) -> Steps[None]:
        if self.pool == "vision":
            yield from self.run(sample, sample.media, [])
            if "embedding" not in sample.record:
                raise RowError("unsupported", "The row has no image or video; --pool mean embeds text.")
            return
        row, text = sample.row, self._text(sample.row)
        template = (_SUMMING_UP if self.pool == "last" else "") if self.prompt is None else self.prompt
        cells = named_cells(template, row)
        if not (sample.media or text or cells):
            raise RowError("manifest", "The row has neither media nor text.")
        prompt = model.prompt(message(template, sample.media, cells, lead=text))
        results = yield from self.run(sample, sample.media, [Branch(prompt, Pool(self.pool))])
        sample.record["embedding"] = unit_vector(results[0])

    def _text(self, row: Row) -> str:
        return "" if self.pool == "vision" else cell_text(row.cell(self.text_column or "text")).strip()
