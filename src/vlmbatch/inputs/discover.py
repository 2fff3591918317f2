"""What each INPUT is: a folder, a file, a glob, a URL, a manifest or stdin."""

import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.files import Files, Folder, Link, Reach, wanted_kinds
from vlmbatch.inputs.formats import first_bytes, is_parquet, is_tar, is_text, open_manifest
from vlmbatch.inputs.locate import local_path
from vlmbatch.inputs.manifest import from_path
from vlmbatch.inputs.names import KINDS, absolute, extension, is_data_url, is_url, shown, url_path
from vlmbatch.inputs.source import Notes, Source
from vlmbatch.inputs.text import unreadable
from vlmbatch.inputs.walk import expand_braces, fits, has_wildcard, is_pattern, is_reached, matches, walk
from vlmbatch.options import InputOptions

_PARQUET = ("parquet", "pq")
_SHARDS = ("tar", "tgz")
_MANIFESTS = {"csv", "tsv", "jsonl", "ndjson", "json", "txt", "lst", "list", *_PARQUET, *_SHARDS}
_ADVICE = {
    **dict.fromkeys(("xlsx", "xls", "ods", "numbers"), "save the sheet as CSV"),
    **dict.fromkeys(("zip", "7z", "rar"), "unpack it, and name the folder"),
}
_NOUNS = {"image": "images", "video": "videos", "all": "images or videos"}


def _ending(path: str) -> str:
    return extension(os.path.basename(path).lower().removesuffix(".gz"))


class Finder:
    def __init__(self, options: InputOptions, notes: Notes, stack: ExitStack) -> None:
        self._options = options
        self._notes = notes
        self._stack = stack

    def sources(self, name: str) -> Iterator[Source]:
        """A name that exists is taken to the letter, even if it has brackets or braces in it."""
        if os.path.exists(name):
            yield from self._existing(name)
        elif is_url(name):
            yield from self._url(name)
        elif name.startswith("~") and os.path.expanduser(name) != name:
            yield from self.sources(os.path.expanduser(name))
        elif is_pattern(name):
            yield from self._pattern(name)
        elif os.path.lexists(name) and extension(name) in KINDS:
            yield Files([name], self._options.media)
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
            yield Files([name], self._options.media)
        else:
            yield open_manifest(from_path(name, self._options.root), self._options, self._notes, self._stack)

    def _is_media(self, name: str) -> bool:
        ending = _ending(name)
        if ending in _ADVICE:
            raise VlmbatchError(f"Cannot read {shown(name)}; {_ADVICE[ending]}.")
        if ending in _MANIFESTS or not os.path.isfile(name):
            return False
        if ending in KINDS:
            return True
        head = first_bytes(from_path(name, None))
        is_markup = head.lstrip().startswith((b"<", b"%PDF"))
        return not (is_parquet(head) or is_tar(head)) and (is_markup or not is_text(head))

    def _url(self, url: str) -> Iterator[Source]:
        if (path := local_path(url)) is not None:
            yield from self.sources(path)
        elif not is_data_url(url) and _ending(url_path(url)) in _MANIFESTS:
            raise VlmbatchError(f"{shown(url)} is a remote manifest; download it first, or pipe it to stdin.")
        else:
            yield Link(url, self._options.media)

    def _folder(self, name: str, prefix: str) -> Iterator[Source]:
        """Its media. Only a folder with none is looked at for shards, and then for Parquet parts."""
        folder = Folder(name, self._options.media, prefix)
        if not folder.is_empty():
            yield folder
            return
        kept = (file.name for file in walk(name) if not file.skipped and not file.error)
        others = [file for file in kept if _ending(file) in (*_SHARDS, *_PARQUET)]
        shards = [file for file in others if _ending(file) in _SHARDS]
        # Spark keeps its own books in `_temporary` and `_delta_log`.
        parts = [file for file in others if not any(part.startswith("_") for part in file.split("/"))]
        if shards:
            for shard in shards:
                yield from self._existing(os.path.join(name, shard))
        elif parts:
            yield from self._parts(name, parts)
        elif not prefix:
            raise self._nothing_in(
                name, any(KINDS.get(extension(file.name)) == "video" for file in walk(name))
            )
        real, endings = os.path.realpath(name), _SHARDS if shards else _PARQUET if parts else ()
        yield Reach(lambda path: _ending(path) in endings and is_reached(path, real))

    def _parts(self, folder: str, names: list[str]) -> Iterator[Source]:
        """The parts are one manifest: they share a scope and a root, and their row numbers run on."""
        from vlmbatch.inputs.parquet import ParquetTable, Part

        scope, rows = shown(os.path.realpath(folder)), 0
        for name in names:
            path = os.path.join(folder, name)
            manifest = from_path(path, self._options.root or absolute(folder))
            part = Part(absolute(path), name, rows)
            table = ParquetTable(
                replace(manifest, scope=scope, streamed=False), self._options, self._notes, part
            )
            rows += table.count()
            yield table

    def _pattern(self, pattern: str) -> Iterator[Source]:
        """Takes media and folders; and manifests too, where the pattern's own extension asks for them."""
        kinds = wanted_kinds(self._options.media)
        choices = list(expand_braces(pattern))
        taken: dict[str, None] = {}
        passed: set[str] = set()
        for choice in choices:
            if not has_wildcard(choice) and not os.path.exists(choice):
                raise VlmbatchError(f"{shown(choice)} does not exist.")
            asked = _ending(choice) in _MANIFESTS or _ending(choice) in KINDS or not has_wildcard(choice)
            for path in matches(choice):
                if asked or extension(path) in kinds or os.path.isdir(path):
                    taken[path] = None
                else:
                    passed.add(path)
        found = list(self._matched(list(taken)))
        if all(isinstance(source, Reach) for source in found):
            raise self._nothing_in(pattern, any(KINDS.get(extension(path)) == "video" for path in passed))
        yield from found
        globs = [_real_glob(choice) for choice in choices if _ending(choice) in _MANIFESTS]
        yield Reach(lambda path: any(fits(path.split("/"), parts) for parts in globs), len(passed))

    def _matched(self, paths: list[str]) -> Iterator[Source]:
        for is_media, group in groupby(
            paths, lambda path: extension(path) in KINDS and not os.path.isdir(path)
        ):
            if is_media:
                yield Files(list(group), self._options.media)
            else:
                for path in group:
                    yield from self._existing(path, prefix=os.path.normpath(path) + "/")

    def _nothing_in(self, name: str, has_videos: bool) -> VlmbatchError:
        hint = "; add --media video to take its videos" if has_videos else ""
        return VlmbatchError(f"No {_NOUNS[self._options.media]} found in {shown(name)}{hint}.")


def _real_glob(pattern: str) -> list[str]:
    """The parts of a glob, with the links in its fixed beginning resolved."""
    parts = pattern.split("/")
    fixed = next((place for place, part in enumerate(parts) if has_wildcard(part)), len(parts) - 1)
    start = os.path.realpath("/".join([*parts[:fixed], ""]) or ".")
    return [*glob.escape(start).rstrip("/").split("/"), *parts[fixed:]]
