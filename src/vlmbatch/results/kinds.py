"""The kinds of result. A task names its kind, and all that shows, exports or corrects results asks that."""

import json
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from vlmbatch.results.checks import matched, validated
from vlmbatch.rows import Record

# How the page and the exports treat a result. `data` suits any value, and `group` is no task's.
Form = Literal["text", "label", "labels", "answers", "data", "boxes", "vector", "group"]
Slot = tuple[str, str | None]  # a cell of a sheet: a column, and the question or field in it, if it has such
_GENERATED = ("finish_reason", "prompt_tokens", "output_tokens", "logprobs")
# Prose has many wordings, so it is less probable than a value that is just as true.
_LONGEST_VALUE, _SURE_OF_PROSE = 80, 0.3  # characters, and a confidence


class _Kinds(dict[str, "Kind"]):
    """The kinds by their names. Any of them can be given for each crop, and those are not listed."""

    def __missing__(self, name: str) -> "Kind":
        from vlmbatch.results.crops import EACH, CropsKind

        if not name.startswith(EACH):
            raise KeyError(name)
        return CropsKind(self[name.removeprefix(EACH)])


KINDS = _Kinds()


class Kind:
    """Records have the task's own column names, and `settings` are those that its step recorded."""

    main: ClassVar[str] = "value"  # the column with the result itself
    details: ClassVar[tuple[str, ...]] = ()  # the other columns that it may have
    form: ClassVar[Form] = "data"
    is_named: ClassVar[bool] = False  # only a job's step gives it
    is_prefixed: ClassVar[bool] = False  # no column stands for it, so a step's name goes before `main` too
    sure_from: ClassVar[float] = 0.8  # a result with a lower confidence is worth a look

    def __init_subclass__(cls, is_listed: bool = True) -> None:
        if is_listed:
            KINDS[cls().name] = cls()

    @property
    def name(self) -> str:
        """Outputs record it."""
        return self.main

    def lines(self, record: Record) -> Iterator[str]:
        """Gives the result in words, for a terminal."""
        yield json.dumps(record[self.main], ensure_ascii=False)

    def confidence(self, record: Record) -> float | None:
        """Gives the probability of the model's weakest decision."""
        logprobs = _numbers(record.get("logprobs"), "logprob")
        return math.exp(min(0, sum(logprobs) / len(logprobs))) if logprobs else None

    def is_doubtful(self, record: Record) -> bool:
        return (confidence := self.confidence(record)) is not None and confidence < self.sure_from

    def field_confidences(self, record: Record) -> dict[str, float]:
        """Gives the probability of each field of the result that has one."""
        return {}

    def completed(self, record: Record) -> Record:
        """Adds the columns that follow from the task's own."""
        return record

    @property
    def settable(self) -> tuple[str, ...]:
        """The columns that a person may set."""
        return () if self.form in ("vector", "group") else (self.main,)

    def cells(self, record: Record) -> dict[Slot, Any]:
        """Gives the values that a person can set one by one, of the columns that the record has."""
        return {(name, None): record[name] for name in self.settable if name in record}

    def with_cell(self, column: str, key: str | None, value: Any) -> Record:
        """Gives the correction that sets just this cell."""
        return {column: value if key is None else {key: value}}

    def checked(self, value: Record, record: Record, settings: Record) -> Record:
        """Gives a correction as the step would spell it, or raises ValueError. `record` is the model's."""
        return value

    def added(self, earlier: Record, value: Record, record: Record) -> Record:
        """Joins two corrections. `record` has the earlier one."""
        joined = self.corrected(earlier, value)
        return {name: joined[name] for name in earlier | value}

    def corrected(self, record: Record, value: Record) -> Record:
        """Gives the record with the columns that a person set. It is empty where the model gave nothing."""
        return record | value

    def question(self, settings: Record) -> Any:
        """Gives what a result answers. A correction does not outlive a change in it."""
        return settings.get("prompt")

    def fits(self, value: Record, settings: Record) -> bool:
        """Tells whether a step with these settings could give the columns that a person set."""
        return True


