"""What a run tells its user on stderr: a bar on a terminal, log lines elsewhere, and one summary."""

import logging
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("vlmbatch")

LOG_SECONDS = 30.0
_BAR_SECONDS = 0.25


@dataclass(slots=True)
class Tally:
    """Counts of inputs."""

    done: int = 0  # in this run, the failed included
    failed: Counter[str] = field(default_factory=Counter)
    finished_before: int = 0
    still_missing: int = 0  # not found, as in the run before
    seconds: float = 0.0  # from the first row to the last

    @property
    def failures(self) -> int:
        return self.failed.total() + self.still_missing

    def describe(self, verb: str) -> list[str]:
        parts = []
        if self.done:
            parts.append(
                f"{counted(self.done, 'row')} {verb} in {duration(self.seconds)} ({self.rate(self.seconds)})"
            )
        if kinds := self.failed + Counter(not_found=self.still_missing):
            named = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
            parts.append(f"{self.failures:,} failed ({named})")
        if self.finished_before:
            parts.append(f"{self.finished_before:,} already finished")
        return parts

    def rate(self, seconds: float) -> str:
        rate = self.done / max(seconds, 1e-6)
        return f"{rate:,.0f} rows/s" if rate >= 100 else f"{rate:#.3g} rows/s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


class Progress:
    """Rows that were finished before leave the total, so that the rate and the time left are the model's."""

    def __init__(self, tally: Tally, expected: int | None) -> None:
        self._tally, self._expected = tally, expected
        self._started = time.monotonic()
        self._bar: Any = None

    @contextmanager
    def shown(self) -> Iterator[None]:
        stop = threading.Event()
        with ExitStack() as stack:
            stack.callback(self._note_time)
            if log.isEnabledFor(logging.INFO):
                if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                    self._open_bar(stack)
                ticker = threading.Thread(target=self._tick, args=(stop,), name="progress", daemon=True)
                ticker.start()
                stack.callback(ticker.join)
                stack.callback(stop.set)
            yield

    def aside(self) -> AbstractContextManager[Any]:
        """Takes the bar off the terminal while results are written to it."""
        return (
            self._bar.external_write_mode()
            if self._bar is not None and sys.stdout.isatty()
            else nullcontext()
        )

    def _note_time(self) -> None:
        self._tally.seconds = time.monotonic() - self._started

    def _open_bar(self, stack: ExitStack) -> None:
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        tqdm.set_lock(threading.RLock())  # its own is a semaphore between processes, which a kill would leak
        # A terminal may report a width of 0, at which tqdm draws nothing.
        sized = os.get_terminal_size(sys.stderr.fileno()).columns > 0
        size: dict[str, Any] = {"dynamic_ncols": True} if sized else {"ncols": 80, "nrows": 24}
        form = "{desc}" if self._expected is None else "{percentage:3.0f}% |{bar}| {desc}"
        self._bar = stack.enter_context(tqdm(total=self._total(), leave=False, bar_format=form, **size))
        stack.enter_context(logging_redirect_tqdm([log], tqdm))

    def _tick(self, stop: threading.Event) -> None:
        while not stop.wait(LOG_SECONDS if self._bar is None else _BAR_SECONDS):
            if self._bar is None:
                log.info(self._line())
            else:
                self._bar.n, self._bar.total = self._tally.done, self._total()
                self._bar.set_description_str(self._line())

    def _total(self) -> int | None:
        tally = self._tally
        if self._expected is None:
            return None
        return max(1, tally.done, self._expected - tally.finished_before - tally.still_missing)

    def _line(self) -> str:
        tally, total, seconds = self._tally, self._total(), time.monotonic() - self._started
        parts = [
            counted(tally.done, "row") if total is None else f"{tally.done:,} of {counted(total, 'row')}"
        ]
        if tally.done:
            parts.append(tally.rate(seconds))
            if total is not None:
                parts.append(f"{duration((total - tally.done) * seconds / tally.done)} left")
        return ", ".join([*parts, f"{tally.failures:,} failed"] if tally.failures else parts)
