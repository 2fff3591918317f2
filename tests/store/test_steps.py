"""What the store offers to a task of several steps, and to one that follows what its output recorded."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pytest

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs import open_inputs
from vlmbatch.results.schema import ResultSchema
from vlmbatch.run.executors import Capacity
from vlmbatch.run.job import Job
from vlmbatch.run.loop import Run
from vlmbatch.store import read_status
from vlmbatch.tasks.base import Task


@dataclass(frozen=True)
class Stepped(Task):
    name, columns, work = "run", None, None
    steps: dict = field(default_factory=dict)
    version: int = 2

    def settings(self):
        return {"steps": self.steps, "version": self.version}

    def continuing(self, recorded):
        return replace(self, version=recorded["version"]) if recorded else self

    def is_finished(self, row, records):
        return self.steps.keys() <= records[0].keys()


class StepExecutor:
    capacity = Capacity(4, 4, 4)

    def __init__(self, job, ran):
        steps = {name: step | {"model": step["model"] or "default"} for name, step in job.task.steps.items()}
        self.task, self.model, self._ran = replace(job.task, steps=steps), job.model, ran
        self.fields = [pa.field(name, pa.string()) for name in steps]

    def submit(self, row, on_text, on_loaded):
        on_loaded()
        record = dict(row.earlier[0]) if row.earlier else row.status(None) | {"unpublished": 1}
        for name in [name for name in self.task.steps if name not in record]:
            record[name] = f"v{self.task.version}"
            self._ran.append((row.id, name))
        (future := Future()).set_result([record])
        return future


def run(output, version=2, **steps):
    task = Stepped({name: {"task": "caption", "model": None} | more for name, more in steps.items()}, version)
    job, ran = Job.of(task, {"inputs": "photos", "output": output}), []
    with open_inputs(["photos"], job.input) as dataset, closing(Run(job)) as running:
        running.open(dataset, lambda job: StepExecutor(job, ran))
        list(running.outcomes(dataset))
        running.finish()
    return ran


def test_an_added_step_runs_alone_and_is_recorded(desk, out):
    desk.photos(1)
    assert run(out, title={}) == [("00.jpg", "title")]
    assert run(out, version=3, title={}, alt={}) == [("00.jpg", "alt")]
    assert run(out, title={"model": "default"}, alt={}) == []
    (row,) = desk.rows(out)
    assert list(row.items())[2:] == [("title", "v2"), ("alt", "v2"), ("error", None), ("error_kind", None)]
    assert read_status(desk.folder / out)["settings"]["steps"]["alt"]["model"] == "default"


def test_a_changed_or_dropped_step_is_refused_by_name(desk, out):
    desk.photos(1)
    run(out, alt={"style": "short"})
    with pytest.raises(VlmbatchError, match='in the step alt, style was "short" and is now "long"'):
        run(out, alt={"style": "long"})
    with pytest.raises(VlmbatchError, match="the step alt is now left out"):
        run(out, title={})


def test_a_manifests_column_yields_its_name_only_to_a_column_that_is_there():
    carried = [pa.field(name, pa.string()) for name in ("page", "group", "alt")]
    assert ResultSchema([], carried).schema.names[-3:] == ["page", "group", "alt"]
    assert ResultSchema(carried[::2], carried).schema.names[-3:] == ["input_page", "group", "input_alt"]


def test_a_steps_correction_outlives_an_added_step(desk, out):
    desk.photos(1)
    run(out, title={})
    desk("correct", out, desk.manifest("fixes.jsonl", [{"id": "00.jpg", "title": "mine"}]))
    assert run(out, title={}, alt={}) == [("00.jpg", "alt")]
    (row,) = desk.rows(out)
    assert (row["title"], row["alt"], row["original"]) == ("mine", "v2", '{"title": "v2"}')
