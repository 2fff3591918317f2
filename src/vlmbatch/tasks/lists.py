"""Files of labels, questions or classes, as people save them: lines, a spreadsheet's columns, or JSON."""

import csv
import json
import logging
import os
import re
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError
from vlmbatch.inputs.delimited import DELIMITERS, sniff
from vlmbatch.inputs.names import extension
from vlmbatch.inputs.text import read_text
from vlmbatch.rows import column_key

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | {0xA0: " "}
_COMMENT = re.compile(r'```|#+(\s|$)|//\s|"?sep=.\W*$|[-=]{3,}$')
_MARKER = re.compile(r"([-*•]|\d+[.)])\s+")
_JSON = re.compile(r'\[\s*["{\]]|\{\s*(["}]|$)')
_JSON_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/|^[ \t]*(?:```|#)[^\n]*', re.S | re.M)
_JSON_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"[,;]*|“([^“”]*)”')


class ListItem(NamedTuple):
    place: str  # for messages
    text: str
    details: tuple[str, ...] = ()  # the value that goes with it, then any cells that have no column
    is_bare: bool = False  # a line without quotes, so that it may hold several cells


def read_questions(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    questions = [item.text for item in read_list(path, encoding, ("question", "questions")) if item.text]
    if not questions:
        raise UsageError(f"{path} has no questions.")
    return questions


def read_list(
    path: str | os.PathLike[str],
    encoding: str | None,
    headings: tuple[str, ...],
    detail: str = "description",
    separators: str = "",
) -> list[ListItem]:
    """Read a list whose column or JSON key has one of `headings`, the likeliest first.

    `detail` names the column that goes with it. With `separators`, lines have cells even without a header.
    """
    name, text = os.fspath(path), read_text(path, encoding)
    whole = ["" if _COMMENT.match(line.lstrip()) else line for line in text.translate(_INVISIBLE).split("\n")]
    numbered = enumerate(map(str.strip, whole), 1)
    lines = [(f"{name}, line {number}", line) for number, line in numbered if line.strip(f'{DELIMITERS} "')]
    if extension(name) in ("jsonl", "ndjson"):
        return _from_json([parse_json(line, place) for place, line in lines], name, headings, detail)
    if extension(name) == "json" or _JSON.match("".join(line for _, line in lines[:2])):
        return _from_json(parse_json(text, name), name, headings, detail)
    if separators or extension(name) in ("csv", "tsv"):
        for line in sniff(
            enumerate(whole, 1), lambda cell: column_key(cell) in headings, separators + DELIMITERS
        ):
            header = [column_key(cell) for cell in line.cells]
            if heading := next((one for one in headings if one in header), None):
                rows = _rows(whole, line.number, line.delimiter, name)
                return _under_header(rows, header, heading, detail, line.delimiter)
    if separators:
        readings = (_rows(whole, 0, separator, name) for separator in separators)
        rows = max(readings, key=lambda rows: sum(len(cells) > 1 for _, cells in rows))
        filled = ((place, [cell for cell in cells if cell]) for place, cells in rows)
        return [ListItem(place, cells[0], tuple(cells[1:])) for place, cells in filled if cells]
    if lines and column_key(lines[0][1].strip(",;:")) in headings:
        logging.getLogger("vlmbatch").warning(
            "%s: %r is taken for a heading; put it in quotes to keep it.", *lines.pop(0)
        )
    if all(_MARKER.match(line) for _, line in lines):
        lines = [(place, line.split(None, 1)[1]) for place, line in lines]
    return [_from_line(place, line) for place, line in lines]


def parse_json(text: str, name: str) -> Any:
    """Parse JSON that may have comments, a comma before a bracket or a Markdown fence."""
    for noise in (_JSON_COMMENT, _JSON_LAST_COMMA):  # blanked, so that an error's line and column still hold
        text = noise.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        return json.loads(text.strip("\ufeff\x1a"))
    except json.JSONDecodeError as error:
        place = f"{name}, line {error.lineno}, column {error.colno}"
        raise UsageError(f"{place}: this is not valid JSON ({error.msg.lower()}).") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{name} has too long a number, or is nested too deeply.") from error


def _from_line(place: str, line: str) -> ListItem:
    if quoted := _QUOTED.fullmatch(line):
        return ListItem(place, (quoted[1] or quoted[2] or "").replace('""', '"').strip())
    return ListItem(place, line.rstrip(",;"), is_bare=True)


def _from_json(value: Any, name: str, headings: tuple[str, ...], detail: str) -> list[ListItem]:
    inner = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else None
    value = inner if isinstance(inner, list | dict) else value
    if not isinstance(value, list | dict):
        raise UsageError(f"{name} must hold a JSON list.")
    items = []
    for number, item in enumerate(value.items() if isinstance(value, dict) else value, 1):
        if isinstance(item, dict):
            cells = {column_key(key): cell for key, cell in item.items()}
            item = next((cells[key] for key in headings if key in cells), None), cells.get(detail)
        text, other = item if isinstance(item, tuple) else (item, None)
        if not isinstance(text, str | int) or not isinstance(other, str | None):
            raise UsageError(
                f"{name}, item {number}: a {headings[0]} and its {detail} must be text in quotes."
            )
        items.append(ListItem(f"{name}, item {number}", str(text).strip(), ((other or "").strip(),)))
    return [item for item in items if item.text]


def _rows(lines: list[str], skip: int, delimiter: str, name: str) -> list[tuple[str, list[str]]]:
    reader = csv.reader((f"{line}\n" for line in lines[skip:]), delimiter=delimiter, skipinitialspace=True)
    return [(f"{name}, line {skip + reader.line_num}", [cell.strip() for cell in cells]) for cells in reader]


def _under_header(
    rows: list[tuple[str, list[str]]], header: list[str], heading: str, detail: str, delimiter: str
) -> list[ListItem]:
    items = []
    for place, cells in rows:
        if len(header) == 1:  # then a comma is part of the text
            cells = [f"{delimiter} ".join(filter(None, cells))]
        row = dict(zip(header, cells, strict=False))
        items.append(ListItem(place, row.get(heading, ""), (row.get(detail, ""), *cells[len(header) :])))
    return [item for item in items if item.text or any(item.details)]
