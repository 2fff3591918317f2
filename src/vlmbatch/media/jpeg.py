"""Walk the scans of a JPEG, to leave out those that are not needed or to see that all are there."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_MARKER = re.compile(rb"\xff([^\x00\xd0-\xd7\xff])")  # any but a restart marker
_FRAME_HEADERS, _SCAN, _END = b"\xc0\xc1\xc2", b"\xda", b"\xd9"


class _Scan(NamedTuple):
    start: int
    header_end: int
    end: int
    components: bytes
    coefficients: range
    is_first: bool  # it holds the highest bits of its coefficients
    is_last: bool  # it holds their lowest bits
    sampling: dict[int, int]  # the factors of each of the picture's components


def without_detail(data: bytes) -> bytes:
    """Drop the scans of a progressive JPEG that make no difference to its pixels at one eighth of its size.

    At that size, a block of a full-resolution component is one pixel, given by its first coefficient.
    """
    scans = list(_scans(data))
    last_needed = max((scan.start for scan in scans if not _is_detail(scan)), default=0)
    parts, position = [], 0
    for scan in filter(_is_detail, scans):
        kept = scan.start
        if scan.is_first and scan.coefficients.start == 1:
            # libjpeg blurs a picture that has no such scan, or that ends in an empty one.
            kept = scan.header_end if scan.start < last_needed else scan.end
        parts.append(data[position:kept])
        position = scan.end
    return b"".join([*parts, data[position:]])


def _is_detail(scan: _Scan) -> bool:
    across, down = divmod(scan.sampling[scan.components[0]], 16)
    is_full_size = all(across >= other >> 4 and down >= other & 15 for other in scan.sampling.values())
    return is_full_size and scan.coefficients.start > 0


def end_of_picture(data: bytes) -> int | None:
    """Find where the scan that completes the picture ends. Return None if there is no such scan."""
    complete: set[tuple[int, int]] = set()
    for scan in _scans(data):
        if scan.is_last:
            complete.update((component, one) for component in scan.components for one in scan.coefficients)
        if len(complete) == 64 * len(scan.sampling):
            return scan.end
    return None


def _scans(data: bytes) -> Iterator[_Scan]:
    sampling: dict[int, int] = {}
    marker = _MARKER.search(data, 2)
    while marker and marker[1] != _END:
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        header, following = data[marker.end() + 2 : end], _MARKER.search(data, end)
        if marker[1] in _FRAME_HEADERS:
            sampling = dict(zip(header[6::3], header[7::3], strict=False))
        elif marker[1] == _SCAN and len(header) >= 6 and header[1] in sampling:
            first, last, bits = header[-3:]
            stop = following.start() if following else len(data.rstrip(b"\xff"))
            components, coefficients = header[1:-3:2], range(first, last + 1)
            yield _Scan(
                marker.start(), end, stop, components, coefficients, bits < 16, not bits & 15, sampling
            )
        marker = following
