"""The run loop: select rows, skip the finished ones, submit the rest, save each, and give their outcomes."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from vlmbatch.errors import RowError, VlmbatchError, option_name
from vlmbatch.inputs import Dataset
from vlmbatch.inputs.names import printable_location, redacted
from vlmbatch.ordering import Window
from vlmbatch.results.schema import VIDEO_FIELDS
from vlmbatch.rows import Outcome, Record, Row
from vlmbatch.run.crashes import CrashLog
from vlmbatch.run.executors import Executor, OnText
from vlmbatch.run.health import FAULTS_IN_A_ROW, ModelHealth
from vlmbatch.run.job import Job, Selection
from vlmbatch.run.progress import Progress
from vlmbatch.store import Lookup, Output, Settings, find_unchanged, manifests_digest

OpenExecutor = Callable[[Job], Executor]  # is given the job as its output amended it

_MOST_WAITING = 20_000  # rows that are finished and wait for their turn, or that run last
_READ_AHEAD = 8  # rows of a pipe


@dataclass(slots=True)
class _Submitted:
    """A row that an executor has, on its way to the output."""

    found: Lookup
    on_text: OnText | None
    has_inline_data: bool
    saved: Future[list[Record]] | None  # only where outcomes come in order
    future: Future[list[Record]] | None = None  # the executor's
    is_restarted: bool = False


class Run:
    """One job's rows on their way.

    The executor is opened only once a row needs it. Nothing but `step` and `outcomes` waits for a row,
    so an event loop can drive it through `add` and `take`. Any thread may close it.

    With an output, the thread that finishes a row saves it. Outcomes come in input order, except in a command
    with an output, where nothing reads them: there a slow row holds up no other, and doubtful rows run last.
    """

    def __init__(self, job: Job, gives_finished: bool = False, is_command: bool = False) -> None:
        self.job, self.progress = job, Progress()
        self.fields: list[pa.Field] = []  # the task's columns
        self.executor: Executor | None = None
        self.has_all_rows = self.is_closed = False
        self._gives_finished, self._is_command = gives_finished, is_command
        self._dataset: Dataset | None = None
        self._open_executor: OpenExecutor | None = None
        self._selection = Selection(job.run)
        self._window: Window[Lookup, list[Record]] = Window(1)
        self._submitted: dict[int, _Submitted] = {}
        self._to_restart: deque[_Submitted] = deque()
        self._postponed: deque[Lookup] = deque()
        self._unloaded: set[int] = set()
        self._unloaded_inline: set[int] = set()
        self._changed = threading.Event()
        self.listeners: list[Callable[[], None]] = []  # each is called when there may be something new
        self._input_error: BaseException | None = None
        self._has_rows = self._has_video = False
        self._is_ordered = True
        self._new_failures = 0
        self._stop: tuple[int, Exception] | None = None  # to raise once the rows before a position are saved
        self._lock = threading.RLock()  # keeps `close` from coming between the steps of saving a row
        self._output: Output | None = None
        self._crashes: CrashLog | None = None
        # A caller without an output has nothing to resume, and gets every failure as a result.
        self._health = ModelHealth() if is_command or job.output.output else None

    def open(
        self, dataset: Dataset | None, open_executor: OpenExecutor, names: Collection[str] | None = None
    ) -> None:
        """Opens the output, if there is one.

        `dataset` is None where the rows are Python objects. `names` are then those of their columns.
        """
        if dataset is not None:
            self.job.check_paths(dataset)
        with self._lock:
            self._dataset, self._open_executor = dataset, open_executor
            if self.job.output.output is not None and not self.is_closed:
                self._open_output(names or (dataset.names if dataset else ()))

    @property
    def wants_row(self) -> bool:
        if self.has_all_rows or self.is_closed or self._stop or len(self._window) >= _MOST_WAITING:
            return False
        if (executor := self.executor) is None:
            return True
        rows, unloaded, inline = executor.capacity
        if len(self._submitted) >= rows or (self._crashes and self._crashes.is_waiting):
            return False
        is_loading = len(self._unloaded) >= unloaded or len(self._unloaded_inline) >= inline
        return not (self._window.is_full or is_loading)

    @property
    def is_drained(self) -> bool:
        return self.is_closed or (self.has_all_rows and not self._submitted and not self._window)

    def start(self, has_video: bool = False) -> None:
        """Opens the executor, which may load the model."""
        job, dataset = self.job, self._dataset
        if (open_executor := self._open_executor) is None:
            return
        executor = open_executor(replace(job, model=self._output.pin(job.model)) if self._output else job)
        lists_video = dataset is not None and not dataset.streamed and dataset.has_video
        with self._lock:
            if not self.is_closed:
                self.executor, self._window.size = executor, executor.capacity.rows
                self._declare(has_video or lists_video or bool(job.media.segment))
                if self._crashes:
                    self._crashes.begin(executor.capacity.rows)
                self.progress.start(self._selection.expected(None if dataset is None else dataset.count()))

    def add(self, row: Row, on_text: OnText | None = None, columns: pa.Schema | None = None) -> None:
        """Takes the next input. `columns` are those of its cells, where they are not the dataset's."""
        if (position := self._selection.place(row)) is None:
            return
        if not self._has_rows and self._dataset is not None:
            self.job.task.check_columns(dict.fromkeys([*self._dataset.names, *row.cells]))
        self._has_rows = True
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
                with self._lock:
                    self._window.add(found, None)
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
        while self._to_restart:
            self._start_saving(self._to_restart.popleft())
        if self._health and len(self._health.held) >= FAULTS_IN_A_ROW:
            self._settle_faults()
        if not self._window:
            return None
        with self._lock:
            if self.is_closed or (taken := self._window.take()) is None:
                return None
            self.wake()
            found, records = taken
            if records is None:
                assert self._output is not None
                return Outcome(found.row, self._output.records(found), found.position, is_new=False)
            if self._output is None:
                self._receive(found, records, "")
        return Outcome(found.row, records, found.position)

    def step(self, feed: Callable[[], bool]) -> Outcome | None:
        """Takes an outcome, or else calls `feed` to add a row, or else waits until something changes."""
        if (outcome := self.take()) is None and not (self.wants_row and feed()) and not self.is_drained:
            self._changed.wait()
            self._changed.clear()
        return outcome

    def outcomes(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        """Runs `rows` to their end. The caller then calls `finish`."""
        source: Iterator[Row | None] = self._selection.limited(rows)
        if self._dataset is not None and self._dataset.streamed:
            source = self._read_in_background(source)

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
                if self._window or self._submitted or self._stop or self.is_closed:  # else nothing needs us
                    return True

        while not self.is_drained:
            if (outcome := self.step(feed)) is not None:
                yield outcome
            if self._stop:
                self._raise_if_stopped()

    def finish(self) -> None:
        """Completes the output of a run that is drained, or raises what ended its input."""
        self._raise_if_stopped()
        self._settle_faults()
        if self._input_error is not None:
            raise self._input_error
        self._end(is_complete=True)

    def suspend(self) -> None:
        """Cancels the rows that are left, and publishes those that are done."""
        self._end(is_complete=False)

    def close(self) -> None:
        with suppress(VlmbatchError):  # such as a full disk; the journal has the rows
            self.suspend()

    def wake(self, *_: object) -> None:
        if not self._changed.is_set():  # setting it takes a lock, several times for each row
            self._changed.set()
        for listener in self.listeners:
            listener()

    def _end_rows(self, error: Exception) -> None:
        if not isinstance(error, StopIteration):
            self.end_input(error)
        elif self._postponed:
            self._submit(self._postponed.popleft(), None)
        else:
            self.end_input()

    def _open_output(self, names: Collection[str]) -> None:
        job, dataset, options = self.job, self._dataset, self.job.output
        assert options.output is not None

        def wanted(recorded: Settings | None) -> Settings:
            self.job = replace(
                job, task=job.task.with_columns(names).continuing(recorded.values if recorded else None)
            )
            return self.job.settings().with_files_of(recorded)

        def used_cells(row: Row) -> Record:
            return self.job.task.used_cells(row)

        if job.run.dry_run:
            Output.check(options, wanted)
            return
        self._manifests = manifests_digest(job.run, job.input, job.task)  # they may change as they are read
        has_work = self._gives_finished or options.overwrite or options.retry_errors or options.prune
        if dataset is not None and not (has_work or dataset.streamed):
            inputs = dataset, Selection(job.run), self._manifests
            if tally := find_unchanged(options.output, wanted, used_cells, *inputs):
                self.progress.take_unchanged(tally)
                self.has_all_rows = True
                return
        self._output = Output(options, wanted, lambda: self.job.task, dataset, self._gives_finished)
        self.fields, self._is_ordered = self._output.fields, not self._is_command
        if job.run.ray is None:  # which replaces its own dead workers
            self._crashes = CrashLog(options.output, job.media, catches_signals=self._is_command)

    def _should_run_last(self, found: Lookup) -> bool:
        """Rows that failed before, or may kill the process, must not keep new rows from their turn."""
        is_suspect = self._crashes is not None and self._crashes.review(found.row)
        if self._is_ordered or self._dataset is None or self._dataset.streamed:
            return False
        has_room = len(self._postponed) < _MOST_WAITING and not _has_inline_data(found.row)
        return is_suspect or (found.verdict == "to retry" and has_room)

    def _submit(self, found: Lookup, on_text: OnText | None) -> None:
        if self.executor is None:
            self.start(self._expects_video(found.row))
        if self._output:
            saved: Future[list[Record]] | None = Future() if self._is_ordered else None
            submitted = _Submitted(found, on_text, _has_inline_data(found.row), saved)
            with self._lock:
                self._submitted[found.position] = submitted
                if saved:
                    self._window.add(found, saved)
            self._start_saving(submitted)
        elif future := self._execute(found, on_text):
            self._window.add(found, future)
            future.add_done_callback(self.wake)
        if self.is_closed:  # meanwhile
            self._cancel_rows()

    def _execute(self, found: Lookup, on_text: OnText | None) -> Future[list[Record]] | None:
        """Returns None if the run was closed meanwhile."""
        if (executor := self.executor) is None:
            return None
        self._unloaded.add(found.position)
        if _has_inline_data(found.row):
            self._unloaded_inline.add(found.position)
        if self._crashes:
            with self._lock:
                self._crashes.starting(found.row, is_retry=found.verdict == "to retry")
        return executor.submit(found.row, on_text, partial(self._loaded, found))

    def _start_saving(self, submitted: _Submitted) -> None:
        if future := self._execute(submitted.found, submitted.on_text):
            submitted.future = future
            future.add_done_callback(partial(self._finished, submitted))

    def _finished(self, submitted: _Submitted, future: Future[list[Record]]) -> None:
        """Saves a row, on the thread that finished it."""
        found, row = submitted.found, submitted.found.row
        submitted.future = None
        if self.is_closed or self._output is None:
            return
        try:
            records = future.result()
            if (content := self._output.content_that_ran(found, records)) is None:
                if not (submitted.is_restarted or submitted.has_inline_data):
                    submitted.is_restarted = True
                    self._to_restart.append(submitted)
                    self.wake()
                    return
                name = printable_location(row.source or row.id)
                records = [row.status(RowError("fetch", f"{name}: it changed while it was being read."))]
            with self._lock:
                if not self.is_closed:
                    records = self._receive(found, records, content or "")
                    if submitted.saved:
                        submitted.saved.set_result(records)
                    else:
                        self._window.add_finished(found, records)
        except Exception as error:
            if submitted.saved:
                with suppress(InvalidStateError):  # cancelled
                    submitted.saved.set_exception(error)
            else:
                self._stop = self._stop or (found.position, error)
        with self._lock:
            if self._crashes:
                self._crashes.finished(row)
            self._submitted.pop(found.position, None)
        self.wake()

    def _receive(self, found: Lookup, records: list[Record], content: str) -> list[Record]:
        """Counts and saves a row, unless it must wait for a verdict on the model. The lock is held."""
        if not self._has_video and any("frame_times" in record for record in records):
            self._declare(has_video=True)
        if self.job.run.max_errors is not None and self._is_past_max_errors(found, records):
            return records

        def save() -> list[Record]:
            saved = self._output.save(found, records, content) if self._output else records
            self.progress.count(saved)
            return saved

        return records if self._health and self._health.holds(found.row, records, save) else save()

    def _is_past_max_errors(self, found: Lookup, records: list[Record]) -> bool:
        """Counts a new failure, and tells whether it came after the one that stops the run."""
        if found.verdict == "to retry" or (failure := Outcome(found.row, records).failure) is None:
            return False
        if self._stop:
            return True
        self._new_failures += 1
        if self._new_failures > (most := self.job.run.max_errors or 0):
            said = f"More rows failed than --max-errors {most} allows. The last: {failure['error']}"
            self._stop = found.position, VlmbatchError(redacted(said))
        return False

    def _raise_if_stopped(self) -> None:
        with self._lock:
            if self._stop is None or (self._window and not self._is_ordered):
                return
            position, error = self._stop
            if any(other <= position for other in self._submitted):
                return
        self._settle_faults()
        raise error

    def _settle_faults(self) -> None:
        """Saves the rows that failed in the model, or raises if it is the model that is at fault."""
        if self._health is None or (executor := self.executor) is None:
            return
        self._health.check(executor)
        with self._lock:
            if not self.is_closed:
                self._health.release()

    def _expects_video(self, first: Row) -> bool:
        """A pipe cannot be scanned, so its first row and the flags must tell."""
        job, is_pipe = self.job, self._dataset is not None and self._dataset.streamed
        is_asked = bool(job.input.media != "image" or job.media.frames or job.media.fps)
        return is_pipe and (is_asked or any(media.kind == "video" for media in first.media))

    def _declare(self, has_video: bool) -> None:
        assert self.executor is not None
        fields, self._has_video = [*self.executor.fields, *(VIDEO_FIELDS if has_video else ())], has_video
        if self._output:
            ran = replace(self.job, task=self.executor.task, model=self.executor.model)
            fields = self._output.declare(ran.settings(), fields)
        self.fields = fields

    def _loaded(self, found: Lookup) -> None:
        if self._crashes and self._crashes.is_waiting:
            with self._lock:
                self._crashes.loaded(found.row)
        self._unloaded.discard(found.position)
        self._unloaded_inline.discard(found.position)
        self.wake()

    def _read_in_background(self, rows: Iterator[Row | None]) -> Iterator[Row | None]:
        """Gives None while the next row has not come, so that a slow producer holds back no outcome."""
        read: queue.Queue[Row | Exception | None] = queue.Queue(_READ_AHEAD)

        def work() -> None:
            try:
                while not self.is_closed:
                    read.put(next(rows))
                    self.wake()
            except Exception as error:
                read.put(error)
                self.wake()

        threading.Thread(target=work, name="read", daemon=True).start()
        while not isinstance(item := None if read.empty() else read.get(), StopIteration):
            if isinstance(item, Exception):
                raise item
            yield item

    def _cancel_rows(self) -> None:
        self._window.close()
        for submitted in list(self._submitted.values()):
            if future := submitted.future:
                future.cancel()

    def _gaps(self) -> str | None:
        """Says why an id that the input lacks may exist all the same."""
        if self.job.run.sample is not None or not self._selection.is_whole:
            flag = option_name("limit" if self.job.run.sample is None else "sample")
            return f"{flag} takes only some of the inputs, so nothing is pruned."
        if self._dataset is not None and not self._dataset.is_complete:
            return f"{self._dataset.unlisted[0]} could not be read, so nothing is pruned."
        return None

    def _end(self, is_complete: bool) -> None:
        with self._lock:
            was_closed, self.is_closed = self.is_closed, True
            self._open_executor = self.executor = None  # they keep the model from being freed
            self._cancel_rows()
            self.progress.stop()
            self.wake()
            if self._output is None or was_closed:
                return
            selection = self._selection
            with closing(self._output) as output:
                if self._crashes:
                    self._crashes.close(is_complete)
                if is_complete:
                    ending = selection.described(), selection.is_whole, self._gaps(), self._manifests
                    self.progress.tally = output.complete(*ending)
                else:
                    self.progress.tally = output.suspend(selection.seen)


def _has_inline_data(row: Row) -> bool:
    return any(media.data is not None for media in row.media)
