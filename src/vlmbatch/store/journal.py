"""The append-only file beside an output: a line for each finished input, and notes. See docs/outputs.md."""

import base64
import contextlib
import errno
import fcntl
import json
import os
import struct
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.values import encoder, is_vector
from vlmbatch.rows import Record
from vlmbatch.store.settings import Settings

FORMAT = 2
SUFFIX = ".journal"
_BLOCK = 16_384
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_loads = json.JSONDecoder().raw_decode


class RowHeader(NamedTuple):
    """What is known of one input without reading its results."""

    slot: int  # its place in the output; a later line with the same slot replaces it
    id: str
    source: str | None
    scope: str
    stamp: str
    prompt: str  # a digest of the cells that its prompt uses
    cells: str  # a digest of all its cells
    columns: str  # names the schema of its cells
    errors: str  # for each of its records, the error kind or nothing, joined by commas
    may_replace: int  # 1 until it is known whether it replaces an older row with its id
    content: str  # the sizes and hashes of its media, where they are known; format 1 has none


class RowBody(NamedTuple):
    """Values are in their JSON form. A vector may be float32 in base64, and null errors may be left out."""

    records: list[Record]
    cells: Record
    extra: str | None


@dataclass(slots=True)
class JournalNotes:
    """All that a journal says besides its rows."""

    format: int = FORMAT
    settings: Settings | None = None
    fields: list[pa.Field] = field(default_factory=list)  # the task's columns
    columns: dict[str, tuple[pa.Schema, bool]] = field(default_factory=dict)  # carried ones, and `extra`
    outputs: list[Record] = field(default_factory=list)  # signatures of the files that we may replace
    inputs: Record | None = None  # the count and digest of the last run's inputs, if it reached their end
    last_run: list[Any] = field(default_factory=list)  # what it saw, if it left nothing to try again
    moves: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows found under another input
    closed: bool = False  # nothing has happened since the last of `outputs` was written from it
    end: int = 0  # where the last sound line ends
    lines: int = 0  # of rows, the replaced ones included
    damaged: int = 0  # lines that fail their checksum

    @property
    def recorded(self) -> Record | None:
        return self.settings.values if self.settings else None

    @property
    def is_cut_short(self) -> bool:
        """A journal that lost its end no longer has the signature of the file that was written from it."""
        return not self.closed and not any("schema" in output for output in self.outputs)

    def says_the_same(self, inputs: Record, last_run: list[Any]) -> bool:
        """Tells whether the last run ended like this one. Format 1 did not count the failed rows."""
        return inputs == self.inputs and self.last_run == (last_run[:5] if self.format == 1 else last_run)

    def take(self, note: Record) -> None:
        if "settings" in note:
            self.format, self.settings = note["vlmbatch"], Settings(note["settings"], note["asked"])
        if "moved" in note:
            self.moves[tuple(note["moved"])] = note["rows"]
        if "fields" in note:
            self.fields = list(read_schema(note["fields"]))
        if "columns" in note:
            self.columns[note["columns"]] = read_schema(note["schema"]), note["extra"]
        if "output" in note:
            self.outputs.append(note["output"])
        self.closed = note.get("closed", False)
        self.inputs, self.last_run = note.get("inputs"), note.get("receipt", [])

    def result_schema(self, names: Iterable[str]) -> ResultSchema:
        """The columns of an output whose rows have the named schemas."""
        used = [self.columns[name] for name in names]
        carried = merge_fields(*(schema for schema, _ in used))
        return ResultSchema(self.fields, carried, extra=any(extra for _, extra in used))


def path_for(output: Path) -> Path:
    real = Path(os.path.realpath(output))
    return real.with_name(real.name + SUFFIX)


def header_note(settings: Settings) -> Record:
    return {"vlmbatch": FORMAT, "settings": settings.values, "asked": settings.asked}


def fields_note(fields: Iterable[pa.Field]) -> Record:
    return {"fields": schema_text(pa.schema(fields))}


def columns_note(name: str, schema: pa.Schema, extra: bool) -> Record:
    return {"columns": name, "schema": schema_text(schema), "extra": extra}


def move_note(places: tuple[str, str], rows: int) -> Record:
    return {"moved": places, "rows": rows}


def record_encoder(fields: list[pa.Field]) -> Callable[[Record], Record]:
    """Turns a task's record into the form that a RowBody holds."""
    vectors = [field.name for field in fields if is_vector(field.type)]
    encode = encoder(field for field in fields if field.name not in vectors)

    def pack(record: Record) -> Record:
        packed = encode(record)
        if packed["error_kind"] is None:
            del packed["error"], packed["error_kind"]
        for name in vectors:
            if (vector := packed.get(name)) is not None:
                packed[name] = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return packed

    return pack


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.remove_metadata().serialize()).decode()


def read_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def errors_of(records: list[Record]) -> str:
    return ",".join([record.get("error_kind") or "" for record in records])


def note_line(note: Record) -> bytes:
    return _with_checksum(dumps(note).encode())


