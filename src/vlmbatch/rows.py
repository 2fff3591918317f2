"""The records that flow between the stages."""

import functools
import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from vlmbatch.errors import RowError

MediaKind = Literal["image", "video", "audio"]
Record = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Media:
    """Where one image, video or sound is. Nothing has been read yet."""

    kind: MediaKind
    location: str | None = None  # an absolute path or a URL; None for inline data
    data: Any = None  # inline bytes, a PIL image or a numpy array


class StepResult(NamedTuple):
    """What one step made of one part."""

    record: (
        Record | None
    )  # the task's columns, with `error` and `error_kind` if it failed; None if it never ran
    digest: str  # of the cells and earlier results that its prompt uses
    is_skipped: bool = False  # by its `when`; the record is then kept, but not shown


@dataclass(slots=True)
class Part:
    """What one output row is about: a whole input, a segment of its video, or a page."""

    number: int = 0
    place: Record = field(default_factory=dict)  # its page or times, or why the input could not be opened
    results: dict[str, StepResult] = field(default_factory=dict)  # by step
    look: str = ""  # a digest of its pixels; see media/looks.py
    corrections: dict[str, Record] = field(default_factory=dict)  # the columns that a person set, by step


@dataclass(slots=True)
class Row:
    """One input."""

    id: str
    source: str | None = None
    media: tuple[Media, ...] = ()
    cells: dict[str, Any] = field(default_factory=dict)  # the manifest's other columns, by their own names
    origin: str = ""  # where to find it in a manifest, for messages: "photos.csv, line 12"
    scope: str = ""  # the input it came from, which tells equal ids of two inputs apart
    stamp: str = ""  # changes when the media does: size and modification time, or a hash of inline data
    extra: str | None = None  # JSON of a streamed row's fields that did not fit the schema
    error: RowError | None = None  # set when the row could not even be read
    columns: Collection[str] = field(default=(), compare=False)  # of its dataset, nested ones included
    place: Record = field(default_factory=dict)  # the one page or segment that a result's row is about
    content: str = ""  # the sizes and hashes of its media, where they have been read
    earlier: Sequence[Part] = ()  # what is stored of it, and need not be made again
    corrections: dict[object, list[Any]] = field(default_factory=dict)  # see `Candidates.of`

    @property
    def own_place(self) -> Record:
        """Its `place`, without the columns that only other rows fill."""
        return {name: value for name, value in self.place.items() if value is not None}

    def cell(self, name: str) -> Any:
        """The value of a column, found in any letter case and spacing; None if there is none."""
        found = find_column(self.cells, name)
        if found is not None:
            return self.cells[found]
        keys = find_nested(self.cells, name) if "." in name else []
        return functools.reduce(operator.getitem, keys, self.cells) if keys else None

    def has_column(self, name: str) -> bool:
        """Tell whether the row or its dataset has this column, so that a missing key is an empty cell."""
        return bool(
            find_column(self.cells, name) or find_column(self.columns, name) or find_nested(self.cells, name)
        )

    def check_cells(self, used_cells: Callable[["Row"], Record]) -> None:
        """Raise RowError if a task uses a cell that has no value. Only a workbook has such cells."""

    def status(self, error: RowError | None) -> Record:
        """The `error` and `error_kind` of a record. A message says where in its manifest the row is."""
        if error is None:
            return {"error": None, "error_kind": None}
        message = error.message if self.origin in error.message else f"{self.origin}: {error.message}"
        return {"error": message, "error_kind": error.kind}

    def drop_inline_data(self) -> None:
        """A row may wait long for its turn, and its bytes need not wait with it."""
        self.media = tuple(Media(media.kind, media.location) for media in self.media)


@dataclass(slots=True)
class Outcome:
    """What became of one input."""

    row: Row
    parts: list[Part]
    records: list[Record]  # the parts as they are published; all have `error` and `error_kind`
    position: int = 0  # among the inputs
    is_new: bool = True  # False if an earlier run finished it

    @property
    def failure(self) -> Record | None:
        for record in self.records:
            if record["error_kind"]:
                return record
        return None


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """The form in which `File Name`, `file_name` and `filename` are the same column."""
    return re.sub(r"[\s_\-]+", "", name).casefold()


def find_column(names: Collection[str], wanted: str) -> str | None:
    """Return the name that is `wanted` in any letter case and spacing. A database's `_id` loses to `ID`."""
    return wanted if wanted in names else _find_alike(tuple(names), wanted)


@functools.lru_cache(maxsize=256)  # it is asked the same for every row
def _find_alike(names: tuple[str, ...], wanted: str) -> str | None:
    key = column_key(wanted)
    return min((name for name in names if column_key(name) == key), key=len, default=None)


def find_nested(record: Record, path: str) -> list[Any]:
    """Return the keys and indexes that lead to a field such as `data.images.0`, or none if it is absent."""
    keys: list[Any] = []
    value: Any = record
    for part in path.split("."):
        if isinstance(value, list) and part.isdecimal() and len(part) < 10 and int(part) < len(value):
            keys.append(int(part))
        elif isinstance(value, dict) and (key := find_column([k for k in value if isinstance(k, str)], part)):
            keys.append(key)
        else:
            return []
        value = value[keys[-1]]
    return keys


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """Copies a cell's value with each text in it changed, at any depth."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
