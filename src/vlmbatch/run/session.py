"""Loaded models, with the threads that feed them. Any number of jobs may run on them at once."""

import json
import logging
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

from vlmbatch import machine
from vlmbatch.engine.engine import Engine
from vlmbatch.engine.requests import ResultT
from vlmbatch.engine.service import ModelService, Service
from vlmbatch.errors import RowError, VlmbatchError
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.options import Detail, MediaOptions, ModelOptions
from vlmbatch.options.servers import shown
from vlmbatch.rows import Outcome, Row
from vlmbatch.run.executors import Resolved
from vlmbatch.run.feeder import Feeder
from vlmbatch.run.job import Job, Step
from vlmbatch.run.loop import Run
from vlmbatch.run.pipeline import LoadedStep, Pipeline
from vlmbatch.run.plan import Plan
from vlmbatch.tasks.base import Task, Work

if TYPE_CHECKING:
    from vlmbatch.server.service import ServerService

_PREPARED_TASKS = 16
_EXIT_SECONDS = 2


class Session:
    options: ModelOptions
    prompter: Preprocessor
    service: ModelService
    server: "ServerService | None" = None  # the service, where that is a server's
    _auto_detail: Detail

    def __init__(self, options: ModelOptions, borrowed: tuple[Any, Any] | None = None) -> None:
        """`borrowed` is a model and processor from `mlx_vlm.load`, which are left as they are."""
        self.feeder = Feeder(self._connect(options) if options.server else self._load(options, borrowed))
        self._prepared: OrderedDict[str, object] = OrderedDict()
        self._preparing = threading.Lock()
        self.is_closed = False
        _SESSIONS.add(self)

    def _connect(self, options: ModelOptions) -> int:
        """Gives the bytes that images may take while they are decoded."""
        from vlmbatch.server.service import USUAL_DETAIL, connect

        self.server, self.prompter, self.options = connect(options)
        self.service, self._auto_detail, client = self.server, USUAL_DETAIL, self.server.client
        self.notes = [f"The pictures go to {client.address}.", *client.remarks()]
        return (options.max_memory or machine.memory_limit()) // 4

    def _load(self, options: ModelOptions, borrowed: tuple[Any, Any] | None) -> int | None:
        from vlmbatch.models import loading

        checkpoint = loading.Checkpoint.borrow(*borrowed) if borrowed else None

        @contextmanager
        def open_engine() -> Iterator[Engine]:
            with loading.load(options, checkpoint) as model:
                self.options, self.prompter, self.notes = model.options, model.prompter, model.notes
                self._auto_detail = model.auto_detail
                yield model.engine

        self.service = service = Service(open_engine)
        return service.engine.scheduler.plan.decode_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.service.close()
        self.is_closed = True
        self.feeder.close()

    def describe(self) -> str:
        model = self.options
        if model.server:
            served = f" (served by {model.revision})" if model.revision else ""
            return f"Model: {model.model}{served} on {shown(model.server)}, {model.detail} detail."
        revision = f" (revision {model.revision[:12]})" if model.revision else ""
        adapter = f", adapter {model.adapter}" if model.adapter else ""
        return f"Model: {model.model}{revision}{adapter}, {model.dtype}, {model.detail} detail."

    def load(self, step: Step) -> LoadedStep:
        """This may block, as a new task can have work to do before its first row."""
        if self.server:
            self.server.try_again()
        detail = self._auto_detail if step.model.detail == "auto" else step.model.detail
        model = self.prompter if detail == self.options.detail else self.prompter.with_detail(detail)
        resolved = Resolved(self.options.inheriting(detail=detail), step.task.fields(model))
        return LoadedStep(step.task, resolved, self.service, model, self._prepare(step.task, model, detail))

    def run(self, task: Task, rows: Iterable[Row], media: MediaOptions) -> Generator[Outcome]:
        plan = Plan(Job((step := Step(task, self.options),), media))
        return run_rows(Pipeline(plan, {"": self.load(step)}, self.load, self.feeder), rows)

    def result(self, steps: Work[ResultT], name: str) -> ResultT:
        """Does work that belongs to no row, and that `name` needs before it can start."""
        try:
            request = next(steps)
            while True:
                request = steps.send(self.service.submit(request).result())
        except StopIteration as end:
            return cast(ResultT, end.value)
        except RowError as error:
            raise VlmbatchError(f"{name} cannot start. {error.message}") from error

    def _prepare(self, task: Task, model: Preprocessor, detail: Detail) -> object:
        key = json.dumps([task.name, task.settings(), detail], default=str)
        with self._preparing:
            if key not in self._prepared:
                self._prepared[key] = self._run_preparation(task, model)
            self._prepared.move_to_end(key)
            if len(self._prepared) > _PREPARED_TASKS:
                self._prepared.popitem(last=False)
            return self._prepared[key]

    def _run_preparation(self, task: Task, model: Preprocessor) -> object:
        prepared = self.result(task.prepare(model), f"The {task.name} task")
        for note in task.notes(prepared):
            logging.getLogger("vlmbatch").log(*note)
        return prepared


