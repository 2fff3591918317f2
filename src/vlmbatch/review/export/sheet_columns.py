"""The columns of a CSV file or a sheet, and what Excel can hold of their values."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from vlmbatch.correct.cells import CUT_MARK, PREFIX
from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import valid_text
from vlmbatch.results.kinds import KINDS, Slot
from vlmbatch.results.steps import StepColumns
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.log import ExportLog
from vlmbatch.review.results import ReviewResults, ValueReader, field_reader
from vlmbatch.review.rows import ReviewRow, as_text
from vlmbatch.rows import Record

_MAX_QUESTIONS = 100  # beyond that, rows have questions of their own, and the answers stay in one cell
_NOT_FOR_READING = ("scores", "logprobs", "embedding", "prompt_tokens", "output_tokens")
MAX_CELL_LENGTH, MAX_DIGITS = 32_767, 15  # Excel's limits


class SheetColumn(NamedTuple):
    header: str
    column: str  # of the results
    read: ValueReader


def sheet_rows(job: ExportJob, columns: list[SheetColumn]) -> Iterator[ReviewRow]:
    """Reads the rows for these columns. A sheet keeps those that failed."""
    results = job.results
    used = {column.column for column in columns}
    unused = {step.column_of("embedding") for step in results.steps} - used
    steps = [step for step in results.steps if step.column in used] or results.steps
    for row in job.rows(steps, [name for name in results.schema.names if name not in unused]):
        job.sheet_notes.add(row, row.page)
        yield row


def values_of(job: ExportJob, row: ReviewRow, columns: list[SheetColumn]) -> list[object]:
    """Gives None for each cell that stays empty."""
    if row.get("error") is not None:
        job.note("Included", "a sheet also lists the rows that failed", row.name)
    values = (column.read(row) for column in columns)
    return [None if isinstance(value, float) and not math.isfinite(value) else value for value in values]


@contextmanager
def sheet_file(job: ExportJob, columns: list[SheetColumn], output: Path | None) -> Iterator[IO[bytes]]:
    """Opens the output or stdout. Then `correct` is told what it shows, unless an edited sheet stays."""
    if output is None:
        yield sys.stdout.buffer
    else:
        with ExportLog(job) as log:
            log.check(output)
            with log.create(output) as file:
                yield file
    if output is None or job.written or job.unchanged:
        job.sheet_notes.save(output, (column.column for column in columns))


def workbook_path(job: ExportJob, ending: str = ".xlsx") -> Path:
    # NAME.xlsx is likely to be the manifest.
    output = job.options.output or job.results.path.with_name(f"{job.results.path.stem}-results{ending}")
    if output.suffix.lower() not in (".xlsx", ending):
        raise UsageError(f"The workbook {output} must be a file that ends in {ending}.")
    return output


def excel_value(value: object, kind: pa.DataType) -> str | float | datetime:
    """Numbers and dates keep their type where Excel can hold them exactly. All else is text."""
    if isinstance(value, bool | float):
        return value
    if isinstance(value, int) or pa.types.is_decimal(kind):
        number = Decimal(str(value))
        return float(number) if len(number.as_tuple().digits) <= MAX_DIGITS else str(value)
    is_date = pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and not kind.tz)
    if is_date and str(value) >= "1900-03":
        return datetime.fromisoformat(str(value))
    if isinstance(value, list) and value and all(map(_is_plain_item, value)):
        return ", ".join(value)
    return as_text(value)


def _is_plain_item(item: object) -> bool:
    """Tells whether `correct` would find it again among items that are joined by commas."""
    return isinstance(item, str) and bool(item.strip()) and "," not in item and not item.startswith("[")


def fitted(job: ExportJob, text: str, place: str) -> str:
    """Cuts a text that is too long for a cell, and says so there and in the summary."""
    units = (text := valid_text(text)).encode("utf-16-le")  # in which Excel counts, so an emoji is two
    if len(units) <= 2 * MAX_CELL_LENGTH:
        return text
    job.note("Cut", f"a cell holds {MAX_CELL_LENGTH:,} characters (--to csv has the whole text)", place)
    return units[: 2 * (MAX_CELL_LENGTH - len(CUT_MARK))].decode("utf-16-le", "ignore") + CUT_MARK


def chosen_columns(job: ExportJob) -> list[SheetColumn]:
    chosen = []
    for name in job.columns:
        every = [] if job.results.find_column(name) else spread(job.results, job.results.schema.names)
        if parts := [column for column in every if column.header == name]:
            chosen += parts
        else:
            column, fields = job.results.find_field(name)
            nested = SheetColumn(".".join((column, *fields)), column, field_reader(column, fields))
            chosen += [nested] if fields else spread(job.results, [column])
    return chosen


def own_columns_first(results: ReviewResults) -> list[SheetColumn]:
    own = results.own_columns
    first_row: Record = next(results.rows(["id", *own]), {})
    # A manifest's own id column became `id`. Otherwise the id repeats the cell that names the file.
    has_own_id = all(first_row.get(name) != first_row.get("id") for name in own)
    left_out = {step.column_of(name) for step in results.steps for name in _NOT_FOR_READING}
    for step in results.steps:
        if step.name:  # the row's own error names the step that failed
            left_out |= {step.column_of(name) for name in ("error", "error_kind", "answers")} - {step.column}
    main = [step.column for step in results.steps if step.column]
    ours = [name for name in results.schema.names if name not in ("id", "source")]
    names = dict.fromkeys([*(["id"] if has_own_id else []), *own, *main, *ours, "id", "source"])
    return spread(results, [name for name in names if name in results.schema.names and name not in left_out])


def under_own_names(results: ReviewResults, columns: list[SheetColumn]) -> list[SheetColumn]:
    """Gives `input_label` its name back. Our `label` then becomes `result_label`."""
    own = {column.column: results.manifest_name(column.column) for column in columns}
    own = {column: name for column, name in own.items() if name != column}
    headers = own | {name: PREFIX + name for name in own.values()}
    return [column._replace(header=headers.get(column.header, column.header)) for column in columns]


def spread(results: ReviewResults, names: list[str]) -> list[SheetColumn]:
    """Spreads answers over a column for each question, and data over one for each field."""
    kinds = {column: (kind, step) for step in results.steps for kind, column in step.columns.items()}
    columns = []
    for name in names:
        own, step = kinds.get(name, ("", None))
        fields = getattr(results.schema.field(name).type, "names", ())
        if step and own == "answers" and step.main != "answer" and (questions := _questions(results, name)):
            header = StepColumns(step.name, step.kind).header
            # A schema may be filled in with no question, and its answer is then in the fields of `data`.
            asked = (one for one in questions if one.strip())
            columns += [SheetColumn(header(own, one), name, partial(_answer, name, one)) for one in asked]
        elif own in ("data", "confidence") and fields:
            columns += [SheetColumn(f"{name}.{one}", name, field_reader(name, [one])) for one in fields]
        else:
            columns.append(SheetColumn(name, name, field_reader(name)))
    return columns


def _questions(results: ReviewResults, column: str) -> list[str]:
    slots: dict[Slot, object] = {}
    for row in results.rows([column]):
        slots |= KINDS["answers"].cells({"answers": row[column]}) if row[column] else {}
        if len(slots) > _MAX_QUESTIONS or ("answers", None) in slots:
            return []
    return [str(question) for _, question in slots]


def _answer(column: str, question: str, row: Record) -> object:
    return next((each["answer"] for each in row[column] or () if each["question"] == question), None)


def distinct(columns: list[SheetColumn]) -> list[SheetColumn]:
    by_header: dict[str, SheetColumn] = {}
    for number, column in enumerate(columns, 1):
        if not column.header.strip():
            column = column._replace(header=f"column_{number}")
        while column.header in by_header:
            column = column._replace(header=f"{column.header}_")
        by_header[column.header] = column
    return list(by_header.values())
