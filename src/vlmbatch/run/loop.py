"""The run loop: select rows, skip the finished ones, submit the rest, and save their outcomes in order."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs import Dataset
from vlmbatch.ordering import Window
from vlmbatch.results.schema import VIDEO_FIELDS
from vlmbatch.results.values import encoder
from vlmbatch.rows import Outcome, Record, Row
from vlmbatch.run.executors import Executor, OnText
from vlmbatch.run.job import Job, Selection
from vlmbatch.run.progress import Progress
from vlmbatch.store import Lookup, Output, Settings
from vlmbatch.tasks.base import Task

OpenExecutor = Callable[[Job], Executor]  # is given the job as its output amended it

_MOST_IN_WINDOW = 20_000  # with the finished rows that wait for their turn
_READ_AHEAD = 8  # rows of a pipe


class Run:
    """One job's rows on their way.

    The executor is opened only once a row needs it. Nothing but `step` and `outcomes` waits for a row,
    so an event loop can drive it through `add` and `take`. Any thread may close it.
    """

    def __init__(self, job: Job, gives_finished: bool = False) -> None:
        self.job, self.progress = job, Progress()
        self.fields: list[pa.Field] = []  # the task's columns
        self.executor: Executor | None = None
        self.has_all_rows = self.is_closed = False
        self._gives_finished = gives_finished
        self._dataset: Dataset | None = None
        self._open_executor: OpenExecutor | None = None
        self._selection = Selection(job.run)
        self._window: Window[Lookup, list[Record]] = Window(1)
        self._unloaded: set[int] = set()
        self._unloaded_inline: set[int] = set()
        self._changed = threading.Event()
        self.listeners: list[Callable[[], None]] = []  # each is called when there may be something new
        self._input_error: BaseException | None = None
        self._has_rows = self._has_video = False
        self._lock = threading.RLock()  # keeps `close` from coming between the steps of saving a row
        self._output: Output | None = None

    def open(self, dataset: Dataset | None, open_executor: OpenExecutor) -> None:
        """Opens the output, if there is one. `dataset` is None where the rows are Python objects."""
        if dataset is not None:
            self.job.check_paths(dataset)
        with self._lock:
            self._dataset, self._open_executor = dataset, open_executor
            if self.job.output.output is not None and not self.is_closed:
                self._open_output()

    @property
    def wants_row(self) -> bool:
        if self.has_all_rows or self.is_closed or len(self._window) >= _MOST_IN_WINDOW:
            return False
        if (executor := self.executor) is None:
            return True
        _, unloaded, inline = executor.capacity
        is_loading = len(self._unloaded) >= unloaded or len(self._unloaded_inline) >= inline
        return not (self._window.is_full or is_loading)

    @property
    def is_drained(self) -> bool:
        return self.is_closed or (self.has_all_rows and not self._window)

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
        if found.verdict == "to do":
            self._submit(found, on_text)
            return
        self.progress.count_earlier(is_missing=found.verdict == "still missing")
        if self._gives_finished:
            row.drop_inline_data()
            self._window.add(found, None)
            self.wake()

    def end_input(self, error: BaseException | None = None) -> None:
        """An `error` is raised by `finish`, so that the rows before it are not lost."""
        self._input_error, self.has_all_rows = error, True
        self.wake()

    def take(self) -> Outcome | None:
        """Saves and returns the next outcome, if it is there yet."""
        with self._lock:
            if self.is_closed or (taken := self._window.take()) is None:
                return None
            self.wake()
            found, records = taken
            if records is None:
                assert self._output is not None
                return Outcome(found.row, self._output.records(found), found.position, is_new=False)
            if not self._has_video and any("frame_times" in record for record in records):
                self._declare(has_video=True)
            if self._output:
                self._output.add(found, [self._encode(record) for record in records])
        outcome = Outcome(found.row, records, found.position)
        self.progress.count(outcome.failure)
        return outcome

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
            try:
                row = next(source)
            except Exception as error:
                self.end_input(None if isinstance(error, StopIteration) else error)
                return True
            if row is not None:
                self.add(row)
            return row is not None

        most = self.job.run.max_errors
        while not self.is_drained:
            if (outcome := self.step(feed)) is not None:
                yield outcome
                if most is not None and outcome.failure and self.progress.failed.total() > most:
                    last = outcome.failure["error"]
                    raise VlmbatchError(f"More rows failed than --max-errors {most} allows. The last: {last}")

    def finish(self) -> None:
        """Completes the output of a run that is drained, or raises what ended its input."""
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

    def _open_output(self) -> None:
        job, dataset, options = self.job, self._dataset, self.job.output

        def wanted(recorded: Record | None) -> Settings:
            self.job = replace(job, task=job.task.continuing(recorded))
            return self.job.settings()

        def used_cells(row: Row) -> Record:
            return self.job.task.used_cells(row)

        if job.run.dry_run:
            Output.check(options, wanted)
            return
        # Taken first, as a manifest may change while it is read.
        self._manifests = Output.manifests_digest(job.run, job.input, job.task)
        has_work = self._gives_finished or options.overwrite or options.retry_errors or options.prune
        if options.output and dataset is not None and not (has_work or dataset.streamed):
            asked = wanted, dataset, used_cells, Selection(job.run), self._manifests
            if last := Output.unchanged(options.output, *asked):
                self.progress.finished_before = last.rows - last.missing
                self.progress.still_missing, self.progress.absent = last.missing, last.absent
                self.has_all_rows = True
                return
        checks_records = type(job.task).is_finished is not Task.is_finished
        is_finished = (
            (lambda row, records: self.job.task.is_finished(row, records)) if checks_records else None
        )
        self._output = Output(options, wanted, dataset, used_cells, is_finished)
        self.fields = self._output.fields

    def _submit(self, found: Lookup, on_text: OnText | None) -> None:
        row, position = found.row, found.position
        if self.executor is None:
            self.start(self._expects_video(row))
        if (executor := self.executor) is None:  # closed meanwhile
            return
        self._unloaded.add(position)
        if any(media.data is not None for media in row.media):
            self._unloaded_inline.add(position)
        future = executor.submit(row, on_text, partial(self._loaded, position))
        self._window.add(found, future)
        future.add_done_callback(self.wake)
        if self.is_closed:  # meanwhile
            self._window.close()

    def _expects_video(self, first: Row) -> bool:
        """A pipe cannot be scanned, so its first row and the flags must tell."""
        job, is_pipe = self.job, self._dataset is not None and self._dataset.streamed
        is_asked = bool(job.input.media != "image" or job.media.frames or job.media.fps)
        return is_pipe and (is_asked or any(media.kind == "video" for media in first.media))

    def _declare(self, has_video: bool) -> None:
        assert self.executor is not None
        self.fields = [*self.executor.fields, *(VIDEO_FIELDS if has_video else ())]
        self._encode, self._has_video = encoder(self.fields), has_video
        if self._output:
            ran = replace(self.job, task=self.executor.task, model=self.executor.model)
            self._output.declare(ran.settings(), self.fields)

    def _loaded(self, position: int) -> None:
        self._unloaded.discard(position)
        self._unloaded_inline.discard(position)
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

    def _end(self, is_complete: bool) -> None:
        with self._lock:
            was_closed, self.is_closed = self.is_closed, True
            self._open_executor = self.executor = None  # they keep the model from being freed
            self._window.close()
            self.progress.stop()
            self.wake()
            if self._output and not was_closed:
                selection, progress = self._selection, self.progress
                with closing(self._output) as output:
                    if is_complete:
                        ending = selection.described(), selection.is_whole, self._manifests
                        progress.pruned, progress.absent = output.complete(*ending)
                    else:
                        output.suspend(selection.seen)
