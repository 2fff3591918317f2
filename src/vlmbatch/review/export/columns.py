"""Reading a row of results as text or as labels."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from vlmbatch.errors import UsageError
from vlmbatch.results.schema import COLUMNS
from vlmbatch.rows import Record, column_key
from vlmbatch.store.reader import ResultFile


def find_column(results: ResultFile, name: str, carried_first: bool = False) -> str | None:
    """In any letter case and spacing. With `carried_first`, `label` means the manifest's `input_label`."""
    names = [each for each in results.schema.names if not (carried_first and each in COLUMNS)]
    for wanted in (name, f"input_{name}"):
        alike = [each for each in names if column_key(each) == column_key(wanted)]
        if alike:
            return wanted if wanted in alike else alike[0]
    return None


def light_rows(results: ResultFile) -> Iterator[Record]:
    """Without embeddings, which are most of a file that has them."""
    return results.rows([name for name in results.schema.names if name != "embedding"])


def no_such_column(results: ResultFile, name: str) -> UsageError:
    return UsageError(f"{results.path} has no column {name}; it has {', '.join(results.schema.names)}.")


def value_reader(results: ResultFile, name: str | None, defaults: tuple[str, ...]) -> Callable[[Record], Any]:
    """Reads the named column, or `data.field`, or else the first of `defaults` that the results have."""
    if name is None:
        name = next((each for each in defaults if each in results.schema.names), None)
        if name is None:
            raise UsageError(
                f"{results.path} has none of the columns {', '.join(defaults)}; name another with --column."
            )
    column, path = find_column(results, name), []
    if column is None:
        head, *path = name.split(".")
        column = find_column(results, head)
        kind = results.schema.field(column).type if column else None
        for part in path:
            fields = {field.name: field.type for field in getattr(kind, "fields", ())}
            kind = fields.get(part)
        if kind is None:
            raise no_such_column(results, name)

    def read(row: Record) -> Any:
        value = row.get(column or "")
        for part in path:
            value = value and value.get(part)
        return value

    return read


def texts_of(value: Any) -> list[str]:
    """A cell as distinct pieces of text: each of a list's labels, answers or phrases, or the cell itself."""
    items = value if isinstance(value, list) else [value]
    parts = (
        item.get("answer", item.get("label", item)) if items is value and isinstance(item, dict) else item
        for item in items
    )
    texts = (as_text(part) for part in parts if part is not None)
    return list(dict.fromkeys(text for text in texts if text.strip()))


def as_text(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def early_stop(row: Record) -> str | None:
    """`length` if some text of the row was cut off by the token limit, `repetition` if it looped."""
    reasons = (part.get("finish_reason") for part in (row, *(row.get("answers") or ())))
    return next((reason for reason in reasons if reason in ("length", "repetition")), None)
