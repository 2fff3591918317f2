"""What a cell means in a condition: the number or truth that its text spells, and what is nested in it."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow as pa

from vlmbatch.conditions.syntax import FieldPath, Use
from vlmbatch.inputs.columns import list_literal
from vlmbatch.inputs.values import as_text, is_list, is_text, json_text
from vlmbatch.rows import find_column

SqlValue = int | float | str | None

_PLAIN_NUMBER = re.compile(r"\s*[-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)\s*")  # 007 is a code
_CURRENCY = re.compile(r"[$¢-¥₠-₿]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([,'’\s][0-9]{3})+(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?([0-9]+|[1-9][0-9]{0,2}([.\s][0-9]{3})+),[0-9]+")
_MOMENT = re.compile(r"(\d{4}[-/:]\d\d[-/:]\d\d)(?:[T ](\d\d:\d\d)(:\d\d)?([-+.Z].*)?)?")
_ISO_START = re.compile(r"\d{4}-\d\d")
_LOCAL_DATE = re.compile(
    r"\s*(\d\d?[-./ ]+(\d\d?|[^\W\d]{3,}\.?)|[^\W\d]{3,}\.? \d\d?,?)[-./ ]+\d{2,4}(\s|,|\Z)"
)
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0, "[]": 0}
_DETAIL = re.compile(r"_(scores?|confidence|finish_reason)\Z")  # a step on crops has such lists, in one order
_MAIN_FIELDS = ("label", "answer", "text")  # which stand for an item as a whole
_SUMMARIES = {"min": min, "max": max, "sum": sum, "avg": fmean}


class OpenList(NamedTuple):
    """A list whose items have to be tried in turn."""

    place: FieldPath
    size: int


def sql_value(value: Any) -> SqlValue:
    """An empty cell is null, and a list or an object is JSON."""
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return None
    if isinstance(value, float | Decimal) or (isinstance(value, int) and abs(value) >= 2**63):
        return float(value)
    return value if isinstance(value, int) else as_text(value)


def is_number(value: SqlValue) -> bool:
    """Tells whether it is a number wherever it stands, and not only beside another."""
    return value is not None and (not isinstance(value, str) or _PLAIN_NUMBER.fullmatch(value) is not None)


def number_in(value: Any) -> int | float | None:
    """Reads a number as sheets show it, such as `$1,299.00` or `12,50 €`."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    text = _CURRENCY.sub("", value).strip().replace("−", "-")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^-0-9.]", "", text)
    elif _DECIMAL_COMMA.fullmatch(text):
        text = re.sub(r"[^-0-9,]", "", text).replace(",", ".")
    if not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.isdecimal() and len(text) < 100 else float(text)


def in_order(text: str, other: str) -> str | None:
    """Spells a date and time so that it sorts beside `other`. Sheets and SQLite have a space for the T.

    A date such as 01/02/2024 is None beside an ISO one, as nothing says which is its month.
    """
    if found := _MOMENT.fullmatch(text.strip()):
        day = re.sub("[/:]", "-", found[1])
        return f"{day}T{found[2] or '00:00'}{found[3] or ':00'}{found[4] or ''}"
    return None if _ISO_START.match(other) and _LOCAL_DATE.match(text) else text


def truth_in(value: Any) -> int | None:
    if (number := number_in(value)) is not None:
        return int(number != 0)
    text = str(value).strip().rstrip(".").lower()
    return _TRUTHS.get(text, 1 if text.startswith(("[", "{")) else None)


def read(use: Use, cell: Any, chosen: Mapping[FieldPath, int], boxes: str | None) -> SqlValue | OpenList:
    """`chosen` has the item that is being tried, for each list that has been met.

    A cell that has an item for each of the column `boxes` is tried together with that.
    """
    if use.view in ("crop", "listed"):
        is_on_crops = boxes is not None and not find_column([boxes], use.path[0])
        if use.view == "listed":
            has_items = isinstance(cell, list) and len(use.path) == 1 and not is_on_crops
            return json_text(list(values_at(cell, ()))) if has_items else None
        use = use._replace(view="each" if is_on_crops else "value")
    if use.view not in ("value", "each"):
        return _summary(use, cell)
    is_spelled = use.view == "each" and isinstance(cell, str)  # a list, as CSV holds it
    value = listed if is_spelled and (listed := list_literal(cell)) is not None else cell
    path = tuple(part.lower() for part in (_DETAIL.sub("", use.path[0]), *use.path[1:]))
    for at in range(1, len(path) + 1):
        is_last = at == len(path)
        while isinstance(value, list) and (use.view == "each" if is_last else _is_of_items(value, path[at])):
            place = (*((boxes,) if boxes and value is cell else path[:at]), str(len(value)))
            if value and place not in chosen:
                return OpenList(place, len(value))
            value = value[chosen[place]] if value else None
            path = (*path[: at - 1], path[at - 1] + "[]", *path[at:])
        value = value if is_last else field_of(value, use.path[at], at + 1 == len(path))
    return sql_value(_main(value) if use.view == "each" else value)


