"""Find the pages of a TIFF, and tell it from the camera RAW formats that share its layout."""

import os
import struct
from collections.abc import Iterator
from typing import IO

from vlmbatch.media import limits

_SUBFILE_TYPE, _WIDTH, _PHOTOMETRIC, _MAKE, _SUBDIRECTORIES, _DNG_VERSION = 254, 256, 262, 271, 330, 50706
_REDUCED, _MASK = 1, 4  # bits of the subfile type
_SENSOR_DATA = (32803, 34892)  # photometric interpretations
_SHORT = 3


def page_indices(file: IO[bytes]) -> list[int]:
    """List which of the file's images are pages, rather than thumbnails, masks or a pyramid's levels."""
    kinds = (tags.get(_SUBFILE_TYPE, 0) for tags in _directories(file))
    return [index for index, kind in enumerate(kinds) if not kind & (_REDUCED | _MASK)] or [0]


def may_be_raw(file: IO[bytes]) -> bool:
    """Tell whether a camera wrote it with more than a plain picture in the first directory."""
    tags = next(_directories(file), {})
    return is_raw(file) or (_MAKE in tags and (_SUBDIRECTORIES in tags or _WIDTH not in tags))


def is_raw(file: IO[bytes]) -> bool:
    """Tell whether reading it as a plain TIFF would give only a thumbnail or the sensor's data."""
    tags = next(_directories(file), {})
    is_thumbnail = tags.get(_SUBFILE_TYPE, 0) & _REDUCED and _MAKE in tags
    return bool(_DNG_VERSION in tags or tags.get(_PHOTOMETRIC) in _SENSOR_DATA or is_thumbnail)


def require_sensor_directory(file: IO[bytes]) -> None:
    """Refuse a RAW file that ends before the directory of its sensor data, which LibRaw calls unknown."""
    offset = next(_directories(file), {}).get(_SUBDIRECTORIES, 0)
    limits.check_whole(file.seek(0, os.SEEK_END), offset)


def _directories(file: IO[bytes]) -> Iterator[dict[int, int]]:
    """Yield each directory's tags, with a value that is right where the tag holds one integer.

    The decoders parse every tag that they pass, which is too slow to repeat for each of a thousand pages.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(16).ljust(16, b"\0")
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
            (offset,) = pointer.unpack(file.read(pointer.size))
        except struct.error:
            yield {}  # a page that was cut off, which must fail rather than vanish
            return
        yield {
            tag: struct.unpack_from(order + ("H" if kind == _SHORT else "I"), value)[0]
            for tag, kind, value in entries
        }
