"""A CSV file for spreadsheets, in which no cell runs as a formula."""

import codecs
import csv
import io
import math
import re
import sys
from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

from vlmbatch.files import replacing
from vlmbatch.review.export.columns import as_text
from vlmbatch.review.export.folder import check_replaceable
from vlmbatch.review.export.job import ExportOptions, Summary, counted
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff\u200b]*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MOST_QUESTIONS = 100  # beyond that, rows have questions of their own, and the answers stay in one cell
Column = tuple[str, Callable[[Record], Any]]


def export(results: ResultFile, options: ExportOptions, summary: Summary) -> None:
    if options.output is None:
        written = _write(results, sys.stdout.buffer)
    else:
        check_replaceable(options.output, results, options.overwrite)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(options.output) as file:
            file.write(codecs.BOM_UTF8)  # or Excel takes the file for the local code page
            written = _write(results, file)
    rows, failed = written
    summary.headline = (
        f"Wrote {counted(rows, 'row')}, {failed:,} of them failed, to {options.output or 'stdout'}."
    )


def _write(results: ResultFile, file: IO[bytes]) -> tuple[int, int]:
    columns = [column for field in results.schema for column in _columns(field, results)]
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    rows = failed = 0
    try:
        writer = csv.writer(text)
        writer.writerow(_cell(name) for name in _distinct([name for name, _ in columns]))
        for row in results.rows():
            writer.writerow(_cell(read(row)) for _, read in columns)
            rows += 1
            failed += row.get("error") is not None
    finally:
        text.detach()
    return rows, failed


def _columns(field: pa.Field, results: ResultFile) -> list[Column]:
    """One for each question, and for each field of `data`."""
    name = field.name
    if name == "answers" and (questions := _questions(results)):
        return [(question, _answer_to(question)) for question in questions]
    if name == "data" and pa.types.is_struct(field.type) and field.type.num_fields:
        return [(f"data.{part.name}", _field_of_data(part.name)) for part in field.type]
    return [(name, lambda row: row.get(name))]


def _questions(results: ResultFile) -> list[str]:
    questions: dict[str, None] = {}
    for row in results.rows():
        asked = [answer["question"] for answer in row.get("answers") or ()]
        questions.update(dict.fromkeys(asked))
        if len(questions) > _MOST_QUESTIONS or len(set(asked)) < len(asked):
            return []
    return list(questions)


def _answer_to(question: str) -> Callable[[Record], Any]:
    return lambda row: next(
        (a["answer"] for a in row.get("answers") or () if a["question"] == question), None
    )


def _field_of_data(name: str) -> Callable[[Record], Any]:
    return lambda row: (row.get("data") or {}).get(name)


def _distinct(names: list[str]) -> list[str]:
    seen: dict[str, None] = {}
    for name in names:
        while name in seen:
            name += "_"
        seen[name] = None
    return list(seen)


def _cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE.fullmatch(value):
        return f"'{value}"
    return as_text(value)
