"""The steps of a run. The model is loaded only once a row turns out to need it."""

import logging
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout, suppress
from itertools import chain
from typing import TextIO

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs import Dataset, open_inputs
from vlmbatch.job import checks
from vlmbatch.job.progress import Progress, Tally, counted
from vlmbatch.job.selection import Selection
from vlmbatch.job.sessions import Runner, open_session
from vlmbatch.job.signals import Signals, kept_awake
from vlmbatch.job.sinks import Saved, Sink, Stdout, Unchanged, wanted_settings
from vlmbatch.job.spec import Job
from vlmbatch.results.stream import ReaderGone
from vlmbatch.results.values import encoder
from vlmbatch.rows import Record, Row
from vlmbatch.store.resume import Entry
from vlmbatch.store.store import Store

log = logging.getLogger("vlmbatch")

SOME_ROWS_FAILED = 3
_ERRORS_SHOWN = 10


def run(job: Job) -> int:
    """Returns the exit code, or raises a VlmbatchError."""
    stdout = sys.stdout
    # Whatever a library prints must not land among the results.
    with Signals() as signals, redirect_stdout(sys.stderr), suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.enter_context(kept_awake())
        dataset = stack.enter_context(open_inputs(job.inputs, job.reading))
        checks.check_paths(job, dataset)
        code = _Run(job, dataset, _open_sink(job, dataset, stdout, stack), stack).go(signals)
        if signals.received is None:
            return code
    return 128 + (signals.received or signal.SIGINT)


def _open_sink(job: Job, dataset: Dataset, stdout: TextIO | None, stack: ExitStack) -> Sink:
    if job.output is None:
        if stdout is None:
            raise UsageError("stdout is closed; name an output with -o.")
        return Stdout(stdout, dataset)
    if job.dry_run:
        checks.check_output(job.output, job)
        return Sink()
    return Unchanged.find(job.output, dataset, job) or Saved(
        stack.enter_context(closing(Store(job.output, wanted_settings(job), job.overwrite))), dataset, job
    )


class _Run:
    def __init__(self, job: Job, dataset: Dataset, sink: Sink, stack: ExitStack) -> None:
        self._job, self._dataset, self._sink, self._stack = job, dataset, sink, stack
        self._selection = Selection(dataset, job)
        self._tally = Tally()
        self._in_flight: deque[Entry] = deque()
        self._truth = checks.Truth(job.truth_column) if job.truth_column and not job.dry_run else None
        self._notes_told = 0
        self._has_rows = self._has_video = False
        # The session reads the inputs on a thread that may outlive the run, as when it waits for stdin.
        self._reading, self._over = threading.Lock(), False

    def go(self, signals: Signals) -> int:
        try:
            try:
                self._work(signals)
            finally:
                signals.saving = True
                with self._reading:
                    self._over = True
        except ReaderGone:
            return 0
        except KeyboardInterrupt:
            self._summarise("Interrupted", self._sink.finish(self._selection, complete=False))
            raise
        except Exception:
            with suppress(VlmbatchError):  # such as the same full disk; the journal has the rows
                self._sink.finish(self._selection, complete=False)
            if self._tally.done:
                self._summarise("Stopped", [])
            raise
        said = self._sink.finish(self._selection, complete=True)
        for line in self._truth.lines() if self._truth else ():
            log.warning(line)  # asked for, so --quiet leaves it
        self._summarise("Done" if self._tally.done or self._tally.failures else "Nothing to do", said)
        return SOME_ROWS_FAILED if self._tally.failures else 0

    def _work(self, signals: Signals) -> None:
        self._tell_notes()
        if isinstance(self._sink, Unchanged):
            self._tally.finished_before, self._tally.still_missing = self._sink.finished, self._sink.missing
            return
        rows = self._rows_to_do()
        if (first := next(rows, None)) is None:
            return
        job = self._job
        session = open_session(job, self._sink.model(job.model))
        self._stack.callback(self._close, session, signals)
        self._declare(session, video=checks.expects_video(job, self._dataset, first))
        progress = Progress(self._tally, self._selection.expected(self._dataset.count()))
        with progress.shown(), closing(session.run(job.task, chain([first], rows), job.media)) as outcomes:
            for outcome in outcomes:
                if not self._has_video and any("frame_times" in record for record in outcome.records):
                    self._declare(session, video=True)
                entry = self._in_flight.popleft()
                self._sink.add(entry, [self._encode(record) for record in outcome.records], progress.aside)
                self._count(entry.row, outcome.records)

    def _close(self, session: Runner, signals: Signals) -> None:
        # Closing waits for the model's step, which can take many seconds. Only Ray would outlive us.
        if signals.received is None or self._job.ray is not None:
            session.close()

    def _rows_to_do(self) -> Iterator[Row]:
        for position, row in self._selection:
            with self._reading:
                if self._over:
                    return
                if not self._has_rows:
                    self._has_rows = True
                    checks.check_columns(self._job, self._dataset.schema.names)
                entry = self._sink.look_up(position, row)
                if entry.verdict != "to do":
                    self._count_earlier(entry)
                    continue
                self._in_flight.append(entry)
            yield row

    def _declare(self, session: Runner, video: bool) -> None:
        fields = session.fields(self._job.task, self._job.media, video)
        self._encode, self._has_video = encoder(fields), video
        self._sink.declare(session.options, fields)

    def _count_earlier(self, entry: Entry) -> None:
        if entry.verdict == "still missing":
            self._tally.still_missing += 1
        else:
            self._tally.finished_before += 1
        if self._truth:
            self._truth.add(entry.row, self._sink.records(entry))

    def _count(self, row: Row, records: list[Record]) -> None:
        job, tally = self._job, self._tally
        tally.done += 1
        if self._truth:
            self._truth.add(row, records)
        if (failure := next((record for record in records if record["error_kind"]), None)) is None:
            return
        tally.failed[failure["error_kind"]] += 1
        failed = tally.failed.total()
        if job.output is not None and (failed <= _ERRORS_SHOWN or job.dry_run):
            log.log(logging.WARNING if job.dry_run else logging.INFO, f"{row.id} failed: {failure['error']}")
        elif job.output is not None and failed == _ERRORS_SHOWN + 1:
            log.info("Further failures are only counted here; the output has them all.")
        if job.max_errors is not None and failed > job.max_errors:
            raise VlmbatchError(
                f"More rows failed than --max-errors {job.max_errors} allows. The last: {failure['error']}"
            )

    def _tell_notes(self) -> None:
        for note in self._dataset.notes[self._notes_told :]:
            log.info(note)
            self._notes_told += 1

    def _summarise(self, ending: str, said: list[str]) -> None:
        job, tally = self._job, self._tally
        self._tell_notes()
        parts = [*tally.describe("checked" if job.dry_run else "run"), *said]
        if self._dataset.passed_over:
            parts.append(f"{counted(self._dataset.passed_over, 'other file')} passed over")
        line = f"{ending}: {', '.join(parts)}." if parts else f"{ending}."
        if job.output is not None and not job.dry_run and job.output.exists():
            line += f" Results are in {job.output}."
            if ending == "Interrupted":
                line += f" Run it again{' without --overwrite' if job.overwrite else ''} to go on."
        log.log(logging.WARNING if tally.failures or ending == "Interrupted" else logging.INFO, line)
