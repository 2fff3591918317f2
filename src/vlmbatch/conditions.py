"""A condition on a row's columns: an SQL expression, as SQLite reads it. Cells never become SQL."""

import re
import sqlite3
import threading
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from vlmbatch.errors import RowError, UsageError, describe
from vlmbatch.inputs.values import as_text

_QUOTED = re.compile(r"""'(?:[^']|'')*'|"((?:[^"]|"")*)\"""")
_UNKNOWN = re.compile(r"no such column: (.+)", re.DOTALL)
_NUMBER = re.compile(
    r"\s*[-+]?((0|[1-9][0-9]{0,17})(\.[0-9]*)?|\.[0-9]+)\s*"
)  # 007 is a code, and stays text
_local = threading.local()


class Condition:
    """`names` are the columns that it uses, as it spells them."""

    def __init__(self, text: str) -> None:
        self.text = text
        # SQLite would take a misspelt name in double quotes for a string, and say nothing.
        self.names = list(dict.fromkeys(name.replace('""', '"') for name in _QUOTED.findall(text) if name))
        while True:
            try:
                self._evaluate([None] * len(self.names))
                return
            except (sqlite3.Error, ValueError) as error:
                if not (unknown := _UNKNOWN.fullmatch(str(error))) or unknown[1] in self.names:
                    hint = "; a field of a column is `column ->> 'field'`" if unknown else ""
                    raise UsageError(f"{text!r} is not an SQL condition ({describe(error)}){hint}.") from None
                self.names.append(unknown[1])

    def holds(self, values: Sequence[Any]) -> bool:
        """Takes a value for each of `names`. Null is not true."""
        try:
            return self._evaluate(values)
        except (sqlite3.Error, ValueError) as error:
            raise RowError(
                "manifest", f"The condition {self.text!r} fails here: {describe(error)}."
            ) from None

    def _evaluate(self, values: Sequence[Any]) -> bool:
        bound, columns = list(map(_bound, values)), ["NULL"]
        for name, value in zip(self.names, bound, strict=True):
            # A CSV file's numbers are text. The cast lets `price > 9` and `price = '10'` both be true of 10.
            is_number = isinstance(value, int | float) or (value is not None and _NUMBER.fullmatch(value))
            quoted = name.replace('"', '""')
            columns.append(f'CAST(? AS {"NUMERIC" if is_number else "TEXT"}) AS "{quoted}"')
        if not hasattr(_local, "db"):
            _local.db = sqlite3.connect(":memory:")  # which has no tables
        query = f"SELECT 1 FROM (SELECT {', '.join(columns)}) WHERE (\n{self.text}\n)"
        return _local.db.execute(query, bound).fetchone() is not None


def _bound(value: Any) -> int | float | str | None:
    """An empty cell is null, and a list or an object is JSON."""
    if value is None or value != value or (isinstance(value, str) and not value.strip()):
        return None
    if isinstance(value, float | Decimal) or (isinstance(value, int) and abs(value) >= 2**63):
        return float(value)
    return value if isinstance(value, int) else as_text(value)
