"""WebDataset shards: tar files in which neighbours of one name make a sample."""

import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from vlmbatch.errors import RowError, UsageError, VlmbatchError, describe, option_name
from vlmbatch.inputs import limits
from vlmbatch.inputs.columns import is_blank
from vlmbatch.inputs.files import is_hidden
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import KINDS, RAW, extension, kind_of, shown, stamp_of, valid_text
from vlmbatch.inputs.readers.json import parse_value
from vlmbatch.inputs.table import ManifestRow, ManifestSource, digest
from vlmbatch.inputs.text import TextDecoder
from vlmbatch.inputs.values import JsonColumns, as_text, without_surrogates
from vlmbatch.rows import Media, Record, Row, find_column

_TEXT = {"txt", "text", "caption", "transcript", "prompt", "question"}
_NUMBERS = {"cls", "cls2", "class", "index", "inx", "id"}
# Beside a photo or a clip, these are its original, its source or other data.
_SECONDARY = {*RAW, "pdf", "ts", "mod"}
_FIELD_NAME = re.compile(
    r"(?:[a-z_][\w.-]{0,23}\.|\d{1,2}\.)?\w+", re.IGNORECASE
)  # as in `left.jpg` or `0.jpg`
_UNREADABLE = (tarfile.TarError, OSError, EOFError, zlib.error, ValueError)


@dataclass(slots=True)
class _ShardSample:
    key: str
    media: dict[str, bytes] = field(default_factory=dict)  # by the rest of the name, after the key
    cells: Record = field(default_factory=dict)
    error: RowError | None = None
    is_gap: bool = False  # it stands for samples that damage hides


class _CheckedTarInfo(tarfile.TarInfo):
    """A header that reports the damage and the end marker that `tarfile` passes over in silence."""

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


class _CheckedTarFile(tarfile.TarFile):
    tarinfo = _CheckedTarInfo
    ended = damaged = False
    members: list[tarfile.TarInfo]


