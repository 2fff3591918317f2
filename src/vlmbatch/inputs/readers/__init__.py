"""One reader for each kind of manifest, picked by what is in the file."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.columns import is_known
from vlmbatch.inputs.delimited import CsvTable
from vlmbatch.inputs.header import HeaderFinder
from vlmbatch.inputs.manifest import Manifest
from vlmbatch.inputs.names import unreadable
from vlmbatch.inputs.readers.csv import CsvSource, PathListSource, manifest_header
from vlmbatch.inputs.readers.json import JsonSource, json_items, json_lines
from vlmbatch.inputs.table import ManifestSource, PlacedRecord
from vlmbatch.inputs.text import CHUNK_BYTES, TextDecoder, peek
from vlmbatch.inputs.values import without_surrogates
from vlmbatch.options import InputOptions
from vlmbatch.rows import Record, find_column

PARQUET = ("parquet", "pq")
SHARDS = ("tar", "tgz")
WORKBOOKS = ("xlsx", "xlsm")
_JSON_LINES = ("jsonl", "ndjson")
MANIFESTS = {"csv", "tsv", "json", "txt", "lst", "list", *_JSON_LINES, *PARQUET, *SHARDS, *WORKBOOKS}
_ZIP = b"PK\3\4"
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_NUL_SEPARATED = re.compile(rb"[^\0\xfe\xff]\0?[^\0]{2,}\0")  # UTF-16 has a NUL in every other byte
_COMMENTS = re.compile(r"\ufeff?(?:\s*(?:```|# |// )[^\r\n]*)*\s*")
_ARRAY = re.compile(r'\[\s*(?:[{"]|\]\s*$|$)')
_OBJECT = re.compile(r'\{\s*(?:["\'}]|$)')


def first_bytes(manifest: Manifest) -> bytes:
    return peek(manifest.chunks(), _shows_format)[0]


def _shows_format(head: bytes) -> bool:
    # A tar file starts with a name and many NULs. Text shows itself by the end of its first row.
    return len(head) >= 512 or (b"\0\0\0\0" not in head and re.search(rb"(?s)...[\0\r\n}]", head) is not None)


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and not head[4:5].isalnum() and head[4:5] not in b"._- /"


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and b"\0" in head[:257]


def is_text(head: bytes) -> bool:
    text = "".join(TextDecoder("", None, lambda _: None).decode(iter([head[:512]])))
    return len(_CONTROL.findall(text)) < 2


def open_manifest(manifest: Manifest, stack: ExitStack) -> ManifestSource:
    head = first_bytes(manifest)
    if manifest.extension in PARQUET or is_parquet(head):
        from vlmbatch.inputs.readers.parquet import ParquetSource

        return ParquetSource(manifest, _seekable(manifest, stack))
    if manifest.extension in SHARDS or is_tar(head):
        from vlmbatch.inputs.readers.webdataset import ShardSource

        return ShardSource(manifest, _seekable(manifest, stack))
    if manifest.extension in WORKBOOKS or head.startswith(_ZIP):
        from vlmbatch.inputs.readers.xlsx import SheetManifest, SheetSource

        is_name = partial(is_known, options=manifest.options)
        sheet = SheetManifest(manifest, _seekable(manifest, stack), is_name, stack, names_media=True)
        header = manifest_header(sheet)
        return SheetSource(sheet, header) if header else PathListSource(sheet, nul=False)
    if manifest.options.encoding is None and not is_text(head):
        raise VlmbatchError(
            f"{manifest.name} is not a manifest: it holds binary data, not text, Parquet or tar."
        )
    is_nul_separated = _NUL_SEPARATED.match(head) and head.count(b"\n") <= head.count(b"\0")
    if is_nul_separated and not manifest.is_table and not manifest.options.encoding:
        manifest.decoder.encoding = "utf-8"  # `find -print0` prints the bytes of names as they are
    body = _first_text(manifest)
    if read := _json_reader(manifest, body):
        return JsonSource(manifest, read)
    if "\0" in body and not manifest.is_table and body.count("\n") <= body.count("\0"):
        return PathListSource(manifest, nul=True)
    header = manifest_header(manifest)
    return CsvSource(manifest, header) if header else PathListSource(manifest, nul=False)


def _seekable(manifest: Manifest, stack: ExitStack) -> str:
    """Return the path of the file, or of a temporary copy of a pipe."""
    if manifest.path is not None and manifest.pipe is None:
        return manifest.path
    manifest.last_read = True
    try:
        copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="vlmbatch-"))  # noqa: SIM115
        copy.writelines(manifest.chunks())
        copy.flush()
    except (OSError, RowError) as error:
        raise unreadable(manifest.name, error) from error
    manifest.pipe = None
    return copy.name


def _first_text(manifest: Manifest) -> str:
    """Read past any comments, until the text shows what it is."""
    head = body = ""
    with suppress(RowError):  # the reader reports damage where it is
        for text in manifest.decoder.decode(manifest.chunks()):
            head += text
            body = _COMMENTS.sub("", head, count=1)
            if len(head) >= CHUNK_BYTES or re.search(r"\A\[\s*\S|\A(?!\[).*[\r\n]|\0", body):
                break
    return body


def _json_reader(manifest: Manifest, body: str) -> Callable[[Manifest], Iterator[PlacedRecord]] | None:
    ending, first = manifest.extension, body.split("\n", 1)[0].strip()
    is_array = _ARRAY.match(body) or (ending == "json" and first.startswith("["))
    is_row_of_values = ending in _JSON_LINES and first.endswith("]") and "{" not in first
    spans_lines = first == "{" or (ending == "json" and first.startswith("{") and first.endswith((",", "[")))
    if spans_lines or (is_array and not is_row_of_values):
        return json_items
    return json_lines if ending in ("json", *_JSON_LINES) or _OBJECT.match(body) else None


def read_records(
    path: str | os.PathLike[str], names: Sequence[str] = ("id",), encoding: str | None = None
) -> Iterator[tuple[str, Record]]:
    """Read a JSON, CSV or Excel table as plain records, each with its place, such as `fixes.csv, line 3`.

    The header is the line that has most of `names`. A line that cannot be read is an error.
    """
    manifest = Manifest.from_path(os.fspath(path), InputOptions(encoding=encoding), [])
    with ExitStack() as stack:
        for place, record in _plain_records(manifest, names, stack):
            if isinstance(record, RowError):
                raise VlmbatchError(f"{manifest.name}, {place}: {record}.")
            yield f"{manifest.name}, {place}", without_surrogates(record)
    for note in manifest.notes:
        logging.getLogger("vlmbatch").warning(note)


def _plain_records(manifest: Manifest, names: Sequence[str], stack: ExitStack) -> Iterator[PlacedRecord]:
    def is_name(cell: str) -> bool:
        return find_column(names, cell) is not None

    if manifest.extension in WORKBOOKS or first_bytes(manifest).startswith(_ZIP):
        from vlmbatch.inputs.readers.xlsx import SheetManifest

        manifest = SheetManifest(manifest, _seekable(manifest, stack), is_name, stack)
    elif read := _json_reader(manifest, _first_text(manifest)):
        return read(manifest)
    finder = HeaderFinder(is_name, is_key=is_name)
    lines = list(finder.top_lines(manifest.lines(), manifest.delimiters))
    header = finder.find(lines)
    if lines and not header:
        raise VlmbatchError(f"{manifest.name} has no header with a column {' or '.join(names)}.")
    return iter(CsvTable(manifest.name, manifest.lines(), header, manifest.place) if header else ())
