"""Telling rows that the model fails on from a model that fails on every row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vlmbatch.errors import VlmbatchError
from vlmbatch.rows import Media, Record, Row
from vlmbatch.run.executors import Executor

FAULTS_IN_A_ROW = 10
_FAULTS = ("model", "out_of_memory")
_TEST_IMAGE = np.arange(64 * 64 * 3).reshape(64, 64, 3).astype(np.uint8)


class ModelHealth:
    """Holds back the saving of rows that failed in the model, until the model has shown that it works."""

    def __init__(self) -> None:
        self.held: list[Callable[[], object]] = []
        self._good: Row | None = None
        self._failed: Row | None = None
        self._has_good_step = False

    def holds(self, row: Row, records: list[Record], save: Callable[[], object]) -> bool:
        """Tells whether it keeps `save` for later. A good row releases those before it."""
        if row.error is None and all(record["error_kind"] in _FAULTS for record in records):
            self.held.append(save)
            self._failed = row
            self._has_good_step = any(
                key.endswith("_error_kind") and not records[0][key] for key in records[0]
            )
            return True
        if any(record["error_kind"] is None for record in records):
            self._good = row
            self.release()
        return False

    def check(self, executor: Executor) -> None:
        """Runs a plain image in the place of a row's media, and raises if the model fails on that too."""
        if self._failed is None or len(self.held) < (FAULTS_IN_A_ROW if self._has_good_step else 2):
            return  # too few to blame the model, or to give up their other steps' results for
        media = (Media("image", data=_TEST_IMAGE),)
        row = replace(
            self._good or self._failed, id="test image", source=None, origin="", media=media, earlier=None
        )
        (record, *_) = executor.submit(row, None, lambda: None).result()
        if record["error_kind"] in _FAULTS and self.held:
            raise VlmbatchError(
                "The model fails on every row, even on a test image, so the run stops and leaves them "
                f"to do. {record['error']}"
            )

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()