def field_of(value: Any, name: str, is_last: bool = True) -> Any:
    """Gives a field of an object, or a list's item by its number, its label or its question."""
    if isinstance(value, dict):
        return value.get(find_column([key for key in value if isinstance(key, str)], name))
    if not isinstance(value, list):
        return None
    if name.isdecimal() and not (value and isinstance(value[0], dict) and _is_scores(list(value[0]))):
        return value[int(name)] if int(name) < len(value) else None
    items = {str(one.get("question", one.get("label"))): one for one in value if isinstance(one, dict)}
    item = items.get(find_column(items, name) or "")
    return item.get("answer", item.get("score")) if item and is_last else item


def values_at(value: Any, fields: FieldPath) -> Iterator[Any]:
    """Gives the fields of all items, of every list on the way."""
    if isinstance(value, list) and (not fields or _is_of_items(value, fields[0])):
        for item in value:
            yield from values_at(item, fields)
    elif fields:
        yield from values_at(field_of(value, fields[0], len(fields) == 1), fields[1:])
    elif value is not None:
        yield _main(value)


def missing_field(kind: pa.DataType | None, path: FieldPath) -> str | None:
    """Says why no value of this type has these fields. A type of None is not known."""
    for at, name in enumerate(path[1:], 1):
        if kind is not None and is_list(kind):
            item = kind.value_type
            while is_list(item) and not name.isdecimal():
                item = item.value_type
            fields = item.names if pa.types.is_struct(item) else []
            is_key = _is_scores(fields) or ("question" in fields and not name.isidentifier())
            kind = None if is_text(item) else item  # JSON whose lists are all empty shows no fields
            if name.isdecimal() or (is_key and not find_column(fields, name)):
                continue
        if kind is None or pa.types.is_null(kind):
            return None
        holder = ".".join(path[:at])
        if not pa.types.is_struct(kind):
            hint = f"; for JSON in a text, write json_extract({holder}, '$.{name}')" if is_text(kind) else ""
            return f"{holder} has no fields{hint}"
        if (found := find_column(kind.names, name)) is None:
            return f"{holder} has only {', '.join(kind.names)}"
        kind = kind.field(found).type
    return None


def _summary(use: Use, cell: Any) -> SqlValue:
    fields = use.path[1:]
    if (whole := _plainly_at(cell, fields)) is None:
        return None
    if use.view == "length" and not isinstance(whole, list):
        return len(str(as_text(whole)))
    items = list(values_at(cell, fields))
    if isinstance(whole, str):  # a list, as CSV holds it
        listed = list_literal(text := whole.strip())
        items = list(
            filter(None, re.split(r"\s*[,;|]\s*", text)) if listed is None else values_at(listed, ())
        )
    if use.view == "items":
        return json_text(items)
    if use.view in ("count", "length"):
        return len(items)
    numbers = [number for item in items if (number := number_in(sql_value(item))) is not None]
    return sql_value(_SUMMARIES[use.view](numbers)) if numbers else None  # type: ignore[operator]


def _plainly_at(value: Any, fields: FieldPath) -> Any:
    """Stops at a list whose items have the next field."""
    for at, name in enumerate(fields, 1):
        if isinstance(value, list) and _is_of_items(value, name):
            break
        value = field_of(value, name, at == len(fields))
    return value


def _is_of_items(items: list[Any], name: str) -> bool:
    """Tells whether `name` is a field of each item, and does not pick one of them."""
    first = next((item for item in items if item is not None), None)
    if name.isdecimal() or not isinstance(first, dict):
        return not name.isdecimal()
    return bool(find_column(first, name)) or not (_is_scores(list(first)) or "question" in first)


def _is_scores(fields: list[str]) -> bool:
    return sorted(fields) == ["label", "score"]


def _main(item: Any) -> Any:
    if isinstance(item, dict):
        return next((item[name] for name in _MAIN_FIELDS if name in item), item)
    return item
