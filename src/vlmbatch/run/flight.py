"""The rows that an executor has: how many more it may be given, and what happens to each that comes back."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from vlmbatch.errors import RowError
from vlmbatch.inputs.redaction import printable_location
from vlmbatch.ordering import Window
from vlmbatch.rows import Outcome, Part, Row
from vlmbatch.run.columns import RunColumns
from vlmbatch.run.crashes import CrashLog
from vlmbatch.run.executors import Executor, Listener, OnText
from vlmbatch.run.guards import FAULTS, ErrorLimit, ModelHealth
from vlmbatch.run.progress import Progress
from vlmbatch.store.resume import Lookup, Output


@dataclass(slots=True)
class _Submitted:
    found: Lookup
    on_text: OnText | None
    has_inline_data: bool
    saved: Future[Outcome] | None  # only where outcomes come in order
    future: Future[list[Part]] | None = None  # the executor's
    is_restarted: bool = False


@dataclass(eq=False)
class Flight:
    """The thread that finishes a row saves it, and puts its outcome in `window`."""

    executor: Executor
    columns: RunColumns
    output: Output | None
    crashes: CrashLog | None
    health: ModelHealth | None
    progress: Progress
    window: Window[Lookup, Outcome]
    is_ordered: bool
    lock: threading.RLock  # keeps `cancel` from coming between the steps of saving a row
    wake: Callable[[], None]

    def __post_init__(self) -> None:
        self.rows: dict[int, _Submitted] = {}  # by position
        self.stop: tuple[int, Exception] | None = None  # to raise once the rows before a position are saved
        self._to_restart: deque[_Submitted] = deque()
        self._unloaded: set[int] = set()
        self._unloaded_inline: set[int] = set()
        self._is_cancelled = False
        most = self.executor.plan.job.run.max_errors
        self._limit = None if most is None else ErrorLimit(most)

    @property
    def has_room(self) -> bool:
        self.window.size, unloaded, inline = self.executor.capacity
        if self.stop or len(self.rows) >= self.window.size or (self.crashes and self.crashes.is_waiting):
            return False
        return not (
            self.window.is_full or len(self._unloaded) >= unloaded or len(self._unloaded_inline) >= inline
        )

    def submit(self, found: Lookup, on_text: OnText | None) -> None:
        submitted = _Submitted(
            found, on_text, has_inline_data(found.row), Future() if self.is_ordered else None
        )
        with self.lock:
            self.rows[found.position] = submitted
            if submitted.saved:
                self.window.add(found, submitted.saved)
        self._execute(submitted)
        if self._is_cancelled:  # meanwhile
            self.cancel()

    def restart_changed(self) -> None:
        """Runs again the rows whose files changed as they ran."""
        while self._to_restart:
            self._execute(self._to_restart.popleft())

    def settle_faults(self) -> None:
        """Saves the rows that failed in the model, or raises if it is the model that is at fault."""
        if self.health is not None:
            self.health.check(self.executor)
            with self.lock:
                if not self._is_cancelled:
                    self.health.release()

    def cancel(self) -> None:
        self._is_cancelled = True
        self.window.close()
        for submitted in list(self.rows.values()):
            if future := submitted.future:
                future.cancel()

    def _execute(self, submitted: _Submitted) -> None:
        found = submitted.found
        self._unloaded.add(found.position)
        if submitted.has_inline_data:
            self._unloaded_inline.add(found.position)
        if self.crashes:
            with self.lock:
                self.crashes.starting(found.row, is_retry=found.verdict == "to retry")
        listener = Listener(submitted.on_text, partial(self._loaded, found), partial(self._save_part, found))
        submitted.future = future = self.executor.submit(found.row, listener)
        future.add_done_callback(partial(self._finished, submitted))

    def _loaded(self, found: Lookup) -> None:
        if self.crashes and self.crashes.is_waiting:
            with self.lock:
                self.crashes.loaded(found.row)
        self._unloaded.discard(found.position)
        self._unloaded_inline.discard(found.position)
        self.wake()

    def _save_part(self, found: Lookup, part: Part) -> None:
        with self.lock:
            if self._is_cancelled or found.position not in self.rows:
                return
            self.progress.parts["page" if "page" in part.place else "segment"] += 1
            # A failure in the model waits for the verdict on its whole row.
            if self.output and self.executor.plan.columns.record(part)["error_kind"] not in FAULTS:
                self.columns.update(self.executor.resolved, [part])
                self.output.save_part(found, part)

    def _finished(self, submitted: _Submitted, future: Future[list[Part]]) -> None:
        found, row = submitted.found, submitted.found.row
        submitted.future = None
        if self._is_cancelled:
            return
        try:
            outcome = self._outcome(found, future.result())
            if self.output and not self.output.read_content(found, outcome):
                if not (submitted.is_restarted or submitted.has_inline_data):
                    submitted.is_restarted = True
                    self._to_restart.append(submitted)
                    return self.wake()
                name = printable_location(row.source or row.id)
                error = RowError("fetch", f"{name}: it changed while it was being read.")
                outcome = self._outcome(found, [Part(place=row.own_place | row.status(error))])
            with self.lock:
                if not self._is_cancelled:
                    self._receive(found, outcome)
                    if submitted.saved:
                        submitted.saved.set_result(outcome)
                    else:
                        self.window.add_finished(found, outcome)
        except Exception as error:
            if submitted.saved:
                with suppress(InvalidStateError):  # cancelled
                    submitted.saved.set_exception(error)
            else:
                self.stop = self.stop or (found.position, error)
        with self.lock:
            if self.crashes:
                self.crashes.finished(row)
            self.rows.pop(found.position, None)
        self.wake()

    def _outcome(self, found: Lookup, parts: list[Part]) -> Outcome:
        return Outcome(found.row, parts, list(map(self.executor.plan.columns.record, parts)), found.position)

    def _receive(self, found: Lookup, outcome: Outcome) -> None:
        """Counts and saves a row, unless it must wait for a verdict on the model."""
        self.columns.update(self.executor.resolved, outcome.parts)
        if self._limit and found.verdict != "to retry" and (failure := outcome.failure):
            if self.stop:
                return
            if error := self._limit.count(failure):
                self.stop = found.position, error

        def save() -> None:
            if self.output:
                self.output.save(found, outcome)
            self.progress.count(outcome)

        if not (self.health and self.health.holds(outcome, save)):
            save()


def has_inline_data(row: Row) -> bool:
    return any(media.data is not None for media in row.media)
