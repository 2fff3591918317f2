"""One vector of length 1 for each row."""

from typing import Any

import numpy as np
import pyarrow as pa

from vlmbatch.engine.requests import Branch, Pool
from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.models.encoders import DualEncoder
from vlmbatch.models.prompter import PreparedMedia, Preprocessor, Prompter
from vlmbatch.options.run import Purpose
from vlmbatch.options.tasks import EmbedOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample, Task, Work, embedding_field, features_of, result_of, unit_vector
from vlmbatch.tasks.templates import cell_text, message, named_cells
from vlmbatch.tasks.vectors import text_vectors

# The last state is about the next word, so it sums up the row only if that word is meant to.
_SUMMING_UP = "Sum up the above in one word."


class Embed(EmbedOptions, Task[Preprocessor, PreparedMedia, None]):
    name = "embed"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reads_text = self.prompt is not None or self.text_column is not None
        self.embeddings = self.pool == "vision"

    @property
    def why_local(self) -> str:
        return "Making vectors"

    @property
    def capabilities(self) -> tuple[type[Preprocessor], ...]:
        return (Preprocessor,) if self.pool == "vision" else (Prompter,)

    def default_model(self, on_gpu: bool) -> Purpose:
        return "dual_encoder" if self.pool == "vision" else "generative"

    def kind(self, is_named: bool) -> Kind:
        return KINDS["embedding"]

    def used_cells(self, row: Row) -> dict[str, Any]:
        text = {self.text_column or "text": text} if (text := self._text(row)) else {}
        return named_cells(self.prompt or "", row) | text

    def columns(self, model: Preprocessor | None) -> list[pa.Field]:
        if model is None:
            return [] if self.embeddings else [embedding_field(-1)]
        if self.pool == "vision":
            if self.reads_text and not isinstance(model, DualEncoder):
                pools = " or ".join(option_name("pool", pool) for pool in ("mean", "last"))
                raise UsageError(
                    f"This model's vision tower reads no text; add {pools}, or use a dual encoder."
                )
            return []
        if not isinstance(model, Prompter) or model.language_width is None:
            raise UsageError(f"This model ({model.model_type}) gives no embeddings of its language model.")
        return [embedding_field(model.language_width)]

    def work(self, sample: Sample[PreparedMedia, None], model: Preprocessor) -> Work[None]:
        template = (_SUMMING_UP if self.pool == "last" else "") if self.prompt is None else self.prompt
        text, cells = self._text(sample.row), named_cells(template, sample.row)
        takes_text = self.pool != "vision" or isinstance(model, DualEncoder)
        if takes_text and not (sample.media or text or cells):
            raise RowError("manifest", "The row has neither media nor text.")
        parts = message(template, sample.media, cells, lead=text)
        if self.pool != "vision" and isinstance(model, Prompter):
            state = yield from result_of(Branch(model.prompt(parts), Pool(self.pool)))
            sample.record["embedding"] = unit_vector(state)
            return
        yield from self.run(sample, sample.media, features_of(sample.media, "pooled"))
        text = " ".join(part for part in parts if isinstance(part, str)).strip()
        if text and isinstance(model, DualEncoder):
            # A row with both media and text gets the vector half way between theirs.
            (vector,) = yield from text_vectors(model, [text])
            sample.record["embedding"] = unit_vector(vector + np.float32(sample.record.get("embedding", 0)))
        if "embedding" not in sample.record:
            raise RowError("unsupported", "The row has no image or video; --pool mean embeds text.")

    def _text(self, row: Row) -> str:
        """An image's vector stays that of the image alone, unless its text is asked for."""
        if self.pool == "vision" and row.media and self.text_column is None:
            return ""
        return cell_text(row.cell(self.text_column or "text")).strip()
