"""Limits on what one row may use, and the memory that decodes share. docs/media.md lists them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vlmbatch import machine
from vlmbatch.errors import RowError

PIXELS = 300_000_000
SIDE = 1_000_000
IMAGE_BYTES = 2**30
RECORDING_BYTES = 20 * 2**30  # of a video or sound that is downloaded
FRAMES = 256  # taken from one segment by `fps`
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


def check_whole(size: int, declared: int) -> None:
    if size < declared:
        raise RowError("decode", f"it is cut short: {size:,} bytes of at least {declared:,}")


class MemoryBudget:
    def __init__(self, total: int | None) -> None:
        self._total = total
        self._used = 0
        self._unreturned = 0  # freed by decodes, and perhaps still kept by the allocator for their threads
        self._freed = threading.Condition()
        self._turn = threading.Lock()  # held while waiting, so that small decodes cannot starve a large one

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Wait until `size` bytes are free, and hold them. Reservations must not nest."""
        total = self._total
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
