"""The labels to choose from."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import extension, valid_text
from vlmbatch.inputs.text import read_text
from vlmbatch.tasks.lists import Entry, parse_list

_HEADINGS = ("label", "labels", "name", "names", "class", "classes", "classname", "category", "categories")
_DESCRIBED = re.compile(r":\s|:$|：|\t")  # any other colon belongs to the name, as in 16:9
_COMMAS = ",;，、"


class Label(NamedTuple):
    name: str
    description: str = ""


def read_labels(value: str, encoding: str | None = None) -> list[Label]:
    """`value` is a file, a file's lines, or `a,b,c`."""
    if os.path.exists(path := os.path.expanduser(value)):
        entries = parse_list(read_text(path, encoding), value, _HEADINGS)
        if len(entries) == 1 and entries[0].is_bare and not _DESCRIBED.search(entries[0].text):
            entries = [Entry(entries[0].place, cell) for cell in _cells(entries[0].text)]
        elif extension(value) == "csv":
            entries = [_as_columns(entry) for entry in entries]
    elif "\n" in value:
        entries = [Entry("The labels", line) for line in value.splitlines() if line.strip()]
    elif any(comma in value for comma in _COMMAS):
        entries = [Entry("The labels", cell) for cell in _cells(value)]
    else:
        raise UsageError(f"There is no label file {value!r}; give a file, or a list such as cat,dog.")
    if not entries:
        raise UsageError(f"There are no labels in {value!r}.")
    return _distinct(entries)


def as_labels(labels: Iterable[Any], encoding: str | None = None) -> list[Label]:
    """From `name: description` texts or bare names, a mapping of the two, or what `read_labels` takes."""
    if isinstance(labels, str | os.PathLike):
        return read_labels(os.fspath(labels), encoding)
    items = labels.items() if isinstance(labels, Mapping) else labels
    pairs = (item if isinstance(item, tuple) else (item, "") for item in items)
    return _distinct(Entry("The labels", str(name), str(description or "")) for name, description in pairs)


def _cells(line: str) -> list[str]:
    comma = next((char for char in re.sub('"[^"]*"', "", line) if char in _COMMAS), ",")
    return [cell for cell in next(csv.reader([line], delimiter=comma, skipinitialspace=True)) if cell.strip()]


def _as_columns(entry: Entry) -> Entry:
    """A spreadsheet without a header has names first, then descriptions."""
    if not entry.is_bare or _DESCRIBED.search(re.split("[,;]", entry.text)[0]):
        return entry
    name, *rest = _cells(entry.text) or [""]
    return Entry(entry.place, name, ", ".join(rest))


def _distinct(entries: Iterable[Entry]) -> list[Label]:
    """Sorted, so that nothing can depend on the order in which they were given."""
    labels: dict[str, Label] = {}
    for place, text, description, _ in entries:
        parts = [text, description] if description else _DESCRIBED.split(text.strip(), maxsplit=1)
        label = Label(*(" ".join(valid_text(part).split()) for part in parts))
        if not label.name:
            raise UsageError(f"{place}: a label has no name.")
        if labels.setdefault(label.name, label) != label:
            raise UsageError(f"{place}: {label.name!r} is given twice, with different descriptions.")
    return sorted(labels.values())
