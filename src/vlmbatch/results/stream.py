"""Results on stdout: JSONL for programs, readable lines for a terminal."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TextIO

import pyarrow as pa

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import without_secrets
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.terminal import printable
from vlmbatch.results.values import encoder, json_line
from vlmbatch.rows import Outcome, Record

# For each step of a job, what takes its task's record out of a row of the table.
StepRecords = Mapping[str, Callable[[Record], Record]]


class ReaderGone(Exception):
    """Whatever read stdout has stopped, as `head` does."""


class RowWriter:
    """Writes outcomes to a stream. `carried` are the input's columns."""

    def __init__(self, stream: TextIO, carried: pa.Schema, has_extra: bool, steps: StepRecords) -> None:
        self._steps = steps
        self._stream, self._carried, self._has_extra = stream, carried, has_extra
        self._encode_cells = encoder(carried)
        self._fields: list[pa.Field] | None = None

    def write(self, outcome: Outcome, fields: list[pa.Field]) -> None:
        """The task's `fields` grow when a pipe brings its first video."""
        if fields is not self._fields:
            self._fields, self._encode = fields, encoder(fields)
            self._columns = ResultSchema(fields, self._carried, self._has_extra)
        row, records = outcome.row, map(self._encode, outcome.records)
        for flat in self._columns.flatten(
            row.id, row.source, records, self._encode_cells(row.cells), row.extra
        ):
            write_row(self._stream, flat, self._steps)


def write_row(stream: TextIO, row: Record, steps: StepRecords | None = None) -> None:
    write_lines(stream, [row], readable(row, steps))


def write_lines(stream: TextIO, rows: Iterable[Record], lines: Iterable[str]) -> None:
    """Writes `lines` to a terminal, and `rows` to anything else."""
    try:
        if stream.isatty():
            text = "".join(printable(without_secrets(line)) + "\n" for line in lines)
            stream.buffer.write(text.encode(stream.encoding, "backslashreplace"))
        else:
            stream.buffer.writelines(map(json_line, rows))
        stream.buffer.flush()
    except BrokenPipeError as error:
        raise ReaderGone from error
    except OSError as error:
        raise VlmbatchError(f"Cannot write to stdout: {error.strerror}.") from error


def row_name(row: Record) -> str:
    name = row["id"] if row.get("start") is None else f"{row['id']} [{row['start']:g}-{row['end']:g} s]"
    return name if row.get("page") is None else f"{name} [page {row['page']}]"


def readable(row: Record, steps: StepRecords | None = None) -> Iterator[str]:
    name, texts = row_name(row), _results(row)
    if steps:
        texts = (f"{step}: {text}" for step, own in steps.items() for text in _results(own(row)))
    lines = [line for text in texts for line in text.splitlines()] or [""]
    if len(lines) == 1:
        yield f"{name}: {lines[0]}"
    else:
        yield f"{name}:"
        yield from (f"  {line}" for line in lines)


def _results(row: Record) -> Iterator[str]:
    if row["error"] is not None:
        yield f"error ({row['error_kind']}): {row['error']}"
    elif "caption" in row:
        yield _ended(row["caption"], row)
    elif "labels" in row:
        yield ", ".join(row["labels"] or ["no label"])
    elif "label" in row:
        yield "no label" if row["label"] is None else _scored(row["label"], row.get("score"))
    elif row.get("data") is not None:
        yield json.dumps(row["data"], ensure_ascii=False)
    elif "answers" in row:
        yield from (f"{each['question']} {_ended(each['answer'], each)}" for each in row["answers"] or ())
    elif "boxes" in row:
        yield from map(_box, row["boxes"]) if row["boxes"] else ["nothing found"]
    elif (vector := row.get("embedding")) is not None:
        yield f"[{', '.join(f'{value:.3f}' for value in vector[:4])}, ...] ({len(vector)} numbers)"
    else:
        yield "ok"


def _ended(text: str | None, record: Record) -> str:
    marks: dict[Any, str] = {"length": " [cut off]", "repetition": " [looped]"}
    return (text or "") + marks.get(record.get("finish_reason"), "")


def _scored(text: str, score: float | None) -> str:
    return text if score is None else f"{text} ({score:.0%})"


def _box(box: Record) -> str:
    corners = "({x1:.0f}, {y1:.0f}) to ({x2:.0f}, {y2:.0f})".format(**box)
    time = "" if box.get("time") is None else f" at {box['time']:g} s"
    return f"{_scored(box['label'], box.get('score'))} {corners}{time}"