class CaptionKind(Kind):
    main, details = "caption", _GENERATED
    form, sure_from = "text", _SURE_OF_PROSE

    def lines(self, record: Record) -> Iterator[str]:
        yield _ended(record[self.main], record)

    def question(self, settings: Record) -> Any:
        return settings.get("prompt"), settings.get("style") == "tags"


class LabelKind(Kind):
    main = "label"
    details: ClassVar[tuple[str, ...]] = ("score", "scores")
    form: ClassVar[Form] = "label"

    def lines(self, record: Record) -> Iterator[str]:
        yield "no label" if record["label"] is None else _scored(record["label"], record.get("score"))

    def confidence(self, record: Record) -> float | None:
        return max(_numbers([record], "score") or _numbers(record.get("scores"), "score"), default=None)

    def is_doubtful(self, record: Record) -> bool:
        """A row that was left without a label, as its score was too low, waits for one."""
        is_withheld = self.form == "label" and record.get("label") is None and bool(record.get("scores"))
        return is_withheld or super().is_doubtful(record)

    def checked(self, value: Record, record: Record, settings: Record) -> Record:
        """The labels that examples added are known only by their scores."""
        scored = [one["label"] for one in record.get("scores") or ()]
        known = [*(settings.get("labels") or ()), *scored, *filter(None, [settings.get("other")])]
        is_open = not settings or bool(settings.get("examples") and (settings.get("top_k") or not scored))
        if labels := value.get("labels"):
            return {"labels": list(dict.fromkeys(matched(one, known, is_open) for one in labels))}
        if isinstance(label := value.get("label"), str):
            return {"label": matched(label, known, is_open) if label.strip() else None}
        return value

    def fits(self, value: Record, settings: Record) -> bool:
        known = {*(settings.get("labels") or ()), settings.get("other"), None}
        return bool(settings.get("examples")) or known >= {value.get("label"), *(value.get("labels") or ())}


class LabelsKind(LabelKind):
    main, details = "labels", ("label", "score", "scores")
    form, sure_from = "labels", 0.6  # of many labels, one is nearly always less sure than 0.8

    def lines(self, record: Record) -> Iterator[str]:
        yield ", ".join(record["labels"] or ["no label"])

    def confidence(self, record: Record) -> float | None:
        scores = _numbers(record.get("scores"), "score")
        return min(max(score, 1 - score) for score in scores) if scores else super().confidence(record)

    @property
    def settable(self) -> tuple[str, ...]:
        return "labels", "label"

    def added(self, earlier: Record, value: Record, record: Record) -> Record:
        joined = self.corrected(record, value)
        return {name: joined[name] for name in earlier | value}

    def corrected(self, record: Record, value: Record) -> Record:
        """Keeps `label` one of `labels`, where only one of the two was set."""
        best, labels = record.get("label"), record.get("labels") or []
        if "label" not in value and best not in (given := value.get("labels", labels) or [None]):
            return record | value | {"label": given[0]}
        if "labels" not in value and (label := value.get("label", best)) not in labels:
            labels = [] if label is None else [label, *(one for one in labels if one != best)]
            return record | value | {"labels": labels}
        return record | value


