"""WebDataset shards: tar files in which neighbours of one name make a sample."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from vlmbatch.errors import RowError, UsageError, VlmbatchError, describe
from vlmbatch.inputs import limits
from vlmbatch.inputs.columns import find_column, is_blank
from vlmbatch.inputs.json_rows import parse
from vlmbatch.inputs.json_table import Columns
from vlmbatch.inputs.locate import digest
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, extension, kind_of, shown
from vlmbatch.inputs.source import Notes
from vlmbatch.inputs.table import ManifestRow, ManifestSource
from vlmbatch.inputs.text import decode_line
from vlmbatch.inputs.values import as_text, without_surrogates
from vlmbatch.inputs.walk import is_hidden
from vlmbatch.options import InputOptions
from vlmbatch.rows import Media, Record, Row

_TEXT = {"txt", "text", "caption", "transcript", "prompt", "question"}
_NUMBERS = {"cls", "cls2", "class", "index", "inx", "id"}
_UNREADABLE = (tarfile.TarError, OSError, EOFError, zlib.error, ValueError)


@dataclass(slots=True)
class _Sample:
    key: str
    media: dict[str, bytes] = field(default_factory=dict)  # by the rest of the name, after the key
    cells: Record = field(default_factory=dict)
    error: RowError | None = None


class _Header(tarfile.TarInfo):
    """Reports the damage and the end marker that `tarfile` passes over in silence."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            cause = type(error).__name__
            archive.ended = cause == "EOFHeaderError" or (archive.ended and cause == "EmptyHeaderError")
            archive.damaged |= cause == "InvalidHeaderError"
            raise


class _Archive(tarfile.TarFile):
    tarinfo = _Header
    ended = damaged = False
    members: list[tarfile.TarInfo]


class Shard(ManifestSource):
    def __init__(self, manifest: Manifest, options: InputOptions, notes: Notes, path: str) -> None:
        super().__init__(manifest, options, notes)
        self._path = path
        self._columns = Columns()
        fields: set[str] = set()
        for sample in self._samples(with_media=False):
            self.total += 1
            chosen = self._chosen(sample)
            fields.update(chosen)
            self.has_video |= any(kind_of(extension("." + name), options.media) == "video" for name in chosen)
            self._columns.add(sample.cells)
        self._columns.settle(pa.null())
        self.wide_integers = self._columns.wide_integers()
        self._id = find_column(list(self._columns.types), options.id_column) if options.id_column else None
        if fields and options.id_column not in (None, "__key__") and self._id is None:
            raise UsageError(f"{manifest.name} has no field {options.id_column!r} for --id-column.")

    def columns(self) -> dict[str, pa.DataType]:
        return {name: kind for name, kind in self._columns.types.items() if name != self._id}

    def rows(self) -> Iterator[Row]:
        manifest, known = self.manifest, self._columns.types
        for sample in self._samples(with_media=True):
            key = shown(sample.key)
            self._columns.fit(sample.cells)
            given = sample.cells.pop(self._id, None) if self._id else None
            cells = {name: value for name, value in sample.cells.items() if name in known}
            row = ManifestRow(key if is_blank(given) else str(as_text(given)), cells=cells)
            row.origin, row.scope = f"{manifest.name}, {key}", manifest.scope
            chosen = self._chosen(sample)
            if error := sample.error or self._fault(sample, chosen):
                self.fail(row, error)
            else:
                kinds = (kind_of(extension("." + name), self.options.media) for name in chosen)
                row.media = tuple(
                    Media(kind, data=sample.media[n]) for kind, n in zip(kinds, chosen, strict=True)
                )
                row.source = manifest.path and shown(f"{manifest.path}#{sample.key}.{chosen[0]}")
                row.stamp = "|".join(digest(media.data) for media in row.media)
            yield row

    def _chosen(self, sample: _Sample) -> list[str]:
        """`jpg` wins over `mask.png`. Without such a plain name, all are taken: `left.jpg`, `right.jpg`."""
        if self.options.image_column is not None:
            return [name for name in sample.media if name.lower() == self.options.image_column.lower()]
        return [name for name in sample.media if "." not in name] or list(sample.media)

    def _fault(self, sample: _Sample, chosen: list[str]) -> RowError | None:
        if self._columns.overflowed and not sample.cells.keys() <= self._columns.types.keys():
            return RowError("too_large", f"the shard is past the limit of {limits.JSON_COLUMNS} columns")
        if chosen:
            return None
        if sample.media:
            return RowError(
                "manifest", f"it has no {self.options.image_column}, only {', '.join(sample.media)}"
            )
        return RowError("manifest", "it has no media; a sample's files must be neighbours (tar --sort=name)")

    def _samples(self, with_media: bool) -> Iterator[_Sample]:
        sample: _Sample | None = None
        key, cause = "", None
        try:
            with _Archive.open(self._path, ignore_zeros=True) as archive:
                while member := archive.next():
                    archive.members.clear()  # or it remembers every one
                    archive.ended = False
                    name = member.name.removeprefix("./")
                    if member.isdir() or any(map(is_hidden, name.split("/"))):
                        continue
                    previous = key
                    key, ending = _split(name)
                    if sample is not None and (sample.key != key or archive.damaged):
                        yield sample
                        sample = None
                    if archive.damaged:
                        archive.damaged = False
                        yield _lost(previous, "a file's header is damaged")
                    sample = sample or _Sample(key)
                    _add(sample, ending, archive, member, with_media)
                if archive.damaged or not archive.ended:
                    cause = "it is damaged or cut off"
        except _UNREADABLE as error:
            if isinstance(error, PermissionError | FileNotFoundError):
                raise VlmbatchError(f"Cannot read {self.manifest.name}: {error.strerror}.") from error
            cause = f"it is damaged or cut off ({describe(error)})"
        if sample is not None and (cause is None or sample.media):
            yield sample
        if cause is not None:
            yield _lost(key, cause)


