"""The labels to choose from."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import extension, valid_text
from vlmbatch.rows import column_key
from vlmbatch.tasks.lists import TABLES, ListItem, read_list

_HEADINGS = ("label", "labels", "name", "names", "class", "classes", "classname", "category", "categories")
_DESCRIBED = re.compile(r":\s|:$|：|\t")  # any other colon belongs to the name, as in 16:9
_COMMAS = ",;，、"
OTHER_LABEL = re.compile(
    r"others?|none( of (these|them|the above))?|neither|(some|any|every)thing else|no match|unknown|n/a"
    r"|misc(ellaneous)?|sonstiges?|andere[rs]?|autres?|otr[oa]s?|outros?|altro|其他|その他"
)


class Label(NamedTuple):
    name: str
    description: str = ""


def read_labels(value: str, encoding: str | None = None) -> list[Label]:
    """Read labels from a file, from text with a label on each line, from `a,b,c` or from one name."""
    path = os.path.expanduser(value)
    if os.path.exists(path) and not (os.path.isdir(path) and _is_one_label(value)):
        items = [item for item in read_list(path, encoding, _HEADINGS) if item.text or not item.details]
        if len(items) == 1 and items[0].is_bare and not _DESCRIBED.search(items[0].text):
            items = [ListItem(items[0].place, cell) for cell in _cells(items[0].text)]
        elif extension(value) in TABLES and extension(value) != "tsv":
            items = [_as_columns(item) for item in items]
    elif "\n" in value:
        items = [ListItem("The labels", line) for line in value.splitlines() if line.strip()]
    elif any(comma in value for comma in _COMMAS):
        items = [ListItem("The labels", cell) for cell in _cells(value)]
    elif _is_one_label(value):
        items = [ListItem("The labels", value)]
    else:
        raise UsageError(f"There is no label file {value!r}; give a file, or a list such as cat,dog.")
    if not items:
        raise UsageError(f"There are no labels in {value!r}.")
    return _distinct(items)


def as_labels(labels: Iterable[Any], encoding: str | None = None) -> list[Label]:
    """Make labels of names, `name: description` texts, a mapping, or what `read_labels` takes."""
    if isinstance(labels, os.PathLike) and not os.path.exists(os.path.expanduser(labels)):
        raise UsageError(f"There is no label file {os.fspath(labels)!r}.")
    if isinstance(labels, str | os.PathLike):
        return read_labels(os.fspath(labels), encoding)
    items = labels.items() if isinstance(labels, Mapping) else labels
    pairs = (item if isinstance(item, tuple) else (item, "") for item in items)
    return _distinct(
        ListItem("The labels", str(name), (str(description or ""),)) for name, description in pairs
    )


def _is_one_label(value: str) -> bool:
    """Tell a label from the name of a file that is missing."""
    name = _DESCRIBED.split(value)[0].strip()
    return (
        bool(name) and column_key(name) not in _HEADINGS and not re.search(r"[/\\]|\.[A-Za-z]\w{0,4}$", name)
    )


def _cells(line: str) -> list[str]:
    comma = next((char for char in re.sub('"[^"]*"', "", line) if char in _COMMAS), ",")
    return [cell for cell in next(csv.reader([line], delimiter=comma, skipinitialspace=True)) if cell.strip()]


def _as_columns(item: ListItem) -> ListItem:
    """A spreadsheet without a header has names first, then descriptions."""
    if not item.is_bare or _DESCRIBED.search(re.split("[,;]", item.text)[0]):
        return item
    name, *rest = _cells(item.text) or [""]
    return ListItem(item.place, name, (", ".join(rest),))


def _distinct(items: Iterable[ListItem]) -> list[Label]:
    """Sort the labels, so that nothing can depend on the order in which they were given."""
    labels: dict[str, Label] = {}
    for place, text, details, _ in items:
        parts = [text, details[0]] if any(details[:1]) else _DESCRIBED.split(text.strip(), maxsplit=1)
        label = Label(*(" ".join(valid_text(part).split()) for part in parts))
        if not label.name:
            raise UsageError(f"{place}: a label has no name.")
        if labels.setdefault(label.name, label) != label:
            raise UsageError(f"{place}: {label.name!r} is given twice, with different descriptions.")
    return sorted(labels.values())
