"""A manifest's bytes as numbered lines, each given as soon as it is complete."""

import codecs
from collections.abc import Callable, Iterator
from itertools import chain

from vlmbatch.errors import RowError
from vlmbatch.inputs import limits
from vlmbatch.inputs.manifest import Chunks, Manifest, peek, unzipped
from vlmbatch.inputs.text import detect_encoding

RawLines = Iterator[bytes | RowError]
Line = tuple[int, str | RowError]

FENCE = "```"  # around text that was copied from Markdown


def text_bytes(manifest: Manifest) -> Chunks:
    """The text without compression or byte order mark, and with UTF-16 and UTF-32 turned into UTF-8."""
    head, chunks = peek(unzipped(manifest.chunks()), lambda head: len(head) >= 4 or b"\n" in head)
    encoding, start = detect_encoding(head)
    chunks = chain([next(chunks)[start:]], chunks)
    if encoding == "utf-8":
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


def split_lines(chunks: Chunks, *, nul: bool = False, eager: bool = False) -> RawLines:
    """Lines with their endings. A line past the limit is skipped without being held.

    A last `\\r` may be half of `\\r\\n`, so it waits, unless `eager` and no `\\n` has been seen.
    """
    endings = (b"\0",) if nul else (b"\n", b"\r")
    parts: list[bytes] = []
    size, held, swallow_newline = 0, b"", False
    try:
        for chunk in chunks:
            if not chunk:
                continue
            eager = eager and b"\n" not in chunk
            chunk = held + (chunk.removeprefix(b"\n") if swallow_newline else chunk)
            unsure = not nul and chunk.endswith(b"\r")
            swallow_newline = unsure and eager
            chunk, held = (chunk[:-1], b"\r") if unsure and not eager else (chunk, b"")
            lines = _split_at_nul(chunk) if nul else chunk.splitlines(keepends=True)
            rest = lines.pop() if lines and not lines[-1].endswith(endings) else b""
            if lines:
                yield _joined([*parts, lines[0]], size + len(lines[0]))
                parts, size = [], 0
                yield from lines[1:]
            size += len(rest)
            parts.append(rest)
            if size > limits.LINE_BYTES:
                parts.clear()
    except RowError as error:
        yield error
        return
    if size or held:
        yield _joined([*parts, held], size)


def _split_at_nul(chunk: bytes) -> list[bytes]:
    *whole, rest = chunk.split(b"\0")
    return [*(line + b"\0" for line in whole), rest]


def _joined(parts: list[bytes], size: int) -> bytes | RowError:
    return too_long() if size > limits.LINE_BYTES else b"".join(parts)


def too_long() -> RowError:
    return RowError("too_large", f"the row is longer than the limit of {limits.LINE_BYTES / 2**20:g} MiB")


def decoded(lines: RawLines, fallback: Callable[[bytes], str]) -> Iterator[Line]:
    """Numbered text. `fallback` reads the lines that are not UTF-8."""
    for number, line in enumerate(lines, 1):
        text: str | RowError
        try:
            # Files joined with `cat` have a byte order mark in the middle.
            text = line.decode().removeprefix("\ufeff") if isinstance(line, bytes) else line
        except UnicodeDecodeError as error:
            text = fallback(error.object)
        yield number, text
