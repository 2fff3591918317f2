"""`--template`: a row's text from several of its columns, which stays clean where some are null."""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa

from vlmbatch.conditions.cells import missing_field, number_in, values_at
from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.results.kinds import Kind
from vlmbatch.review.export.vouched import unfinished
from vlmbatch.review.results import ResultStep, ReviewResults
from vlmbatch.review.rows import ReviewRow, as_text

# In a template's outline, these stand for a filled and an empty field, and for the ends of `{? ...}`.
_FILLED, _EMPTY, _OPEN, _CLOSE = "\1\2\3\4"
_STOP = "\5"  # before a full stop that an empty field has left, which the text before it may have already
_PIECE = re.compile(r'\{\{|\{\?|\{(?P<name>(?:"[^"]*"|[^{}:"])+)(?::(?P<form>[^{}]*))?\}|\}\}|.', re.DOTALL)
_DATE_FORM = re.compile(r"%[-_0^]?[a-zA-Z]")
_NUMBER_FORM = re.compile(r"(?:.?[<>=^])?(?:[-+]|0\d|\d*[,_]).*|.*[bdeEfFgGnoxX%]")
_DATE = re.compile(r"\d{4}([-:/])\d\d\1\d\d")

_GAP = rf"[\s,;:.!?|/·•–—{_EMPTY}-]"
_LINK = r"(?:in|at|on|by|from|of|with|near|for|to|and|or)"
_PARTICIPLE = r"(?:taken|shot|made|seen|[a-z]{3,}ed)"
# What goes with an empty field, in the order in which it is taken out.
_ATTACHED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf'[#@©$€£¥]? ?{_EMPTY}[%°]|[#@$€£¥]{_EMPTY}|© ?{_EMPTY}|"{_EMPTY}"|“{_EMPTY}”|\'{_EMPTY}\'',
        rf"\([^(){_FILLED}]*{_EMPTY}[^(){_FILLED}]*\)|\[[^\[\]{_FILLED}]*{_EMPTY}[^\[\]{_FILLED}]*\]",
        rf"\b[^\W\d][\w ]*: *{_EMPTY}(?! *{_FILLED})",
        rf"(?:\b{_LINK} +(?:(?:an?|the) +)?)+{_EMPTY}(?![ {_EMPTY}]*(?!{_LINK}\b)[\w{_FILLED}])",
        rf"\b(?:(?:photo|picture) +)?{_PARTICIPLE} +{_EMPTY}(?=[ {_EMPTY}]*(?:[.,;!)\]]|\Z))",
    )
]


class _Placeholder(NamedTuple):
    column: str
    path: tuple[str, ...]  # within the column
    form: str
    kind: pa.DataType | None
    step: ResultStep

    @property
    def is_caption(self) -> bool:
        """A date and a place alone are no text for a row that lacks this."""
        is_own = self.step.main in ("caption", "text") and self.column == self.step.column
        return is_own or self.column.replace("input_", "") == "caption"


@dataclass(frozen=True)
class TemplateStep(ResultStep):
    """It poses as one step. Its result is the filled template, or a RowError that says why there is none."""

    outline: str = ""
    fields: tuple[_Placeholder, ...] = ()

    @classmethod
    def of(cls, template: str, results: ReviewResults) -> "TemplateStep":
        outline, fields = "", []
        for piece in _PIECE.finditer(re.sub("[\1-\5]", "", template)):
            is_open = outline.count(_OPEN) > outline.count(_CLOSE)
            if piece["name"]:
                fields.append(_field(piece["name"].strip(), piece["form"] or "", results))
                outline += _FILLED
            elif piece[0] == ("}" if is_open else "{?"):
                outline += _CLOSE if is_open else _OPEN
            elif piece[0] in ("{", "}", "{?"):
                raise _refusal(f"has a stray {piece[0]}; for a brace itself, write it twice")
            else:
                outline += piece[0][0]
        if outline.count(_OPEN) > outline.count(_CLOSE):
            raise _refusal("has a {? that no } closes")
        if not outline.strip():
            raise _refusal("is empty")
        return cls("", Kind(), {}, {}, (), outline, tuple(fields))

    @property
    def parts(self) -> list[ResultStep]:
        return list(
            {id(one.step): one.step for one in self.fields if one.step.kind.main != Kind.main}.values()
        )

    def view(self, row: ReviewRow) -> ReviewRow:
        views = [(step, step.view(row)) for step in self.parts]
        failed = next((view for _, view in views if view["error"] is not None), {} if views else row)
        view = super().view(row)
        view.update(corrected=False, error=failed.get("error"), error_kind=failed.get("error_kind"))
        view["finish_reason"] = next(filter(None, (unfinished(*pair) for pair in views)), None)
        needed = [one.step.view(row) for one in self.fields if one.is_caption] or [own for _, own in views]
        view.is_skipped = bool(needed) and all(own.is_skipped for own in needed)
        try:
            view[self.main] = None if view.is_skipped else self._filled(row)
        except RowError as error:
            view[self.main] = error
        return view

    def _filled(self, row: ReviewRow) -> str:
        texts = [_text_of(field, row) for field in self.fields]
        captions = [text for field, text in zip(self.fields, texts, strict=True) if field.is_caption]
        if texts and not any(captions or texts):
            return ""
        outline, kept = _cleaned(self.outline, tuple(map(bool, texts)))
        values = (texts[number] for number in kept)
        text = re.sub(_FILLED, lambda _: next(values).replace(_STOP, ""), outline)
        return re.sub(rf"(?<=[.!?…。]){_STOP}.|{_STOP}", "", text)


