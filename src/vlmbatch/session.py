"""A loaded model, on which tasks run. The Python API and the command line both go through it."""

import json
import threading
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self

import pyarrow as pa

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.service import Service
from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.models.resolve import resolve, settle
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.pipeline import Pipeline
from vlmbatch.pulling import pulled_apart, pulled_here
from vlmbatch.rows import Outcome, Row
from vlmbatch.tasks.base import Task

_VIDEO_FIELDS = [("start", pa.float64()), ("end", pa.float64()), ("frame_times", pa.list_(pa.float64()))]
_WINDOW = 4  # times the rows in the engine: how far the others may run ahead of a slow row
_PREPARED_TASKS = 16


class Session:
    def __init__(self, options: ModelOptions, loaded: tuple[Any, Any] | None = None) -> None:
        """`loaded` is a model and processor from `mlx_vlm.load`, which are left as they are."""
        from vlmbatch.models.checkpoint import Checkpoint
        from vlmbatch.models.loading import load

        borrowed = Checkpoint.borrow(*loaded) if loaded else None
        self.options = settle(options, vars(borrowed.model.config)) if borrowed else resolve(options)

        @contextmanager
        def open_engine() -> Iterator[Engine]:
            with load(self.options, borrowed) as model:
                self.prompter, self.notes = model.prompter, model.notes
                yield model.engine

        self.service = Service(open_engine)
        self._prepared: OrderedDict[str, Any] = OrderedDict()
        self._preparing = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.service.close()

    def fields(self, task: Task, media: MediaOptions, video: bool) -> list[pa.Field]:
        times = [pa.field(*field) for field in _VIDEO_FIELDS] if video or media.segment else []
        return [*task.fields(self.prompter), *times]

    def pipeline(self, task: Task, media: MediaOptions) -> Pipeline:
        """For rows that come one by one. It is the caller's to close."""
        return Pipeline(self.service, self.prompter, task, self._prepare(task), media)

    def run(
        self, task: Task, rows: Iterable[Row], media: MediaOptions, pull_here: bool = False
    ) -> Generator[Outcome]:
        """In input order. Closing the generator cancels the rows in flight."""
        with closing(self.pipeline(task, media)) as pipeline:
            most_rows = self.service.engine.scheduler.plan.rows
            window = 1 if most_rows == 1 and not pipeline.workers else _WINDOW * most_rows + pipeline.ahead
            yield from (pulled_here if pull_here or not pipeline.workers else pulled_apart)(
                pipeline, rows, window
            )

    def _prepare(self, task: Task) -> Any:
        key = json.dumps([task.name, task.settings()], default=str)
        with self._preparing:
            if key not in self._prepared:
                self._prepared[key] = self._complete(task)
            self._prepared.move_to_end(key)
            if len(self._prepared) > _PREPARED_TASKS:
                self._prepared.popitem(last=False)
            return self._prepared[key]

    def _complete(self, task: Task) -> Any:
        steps = task.prepare(self.prompter)
        try:
            request = next(steps)
            while True:
                request = steps.send(self.service.submit(request).result())
        except StopIteration as end:
            return end.value
        except RowError as error:
            raise VlmbatchError(f"The {task.name} task cannot start. {error.message}") from error