def _lost(key: str, cause: str) -> _Sample:
    return _Sample(f"after {key}" if key else "start", error=RowError("manifest", cause))


def _split(name: str) -> tuple[str, str]:
    """The key ends at the first dot of the file's own name."""
    folder, slash, base = name.rpartition("/")
    stem, _, ending = base.partition(".")
    return folder + slash + stem, ending


def _add(sample: _Sample, ending: str, archive: _Archive, member: tarfile.TarInfo, with_media: bool) -> None:
    kind = extension("." + ending)
    is_media = kind in KINDS
    if not (is_media or kind in _TEXT or kind in _NUMBERS or kind == "json"):
        return
    limit = limits.MEMBER_BYTES if is_media else limits.LINE_BYTES
    if not member.isfile():
        sample.error = RowError("manifest", f"its {ending} is a link, not a file")
    elif member.size > limit:
        sample.error = RowError(
            "too_large", f"its {ending} is larger than the limit of {limit / 2**20:g} MiB"
        )
    elif is_media and not with_media:
        archive.fileobj.seek(member.offset_data + max(member.size - 1, 0))
        if not archive.fileobj.read(1):
            raise tarfile.ReadError("unexpected end of data")
        sample.media[ending] = b""
    else:
        data = archive.extractfile(member).read()  # type: ignore[union-attr]
        if is_media:
            sample.media[ending] = data
        else:
            _add_cells(sample, shown(ending), kind, decode_line(data).removeprefix("\ufeff"))


def _add_cells(sample: _Sample, ending: str, kind: str, text: str) -> None:
    value: Any = text.rstrip("\r\n")
    if kind == "json":
        value = without_surrogates(parse(text))
    elif kind in _NUMBERS and re.fullmatch(r"-?[1-9][0-9]{0,17}|0", text.strip()):
        value = int(text)
    if isinstance(value, RowError):
        sample.error = RowError(value.kind, f"in its {ending}, {value}")
        return
    for name, cell in (value if ending == "json" and isinstance(value, dict) else {ending: value}).items():
        sample.cells[f"{name}_2" if name in sample.cells else name] = cell
