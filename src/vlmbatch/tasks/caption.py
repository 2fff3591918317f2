"""One text for each row."""

from typing import Any

import pyarrow as pa

from vlmbatch.errors import UsageError, option_name
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.tasks import CaptionOptions
from vlmbatch.rows import Row
from vlmbatch.tasks.base import GeneratingTask, Sample, Steps
from vlmbatch.tasks.styles import STYLES
from vlmbatch.tasks.templates import cell_text, message, named_cells

_PROMPT_TOKENS = 256  # the limit for a prompt of the user's own


class Caption(CaptionOptions, GeneratingTask[Prompter, PreparedMedia, None]):
    name = "caption"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_both("prompt", "style")
        self._style = self.style or "short"
        self._reads_column = self.columns_win or (self.prompt is None and self.style is None)

    def settings(self) -> dict[str, Any]:
        style = self._style if self.prompt is None else None
        return super().settings() | {"style": style, "max_tokens": self._token_limit(style)}

    def used_cells(self, row: Row) -> dict[str, Any]:
        if own := self._row_prompt(row):
            return {"prompt": own}
        return named_cells(self.prompt, row) if self.prompt else {}

    def columns(self, model: Prompter) -> list[pa.Field]:
        if (known := model.caption_prompts) and STYLES[self._style].length not in known:
            styles = ", ".join(name for name, style in STYLES.items() if style.length in known)
            raise UsageError(
                f"This model ({model.model_type}) knows only fixed tasks, and has none for "
                f"{option_name('style', self._style)}. Its styles are {styles}."
            )
        return [pa.field("caption", pa.string()), *self.generation_columns()]

    def work(self, sample: Sample[PreparedMedia, None], model: Prompter) -> Steps[None]:
        own, style = self._row_prompt(sample.row), None
        if own:
            parts = message(own, sample.media)
        elif self.prompt is not None:
            parts = message(self.prompt, sample.media, named_cells(self.prompt, sample.row))
        else:
            style = self._style
            parts = [*sample.media, STYLES[style].prompt_for(model, [one.kind for one in sample.media])]
        branches = [self.branch(sample, model, model.prompt(parts, self.system), self._token_limit(style))]
        texts = yield from self.run(sample, sample.media, branches)
        sample.record["caption"] = STYLES[style].tidy(texts[0].text) if style else texts[0].text
        sample.record.update(self.generation_record(model, branches, texts))

    def _token_limit(self, style: str | None) -> int:
        return self.max_tokens or (STYLES[style].max_tokens if style else _PROMPT_TOKENS)

    def _row_prompt(self, row: Row) -> str:
        text = cell_text(row.cell("prompt")) if self._reads_column and row.cells else ""
        return text if text.strip() else ""
