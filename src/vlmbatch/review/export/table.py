"""CSV and Excel files for spreadsheets, in which no cell runs as a formula."""

import codecs
import csv
import math
import re
import sys
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa
import xlsxwriter

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import valid_text
from vlmbatch.results.terminal import counted, printable
from vlmbatch.review.export.destination import ExportLog
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.results import ReviewResults, ValueReader, field_reader
from vlmbatch.review.rows import as_text
from vlmbatch.rows import Record

_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff\u200b]*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MAX_QUESTIONS = 100  # beyond that, rows have questions of their own, and the answers stay in one cell
_NOT_FOR_READING = ("scores", "logprobs", "embedding", "prompt_tokens", "output_tokens")
_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_LENGTH, _MAX_DIGITS = 1_048_575, 16_384, 32_767, 15  # Excel's limits


class _SheetColumn(NamedTuple):
    header: str
    column: str  # of the results
    read: ValueReader


def write_csv(job: ExportJob) -> str:
    columns = _distinct(_chosen_columns(job) or _spread(job.results, job.results.schema.names))
    if (output := job.options.output) is None:
        _write_csv(job, columns, sys.stdout.buffer, is_terminal=sys.stdout.isatty())
    else:
        with ExportLog(job) as log:
            log.check(output)
            with log.create(output) as file:
                file.write(codecs.BOM_UTF8)  # without it, Excel reads the file in the local code page
                _write_csv(job, columns, file, is_terminal=False)
    return f"{counted(job.exported, 'row')} {f'in {output}' if output else 'to stdout'}"


def write_xlsx(job: ExportJob) -> str:
    # NAME.xlsx is likely to be the manifest.
    output = job.options.output or job.results.path.with_name(f"{job.results.path.stem}-results.xlsx")
    if output.suffix.lower() != ".xlsx":
        raise UsageError(f"The workbook {output} must be a file that ends in .xlsx.")
    columns = _distinct(
        _under_own_names(job.results, _chosen_columns(job) or _own_columns_first(job.results))
    )
    if len(columns) > _MAX_COLUMNS:
        raise UsageError(f"A sheet holds {_MAX_COLUMNS:,} columns; choose some with --columns.")
    with ExportLog(job) as log:
        log.check(output)
        with log.create(output) as file, xlsxwriter.Workbook(file, {"constant_memory": True}) as workbook:
            _write_workbook(job, columns, workbook)
    return f"{counted(job.exported, 'row')} in {output}"


def _write_csv(job: ExportJob, columns: list[_SheetColumn], file: IO[bytes], is_terminal: bool) -> None:
    def cell(value: object) -> str:
        text = "" if _is_empty(value) else as_text(value)
        if isinstance(value, str) and _FORMULA.match(text) and not _NEGATIVE.fullmatch(text):
            text = f"'{text}"
        return "\n".join(map(printable, text.split("\n"))) if is_terminal else text

    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    writer.writerow(cell(column.header) for column in columns)
    writer.writerows(map(cell, values) for values in _values(job, columns))
    file.flush()


def _write_workbook(job: ExportJob, columns: list[_SheetColumn], workbook: xlsxwriter.Workbook) -> None:
    workbook.set_properties({"created": datetime(2000, 1, 1)})  # equal results then give an equal file
    workbook.use_zip64()
    text_format = workbook.add_format({"num_format": "@"})  # so that `00101` stays text when it is retyped
    date_formats = {10: workbook.add_format({"num_format": "yyyy-mm-dd"})}
    time_format = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
    types = [job.results.schema.field(column.column).type for column in columns]
    widths = [len(column.header) for column in columns]
    sheet = workbook.add_worksheet("Results")
    sheet.freeze_panes(1, 0)
    bold = workbook.add_format({"bold": True, "num_format": "@"})
    for position, column in enumerate(columns):
        sheet.write_string(0, position, column.header, bold)
    for number, values in enumerate(_values(job, columns), 1):
        if number > _MAX_ROWS:
            raise UsageError(f"A sheet holds {_MAX_ROWS:,} rows, and the results have more; use --to csv.")
        for position, value in enumerate(values):
            if _is_empty(value):
                continue
            cell = _excel_value(value, types[position])
            widths[position] = max(widths[position], len(str(cell)) if isinstance(value, str) else 8)
            if isinstance(cell, datetime):
                sheet.write_datetime(number, position, cell, date_formats.get(len(str(value)), time_format))
            elif not isinstance(cell, str):
                sheet.write(number, position, cell)
            elif sheet.write_string(number, position, _excel_text(cell), text_format):
                job.note("Cut", f"a cell holds {_MAX_CELL_LENGTH:,} characters", f"row {number + 1}")
    for position, width in enumerate(widths):
        sheet.set_column(position, position, min(width + 3, 60))
    sheet.autofilter(0, 0, job.exported, len(columns) - 1)