class Sessions:
    """Loads each model when a job first needs it. `on_load` is told of each."""

    def __init__(self, on_load: Callable[[Session], None], borrowed: tuple[Any, Any] | None = None) -> None:
        self._on_load, self._borrowed = on_load, borrowed
        self.loaded: dict[ModelOptions, Session] = {}
        self._lock, self.is_closed = threading.Lock(), False
        self._feeder = Feeder(machine.memory_limit() // 4)  # for a job that starts without a model
        self._prepared: dict[str, object] = {}  # of the tasks that use no model

    def get(self, options: ModelOptions) -> Session:
        with self._lock:
            if self.is_closed:
                raise VlmbatchError("The model is closed.")
            if options not in self.loaded:
                same = None
                if self.loaded and not self._borrowed:
                    wanted = _weights_of(_resolved(options))
                    same = next(
                        (one for one in self.loaded.values() if _weights_of(one.options) == wanted), None
                    )
                self.loaded[options] = same or Session(options, self._borrowed)
                if same is None:
                    self._on_load(self.loaded[options])
            return self.loaded[options]

    def pipeline(self, plan: Plan, needed: Collection[str] | None = None) -> Pipeline:
        """Loads the models of the `needed` steps, by default all, and the others when a row needs them."""
        steps = [step for step in plan.job.steps if needed is None or step.name in needed]
        loaded = {step.name: self._load(step) for step in steps}
        on_models = [step for step in steps if step.task.uses_model]
        if on_models and len(steps) == len(plan.job.steps):
            _check_detail(plan.job.model, [loaded[step.name] for step in on_models])
        feeder = self.get(self._model_of(on_models[0])).feeder if on_models else self._feeder
        return Pipeline(plan, loaded, self._load, feeder)

    def _load(self, step: Step) -> LoadedStep:
        if not step.task.uses_model:
            resolved = Resolved(step.model, step.task.fields(None))
            return LoadedStep(step.task, resolved, None, None, self._prepare_alone(step.task))
        model = self._model_of(step)
        loaded = self.get(model).load(replace(step, model=model))
        _check_detail(model, [loaded])
        return loaded

    def _prepare_alone(self, task: Task) -> object:
        key = json.dumps([task.name, task.settings()], default=str)
        with self._lock:
            if key not in self._prepared:
                try:
                    next(task.prepare(None))
                except StopIteration as end:
                    self._prepared[key] = end.value
                for note in task.notes(self._prepared[key]):
                    logging.getLogger("vlmbatch").log(*note)
            return self._prepared[key]

    def take_tokens(self) -> Counter[str]:
        """Gives the "prompt" and "output" tokens that servers have counted since the last call."""
        servers = [one.server for one in set(self.loaded.values()) if one.server]
        return sum((server.take_tokens() for server in servers), Counter())

    def _model_of(self, step: Step) -> ModelOptions:
        return step.model if self._borrowed else _model_for(step)

    def close(self) -> None:
        self.is_closed = True
        self._feeder.close()
        with self._lock:
            self._prepared.clear()
            while self.loaded:
                self.loaded.popitem()[1].close()


def run_rows(pipeline: Pipeline, rows: Iterable[Row]) -> Generator[Outcome]:
    """Runs rows without an output. Closing the generator cancels those in flight."""
    job = pipeline.plan.job
    with closing(Run(Job(job.steps, job.media))) as run:
        run.open(None, lambda *_: pipeline)
        yield from run.outcomes(rows)
        run.finish()


def _check_detail(asked: ModelOptions, steps: list[LoadedStep]) -> None:
    """`low` is true of a model that sees one tile whatever it is told."""
    if asked.detail != "low" and all(one.task.sees_one_tile(one.model) for one in steps):
        asked.refuse_unused("detail", why="here, as the model sees each image at one size")


def _resolved(options: ModelOptions) -> ModelOptions:
    if options.server:
        return options
    from vlmbatch.models import loading

    return loading.resolve(options)


def _weights_of(options: ModelOptions) -> dict[str, Any]:
    """Gives the options that need a model of their own. One model serves every detail."""
    return (
        {one.name: getattr(options, one.name) for one in options.declared()}
        | options.settings()
        | {"detail": None}
        | ({"revision": None, "key": options.key_variable} if options.server else {})
    )


def _model_for(step: Step) -> ModelOptions:
    """Says what the default model is for, where the step names none."""
    options, task = step.model, step.task
    if options.detail == "auto" and task.needs_little_detail:
        options = replace(options, detail="low")
    elif options.detail == "auto" and task.needs_all_detail:
        options = options.inheriting(detail="high")
    if options.model or options.server:
        return options
    from vlmbatch.models import devices

    purpose = task.default_model(devices.pick(options.device) == "gpu")
    if options.adapter and purpose in ("dual_encoder", "detector"):  # which take none
        purpose = "generative"
    return replace(options, purpose=purpose)


def _close_all() -> None:
    for session in (sessions := list(_SESSIONS)):
        session.close()
    until = time.monotonic() + _EXIT_SECONDS
    for pool in (pool for session in sessions for pool in session.feeder.pools()):
        pool.join(until)


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()
# Python waits for other threads before it runs `atexit`, and one of them may be waiting for results.
threading._register_atexit(_close_all)  # type: ignore[attr-defined]
