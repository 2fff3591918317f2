"""Bytes as text and numbered lines, in whatever encoding and with whatever line endings they were saved."""

import codecs
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from vlmbatch.errors import RowError, VlmbatchError, option_name
from vlmbatch.inputs import limits
from vlmbatch.inputs.names import shown, unreadable, valid_text

Chunks = Iterator[bytes]
Line = tuple[int, str | RowError]

CHUNK_BYTES = 2**16
FENCE = "```"  # around text that was copied from Markdown
COMMENT_MARKS = (FENCE, "#", "//")  # what a line that is passed over in JSON begins with
# With more candidates, short Windows-1252 files are taken for other code pages.
_LEGACY = {"cp1252": "Windows-1252", "cp932": "Shift-JIS"}
_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *_LEGACY)
_WHOLE_SAMPLE = re.compile(rb"^\xff\xfe..|[^\x01-\x7f](?:.*[\r\n]|.{1024})", re.DOTALL)


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """Read a whole small file, without its byte order mark and with `\\n` line endings."""
    name = shown(os.fspath(path))
    try:
        with open(path, "rb") as file:
            data = file.read(limits.TEXT_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(os.fspath(path), error) from error
    if len(data) > limits.TEXT_FILE_BYTES:
        raise VlmbatchError(f"{name} is larger than the limit of {limits.TEXT_FILE_BYTES / 2**20:g} MiB.")
    decoder = TextDecoder(name, encoding, logging.getLogger("vlmbatch").warning)
    text = "".join(decoder.decode(iter([data])))
    if "\0" in text:
        raise VlmbatchError(f"{name} is not a text file.")
    if valid_text(text) != text:
        raise VlmbatchError(decoder.complaint())
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def peek(chunks: Chunks, is_enough: Callable[[bytes], object]) -> tuple[bytes, Chunks]:
    """Return the first bytes, and all the chunks again. A pipe is not waited for once there is enough."""
    head = b""
    try:
        for chunk in chunks:
            head += chunk
            if is_enough(head) or len(head) > CHUNK_BYTES:
                break
    except RowError as error:
        chunks = _failing(error)
    return head, chain([head], chunks)


def _failing(error: RowError) -> Chunks:
    yield from ()
    raise error


class TextDecoder:
    """Decodes one file. Unless the encoding is given, chardet names it at the first bytes beyond ASCII."""

    def __init__(self, name: str, encoding: str | None, note: Callable[[str], None]) -> None:
        self.encoding = encoding
        self._name = name
        self._note = note

    def decode(self, chunks: Chunks) -> Iterator[str]:
        """Yield text as it arrives. A byte that the encoding lacks becomes a surrogate, as in a file name."""
        while self.encoding is None:
            chunk = next(chunks, None)
            if chunk is None:
                return
            if chunk.isascii() and b"\0" not in chunk:
                yield chunk.decode()
            else:
                sample, chunks = peek(chain([chunk], chunks), _WHOLE_SAMPLE.search)
                self.encoding = self._detect(sample)
        try:
            is_wide = b"\0" in "a".encode(self.encoding)
            yield from codecs.iterdecode(chunks, self.encoding, "replace" if is_wide else "surrogateescape")
        except UnicodeError as error:
            raise VlmbatchError(self.complaint()) from error

    def complaint(self) -> str:
        return (
            f"{self._name} is not valid {self.encoding} text; {option_name('encoding')} names its encoding."
        )

    def _detect(self, sample: bytes) -> str:
        import chardet

        # The stray NULs of a database export, or a last Ctrl-Z, would make it UTF-16 or binary data.
        if sample.count(0) < len(sample) / 8:
            sample = sample.translate(None, b"\0\x1a")
        found = chardet.detect(
            sample, max_bytes=len(sample), include_encodings=_CANDIDATES, compat_names=False
        )
        encoding = found["encoding"] or "utf-8"
        if encoding in _LEGACY:
            advice = f"{option_name('encoding')} names another encoding"
            self._note(f"{self._name} is not UTF-8; reading it as {_LEGACY[encoding]} ({advice}).")
        return encoding


def split_lines(texts: Iterable[str], nul: bool = False) -> Iterator[Line]:
    """Yield each line with its ending as soon as it is complete. One past the limit is never held."""
    endings = ("\0",) if nul else ("\n", "\r")
    parts: list[str] = []
    number, size, previous = 0, 0, ""
    try:
        for text in filter(None, texts):
            lines = re.split("(?<=\0)", text) if nul else io.StringIO(text, newline="").readlines()
            if not nul and previous.endswith("\r") and text.startswith("\n"):
                yield number, lines.pop(0)  # the second half of a line ending, which a quoted cell keeps
            previous = text
            rest = lines.pop() if lines and not lines[-1].endswith(endings) else ""
            if lines:
                number += 1
                yield number, _joined([*parts, lines[0]], size + len(lines[0]))
                parts, size = [], 0
            for line in lines[1:]:
                number += 1
                yield number, line.removeprefix("\ufeff")  # files joined with `cat` have marks in the middle
            size += len(rest)
            parts.append(rest)
            if size > limits.LINE_BYTES:
                parts.clear()
    except RowError as error:
        yield number + 1, error
    else:
        if size:
            yield number + 1, _joined(parts, size)


def _joined(parts: list[str], size: int) -> str | RowError:
    return too_long() if size > limits.LINE_BYTES else "".join(parts).removeprefix("\ufeff")


def too_long() -> RowError:
    return RowError("too_large", f"the row is longer than the limit of {limits.LINE_BYTES / 2**20:g} MiB")
