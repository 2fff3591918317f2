"""Ending a run on request without losing its rows, and keeping a Mac from ending it by sleep."""

import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

_ECHO_SECONDS = 1.0  # `timeout` and process groups deliver one request twice


class Signals:
    """Turns SIGINT, SIGTERM and SIGHUP into KeyboardInterrupt, and remembers which it was."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.saving = False  # set it, and only a second request interrupts
        self._when = 0.0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            # An echo of the request must not kill the process as it leaves.
            signal.signal(number, signal.SIG_IGN if self.received else handler)

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self._when = number, time.monotonic()
            if self.saving:
                return
        elif time.monotonic() - self._when < _ECHO_SECONDS:
            return
        raise KeyboardInterrupt


@contextmanager
def kept_awake() -> Iterator[None]:
    """With -w, macOS's caffeinate also ends if this process is killed."""
    guard = None
    if program := shutil.which("caffeinate"):
        try:
            quiet = subprocess.DEVNULL
            guard = subprocess.Popen(
                [program, "-i", "-w", str(os.getpid())], stdin=quiet, stdout=quiet, stderr=quiet
            )
        except OSError as error:
            logging.getLogger("vlmbatch").warning(f"The machine may sleep during the run: {error.strerror}.")
    try:
        yield
    finally:
        if guard is not None:
            guard.terminate()
            guard.wait()