def row_line(head: RowHeader, body: RowBody | bytes) -> bytes:
    raw = body if isinstance(body, bytes) else dumps(body).encode()
    return _with_checksum(b"%b\t%b" % (dumps(head).encode(), raw))


def lines_in_slots(file: BinaryIO, rows: Iterable[tuple[Any, ...]]) -> Iterator[bytes]:
    """Copies lines without parsing them. Each row is its new slot, its old one, its offset and its length."""
    block, start, end = b"", 0, 0
    for slot, old_slot, offset, length in rows:
        if offset < start or offset + length > end:
            block = os.pread(file.fileno(), max(length, _BLOCK), offset)
            start, end = offset, offset + len(block)
        line = block[offset - start : offset - start + length]
        if slot != old_slot:
            content = b"[%d%b" % (slot, line[line.index(b",") : -1])
            line = b"%08x\t%b\n" % (zlib.crc32(content), content)
        yield line


def _with_checksum(content: bytes) -> bytes:
    return b"%08x\t%b\n" % (zlib.crc32(content), content)


def scan(file: BinaryIO, path: Path, notes: JournalNotes, rows: bool = True) -> Iterator[list[Any]]:
    """Gives each intact row line's header fields, offset and length. It fills `notes` on the way."""
    file.seek(0)
    offset, width = 0, len(RowHeader._fields)
    for line in file:
        content = line[9:-1]
        if line[:9] != b"%08x\t" % zlib.crc32(content) or line[-1] != 10 or not content:
            notes.closed = False
            notes.damaged += 1
        elif not rows and content[:1] == b"[":
            notes.closed = False
        else:
            value = _loads(content.partition(b"\t")[0].decode())[0]
            notes.end = offset + len(line)
            if isinstance(value, dict):
                check_format(value.get("vlmbatch", 0), path)
                notes.take(value)
            elif value[7] in notes.columns:
                notes.closed = False
                notes.lines += 1
                if len(value) != width:
                    value = [*value, ""][:width]
                value += offset, len(line)
                yield value
        if notes.settings is None:
            raise VlmbatchError(
                f"{path} is damaged, or is not a vlmbatch journal; {option_name('overwrite')} starts afresh."
            )
        offset += len(line)


def read_notes(path: Path) -> JournalNotes:
    """Empty notes, where there is no journal that can be read."""
    notes = JournalNotes()
    try:
        with open(path, "rb") as file:
            next(scan(file, path, notes, rows=False), None)
    except (OSError, VlmbatchError):
        return JournalNotes()
    return notes


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise VlmbatchError(f"{path} was written by a newer vlmbatch; upgrade to read it.")


def raw_body(file: BinaryIO, offset: int, length: int) -> bytes:
    return os.pread(file.fileno(), length - 1, offset).rpartition(b"\t")[2]


def read_bodies(file: BinaryIO, places: Iterable[tuple[int, int]]) -> list[list[Any]]:
    """Parses the bodies at these offsets and lengths in one call, which is quicker than one by one."""
    return json.loads(b"[%b]" % b",".join([raw_body(file, offset, length) for offset, length in places]))


def is_running(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class JournalFile:
    """The journal, open for writing. Holding it is what keeps a second run away."""

    def __init__(self, output: Path) -> None:
        self.path = path_for(output)
        self.file = self._open(output)
        self.end = 0
        self._unsynced = False

    def _open(self, output: Path) -> BinaryIO:
        for _ in range(5):  # `status` takes the lock for an instant
            file = open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "rb")  # noqa: SIM115
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                _lock(file)
                if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):  # else it was just rewritten
                    return file
            file.close()
            time.sleep(0.03)
        raise VlmbatchError(f"Another run is already writing {output}; `vlmbatch status` shows its progress.")

    def continue_at(self, end: int) -> None:
        """Cut off a torn last line."""
        if os.fstat(self.file.fileno()).st_size != end:
            os.ftruncate(self.file.fileno(), end)
        self.end = end

    def append(self, line: bytes) -> int:
        """Returns the line's offset. What a failed write leaves behind, the next one covers."""
        offset, written = self.end, 0
        while written < len(line):
            written += os.pwrite(self.file.fileno(), line[written:], offset + written)
        self.end += written
        self._unsynced = True
        return offset

    def sync(self) -> None:
        if self._unsynced:
            self._unsynced = False  # first, as another thread may append meanwhile
            files.sync(self.file.fileno())

    def rewrite(self, lines: Iterable[bytes]) -> None:
        with contextlib.ExitStack() as on_failure:
            with files.replacing(self.path) as draft:
                # The duplicate keeps the lock, which must be held before the file takes the journal's name.
                duplicate = on_failure.enter_context(open(os.dup(draft.fileno()), "rb"))
                _lock(duplicate)
                draft.writelines(lines)
                end = draft.tell()
            on_failure.pop_all()
        self.file.close()
        self.file, self.end, self._unsynced = duplicate, end, False

    def close(self) -> None:
        with self.file:
            if not self.file.closed and os.fstat(self.file.fileno()).st_size == 0:
                self.path.unlink(missing_ok=True)


def _lock(file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks. A run there goes unguarded.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