class ShardSource(ManifestSource):
    def __init__(self, manifest: Manifest, path: str) -> None:
        super().__init__(manifest)
        self._path = path
        self._stamp = stamp_of(path)
        self._keys_have_dots = self._has_media = False
        options, fields = manifest.options, self._scan()
        if set(fields.values()) == {1}:
            # No two samples have the same fields, so this may be an archive of photos such as 2024.05.01.jpg.
            self._keys_have_dots = not all(_FIELD_NAME.fullmatch(name) for names in fields for name in names)
            if self._keys_have_dots:
                self._scan()
            else:
                manifest.note(
                    f"{manifest.name}: files whose names agree up to the first dot are one row, "
                    "as in WebDataset; unpack it to get a row for each file."
                )
        types = self._json.settle(pa.null())
        self._id = find_column(types, options.id_column) if options.id_column else None
        if self._has_media and options.id_column not in (None, "__key__") and self._id is None:
            raise UsageError(
                f"{manifest.name} has no field {options.id_column!r} for {option_name('id_column')}."
            )
        self.columns = {name: kind for name, kind in types.items() if name != self._id}
        self.wide_integers = self._json.wide_integers()

    def _scan(self) -> Counter[tuple[str, ...]]:
        """Count the samples and find their columns. Return how often each group of media fields occurs."""
        self.total, self._json = 0, JsonColumns()
        fields: Counter[tuple[str, ...]] = Counter()
        for sample in self._samples(with_media=False):
            self.total += 1
            self._json.add(sample.cells)
            if chosen := self._chosen(sample):
                self.has_video |= any(media.kind == "video" for media in chosen.values())
                if len(chosen) > 1:
                    fields[tuple(chosen)] += 1
                self._has_media = True
        return fields

    def rows(self) -> Iterator[Row]:
        manifest = self.manifest
        for sample in self._samples(with_media=True):
            if stamp_of(self._path) != self._stamp:
                raise manifest.changed()
            if sample.is_gap:
                self.mark_unread(shown(sample.key))
            key, cells, chosen = shown(sample.key), sample.cells, self._chosen(sample)
            self._json.convert(cells)
            excess = self._json.drop_excess(cells)
            given = cells.pop(self._id, None) if self._id else None
            row = ManifestRow(key if is_blank(given) else str(as_text(given)), cells=cells)
            row.origin, row.scope = f"{manifest.name}, {key}", manifest.scope
            if (error := sample.error or excess) or not chosen:
                self.fail(row, error or self._no_media(sample))
            else:
                row.media = tuple(chosen.values())
                row.source = manifest.path and shown(f"{manifest.path}#{sample.key}.{next(iter(chosen))}")
                row.stamp = "|".join(digest(media.data) for media in row.media)
            yield row
        if stamp_of(self._path) != self._stamp:
            raise manifest.changed()

    def _chosen(self, sample: _ShardSample) -> dict[str, Media]:
        """Take `jpg` and not `mask.png`. Without such a plain name, take all: `left.jpg` and `right.jpg`."""
        options = self.manifest.options
        if options.image_column is not None:
            names = [name for name in sample.media if name.lower() == options.image_column.lower()]
        else:
            names = [name for name in sample.media if extension("." + name) not in _SECONDARY] or list(
                sample.media
            )
            names = [name for name in names if "." not in name] or names
        return {n: Media(kind_of(extension("." + n), options.media), data=sample.media[n]) for n in names}

    def _no_media(self, sample: _ShardSample) -> RowError:
        if sample.media:
            wanted = self.manifest.options.image_column
            return RowError("manifest", f"it has no {wanted}, only {', '.join(sample.media)}")
        return RowError("manifest", "it has no media; a sample's files must be neighbours (tar --sort=name)")

    def _samples(self, with_media: bool) -> Iterator[_ShardSample]:
        sample: _ShardSample | None = None
        key, cause = "", None
        try:
            with _CheckedTarFile.open(self._path, ignore_zeros=True) as archive:
                while member := archive.next():
                    archive.members.clear()  # or it remembers every one
                    archive.ended = False
                    name = member.name.removeprefix("./")
                    if member.isdir() or any(map(is_hidden, name.split("/"))):
                        continue
                    previous = key
                    key, ending = _split(name, self._keys_have_dots)
                    if sample is not None and (sample.key != key or archive.damaged):
                        yield sample
                        sample = None
                    if archive.damaged:
                        archive.damaged = False
                        yield _lost(previous, "a file's header is damaged")
                    sample = sample or _ShardSample(key)
                    self._add(sample, ending, archive, member, with_media)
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

    def _add(
        self,
        sample: _ShardSample,
        ending: str,
        archive: _CheckedTarFile,
        member: tarfile.TarInfo,
        with_media: bool,
    ) -> None:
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
                decoder = TextDecoder(self.manifest.name, self.manifest.options.encoding, self.manifest.note)
                text = "".join(decoder.decode(iter([data])))
                _add_cells(sample, shown(ending), kind, valid_text(text).removeprefix("\ufeff"))


def _lost(key: str, cause: str) -> _ShardSample:
    return _ShardSample(f"after {key}" if key else "start", error=RowError("manifest", cause), is_gap=True)


def _split(name: str, keys_have_dots: bool) -> tuple[str, str]:
    """Split a path into key and field: at the first dot of the file's own name, or at its extension."""
    folder, slash, base = name.rpartition("/")
    parts, at = base.split("."), 1
    if keys_have_dots:
        at = next((at for at in range(1, len(parts)) if parts[at].lower() in KINDS), max(1, len(parts) - 1))
    return folder + slash + ".".join(parts[:at]), ".".join(parts[at:])


def _add_cells(sample: _ShardSample, ending: str, kind: str, text: str) -> None:
    value: Any = text.rstrip("\r\n")
    if kind == "json":
        value = without_surrogates(parse_value(text.strip()))
    elif kind in _NUMBERS and re.fullmatch(r"-?[1-9][0-9]{0,17}|0", text.strip()):
        value = int(text)
    if isinstance(value, RowError):
        sample.error = RowError(value.kind, f"in its {ending}, {value}")
        return
    for name, cell in (value if ending == "json" and isinstance(value, dict) else {ending: value}).items():
        sample.cells[f"{name}_2" if name in sample.cells else name] = cell
