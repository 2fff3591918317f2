"""Answers to questions about each row, free or held to a JSON schema."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from vlmbatch.engine.requests import Branch, Grammar, Text
from vlmbatch.errors import RowError, UsageError
from vlmbatch.models.prompter import Message, PreparedMedia, Prompter
from vlmbatch.options.tasks import AskOptions
from vlmbatch.rows import Record, Row, column_key
from vlmbatch.tasks.base import GeneratingTask, Sample, Steps
from vlmbatch.tasks.confidence import FieldName, confidence_type, confidences
from vlmbatch.tasks.enums import EnumScorer, enums_of, written_choices
from vlmbatch.tasks.lists import read_questions
from vlmbatch.tasks.schema import Schema, read_schema
from vlmbatch.tasks.templates import cell_items, cell_text, message, named_cells

_ANSWERS = pa.list_(pa.struct([(name, pa.string()) for name in ("question", "answer", "finish_reason")]))
_ANSWER_TOKENS, _DATA_TOKENS = 128, 512


@dataclass(frozen=True)
class PreparedSchema:
    schema: Schema
    grammar: Callable[[], Grammar]
    scorers: dict[FieldName, EnumScorer]


class Ask(AskOptions, GeneratingTask[Prompter, PreparedMedia, PreparedSchema | None]):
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
        # With sampling, a choice is drawn like any other text.
        self._enums = enums_of(self._schema.value_type) if self._schema and not self.temperature else {}

    def settings(self) -> dict[str, Any]:
        own = {"questions": self._questions, "schema": self._schema and self._schema.given}
        scoring = {"scores_enums": True} if self._enums else {}
        return super().settings() | own | scoring | {"max_tokens": self._token_limit}

    def continuing(self, recorded: Record | None) -> "Ask":
        """An output whose choices were written token by token goes on so."""
        task = copy.copy(self)
        if recorded is not None and not recorded.get("scores_enums"):
            task._enums = {}
        return task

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

    def prepare(self, model: Prompter) -> Steps[PreparedSchema | None]:
        yield from ()
        if self._schema is None:
            return None
        scorers = {name: EnumScorer(model, choices) for name, choices in self._enums.items()}
        return PreparedSchema(self._schema, model.vocabulary.grammar(self._schema.enforced), scorers)

    def work(self, sample: Sample[PreparedMedia, PreparedSchema | None], model: Prompter) -> Steps[None]:
        own = self._row_questions(sample.row)
        questions, cells = (own, {}) if own else (self._questions, self.used_cells(sample.row))
        if self._schema:  # a row has one value, which answers all its questions
            questions = ["\n".join(questions)]
        if not questions or not (questions[0] or sample.media):
            raise RowError("manifest", "The row has no question: give -q, or fill its `question` column.")
        messages = [message(question, sample.media, cells) for question in questions]
        if prepared := sample.prepared:
            *parts, last = messages[0]
            parts.append(f"{last}\n{prepared.schema.instruction()}".lstrip("\n"))
            return (yield from self._fill_schema(sample, model, prepared, questions, parts))
        prompts = [model.prompt(parts, self.system) for parts in messages]
        branches = [self.branch(sample, model, one, self._token_limit, n) for n, one in enumerate(prompts)]
        yield from self._answer(sample, model, questions, branches)

    def _answer(
        self, sample: Sample, model: Prompter, questions: list[str], branches: list[Branch[Text]]
    ) -> Steps[list[Text]]:
        texts = yield from self.run(sample, sample.media, branches)
        sample.record["answers"] = [
            {"question": question, "answer": text.text, "finish_reason": text.finish_reason}
            for question, text in zip(questions, texts, strict=True)
        ]
        sample.record.update(self.generation_record(model, branches, texts))
        return texts

    def _fill_schema(
        self, sample: Sample, model: Prompter, prepared: PreparedSchema, questions: list[str], parts: Message
    ) -> Steps[None]:
        """Writes the value, and writes it again if a choice that it did not take scores better."""
        schema, scorers, prompt = prepared.schema, prepared.scorers, model.prompt(parts, self.system)
        if scorers:  # what is streamed could be taken back
            sample = replace(sample, on_text=None)

        def write(grammar: Callable[[], Grammar]) -> Steps[Text]:
            branch = self.branch(sample, model, prompt, self._token_limit, grammar=grammar)
            (answer,) = yield from self._answer(sample, model, questions, [branch])
            sample.record["raw"] = answer.text
            schema.parse(_finished(answer))
            return answer

        answer = yield from write(prepared.grammar)
        odds: dict[FieldName, dict[str, float]] = {}
        if written := list(written_choices(answer.text, scorers)):
            branches = [
                scorers[one.field].branch(model.prompt(parts, self.system, one.lead)) for one in written
            ]
            for one, result in zip(
                written, (yield from self.run(sample, sample.media, branches)), strict=True
            ):
                odds[one.field] = scorers[one.field].probabilities(result)
            best = {name: max(own, key=own.__getitem__) for name, own in odds.items()}
            if any(best[one.field] != one.choice for one in written):
                with suppress(UsageError):  # the schema may forbid these choices together
                    answer = yield from write(model.vocabulary.grammar(schema.with_choices(best)))
        found = confidences(schema.value_type, answer, model.vocabulary)
        for one in written_choices(answer.text, scorers):
            found[one.field] = odds.get(one.field, {}).get(one.choice, found[one.field])
        sample.record.update(data=schema.parse(answer.text), confidence=found.get(None, found))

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
