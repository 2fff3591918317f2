"""Find the pages of a TIFF, and tell it from the camera RAW formats that share its layout."""

import io
import mmap
import os
import struct
from collections.abc import Iterator
from typing import IO

from vlmbatch.media import limits
from vlmbatch.media.images import head_of
from vlmbatch.media.views import View

_SUBFILE_TYPE, _WIDTH, _PHOTOMETRIC, _MAKE, _SUBDIRECTORIES, _DNG_VERSION = 254, 256, 262, 271, 330, 50706
_REDUCED, _MASK = 1, 4  # bits of the subfile type
_SENSOR_DATA = (32803, 34892)  # photometric interpretations
_SHORT = 3


def page_offsets(file: IO[bytes]) -> list[int]:
    """Find the file's images that are pages, rather than thumbnails, masks or a pyramid's levels."""
    kinds = {offset: tags.get(_SUBFILE_TYPE, 0) for offset, tags in _directories(file)}
    return [offset for offset, kind in kinds.items() if not kind & (_REDUCED | _MASK)] or [*kinds, 0][:1]


class Page(View):
    """The file with a header that names one page as its first, as the decoders would walk through all."""

    def __init__(self, file: IO[bytes], offset: int) -> None:
        super().__init__(file)
        head = head_of(file, 8)
        size = 8 if b"+" in head[2:4] else 4
        self._header = head[:size] + offset.to_bytes(size, "little" if head.startswith(b"II") else "big")

    def read(self, size: int | None = -1) -> bytes:
        start, data = self.tell(), super().read(size)
        header = self._header[start : start + len(data)]
        return header + data[len(header) :]

    def fileno(self) -> int:
        raise io.UnsupportedOperation  # so that Pillow gives libtiff the result of `getvalue`

    def getvalue(self) -> bytes | mmap.mmap:
        try:
            content = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:  # it is in memory, or on a file system that cannot map it
            return getattr(self.file, "getvalue", lambda: head_of(self.file, -1))()
        content.write(self._header)
        return content


def may_be_raw(file: IO[bytes]) -> bool:
    """Tell whether a camera wrote it with more than a plain picture in the first directory."""
    tags = _first_directory(file)
    return is_raw(file) or (_MAKE in tags and (_SUBDIRECTORIES in tags or _WIDTH not in tags))


def is_raw(file: IO[bytes]) -> bool:
    """Tell whether reading it as a plain TIFF would give only a thumbnail or the sensor's data."""
    tags = _first_directory(file)
    is_thumbnail = tags.get(_SUBFILE_TYPE, 0) & _REDUCED and _MAKE in tags
    return bool(_DNG_VERSION in tags or tags.get(_PHOTOMETRIC) in _SENSOR_DATA or is_thumbnail)


def require_sensor_directory(file: IO[bytes]) -> None:
    """Refuse a RAW file that ends before the directory of its sensor data, which LibRaw calls unknown."""
    offset = _first_directory(file).get(_SUBDIRECTORIES, 0)
    limits.check_whole(file.seek(0, os.SEEK_END), offset)


def _first_directory(file: IO[bytes]) -> dict[int, int]:
    return next(_directories(file), (0, {}))[1]


def _directories(file: IO[bytes]) -> Iterator[tuple[int, dict[int, int]]]:
    """Yield each directory's offset and tags, with a value that is right where the tag holds one integer.

    The decoders pass over a directory that is cut off in silence.
    """
    size = file.seek(0, os.SEEK_END)
    head = head_of(file, 16).ljust(16, b"\0")
    order = "<" if head.startswith(b"II") else ">"
    is_big = b"+" in head[2:4]
    pointer = struct.Struct(order + ("Q" if is_big else "I"))
    counter = struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(order + ("HH8x4s4x" if is_big else "HH4x4s"))
    (offset,) = pointer.unpack_from(head, pointer.size)
    seen: set[int] = set()
    while offset and offset not in seen:
        seen.add(offset)
        limits.check_page(1, len(seen))
        file.seek(min(offset, size))
        try:
            length = entry.size * min(counter.unpack(file.read(counter.size))[0], 2**16)
            entries = entry.iter_unpack(file.read(length))
            (following,) = pointer.unpack(file.read(pointer.size))
        except struct.error:
            yield offset, {}  # a page that was cut off, which must fail rather than vanish
            return
        tags = {
            tag: struct.unpack_from(order + ("H" if kind == _SHORT else "I"), value)[0]
            for tag, kind, value in entries
        }
        yield offset, tags
        offset = following
