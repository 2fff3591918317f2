"""What the tasks that write text have in common."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from vlmbatch.engine.requests import Branch, Generate, Prompt, Text
from vlmbatch.options.tasks import GenerationOptions
from vlmbatch.rows import Record
from vlmbatch.tasks.base import Sample

if TYPE_CHECKING:
    from vlmbatch.models.prompter import Prompter

LOGPROBS = pa.list_(pa.struct([("token", pa.string()), ("logprob", pa.float64())]))


class Writer:
    """Generation options, with a task's own token limit filled in."""

    def __init__(self, options: GenerationOptions, max_tokens: int) -> None:
        self.max_tokens = max_tokens if options.max_tokens is None else options.max_tokens
        self.options = options

    def columns(self) -> list[pa.Field]:
        counts = [pa.field(name, pa.int64()) for name in ("prompt_tokens", "output_tokens")]
        logprobs = [pa.field("logprobs", LOGPROBS)] if self.options.logprobs else []
        return [*logprobs, pa.field("finish_reason", pa.string()), *counts]

    def branch(self, sample: Sample, model: Prompter, prompt: Prompt, number: int = 0, **goal: Any) -> Branch:
        """Its dice are its own: they follow the seed, the row's id and the prompt, and nothing else."""
        options = self.options
        dice = hashlib.sha256(ascii((options.seed, sample.row.id, sample.record.get("start"))).encode())
        dice.update(prompt.tokens.tobytes())
        generate = Generate(
            max_tokens=min(self.max_tokens, model.room_after(prompt)),
            temperature=options.temperature,
            top_p=options.top_p,
            seed=int.from_bytes(dice.digest()[:8]),
            stop=options.stop,
            repetition_penalty=options.repetition_penalty,
            logprobs=options.logprobs,
            on_text=sample.on_text and functools.partial(sample.on_text, number),
            **goal,
        )
        return Branch(prompt, generate)

    def record(self, model: Prompter, branches: list[Branch], texts: list[Text]) -> Record:
        """The row's totals. It finished as its worst answer did."""
        reasons = {text.finish_reason for text in texts}
        record: Record = {
            "finish_reason": next((one for one in ("repetition", "length") if one in reasons), "stop"),
            "prompt_tokens": sum(len(branch.prompt.tokens) for branch in branches),
            "output_tokens": sum(len(text.tokens) for text in texts),
        }
        if self.options.logprobs:
            record["logprobs"] = [
                {"token": model.vocabulary.decode([token], keep_special=True), "logprob": logprob}
                for text in texts
                for token, logprob in zip(text.tokens, text.logprobs, strict=True)
            ]
        return record
