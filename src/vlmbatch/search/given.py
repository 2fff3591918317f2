"""Results that are searched as they are: for the words in their text, or by the vectors that they hold."""

import json
import logging
import mmap
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import valid_text
from vlmbatch.inputs.values import JsonColumns, is_list
from vlmbatch.results import formats
from vlmbatch.results.steps import JobColumns, our_columns
from vlmbatch.rows import Record
from vlmbatch.store import ResultFile, open_results
from vlmbatch.store.editing import publish_inputs

log = logging.getLogger("vlmbatch")

_TEXTS = ("text", "caption", "each_text", "each_caption")
_PLACES = ("id", "source", "page", "start", "end")
_ROWS_AT_ONCE = 8192
_LINE_ENDS = (b"}\n", b"}\r\n")
_decode = json.JSONDecoder().raw_decode


class TextBatch(NamedTuple):
    texts: pa.Array  # all of each row's text
    place: Callable[[int], Record]  # gives a row's id, source and page or times


class ResultTable(ResultFile):
    """A result in memory."""

    def __init__(self, table: pa.Table, settings: Record | None) -> None:
        super().__init__(Path("the table"), settings)
        self.table, self.schema = table, table.schema


class GivenResult:
    """`columns` are those of its first row, as to know a JSONL file's for sure may take reading it all."""

    def __init__(self, file: ResultFile) -> None:
        self.file, self._is_plain_json = file, False
        if isinstance(file, ResultTable) or formats.is_parquet(file.path):
            self.columns = file.schema
            return
        with open(file.path, "rb") as lines:
            first = lines.readline()
        self._is_plain_json = first.startswith(b'{"')
        if self._is_plain_json:
            (seen := JsonColumns()).add(json.loads(first))
        self.columns = pa.schema(seen.settle(pa.string())) if self._is_plain_json else file.schema

    @classmethod
    def open(cls, name: str) -> "GivenResult | None":
        """Gives None for any other input."""
        if Path(name).suffix.lower() in (".jsonl", ".parquet") and os.path.isfile(name):
            publish_inputs([name])
            with suppress(VlmbatchError, ValueError):
                return cls.of(open_results(name))
        return None

    @classmethod
    def of(cls, file: ResultFile) -> "GivenResult | None":
        names = set((given := cls(file)).columns.names)
        return given if "id" in names and not names.isdisjoint(("error_kind", "lines")) else None

    @property
    def has_vectors(self) -> bool:
        return "embedding" in self.columns.names

    @property
    def places(self) -> list[str]:
        """The columns that say what a row is about. A manifest's `page` is none."""
        return [name for name in our_columns(self.columns.names) if name in _PLACES]

    def text_columns(self, is_asked: bool) -> list[str]:
        """Gives those that `ocr` and `caption` wrote, in this run or in one whose result was its input.

        Unless text `is_asked` for, a manifest's does not count, and an earlier run's loses to vectors.
        """
        names = self.columns.names
        steps = (
            self.file.steps if "task" in (self.file.settings or ()) else JobColumns.guessed(self.columns)
        ).steps
        own = [step.column(step.kind.main) for step in steps if step.kind.main in _TEXTS]
        own += ["text"] * ("lines" in names and not self.has_vectors)
        is_chained = "input_error_kind" in names and bool(own or not self.has_vectors)
        carried = [name for name in names if re.fullmatch("(input_)*(text|caption)", name)]
        return [name for name in dict.fromkeys(own + carried * (is_asked or is_chained)) if name in names]

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        file = self.file
        if isinstance(file, ResultTable):
            yield from map(pa.table, file.table.select(names).to_batches(_ROWS_AT_ONCE))
        elif formats.is_parquet(file.path):
            yield from map(pa.table, formats.read_batches(file.path, names, _ROWS_AT_ONCE))
        else:
            rows, schema = file.rows(names), pa.schema(map(file.schema.field, names))
            while some := list(islice(rows, _ROWS_AT_ONCE // 8)):
                yield pa.Table.from_pylist(some, schema)

    def texts(self, columns: list[str]) -> Iterator[TextBatch]:
        places = self.places
        if self._is_plain_json:
            yield from self._texts_in_lines(columns)
            return
        for table in self.tables([*places, *columns]):
            texts = [_as_text(table[name].combine_chunks()) for name in columns]
            joined = texts[0] if len(texts) == 1 else pc.binary_join_element_wise(*texts, "\n")
            yield TextBatch(joined, partial(_row_of, table.select(places)))

    def _texts_in_lines(self, columns: list[str]) -> Iterator[TextBatch]:
        """Parses only the text of each line, and the rest of a hit's. OCR's boxes are most of a line."""
        first, *others = (json.dumps(name, ensure_ascii=False).encode() + b":" for name in columns)
        with open(self.file.path, "rb", buffering=2**18) as file:
            whole = mmap.mmap(
                file.fileno(), 0, access=mmap.ACCESS_READ
            )  # which outlasts a newer file's rename

            def place(ends: list[int], number: int, at: int) -> Record:
                return self._parsed(self.places, whole[ends[at] : ends[at + 1]], number + at)

            number, ends = 1, [0]
            while True:
                texts, ends = list[bytes](), ends[-1:]
                for line in islice(file, _ROWS_AT_ONCE):
                    text = _text_in(line, first)
                    for key in others:
                        more = _text_in(line, key)
                        text = None if text is None or more is None else text + b"\n" + more
                    if text is None:
                        record = self._parsed(columns, line, number + len(texts))
                        text = valid_text(_joined(list(record.values()))).encode()
                    texts.append(text)
                    ends.append(ends[-1] + len(line))
                if not texts:
                    return
                yield TextBatch(pa.array(texts, pa.binary()).view(pa.string()), partial(place, ends, number))
                number += len(texts)

    def _parsed(self, names: list[str], line: bytes, number: int) -> Record:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line.strip(b"\x1a \t\r\n") or b"{}"), dict):
                return {name: record.get(name) for name in names}
        place = f"{self.file.path}, line {number}"
        if line.endswith(b"\n"):
            raise VlmbatchError(f"{place} is not JSON; results have one object on each line.")
        log.warning(f"{place} is cut off, and is left out.")
        return {}


def _row_of(table: pa.Table, at: int) -> Record:
    return table[at : at + 1].to_pylist()[0]


def _joined(values: list[object]) -> str:
    """A step on crops has a list of texts."""
    return "\n".join(_joined(one) if isinstance(one, list) else str(one) for one in values if one is not None)


def _text_in(line: bytes, key: bytes) -> bytes | None:
    """Gives a top-level string of a JSON object, or None where it takes a parser to be sure of it."""
    at = line.find(key)
    if at < 0 or line.count(b"{", 0, at) != line.count(b"}", 0, at) + 1 or not line.endswith(_LINE_ENDS):
        return None
    start = at + len(key) + 1 + line.startswith(b" ", at + len(key))
    if not line.startswith(b'"', start - 1):
        return b"" if line.startswith(b"null", start - 1) else None
    text = line[start : line.find(b'"', start)].replace(b"\\n", b"\n")
    if b"\\" not in text:
        return text
    try:
        return valid_text(_decode(line[start - 1 :].decode())[0]).encode()
    except ValueError:
        return None


def _as_text(column: pa.Array) -> pa.Array:
    if is_list(column.type):
        return pa.array([_joined(own or []) for own in column.to_pylist()], pa.string())
    return column.cast(pa.string()).fill_null("")
