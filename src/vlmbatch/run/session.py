"""A loaded model, with the threads that feed it. Any number of tasks may run on it at once."""

import concurrent.futures.thread  # noqa: F401  (its exit hook must be registered before ours, to run after)
import json
import logging
import threading
import weakref
from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, Self

from vlmbatch import machine
from vlmbatch.engine.engine import Engine
from vlmbatch.engine.service import Service
from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Outcome, Row
from vlmbatch.run.executors import Capacity
from vlmbatch.run.job import Job
from vlmbatch.run.loop import Run
from vlmbatch.run.pipeline import Pipeline, Pools
from vlmbatch.tasks.base import Note, Task

_WINDOW = 4  # times the rows in the engine: how far the others may run ahead of a slow row
_DOWNLOADS = 16
_PREPARED_TASKS = 16


class Session:
    def __init__(self, options: ModelOptions, borrowed: tuple[Any, Any] | None = None) -> None:
        """`borrowed` is a model and processor from `mlx_vlm.load`, which are left as they are."""
        from vlmbatch.models import loading

        checkpoint = loading.Checkpoint.borrow(*borrowed) if borrowed else None

        @contextmanager
        def open_engine() -> Iterator[Engine]:
            with loading.load(options, checkpoint) as model:
                self.options, self.prompter, self.notes = model.options, model.prompter, model.notes
                yield model.engine

        self.service = Service(open_engine)
        self._prepared: OrderedDict[str, object] = OrderedDict()
        self._pools: dict[int | None, Pools] = {}
        self._loaders: dict[MediaOptions, MediaLoader] = {}
        self._pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        self._lock, self._preparing = threading.Lock(), threading.Lock()
        self.is_closed = False
        _SESSIONS.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.service.close()
        with self._lock:
            self.is_closed = True
            for pipeline in self._pipelines:
                pipeline.abort(VlmbatchError("The model is closed."))
            for loader in self._loaders.values():
                loader.close()
            for pool in (pool for pools in self._pools.values() for pool in pools.values()):
                pool.shutdown(wait=False, cancel_futures=True)

    def pipeline(self, task: Task, media: MediaOptions) -> Pipeline:
        """The local executor for a task. This may block, as a new task can have work to do first."""
        fields, prepared, plan = (
            task.fields(self.prompter),
            self._prepare(task),
            self.service.engine.scheduler.plan,
        )
        workers = min(32, max(2, machine.cores())) if media.workers is None else media.workers
        downloads = media.workers or _DOWNLOADS
        unloaded = 2 * max(workers, downloads)
        rows = 1 if plan.rows == 1 and not workers else _WINDOW * plan.rows + unloaded
        with self._lock:
            if self.is_closed:
                raise VlmbatchError("The model is closed.")
            if media not in self._loaders:
                self._loaders[media] = MediaLoader(media, plan.decode_bytes)
            if media.workers not in self._pools:
                # Finishing has its own threads, as loaders wait while the engine has enough in hand.
                sizes = {"load": workers, "fetch": downloads, "finish": workers} if workers else {}
                self._pools[media.workers] = {name: ThreadPoolExecutor(n, name) for name, n in sizes.items()}
            pipeline = Pipeline(
                service=self.service,
                prompter=self.prompter,
                model=self.options,
                task=task,
                prepared=prepared,
                fields=fields,
                capacity=Capacity(rows, unloaded, max(1, 2 * workers)),
                loader=self._loaders[media],
                pools=self._pools[media.workers],
                splits_video=media.segment is not None,
            )
            self._pipelines.add(pipeline)
        return pipeline

    def run(self, task: Task, rows: Iterable[Row], media: MediaOptions) -> Generator[Outcome]:
        """Runs rows without an output. Closing the generator cancels those in flight."""
        with closing(Run(Job(task, self.options, media))) as run:
            run.open(None, lambda _: self.pipeline(task, media))
            yield from run.outcomes(rows)
            run.finish()

    def task_notes(self, task: Task) -> list[Note]:
        """Gives the notes that were logged as the task was prepared, for another process's log."""
        return task.notes(self._prepare(task))

    def _prepare(self, task: Task) -> object:
        key = json.dumps([task.name, task.settings()], default=str)
        with self._preparing:
            if key not in self._prepared:
                self._prepared[key] = self._run_preparation(task)
            self._prepared.move_to_end(key)
            if len(self._prepared) > _PREPARED_TASKS:
                self._prepared.popitem(last=False)
            return self._prepared[key]

    def _run_preparation(self, task: Task) -> object:
        steps = task.prepare(self.prompter)
        try:
            request = next(steps)
            while True:
                request = steps.send(self.service.submit(request).result())
        except StopIteration as end:
            for note in task.notes(end.value):
                logging.getLogger("vlmbatch").log(*note)
            return end.value
        except RowError as error:
            raise VlmbatchError(f"The {task.name} task cannot start. {error.message}") from error


def _close_all() -> None:
    for session in list(_SESSIONS):
        session.close()


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()
# Python lets thread pools finish their queues before it runs `atexit`, which for us can take minutes.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
