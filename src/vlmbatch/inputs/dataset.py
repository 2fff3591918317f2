"""Folders, files, globs, URLs, manifests and stdin, as one stream of rows."""

import glob
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError, option_name
from vlmbatch.inputs import files, readers
from vlmbatch.inputs.files import FileSource, FolderSource, Source
from vlmbatch.inputs.manifest import Manifest, file_mode
from vlmbatch.inputs.names import (
    KINDS,
    absolute,
    extension,
    format_extension,
    is_data_url,
    is_url,
    local_path,
    shown,
    unreadable,
    url_path,
)
from vlmbatch.inputs.readers import MANIFESTS, PARQUET, SHARDS
from vlmbatch.inputs.table import kind_in, locate
from vlmbatch.inputs.values import as_text, holds, merge_fields
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row

_ADVICE = {
    **dict.fromkeys(("xlsx", "xls", "ods", "numbers"), "save the sheet as CSV"),
    **dict.fromkeys(("zip", "7z", "rar"), "unpack it, and name the folder"),
}
_NOUNS = {"image": "images", "video": "videos", "all": "images or videos"}


class Dataset:
    """The rows of all inputs, in order. It can be iterated again, unless `streamed`.

    `schema` has the carried columns. A row's cells fit it, and lack the columns that its own input lacks.
    """

    def __init__(self, sources: list[Source], notes: list[str], stack: ExitStack) -> None:
        self._sources = sources
        self._stack = stack
        self.notes = notes
        self.streamed = any(source.streamed for source in sources)
        self.has_video = any(source.has_video for source in sources)
        merged = pa.schema(merge_fields(*(pa.schema(source.columns) for source in sources)))
        self._as_text = {
            name
            for source in sources
            for name, kind in source.columns.items()
            if not holds(merged.field(name).type, kind, name not in source.wide_integers)
        }
        self.schema = pa.schema(f.with_type(pa.string()) if f.name in self._as_text else f for f in merged)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Row]:
        for source in self._sources:
            for row in source.rows():
                for name in self._as_text:
                    if name in row.cells:
                        row.cells[name] = as_text(row.cells[name])
                yield row

    @property
    def passed_over(self) -> int:
        return sum(source.passed_over for source in self._sources)

    def count(self) -> int | None:
        return None if self.streamed else sum(source.count() for source in self._sources)

    def covers(self, path: Path) -> bool:
        """Tell whether this path is an input, or would be one if it existed."""
        real_path = os.path.realpath(path)
        return any(source.covers(real_path) for source in self._sources)


def open_inputs(inputs: Sequence[str], options: InputOptions, stdin: BinaryIO | None = None) -> Dataset:
    """Manifest files are scanned here, and a pipe is waited for until its first row."""
    if list(inputs).count("-") > 1:
        raise UsageError("stdin can be read only once, but - is given twice.")
    if options.root is not None and not os.path.isdir(options.root):
        raise VlmbatchError(f"{option_name('root')} {shown(str(options.root))} is not a folder.")
    stdin = stdin or getattr(sys.stdin, "buffer", None)
    if stdin is not None and stdin.closed:
        stdin = None
    has_data = stdin is not None and not stat.S_ISCHR(file_mode(stdin))  # a terminal or /dev/null has none
    with ExitStack() as stack:
        finder = _SourceFinder(options, stack)
        sources: list[Source] = []
        for name in map(os.fspath, inputs or ["-" if has_data else "."]):
            sources += finder.stdin(stdin) if name == "-" else finder.sources(name)
        return Dataset(sources, finder.notes, stack.pop_all())


