"""Several tasks over each row, into one table."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import pyarrow as pa

from vlmbatch.errors import TRANSIENT_ERRORS, UsageError
from vlmbatch.options import ModelOptions
from vlmbatch.options.declare import Options
from vlmbatch.results.schema import COLUMNS, OPTIONAL_COLUMNS
from vlmbatch.rows import Record, Row
from vlmbatch.tasks.base import Task

_PART_COLUMNS = ("start", "end", "frame_times", "page", "pages_left_out")  # which all steps share
_TASK_COLUMNS = (*COLUMNS, *OPTIONAL_COLUMNS)
_RESERVED = {"id", "source", "error", "error_kind", "extra", "corrected", "original", *_PART_COLUMNS}


@dataclass(frozen=True)
class JobStep:
    """A task and its model. The one step of a plain run has no name, and its columns keep their own."""

    name: str | None
    task: Task
    model: ModelOptions
    recorded: Record = field(default_factory=dict)  # its settings in the output that it continues

    @cached_property
    def main_column(self) -> str:
        """The task's column that takes the step's name. The answer to a lone question is plain text."""
        settings = self.task.settings()
        if self.task.name == "ask":
            return (
                "data" if settings["schema"] else "answer" if len(settings["questions"]) == 1 else "answers"
            )
        if self.task.name == "classify":
            return "labels" if settings["multi_label"] else "label"
        return {"caption": "caption", "localize": "boxes", "embed": "embedding"}[self.task.name]

    def column_name(self, name: str) -> str:
        if self.name is None or name in _PART_COLUMNS:
            return name
        return self.name if name == self.main_column else f"{self.name}_{name}"

    def fields(self, own: list[pa.Field]) -> list[pa.Field]:
        """Gives the task's columns as the table has them, the main one first."""
        if self.name is None:
            return own
        texts = [*(["answer"] if self.main_column == "answer" else []), "error", "error_kind"]
        fields = [*own, *(pa.field(name, pa.string()) for name in texts)]
        fields.sort(key=lambda one: one.name != self.main_column)
        return [one.with_name(self.column_name(one.name)) for one in fields]

    def table_record(self, record: Record, row: Row) -> Record:
        """Gives the task's record as the table has it."""
        if self.name is None:
            return record
        if self.main_column == "answer" and record.get("answers"):
            record = record | {"answer": record["answers"][0]["answer"]}
        named = {self.column_name(name): value for name, value in record.items()}
        return named | {f"{self.name}:cells": self._cells_digest(row)}

    def own_record(self, record: Record) -> Record:
        """Takes the task's record back out of the table's."""
        own = {name: record[key] for name in _TASK_COLUMNS if (key := self.column_name(name)) in record}
        return {name: record.get(name) for name in ("error", "error_kind")} | own

    def has_run(self, record: Record, row: Row) -> bool:
        """Whether a stored record has this step's outcome, for the cells that the row has now."""
        return self.name is not None and record.get(f"{self.name}:cells") == self._cells_digest(row)

    def _cells_digest(self, row: Row) -> str:
        cells = json.dumps(self.task.used_cells(row), sort_keys=True, default=str)
        return hashlib.blake2b(cells.encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Workflow(Options):
    """Stands in a job where a task would. A row is known by its media alone, and each step by its cells."""

    steps: tuple[JobStep, ...]
    name: ClassVar[str] = "run"
    truth_column: ClassVar[None] = None
    checks_records: ClassVar[bool] = True

    def __post_init__(self) -> None:
        owners = dict.fromkeys(_RESERVED, "every table")
        for step in self.steps:
            names = {
                step.column_name(name)
                for name in (*_TASK_COLUMNS, step.main_column)
                if name not in _PART_COLUMNS
            }
            for name in sorted(names & owners.keys()):
                raise UsageError(
                    f"The step {step.name!r} needs another name, as {owners[name]} has a column {name}."
                )
            owners |= dict.fromkeys(names, f"the step {step.name!r}")

    @property
    def step_names(self) -> list[str]:
        return [str(step.name) for step in self.steps]

    @property
    def folders_written(self) -> tuple[Path, ...]:
        return tuple(folder for step in self.steps for folder in step.task.folders_written)

    @property
    def depends_on_id(self) -> bool:
        return any(step.task.depends_on_id for step in self.steps)

    def settings(self) -> Record:
        own = ({"task": step.task.name} | step.model.settings() | step.task.settings() for step in self.steps)
        return {"steps": dict(zip(self.step_names, own, strict=True))}

    def with_columns(self, names: Collection[str]) -> Self:
        return replace(
            self, steps=tuple(replace(one, task=one.task.with_columns(names)) for one in self.steps)
        )

    def continuing(self, recorded: Record | None) -> Self:
        """Lets each step go on with what the output recorded of it."""
        steps = []
        for step in self.steps:
            own = (recorded or {}).get("steps", {}).get(step.name)
            own = own if own and own["task"] == step.task.name else None
            steps.append(JobStep(step.name, step.task.continuing(own), step.model, own or {}))
        return replace(self, steps=tuple(steps))

    def check_columns(self, names: Iterable[str]) -> None:
        names = list(names)
        for step in self.steps:
            step.task.check_columns(names)

    def used_cells(self, row: Row) -> Record:
        return {}

    def is_finished(self, row: Row, records: list[Record]) -> bool:
        # A row that could not even be opened has an error, and no step's outcome.
        opened = [record for record in records if any(key.endswith(":cells") for key in record)]
        return all(step.has_run(record, row) for record in opened for step in self.steps)


def row_status(steps: Sequence[JobStep], record: Record) -> Record:
    """A row has failed if any step has. It is tried again if any step would be."""
    failed = [(step.name, own) for step in steps if (own := step.own_record(record))["error_kind"]]
    if not failed:
        return {"error": None, "error_kind": None}
    name, worst = max(failed, key=lambda pair: pair[1]["error_kind"] in TRANSIENT_ERRORS)
    is_common = [own["error"] for _, own in failed] == [worst["error"]] * len(steps)
    return {
        "error": worst["error"] if is_common else f"Step {name}: {worst['error']}",
        "error_kind": worst["error_kind"],
    }
