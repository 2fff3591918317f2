"""Which of a manifest's columns hold the id, the media and the text."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs.locate import is_inline, name_in
from vlmbatch.inputs.names import KINDS, extension, is_url, looks_like_media, url_path, valid_text
from vlmbatch.options import InputOptions
from vlmbatch.rows import MediaKind, Record, column_key


def _spellings(*nouns: str) -> list[str]:
    endings = ("", "bytes", "data", "path", "filepath", "file", "filename", "url", "uri", "link", "name")
    return [noun + ending for ending in endings for noun in nouns]


class _Role(NamedTuple):
    kind: MediaKind | None  # None where only the cell can tell
    several: bool
    keys: list[str]  # best first


_GENERIC = "path filepath filename file media mediapath mediaurl fullpath relativepath relpath url uri bytes"
_ROLES = (
    _Role("image", False, [*_spellings("image", "img", "photo", "picture"), "jpg", "jpeg", "png", "webp"]),
    _Role("image", True, ["images", "imagepaths", "imagefiles", "imageurls", "photos", "pictures"]),
    _Role("video", False, _spellings("video")),
    _Role("video", True, ["videos"]),
    _Role("audio", False, _spellings("audio")),
    _Role("audio", True, ["audios"]),
    _Role(None, False, _GENERIC.split()),
)
_MEDIA_KEYS = {key for role in _ROLES for key in role.keys}
_TEXT_KEYS = {"prompt", "question", "questions", "text"}
_NUMBERED = re.compile(r"(?:image|img|photo)\d{1,2}")


class MediaColumn(NamedTuple):
    name: str
    kind: MediaKind | None
    several: bool
    named: bool = False  # by --image-column


def is_known(name: str, options: InputOptions) -> bool:
    """Whether a header with this name in it has something to run on."""
    return names_media(name, options) or (options.image_column is None and column_key(name) in _TEXT_KEYS)


def names_media(name: str, options: InputOptions) -> bool:
    key = column_key(name)
    if options.image_column is not None:
        return key == column_key(options.image_column)
    return key in _MEDIA_KEYS or _NUMBERED.fullmatch(key) is not None


def unique_names(names: Iterable[str]) -> list[str]:
    """Column names without spaces around them. An empty one is `column_3`, a repeated one `label_2`."""
    wanted = [valid_text(name.strip()) or f"column_{place}" for place, name in enumerate(names, 1)]
    taken, unique = set(wanted), dict[str, None]()
    for name in wanted:
        free, copy = name, 1
        while free in unique or (copy > 1 and free in taken):
            copy += 1
            free = f"{name}_{copy}"
        unique[free] = None
    return list(unique)


class Layout:
    """The roles of one set of column names. Columns in `not_media` have a type that cannot be media."""

    def __init__(self, names: Sequence[str], options: InputOptions, not_media: Iterable[str] = ()) -> None:
        self.id = find_column(names, options.id_column or "id")
        self.text = [name for name in names if column_key(name) in _TEXT_KEYS]
        self.rivals: list[str] = []  # columns that could also have been the media
        candidates = [name for name in names if name not in not_media]
        if options.image_column is None:
            self.media = self._usual_columns(candidates)
        else:
            self.media = _named_columns(names, options.image_column)
        # The common case, which has a fast path: one column, with one path or URL in each cell.
        plain = len(self.media) == 1 and not self.media[0].several and self.media[0].kind != "video"
        self.only = self.media[0] if plain else None

    def _usual_columns(self, names: list[str]) -> list[MediaColumn]:
        keys = {name: column_key(name) for name in names}
        columns: list[MediaColumn] = []
        for kind, several, usual in _ROLES:
            found = sorted(
                (name for name in names if keys[name] in usual), key=lambda n: usual.index(keys[n])
            )
            if kind is None and any(column.kind == "image" for column in columns):
                self.rivals += found
            elif found:
                columns.append(MediaColumn(found[0], kind, several))
                self.rivals += found[1:]
            elif kind == "image" and several and not columns:
                columns += (MediaColumn(n, kind, False) for n in names if _NUMBERED.fullmatch(keys[n]))
        return sorted(columns, key=lambda column: column.kind == "audio")

    def filled(self, record: Record) -> list[tuple[MediaColumn, Any]]:
        """The media cells of a row that are meant as media."""
        cells = [(column, record[column.name]) for column in self.media if not is_blank(record[column.name])]
        if len(cells) < 2:
            return cells
        # Beside a photo, `video` may be the name of its clip; beside a video, `url` may be its web page.
        return [cell for cell in cells if _is_surely_media(*cell)] or cells[:1]


def _named_columns(names: Sequence[str], wanted: str) -> list[MediaColumn]:
    name = find_column(names, wanted)
    if name is None:
        return []
    key = column_key(name)
    role = next((role for role in _ROLES if key in role.keys), _Role(None, key.endswith("s"), []))
    columns = [MediaColumn(name, role.kind, role.several, named=True)]
    audio = find_column(names, "audio")
    if audio is not None and audio != name:
        columns.append(MediaColumn(audio, "audio", False))
    return columns


def find_column(names: Sequence[str], wanted: str) -> str | None:
    if wanted in names:
        return wanted
    # `_id` is a database's own key, and loses to `ID`.
    found = [name for name in names if column_key(name) == column_key(wanted)]
    return min(found, key=len, default=None)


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
    """A cell's media one by one. In CSV, a list is JSON, a Python list, or has `;`, `|` or `,` in it."""
    if isinstance(value, str) and column.several:
        value = _parse_list(value.strip()) or value
    return [item for item in value if not is_blank(item)] if isinstance(value, list) else [value]


def _parse_list(text: str) -> list[Any] | None:
    if text.startswith("[") and text.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(items := parse(text), list):
                    return items or [None]
    is_whole = is_url if is_url(text) else looks_like_media
    for separator in "\n|;,":
        if separator in text:
            parts = [part.strip() for part in text.split(separator) if part.strip()]
            if all(map(is_whole, parts)):
                return parts
    return None


def check_columns(manifest: str, sample: Record, options: InputOptions, layout: Layout) -> str | None:
    """Refuse a manifest whose media column is unknown, given a value of each column. May return a note."""
    listed = ", ".join(list(sample)[:30])
    if options.id_column is not None and layout.id is None:
        raise UsageError(f"{manifest} has no column {options.id_column!r} for --id-column; it has {listed}.")
    if options.image_column is not None and not layout.media:
        raise UsageError(
            f"{manifest} has no column {options.image_column!r} for --image-column; it has {listed}."
        )
    if layout.media and layout.rivals:
        used, unused = layout.media[0].name, ", ".join(layout.rivals)
        return f"{manifest}: reading media from column {used}, not {unused}; --image-column names another."
    if layout.media:
        return None
    others = (name for name in sample if name not in layout.text and name != layout.id)
    likely = next((name for name in others if extension(url_path(name_in(sample[name]))) in KINDS), None)
    if layout.text and likely is None:
        return f"{manifest} has no media column, so its rows are text only; --image-column names one."
    hint = f"--image-column {likely!r}" if likely else "--image-column"
    raise VlmbatchError(f"{manifest} has no media column among {listed}; name it with {hint}.")
