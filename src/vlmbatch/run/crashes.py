"""Finding the row that crashes the process, so that the next runs get past it.

A run keeps a hidden file beside its output, and removes it when it ends. A run that finds one starts its
first rows one at a time, as those are the rows that were in flight, and names each in the file. To be killed
proves nothing against a row. A fatal signal while it runs alone does, as does the death of a child process
that only decodes it.
"""

import faulthandler
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from vlmbatch.errors import ErrorKind, RowError
from vlmbatch.inputs.redaction import printable_location
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Record, Row

log = logging.getLogger("vlmbatch")

_DECODE = "from vlmbatch.run.crashes import decode_from_stdin; decode_from_stdin()"
_DECODE_SECONDS = 120
_NO_CRASH = {0, 1, -signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP}
_MOST_SUSPECTS = 16


class CrashLog:
    """`catches_signals` lets it use faulthandler, of which a process has only one. Callers take turns."""

    def __init__(self, output: Path, media: MediaOptions, catches_signals: bool) -> None:
        real = Path(os.path.realpath(output))
        self._path, self._media = real.with_name(f".{real.name}.crash"), media
        self._catches_signals, self._had_handler = catches_signals, faulthandler.is_enabled()
        self._descriptor: int | None = None
        self._careful_rows = 0  # that are yet to start one at a time
        self._watched: Row | None = None
        last, has_signal = _read(self._path)
        self._did_die = bool(last)
        self._guilty: dict[str, ErrorKind] = last.get("guilty", {})
        self._suspects: list[str] = last.get("suspects", [])[-_MOST_SUSPECTS:]
        self._is_alone = has_signal or last.get("careful", False)  # in the model too, not only in the decoder
        self._is_unexplained = has_signal
        if (row := last.get("row")) and has_signal and last["alone"]:
            self._guilty[row], self._is_unexplained = "model" if last["loaded"] else "decode", False
        elif row and row not in self._suspects:
            self._suspects.append(row)

    @property
    def is_waiting(self) -> bool:
        """Whether the next row must wait for one that is watched."""
        return self._watched is not None

    def review(self, row: Row) -> bool:
        """Gives a row that is known to crash its error. Returns whether it had better run last."""
        if not (self._guilty or self._suspects):
            return False
        key = _key(row)
        # Twice, as whatever kills this process may kill its child a moment before.
        if (
            key in self._suspects
            and key not in self._guilty
            and all(self._kills_child(row) for _ in range(2))
        ):
            self._guilty[key] = "decode"
        if kind := self._guilty.get(key):
            name = printable_location(row.source or row.id)
            doing = "decoding it" if kind == "decode" else "running the model on it"
            row.error = RowError(kind, f"{name}: {doing} crashed the process.")
        return not kind and key in self._suspects

    def begin(self, rows_in_flight: int) -> None:
        """Call it once the model is loaded, as no row is to blame for a death before that."""
        if self._did_die:
            self._careful_rows = rows_in_flight
        if self._is_unexplained:
            log.info("The last run crashed, so the first rows run one at a time, to find the cause.")
        with suppress(OSError):  # the journal reports a full disk
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
            self._write()
            if self._catches_signals:
                faulthandler.enable(self._descriptor)

    def starting(self, row: Row, is_retry: bool) -> None:
        if self._careful_rows:
            # Any number of rows that always fail may come before those that were in flight.
            self._careful_rows -= not (is_retry and self._is_unexplained)
            self._watched = row
            self._write()

    def loaded(self, row: Row) -> None:
        if row is self._watched:
            self._watched = row if self._is_alone else None
            self._write(is_loaded=True)

    def finished(self, row: Row) -> None:
        if row is self._watched:
            self._watched = None
            self._write()

    def close(self, is_complete: bool) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            if self._catches_signals:
                faulthandler.disable()
                if self._had_handler and sys.__stderr__:
                    faulthandler.enable(sys.__stderr__)
            os.close(descriptor)
        if descriptor is not None or is_complete:
            with suppress(OSError):
                self._path.unlink()

    def _write(self, is_loaded: bool = False) -> None:
        row = self._watched and _key(self._watched)
        state = {
            "row": row,
            "alone": self._is_alone,
            "loaded": is_loaded,
            "careful": bool(row or self._careful_rows),
        }
        line = json.dumps(state | {"guilty": self._guilty, "suspects": self._suspects})
        if self._descriptor is not None:
            with suppress(OSError):
                os.write(self._descriptor, f"{line}\n".encode())

    def _kills_child(self, row: Row) -> bool:
        command, given = [sys.executable, "-c", _DECODE], pickle.dumps((self._media, row.media))
        try:
            child = subprocess.run(command, input=given, capture_output=True, timeout=_DECODE_SECONDS)
        except (OSError, subprocess.TimeoutExpired):
            return False
        return child.returncode not in _NO_CRASH


def decode_from_stdin() -> None:
    from vlmbatch.media import MediaLoader

    options, media = pickle.load(sys.stdin.buffer)
    for one in media:
        MediaLoader(options).check(one)


def _key(row: Row) -> str:
    return f"{row.id} {row.source} {row.stamp}"


def _read(path: Path) -> tuple[Record, bool]:
    """Returns the last state in the file, and whether faulthandler wrote after it."""
    try:
        states, has_signal, _ = path.read_bytes().partition(b"Fatal Python error")
    except OSError:
        return {}, False
    for line in reversed(states.splitlines()):
        with suppress(ValueError):
            if isinstance(state := json.loads(line), dict):
                return state, bool(has_signal)
    return {}, False
