"""A run as the command line shows it: results on stdout, progress and a summary on stderr, an exit code."""

import logging
import signal
import sys
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, redirect_stdout, suppress
from typing import TYPE_CHECKING, TextIO

from vlmbatch.cli.command import set_quiet
from vlmbatch.cli.display import ProgressDisplay
from vlmbatch.cli.signals import Signals, kept_awake
from vlmbatch.errors import UsageError
from vlmbatch.inputs import Dataset, open_inputs
from vlmbatch.inputs.redaction import redacted
from vlmbatch.options.servers import shown
from vlmbatch.results.stream import ReaderGone, RowWriter
from vlmbatch.results.terminal import counted
from vlmbatch.rows import Outcome, find_column
from vlmbatch.run.executors import DryRun, Executor
from vlmbatch.run.job import Job
from vlmbatch.run.loop import Run
from vlmbatch.run.plan import Plan
from vlmbatch.run.progress import doubt_command
from vlmbatch.store.editing import publish_inputs
from vlmbatch.tasks.accuracy import Accuracy

if TYPE_CHECKING:
    from vlmbatch.run.session import Session, Sessions

log = logging.getLogger("vlmbatch")

SOME_ROWS_FAILED = 3
_ERRORS_SHOWN = 10


def run_job(job: Job, sessions: "Sessions | None" = None) -> int:
    """Returns the exit code, or raises a VlmbatchError. With `sessions`, it is one step of a command."""
    stdout = sys.stdout
    set_quiet(job.run.quiet)
    if job.output.output is None and stdout is None:
        raise UsageError("stdout is closed; name an output with -o.")
    # Whatever a library prints must not land among the results.
    with Signals() as signals, redirect_stdout(sys.stderr), suppress(KeyboardInterrupt), ExitStack() as stack:
        stack.enter_context(kept_awake())
        publish_inputs(job.run.inputs)
        dataset = stack.enter_context(open_inputs(job.run.inputs, job.input, no_remote=job.media.no_remote))
        code = _Console(job, dataset, signals, stack, sessions).show_run(
            None if job.output.output else stdout
        )
        if signals.received is None:
            return code
    return 128 + (signals.received or signal.SIGINT)


def open_sessions() -> "Sessions":
    from vlmbatch.run.session import Sessions

    return Sessions(_log_model)


def _log_model(session: "Session") -> None:
    for line in (session.describe(), *session.notes):
        log.info(line)


def _worth_a_look(rows: int) -> str:
    return f"{counted(rows, 'row is', 'rows are')} worth a look"


