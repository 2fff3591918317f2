"""Reading rows of results: their columns, their text and labels, and the files that they name."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import extension, is_url, kind_of, url_path
from vlmbatch.results.schema import COLUMNS
from vlmbatch.rows import Record
from vlmbatch.rows import find_column as find_name
from vlmbatch.store.reader import ResultFile

ValueReader = Callable[[Record], object]
_ESCAPED_BYTE = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")
_MANIFEST = re.compile(
    r"(.*?\.(?:csv|tsv|txt|lst|list|json|jsonl|ndjson|parquet|pq)(?:\.gz)?$)|(.*?\.(?:tar|tar\.gz|tgz))(?:#|$)",
    re.IGNORECASE | re.DOTALL,
)


def find_column(results: ResultFile, name: str, prefer_input: bool = False) -> str | None:
    """Finds a column in any letter case and spacing. With `prefer_input`, `label` means `input_label`."""
    names = [each for each in results.schema.names if not (prefer_input and each in COLUMNS)]
    for wanted in (name, f"input_{name}"):
        if found := find_name(names, wanted):
            return found
    return None


def read_rows(results: ResultFile) -> Iterator[Record]:
    """Reads the rows but not their embeddings, which are most of a file that has them."""
    return results.rows([name for name in results.schema.names if name != "embedding"])


def no_such_column(results: ResultFile, name: str) -> UsageError:
    return UsageError(f"{results.path} has no column {name}; it has {', '.join(results.schema.names)}.")


def value_reader(results: ResultFile, name: str | None, defaults: tuple[str, ...]) -> ValueReader:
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

    def read(row: Record) -> object:
        value = row.get(column or "")
        for part in path:
            value = value and value.get(part)
        return value

    return read


def texts_of(value: object) -> list[str]:
    """Returns the distinct labels, answers or phrases of a list, or the text of any other cell."""
    items = value if isinstance(value, list) else [value]
    parts = (
        item.get("answer", item.get("label", item)) if items is value and isinstance(item, dict) else item
        for item in items
    )
    texts = (as_text(part) for part in parts if part is not None)
    return list(dict.fromkeys(text for text in texts if text.strip()))


def as_text(value: object) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def early_stop(row: Record) -> str | None:
    """Returns `length` if some text of the row hit the token limit, or `repetition` if it looped."""
    reasons = (part.get("finish_reason") for part in (row, *(row.get("answers") or ())))
    return next((reason for reason in reasons if reason in ("length", "repetition")), None)


def manifest_of(source: str) -> str | None:
    """Returns the path of the manifest or archive, if the source is media stored inside one."""
    match = None if is_url(source) else _MANIFEST.match(source)
    return match and (match[1] or match[2])


def path_of(row: Record) -> str | None:
    """Returns the path of the row's own local file, whether or not it still exists."""
    source = row.get("source")
    if not source or is_url(source) or manifest_of(source):
        return None
    if "\\x" not in source:
        return source
    # `source` escapes the bytes of a name that are not UTF-8.
    return os.fsdecode(_ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), os.fsencode(source)))


def has_image(row: Record) -> bool:
    """Tells whether the row is about an image or a video, and not about sound or text alone."""
    return bool(row.get("source")) and kind_of(extension(file_name(row)), "image") != "audio"


def is_video(row: Record) -> bool:
    if row.get("frame_times") or row.get("end") is not None:
        return True
    return kind_of(extension(file_name(row)), "image") == "video"


def file_name(row: Record) -> str:
    source = row.get("source") or ""
    return (url_path(source) if is_url(source) else source).rpartition("/")[2]


def middle_time(row: Record) -> float | None:
    """Returns the time of a frame that the model saw, halfway through a video row."""
    if times := row.get("frame_times"):
        return times[len(times) // 2]
    return None if row.get("end") is None else ((row.get("start") or 0) + row["end"]) / 2


def group_segments(rows: Iterable[Record]) -> Iterator[list[Record]]:
    """Groups the segments of each video. Any other row is a group of its own."""
    group: list[Record] = []
    for row in rows:
        if group and not (row.get("start") and row["id"] == group[0]["id"]):
            yield group
            group = []
        group.append(row)
    if group:
        yield group
