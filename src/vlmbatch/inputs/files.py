"""Media files as rows: those under a folder, and those that are named or match a glob."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import bracex

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import KINDS, absolute, extension, kind_of, shown, stamp_of, unreadable
from vlmbatch.rows import Media, MediaKind, Row

if TYPE_CHECKING:
    import pyarrow as pa

# What archivers and network drives leave beside photos: resource forks and thumbnails.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


class WalkedFile(NamedTuple):
    name: str  # relative to the walked folder
    skipped: bool = False  # hidden, or not an ordinary file
    error: OSError | None = None  # set for a folder that cannot be listed


class Source:
    """What every kind of input offers to the dataset. This plain one has rows that are already made."""

    def __init__(self, rows: Sequence[Row] = (), takes: Callable[[str], bool] | None = None) -> None:
        self.streamed = False
        self.has_video = any(row.media[0].kind == "video" for row in rows)
        self.passed_over = 0
        self.columns: dict[str, pa.DataType] = {}  # the carried ones, which the rows' cells fit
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

    def __init__(self, path: str, wanted: str, prefix: str = "") -> None:
        super().__init__()
        self._path = absolute(path)
        self._real_path = os.path.realpath(path)
        self._kinds = wanted_kinds(wanted)
        self._prefix = prefix
        self._count: int | None = None
        if wanted != "image":
            self.has_video = any(self._kinds.get(extension(file.name)) == "video" for file in self._files())

    def is_empty(self) -> bool:
        return all(file.error for file in self._files())

    def rows(self) -> Iterator[Row]:
        base, scope = self._path.rstrip("/") + "/", shown(self._real_path)
        for name, _, error in self._files():
            if error is None:
                yield _file_row(self._prefix + name, base + name, self._kinds[extension(name)], scope)
            else:
                problem = RowError("not_found", str(unreadable(base + name, error)))
                yield Row(shown(f"{self._prefix}{name}/"), shown(base + name), scope=scope, error=problem)

    def count(self) -> int:
        if self._count is None:
            self._count = sum(1 for _ in self._files())
        return self._count

    def covers(self, real_path: str) -> bool:
        return extension(real_path) in self._kinds and is_reached(real_path, self._real_path)

    def _files(self) -> Iterator[WalkedFile]:
        passed_over = 0
        try:
            for file in walk(self._path):
                if file.error or (not file.skipped and extension(file.name) in self._kinds):
                    yield file
                else:
                    passed_over += 1
                    self.passed_over = max(self.passed_over, passed_over)
        except OSError as error:
            raise unreadable(self._path, error) from error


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
        return os.path.exists(real_path) and any(os.path.realpath(path) == real_path for path in self._paths)


def wanted_kinds(wanted: str) -> dict[str, MediaKind]:
    """Return the extensions that `--media wanted` takes, and what each is read as."""
    kinds = {ending: kind_of(ending, wanted) for ending in KINDS}
    return {ending: kind for ending, kind in kinds.items() if kind != "audio" and wanted in (kind, "all")}


def _file_row(name: str, path: str, kind: MediaKind, scope: str) -> Row:
    return Row(shown(name), shown(path), (Media(kind, path),), scope=scope, stamp=stamp_of(path))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def walk(top: str) -> Iterator[WalkedFile]:
    """Yield every file under `top`, depth first, in the order of the names' code points.

    Links are followed, except to a folder that the walk reaches anyway, or has been through.
    """
    real_top = os.path.realpath(top)
    entered = [real_top]
    stack = [("", *_listing(top))]
    while stack:
        prefix, names, unusual = stack[-1]
        for name in names:
            entry = unusual.get(name)
            if is_hidden(name):
                yield WalkedFile(prefix + name, True)
            elif entry is None:
                yield WalkedFile(prefix + name)
            elif not os.path.isdir(entry.path):
                # A dangling link stays, to be reported. A pipe or device would hang its reader.
                yield WalkedFile(prefix + name, os.path.exists(entry.path) and not os.path.isfile(entry.path))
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
        return len(entered) == 1 or os.path.realpath(folder.path) not in entered
    target = os.path.realpath(folder.path)
    if Path(entered[0]).is_relative_to(target) or any(is_reached(target, other) for other in entered):
        return False
    entered.append(target)
    return True


def is_reached(path: str, folder: str) -> bool:
    """Tell whether a walk of `folder` comes to `path` without following a link."""
    return Path(path).is_relative_to(folder) and not any(map(is_hidden, path[len(folder) :].split("/")))


def has_wildcard(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def is_pattern(text: str) -> bool:
    return has_wildcard(text) or next(expand_braces(text), text) != text


def expand_braces(pattern: str) -> Iterator[str]:
    """Expand `shard-{000..009}.tar` and `*.{jpg,png}` as a shell does."""
    return bracex.iexpand(pattern, keep_escapes=True, limit=0)


def glob_paths(pattern: str) -> list[str]:
    """Return the paths that a glob matches, sorted. `**` goes by `walk`, so link loops do no harm."""
    parts = pattern.split("/")
    if "**" not in parts:
        return sorted(glob.glob(pattern))
    at = parts.index("**")
    head = "/".join(parts[:at]) + "/" if at else ""
    found: list[str] = []
    for top in sorted(glob.glob(head)) if head else [""]:
        names = (file.name for file in walk(top or ".") if not file.skipped)
        found += (top + name for name in names if matches_glob(name.split("/"), parts[at:]))
    return found


def matches_glob(path: list[str], pattern: list[str]) -> bool:
    """Tell whether the parts of a path match the parts of a glob."""
    if not pattern or not path:
        return not pattern and not path
    if pattern[0] == "**":
        return len(pattern) == 1 or any(matches_glob(path[skip:], pattern[1:]) for skip in range(len(path)))
    return fnmatch.fnmatchcase(path[0], pattern[0]) and matches_glob(path[1:], pattern[1:])
