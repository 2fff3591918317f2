"""Which rows of a result are worth a person's look. The summary, `status` and conditions all ask here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from vlmbatch.results.steps import JobColumns
from vlmbatch.rows import Record, find_column


class Doubt:
    """For published rows that have the columns `names`."""

    def __init__(self, steps: JobColumns, names: Sequence[str]) -> None:
        replaced = {step.otherwise for step in steps.steps}  # by a later step's second opinion
        self._steps = [
            (step, step.published(names))
            for step in steps.steps
            if step.kind.sure_from and step.name not in replaced
        ]
        read = {name for _, found in self._steps for own, name in found.items() if own != "embedding"}
        self.columns = [name for name in names if name in {*read, "corrected", "original"}]  # that it reads
        self.name = _free_name(names)
        self.count = 0  # of the doubtful rows that have passed through `counting`

    def holds(self, row: Record) -> bool:
        """A result that failed is counted as that, and one that a person corrected has had its look."""
        for step, columns in self._steps:
            record = {own: row.get(name) for own, name in columns.items()}
            if not record.get("error_kind") and step.kind.is_doubtful(record) and not step.is_corrected(row):
                return True
        return False

    def holds_of_cells(self, cell: Callable[[str], Any]) -> bool:
        return self.holds({name: cell(name) for name in self.columns})

    def counting(self, chunks: Iterable[list[Record]]) -> Iterator[list[Record]]:
        for rows in chunks:
            self.count += sum(map(self.holds, rows))
            yield rows


def _free_name(names: Sequence[str]) -> str:
    """Gives the name by which a condition tests for doubt. A column that the result has keeps its own."""
    name = "doubtful"
    while find_column(names, name):
        name = f"result_{name}"
    return name
