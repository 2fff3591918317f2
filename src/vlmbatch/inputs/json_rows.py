"""The rows of JSON text: one a line, or the items of an array."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from vlmbatch.errors import RowError
from vlmbatch.inputs import limits
from vlmbatch.inputs.lines import FENCE, Line, too_long
from vlmbatch.inputs.manifest import Chunks
from vlmbatch.inputs.table import Entry
from vlmbatch.inputs.text import decode_windows
from vlmbatch.inputs.values import Escaped
from vlmbatch.rows import Record

_decode = json.JSONDecoder().raw_decode
_REMARKS = (FENCE, "#", "//")
_BETWEEN = re.compile(r"(?:[\s,]+|(?:```|#|//)[^\r\n]*[\r\n])*+")
_STRAY_BYTES = re.compile("[\udc80-\udcff]+")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_NEXT_OBJECT = re.compile(r'[,}\n]\s*(\{)\s*"([^"\n]{0,200})"')
_NEXT_STRING = re.compile(r'[,\n]\s*(")()')
_LOOK_BACK = 1024  # characters kept while searching, so that a match may span two chunks


def parse(text: str) -> Any:
    """One JSON value, or the RowError that says why not."""
    try:
        try:
            value, end = _decode(text)
            if text[end:].strip():
                raise json.JSONDecodeError("Extra data", text, end)
        except json.JSONDecodeError:
            value = json.loads(text)  # which allows space at the start
    except (ValueError, RecursionError) as error:
        return _problem(error)
    return _checked(value, text)


def json_lines(lines: Iterator[Line]) -> Iterator[Entry]:
    for number, text in lines:
        if isinstance(text, RowError):
            yield f"line {number}", text
        elif (text := text.strip()) and not text.startswith(_REMARKS):
            # Lines that were cut out of an array still end with its commas.
            yield f"line {number}", _record(parse(text.removesuffix(",")))


def _record(value: Any) -> Record | RowError:
    if isinstance(value, dict | RowError):
        return value
    if isinstance(value, str):
        return {"path": value}
    return RowError("manifest", f"expected a JSON object, found {json.dumps(value):.40}")


def _problem(error: Exception) -> RowError:
    if isinstance(error, RecursionError):
        return _too_deep()
    if isinstance(error, json.JSONDecodeError):
        return RowError(
            "manifest", f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})"
        )
    return RowError("too_large", "a number has too many digits")


def _too_deep() -> RowError:
    return RowError("too_large", f"the JSON is nested deeper than the limit of {limits.JSON_DEPTH} levels")


def _checked(value: Any, text: str) -> Any:
    if "\\u" in text and _SURROGATE.search(text):
        value = Escaped(record) if isinstance(record := _record(value), dict) else value
    if len(text) <= 2 * limits.JSON_DEPTH or text.count("[") + text.count("{") <= limits.JSON_DEPTH:
        return value
    level = [value]
    for _ in range(limits.JSON_DEPTH):
        nested = (
            part.values() if isinstance(part, dict) else part
            for part in level
            if isinstance(part, dict | list)
        )
        level = [part for parts in nested for part in parts]
    return _too_deep() if any(isinstance(part, dict | list) for part in level) else value


class JsonItems:
    """The items of arrays, or objects that follow one another over many lines, as `jq` prints them.

    After a broken item, reading goes on at the next object whose first key `starts_row`, or began a good one.
    """

    def __init__(self, chunks: Chunks, starts_row: Callable[[str], bool], streamed: bool) -> None:
        self._texts = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
        self._starts_row = starts_row
        self._streamed = streamed
        self._first_keys: set[str] = set()
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0
        self._damage: RowError | None = None

    def __iter__(self) -> Iterator[Entry]:
        number, inside, whole = 0, False, True
        while mark := self._next_mark():
            if mark == "]" or (mark == "[" and not inside):
                inside = mark == "["
                self._at += 1
                continue
            number += 1
            place = self._place(number)
            value, whole = self._value()
            if isinstance(value, dict) and value and len(self._first_keys) < limits.JSON_COLUMNS:
                self._first_keys.add(next(iter(value)))
            yield place, _record(value)
            if not whole:
                self._skip_to(_NEXT_STRING if mark == '"' and not self._first_keys else _NEXT_OBJECT)
        if whole and (inside or self._damage):
            cut = RowError("manifest", "the array is cut off here, without its closing ]")
            yield self._place(number + 1), self._damage or cut

    def _place(self, number: int) -> str:
        self._count_lines()
        return f"line {self._line}, item {number}"

    def _count_lines(self) -> None:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at

    def _next_mark(self) -> str:
        while True:
            self._at = _BETWEEN.match(self._text, self._at).end()  # type: ignore[union-attr]
            mark = self._text[self._at : self._at + 1]
            in_remark = mark in "`#/" and len(self._text) - self._at < _LOOK_BACK
            if mark and not in_remark:
                return mark
            if not self._read_more():
                is_remark = self._text.startswith(_REMARKS)
                return "" if is_remark else mark

    def _read_more(self) -> bool:
        """Drop what is done with, and read until an item may be complete. False at the end."""
        self._count_lines()
        parts = [self._text[self._at :]]
        size = len(parts[0])
        enough = 0 if self._streamed else 2 * size  # so that a long item is parsed only a few times
        try:
            for text in self._texts:
                parts.append(
                    _STRAY_BYTES.sub(lambda m: decode_windows(m[0].encode("utf-8", "surrogateescape")), text)
                )
                size += len(text)
                if size > limits.LINE_BYTES or (size > enough and any(mark in text for mark in '}]"')):
                    break
        except RowError as error:
            self._damage = error
        self._text, self._at, self._counted = "".join(parts), 0, 0
        return len(parts) > 1

    def _value(self) -> tuple[Any, bool]:
        """The next value or a RowError, and whether its end was found."""
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                rest = self._text[error.pos : error.pos + 12]
                unfinished = error.msg.startswith("Unterminated") or (len(rest) < 12 and "\n" not in rest)
                if unfinished and len(self._text) - self._at > limits.LINE_BYTES:
                    self._at = len(self._text)
                    return too_long(), False
                offset = error.pos - self._at
                if not (unfinished and self._read_more()):
                    # A missing brace or quote is noticed inside the next item, so step back to its comma.
                    comma = self._text.rfind(",", self._at, self._at + offset)
                    self._at = max(self._at + 1, comma)
                    return _problem(error), False
            except (ValueError, RecursionError) as error:
                self._at += 1
                return _problem(error), False
            else:
                is_number = isinstance(value, int | float)
                if not (is_number and len(self._text) - end < 3 and self._read_more()):
                    text = self._text[self._at : _decode(self._text, self._at)[1] if is_number else end]
                    self._at += len(text)
                    return _checked(value, text), True

    def _skip_to(self, start: re.Pattern[str]) -> None:
        while True:
            for match in start.finditer(self._text, self._at):
                if start is _NEXT_STRING or match[2] in self._first_keys or self._starts_row(match[2]):
                    self._at = match.start(1)
                    return
            self._at = max(self._at, len(self._text) - _LOOK_BACK)
            if not self._read_more():
                self._at = len(self._text)
                return
