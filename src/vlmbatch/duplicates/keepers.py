"""Keeps the keepers that a person chose, when a new result takes the place of an earlier one."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.values import json_text
from vlmbatch.results.steps import CORRECTION_FIELDS
from vlmbatch.results.terminal import counted
from vlmbatch.rows import Record
from vlmbatch.store import open_results
from vlmbatch.store.publish import free_name

log = logging.getLogger("vlmbatch")

_FILE_COLUMNS = ("source", "page", "start", "width", "height", "bytes")


def with_chosen_keepers(table: pa.Table, output: Path) -> pa.Table:
    """A choice holds while its group has no file that the person did not see, as that may be a better one."""
    if not (choices := _choices(output)):
        return table
    rows, lost = [], 0
    for group in _groups(row | {"corrected": False, "original": None} for row in table.to_pylist()):
        chosen = [at for at, row in enumerate(group) if _file(row) in choices]
        if len(chosen) == 1 and choices[_file(group[at := chosen[0]])] >= set(map(_file, group)):
            for row in (group[0], group[at]):
                row |= {"corrected": True, "original": json_text({"keep": row is group[0]})}
                row["keep"] = row is group[at]
            group[0], group[at] = group[at], group[0]
        else:
            lost += len(chosen)
        rows += group
    if lost:
        shutil.copy2(output, kept := free_name(output, "edited"))
        log.warning(
            f"Your choice of a keeper no longer holds in {counted(lost, 'group')} with new or changed files. "
            f"The earlier result is kept as {kept}."
        )
    return pa.Table.from_pylist(rows, pa.schema([*table.schema, *CORRECTION_FIELDS]))


def _choices(output: Path) -> dict[tuple[object, ...], set[tuple[object, ...]]]:
    """Gives the files of each chosen keeper's group. The output may be absent, or anything at all."""
    with suppress(VlmbatchError):
        if {"group", "keep", "corrected"} <= {*(earlier := open_results(output)).schema.names}:
            chosen = ((row, group) for group in _groups(earlier.rows()) for row in group if row["keep"])
            return {_file(row): set(map(_file, group)) for row, group in chosen if row["corrected"]}
    return {}


def _groups(rows: Iterable[Record]) -> Iterable[list[Record]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["group"]].append(row)
    return groups.values()


def _file(row: Record) -> tuple[object, ...]:
    return tuple(map(row.get, _FILE_COLUMNS))
