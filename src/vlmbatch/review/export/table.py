"""A CSV file for spreadsheets, in which no cell runs as a formula."""

import codecs
import csv
import math
import re
import sys
from functools import partial
from operator import itemgetter
from typing import IO

import pyarrow as pa

from vlmbatch.files import replacing
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import check_replaceable
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.rows import ValueReader, as_text
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff\u200b]*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_MAX_QUESTIONS = 100  # beyond that, rows have questions of their own, and the answers stay in one cell


def write_csv(job: ExportJob) -> str:
    output = job.options.output
    if output is None:
        rows, failed = _write(job.results, sys.stdout.buffer)
    else:
        check_replaceable(output, job)
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            file.write(codecs.BOM_UTF8)  # without it, Excel reads the file in the local code page
            rows, failed = _write(job.results, file)
    return f"Wrote {counted(rows, 'row')}, {failed:,} of them failed, to {output or 'stdout'}."


def _write(results: ResultFile, file: IO[bytes]) -> tuple[int, int]:
    columns = _columns(results)
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    writer.writerow(map(_cell, columns))
    rows = failed = 0
    for row in results.rows():
        writer.writerow(_cell(read(row)) for read in columns.values())
        rows += 1
        failed += row.get("error") is not None
    file.flush()
    return rows, failed


def _columns(results: ResultFile) -> dict[str, ValueReader]:
    """Spreads `answers` over a column for each question, and `data` over one for each field."""
    columns: dict[str, ValueReader] = {}
    for field in results.schema:
        parts: dict[str, ValueReader] = {field.name: itemgetter(field.name)}
        if field.name == "answers" and (questions := _questions(results)):
            parts = {question: partial(_answer, question) for question in questions}
        elif field.name == "data" and pa.types.is_struct(field.type) and field.type.num_fields:
            parts = {f"data.{part.name}": partial(_data_field, part.name) for part in field.type}
        for name, read in parts.items():
            while name in columns:
                name += "_"
            columns[name] = read
    return columns


def _questions(results: ResultFile) -> list[str]:
    questions: dict[str, None] = {}
    for row in results.rows(["answers"]):
        asked = [answer["question"] for answer in row["answers"] or ()]
        questions.update(dict.fromkeys(asked))
        if len(questions) > _MAX_QUESTIONS or len(set(asked)) < len(asked):
            return []
    return list(questions)


def _answer(question: str, row: Record) -> object:
    return next((each["answer"] for each in row["answers"] or () if each["question"] == question), None)


def _data_field(name: str, row: Record) -> object:
    return (row["data"] or {}).get(name)


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str) and _FORMULA.match(value) and not _NEGATIVE.fullmatch(value):
        return f"'{value}"
    return as_text(value)
