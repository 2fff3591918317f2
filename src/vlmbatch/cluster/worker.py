"""The Ray actor that holds one copy of the model."""

import threading
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Record, Row
from vlmbatch.tasks.base import Task


class Worker:
    """It loads on first use, and so again after a restart; a failure to load then reaches the caller."""

    def __init__(self, load: Callable[[ModelOptions], Any]) -> None:
        self._load = load
        self._session: Any = None
        self._loading = threading.Lock()

    def ping(self) -> None:
        pass

    def open(self, options: ModelOptions) -> tuple[ModelOptions, list[str]]:
        with self._loading:
            self._session = self._session or self._load(options)
        return self._session.options, self._session.notes

    def fields(self, options: ModelOptions, task: Task, media: MediaOptions, video: bool) -> list[pa.Field]:
        self.open(options)
        return list(self._session.fields(task, media, video))

    def run(
        self, options: ModelOptions, task: Task, media: MediaOptions, rows: list[Row]
    ) -> list[list[Record]]:
        self.open(options)
        return [outcome.records for outcome in self._session.run(task, rows, media)]
