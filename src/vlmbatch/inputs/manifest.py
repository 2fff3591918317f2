"""A manifest file or pipe, as bytes, text or lines."""

import gzip
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, tee
from typing import BinaryIO, Self

from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.inputs.header import DELIMITERS
from vlmbatch.inputs.names import absolute, format_extension, shown, unreadable, valid_text
from vlmbatch.inputs.text import CHUNK_BYTES, Chunks, Line, TextDecoder, peek, split_lines
from vlmbatch.options import InputOptions


@dataclass
class Manifest:
    """Every read starts at the beginning. A pipe keeps what it gave until `last_read` is set."""

    name: str  # for messages
    scope: str
    root: str  # where its relative paths start
    options: InputOptions
    notes: list[str] = field(default_factory=list)  # for stderr
    path: str | None = None  # absolute, if it has a lasting one
    read_file: Callable[[], Chunks] | None = None
    pipe: Chunks | None = None
    last_read: bool = False
    has_grown: bool = False  # since it was first read
    _checksums: list[tuple[int, int]] = field(default_factory=list)  # each chunk's first size and CRC

    place = "line"  # what `lines` numbers

    @classmethod
    def from_path(cls, typed: str, options: InputOptions, notes: list[str]) -> Self:
        path = absolute(typed)
        # /dev/stdin and a shell's <(...) have no folder of their own, and no lasting real path.
        nameless = path == "/dev/stdin" or os.path.dirname(path) in ("/dev/fd", "/proc/self/fd")
        return cls(
            name=shown(typed),
            scope=shown(path if nameless else os.path.realpath(path)),
            root=absolute(os.fspath(options.root or ("." if nameless else os.path.dirname(path)))),
            options=options,
            notes=notes,
            path=None if nameless else path,
            read_file=partial(_read_file, path),
            pipe=None if os.path.isfile(path) else _read_file(path),
        )

    @classmethod
    def from_stdin(cls, stdin: BinaryIO, options: InputOptions, notes: list[str]) -> Self:
        manifest = cls("stdin", "-", absolute(os.fspath(options.root or ".")), options, notes)
        if stat.S_ISREG(file_mode(stdin)):
            manifest.read_file = partial(_read_from, stdin.fileno(), stdin.tell())
        elif file_mode(stdin):
            # A thread that waits in a buffered read holds a lock, which aborts Python when it exits.
            manifest.pipe = iter(partial(os.read, stdin.fileno(), CHUNK_BYTES), b"")
        else:
            manifest.pipe = iter(partial(getattr(stdin, "read1", stdin.read), CHUNK_BYTES), b"")
        return manifest

    @property
    def extension(self) -> str:
        return format_extension(self.path or "")

    @cached_property
    def is_table(self) -> bool:
        return self.extension in ("csv", "tsv")

    @property
    def delimiters(self) -> str:
        """Those that a table may have, the likeliest first."""
        return "\t" + DELIMITERS if self.extension == "tsv" else DELIMITERS

    @cached_property
    def decoder(self) -> TextDecoder:
        return TextDecoder(self.name, self.options.encoding, self.note)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def chunks(self) -> Chunks:
        """Read the bytes, without gzip's compression if they have it."""
        if self.pipe is None:
            chunks = self._first_version()
        elif self.last_read:
            chunks, self.pipe = self.pipe, iter(())
        else:
            self.pipe, chunks = tee(self.pipe)
        return _unpacked(chunks, self.name)

    def texts(self) -> Iterator[str]:
        for text in self.decoder.decode(self.chunks()):
            if (valid := valid_text(text)) != text:
                self.note(self.decoder.complaint())
            yield valid

    def lines(self, *, as_names: bool = False, nul: bool = False) -> Iterator[Line]:
        """Read numbered lines. With `as_names`, bytes that are not text are kept, as in a file's name."""
        return split_lines(self.decoder.decode(self.chunks()) if as_names else self.texts(), nul)

    def changed(self) -> VlmbatchError:
        return VlmbatchError(
            f"{self.name} changed during the run, so its later rows were not read; run the command again."
        )

    def _first_version(self) -> Chunks:
        """Read the file, but only the bytes that it had when it was first read."""
        assert self.read_file
        chunks = self.read_file()
        for number in count():
            chunk = next(chunks, b"")
            if number == len(self._checksums):
                self._checksums.append((len(chunk), zlib.crc32(chunk)))
            size, checksum = self._checksums[number]
            if zlib.crc32(chunk[:size]) != checksum:
                raise self.changed()
            if size < len(chunk):
                self.has_grown = True
                self.note(f"{self.name} grew during the run; run the command again for its new rows.")
            if size:
                yield chunk[:size]
            if size < CHUNK_BYTES:
                return


def file_mode(file: BinaryIO) -> int:
    """Return the `st_mode` of an open file, or 0 for one that lives in memory."""
    try:
        return os.fstat(file.fileno()).st_mode
    except (OSError, ValueError, AttributeError):
        return 0


def _read_file(path: str) -> Chunks:
    # Only a pipe gives short chunks, so that its rows need not wait for later ones.
    with open(path, "rb", buffering=-1 if os.path.isfile(path) else 0) as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _read_from(descriptor: int, offset: int) -> Chunks:
    while chunk := os.pread(descriptor, CHUNK_BYTES, offset):
        offset += len(chunk)
        yield chunk


class _ChunkFile:
    """Gives gzip the bytes that have arrived, without waiting for as many as it asks for."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._rest = b""

    def read(self, size: int) -> bytes:
        data = self._rest or next(self._chunks, b"")
        self._rest = data[size:]
        return data[:size]


def _unpacked(chunks: Chunks, name: str) -> Chunks:
    try:
        head, chunks = peek(chunks, lambda head: len(head) >= 2)
        if not head.startswith(b"\x1f\x8b"):
            yield from chunks
            return
        with gzip.GzipFile(mode="rb", fileobj=_ChunkFile(chunks)) as file:  # type: ignore[call-overload]
            yield from iter(partial(file.read1, CHUNK_BYTES), b"")
    except EOFError as error:
        raise RowError("manifest", "the compressed data is cut off here") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise RowError("manifest", "the compressed data is damaged from here on") from error
    except OSError as error:
        raise unreadable(name, error) from error
