"""The run loop: select rows, look them up, submit those with steps to run, and give their outcomes."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress

import pyarrow as pa

from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.inputs import Dataset
from vlmbatch.ordering import Window
from vlmbatch.rows import Outcome, Row
from vlmbatch.run.columns import RunColumns
from vlmbatch.run.crashes import CrashLog
from vlmbatch.run.executors import Executor, OnText
from vlmbatch.run.flight import Flight, has_inline_data
from vlmbatch.run.guards import FAULTS_IN_A_ROW, ModelHealth
from vlmbatch.run.job import Job
from vlmbatch.run.pipes import read_in_background
from vlmbatch.run.plan import Plan
from vlmbatch.run.progress import Progress
from vlmbatch.run.selection import Selection
from vlmbatch.store.resume import Lookup, Output, manifests_digest
from vlmbatch.store.store import Store, check_output

log = logging.getLogger("vlmbatch")

OpenExecutor = Callable[[Plan, Collection[str]], Executor]  # is given the steps that are sure to run

_MOST_WAITING = 20_000  # rows that are finished and wait for their turn, or that run last


class Run:
    """One job's rows on their way.

    The executor is opened only once a row needs it. Nothing but `step` and `outcomes` waits for a row,
    so an event loop can drive it through `add` and `take`. Any thread may close it.

    Outcomes come in input order, except in a command with an output, where nothing reads them: there a slow
    row holds up no other, and doubtful rows run last.
    """

    plan: Plan  # once it is open
    columns: RunColumns

    def __init__(self, job: Job, gives_finished: bool = False, is_command: bool = False) -> None:
        self.job, self.progress = job, Progress()
        self.flight: Flight | None = None  # while it has an executor
        self.has_all_rows = self.is_closed = False
        self.listeners: list[Callable[[], None]] = []  # each is called when there may be something new
        self._gives_finished, self._is_command = gives_finished, is_command
        self._dataset: Dataset | None = None
        self._open_executor: OpenExecutor | None = None
        self._selection = Selection(job.run)
        self._window: Window[Lookup, Outcome] = Window(1)
        self._postponed: deque[Lookup] = deque()
        self._changed, self._lock = threading.Event(), threading.RLock()
        self._input_error: BaseException | None = None
        self._is_checked = False
        self._count: int | None = None  # of the inputs
        self._output: Output | None = None
        self._crashes: CrashLog | None = None

    def open(
        self,
        dataset: Dataset | None,
        open_executor: OpenExecutor,
        names: Collection[str] | None = None,
        types: Mapping[str, pa.DataType | None] | None = None,
    ) -> None:
        """Opens the output, if there is one, and plans the run.

        `dataset` is None where the rows are Python objects. `names` are then their columns, if known,
        and `types` those of some.
        """
        if dataset is not None:
            self.job.check_paths(dataset)
        known = names or (dataset.names if dataset else ())
        job, options = self.job.with_columns(known), self.job.output
        self.plan = Plan(job, known)  # so that a wrong job is refused before its output is touched
        columns = None if names is None else dict.fromkeys(names) | dict(types or {})
        if columns is not None:
            self._check_columns(columns | (dataset.types if dataset else {}))
        if self._selection.needs_columns:
            self._check_condition(dataset, columns)
        with self._lock:
            self._dataset, self._open_executor = dataset, open_executor
            if options.output is not None and job.run.dry_run:
                check_output(options.output, self.plan.settings(), options.overwrite, job.redo)
            if options.output is None or job.run.dry_run or self.is_closed:
                self.columns = RunColumns(self.plan, None)
            else:
                store = Store(options.output, self.plan.settings(), options.overwrite, job.redo)
                self._open_output(job, known, store)

    @property
    def wants_row(self) -> bool:
        if self.has_all_rows or self.is_closed or len(self._window) >= _MOST_WAITING:
            return False
        return (flight := self.flight) is None or flight.has_room

    @property
    def is_drained(self) -> bool:
        flight = self.flight
        return self.is_closed or (self.has_all_rows and not (flight and flight.rows) and not self._window)

    def start(self, first: Row | None = None) -> None:
        """Opens the executor, which loads the models that the `first` row needs."""
        if (open_executor := self._open_executor) is None:
            return
        executor, dataset = open_executor(self.plan, self.plan.needed_for(first)), self._dataset
        # A caller without an output has nothing to resume, and gets every failure as a result.
        health = ModelHealth() if self._is_command or self._output else None
        is_ordered = not (self._is_command and self._output)
        with self._lock:
            if not self.is_closed:
                self.columns.update(executor.resolved, [], self._expects_video(first))
                saving = self.columns, self._output, self._crashes, health, self.progress
                self.flight = Flight(executor, *saving, self._window, is_ordered, self._lock, self.wake)
                if self._crashes:
                    self._crashes.begin(executor.capacity.rows)
                self._count = None if dataset is None else dataset.count()
                self.progress.start(self._selection.expected(self._count))

    def add(self, row: Row, on_text: OnText | None = None, columns: pa.Schema | None = None) -> None:
        """Takes the next input. `columns` are those of its cells, where they are not the dataset's."""
        selection = self._selection
        if selection.needs_columns:
            self._check_condition(None, dict.fromkeys([*row.cells, *row.place]))
        if (position := selection.place(row, is_taken := selection.meets(row))) is None:
            return
        if not is_taken:
            return self._leave_out(position, row, columns)
        if not self._is_checked and self._dataset is not None:
            self._check_columns(dict.fromkeys([*self._dataset.names, *row.cells]) | self._dataset.types)
        with self._lock:
            if self.is_closed:
                return
            found = self._output.look_up(position, row, columns) if self._output else Lookup(position, row)
        if found is None:
            self.progress.finished_before += 1
        elif not found.needs_work:
            self.progress.count_earlier(found.verdict)
            if self._gives_finished:
                row.drop_inline_data()
                records = list(map(self.plan.columns.record, row.earlier))
                with self._lock:
                    self._window.add_finished(
                        found, Outcome(row, list(row.earlier), records, position, False)
                    )
                self.wake()
        elif self._should_run_last(found):
            self._postponed.append(found)
        else:
            self._submit(found, on_text)

    def end_input(self, error: BaseException | None = None) -> None:
        """An `error` is raised by `finish`, so that the rows before it are not lost."""
        self._input_error, self.has_all_rows = error, True
        self.wake()

    def take(self) -> Outcome | None:
        """Returns the next outcome, if it is there yet. It raises if the model fails on every row."""
        if flight := self.flight:
            flight.restart_changed()
            if flight.health and len(flight.health.held) >= FAULTS_IN_A_ROW:
                flight.settle_faults()
        if not self._window:
            return None
        with self._lock:
            if self.is_closed or (taken := self._window.take()) is None:
                return None
            self.wake()
            return taken[1]

    def step(self, feed: Callable[[], bool]) -> Outcome | None:
        """Takes an outcome, or else calls `feed` to add a row, or else waits until something changes."""
        if (outcome := self.take()) is None and not (self.wants_row and feed()) and not self.is_drained:
            self._changed.wait()
            self._changed.clear()
        return outcome

    def outcomes(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        """Runs `rows` to their end. The caller then calls `finish`."""
        selected = self._selection.limited(rows)
        is_pipe = self._dataset is not None and self._dataset.streamed
        source = read_in_background(selected, self.wake, lambda: self.is_closed) if is_pipe else selected

        def feed() -> bool:
            while True:
                try:
                    row = next(source)
                except Exception as error:
                    self._end_rows(error)
                    return True
                if row is None:
                    return False
                self.add(row)
                flight = self.flight
                if self._window or self.is_closed or (flight and (flight.rows or flight.stop)):
                    return True  # else nothing needs us

        while not self.is_drained:
            if (outcome := self.step(feed)) is not None:
                yield outcome
            self._raise_if_stopped()

    def finish(self) -> None:
        """Completes the output of a run that is drained, or raises what ended its input."""
        self._raise_if_stopped()
        if flight := self.flight:
            flight.settle_faults()
        if self._input_error is not None:
            raise self._input_error
        self.progress.unjudged = self._selection.unjudged
        self._end(is_complete=True)

    def suspend(self) -> None:
        """Cancels the rows that are left, and publishes those that are done."""
        self._end(is_complete=False)

    def close(self) -> None:
        with suppress(VlmbatchError):  # such as a full disk; the journal has the rows
            self.suspend()

    def wake(self) -> None:
        if not self._changed.is_set():  # setting it takes a lock, several times for each row
            self._changed.set()
        for listener in self.listeners:
            listener()

    def _check_columns(self, names: Mapping[str, pa.DataType | None]) -> None:
        self._is_checked = True
        for warning in self.plan.check_columns(names):
            log.warning(warning)

    def _check_condition(
        self, dataset: Dataset | None, columns: dict[str, pa.DataType | None] | None
    ) -> None:
        """An empty input has no columns to be wrong about."""
        if dataset is not None:
            types = dataset.types
            columns = types | dict.fromkeys(dataset.places) if types or dataset.count() != 0 else None
        self._selection.take_columns(
            columns, self.job.input.id_column, dataset.first_manifest if dataset else None
        )

    def _leave_out(self, position: int, row: Row, columns: pa.Schema | None) -> None:
        progress = self.progress
        progress.left_out, progress.expected = progress.left_out + 1, self._selection.expected(self._count)
        with self._lock:
            if self._output and not self.is_closed:
                self._output.leave_out(position, row, columns)

    def _open_output(self, job: Job, names: Collection[str], store: Store) -> None:
        dataset, options = self._dataset, job.output
        wins = [getattr(step.task, "columns_win", False) for step in job.steps]
        reading = job.input, job.run.limit, job.run.sample, job.run.seed, wins
        try:
            self.plan = Plan(job, names, store.settings)
            self.columns = RunColumns(self.plan, store)
            # A condition may name today's date, so its rows are judged by every run.
            manifests = manifests_digest(job.run.inputs, reading) if job.run.where is None else ""
            self._output = output = Output(
                store, self.plan, options, dataset, self._gives_finished, manifests
            )
        except BaseException:
            store.close()
            raise
        has_work = self._gives_finished or options.retry_errors or options.prune
        if not has_work and (tally := output.unchanged()):
            self.progress.take_unchanged(tally)
            self.has_all_rows, self._output = True, None
            store.close()
        elif job.run.ray is None:  # which replaces its own dead workers
            self._crashes = CrashLog(store.path, job.media, catches_signals=self._is_command)

    def _end_rows(self, error: Exception) -> None:
        if not isinstance(error, StopIteration):
            self.end_input(error)
        elif self._postponed:
            self._submit(self._postponed.popleft(), None)
        else:
            self.end_input()

    def _should_run_last(self, found: Lookup) -> bool:
        """Rows that failed before, or may kill the process, must not keep new rows from their turn."""
        is_suspect = self._crashes is not None and self._crashes.review(found.row)
        if not (self._is_command and self._output) or self._dataset is None or self._dataset.streamed:
            return False
        has_room = len(self._postponed) < _MOST_WAITING and not has_inline_data(found.row)
        return is_suspect or (found.verdict == "to retry" and has_room)

    def _submit(self, found: Lookup, on_text: OnText | None) -> None:
        if self.flight is None:
            self.start(found.row)
        if "page" in found.row.place:
            self.columns.expect_pages()
        if flight := self.flight:
            flight.submit(found, on_text)

    def _raise_if_stopped(self) -> None:
        if (flight := self.flight) is None or flight.stop is None:
            return
        position, error = flight.stop
        with self._lock:
            is_early = any(other <= position for other in flight.rows)
            if is_early or (self._window and not flight.is_ordered):
                return
        flight.settle_faults()
        raise error

    def _expects_video(self, first: Row | None) -> bool:
        """A pipe cannot be scanned, so its first row and the flags must tell."""
        job, dataset = self.job, self._dataset
        if dataset is None or not dataset.streamed:
            return dataset is not None and dataset.has_video
        is_asked = bool(job.input.media != "image" or job.media.frames or job.media.fps)
        return first is not None and (is_asked or any(media.kind == "video" for media in first.media))

    def _gaps(self) -> str | None:
        """Says why an id that the input lacks may exist all the same."""
        if not self._selection.seen:  # more often a failed `find` than a wish to lose every result
            return (
                f"There are no inputs, so nothing is pruned; {option_name('overwrite')} empties the output."
            )
        if self.job.run.sample is not None or not self._selection.is_whole:
            flag = option_name("limit" if self.job.run.sample is None else "sample")
            return f"{flag} takes only some of the inputs, so nothing is pruned."
        if self._dataset is not None and not self._dataset.is_complete:
            return f"{self._dataset.unlisted[0]} could not be read, so nothing is pruned."
        return None

    def _end(self, is_complete: bool) -> None:
        with self._lock:
            was_closed, self.is_closed = self.is_closed, True
            if self.flight:
                self.flight.cancel()
            self._window.close()
            self._open_executor = self.flight = None  # they keep the model from being freed
            self.progress.stop()
            self.wake()
            if self._output is None or was_closed:
                return
            with closing(self._output) as output:
                if self._crashes:
                    self._crashes.close(is_complete)
                if not is_complete:
                    self.progress.tally = output.suspend()
                    return
                if gaps := self.job.output.prune and self._gaps():
                    log.warning(gaps)
                ending = (
                    self._selection.described(),
                    self._selection.is_whole,
                    self.job.output.prune and not gaps,
                )
                self.progress.tally = output.complete(*ending)