class AnswersKind(Kind):
    main, details = "answers", _GENERATED
    form = "answers"

    def lines(self, record: Record) -> Iterator[str]:
        for one in record["answers"] or ():
            doubt = one["confidence"] if _is_unsure(one["answer"], one.get("confidence")) else None
            yield f"{one['question']} {_scored(_ended(one['answer'], one), doubt)}"

    def confidence(self, record: Record) -> float | None:
        return min(_numbers(record.get("answers"), "confidence"), default=super().confidence(record))

    def is_doubtful(self, record: Record) -> bool:
        return any(
            _is_unsure(one.get("answer"), one.get("confidence")) for one in record.get("answers") or ()
        )

    def field_confidences(self, record: Record) -> dict[str, float]:
        answers = record.get("answers") or ()
        return {one["question"]: one["confidence"] for one in answers if one.get("confidence") is not None}

    def cells(self, record: Record) -> dict[Slot, Any]:
        """A list that has a question twice stays in one cell."""
        answers = record.get("answers") or []
        cells: dict[Slot, Any] = {("answers", one["question"]): one["answer"] for one in answers}
        return cells if 0 < len(cells) == len(answers) else super().cells(record)

    def with_cell(self, column: str, key: str | None, value: Any) -> Record:
        answer = {"question": key, "answer": value or "", "finish_reason": None}
        return {column: value if key is None else [answer]}

    def checked(self, value: Record, record: Record, settings: Record) -> Record:
        asked = [one["question"] for one in record.get("answers") or ()]
        if asked and any(one["question"] not in asked for one in value["answers"] or ()):
            raise ValueError(
                f"is not asked of this row, which has {json.dumps(asked, ensure_ascii=False):.200}"
            )
        return value

    def corrected(self, record: Record, value: Record) -> Record:
        """The questions that a correction leaves out keep the model's answers."""
        before = record.get("answers") or []
        given = value["answers"] and [one | _certain(record) for one in value["answers"]]
        if ("answers", None) in self.cells(value):
            return record | {"answers": given}
        mine = {one["question"]: one for one in given}
        others = [one for question, one in mine.items() if all(question != old["question"] for old in before)]
        return record | {"answers": [*(mine.get(one["question"], one) for one in before), *others]}

    def fits(self, value: Record, settings: Record) -> bool:
        asked = settings.get("questions") or []
        is_fixed = (
            asked and not settings.get("row_prompts") and not any("{" in question for question in asked)
        )
        return not is_fixed or all(one["question"] in asked for one in value["answers"] or ())


class AnswerKind(Kind):
    """The answer of a step with one question, as plain text."""

    main, details = "answer", ("confidence", "answers", *_GENERATED)
    form, is_named = "text", True

    def lines(self, record: Record) -> Iterator[str]:
        return KINDS["answers"].lines(record)

    def confidence(self, record: Record) -> float | None:
        return KINDS["answers"].confidence(record)

    def is_doubtful(self, record: Record) -> bool:
        return KINDS["answers"].is_doubtful(record)

    def completed(self, record: Record) -> Record:
        only = record["answers"][0] if record.get("answers") else {}
        return record | {name: only[name] for name in ("answer", "confidence") if name in only}

    def corrected(self, record: Record, value: Record) -> Record:
        (model, *_) = record.get("answers") or [{"question": "", "finish_reason": None}]
        value = value | _certain(record)
        return record | value | {"answers": [model | value]}

    def question(self, settings: Record) -> Any:
        return settings.get("questions")


class DataKind(Kind):
    main, details = "data", ("answers", "confidence", "raw", *_GENERATED)

    def confidence(self, record: Record) -> float | None:
        return min(self.field_confidences(record).values(), default=super().confidence(record))

    def is_doubtful(self, record: Record) -> bool:
        data = record.get("data")
        values = data if isinstance(record.get("confidence"), dict) and data else {"data": data}
        return any(_is_unsure(values.get(name), one) for name, one in self.field_confidences(record).items())

    def field_confidences(self, record: Record) -> dict[str, float]:
        fields = record.get("confidence")
        fields = fields if isinstance(fields, dict) else {"data": fields}
        return {name: value for name, value in fields.items() if isinstance(value, int | float)}

    def cells(self, record: Record) -> dict[Slot, Any]:
        if isinstance(data := record.get("data"), dict):
            return {("data", name): value for name, value in data.items()}
        return super().cells(record)

    def checked(self, value: Record, record: Record, settings: Record) -> Record:
        return {"data": validated(value["data"], settings["schema"])} if settings.get("schema") else value

    def corrected(self, record: Record, value: Record) -> Record:
        """The fields that a correction leaves out keep the model's values."""
        if isinstance(value.get("data"), dict) and isinstance(record.get("data"), dict):
            return record | value | {"data": record["data"] | value["data"]}
        return record | value

    def question(self, settings: Record) -> Any:
        return settings.get("questions"), settings.get("schema")


