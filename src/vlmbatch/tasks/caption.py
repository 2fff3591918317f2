"""One text for each row."""

import copy
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from vlmbatch.errors import UsageError, option_name
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.tasks import CaptionOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.rows import Record, Row, find_column
from vlmbatch.tasks.base import GeneratingTask, Sample, Work
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.sentences import bare, with_full_stop
from vlmbatch.tasks.styles import STYLES
from vlmbatch.tasks.templates import cell_text, message, named_cells
from vlmbatch.tasks.visible import only_visible, things_in
from vlmbatch.tasks.yes_no import YesNoScorer, presence_question, yes_no_scorer

_Sample = Sample[PreparedMedia, YesNoScorer | None]
_PROMPT_TOKENS = 256  # the limit for a prompt of the user's own
_CONFIRMED = 1.4  # the log-odds that a thing needs, as the model is asked about what it has just named itself


class Caption(CaptionOptions, GeneratingTask[Prompter, PreparedMedia, YesNoScorer | None]):
    name = "caption"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._has_style = self.style is not None or self.prompt is None  # with both, the prompt adds to it
        self._style_name = self.style or "short"
        self._style = STYLES[self._style_name]
        self._reads_column = self.columns_win or (self.prompt is None and self.style is None)
        self._has_row_prompts = False

    def settings(self) -> dict[str, Any]:
        if not self._has_style:
            return super().settings() | {"max_tokens": self.max_tokens or _PROMPT_TOKENS}
        own: Record = {"style": self._style_name, "max_tokens": self.max_tokens or self._style.max_tokens}
        if self._has_row_prompts and self.prompt is None:
            own |= {"row_prompts": True, "max_tokens": self.max_tokens or _PROMPT_TOKENS}
        return super().settings() | own

    @property
    def needs_little_detail(self) -> bool:
        return self._has_style and not self.columns_win and self._style.length != "long"

    def with_columns(self, names: Collection[str]) -> "Caption":
        task = copy.copy(self)
        task._has_row_prompts = self._reads_column and find_column(names, "prompt") is not None
        return task

    def kind(self, is_named: bool) -> Kind:
        return KINDS["caption"]

    def used_cells(self, row: Row) -> dict[str, Any]:
        return {"prompt": own} if (own := self._row_prompt(row)) else super().used_cells(row)

    def columns(self, model: Prompter | None) -> list[pa.Field]:
        if model and (known := model.caption_prompts) and self._style.length not in known:
            styles = ", ".join(name for name, one in STYLES.items() if one.length in known)
            raise UsageError(
                f"This model ({model.model_type}) knows only fixed tasks, and has none for "
                f"{option_name('style', self._style_name)}. Its styles are {styles}."
            )
        return [pa.field("caption", pa.string()), *self.generation_columns()]

    def prepare(self, model: Prompter) -> Work[YesNoScorer | None]:
        # A system prompt may ask for another language, in which the things cannot be found.
        is_checked = self._has_style and self._style.is_checked and self.system is None
        return (yield from yes_no_scorer(model, None)) if is_checked else None

    def work(self, sample: _Sample, model: Prompter) -> Work[None]:
        if own := self._row_prompt(sample.row):
            parts = message(own, sample.media)
        elif self.prompt is not None:
            parts = message(self.prompt, sample.media, named_cells(self.prompt, sample.row))
        else:
            return (yield from self._write_in_style(sample, model, []))
        if self.prompt is not None and self.style is not None:
            cells = named_cells(self.prompt, sample.row)
            is_void = cells and not own and not any(cell_text(cell).strip() for cell in cells.values())
            return (yield from self._write_in_style(sample, model, [] if is_void else parts))
        prompt, limit = model.prompt(parts, self.system), self.max_tokens or _PROMPT_TOKENS
        writing = self.write(sample, model, prompt, limit, lambda text: text.removesuffix("."))
        answer = yield from self.run(sample, sample.media, writing)
        caption = answer.text if " " in answer.text else bare(answer.text)
        sample.record.update(self.generation_record(sample, model, [answer]), caption=caption)

    def _write_in_style(
        self, sample: _Sample, model: Prompter, told: list[str | PreparedMedia]
    ) -> Work[None]:
        """`told` is the user's own message, with its media, if there is one."""
        style = self._style
        if told and (model.caption_prompts or not sample.media):  # a fixed task takes no addition
            parts = told
        else:
            question = style.prompt_for(model, [one.kind for one in sample.media])
            parts = [*told[:-1], f"{told[-1]}\n{question}".lstrip()] if told else [*sample.media, question]
        prompt = model.prompt(parts, self.system, style.lead)
        limit, settled = self.max_tokens or style.max_tokens, None if style.is_checked else style.settled
        writing = self.write(sample, model, prompt, limit, settled, is_complete=style.is_complete)
        answer = yield from self.run(sample, sample.media, writing)
        is_cut_off = answer.finish_reason != "stop"
        caption = style.tidy(answer.text, is_cut_off)
        if style.is_checked:
            known = " ".join(part for part in told if isinstance(part, str))
            caption = only_visible(caption, (yield from _missing_things(sample, caption, known)))
        # A stop string ends the text where the user wants it to, and a fixed task has a form of its own.
        if style.is_prose and not (is_cut_off or self.stop or model.caption_prompts):
            caption = with_full_stop(caption)
        sample.record.update(self.generation_record(sample, model, [answer]), caption=caption)

    def _row_prompt(self, row: Row) -> str:
        text = cell_text(row.cell("prompt")) if self._reads_column and row.cells else ""
        return text if text.strip() else ""


def _missing_things(sample: _Sample, caption: str, known: str) -> Work[set[str]]:
    """Gives the things in a caption that neither the `known` text names nor the model confirms."""
    scorer, things = sample.prepared, things_in(caption, known)
    if not (scorer and scorer.can_judge and sample.media) or any(one.kind == "audio" for one in sample.media):
        return set()
    odds = yield from together(scorer.question([*sample.media, presence_question(one)]) for one in things)
    return {thing for thing, own in zip(things, odds, strict=True) if own < _CONFIRMED}
