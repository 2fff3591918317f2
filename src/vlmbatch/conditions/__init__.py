"""A condition on a row's columns: an SQL expression, as SQLite reads it. Cells never become SQL."""

import logging
import re
import sqlite3
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from vlmbatch.conditions import cells
from vlmbatch.conditions.cells import OpenList, SqlValue
from vlmbatch.conditions.syntax import FieldPath, Translation
from vlmbatch.errors import RowError, UsageError, describe, option_name
from vlmbatch.inputs.redaction import redacted
from vlmbatch.rows import find_column

log = logging.getLogger("vlmbatch")

_UNKNOWN = re.compile(r"no such column: (.+)", re.DOTALL)
_FAILURES_SHOWN = 10
_local = threading.local()


class OneBox(NamedTuple):
    column: str
    number: int
    of: int


class Condition:
    """`names` are the columns that it uses, as it spells them. Known `columns` may have dots in theirs.

    `boxes` leads from each column that has an item for each box to the column of those boxes.
    """

    def __init__(
        self, text: str, columns: Collection[str] = (), boxes: Mapping[str, str] = {}, flag: str = "`when`"
    ) -> None:
        self.text, self._flag, self._has_warned, outer = text, flag, False, frozenset[str]()
        while True:
            try:
                translation = Translation(text, outer)
                self._sql = translation.sql
                self._evaluate([None] * len(translation.uses))
                break
            except (sqlite3.Error, ValueError, RecursionError) as error:
                if not (unknown := _UNKNOWN.fullmatch(str(error))) or unknown[1] in outer:
                    cause = re.sub(r'near ""#\d+""', "before a name", describe(error))
                    hint = '; a name with a space goes in "double quotes"' if cause != describe(error) else ""
                    raise UsageError(f"{text!r} is not an SQL condition ({cause}){hint}.") from None
                outer |= {unknown[1]}
        self._uses = [use._replace(path=_among(use.path, columns)) for use in translation.uses]
        self.names = list(dict.fromkeys(use.path[0] for use in self._uses))
        self._places = [self.names.index(use.path[0]) for use in self._uses]
        self._boxes = [boxes.get(find_column(boxes, use.path[0]) or "") for use in self._uses]

    def check_fields(self, name: str, kind: pa.DataType | None) -> None:
        """Refuses a field that the column `name`, of this type, cannot have."""
        for path in (use.path for use in self._uses if use.path[0] == name):
            if cause := cells.missing_field(kind, path):
                raise UsageError(f"The condition names {'.'.join(path)}, but {cause}.")

    def holds(self, values: Sequence[Any], row: str = "a row", box: OneBox | None = None) -> bool:
        """Takes a value for each of `names`. Null is not true. With `box`, it tries no other of that list."""
        _local.misfit = None
        try:
            return self._holds_for_any(values, {(box.column, str(box.of)): box.number} if box else {})
        except (sqlite3.Error, ValueError, RecursionError) as error:
            raise RowError(
                "manifest", f"The condition {self.text!r} fails here: {describe(error)}."
            ) from None
        finally:
            if _local.misfit and not self._has_warned:
                self._has_warned = True
                needs = "a number, a date such as 2024-05-01, or yes or no,"
                cause = f"{self._flag} needs {needs} where {row} has {_local.misfit!r:.60}"
                log.warning(redacted(f"{cause}. Such a cell counts as empty."))

    def _holds_for_any(self, values: Sequence[Any], chosen: dict[FieldPath, int]) -> bool:
        """Tries each item of the lists whose fields it names."""
        bound = []
        for use, place, boxes in zip(self._uses, self._places, self._boxes, strict=True):
            if isinstance(value := cells.read(use, values[place], chosen, boxes), OpenList):
                return any(self._holds_for_any(values, chosen | {value.place: n}) for n in range(value.size))
            bound.append(value)
        return self._evaluate(bound)

    def _evaluate(self, bound: list[SqlValue]) -> bool:
        # A CSV file's numbers are text. The cast lets `price = 10` and `price = '10'` both be true of 10.
        columns = "".join(
            f', CAST(? AS {"NUMERIC" if cells.is_number(value) else "TEXT"}) AS "#{number}"'
            for number, value in enumerate(bound)
        )
        query = f"SELECT 1 FROM (SELECT NULL{columns}) WHERE ({self._sql})"
        return _database().execute(query, bound).fetchone() is not None