def _excel_value(value: object, kind: pa.DataType) -> str | float | datetime:
    """Numbers and dates keep their type where Excel can hold them exactly. All else is text."""
    if isinstance(value, bool | float):
        return value
    if isinstance(value, int) or pa.types.is_decimal(kind):
        number = Decimal(str(value))
        return float(number) if len(number.as_tuple().digits) <= _MAX_DIGITS else str(value)
    is_date = pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and not kind.tz)
    if is_date and str(value) >= "1900-03":
        return datetime.fromisoformat(str(value))
    if isinstance(value, list) and value and all(isinstance(each, str) and "," not in each for each in value):
        return ", ".join(value)
    return as_text(value)


def _excel_text(text: str) -> str:
    # XlsxWriter takes a string in <r> tags for its own rich text, and does not escape it.
    return valid_text(f"{text}\u2060" if text.startswith("<r>") else text)


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _values(job: ExportJob, columns: list[_SheetColumn]) -> Iterator[list[object]]:
    """Yields each row's cells. A sheet keeps the rows that failed, with their errors."""
    results = job.results
    used = {column.column for column in columns}
    unused = {step.columns.get("embedding") for step in results.steps} - used
    steps = [step for step in results.steps if step.column in used] or results.steps
    for row in job.rows(steps, [name for name in results.schema.names if name not in unused]):
        job.exported += 1
        if row.get("error") is not None:
            job.note("Included", "a sheet also lists the rows that failed", row["id"])
        yield [column.read(row) for column in columns]


def _chosen_columns(job: ExportJob) -> list[_SheetColumn]:
    chosen = []
    for name in job.columns:
        spread = [] if job.results.find_column(name) else _spread(job.results, job.results.schema.names)
        if parts := [column for column in spread if column.header == name]:
            chosen += parts
        else:
            column, fields = job.results.find_field(name)
            nested = _SheetColumn(".".join((column, *fields)), column, field_reader(column, fields))
            chosen += [nested] if fields else _spread(job.results, [column])
    return chosen


def _own_columns_first(results: ReviewResults) -> list[_SheetColumn]:
    own = results.own_columns
    first_row: Record = next(results.rows(["id", *own]), {})
    # A manifest's own id column became `id`. Otherwise the id repeats the cell that names the file.
    has_own_id = all(first_row.get(name) != first_row.get("id") for name in own)
    left_out = {step.columns.get(name) for step in results.steps for name in _NOT_FOR_READING}
    for step in results.steps:
        if step.name:  # the row's own error names the step that failed
            left_out |= {step.columns.get(name) for name in ("error", "error_kind", "answers")} - {
                step.column
            }
    main = [step.column for step in results.steps if step.column]
    ours = [name for name in results.schema.names if name not in ("id", "source")]
    names = dict.fromkeys([*(["id"] if has_own_id else []), *own, *main, *ours, "id", "source"])
    return _spread(results, [name for name in names if name in results.schema.names and name not in left_out])


def _under_own_names(results: ReviewResults, columns: list[_SheetColumn]) -> list[_SheetColumn]:
    """Gives `input_label` its name back. Our `label` then becomes `result_label`."""
    own = {column.column: results.manifest_name(column.column) for column in columns}
    own = {column: name for column, name in own.items() if name != column}
    headers = own | {name: f"result_{name}" for name in own.values()}
    return [column._replace(header=headers.get(column.header, column.header)) for column in columns]


def _spread(results: ReviewResults, names: list[str]) -> list[_SheetColumn]:
    """Spreads answers over a column for each question, and data over one for each field."""
    kinds = {column: (kind, step) for step in results.steps for kind, column in step.columns.items()}
    columns = []
    for name in names:
        (kind, step), fields = (
            kinds.get(name, ("", None)),
            getattr(results.schema.field(name).type, "fields", ()),
        )
        if step and kind == "answers" and step.kind != "answer" and (questions := _questions(results, name)):
            prefix = f"{step.name}." if step.name else ""
            columns += [_SheetColumn(prefix + each, name, partial(_answer, name, each)) for each in questions]
        elif kind in ("data", "confidence") and fields:
            columns += [_SheetColumn(f"{name}.{f.name}", name, field_reader(name, [f.name])) for f in fields]
        else:
            columns.append(_SheetColumn(name, name, field_reader(name)))
    return columns


def _questions(results: ReviewResults, column: str) -> list[str]:
    questions: dict[str, None] = {}
    for row in results.rows([column]):
        asked = [answer["question"] for answer in row[column] or ()]
        questions.update(dict.fromkeys(asked))
        if len(questions) > _MAX_QUESTIONS or len(set(asked)) < len(asked):
            return []
    return list(questions)


def _answer(column: str, question: str, row: Record) -> object:
    return next((each["answer"] for each in row[column] or () if each["question"] == question), None)


def _distinct(columns: list[_SheetColumn]) -> list[_SheetColumn]:
    by_header: dict[str, _SheetColumn] = {}
    for column in columns:
        while column.header in by_header:
            column = column._replace(header=f"{column.header}_")
        by_header[column.header] = column
    return list(by_header.values())
