"""Media files as rows: those under a folder, and those that are named or match a glob."""

import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import bracex

from vlmbatch.errors import RowError
from vlmbatch.files import file_id, path_below
from vlmbatch.inputs.left_out import kind_left_out
from vlmbatch.inputs.names import (
    APPLE_LIBRARIES,
    KINDS,
    absolute,
    extension,
    kind_of,
    shown,
    stamp_of,
    unreadable,
)
from vlmbatch.options import InputOptions
from vlmbatch.rows import Media, MediaKind, Row

if TYPE_CHECKING:
    import pyarrow as pa

# What archivers, Windows and network drives keep beside photos: forks, thumbnails, bins and snapshots.
_SYSTEM_FOLDERS = {
    *("__macosx", "$recycle.bin", "recycler", "system volume information", "lost+found", "~snapshot"),
    *("@eadir", "#recycle", "#snapshot", "@sharebin", "@sharesnap"),  # Synology
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
}
_APPLE_ORIGINALS = ("originals", "masters")
# Source code and data dumps have these extensions too, so the first bytes decide.
_SIGNATURES = {
    "ts": re.compile(rb"(?:G.{187}){2}G|(?:.{4}G.{187}){2}", re.DOTALL),
    "mod": re.compile(rb"\0\0\x01\xba"),
    "raw": re.compile(rb"II|MM"),
}


class WalkedFile(NamedTuple):
    name: str  # relative to the walked folder
    skipped: bool = False  # hidden, or not an ordinary file
    error: OSError | None = None  # set for a folder that cannot be listed
    is_broken_link: bool = False

    @property
    def may_hide_media(self) -> bool:
        """A broken link may lead to a folder on a drive that is not mounted."""
        return self.error is not None or (self.is_broken_link and extension(self.name) not in KINDS)


class Source:
    """What every kind of input offers to the dataset. This plain one has rows that are already made."""

    def __init__(self, rows: Sequence[Row] = (), takes: Callable[[str], bool] | None = None) -> None:
        self.streamed = False
        self.has_video = any(media.kind == "video" for row in rows for media in row.media)
        self.left_out: Counter[str] = Counter()  # by `kind_left_out`
        self.unlisted: set[str] = set()  # what could not be listed or read, and so may hide rows
        self.late_columns: set[str] = set()  # those that a pipe showed only after its first row
        self.columns: dict[str, pa.DataType] = {}  # the carried ones, which the rows' cells fit
        self.places: list[str] = []  # a result's columns for its pages or segments, which are not carried
        self.wide_integers: frozenset[str] = frozenset()  # columns with integers that a float might round
        self._rows = rows
        self._takes = takes

    def rows(self) -> Iterator[Row]:
        return iter(self._rows)

    def count(self) -> int:
        return len(self._rows)

    def covers(self, real_path: str) -> bool:
        """Tell whether this file is read, or would be if it existed."""
        return self._takes is not None and self._takes(real_path)


class FolderSource(Source):
    """The media under a folder. Ids are relative to it, after `prefix`."""

    def __init__(self, path: str, options: InputOptions, prefix: str = "") -> None:
        super().__init__()
        self._path = absolute(path)
        self._real_path = os.path.realpath(path)
        self._kinds = wanted_kinds(options)
        self._prefix = prefix
        self._count: int | None = None
        if options.media != "image":
            self.has_video = any(kind == "video" for _, kind in self._files())

    def is_empty(self) -> bool:
        return all(file.error for file, _ in self._files())

    def rows(self) -> Iterator[Row]:
        base, scope = self._path.rstrip("/") + "/", shown(self._real_path)
        for (name, _, error, _), kind in self._files():
            if error is None:
                yield _file_row(self._prefix + name, base + name, kind, scope)
            else:
                yield unlisted_row(self._prefix + name, base + name, scope, error)

    def count(self) -> int:
        if self._count is None:
            self._count = sum(1 for _ in self._files())
        return self._count

    def covers(self, real_path: str) -> bool:
        return extension(real_path) in self._kinds and is_reached(real_path, self._real_path)

    def _files(self) -> Iterator[tuple[WalkedFile, MediaKind]]:
        left_out: Counter[str] = Counter()
        try:
            for file in walk(self._path):
                ending = extension(file.name)
                if ending in self._kinds and ending not in _SIGNATURES and not (file.skipped or file.error):
                    yield file, self._kinds[ending]  # the usual case
                    continue
                if file.may_hide_media:
                    self.unlisted.add(shown(os.path.join(self._path, file.name)))
                is_media = (
                    file.skipped or ending not in _SIGNATURES or has_signature(f"{self._path}/{file.name}")
                )
                if file.error or (not file.skipped and ending in self._kinds and is_media):
                    yield file, self._kinds.get(ending, "image")
                else:
                    left_out[kind_left_out(file.name, file.skipped, is_media)] += 1
        except OSError as error:
            raise unreadable(self._path, error) from error
        self.left_out = left_out


