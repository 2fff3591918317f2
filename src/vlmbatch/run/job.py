"""All that a run is asked to do, and the rows that it takes from its inputs."""

import hashlib
import heapq
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

from vlmbatch.errors import UsageError, option_name
from vlmbatch.files import file_id
from vlmbatch.inputs import Dataset
from vlmbatch.options import InputOptions, MediaOptions, ModelOptions, OutputOptions, RunOptions
from vlmbatch.rows import Record, Row
from vlmbatch.store.settings import Settings
from vlmbatch.tasks.base import Task
from vlmbatch.tasks.workflow import JobStep, Workflow


@dataclass(frozen=True, slots=True)
class Job:
    task: Task | Workflow
    model: ModelOptions = field(default_factory=ModelOptions)
    media: MediaOptions = field(default_factory=MediaOptions)
    input: InputOptions = field(default_factory=InputOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    run: RunOptions = field(default_factory=RunOptions)

    @classmethod
    def of(cls, task: Task | Workflow, values: Mapping[str, Any]) -> Self:
        """Sorts the values of options into their groups."""
        groups = ModelOptions, MediaOptions, InputOptions, OutputOptions, RunOptions
        job = cls(task, *(cast(Any, group.pick(values)) for group in groups))
        if job.run.sample is None and not any(getattr(step.task, "temperature", 0) for step in job.steps):
            job.run.refuse_unused("seed", why=f"without {option_name('temperature')} or a sample")
        return job

    @property
    def steps(self) -> Sequence[JobStep]:
        return self.task.steps if isinstance(self.task, Workflow) else [JobStep(None, self.task, self.model)]

    def with_steps(self, steps: Sequence[JobStep]) -> Self:
        if isinstance(self.task, Workflow):
            return replace(self, task=Workflow(tuple(steps)))
        return replace(self, task=steps[0].task, model=steps[0].model)

    def settings(self) -> Settings:
        settings = Settings.of(self.task.name, self.model, self.task, self.media, self.input, self.run)
        return settings.with_remarks({"truth_column": self.task.truth_column})

    def check_paths(self, dataset: Dataset) -> None:
        """A run must not write what it, or the next one, would read."""
        if (output := self.output.output) is not None:
            tasks = (step.task for step in self.steps)
            values = (getattr(task, one.name) for task in tasks for one in task.declared() if one.is_path)
            read = {file_id(value) for value in values if isinstance(value, str | Path)}
            if dataset.covers(output) or file_id(output) in read:
                raise UsageError(f"The output {output} is also an input; name another file.")
        for folder in self.task.folders_written:
            if dataset.covers(folder / "drawn.jpg"):
                raise UsageError(
                    f"The images drawn in {folder} would become inputs; name a folder outside them."
                )


def shard_of(id: str, shards: int) -> int:
    """Goes by the id alone, so a row stays in its shard as others come and go. Never change this rule."""
    return int.from_bytes(hashlib.sha256(id.encode("utf-8", "surrogatepass")).digest()[:8]) % shards


class Selection:
    """Applies `--sample`, then `--limit`, then `--shard`."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._ids = hashlib.sha256()
        self._is_sampled = False
        self.seen = 0  # rows of all shards

    @property
    def is_whole(self) -> bool:
        """Whether no row was left out by `--sample` or `--limit`."""
        return not self._is_sampled and self.seen != self._options.limit

    def limited(self, rows: Iterable[Row]) -> Iterator[Row]:
        sample, limit = self._options.sample, self._options.limit
        return islice(
            rows if sample is None else self._sample(rows, sample), limit and min(limit, sys.maxsize)
        )

    def place(self, row: Row) -> int | None:
        """Gives the next row its position among the rows of all shards, or None if it is another shard's."""
        self.seen += 1
        if (shard := self._options.shard) is not None:
            self._ids.update(row.id.encode("utf-8", "surrogatepass") + b"\0")
            if shard_of(row.id, shard.of) != shard.number:
                return None
        return self.seen - 1

    def most(self, count: int | None) -> int | None:
        """How many of `count` inputs all shards take together."""
        bounds = (count, self._options.sample, self._options.limit)
        return min((bound for bound in bounds if bound is not None), default=None)

    def expected(self, count: int | None) -> int | None:
        """How many rows it gives from `count` inputs. A shard's share is an estimate."""
        most, shard = self.most(count), self._options.shard
        return most and -(-most // (shard.of if shard else 1))

    def described(self) -> Record:
        """By this, `merge` tells that all shards saw the same inputs."""
        return {"count": self.seen} | ({"ids": self._ids.hexdigest()} if self._options.shard else {})

    def _sample(self, rows: Iterable[Row], size: int) -> Iterator[Row]:
        """Keeps input order. It draws one row more than `size`, to know whether any was left out."""
        rng = random.Random(self._options.seed)
        drawn = heapq.nsmallest(size + 1, enumerate(rows), key=lambda _: rng.random())
        self._is_sampled = len(drawn) > size
        yield from (row for _, row in sorted(drawn[:size], key=lambda pair: pair[0]))
