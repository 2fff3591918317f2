"""One call of a task method: it feeds Python inputs to the run loop, and turns outcomes into results."""

import logging
import sys
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vlmbatch.api.arrow import schema_of_cells
from vlmbatch.api.inputs import Inputs
from vlmbatch.api.records import CallColumns, Delta, Result, results_from
from vlmbatch.errors import VlmbatchError, keyword_names
from vlmbatch.rows import Outcome, Row
from vlmbatch.run.job import Job
from vlmbatch.run.loop import OpenExecutor, Run


class Call:
    """One reader drives it, and any thread may close it.

    `is_live` says whether the text that the model writes is the text that the result will have.
    """

    def __init__(
        self,
        job: Job,
        inputs: Inputs,
        open_executor: OpenExecutor,
        is_live: bool,
        gives_finished: bool = True,
    ) -> None:
        self.inputs, self.run = inputs, Run(job, gives_finished)
        self.columns: CallColumns | None = None  # once it is open
        self.ready: deque[Result | Delta] = deque()
        self.gives_deltas = self.is_complete = False
        self.reader: int | None = None  # the id of the stream that reads it
        self._open_executor: OpenExecutor | None = open_executor
        self._is_live, self._count = is_live, 0
        self._texts: dict[int, _StreamedText] = {}
        self._bar: Any = None
        self._abort: VlmbatchError | None = None

    def open(self, may_block: bool) -> None:
        """This itself may block. `may_block` says whether `add` may."""
        job, inputs, open_executor = self.run.job, self.inputs, self._open_executor
        if open_executor is None:
            return
        if job.media.workers == 0 and not may_block:
            self.run.job = replace(job, media=replace(job.media, workers=1))
        with keyword_names():
            inputs.open()
            self.run.open(inputs.dataset, open_executor, inputs.names, inputs.carried)
            if job.output.output is None:
                self.run.start()
        for note in inputs.notes:
            logging.getLogger("vlmbatch").warning(note)
        is_piped = inputs.dataset is not None and inputs.dataset.streamed
        self.columns = CallColumns(self.run.columns.fields, inputs.carried, is_piped)
        is_wanted = False if self.gives_deltas and job.output.progress is None else job.output.progress
        self._bar = progress_bar(job.name, inputs, is_wanted)
        if self.run.is_closed:  # meanwhile
            self.close()

    def row_of(self, item: Any) -> Row:
        """Call this on the thread that reads the inputs, to which MLX ties a lazy array."""
        self._count += 1
        return self.inputs.row_of(item, self._count - 1)

    def add(self, row: Row) -> None:
        """May block until the run has started."""
        on_text, index, dataset = None, self._count - 1, self.inputs.dataset
        if self.gives_deltas:
            self._texts[index] = _StreamedText(index, row.id, self._send)
            on_text = self._texts[index].update if self._is_live else None
        columns = None
        if self.run.job.output.output and (dataset is None or row.cells.keys() - dataset.schema.names):
            columns = schema_of_cells(row.cells, self.inputs.carried)
        left_out = self.run.progress.left_out
        with keyword_names():
            self.run.add(row, on_text, columns)
        if self.run.progress.left_out > left_out:
            self._texts.pop(index, None)
            if self._bar is not None:
                self._bar.update()

    def end_input(self, error: BaseException | None = None) -> None:
        try:
            if error is None:
                self.inputs.end(self._count)
        except VlmbatchError as mismatch:
            error = mismatch
        self.run.end_input(error)

    def receive(self, outcome: Outcome | None) -> None:
        if outcome is None or self.columns is None:
            return
        self.columns.fields = self.run.columns.fields
        self.columns.encoder = self.columns.encoder or self._encoder()
        text = self._texts.pop(outcome.position, None)
        for result in results_from(outcome, self.columns, self.run.plan.columns):
            (text.finish if text else self.ready.append)(result)
        if self._bar is not None:
            if outcome.failure:
                self._bar.set_postfix(failed=self.run.progress.failures, refresh=False)
            self._bar.update()

    def finish(self) -> None:
        """Ends a call that has no more results, or raises what ended it early."""
        abort, self._abort = self._abort, None
        if abort:
            raise abort
        if not self.run.is_closed:
            with keyword_names():
                self.run.finish()
            self.is_complete = True
        self.close()

    def close(self, reason: VlmbatchError | None = None) -> None:
        """The reader is told a `reason` when it next reads."""
        if not self.run.is_closed:
            self._abort = reason
        self.run.close()
        self.ready.clear()
        self.inputs.close()
        self._open_executor = None
        if self._bar is not None:
            self._bar.close()

    def _encoder(self) -> dict[str, Any] | None:
        """Gives the settings of the step that fills `embedding`, once its model is known."""
        for step in self.run.plan.job.steps:
            if step.name == "embedding" or (
                not step.name and (step.task.embeddings or step.task.name == "embed")
            ):
                resolved = self.run.columns.resolved.get(step.name)
                model = resolved.model if resolved else step.model
                return step.task.settings() | model.settings() if model.model else None
        return None

    def _send(self, delta: Delta) -> None:
        self.ready.append(delta)
        self.run.wake()


def progress_bar(title: str, inputs: Inputs, is_wanted: bool | None) -> Any:
    """Gives a tqdm bar, or None. By default, only a notebook shows one."""
    if not (is_wanted or (is_wanted is None and _in_notebook() and inputs.count() != 1)):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # it then draws a text bar
        from tqdm.auto import tqdm
    return tqdm(desc=title, total=inputs.count(), unit="row")


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return "marimo" in sys.modules or (ipython is not None and hasattr(ipython.get_ipython(), "kernel"))


class _StreamedText:
    """Turns the engine's "text so far" into deltas that add up to one row's final text."""

    def __init__(self, index: int, id: str, send: Callable[[Delta], None]) -> None:
        self._index, self._id, self._send = index, id, send
        self._sent: dict[int, str] = {}

    def update(self, part: int, text: str) -> None:
        # After a failed step, the engine writes its rows again from the start, and mostly the same.
        if not self._sent.get(part, "").startswith(text):
            self._change(part, text)

    def finish(self, result: Result) -> None:
        for part, text in enumerate(_texts_of(result)):
            if text != self._sent.get(part, ""):
                self._change(part, text)
        end = len(self._sent.get(0, ""))
        self._send(Delta(index=self._index, id=self._id, part=0, offset=end, text="", result=result))
        self._sent = {}  # for the video's next segment

    def _change(self, part: int, text: str) -> None:
        sent = self._sent.get(part, "")
        kept = min(len(sent), len(text))
        while not text.startswith(sent[:kept]):
            kept -= 1
        self._sent[part] = text
        self._send(Delta(index=self._index, id=self._id, part=part, offset=kept, text=text[kept:]))


def _texts_of(result: Result) -> list[str]:
    if result.answers is not None:
        return [one.answer or "" for one in result.answers]
    text = result.raw if result.caption is None else result.caption
    return [] if text is None else [text]
