"""Where a manifest's bytes come from: a file, which can be read again, or a pipe, which cannot."""

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import absolute, extension, shown
from vlmbatch.inputs.text import unreadable

CHUNK_BYTES = 2**16
GZIP = b"\x1f\x8b"
Chunks = Iterator[bytes]


@dataclass(frozen=True, slots=True)
class Manifest:
    name: str  # for messages
    scope: str
    root: str  # where its relative paths start
    chunks: Callable[[], Chunks]
    path: str | None = None  # absolute, if it has a lasting one
    ending: str = ""
    streamed: bool = False


def from_path(typed: str, root: str | os.PathLike[str] | None) -> Manifest:
    path = absolute(typed)
    # /dev/stdin and a shell's <(...) have no folder of their own, and no lasting real path.
    nameless = path == "/dev/stdin" or os.path.dirname(path) in ("/dev/fd", "/proc/self/fd")
    return Manifest(
        name=shown(typed),
        scope=shown(path if nameless else os.path.realpath(path)),
        root=absolute(os.fspath(root or ("." if nameless else os.path.dirname(path)))),
        chunks=partial(_read_path, path),
        path=None if nameless else path,
        ending=extension(os.path.basename(path).lower().removesuffix(".gz")),
        streamed=not os.path.isfile(path),
    )


def from_stdin(stdin: BinaryIO, root: str | os.PathLike[str] | None) -> Manifest:
    chunks: Callable[[], Chunks]
    streamed = not stat.S_ISREG(file_mode(stdin))
    if not streamed:
        chunks = partial(_read_from, stdin.fileno(), stdin.tell())
    elif file_mode(stdin):
        # A thread that waits in a buffered read holds a lock, which aborts Python when it exits.
        chunks = partial(_read_all, partial(os.read, stdin.fileno()), "stdin")
    else:
        chunks = partial(_read_all, getattr(stdin, "read1", stdin.read), "stdin")
    return Manifest("stdin", "-", absolute(os.fspath(root or ".")), chunks, streamed=streamed)


def file_mode(file: BinaryIO) -> int:
    """The `st_mode` of an open file; 0 for one that lives in memory."""
    try:
        return os.fstat(file.fileno()).st_mode
    except (OSError, ValueError, AttributeError):
        return 0


def _read_all(read: Callable[[int], bytes], name: str) -> Chunks:
    try:
        while chunk := read(CHUNK_BYTES):
            yield chunk
    except OSError as error:
        raise unreadable(name, error) from error


def _read_path(path: str) -> Chunks:
    try:
        with open(path, "rb", buffering=0) as file:
            yield from _read_all(file.read, path)
    except OSError as error:
        raise unreadable(path, error) from error


def _read_from(descriptor: int, offset: int) -> Chunks:
    while chunk := os.pread(descriptor, CHUNK_BYTES, offset):
        offset += len(chunk)
        yield chunk


def peek(chunks: Chunks, enough: Callable[[bytes], bool]) -> tuple[bytes, Chunks]:
    """The first bytes, and all the chunks again. A pipe is not waited for once there is `enough`."""
    head = b""
    try:
        for chunk in chunks:
            head += chunk
            if enough(head) or len(head) >= CHUNK_BYTES:
                break
    except RowError as error:
        chunks = _failing(error)
    return head, chain([head], chunks)


def _failing(error: RowError) -> Chunks:
    yield from ()
    raise error


def unzipped(chunks: Chunks) -> Chunks:
    """The content of gzip data, as it arrives. Other data passes through."""
    head, chunks = peek(chunks, lambda head: len(head) >= len(GZIP))
    return _inflate(chunks) if head.startswith(GZIP) else chunks


def _inflate(chunks: Chunks) -> Chunks:
    inflater = zlib.decompressobj(wbits=31)
    try:
        for chunk in chunks:
            while chunk:
                if inflater.eof:  # gzip files may be joined end to end
                    inflater = zlib.decompressobj(wbits=31)
                yield inflater.decompress(chunk, CHUNK_BYTES)
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise RowError("manifest", "the compressed data is damaged from here on") from error
    if not inflater.eof:
        raise RowError("manifest", "the compressed data is cut off here")
