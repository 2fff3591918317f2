"""All that a run is asked to do. A plain command is a job of one step."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, cast

from vlmbatch.errors import UsageError, option_name
from vlmbatch.files import file_id
from vlmbatch.inputs import Dataset
from vlmbatch.options import InputOptions, MediaOptions, ModelOptions, OutputOptions, RunOptions
from vlmbatch.options.run import NoModel, RedoOptions
from vlmbatch.options.servers import KEY_VARIABLE, key_variable_of, origin
from vlmbatch.results.crops import CropsKind
from vlmbatch.results.steps import StepColumns
from vlmbatch.store.settings import Settings, StepSettings
from vlmbatch.tasks.base import Task


@dataclass(frozen=True)
class Step:
    """A task and its model. The one step of a plain command has no name."""

    task: Task
    model: ModelOptions = field(default_factory=ModelOptions)
    name: str = ""
    when: str | None = None  # the condition under which it runs
    otherwise: str | None = None  # the step whose result it takes where it does not
    crops: str | None = None  # the step on each of whose boxes it runs

    def __post_init__(self) -> None:
        if not self.task.uses_model:
            object.__setattr__(self, "model", NoModel())

    @property
    def columns(self) -> StepColumns:
        kind = self.task.kind(is_named=bool(self.name))
        return StepColumns(self.name, CropsKind(kind) if self.crops else kind, self.otherwise, {}, self.crops)

    def settings(self) -> StepSettings:
        choice = {"when": self.when, "otherwise": self.otherwise, "truth_column": self.task.truth_column}
        choice["crops"] = self.crops
        return StepSettings.of(self.model, self.task, self.task.name, result=self.columns.kind.name, **choice)


@dataclass(frozen=True, slots=True)
class Job:
    steps: tuple[Step, ...]
    media: MediaOptions = field(default_factory=MediaOptions)
    input: InputOptions = field(default_factory=InputOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    run: RunOptions = field(default_factory=RunOptions)
    model: ModelOptions = field(default_factory=ModelOptions)  # the run's own, from which the steps' follow
    redo: tuple[str, ...] = ()  # the steps whose stored results are dropped
    implied: tuple[str, ...] = ()  # the input's settings that a task has chosen, and an output's own beat

    @classmethod
    def of(cls, steps: Task | Sequence[Step], values: Mapping[str, Any]) -> Self:
        """Sorts the values of options into their groups. A task alone becomes the one step."""
        groups = MediaOptions, InputOptions, OutputOptions, RunOptions, ModelOptions
        media, reading, output, run, model = (cast(Any, group.pick(values)) for group in groups)
        steps = (Step(steps, model),) if isinstance(steps, Task) else tuple(steps)
        takes_pages = any(step.task.takes_pages and not step.crops for step in steps)
        implied = ("pages",) * (takes_pages and not reading.pages)
        reading = replace(reading, pages=True) if implied else reading
        steps = _placed(steps, model)
        if run.sample is None and not any(getattr(step.task, "temperature", 0) for step in steps):
            run.refuse_unused("seed", why=f"without {option_name('temperature')} or a sample")
        redo = RedoOptions.pick(values)
        if output.output is None or output.overwrite:
            why = (
                f"with {option_name('overwrite')}" if output.overwrite else f"without {option_name('output')}"
            )
            redo.refuse_unused("redo", why=why)
        return cls(steps, media, reading, output, run, model, redo.redo, implied)

    @property
    def name(self) -> str:
        """The command that runs it."""
        return "run" if self.steps[0].name else self.steps[0].task.name

    def with_columns(self, names: Collection[str]) -> Self:
        """Gives the job as an output records it for inputs with these columns."""
        return replace(
            self, steps=tuple(replace(step, task=step.task.with_columns(names)) for step in self.steps)
        )

    def settings(self) -> Settings:
        shared = self.media.settings() | self.input.settings() | self.run.settings()
        defaults = {step.name: step.task.default_settings() for step in self.steps}
        return Settings(shared, {step.name: step.settings() for step in self.steps}, defaults, self.implied)

    def check_paths(self, dataset: Dataset) -> None:
        """A run must not write what it, or the next one, would read."""
        tasks = [step.task for step in self.steps]
        if (output := self.output.output) is not None:
            values = (getattr(task, one.name) for task in tasks for one in task.declared() if one.is_path)
            paths = [str(value) for value in values if isinstance(value, str | Path)]
            read = {file_id(one) for path in paths for one in (path, path.rpartition("#")[0] or path)}
            if dataset.covers(output) or file_id(output) in read:
                raise UsageError(f"The output {output} is also an input; name another file.")
        for folder in (folder for task in tasks for folder in task.folders_written):
            if dataset.covers(folder / "drawn.jpg"):
                raise UsageError(
                    f"The images drawn in {folder} would become inputs; name a folder outside them."
                )


def _placed(steps: tuple[Step, ...], own: ModelOptions) -> tuple[Step, ...]:
    """Settles which steps run on a server, and which of those servers the key is for.

    That is the run's `own`, or else the job's only one. A step's own variable beats both.
    """
    models = []
    for step in steps:
        try:
            models.append(step.model.for_task(step.task.why_local))
        except UsageError as error:
            raise UsageError(f"Step {step.name}: {error}" if step.name else str(error)) from error
    origins = {origin(model.server) for model in models if model.server}
    if not (own.server and origin(own.server) in origins) and any(step.task.uses_model for step in steps):
        own.refuse_unused(
            "server", why=f"here, as no step has a model on it; name one with {option_name('model')}"
        )
    if not origins:
        own.refuse_unused("server_timeout", why=f"without {option_name('server')}")
    owners = {origin(own.server)} if own.server else origins

    def keyed(step: Step, model: ModelOptions) -> ModelOptions:
        if not model.server:
            return model
        variable = key_variable_of(step.name)
        is_owner = owners == {origin(model.server)} and variable not in os.environ
        return replace(model, key_variable=KEY_VARIABLE if is_owner else variable)

    return tuple(replace(step, model=keyed(step, one)) for step, one in zip(steps, models, strict=True))
