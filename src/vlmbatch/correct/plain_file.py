"""Corrects a result without a journal, such as saved stdout or that of `duplicates`, by writing it again."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from vlmbatch import files
from vlmbatch.correct.targets import TargetRow
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.redaction import redacted
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results import formats
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.steps import CORRECTION_FIELDS, our_columns
from vlmbatch.results.values import json_line
from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.lock import OutputBusy, OutputLock
from vlmbatch.store.reader import ResultFile, open_results


class PlainFile:
    """The part of each of its targets has the number of the row."""

    def __init__(self, results: ResultFile) -> None:
        self._results, self.steps = results, results.steps
        if [step.name for step in self.steps.steps].count("") > 1:
            raise VlmbatchError(f"{results.path} joins the results of several runs; correct each run's own.")
        self._has_groups = any(step.kind.form == "group" for step in self.steps.steps)
        ours = our_columns(results.schema.names)
        self.fields = [one for one in results.schema if one.name in ours]
        self._carried = [one for one in results.schema if one.name not in ours]
        self.carried = [one.name for one in self._carried]

    def targets(self) -> Iterator[TargetRow]:
        return (self.target(number, row) for number, row in enumerate(self._results.rows()))

    def target(self, number: int, row: Record) -> TargetRow:
        part = self.steps.part({name: row[name] for name in row if name not in self.carried}, number)
        return TargetRow(str(row["id"]), row.get("source"), part, self.steps)

    def write(self, targets: Iterable[TargetRow]) -> dict[int, Record]:
        """Returns the rows that have changed, by their numbers."""
        results, changed = self._results, {one.part.number: one for one in targets}
        fields = merge_fields(self.fields, CORRECTION_FIELDS)
        columns, written = ResultSchema(fields, self._carried), self._with_keepers(changed)
        schema = pa.schema([*fields, *self._carried]) if self._has_groups else columns.schema
        names = schema.names

        def rows() -> Iterator[Record]:
            for number, row in enumerate(results.rows()):
                row = written.get(number, row)
                record = {one.name: row[one.name] for one in self.fields}
                if number in changed:
                    record |= {"corrected": False, "original": None} | changed[number].record
                (row,) = columns.flatten(row["id"], row.get("source"), [record], row, row.get("extra"))
                row = {name: row[name] for name in names} if self._has_groups else row
                if number in changed:
                    written[number] = row
                yield row

        path = Path(os.path.realpath(results.path))
        made = path.stat().st_mtime_ns
        with files.replacing(path) as draft:
            if formats.is_parquet(results.path):
                about = {"format": journal.FORMAT, "settings": results.settings}
                formats.write_parquet(draft, formats.in_chunks(rows(), lambda _: 4096), schema, about)
            else:
                draft.writelines(map(json_line, rows()))
            if self._has_groups:  # only their time tells which files have changed since they were compared
                draft.flush()
                os.utime(draft.fileno(), ns=(made, made + 1000))
        results.schema = schema
        return written

    def _with_keepers(self, changed: dict[int, TargetRow]) -> dict[int, Record]:
        """Leaves each group one keeper, which stands first. Returns its rows by their new numbers."""
        groups: dict[object, list[tuple[int, Record]]] = defaultdict(list)
        touched = {one.record["group"] for one in changed.values()} if self._has_groups else set()
        for number, row in enumerate(self._results.rows() if touched else ()):
            if row["group"] in touched:
                groups[row["group"]].append((number, row))
        moved = {}
        for members in groups.values():
            targets = [changed.get(number) or self.target(number, row) for number, row in members]
            at = _choose_keeper(targets, [row["keep"] for _, row in members])
            order = list(range(len(members)))
            order[0], order[at] = at, 0
            for (number, _), origin in zip(members, order, strict=True):
                moved[number], changed[number] = members[origin][1], targets[origin]
        return moved


def _choose_keeper(targets: list[TargetRow], were_kept: list[bool]) -> int:
    """Withdraws the corrections that the keeper makes needless, and returns its place."""
    kept = [at for at, one in enumerate(targets) if one.record["keep"]]
    chosen = [at for at in kept if not were_kept[at]] or kept
    if not chosen and any(one.before and not one.part.corrections for one in targets):
        chosen = [at for at, one in enumerate(targets) if one.model["keep"]]
        for at in chosen:
            targets[at].part.corrections = {}
    if len(chosen) != 1:
        raise VlmbatchError(
            f"The group of {redacted(targets[0].id)} needs one file to keep, not {len(chosen)}."
        )
    for at, one in enumerate(targets):
        if at != chosen[0]:
            one.part.corrections = {"": {"keep": False}} if one.model["keep"] else {}
    return chosen[0]


@contextmanager
def turn_at(results: Path) -> Iterator[None]:
    """Waits for another `correct`. A run that has taken the output over makes a journal."""
    open_results(results)
    while True:
        try:
            lock = OutputLock(results)
            break
        except OutputBusy:
            if journal.path_for(results).exists():
                raise
    try:
        yield
    finally:
        lock.release()
