"""Lists of labels or questions, as people save them: lines, a spreadsheet's columns, or JSON."""

import csv
import json
import logging
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import extension
from vlmbatch.inputs.text import read_text
from vlmbatch.rows import column_key

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | {0xA0: " "}
_REMARK = re.compile(r'```|#+(\s|$)|//\s|"?sep=.\W*$|[-=]{3,}$')
_MARKER = re.compile(r"([-*•]|\d+[.)])\s+")
_JSON = re.compile(r'\[\s*["{\]]|\{\s*"')
_JSON_REMARK = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/|^[ \t]*(?:```|#)[^\n]*', re.S | re.M)
_JSON_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"[,;]*|“([^“”]*)”')
_DELIMITERS = "\t;,|"


class Entry(NamedTuple):
    place: str  # for messages
    text: str
    description: str = ""
    is_bare: bool = False  # a line without quotes, so that it may hold several cells


def read_questions(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    entries = parse_list(read_text(path, encoding), os.fspath(path), ("question", "questions"))
    questions = [entry.text for entry in entries if entry.text]
    if not questions:
        raise UsageError(f"{path} has no questions.")
    return questions


def parse_json(text: str, name: str) -> Any:
    """Comments, a comma before a bracket and a Markdown fence are passed over."""
    for noise in (_JSON_REMARK, _JSON_LAST_COMMA):  # blanked, so that an error's line and column still hold
        text = noise.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        return json.loads(text.strip("\ufeff\x1a"))
    except json.JSONDecodeError as error:
        place = f"{name}, line {error.lineno}, column {error.colno}"
        raise UsageError(f"{place}: this is not valid JSON ({error.msg.lower()}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{name} has too long a number, or is nested too deeply.") from error


def parse_list(text: str, name: str, headings: tuple[str, ...]) -> list[Entry]:
    """`headings` are what the list's column or JSON key may be called, the likeliest first."""
    numbered = enumerate(map(str.strip, text.translate(_INVISIBLE).split("\n")), 1)
    lines = [
        (f"{name}, line {number}", line)
        for number, line in numbered
        if line.strip(f'{_DELIMITERS} "') and not _REMARK.match(line)
    ]
    if extension(name) in ("jsonl", "ndjson"):
        return _from_json([parse_json(line, place) for place, line in lines], name, headings)
    if extension(name) == "json" or _JSON.match("".join(line for _, line in lines[:2])):
        return _from_json(parse_json(text, name), name, headings)
    if extension(name) in ("csv", "tsv") and (entries := _from_table(text, name, headings)) is not None:
        return entries
    if lines and column_key(lines[0][1].strip(",;:")) in headings:
        logging.getLogger("vlmbatch").warning(
            "%s: %r is taken for a heading; put it in quotes to keep it.", *lines.pop(0)
        )
    if all(_MARKER.match(line) for _, line in lines):
        lines = [(place, line.split(None, 1)[1]) for place, line in lines]
    return [_entry(place, line) for place, line in lines]


def _entry(place: str, line: str) -> Entry:
    if quoted := _QUOTED.fullmatch(line):
        return Entry(place, (quoted[1] or quoted[2] or "").replace('""', '"').strip())
    return Entry(place, line.rstrip(",;"), is_bare=True)


def _from_json(value: Any, name: str, headings: tuple[str, ...]) -> list[Entry]:
    if (
        isinstance(value, dict)
        and len(value) == 1
        and isinstance(inner := next(iter(value.values())), list | dict)
    ):
        value = inner
    if not isinstance(value, list | dict):
        raise UsageError(f"{name} must hold a JSON list.")
    entries = []
    for number, item in enumerate(value.items() if isinstance(value, dict) else value, 1):
        if isinstance(item, dict):
            cells = {column_key(key): cell for key, cell in item.items()}
            item = next((cells[key] for key in headings if key in cells), None), cells.get("description")
        text, description = item if isinstance(item, tuple) else (item, None)
        if not isinstance(text, str | int) or not isinstance(description, str | None):
            raise UsageError(f"{name}, item {number}: this is not a {headings[0]} in quotes.")
        entries.append(Entry(f"{name}, item {number}", str(text).strip(), (description or "").strip()))
    return [entry for entry in entries if entry.text]


def _from_table(text: str, name: str, headings: tuple[str, ...]) -> list[Entry] | None:
    """The rows under the first header, which may have a title above it. None if there is no header."""
    lines = text.translate(_INVISIBLE).splitlines(keepends=True)
    for first, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=lambda one: one not in line):
            with suppress(csv.Error):
                rows = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
                header = [column_key(cell) for cell in next(rows)]
                heading = next((one for one in headings if one in header), None)
                if heading is None:
                    continue
                entries = []
                for cells in rows:
                    if len(header) == 1:  # then a comma is part of the text
                        cells = [f"{delimiter} ".join(filter(None, cells))]
                    row = dict(zip(header, map(str.strip, cells), strict=False))
                    if row.get(heading) and not _REMARK.match(cells[0]):
                        place = f"{name}, line {first + rows.line_num}"
                        entries.append(Entry(place, row[heading], row.get("description", "")))
                return entries
    return None
