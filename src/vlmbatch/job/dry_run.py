"""`--dry-run`: in the model's place, something that only reads each row's media."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import pyarrow as pa

from vlmbatch import machine
from vlmbatch.errors import RowError
from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Outcome, Row
from vlmbatch.tasks.base import Task


class Checker:
    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self.notes: list[str] = []

    def close(self) -> None:
        pass

    def fields(self, task: Task, media: MediaOptions, video: bool) -> list[pa.Field]:
        return []

    def run(self, task: Task, rows: Iterable[Row], media: MediaOptions) -> Generator[Outcome]:
        workers = max(8, machine.cores()) if media.workers is None else max(1, media.workers)
        memory = (self.options.max_memory or machine.memory_limit()) // 2
        checks: deque[Future[Outcome]] = deque()
        pool = ThreadPoolExecutor(workers, "check")
        with closing(MediaLoader(media, memory)) as loader:
            try:
                for row in rows:
                    checks.append(pool.submit(_check, loader, row))
                    while checks and (checks[0].done() or len(checks) > 2 * workers):
                        yield checks.popleft().result()
                yield from (check.result() for check in checks)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)


def _check(loader: MediaLoader, row: Row) -> Outcome:
    try:
        if row.error:
            raise row.error
        for media in row.media:
            loader.check(media)
    except RowError as error:
        message = error.message if row.origin in error.message else f"{row.origin}: {error.message}"
        return Outcome(row, [{"error": message, "error_kind": error.kind}])
    return Outcome(row, [{"error": None, "error_kind": None}])