class FileSource(Source):
    """Media files named one by one or by a glob. Ids are the paths as typed or matched."""

    def __init__(self, paths: Sequence[str], wanted: str) -> None:
        super().__init__()
        self._paths = paths
        self._wanted = wanted
        self.has_video = any(kind_of(extension(path), wanted) == "video" for path in paths)

    def rows(self) -> Iterator[Row]:
        scope_of = lru_cache(maxsize=64)(lambda folder: shown(os.path.realpath(folder)))
        for typed in self._paths:
            path = absolute(typed)
            name = typed if ".." in typed else os.path.normpath(typed)
            yield _file_row(
                name, path, kind_of(extension(path), self._wanted), scope_of(os.path.dirname(path))
            )

    def count(self) -> int:
        return len(self._paths)

    def covers(self, real_path: str) -> bool:
        return os.path.exists(real_path) and file_id(real_path) in map(file_id, self._paths)


def wanted_kinds(options: InputOptions) -> dict[str, MediaKind]:
    """Return the extensions that a walk takes, and what each is read as."""
    wanted = options.media
    kinds = {ending: kind_of(ending, wanted) for ending in KINDS if ending != "pdf" or options.pages}
    return {ending: kind for ending, kind in kinds.items() if kind != "audio" and wanted in (kind, "all")}


def has_signature(path: str) -> bool:
    """Tell media from other files with the same extension. An unreadable one is kept, to be reported."""
    signature = _SIGNATURES.get(extension(path))
    if signature is None:
        return True
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except OSError:
        return True
    return signature.match(head) is not None and (extension(path) != "ts" or b"\0" in head)


def unlisted_row(name: str, path: str, scope: str, error: OSError) -> Row:
    return Row(
        shown(f"{name}/"), shown(path), scope=scope, error=RowError("not_found", str(unreadable(path, error)))
    )


def _file_row(name: str, path: str, kind: MediaKind, scope: str) -> Row:
    return Row(shown(name), shown(path), (Media(kind, path),), {}, "", scope, stamp_of(path))


def is_hidden(name: str) -> bool:
    """Tell a dot file, an Office lock file, a system folder or Lightroom's previews by its name."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_FOLDERS or name.endswith(".lrdata")


def _is_derived(name: str, folder: str) -> bool:
    """Tell what Apple's Photos keeps in a library beside the originals, such as thumbnails and edits."""
    return folder.endswith(APPLE_LIBRARIES) and name.lower() not in _APPLE_ORIGINALS


def is_left_out(path: str, top: str = "") -> bool:
    """Tell whether a walk of `top` passes over this path within it."""
    return any(
        is_hidden(name) or _is_derived(name, folder) for folder, name in pairwise([top, *path.split("/")])
    )


