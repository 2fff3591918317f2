"""Writes the result file again after edits, which are safe in its journal by then.

A small file is written with each edit. A large one would hold the next edit up, so it waits for a pause.
"""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from vlmbatch.errors import VlmbatchError
from vlmbatch.store.editing import publish_corrections
from vlmbatch.store.journal import path_for
from vlmbatch.store.lock import is_running

log = logging.getLogger("vlmbatch")

_BYTES_A_SECOND = 20e6  # of the journal, as it is published
_AT_ONCE_SECONDS = 0.05
_PAUSE, _LEAST_PAUSE, _PAUSE_AFTER_FAULT = 10, 1.0, 60.0  # times what the writing takes, and seconds


class _GivenWay(Exception):
    pass


class LatePublisher:
    def __init__(self, output: Path) -> None:
        self._output, self._due = output, 0.0
        self._thread: threading.Thread | None = None
        self._must_stop = threading.Event()
        self.fault: str | None = None
        self._put_off()

    @property
    def is_writing(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def before_edit(self) -> None:
        if self._thread:
            self._must_stop.set()
            self._thread.join()
            self._thread = None
            self._must_stop.clear()

    def after_edit(self) -> None:
        if self._put_off() <= _AT_ONCE_SECONDS:
            self._publish()

    def when_behind(self) -> None:
        """Call it now and then while the file lacks corrections."""
        if time.monotonic() >= self._due and not self.is_writing:
            self._put_off()
            self._thread = threading.Thread(target=self._publish, name="publish")
            self._thread.start()

    def finish(self) -> None:
        self.before_edit()
        if self._put_off() > _LEAST_PAUSE:
            log.info(
                f"Writing {self._output}. Another Ctrl-C leaves that to the next command, and loses nothing."
            )
        publish_corrections(self._output)

    def _put_off(self) -> float:
        """Returns how long the writing will take."""
        seconds = 0.0
        with suppress(OSError):
            seconds = os.path.getsize(path_for(self._output)) / _BYTES_A_SECOND
        self._due = time.monotonic() + max(_LEAST_PAUSE, _PAUSE * seconds)
        return seconds

    def _publish(self) -> None:
        try:
            if not is_running(self._output):
                publish_corrections(self._output, self._pause)
            self.fault = None
        except _GivenWay:
            pass
        except VlmbatchError as error:
            self.fault, self._due = (
                f"Your edits are safe in the journal. {error}",
                time.monotonic() + _PAUSE_AFTER_FAULT,
            )
            log.warning(self.fault)

    def _pause(self) -> None:
        if self._must_stop.is_set():
            raise _GivenWay
