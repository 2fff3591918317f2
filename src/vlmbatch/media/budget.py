"""Memory shared by the decodes in flight."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vlmbatch import machine
from vlmbatch.errors import RowError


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
