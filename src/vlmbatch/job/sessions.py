"""What a run's rows are given to: the model here, the model on Ray, or only a check."""

import logging
from collections.abc import Generator, Iterable
from typing import Protocol

import pyarrow as pa

from vlmbatch.job.spec import Job
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Outcome, Row
from vlmbatch.tasks.base import Task

log = logging.getLogger("vlmbatch")


class Runner(Protocol):
    options: ModelOptions
    notes: list[str]

    def fields(self, task: Task, media: MediaOptions, video: bool) -> list[pa.Field]: ...

    def run(self, task: Task, rows: Iterable[Row], media: MediaOptions) -> Generator[Outcome]: ...

    def close(self) -> None: ...


def open_session(job: Job, options: ModelOptions) -> Runner:
    if job.dry_run:
        from vlmbatch.job.dry_run import Checker

        return Checker(options)
    from vlmbatch.session import Session

    session: Runner
    if job.ray is None:
        session = Session(options)
    else:
        from vlmbatch.cluster import open_cluster

        session = open_cluster(job.ray, job.ray_workers, Session, options)
    used = session.options
    revision = f" (revision {used.revision[:12]})" if used.revision else ""
    adapter = f", adapter {used.adapter}" if used.adapter else ""
    log.info(f"Model: {used.model}{revision}{adapter}, {used.dtype}, {used.detail} detail.")
    for note in session.notes:
        log.info(note)
    return session