def walk(top: str) -> Iterator[WalkedFile]:
    """Yield every file under `top`, depth first, in the order of the names' code points.

    Links are followed, except to a folder that the walk reaches anyway, or has been through.
    """
    real_top = os.path.realpath(top)
    entered = [real_top]
    stack = [("", *_listing(top))]
    while stack:
        prefix, names, unusual = stack[-1]
        folder = prefix[:-1] or real_top
        is_library = folder.endswith(APPLE_LIBRARIES)
        for name in names:
            entry = unusual.get(name)
            if is_hidden(name) or (is_library and _is_derived(name, folder)):
                yield WalkedFile(prefix + name, True)
            elif entry is None:
                yield WalkedFile(prefix + name)
            elif not os.path.isdir(entry.path):
                # A dangling link stays, to be reported. A pipe or device would hang its reader.
                exists = os.path.exists(entry.path)
                yield WalkedFile(prefix + name, exists and not os.path.isfile(entry.path), None, not exists)
            elif _enters(entry, entered):
                try:
                    stack.append((f"{prefix}{name}/", *_listing(entry.path)))
                    break
                except OSError as error:
                    yield WalkedFile(prefix + name, error=error)
        else:
            stack.pop()


def _listing(folder: str) -> tuple[Iterator[str], dict[str, os.DirEntry[str]]]:
    """Return the sorted names, and the entries of those that are not plain files."""
    names, unusual = [], {}
    with os.scandir(folder) as entries:
        for entry in entries:
            names.append(entry.name)
            if not entry.is_file(follow_symlinks=False):
                unusual[entry.name] = entry
    names.sort()
    return iter(names), unusual


def _enters(folder: os.DirEntry[str], entered: list[str]) -> bool:
    if not folder.is_symlink():
        return len(entered) == 1 or file_id(folder.path) not in map(file_id, entered)
    target = os.path.realpath(folder.path)
    if path_below(entered[0], target) is not None or any(is_reached(target, other) for other in entered):
        return False
    entered.append(target)
    return True


def is_reached(path: str, folder: str) -> bool:
    """Tell whether a walk of `folder` comes to `path` without following a link."""
    return (below := path_below(path, folder)) is not None and not is_left_out(below, folder)


def has_wildcard(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def is_pattern(text: str) -> bool:
    return has_wildcard(text) or next(expand_braces(text), text) != text


def expand_braces(pattern: str) -> Iterator[str]:
    """Expand `shard-{000..009}.tar` and `*.{jpg,png}` as a shell does."""
    return bracex.iexpand(pattern, keep_escapes=True, limit=0)


def glob_paths(pattern: str, unlisted: dict[str, OSError | None]) -> list[str]:
    """Return the paths that a glob matches, sorted, and add to `unlisted` the folders that may hide more.

    `glob.glob` passes over those folders in silence. `**` goes by `walk`, so link loops do no harm.
    """
    parts, paths = pattern.split("/"), [""]
    for at, part in enumerate(parts):
        folders, paths = sorted(f"{path}/" for path in paths) if at else [""], []
        for folder in folders:
            try:
                paths += _matches_in(folder, parts[at:], unlisted)
            except (FileNotFoundError, NotADirectoryError, ValueError):
                if is_broken_folder_link(folder.rstrip("/")):
                    unlisted[folder.rstrip("/")] = None
            except OSError as error:
                unlisted[folder.rstrip("/") or "."] = error
        if part == "**":
            return paths
    return sorted(paths)


def is_broken_folder_link(path: str) -> bool:
    return WalkedFile(path, is_broken_link=os.path.islink(path) and not os.path.exists(path)).may_hide_media


def _matches_in(folder: str, parts: list[str], unlisted: dict[str, OSError | None]) -> Iterator[str]:
    part = parts[0]
    if part == "**":
        for file in walk(folder or "."):
            if file.may_hide_media:
                unlisted[folder + file.name] = file.error
            elif not file.skipped and matches_glob(file.name.split("/"), parts):
                yield folder + file.name
    elif has_wildcard(part):
        for name in fnmatch.filter(os.listdir(folder or "."), part):
            if name[0] == part[0] or not is_left_out(name, folder.rstrip("/")):
                yield folder + name
    else:
        os.lstat(folder + part or "/")
        yield folder + part


def matches_glob(path: list[str], pattern: list[str]) -> bool:
    """Tell whether the parts of a path match the parts of a glob."""
    if not pattern or not path:
        return not pattern and not path
    if pattern[0] == "**":
        return len(pattern) == 1 or any(matches_glob(path[skip:], pattern[1:]) for skip in range(len(path)))
    return fnmatch.fnmatchcase(path[0], pattern[0]) and matches_glob(path[1:], pattern[1:])
