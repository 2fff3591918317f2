"""Which of a manifest's columns hold the id, the media and the text."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError, VlmbatchError, option_name
from vlmbatch.inputs import limits
from vlmbatch.inputs.names import (
    KINDS,
    extension,
    is_data_url,
    is_url,
    looks_like_media,
    url_path,
    valid_text,
)
from vlmbatch.options import InputOptions
from vlmbatch.rows import MediaKind, Record, column_key, find_column, find_nested


def _spellings(*nouns: str) -> list[str]:
    endings = ("", "bytes", "data", "path", "filepath", "file", "filename", "url", "uri", "link", "name")
    return [noun + ending for ending in endings for noun in nouns]


class _MediaNames(NamedTuple):
    kind: MediaKind | None  # None where only the cell can tell
    several: bool
    keys: list[str]  # best first


_GENERIC = "path filepath filename file media mediapath mediaurl fullpath relativepath relpath url uri bytes"
_MEDIA_NAMES = (
    _MediaNames(
        "image", False, [*_spellings("image", "img", "photo", "picture"), "jpg", "jpeg", "png", "webp"]
    ),
    _MediaNames("image", True, ["images", "imagepaths", "imagefiles", "imageurls", "photos", "pictures"]),
    _MediaNames("video", False, _spellings("video")),
    _MediaNames("video", True, ["videos"]),
    _MediaNames("audio", False, _spellings("audio")),
    _MediaNames("audio", True, ["audios"]),
    _MediaNames(None, False, _GENERIC.split()),
)
_MEDIA_KEYS = {key for usual in _MEDIA_NAMES for key in usual.keys}
_TEXT_KEYS = {"prompt", "question", "questions", "text"}
_PLACES = ("page", "start", "end", "frame_times")
_NUMBERED = re.compile(r"(?:image|img|photo)\d{1,2}")


class MediaColumn(NamedTuple):
    name: str
    kind: MediaKind | None
    several: bool
    named: bool = False  # by --image-column


def is_known(name: str, options: InputOptions) -> bool:
    """Tell whether a header with this name in it has something to run on."""
    return names_media(name, options) or (options.image_column is None and is_text_column(name))


def is_text_column(name: str) -> bool:
    return column_key(name) in _TEXT_KEYS


def names_media(name: str, options: InputOptions) -> bool:
    key = column_key(name)
    if options.image_column is not None:
        return key == column_key(options.image_column)
    return key in _MEDIA_KEYS or _NUMBERED.fullmatch(key) is not None


def unique_names(names: Iterable[str]) -> list[str]:
    """Strip column names of spaces. An empty one becomes `column_3`, a repeated one `label_2`."""
    wanted = [valid_text(name.strip()) or f"column_{place}" for place, name in enumerate(names, 1)]
    taken, unique, copies = set(wanted), dict[str, None](), dict[str, int]()
    for name in wanted:
        free = name
        while free in unique or (free != name and free in taken):
            copies[name] = copies.get(name, 1) + 1
            free = f"{name}_{copies[name]}"
        unique[free] = None
    return list(unique)


def check_width(manifest: str, names: Sequence[str]) -> None:
    """Refuse too many columns. Those with no name count for less, as Excel may write 16,384 as a margin."""
    if len(names) > 2 * limits.TABLE_COLUMNS or sum(map(bool, names)) > limits.TABLE_COLUMNS:
        raise VlmbatchError(
            f"{manifest} has {len(names):,} columns, and the limit is {limits.TABLE_COLUMNS:,}."
        )


def lift_nested(record: Record, options: InputOptions) -> Record:
    """Make a column of each nested field that an option names, such as `data.image`."""
    for path in (options.image_column, options.id_column):
        if path and "." in path and find_column(record, path) is None and (keys := find_nested(record, path)):
            record[path] = value = reduce(getitem, keys, record)
            if is_inline(value):  # which is never carried
                record[keys[0]] = _without(record[keys[0]], keys[1:])
    return record


def _without(value: Any, keys: list[Any]) -> Any:
    """Copy a cell with null for one nested field. The cell itself may be a caller's."""
    if not keys:
        return None
    value = value.copy()
    value[keys[0]] = _without(value[keys[0]], keys[1:])
    return value


