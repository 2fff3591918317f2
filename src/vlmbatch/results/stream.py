"""Results on stdout: JSONL for programs, readable lines for a terminal."""

from collections.abc import Iterable, Iterator
from typing import TextIO

import pyarrow as pa

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.results.doubt import Doubt
from vlmbatch.results.kinds import Kind
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.steps import JobColumns
from vlmbatch.results.terminal import printable
from vlmbatch.results.values import encoder, json_line
from vlmbatch.rows import Outcome, Record


class ReaderGone(Exception):
    """Whatever read stdout has stopped, as `head` does."""


class RowWriter:
    """Writes outcomes to a stream. `carried` are the input's columns."""

    def __init__(self, stream: TextIO, carried: pa.Schema, has_extra: bool, steps: JobColumns) -> None:
        self._stream, self._carried, self._has_extra, self._steps = stream, carried, has_extra, steps
        self._encode_cells = encoder(carried)
        self._fields: list[pa.Field] | None = None
        self.doubtful = 0  # rows

    def write(self, outcome: Outcome, fields: list[pa.Field]) -> None:
        """The steps' `fields` grow when a model is loaded, or a pipe brings its first video."""
        if fields is not self._fields:
            self._fields, self._encode = fields, encoder(fields)
            self._schema = ResultSchema(fields, self._carried, self._has_extra)
            self._doubt = Doubt(self._steps, self._schema.schema.names)
        row, records = outcome.row, map(self._encode, outcome.records)
        rows = self._schema.flatten(row.id, row.source, records, self._encode_cells(row.cells), row.extra)
        self.doubtful += sum(map(self._doubt.holds, rows))
        write_lines(self._stream, rows, readable(outcome, self._steps))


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


def readable(outcome: Outcome, columns: JobColumns) -> Iterator[str]:
    for part, record in zip(outcome.parts, outcome.records, strict=True):
        name, shown = row_name(record | {"id": outcome.row.id}), columns.shown(part)
        texts = (
            f"{step.name}: {text}" if step.name else text
            for step in columns.steps
            for text in _results(step.kind, part.place | shown[step.name] if step.name else record)
        )
        lines = [line for text in texts for line in text.splitlines()] or [""]
        if len(lines) == 1:
            yield f"{name}: {lines[0]}"
        else:
            yield f"{name}:"
            yield from (f"  {line}" for line in lines)


def _results(kind: Kind, record: Record) -> Iterator[str]:
    if record.get("error") is not None:
        yield f"error ({record['error_kind']}): {record['error']}"
    elif kind.main in record:
        yield from kind.lines(record)
    elif "error" in record:  # a dry run has no results
        yield "ok"
    else:
        yield "skipped"
