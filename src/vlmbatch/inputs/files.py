"""Media that is named directly: a folder, loose files, a URL."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from vlmbatch.errors import RowError
from vlmbatch.inputs.locate import kind_in, locate
from vlmbatch.inputs.names import KINDS, absolute, extension, is_data_url, kind_of, shown, stamp_of
from vlmbatch.inputs.source import Source
from vlmbatch.inputs.text import unreadable
from vlmbatch.inputs.walk import Found, is_reached, walk
from vlmbatch.rows import Media, MediaKind, Row


def wanted_kinds(wanted: str) -> dict[str, MediaKind]:
    """The extensions that `--media wanted` takes, and what each is read as."""
    kinds = {ending: kind_of(ending, wanted) for ending in KINDS}
    return {ending: kind for ending, kind in kinds.items() if kind != "audio" and wanted in (kind, "all")}


def _file_row(name: str, path: str, kind: MediaKind, scope: str) -> Row:
    return Row(shown(name), shown(path), (Media(kind, path),), scope=scope, stamp=stamp_of(path))


class Folder(Source):
    """The media under a folder. Ids are relative to it, after `prefix`."""

    def __init__(self, path: str, wanted: str, prefix: str = "") -> None:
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

    def _files(self) -> Iterator[Found]:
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


class Files(Source):
    """Media files named one by one or by a glob. Ids are the paths as typed or matched."""

    def __init__(self, paths: Sequence[str], wanted: str) -> None:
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


class Link(Source):
    """The URL of one image or video."""

    def __init__(self, url: str, wanted: str) -> None:
        self._url = url
        self._kind = kind_in(url, None, wanted)
        self.has_video = self._kind == "video"

    def rows(self) -> Iterator[Row]:
        media, stamp = locate(self._url, self._kind, "/")
        if is_data_url(self._url):
            yield Row(f"data-{stamp[:12]}", None, (media,), scope="data:", stamp=stamp)
        else:
            yield Row(shown(self._url), shown(self._url), (media,), scope=shown(self._url), stamp=stamp)

    def count(self) -> int:
        return 1

    def covers(self, real_path: str) -> bool:
        return False


class Reach(Source):
    """No rows: only the files that an input would take if they were there, and how many it left."""

    def __init__(self, takes: Callable[[str], bool], passed_over: int = 0) -> None:
        self._takes = takes
        self.passed_over = passed_over

    def rows(self) -> Iterator[Row]:
        return iter(())

    def count(self) -> int:
        return 0

    def covers(self, real_path: str) -> bool:
        return self._takes(real_path)
