"""All that a run is asked to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vlmbatch.options import InputOptions, MediaOptions, ModelOptions

if TYPE_CHECKING:
    from vlmbatch.tasks.base import Task


class Shard(NamedTuple):
    number: int
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


@dataclass(frozen=True, slots=True)
class Job:
    task: Task
    inputs: tuple[str, ...] = ()
    output: Path | None = None
    reading: InputOptions = field(default_factory=InputOptions)
    media: MediaOptions = field(default_factory=MediaOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    limit: int | None = None
    sample: int | None = None
    seed: int = 0
    shard: Shard | None = None
    overwrite: bool = False
    retry_errors: bool = False
    prune: bool = False
    max_errors: int | None = None
    dry_run: bool = False
    ray: str | None = None
    ray_workers: int | None = None
    columns_win: bool = False  # as the task was told: a row's own prompt beats the task's
    truth_column: str | None = None
    also_reads: tuple[Path, ...] = ()  # such as a file of questions
    draws_in: tuple[Path, ...] = ()  # folders that the task fills with images