def _leaves(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        yield prefix + name, value
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _leaves(value, f"{prefix}{name}.")


class ColumnRoles:
    """The roles of one set of column names. Columns in `not_media` have a type that cannot be media."""

    def __init__(self, names: Sequence[str], options: InputOptions, not_media: Iterable[str] = ()) -> None:
        self.id = find_column(names, options.id_column or "id")
        self.text = [name for name in names if is_text_column(name)]
        self.unused: list[str] = []  # columns that could also have been the media
        excluded = set(not_media)
        candidates = [name for name in names if name not in excluded]
        if options.image_column is None:
            self.media = self._usual_columns(candidates)
        else:
            self.media = _named_columns(names, options.image_column)
        self.is_result = options.image_column is None and self._shows_result(names)
        self.places: list[str] = []  # a result's columns that say which part of its file a row is about
        if self.is_result:
            self.media, self.unused = [MediaColumn("source", None, False, named=True)], []
            self.places = [name for name in _PLACES if name in names and not _is_carried(name, names)]
        self.uncarried = [*filter(None, [self.id]), *(["source"] if self.is_result else []), *self.places]
        # The common case, which has a fast path: one column, with one path or URL in each cell.
        plain = len(self.media) == 1 and not self.media[0].several and self.media[0].kind != "video"
        self.only = self.media[0] if plain else None

    def _shows_result(self, names: Sequence[str]) -> bool:
        """Hits and groups of copies have no errors."""
        if not {"id", "source"} <= (present := set(names)):
            return False
        is_bare = not self.text and all(column.name == "bytes" for column in self.media)
        is_found = "score" in present and not present.isdisjoint(("query", "group"))
        return {"error", "error_kind"} <= present or (is_bare and is_found)

    def _usual_columns(self, names: list[str]) -> list[MediaColumn]:
        keys = {name: column_key(name) for name in names}
        columns: list[MediaColumn] = []
        for kind, several, usual in _MEDIA_NAMES:
            found = sorted(
                (name for name in names if keys[name] in usual), key=lambda n: usual.index(keys[n])
            )
            if kind is None and any(column.kind == "image" for column in columns):
                self.unused += found
            elif found:
                columns.append(MediaColumn(found[0], kind, several))
                self.unused += found[1:]
            elif kind == "image" and several and not columns:
                columns += (MediaColumn(n, kind, False) for n in names if _NUMBERED.fullmatch(keys[n]))
        return sorted(columns, key=lambda column: column.kind == "audio")

    def filled(self, record: Record) -> list[tuple[MediaColumn, Any]]:
        """Return the media cells of a row that are meant as media."""
        cells = [(column, record[column.name]) for column in self.media if not is_blank(record[column.name])]
        if len(cells) < 2:
            return cells
        # Beside a photo, `video` may be the name of its clip; beside a video, `url` may be its web page.
        return [cell for cell in cells if _is_surely_media(*cell)] or cells[:1]


def _is_carried(name: str, names: Sequence[str]) -> bool:
    """Tell a manifest's own `page` from ours. It follows `error_kind`, unless the columns were sorted."""
    last = names.index("error_kind") if "error_kind" in names else len(names)
    return name == "page" and names.index("source") < last < names.index(name)


def _named_columns(names: Sequence[str], wanted: str) -> list[MediaColumn]:
    name = find_column(names, wanted)
    if name is None:
        return []
    key = column_key(name.rpartition(".")[2])
    usual = next(
        (usual for usual in _MEDIA_NAMES if key in usual.keys), _MediaNames(None, key.endswith("s"), [])
    )
    columns = [MediaColumn(name, usual.kind, usual.several, named=True)]
    audio = find_column(names, "audio")
    if audio is not None and audio != name:
        columns.append(MediaColumn(audio, "audio", False))
    return columns


def is_inline(value: Any) -> bool:
    if isinstance(value, str):
        return ":" in value and is_data_url(value.lstrip())
    if isinstance(value, list):
        return any(map(is_inline, value))
    return isinstance(value, bytes) or (isinstance(value, dict) and value.get("bytes") is not None)


def name_in(item: Any) -> str:
    """Return the path or URL of a cell, which may be Hugging Face's `{bytes, path}`, or "" for none."""
    if isinstance(item, dict):
        item = item.get("path") or item.get("url")
    return item if isinstance(item, str) else ""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, dict):
        return all(part is None for part in value.values())
    return value is None or value == [] or value != value  # pandas writes an empty cell as NaN


def _is_surely_media(column: MediaColumn, value: Any) -> bool:
    if column.named:
        return True
    if column.kind is None:
        return is_inline(value) or KINDS.get(extension(url_path(name_in(value)))) == "image"
    if not isinstance(value, str):
        return isinstance(value, bytes | dict | list)
    return column.kind == "image" or column.several or looks_like_media(value)


def items_of(column: MediaColumn, value: Any) -> list[Any]:
    """List a cell's media. In CSV, a list is JSON, a Python list, or has `;`, `|` or `,` in it."""
    if isinstance(value, str) and column.several:
        value = _parse_list(value.strip()) or value
    return [item for item in value if not is_blank(item)] if isinstance(value, list) else [value]


def list_literal(text: str) -> list[Any] | None:
    """Read a list that CSV holds as JSON, or as pandas writes it."""
    for parse in (json.loads, ast.literal_eval) if text.startswith("[") else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(items := parse(text), list):
                return items
    return None


def _parse_list(text: str) -> list[Any] | None:
    if (items := list_literal(text)) is not None:
        return items or [None]
    is_whole = is_url if is_url(text) else looks_like_media
    for separator in "\n|;,":
        if separator in text:
            parts = [part.strip() for part in text.split(separator) if part.strip()]
            if all(map(is_whole, parts)):
                return parts
    return None


def check_columns(manifest: str, sample: Record, options: InputOptions, roles: ColumnRoles) -> str | None:
    """Refuse a manifest whose media column is unknown, given a value of each column. Return any note."""
    listed = ", ".join(list(sample)[:30])
    for option, found in (("id_column", roles.id), ("image_column", roles.media)):
        if (wanted := getattr(options, option)) is not None and not found:
            raise UsageError(
                f"{manifest} has no column {wanted!r} for {option_name(option)}; it has {listed}."
            )
    flag = option_name("image_column")
    if roles.media and roles.unused:
        used, unused = roles.media[0].name, ", ".join(roles.unused)
        return f"{manifest}: reading media from column {used}, not {unused}; {flag} names another."
    if roles.media:
        return None
    cells = sample.items() if roles.text else _leaves(sample)
    others = ((name, name_in(cell)) for name, cell in cells if name not in roles.text and name != roles.id)
    # A text-only row may well cite a document or a source file.
    endings = KINDS.keys() - {"pdf", "ts", "mod", "raw"} if roles.text else KINDS.keys()
    likely = next((name for name, path in others if extension(url_path(path)) in endings), None)
    if roles.text and likely is None:
        return f"{manifest} has no media column, so its rows are text only; {flag} names one."
    raise VlmbatchError(
        f"{manifest} has no media column among {listed}; name it with {option_name('image_column', likely)}."
    )
