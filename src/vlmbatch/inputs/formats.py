"""Pick the reader for a manifest, by what is in it."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import is_known
from vlmbatch.inputs.header import find_header
from vlmbatch.inputs.json_rows import JsonItems, json_lines
from vlmbatch.inputs.json_table import JsonTable
from vlmbatch.inputs.lines import Line, decoded, split_lines, text_bytes
from vlmbatch.inputs.manifest import Chunks, Manifest, peek, unzipped
from vlmbatch.inputs.names import valid_text
from vlmbatch.inputs.source import Notes
from vlmbatch.inputs.table import ManifestSource
from vlmbatch.inputs.text import decode_windows, detect_encoding, unreadable
from vlmbatch.inputs.text_tables import CsvTable, PathList
from vlmbatch.options import InputOptions

_JSON_LINES = ("jsonl", "ndjson")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_REMARKS = re.compile(rb"(?:\s*(?:```|# |// )[^\r\n]*)*")
_ARRAY = re.compile(rb'\s*\[\s*(?:[{"]|\]\s*$|$)')
_OBJECT = re.compile(rb'\s*\{\s*(?:["\'}]|$)')


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and not head[4:5].isalnum() and head[4:5] not in b"._- /"


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and b"\0" in head[:257]


def is_text(head: bytes) -> bool:
    return detect_encoding(head)[1] > 0 or len(_CONTROL.findall(head[:512])) < 2


def first_bytes(manifest: Manifest) -> bytes:
    return peek(unzipped(manifest.chunks()), lambda head: len(head) >= 512)[0]


def open_manifest(
    manifest: Manifest, options: InputOptions, notes: Notes, stack: ExitStack
) -> ManifestSource:
    head, chunks = peek(unzipped(manifest.chunks()), _shows_format)
    if manifest.streamed:
        manifest = replace(manifest, chunks=lambda: chunks)
    if manifest.ending in ("parquet", "pq") or is_parquet(head):
        from vlmbatch.inputs.parquet import ParquetTable, Part

        path = _seekable(manifest, chunks, stack)
        return ParquetTable(replace(manifest, streamed=False), options, notes, Part(path))
    if manifest.ending in ("tar", "tgz") or is_tar(head):
        from vlmbatch.inputs.shards import Shard

        return Shard(replace(manifest, streamed=False), options, notes, _seekable(manifest, chunks, stack))
    if not is_text(head):
        raise VlmbatchError(
            f"{manifest.name} is not a manifest: it holds binary data, not text, Parquet or tar."
        )
    return _open_text(manifest, options, notes)


def _shows_format(head: bytes) -> bool:
    # A tar file starts with a name and many NULs; a NUL-separated list has only one at a time.
    return len(head) >= 512 or (b"\0\0\0\0" not in head and _shows_text_format(head))


def _shows_text_format(head: bytes) -> bool:
    if b"\0" in head:
        return True
    head = _after_remarks(head)
    if head.startswith(b"["):
        return bool(head[1:].strip())
    return b"\n" in head or b"\r" in head


def _after_remarks(head: bytes) -> bytes:
    return _REMARKS.sub(b"", head, count=1).lstrip()


def _seekable(manifest: Manifest, chunks: Chunks, stack: ExitStack) -> str:
    """The path of the file, or of a temporary copy of a pipe."""
    if manifest.path is not None and not manifest.streamed:
        return manifest.path
    try:
        copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="vlmbatch-"))  # noqa: SIM115
        copy.writelines(chunks)
        copy.flush()
    except (OSError, RowError) as error:
        raise unreadable(manifest.name, error) from error
    return copy.name


def _open_text(manifest: Manifest, options: InputOptions, notes: Notes) -> ManifestSource:
    head, started = peek(text_bytes(manifest), _shows_text_format)
    chunks = (lambda: started) if manifest.streamed else (lambda: text_bytes(manifest))
    body = _after_remarks(head)
    first = body.split(b"\n", 1)[0].strip()

    def windows(line: bytes) -> str:
        notes.add(f"{manifest.name} is not UTF-8; reading it as Windows-1252.")
        return decode_windows(line)

    def lines(fallback: Callable[[bytes], str], nul: bool = False) -> Iterator[Line]:
        return decoded(split_lines(chunks(), nul=nul, eager=manifest.streamed), fallback)

    named_json = manifest.ending in ("json", *_JSON_LINES)
    is_array = _ARRAY.match(body) or (manifest.ending == "json" and first.startswith(b"["))
    spreads = first == b"{" or (
        manifest.ending == "json" and first.startswith(b"{") and first.endswith((b",", b"["))
    )
    if spreads or (
        is_array and not (manifest.ending in _JSON_LINES and first.endswith(b"]") and b"{" not in first)
    ):

        def starts_row(key: str) -> bool:
            return key.lower() == "id" or is_known(key, options)

        return JsonTable(manifest, options, notes, lambda: JsonItems(chunks(), starts_row, manifest.streamed))
    if named_json or _OBJECT.match(body):
        return JsonTable(manifest, options, notes, lambda: json_lines(lines(windows)))
    if b"\0" in head and manifest.ending not in ("csv", "tsv") and head.count(b"\n") <= head.count(b"\0"):
        return PathList(manifest, options, notes, lambda: lines(_raw, nul=True), exact=True)
    return _open_lines(manifest, options, notes, lambda: lines(_raw), windows)


def _raw(line: bytes) -> str:
    return line.decode("utf-8", "surrogateescape")


def _open_lines(
    manifest: Manifest,
    options: InputOptions,
    notes: Notes,
    lines: Callable[[], Iterator[Line]],
    windows: Callable[[bytes], str],
) -> ManifestSource:
    """A list keeps the bytes of names that are not UTF-8. A table reads them as Windows-1252."""
    seen: list[Line] = []
    rest = lines()

    def remembered() -> Iterator[Line]:
        for line in rest:
            seen.append(line)
            yield line

    header = find_header(_as_windows(remembered(), decode_windows), manifest, options)
    if manifest.streamed:
        lines = lambda: chain(seen, rest)  # noqa: E731
    if header is not None:
        return CsvTable(manifest, options, notes, lambda: _as_windows(lines(), windows), header)
    if not any(isinstance(text, RowError) or text.strip() for _, text in seen):
        manifest = replace(manifest, streamed=False)  # the pipe has ended, with nothing in it
    return PathList(manifest, options, notes, lines, exact=False)


def _as_windows(lines: Iterator[Line], windows: Callable[[bytes], str]) -> Iterator[Line]:
    for line in lines:
        text = line[1]
        if isinstance(text, str) and not text.isascii() and valid_text(text) != text:
            yield line[0], windows(text.encode("utf-8", "surrogateescape"))
        else:
            yield line
