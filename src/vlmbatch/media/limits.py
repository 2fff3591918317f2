"""The limits of one row, the memory that decodes share, and the kind of error that each failure gets."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vlmbatch import machine
from vlmbatch.errors import RowError, describe

PIXELS = 300_000_000
SIDE = 1_000_000
IMAGE_BYTES = 2**30
RECORDING_BYTES = 20 * 2**30  # of a video or sound that is downloaded
FPS_FRAMES = 256  # taken from one segment by `fps`
PAGES = 100_000
PROFILE_BYTES = 16 * 2**20  # of a PNG's ICC profile
DAMAGED_SECONDS = 2.0  # of video in a row that may be skipped
SEGMENTS = 1_000_000
ANIMATION_PIXELS = 20 * 10**9  # over all frames: an animation cannot be sought in
AUDIO_SAMPLES = 200_000_000

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 15.0
DOWNLOAD_SECONDS = 60.0  # and one more for each SLOWEST_RATE bytes that have come
SLOWEST_RATE = 50_000
ATTEMPTS = 4
BACKOFF_SECONDS = 0.5
RETRY_AFTER_SECONDS = 120.0
REDIRECTS = 10

_READ_FAULTS = (errno.EIO, errno.ESTALE, errno.EMFILE)


def check_pixels(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise RowError("decode", f"it has no pixels ({width}x{height})")
    if width * height > PIXELS or max(width, height) > SIDE:
        raise RowError(
            "too_large", f"{width}x{height} is over the limit of {PIXELS:,} pixels, or {SIDE:,} on a side"
        )


def check_bytes(size: int, limit: int) -> None:
    if size > limit:
        raise RowError("too_large", f"it is over the limit of {limit:,} bytes")


def check_page(number: int, pages: int) -> None:
    if pages > PAGES:
        raise RowError("too_large", f"it is over the limit of {PAGES:,} pages")
    if not 1 <= number <= pages:
        raise RowError("decode", f"it has no page {number}; its last is page {pages}")


def check_whole(size: int, declared: int) -> None:
    if size < declared:
        raise RowError("decode", f"it is cut short: {size:,} bytes of at least {declared:,}")


class MemoryBudget:
    def __init__(self, total: int | None) -> None:
        self.total = total
        self._used = 0
        self._unreturned = 0  # freed by decodes, and perhaps still kept by the allocator for their threads
        self._freed = threading.Condition()
        self._turn = threading.Lock()  # held while waiting, so that small decodes cannot starve a large one

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Wait until `size` bytes are free, and hold them. Reservations must not nest."""
        total = self.total
        if total is None:
            yield
            return
        if size > total:
            raise RowError(
                "out_of_memory",
                f"decoding it takes about {size / 1e6:,.0f} MB, and {total / 1e6:,.0f} MB are available",
            )
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._used + size <= total)
            self._used += size
        try:
            yield
        finally:
            with self._freed:
                self._unreturned += size
                if self._unreturned > total // 4:
                    machine.return_free_memory()
                    self._unreturned = 0
                self._used -= size
                self._freed.notify_all()


def row_error(error: Exception) -> RowError:
    """Give any failure of a decoder its kind. Decoders meet damage with exceptions of every type."""
    from PIL import Image

    if isinstance(error, RowError):
        return error
    if isinstance(error, MemoryError):
        return RowError("out_of_memory", "there is not enough memory to decode it")
    if isinstance(error, Image.DecompressionBombError):
        return RowError("too_large", describe(error))
    if isinstance(error, ImportError) or (type(error) is OSError and error.errno in _READ_FAULTS):
        return read_error(error)
    return RowError("decode", f"it cannot be decoded ({getattr(error, 'strerror', None) or describe(error)})")


def read_error(error: Exception) -> RowError:
    return RowError("fetch", f"it cannot be read ({getattr(error, 'strerror', None) or describe(error)})")
