"""One text for each row."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa

from vlmbatch.errors import UsageError, option_name
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.tasks import CaptionOptions
from vlmbatch.rows import Record, Row, find_column
from vlmbatch.tasks.base import GeneratingTask, Sample, Steps
from vlmbatch.tasks.sentences import with_full_stop
from vlmbatch.tasks.styles import LATEST_VERSION, STYLE_VERSIONS, StylePrompt
from vlmbatch.tasks.templates import cell_text, message, named_cells

_PROMPT_TOKENS = 256  # the limit for a prompt of the user's own


class Caption(CaptionOptions, GeneratingTask[Prompter, PreparedMedia, None]):
    name = "caption"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_both("prompt", "style")
        self._style_name, self._version = self.style or "short", LATEST_VERSION
        self._reads_column = self.columns_win or (self.prompt is None and self.style is None)
        self._has_row_prompts = False

    def settings(self) -> dict[str, Any]:
        if self.prompt is not None:
            return super().settings() | {"max_tokens": self.max_tokens or _PROMPT_TOKENS}
        own: Record = {"style": self._style_name, "max_tokens": self.max_tokens or self._style.max_tokens}
        if self._has_row_prompts:
            own |= {"row_prompts": True, "max_tokens": self.max_tokens or _PROMPT_TOKENS}
        # Outputs of the first version were written before versions were recorded.
        return super().settings() | own | ({"style_version": self._version} if self._version > 1 else {})

    @property
    def needs_little_detail(self) -> bool:
        return self.prompt is None and not self.columns_win and self._style.length != "long"

    def with_columns(self, names: Collection[str]) -> "Caption":
        task = copy.copy(self)
        task._has_row_prompts = self._reads_column and find_column(names, "prompt") is not None
        return task

    def continuing(self, recorded: Record | None) -> "Caption":
        task = copy.copy(self)
        version = LATEST_VERSION if recorded is None else recorded.get("style_version", 1)
        task._version = min(version, LATEST_VERSION)
        if recorded is not None:
            task._has_row_prompts = recorded.get("row_prompts", False)
        return task

    def used_cells(self, row: Row) -> dict[str, Any]:
        if own := self._row_prompt(row):
            return {"prompt": own}
        return named_cells(self.prompt, row) if self.prompt else {}

    def columns(self, model: Prompter) -> list[pa.Field]:
        if (known := model.caption_prompts) and self._style.length not in known:
            styles = ", ".join(
                name for name, one in STYLE_VERSIONS[self._version].items() if one.length in known
            )
            raise UsageError(
                f"This model ({model.model_type}) knows only fixed tasks, and has none for "
                f"{option_name('style', self._style_name)}. Its styles are {styles}."
            )
        return [pa.field("caption", pa.string()), *self.generation_columns()]

    def work(self, sample: Sample[PreparedMedia, None], model: Prompter) -> Steps[None]:
        if own := self._row_prompt(sample.row):
            parts = message(own, sample.media)
        elif self.prompt is not None:
            parts = message(self.prompt, sample.media, named_cells(self.prompt, sample.row))
        else:
            return (yield from self._write_in_style(sample, model))
        prompt = model.prompt(parts, self.system)
        branches = [self.branch(sample, model, prompt, self.max_tokens or _PROMPT_TOKENS)]
        texts = yield from self.run(sample, sample.media, branches)
        sample.record.update(self.generation_record(model, branches, texts), caption=texts[0].text)

    @property
    def _style(self) -> StylePrompt:
        return STYLE_VERSIONS[self._version][self._style_name]

    def _write_in_style(self, sample: Sample[PreparedMedia, None], model: Prompter) -> Steps[None]:
        style, listener = self._style, sample.on_text
        question = style.prompt_for(model, [one.kind for one in sample.media])
        prompt = model.prompt([*sample.media, question], self.system, style.lead)
        if listener:
            sample = replace(sample, on_text=lambda number, text: listener(number, style.settled(text)))
        limit = self.max_tokens or style.max_tokens
        branches = [self.branch(sample, model, prompt, limit, is_complete=style.is_complete)]
        (answer,) = yield from self.run(sample, sample.media, branches)
        is_cut_off = answer.finish_reason != "stop"
        caption = style.tidy(answer.text, is_cut_off)
        # A stop string ends the text where the user wants it to, and a fixed task has a form of its own.
        if style.is_prose and not (is_cut_off or self.stop or model.caption_prompts):
            caption = with_full_stop(caption)
        sample.record.update(self.generation_record(model, branches, [answer]), caption=caption)

    def _row_prompt(self, row: Row) -> str:
        text = cell_text(row.cell("prompt")) if self._reads_column and row.cells else ""
        return text if text.strip() else ""