class BoxesKind(Kind):
    main, details = "boxes", ("width", "height", "raw", *_GENERATED)
    form, sure_from = "boxes", 0.2  # a detector gives a clear thing no more than 0.6

    def lines(self, record: Record) -> Iterator[str]:
        yield from map(_box, record["boxes"]) if record["boxes"] else ["nothing found"]

    def confidence(self, record: Record) -> float | None:
        return min(_numbers(record.get("boxes"), "score"), default=super().confidence(record))

    def question(self, settings: Record) -> Any:
        return sorted(settings.get("queries") or ())


class TextKind(Kind):
    """The text that was read in a picture. A correction sets the text, and leaves its `lines`."""

    main = "text"
    details = ("lines", "width", "height", "method", "fallback", "prompt_tokens", "output_tokens")
    form, sure_from = "text", 0.9

    def lines(self, record: Record) -> Iterator[str]:
        yield record["text"] or "no text"
        if record.get("fallback"):
            yield f"[not Markdown: {record['fallback']}]"

    def confidence(self, record: Record) -> float | None:
        """Gives the mean score of its letters."""
        lines = [line for line in record.get("lines") or () if line.get("score") is not None]
        letters = sum(len(line["text"]) for line in lines)
        return sum(line["score"] * len(line["text"]) for line in lines) / letters if letters else None

    def question(self, settings: Record) -> Any:
        return bool(settings.get("markdown"))


class VectorKind(Kind):
    main = "embedding"
    form, sure_from = "vector", 0.0

    def lines(self, record: Record) -> Iterator[str]:
        vector = record["embedding"]
        yield f"[{', '.join(f'{value:.3f}' for value in vector[:4])}, ...] ({len(vector)} numbers)"


class FactsKind(Kind):
    """What `inspect` found."""

    main, is_prefixed, name, settable = "sharpness", True, "facts", ()
    details = (
        *("name", "folder", "bytes", "width", "height", "taken", "camera"),
        *("latitude", "longitude", "place", "brightness", "duration"),
    )

    def lines(self, record: Record) -> Iterator[str]:
        forms = {"bytes": "{:,} bytes", "duration": "{:g} s", "taken": "{}", "camera": "{}", "place": "{}"}
        forms |= {"sharpness": "sharpness {:.2f}", "brightness": "brightness {:.2f}"}
        size = ["{width}x{height}".format(**record)] if record.get("width") else []
        known = (form.format(record[name]) for name, form in forms.items() if record.get(name) is not None)
        yield "; ".join([*size, *known])


class HitKind(Kind):
    """What `search` found for a query."""

    main = "query"
    details: ClassVar[tuple[str, ...]] = ("score",)
    form, sure_from = "group", 0.0  # its score is a likeness

    def confidence(self, record: Record) -> float | None:
        return record.get("score")


class CopyKind(HitKind):
    """A file among its `duplicates`."""

    main, details = "group", ("score", "keep", "width", "height", "bytes")

    @property
    def settable(self) -> tuple[str, ...]:
        return ("keep",)


def _numbers(items: list[Record] | None, key: str) -> list[float]:
    return [one[key] for one in items or () if one.get(key) is not None]


def _is_unsure(value: Any, confidence: float | None) -> bool:
    if confidence is None or confidence >= Kind.sure_from:
        return False
    return confidence < _SURE_OF_PROSE or not isinstance(value, str) or len(value) <= _LONGEST_VALUE


def _certain(record: Record) -> Record:
    """Gives the confidence of an answer that a person set, in a row whose answers have one."""
    return {"confidence": 1.0} if any("confidence" in one for one in record.get("answers") or ()) else {}


def _ended(text: str | None, record: Record) -> str:
    marks: dict[Any, str] = {"length": " [cut off]", "repetition": " [looped]"}
    return (text or "") + marks.get(record.get("finish_reason"), "")


def _scored(text: str, score: float | None) -> str:
    return text if score is None else f"{text} ({score:.0%})"


def _box(box: Record) -> str:
    corners = "({x1:.0f}, {y1:.0f}) to ({x2:.0f}, {y2:.0f})".format(**box)
    time = "" if box.get("time") is None else f" at {box['time']:g} s"
    return f"{_scored(box['label'], box.get('score'))} {corners}{time}"
