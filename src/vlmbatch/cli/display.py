"""A run's progress on stderr: a bar on a terminal, and log lines elsewhere."""

import logging
import os
import sys
import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

log = logging.getLogger("vlmbatch")

LOG_SECONDS = 30.0
_BAR_SECONDS = 0.25


class Counts(Protocol):
    done: int

    @property
    def total(self) -> int | None: ...

    def status_line(self) -> str: ...


class ProgressDisplay:
    def __init__(self, progress: Counts) -> None:
        self._progress = progress
        self._stack, self._stop = ExitStack(), threading.Event()
        self._bar: Any = None

    def open(self, has_total: bool) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            self._open_bar(has_total)
        ticker = threading.Thread(target=self._tick, name="progress", daemon=True)
        ticker.start()
        self._stack.callback(ticker.join)

    def close(self) -> None:
        self._stop.set()
        self._stack.close()

    def hidden(self) -> AbstractContextManager[Any]:
        """Takes the bar off the terminal while results are written to it."""
        shares_terminal = self._bar is not None and sys.stdout.isatty()
        return self._bar.external_write_mode() if shares_terminal else nullcontext()

    def _open_bar(self, has_total: bool) -> None:
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        tqdm.set_lock(threading.RLock())  # its own is a semaphore between processes, which a kill would leak
        # A terminal may report a width of 0, at which tqdm draws nothing.
        has_size = os.get_terminal_size(sys.stderr.fileno()).columns > 0
        size: dict[str, Any] = {"dynamic_ncols": True} if has_size else {"ncols": 80, "nrows": 24}
        form = "{percentage:3.0f}% |{bar}| {desc}" if has_total else "{desc}"
        self._bar = self._stack.enter_context(tqdm(total=1, leave=False, bar_format=form, **size))
        self._stack.enter_context(logging_redirect_tqdm([log], tqdm))

    def _tick(self) -> None:
        progress = self._progress
        while not self._stop.wait(LOG_SECONDS if self._bar is None else _BAR_SECONDS):
            if self._bar is None:
                log.info(progress.status_line())
            else:
                self._bar.n, self._bar.total = progress.done, progress.total
                self._bar.set_description_str(progress.status_line())
