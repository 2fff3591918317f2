"""CSV files and new workbooks for spreadsheets, in which no cell runs as a formula."""

import codecs
import csv
import functools
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO

import pyarrow as pa
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from vlmbatch.errors import UsageError
from vlmbatch.files import file_id
from vlmbatch.inputs.names import format_extension, unescaped
from vlmbatch.inputs.readers import WORKBOOKS
from vlmbatch.inputs.values import FORMULA
from vlmbatch.results.terminal import counted, printable
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.sheet_columns import (
    MAX_DIGITS,
    SheetColumn,
    chosen_columns,
    distinct,
    excel_value,
    fitted,
    own_columns_first,
    sheet_file,
    sheet_rows,
    spread,
    under_own_names,
    values_of,
    workbook_path,
)
from vlmbatch.review.rows import as_text

_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MAX_ROWS, _MAX_COLUMNS = 1_048_575, 16_384  # Excel's limits
_NUMBER = re.compile(r"(?!-0[0.]*$)-?(?:0|[1-9][0-9]{0,10})(?:\.([0-9]+))?")  # longer ones are barcodes
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")  # 1.234 is over a thousand in much of the world
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}:[0-9]{2})?")


def write_csv(job: ExportJob) -> str:
    columns = distinct(chosen_columns(job) or spread(job.results, job.results.schema.names))
    with sheet_file(job, columns, output := job.options.output) as file:
        if output:  # without it, Excel reads the file in the local code page
            file.write(codecs.BOM_UTF8)
        _write_csv(job, columns, file, is_terminal=not output and sys.stdout.isatty())
    return f"{counted(job.exported, 'row')} {f'in {output}' if output else 'to stdout'}"


def write_xlsx(job: ExportJob) -> str:
    from vlmbatch.review.export.workbook import fill_workbook

    scopes = {unescaped(origin.scope) for origin in job.results.file.origins()}
    inputs = filter(None, (*scopes, job.options.workbook))
    if job.options.output and file_id(job.options.output) in map(file_id, inputs):
        raise UsageError(f"{job.options.output} is the run's own input; name another output with -o.")
    if (headline := fill_workbook(job)) is not None:
        return headline
    output = workbook_path(job)
    columns = distinct(under_own_names(job.results, chosen_columns(job) or own_columns_first(job.results)))
    if len(columns) > _MAX_COLUMNS:
        raise UsageError(f"A sheet holds {_MAX_COLUMNS:,} columns; choose some with --columns.")
    was_text = bool(scopes) and all(format_extension(scope) in ("csv", "tsv", *WORKBOOKS) for scope in scopes)
    typed = _types_in_text(job) if was_text else {}
    types = [typed.get(column.column, job.results.schema.field(column.column).type) for column in columns]
    with sheet_file(job, columns, output) as file:
        file.write(_new_workbook(job, columns, types, output.parent))
    return f"{counted(job.exported, 'row')} in {output}"


def _write_csv(job: ExportJob, columns: list[SheetColumn], file: IO[bytes], is_terminal: bool) -> None:
    def cell(value: object) -> str:
        text = "" if value is None else as_text(value)
        if isinstance(value, str) and FORMULA.match(text) and not _NEGATIVE.fullmatch(text):
            text = f"'{text}"
        return "\n".join(map(printable, text.split("\n"))) if is_terminal else text

    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    writer.writerow(cell(column.header) for column in columns)
    writer.writerows(map(cell, values) for values in _values(job, columns))
    file.flush()


def _new_workbook(
    job: ExportJob, columns: list[SheetColumn], types: list[pa.DataType], folder: Path
) -> bytes:
    """XlsxWriter's own files go beside the output, so that one disk needs room and an error can name it."""
    packed = io.BytesIO()  # as its zip file, once failed, would go on to write when it is collected
    with tempfile.TemporaryDirectory(prefix=".vlmbatch-", dir=folder) as scratch:
        workbook = xlsxwriter.Workbook(
            packed, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}
        )
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # equal results then give an equal file
        try:
            _write_sheet(job, columns, types, workbook)
            workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None
    return packed.getvalue()


def _write_sheet(
    job: ExportJob, columns: list[SheetColumn], types: list[pa.DataType], workbook: xlsxwriter.Workbook
) -> None:
    shown_as = functools.cache(lambda code: workbook.add_format({"num_format": code}))
    widths = [len(column.header) for column in columns]
    sheet = workbook.add_worksheet("Results")
    sheet.freeze_panes(1, 0)
    bold = workbook.add_format({"bold": True, "num_format": "@"})
    for position, column in enumerate(columns):
        sheet.write_string(0, position, _excel_text(job, column.header, "row 1"), bold)
    for number, values in enumerate(_values(job, columns), 1):
        if number > _MAX_ROWS:
            raise UsageError(f"A sheet holds {_MAX_ROWS:,} rows, and the results have more; use --to csv.")
        for position, (value, kind) in enumerate(zip(values, types, strict=True)):
            if value is None or value == "":
                continue
            cell = excel_value(value, kind)
            widths[position] = max(widths[position], len(str(cell)) if isinstance(value, str) else 8)
            if isinstance(cell, datetime):
                code = "yyyy-mm-dd" if len(str(value)) == 10 else "yyyy-mm-dd hh:mm:ss"
                sheet.write_datetime(number, position, cell, shown_as(code))
            elif isinstance(cell, str):  # the format keeps `00101` text when it is retyped
                sheet.write_string(
                    number, position, _excel_text(job, cell, f"row {number + 1}"), shown_as("@")
                )
            elif isinstance(value, str) and (found := _NUMBER.fullmatch(value)) and found[1]:
                sheet.write_number(number, position, cell, shown_as("0." + "0" * len(found[1])))
            else:
                sheet.write(number, position, cell)
    for position, width in enumerate(widths):
        sheet.set_column(position, position, min(width + 3, 60))
    sheet.autofilter(0, 0, job.exported, len(columns) - 1)


def _types_in_text(job: ExportJob) -> dict[str, pa.DataType]:
    """Finds the manifest's columns whose every cell is a number, or a date, that Excel shows as it was."""
    own = job.results.own_columns
    numbers, dates, grouped, fractional = set(own), set(own), set[str](), set[str]()
    for row in job.results.rows(own):
        for name in (one for one in numbers | dates if row[one] not in (None, "")):
            text = str(row[name])
            if not _NUMBER.fullmatch(text) or sum(map(str.isdigit, text)) > MAX_DIGITS:
                numbers.discard(name)
            elif "." in text:
                (grouped if _THOUSANDS.fullmatch(text) else fractional).add(name)
            if not _is_date(text):
                dates.discard(name)
    numbers -= grouped - fractional
    return dict.fromkeys(numbers, pa.decimal128(38)) | dict.fromkeys(dates, pa.date64())


def _is_date(text: str) -> bool:
    try:
        return bool(_DATE.fullmatch(text) and datetime.fromisoformat(text))
    except ValueError:
        return False


def _excel_text(job: ExportJob, text: str, place: str) -> str:
    # XlsxWriter takes a string in <r> tags for its own rich text, and does not escape it.
    return fitted(job, f"{text}\u2060" if text.startswith("<r>") else text, place)


def _values(job: ExportJob, columns: list[SheetColumn]) -> Iterator[list[object]]:
    for row in sheet_rows(job, columns):
        job.exported += 1
        yield values_of(job, row, columns)
