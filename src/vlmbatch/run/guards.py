"""What stops a run, or keeps a row from being saved: too many errors, and a model that fails on every row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.redaction import redacted
from vlmbatch.rows import Media, Outcome, Record, Row
from vlmbatch.run.executors import Executor

FAULTS_IN_A_ROW = 10
FAULTS = ("model", "out_of_memory")
_TEST_IMAGE = np.arange(64 * 64 * 3).reshape(64, 64, 3).astype(np.uint8)


class ModelHealth:
    """Holds back the saving of rows that failed in the model, until the model has shown that it works."""

    def __init__(self) -> None:
        self.held: list[Callable[[], object]] = []
        self._good: Row | None = None
        self._failed: Row | None = None
        self._has_good_step = False

    def holds(self, outcome: Outcome, save: Callable[[], object]) -> bool:
        """Tells whether it keeps `save` for later. A good row releases those before it."""
        row, records = outcome.row, outcome.records
        if row.error is None and all(record["error_kind"] in FAULTS for record in records):
            self.held.append(save)
            self._failed = row
            results = (result.record for result in outcome.parts[0].results.values() if result.record)
            self._has_good_step = any(not record.get("error_kind") for record in results)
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
            self._good or self._failed, id="test image", source=None, origin="", media=media, earlier=()
        )
        record = executor.plan.columns.record(executor.submit(row).result()[0])
        if record["error_kind"] in FAULTS and self.held:
            raise VlmbatchError(
                "The model fails on every row, even on a test image, so the run stops and leaves them "
                f"to do. {record['error']}"
            )

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()


class ErrorLimit:
    """`--max-errors`. Rows that failed in an earlier run do not count."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0

    @property
    def is_passed(self) -> bool:
        return self._count > self._most

    def count(self, failure: Record) -> VlmbatchError | None:
        """Returns the error that stops the run, for the failure that is one too many."""
        self._count += 1
        said = f"More rows failed than --max-errors {self._most} allows. The last: {failure['error']}"
        return VlmbatchError(redacted(said)) if self.is_passed else None