class _Console:
    def __init__(
        self, job: Job, dataset: Dataset, signals: Signals, stack: ExitStack, sessions: "Sessions | None"
    ) -> None:
        self._sessions = sessions
        self._job, self._dataset, self._signals, self._stack = job, dataset, signals, stack
        judged = (step for step in job.steps if step.task.truth_column and not job.run.dry_run)
        self._judged = [(step, Accuracy(step.task.settings().get("labels") or ())) for step in judged]
        self._run = Run(job, gives_finished=bool(self._judged), is_command=True)
        self._display = ProgressDisplay(self._run.progress)
        self._notes_shown = self._failures = self._doubtful = 0
        self._take_tokens: Callable[[], Counter[str]] = Counter

    def show_run(self, stdout: TextIO | None) -> int:
        run, progress = self._run, self._run.progress
        self._show_notes()  # they may say why a column is missing
        self._check_truth_column()
        run.open(self._dataset, self._open_executor)
        try:
            try:
                with closing(self._display):
                    self._show_outcomes(stdout)
            finally:
                self._signals.saving = True
            run.finish()
        except ReaderGone:
            return 0
        except KeyboardInterrupt:
            run.suspend()
            self._summarise("Interrupted")
            raise
        except Exception:
            if progress.done and not run.is_closed:
                run.close()
                self._summarise("Stopped")
            raise
        finally:
            run.close()
        for step, accuracy in self._judged:
            for line in [*([f"Step {step.name}:"] if step.name else []), *accuracy.lines()]:
                log.warning(line)  # asked for, so --quiet leaves it
        self._summarise("Done" if progress.done or progress.failures else "Nothing to do")
        return SOME_ROWS_FAILED if progress.failures or progress.unjudged else 0

    def _check_truth_column(self) -> None:
        names = self._dataset.names
        for name in (step.task.truth_column for step in self._job.steps):
            if name is not None and find_column(names, name) is None and self._dataset.count() != 0:
                has = f"it has {', '.join(names)}" if names else "that needs a manifest"
                raise UsageError(f"The input has no column {name!r} for --truth-column; {has}.")

    def _open_executor(self, plan: Plan, needed: Collection[str]) -> Executor:
        job, stack = plan.job, self._stack
        executor: Executor
        needs_model = any(
            one.task.uses_model and not one.model.server for one in job.steps if one.name in needed
        )
        if needs_model and not (job.run.dry_run or self._sessions):
            log.info("Loading the model.")  # before its imports, which take seconds
        for address in sorted({shown(step.model.server) for step in job.steps if step.model.server}):
            if job.run.dry_run:
                log.warning(f"Without --dry-run, the pictures would go to {address}.")
            elif job.run.quiet and "quiet" in job.run.inherited:  # perhaps from the file that names it
                log.warning(f"The pictures go to {address}.")
        if job.run.dry_run:
            executor = stack.enter_context(closing(DryRun(plan)))
        elif job.run.ray is not None:
            from vlmbatch.run.ray_cluster import prepare_import

            prepare_import(job.run.ray)
            from vlmbatch.run.ray import RayExecutor

            executor = on_ray = stack.enter_context(closing(RayExecutor(job.run.ray, plan, needed)))
            self._take_tokens = on_ray.take_tokens
        elif self._sessions:
            executor = self._sessions.pipeline(plan, needed)
        else:
            sessions = open_sessions()
            # Closing waits for the model's step, which can take many seconds.
            stack.callback(lambda: None if self._signals.received else sessions.close())
            executor, self._take_tokens = sessions.pipeline(plan, needed), sessions.take_tokens
        self._display.open(has_total=not self._dataset.streamed or bool(job.run.limit or job.run.sample))
        return executor

    def _show_outcomes(self, stdout: TextIO | None) -> None:
        self._show_notes()
        steps = self._run.plan.columns
        writer = stdout and RowWriter(stdout, self._dataset.schema, self._dataset.streamed, steps)
        for outcome in self._run.outcomes(self._dataset):
            if writer:
                with self._display.hidden():
                    writer.write(outcome, self._run.columns.fields)
                self._doubtful = writer.doubtful
            elif outcome.is_new and outcome.failure:
                self._show_failure(outcome)
            for step, accuracy in self._judged:
                truth, main = outcome.row.cell(step.task.truth_column or ""), step.columns.kind.main
                for record in (steps.shown(part)[step.name] for part in outcome.parts):
                    if main in record and not record.get("error"):
                        accuracy.add(truth, record[main])

    def _show_failure(self, outcome: Outcome) -> None:
        assert outcome.failure is not None
        self._failures += 1
        failed, is_dry = self._failures, self._job.run.dry_run
        if failed <= _ERRORS_SHOWN or is_dry:
            log.log(
                logging.WARNING if is_dry else logging.INFO,
                redacted(f"{outcome.row.id} failed: {outcome.failure['error']}"),
            )
        elif failed == _ERRORS_SHOWN + 1:
            log.info("Further failures are only counted here; the output has them all.")

    def _show_notes(self) -> None:
        for note in self._dataset.notes[self._notes_shown :]:
            log.info(note)
            self._notes_shown += 1

    def _summarise(self, ending: str) -> None:
        job, progress, output = self._job, self._run.progress, self._job.output.output
        self._show_notes()
        parts = progress.summary("checked" if job.run.dry_run else "run", output, job.output.prune)
        line = f"{ending}: {', '.join(parts)}." if parts else f"{ending}."
        if tokens := self._take_tokens():
            line += f" Used {tokens['prompt']:,} prompt tokens and {tokens['output']:,} output tokens."
        if left_out := self._dataset.left_out():
            line += f" Left out: {', '.join(left_out)}."
        if output is not None and not (job.run.dry_run or self._sessions) and output.exists():
            line += f" Results are in {output}."
            if ending == "Interrupted":
                flag = "--overwrite" if job.output.overwrite else job.redo and "--redo"
                line += f" Run it again{f' without {flag}' if flag else ''} to go on."
            elif progress.tally and progress.tally.doubtful:
                line += f" {_worth_a_look(progress.tally.doubtful)}: `{doubt_command(output)}`."
        elif self._doubtful:
            line += f" {_worth_a_look(self._doubtful)}; with -o FILE, a report can show just those."
        is_news = (
            progress.failures
            or ending == "Interrupted"
            or (progress.tally and progress.tally.newly_set_aside)
        )
        log.log(logging.WARNING if is_news else logging.INFO, line)
