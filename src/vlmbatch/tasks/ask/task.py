"""The task: it settles each row's questions, and fills the row's columns from their answers."""

import json
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from vlmbatch.engine.requests import Text
from vlmbatch.errors import RowError, UsageError
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.options.run import Purpose
from vlmbatch.options.tasks import AskOptions
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.rows import Record, Row, column_key
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.confidence import FieldName, confidence_type
from vlmbatch.tasks.ask.reading import read_page
from vlmbatch.tasks.ask.schema import Schema, read_schema
from vlmbatch.tasks.ask.text import answer_in_words
from vlmbatch.tasks.ask.typed import LEFT_OUT, CutOff, field_values
from vlmbatch.tasks.base import GeneratingTask, Sample, Work
from vlmbatch.tasks.lists import read_questions
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.templates import cell_items, cell_text
from vlmbatch.tasks.yes_no import YesNoScorer, yes_no_scorer

_ANSWER_FIELDS = dict.fromkeys(("question", "answer", "finish_reason"), pa.string())
_ANSWERS = pa.list_(pa.struct(_ANSWER_FIELDS | {"confidence": pa.float64()}))
_ANSWER_TOKENS, _DATA_TOKENS = 128, 512


class Ask(AskOptions, GeneratingTask[Prompter, PreparedMedia, YesNoScorer]):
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

    def default_model(self, on_gpu: bool) -> Purpose:
        return "answering"

    @property
    def reads_sources(self) -> bool:
        return self.ocr != "never"

    @property
    def template(self) -> str:
        return "\n".join(self._questions)

    def kind(self, is_named: bool) -> Kind:
        is_lone = is_named and len(self._questions) == 1
        return KINDS["data" if self._schema else "answer" if is_lone else "answers"]

    def check_columns(self, names: Collection[str]) -> None:
        super().check_columns(names)
        if not (self._questions or self._schema or {"question", "questions"} & set(map(column_key, names))):
            raise UsageError("Say what to ask: give -q QUESTION, or a manifest with a `question` column.")

    def used_cells(self, row: Row) -> dict[str, Any]:
        return {"questions": own} if (own := self._row_questions(row)) else super().used_cells(row)

    def columns(self, model: Prompter | None) -> list[pa.Field]:
        types = {"answers": _ANSWERS}
        if self._schema:
            value_type = self._schema.value_type
            types |= {
                "data": value_type.arrow_type(),
                "confidence": confidence_type(value_type),
                "raw": pa.string(),
            }
        return [*pa.schema(types), *self.generation_columns()]

    def prepare(self, model: Prompter) -> Work[YesNoScorer]:
        for field in self._schema.fields if self._schema else ():
            model.check_schema(field.overrunning_answer)  # it may refuse the model's tokenizer
        return (yield from yes_no_scorer(model, self.system))

    def work(self, sample: Sample[PreparedMedia, YesNoScorer], model: Prompter) -> Work[None]:
        own = self._row_questions(sample.row)
        questions, cells = (own, None) if own else (self._questions, self.used_cells(sample.row))
        if not (questions or (self._schema and sample.media)):
            raise RowError("manifest", "The row has no question: give -q, or fill its `question` column.")
        asker = Asker(self, sample, model, cells, self._token_limit)
        # A server's model sees the picture whole, and one with fixed tasks takes no other text.
        if self.ocr == "always" or (self.ocr == "auto" and not (model.is_remote or model.caption_prompts)):
            topics = [*questions, *(field.topic for field in (self._schema.fields if self._schema else ()))]
            asker.page = read_page(sample, model, topics, cells, always=self.ocr == "always")
        if self._schema:
            return (yield from self.run(sample, sample.media, self._fill(asker, self._schema, questions)))
        works = (answer_in_words(asker.about(one), one, number) for number, one in enumerate(questions))
        answers = yield from self.run(sample, sample.media, together(works))
        sample.record.update(self.generation_record(sample, model, [one.text for one in answers]))
        sample.record["answers"] = [
            _answer(question, text.text, text.finish_reason, confidence)
            for question, (text, confidence) in zip(questions, answers, strict=True)
        ]

    def _fill(self, asker: Asker, schema: Schema, questions: list[str]) -> Work[None]:
        """A row has one value, which answers all its questions."""
        record = asker.sample.record

        def note(raw: str, texts: list[Text], confidence: float | None = None) -> None:
            record.update(self.generation_record(asker.sample, asker.model, texts), raw=raw)
            record["answers"] = [_answer("\n".join(questions), raw, record["finish_reason"], confidence)]

        fields = schema.fields if asker.model.can_score else [schema.whole]
        try:
            values = yield from field_values(asker, fields, questions)
        except CutOff as error:
            note(error.text.text, [error.text])
            raise
        root: dict[str, Any] = {}
        confidence: dict[FieldName, float | None] = {}
        for field, (value, own, _) in zip(fields, values, strict=True):
            holder, path = root, ("data", *field.path)
            for key in path[:-1]:
                holder = holder.setdefault(key, {})
            if value is not LEFT_OUT:
                holder[path[-1]] = value
            if field.path:
                known = [one for one in (own[None], confidence.get(field.path[0])) if one is not None]
                own = {field.path[0]: math.prod(known) if known else None}
            confidence |= own
        lowest = min((one for one in confidence.values() if one is not None), default=None)
        note(json.dumps(root["data"], ensure_ascii=False), [one.text for one in values], lowest)
        record.update(data=schema.value_type.typed(root["data"]), confidence=confidence.get(None, confidence))

    def _row_questions(self, row: Row) -> list[str]:
        if not (self._reads_column and row.cells):
            return []
        items = [*cell_items(row.cell("question")), *cell_items(row.cell("questions"))]
        return [text for text in map(cell_text, items) if text.strip()]


def _json_schema(value: Any) -> dict[str, Any]:
    if isinstance(value, str | os.PathLike):
        return read_schema(os.path.expanduser(value))
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if not isinstance(value, Mapping):
        raise UsageError(f"schema must be a dict, a file or a pydantic model, not {value!r:.60}.")
    return dict(value)


def _answer(question: str, answer: str, finish_reason: str, confidence: float | None) -> Record:
    rounded = confidence and round(confidence, 4)
    return {"question": question, "answer": answer, "finish_reason": finish_reason, "confidence": rounded}
