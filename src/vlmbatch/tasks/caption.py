"""One text for each row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vlmbatch.options.tasks import CaptionOptions
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Steps, Task
from vlmbatch.tasks.generating import Writer
from vlmbatch.tasks.styles import STYLES
from vlmbatch.tasks.templates import cell_text, message, named_cells

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter

_PROMPT_TOKENS = 256  # the limit for a prompt of the user's own


class Caption(CaptionOptions, Task):
    name = "caption"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_both("prompt", "style")
        self._style = self.style or "short"
        self._reads_column = self.columns_win or (self.prompt is None and self.style is None)
        self._own = Writer(self, _PROMPT_TOKENS)
        self._styled = Writer(self, STYLES[self._style].max_tokens)

    def settings(self) -> dict[str, Any]:
        writer, style = (self._styled, self._style) if self.prompt is None else (self._own, None)
        return super().settings() | {"style": style, "max_tokens": writer.max_tokens}

    def used_cells(self, row: Row) -> dict[str, Any]:
        own = self._row_prompt(row)
        return {"prompt": own} if own else named_cells(self.prompt or "", row)

    def columns(self, model: Prompter) -> list[pa.Field]:
        return [pa.field("caption", pa.string()), *self._own.columns()]

    def work(self, sample: Sample, model: Prompter) -> Steps[None]:
        own, style = self._row_prompt(sample.row), None
        if own:
            parts = message(own, sample.media)
        elif self.prompt is not None:
            parts = message(self.prompt, sample.media, named_cells(self.prompt, sample.row))
        else:
            style = STYLES[self._style]
            parts = [
                *sample.media,
                style.prompt_for(model.caption_prompts, [one.kind for one in sample.media]),
            ]
        writer = self._styled if style else self._own
        branches = [writer.branch(sample, model, model.prompt(parts, writer.options.system))]
        texts = yield from self.run(sample, sample.media, branches)
        sample.record["caption"] = style.tidy(texts[0].text) if style else texts[0].text
        sample.record.update(writer.record(model, branches, texts))

    def _row_prompt(self, row: Row) -> str:
        text = cell_text(row.cell("prompt")) if self._reads_column and row.cells else ""
        return text if text.strip() else ""