def _field(name: str, form: str, results: ReviewResults) -> _Placeholder:
    head, *path = [name] if results.find_column(name) else re.findall(r'"[^"]*"|[^."]+', name) or [name]
    if (column := results.find_column(head.strip('"'))) is None:
        listed = ", ".join(results.schema.names)
        raise _refusal(f"names {{{name}}}, but {results.path} has no such column; it has {listed}")
    fields, kind = tuple(part.strip('"') for part in path), results.schema.field(column).type
    if cause := missing_field(kind, (column, *fields)):
        raise _refusal(f"names {{{name}}}, but {cause.partition(';')[0]}")
    field = _Placeholder(column, fields, form, None if fields else kind, results.select(column, ())[0])
    if form:
        _check_form(name, field, results)
    return field


def _check_form(name: str, field: _Placeholder, results: ReviewResults) -> None:
    """Refuses a format that suits none of the column's values, or that is no format at all."""
    cause, cells = None, (row.get(field.column) for row in results.rows([field.column]))
    for value in (value for cell in cells for value in values_at(cell, field.path) if str(value).strip()):
        try:
            _formatted(value, field)
            return
        except ValueError as error:
            cause = cause or error
    for sample in () if cause else ("2000-01-01", 1):
        with suppress(ValueError):
            _formatted(sample, field._replace(kind=None))
            return
    raise _refusal(f"cannot write {{{name}:{field.form}}}: {cause or 'that is no format'}")


def _text_of(field: _Placeholder, row: ReviewRow) -> str:
    values = (one for one in values_at(row.get(field.column), field.path) if one == one and str(one).strip())
    try:
        return ", ".join(dict.fromkeys(_formatted(value, field) for value in values))
    except ValueError as error:
        raise RowError("manifest", f"in {field.column}, {error}") from None


def _formatted(value: Any, field: _Placeholder) -> str:
    """Dates and numbers may be text, as JSONL and CSV hold them."""
    if _DATE_FORM.search(form := field.form):
        text = str(value).strip()
        try:
            day = re.sub("[:/]", "-", _DATE.match(text)[0])  # type: ignore[index]
            return datetime.fromisoformat(day + text[10:]).strftime(form)
        except (TypeError, ValueError):
            raise ValueError(f"{value!r:.40} is no date such as 2024-05-01") from None
    if _NUMBER_FORM.fullmatch(form):
        if (number := number_in(value)) is None:
            raise ValueError(f"{value!r:.40} is no number")
        return format(int(number) if form[-1] == "d" and number % 1 == 0 else number, form)
    if field.kind is not None and pa.types.is_timestamp(field.kind):
        value = str(value).replace("T", " ")
    return format(value if type(value) in (int, float) else as_text(value).strip(), form)


@functools.lru_cache(maxsize=256)
def _cleaned(outline: str, are_filled: tuple[bool, ...]) -> tuple[str, list[int]]:
    """Takes out the empty fields, and what belongs to them. It also gives the numbers of those that stay.

    It sees no cell's text, and so changes none.
    """
    marks, numbers, kept = iter(are_filled), iter(range(len(are_filled))), list[int]()

    def without_optional(part: re.Match[str]) -> str:
        own = [next(numbers) for _ in re.findall(f"[{_FILLED}{_EMPTY}]", part[0])]
        if part[0][0] == _OPEN and _EMPTY in part[0]:
            return ""
        kept.extend(number for number in own if are_filled[number])
        return part[0].strip(_OPEN + _CLOSE)

    text = re.sub(_FILLED, lambda _: _FILLED if next(marks) else _EMPTY, outline)
    text = re.sub(f"{_OPEN}[^{_CLOSE}]*{_CLOSE}|[^{_OPEN}]+", without_optional, text)
    for pattern in _ATTACHED:
        text = pattern.sub(_EMPTY, text)
    return re.sub(f"{_GAP}*{_EMPTY}{_GAP}*", _closed_gap, text), kept


def _closed_gap(gap: re.Match[str]) -> str:
    """Keeps one of the separators around some empty fields."""
    before, after = gap.string[: gap.start()], gap.string[gap.end() :]
    separators = gap[0].split(_EMPTY)
    ending = next((one.lstrip() for one in separators if re.search("[.!?]", one)), "")
    if not before or before[-1] in "([":
        return ""
    if not after or after[0] in ")]":
        return _STOP + ending.strip() if ending else ""
    if ending:
        return _STOP + ending if ending[0] in ".!?" else ending
    return next((one for one in separators if one.strip()), " " if gap[0].strip(_EMPTY) else "")


def _refusal(fault: str) -> UsageError:
    return UsageError(f"{option_name('template')} {fault}.")
