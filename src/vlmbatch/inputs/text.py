"""Text as people save it: any usual encoding, any line ending."""

import codecs
import os

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import shown

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Windows itself reads the five unassigned bytes as the control characters of the same number.
_WINDOWS_1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """A whole small file, without a byte order mark and with `\\n` line endings."""
    try:
        with open(path, "rb") as file:
            data = file.read()
        encoding, start = (encoding, 0) if encoding else detect_encoding(data)
        text = data[start:].decode(encoding)
    except OSError as error:
        raise unreadable(os.fspath(path), error) from error
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise VlmbatchError(f"{shown(os.fspath(path))} is not valid {encoding.upper()} text.") from error
        text = "".join(decode_line(line) for line in data[start:].splitlines(keepends=True))
    if "\0" in text:
        raise VlmbatchError(f"{shown(os.fspath(path))} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unreadable(name: str, error: Exception) -> VlmbatchError:
    return VlmbatchError(f"Cannot read {shown(name)}: {getattr(error, 'strerror', None) or error}.")


def detect_encoding(head: bytes) -> tuple[str, int]:
    """The encoding that the first bytes show, and the length of its byte order mark."""
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding, len(mark)
    zeros = [byte == 0 for byte in head[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le", 0
    if zeros == [True, False, True, False]:
        return "utf-16-be", 0
    return "utf-8", 0


def decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return decode_windows(line)


def decode_windows(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _WINDOWS_1252)[0]
