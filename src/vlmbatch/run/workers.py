"""The threads that fetch, decode and finish rows. One that hangs is given up on, and replaced."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

READ_SECONDS = {"image": 120, "video": 3600, "audio": 3600}  # unless --timeout says otherwise
DOWNLOADS = 16  # at once, unless --workers does
_WATCH_SECONDS = 0.25


class WorkerPool:
    """Unlike a ThreadPoolExecutor's, its threads cannot keep the process from ending.

    With a size of 0, work is done at once on the caller's thread, and has no deadline.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self.size = name, size
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._idle = threading.Semaphore(0)
        self._deadlines: dict[threading.Thread, tuple[float, Callable[[], None]]] = {}
        self._watchdog: threading.Thread | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()

    def submit(self, work: Callable[[], None]) -> None:
        """`work` must raise nothing. It is dropped if the pool is closed."""
        if not self.size:
            work()
        elif not self._closed.is_set():
            self._queue.put(work)
            if len(self._threads) < self.size and not self._idle.acquire(blocking=False):
                self._add_thread()

    @contextmanager
    def deadline(self, seconds: float, give_up: Callable[[], None]) -> Iterator[None]:
        """If the block takes longer, `give_up` is called, and another thread takes this one's place."""
        thread = threading.current_thread()
        if thread in self._threads:
            with self._lock:
                self._deadlines[thread] = time.monotonic() + seconds, give_up
                self._watchdog = self._watchdog or self._start("watch", self._watch)
        try:
            yield
        finally:
            self._deadlines.pop(thread, None)

    def close(self) -> None:
        self._closed.set()
        with suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        self._queue.put(None)

    def join(self, until: float) -> None:
        """Lets the threads leave the native code that they are in, which an exiting Python could break."""
        for thread in list(self._threads):
            thread.join(max(0, until - time.monotonic()))

    def _add_thread(self) -> None:
        with self._lock:
            if len(self._threads) < self.size:
                self._threads.add(self._start(self._name, self._work))

    @staticmethod
    def _start(name: str, target: Callable[[], None]) -> threading.Thread:
        (thread := threading.Thread(target=target, name=name, daemon=True)).start()
        return thread

    def _work(self) -> None:
        with self._lock:  # until it is counted among the threads
            thread = threading.current_thread()
        while thread in self._threads:
            if (work := self._queue.get()) is None:
                self._queue.put(None)  # for the others
                return
            work()
            del work  # or an idle thread would keep a row, and its model, alive
            self._idle.release()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            for thread, (due, give_up) in list(self._deadlines.items()):
                if due < time.monotonic() and self._deadlines.pop(thread, None) is not None:
                    self._threads.discard(thread)
                    self._add_thread()
                    give_up()
