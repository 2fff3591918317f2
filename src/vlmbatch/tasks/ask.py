"""Answers to questions about each row, free or held to a JSON schema."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from vlmbatch.engine.requests import Grammar, Text
from vlmbatch.errors import RowError, UsageError
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.tasks import AskOptions
from vlmbatch.rows import Row, column_key
from vlmbatch.tasks.base import GeneratingTask, Sample, Steps
from vlmbatch.tasks.confidence import confidence, confidence_type
from vlmbatch.tasks.lists import read_questions
from vlmbatch.tasks.schema import Schema, read_schema
from vlmbatch.tasks.templates import cell_items, cell_text, message, named_cells

_ANSWERS = pa.list_(pa.struct([(name, pa.string()) for name in ("question", "answer", "finish_reason")]))
_ANSWER_TOKENS, _DATA_TOKENS = 128, 512
GrammarFactory = Callable[[], Grammar]


class Ask(AskOptions, GeneratingTask[Prompter, PreparedMedia, GrammarFactory | None]):
    name = "ask"

    def __post_init__(self) -> None:
        super().__post_init__()
        from_file = read_questions(self.questions_file, self.encoding) if self.questions_file else []
        self._questions = [*self.questions, *from_file]
        if not all(question.strip() for question in self._questions):
            raise UsageError("Every question must be text, and not empty.")
        if self.schema is not None and self.stop:
            raise UsageError("A stop string would cut the JSON short; give it or a schema, not both.")
        self._schema = None if self.schema is None else Schema(_json_schema(self.schema))
        self._token_limit = self.max_tokens or (_DATA_TOKENS if self._schema else _ANSWER_TOKENS)
        self._reads_column = self.columns_win or not self._questions

    def settings(self) -> dict[str, Any]:
        own = {"questions": self._questions, "schema": self._schema and self._schema.given}
        return super().settings() | own | {"max_tokens": self._token_limit}

    def check_columns(self, names: Iterable[str]) -> None:
        if not (self._questions or self._schema or {"question", "questions"} & set(map(column_key, names))):
            raise UsageError("Say what to ask: give -q QUESTION, or a manifest with a `question` column.")

    def used_cells(self, row: Row) -> dict[str, Any]:
        own = self._row_questions(row)
        return {"questions": own} if own else named_cells("\n".join(self._questions), row)

    def columns(self, model: Prompter) -> list[pa.Field]:
        types = {"answers": _ANSWERS}
        if self._schema:
            value_type = self._schema.value_type
            types |= {
                "data": value_type.arrow_type(),
                "confidence": confidence_type(value_type),
                "raw": pa.string(),
            }
        return [*pa.schema(types), *self.generation_columns()]

    def prepare(self, model: Prompter) -> Steps[GrammarFactory | None]:
        yield from ()
        return model.vocabulary.grammar(self._schema.enforced) if self._schema else None

    def work(self, sample: Sample[PreparedMedia, GrammarFactory | None], model: Prompter) -> Steps[None]:
        own = self._row_questions(sample.row)
        questions, cells = (own, {}) if own else (self._questions, self.used_cells(sample.row))
        if self._schema:  # a row has one value, which answers all its questions
            questions = ["\n".join(questions)]
        if not questions or not (questions[0] or sample.media):
            raise RowError("manifest", "The row has no question: give -q, or fill its `question` column.")
        branches = []
        for number, question in enumerate(questions):
            parts = message(question, sample.media, cells)
            if self._schema:
                parts[-1] = f"{parts[-1]}\n{self._schema.instruction()}".lstrip("\n")
            prompt = model.prompt(parts, self.system)
            branches.append(
                self.branch(sample, model, prompt, self._token_limit, number, grammar=sample.prepared)
            )
        texts = yield from self.run(sample, sample.media, branches)
        sample.record["answers"] = [
            {"question": question, "answer": text.text, "finish_reason": text.finish_reason}
            for question, text in zip(questions, texts, strict=True)
        ]
        sample.record.update(self.generation_record(model, branches, texts))
        if self._schema:
            sample.record["raw"] = texts[0].text
            sample.record["data"] = self._schema.parse(_finished(texts[0]))
            sample.record["confidence"] = confidence(self._schema.value_type, texts[0], model.vocabulary)

    def _row_questions(self, row: Row) -> list[str]:
        if not (self._reads_column and row.cells):
            return []
        return [*_questions_in(row.cell("question")), *_questions_in(row.cell("questions"))]


def _json_schema(value: Any) -> dict[str, Any]:
    if isinstance(value, str | os.PathLike):
        return read_schema(os.path.expanduser(value))
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if not isinstance(value, Mapping):
        raise UsageError(f"schema must be a dict, a file or a pydantic model, not {value!r:.60}.")
    return dict(value)


def _finished(text: Text) -> str:
    if text.finish_reason == "repetition":
        raise RowError("parse", "The answer fell into a loop before its JSON ended; `raw` has its text.")
    if text.finish_reason == "length":
        raise RowError(
            "parse", f"The answer was cut off at {len(text.tokens)} tokens; raise --max-tokens, or see `raw`."
        )
    return text.text


def _questions_in(cell: Any) -> list[str]:
    return [text for text in map(cell_text, cell_items(cell)) if text.strip()]