class _SourceFinder:
    def __init__(self, options: InputOptions, stack: ExitStack) -> None:
        self.notes: list[str] = []
        self._options = options
        self._stack = stack

    def stdin(self, stdin: BinaryIO | None) -> Iterator[Source]:
        if stdin is None:
            raise VlmbatchError("stdin is closed; name a folder or a manifest.")

        def is_stdin(path: str) -> bool:
            with suppress(OSError):
                return os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(stdin.fileno()))
            return False

        yield self._manifest(Manifest.from_stdin(stdin, self._options, self.notes))
        yield Source(takes=is_stdin)

    def sources(self, name: str) -> Iterator[Source]:
        """A name that exists is taken to the letter, even if it has brackets or braces in it."""
        if os.path.exists(name):
            yield from self._existing(name)
        elif is_url(name):
            yield from self._url(name)
        elif name.startswith("~") and os.path.expanduser(name) != name:
            yield from self.sources(os.path.expanduser(name))
        elif files.is_pattern(name):
            yield from self._pattern(name)
        elif os.path.lexists(name) and extension(name) in KINDS:
            yield FileSource([name], self._options.media)
        else:
            try:
                os.stat(name)
            except (PermissionError, ValueError) as error:
                raise unreadable(name, error) from error
            except OSError as error:
                raise VlmbatchError(f"{shown(name) or repr(name)} does not exist.") from error

    def _existing(self, name: str, prefix: str = "") -> Iterator[Source]:
        if os.path.isdir(name):
            yield from self._folder(name, prefix)
        elif self._is_media(name):
            yield FileSource([name], self._options.media)
        else:
            yield self._manifest(Manifest.from_path(name, self._options, self.notes))

    def _is_media(self, name: str) -> bool:
        ending = format_extension(name)
        if ending in _ADVICE:
            raise VlmbatchError(f"Cannot read {shown(name)}; {_ADVICE[ending]}.")
        if ending in MANIFESTS or not os.path.isfile(name):
            return False
        if ending in KINDS:
            return True
        head = readers.first_bytes(Manifest.from_path(name, self._options, []))
        is_markup = head.lstrip().startswith((b"<", b"%PDF"))
        return not (readers.is_parquet(head) or readers.is_tar(head)) and (
            is_markup or not readers.is_text(head)
        )

    def _manifest(self, manifest: Manifest) -> Source:
        source = readers.open_manifest(manifest, self._stack)
        if not source.streamed and not source.count():
            hint = "; to read the current folder, name it: ." if manifest.scope == "-" else "."
            manifest.note(f"{manifest.name} is empty, so there is nothing to do for it{hint}")
        return source

    def _url(self, url: str) -> Iterator[Source]:
        if (path := local_path(url)) is not None:
            yield from self.sources(path)
            return
        media, stamp = locate(url, kind_in(url, None, self._options.media), "/")
        if is_data_url(url):
            yield Source([Row(f"data-{stamp[:12]}", None, (media,), scope="data:", stamp=stamp)])
        elif format_extension(url_path(url)) in MANIFESTS:
            raise VlmbatchError(f"{shown(url)} is a remote manifest; download it first, or pipe it to stdin.")
        else:
            yield Source([Row(shown(url), shown(url), (media,), scope=shown(url), stamp=stamp)])

    def _folder(self, name: str, prefix: str) -> Iterator[Source]:
        """Take its media. Only a folder with none is searched for shards, and then for Parquet parts."""
        folder = FolderSource(name, self._options.media, prefix)
        if not folder.is_empty():
            yield folder
            return
        kept = (file.name for file in files.walk(name) if not file.skipped and not file.error)
        others = [file for file in kept if format_extension(file) in (*SHARDS, *PARQUET)]
        shards = [file for file in others if format_extension(file) in SHARDS]
        # Spark keeps its own books in `_temporary` and `_delta_log`.
        parts = [file for file in others if not any(part.startswith("_") for part in file.split("/"))]
        if shards:
            for shard in shards:
                yield from self._existing(os.path.join(name, shard))
        elif parts:
            yield from self._parts(name, parts)
        elif not prefix:
            raise self._nothing_in(name, (file.name for file in files.walk(name)))
        real, endings = os.path.realpath(name), SHARDS if shards else PARQUET if parts else ()
        yield Source(takes=lambda path: format_extension(path) in endings and files.is_reached(path, real))

    def _parts(self, folder: str, names: list[str]) -> Iterator[Source]:
        """The parts are one manifest: they share a scope and a root, and their row numbers run on."""
        from vlmbatch.inputs.readers.parquet import ParquetSource

        rows = 0
        for name in names:
            path = os.path.join(folder, name)
            manifest = Manifest.from_path(path, self._options, self.notes)
            manifest.scope = shown(os.path.realpath(folder))
            manifest.root = absolute(os.fspath(self._options.root or folder))
            source = ParquetSource(manifest, absolute(path), name)
            source.rows_before, rows = rows, rows + source.count()
            yield source

    def _pattern(self, pattern: str) -> Iterator[Source]:
        """Take media and folders, and manifests too, where the pattern's own extension asks for them."""
        kinds = files.wanted_kinds(self._options.media)
        choices = list(files.expand_braces(pattern))
        taken: dict[str, None] = {}
        passed: set[str] = set()
        for choice in choices:
            if not files.has_wildcard(choice) and not os.path.exists(choice):
                raise VlmbatchError(f"{shown(choice)} does not exist.")
            asked = (
                format_extension(choice) in MANIFESTS
                or format_extension(choice) in KINDS
                or not files.has_wildcard(choice)
            )
            for path in files.glob_paths(choice):
                if asked or extension(path) in kinds or os.path.isdir(path):
                    taken[path] = None
                else:
                    passed.add(path)
        found = list(self._matched(list(taken)))
        if all(type(source) is Source for source in found):
            raise self._nothing_in(pattern, passed)
        yield from found
        globs = [_real_glob(choice) for choice in choices if format_extension(choice) in MANIFESTS]
        rest = Source(takes=lambda path: any(files.matches_glob(path.split("/"), parts) for parts in globs))
        rest.passed_over = len(passed)
        yield rest

    def _matched(self, paths: list[str]) -> Iterator[Source]:
        for is_media, group in groupby(
            paths, lambda path: extension(path) in KINDS and not os.path.isdir(path)
        ):
            if is_media:
                yield FileSource(list(group), self._options.media)
            else:
                for path in group:
                    yield from self._existing(path, prefix=os.path.normpath(path) + "/")

    def _nothing_in(self, name: str, others: Iterable[str]) -> VlmbatchError:
        has_videos = any(KINDS.get(extension(other)) == "video" for other in others)
        hint = f"; add {option_name('media', 'video')} to take its videos" if has_videos else ""
        return VlmbatchError(f"No {_NOUNS[self._options.media]} found in {shown(name)}{hint}.")


def _real_glob(pattern: str) -> list[str]:
    """Split a glob into its parts, with the links in its fixed beginning resolved."""
    parts = pattern.split("/")
    fixed = next((place for place, part in enumerate(parts) if files.has_wildcard(part)), len(parts) - 1)
    start = os.path.realpath("/".join([*parts[:fixed], ""]) or ".")
    return [*glob.escape(start).rstrip("/").split("/"), *parts[fixed:]]
