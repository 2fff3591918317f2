"""What each INPUT is: a folder, a file, a glob, a URL, a prefix in a bucket, a manifest or stdin."""

import glob
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from typing import BinaryIO

from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.files import path_below
from vlmbatch.inputs import files, readers
from vlmbatch.inputs.buckets import BucketSource, is_bucket_listing, is_object
from vlmbatch.inputs.files import FileSource, FolderSource, Source
from vlmbatch.inputs.left_out import describe_left_out, kind_left_out
from vlmbatch.inputs.manifest import Manifest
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
from vlmbatch.inputs.redaction import printable_location
from vlmbatch.inputs.table import kind_in, locate
from vlmbatch.options import InputOptions
from vlmbatch.rows import Row

_ADVICE = {
    **dict.fromkeys(("xls", "xlsb", "ods", "numbers"), "save the sheet as .xlsx or CSV"),
    **dict.fromkeys(("zip", "7z", "rar"), "unpack it, and name the folder"),
}
_SPLITS = ("", "train", "validation", "val", "test", "data", "data/train", "data/validation", "data/test")
_NOUNS = {"image": "images", "video": "videos", "all": "images or videos"}


class SourceFinder:
    def __init__(self, options: InputOptions, stack: ExitStack, no_remote: bool) -> None:
        self._no_remote = no_remote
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
        elif is_bucket_listing(name):
            yield from self._bucket(name)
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

    def _bucket(self, pattern: str) -> Iterator[Source]:
        if self._no_remote:
            raise VlmbatchError(f"{option_name('no_remote')} forbids listing {printable_location(pattern)}.")
        left_out, found = Counter[str](), 0
        for url in files.expand_braces(pattern):
            is_listed = is_bucket_listing(url) and not is_object(url)
            for source in [BucketSource(url, self._options)] if is_listed else self._url(url):
                left_out, found = left_out + source.left_out, found + source.count()
                yield source
        if not found:
            raise self._nothing_in(printable_location(pattern), left_out)

    def _folder(self, name: str, prefix: str) -> Iterator[Source]:
        """Take its media. Only a folder with none is searched for shards, and then for Parquet parts."""
        folder = FolderSource(name, self._options, prefix)
        if not folder.is_empty():
            self._point_to_dataset(name)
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
            raise self._nothing_in(name, folder.left_out, folder.unlisted)
        real, endings = os.path.realpath(name), SHARDS if shards else PARQUET if parts else ()
        rest = Source(takes=lambda path: format_extension(path) in endings and files.is_reached(path, real))
        rest.unlisted = folder.unlisted
        rest.left_out = Counter() if endings else folder.left_out
        yield rest

    def _point_to_dataset(self, folder: str) -> None:
        """Say where a Hugging Face dataset has the columns or rows that a walk for media passes over."""
        for split in _SPLITS:
            for ending in ("jsonl", "csv", "parquet"):
                if os.path.isfile(path := os.path.join(folder, split, f"metadata.{ending}")):
                    self.notes.append(
                        f"{shown(path)} is not read with its folder; name it to get its columns."
                    )
        if glob.glob(os.path.join(glob.escape(data := os.path.join(folder, "data")), "*.parquet")):
            self.notes.append(
                f"{shown(folder)} has media files, so its Parquet files are not read; "
                f"name {shown(data)} to read those."
            )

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
        kinds = files.wanted_kinds(self._options)
        choices = list(files.expand_braces(pattern))
        taken: dict[str, None] = {}
        passed: set[str] = set()
        unlisted: dict[str, OSError | None] = {}
        for choice in choices:
            if not files.has_wildcard(choice) and not os.path.exists(choice):
                raise VlmbatchError(f"{shown(choice)} does not exist.")
            asked = (
                format_extension(choice) in MANIFESTS
                or format_extension(choice) in KINDS
                or not files.has_wildcard(choice)
            )
            for path in files.glob_paths(choice, unlisted):
                if asked or (extension(path) in kinds and files.has_signature(path)) or os.path.isdir(path):
                    taken[path] = None
                else:
                    passed.add(path)
        for folder in filter(os.path.isdir, [path for path in taken if extension(path) not in KINDS]):
            try:
                os.scandir(folder).close()
            except OSError as error:
                unlisted[folder] = error
        unlisted |= dict.fromkeys(filter(files.is_broken_folder_link, passed))
        found = list(self._matched([path for path in taken if path not in unlisted]))
        left_out = Counter(
            kind_left_out(path, False, files.has_signature(path)) for path in passed - taken.keys()
        )
        if all(type(source) is Source for source in found):
            raise self._nothing_in(pattern, sum((source.left_out for source in found), left_out), unlisted)
        yield from found
        globs = [choice for choice in choices if format_extension(choice) in MANIFESTS]
        errors = [
            files.unlisted_row(name, absolute(name), shown(os.path.realpath(name)), error)
            for name, error in unlisted.items()
            if error
        ]
        rest = Source(errors, lambda path: any(_would_match(path, one) for one in globs))
        rest.left_out, rest.unlisted = left_out, set(map(shown, unlisted))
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

    def _nothing_in(self, name: str, left_out: Counter[str], unlisted: Collection[str] = ()) -> VlmbatchError:
        causes = [f"{shown(min(unlisted))} cannot be read"] if unlisted else []
        if any(KINDS.get(ending) == "video" for ending in left_out):
            causes.append(f"add {option_name('media', 'video')} to take its videos")
        elif left_out:
            causes.append(f"it has {', '.join(describe_left_out(left_out, self._options))}")
        return VlmbatchError(
            "; ".join([f"No {_NOUNS[self._options.media]} found in {shown(name)}", *causes]) + "."
        )


def _would_match(real_path: str, pattern: str) -> bool:
    """Tell whether a glob takes this path, whatever name its fixed beginning gives the folder."""
    parts = pattern.split("/")
    fixed = next((place for place, part in enumerate(parts) if files.has_wildcard(part)), len(parts) - 1)
    below = path_below(real_path, "/".join([*parts[:fixed], ""]) or ".")
    return below is not None and files.matches_glob(below.split("/"), parts[fixed:])