class RowFilter:
    """`--where`, on rows with these `columns`, whose types are None where they are not known.

    `owner` names the rows for a message. The `columns` that it keeps are those that it uses.
    `derived` are further columns, each worked out from a row's cells.
    """

    def __init__(
        self,
        text: str,
        columns: Mapping[str, pa.DataType | None],
        owner: str,
        derived: Mapping[str, Callable[[Callable[[str], Any]], bool]] | None = None,
        boxes: Mapping[str, str] = {},
    ) -> None:
        self._derived = derived or {}
        columns = {**columns, **dict.fromkeys(self._derived, pa.bool_())}
        self._condition = Condition(text, columns, boxes, flag := option_name("where"))
        self.columns: list[str] = []
        self.failed: set[str] = set()  # the rows that it could not judge
        for name in self._condition.names:
            if (column := find_column(columns, name) or find_column(columns, f"input_{name}")) is None:
                raise UsageError(
                    f"{flag} names {name}, which is no column of {owner}; "
                    f"there are {', '.join(columns)}. Text goes in single quotes."
                )
            self._condition.check_fields(name, columns[column])
            self.columns.append(column)

    def takes(self, cell: Callable[[str], Any], name: str, box: OneBox | None = None) -> bool:
        """`cell` gives a column of the row that is called `name`. One that cannot be judged is left out."""
        try:
            values = [self._derived[one](cell) if one in self._derived else cell(one) for one in self.columns]
            return self._condition.holds(values, name, box)
        except RowError as error:
            if name not in self.failed and len(self.failed) < _FAILURES_SHOWN:
                log.warning(redacted(f"{name} is left out. {error}"))
            self.failed.add(name)
            return False


def _among(path: FieldPath, columns: Collection[str]) -> FieldPath:
    """A sheet has `data.total` as one column, and a result as a field. Either spelling finds both."""
    whole = ".".join(path)
    if find_column(columns, path[0]):
        return path
    if find_column(columns, whole):
        return (whole,)
    return tuple(whole.split(".")) if find_column(columns, whole.partition(".")[0]) else path


def _database() -> sqlite3.Connection:
    if not hasattr(_local, "db"):
        _local.db = db = sqlite3.connect(":memory:")  # which has no tables
        db.create_function("compare", 2, _compare)
        db.create_function("truth", 1, lambda value: _as(cells.truth_in, value))
        db.create_function("regexp", 2, _matches)
    return _local.db


def _compare(one: Any, other: Any) -> int | None:
    """Beside a number, a text is the number that it spells, or else null."""
    if one is None or other is None:
        return None
    are_texts = isinstance(one, str) and isinstance(other, str)
    if are_texts and None in (cells.number_in(one), cells.number_in(other)):
        one, other = _as(cells.in_order, one, other), _as(cells.in_order, other, one)
    else:
        one, other = _as(cells.number_in, one), _as(cells.number_in, other)
    if one is None or other is None:
        return None
    return (one > other) - (one < other)


def _as(read: Callable[..., Any], value: Any, *beside: Any) -> Any:
    if value is not None and (meant := read(value, *beside)) is not None:
        return meant
    _local.misfit = getattr(_local, "misfit", None) or value
    return None


def _matches(pattern: Any, text: Any) -> bool | None:
    compiled = None if pattern is None else re.compile(str(pattern))  # so that a wrong one is refused at once
    return None if compiled is None or text is None else compiled.search(str(text)) is not None
