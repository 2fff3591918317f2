"""What to look for in a row."""

from collections.abc import Iterable
from typing import Any

from vlmbatch.errors import RowError, UsageError
from vlmbatch.rows import Row, column_key
from vlmbatch.tasks.templates import cell_items, cell_text, message, named_cells

_COLUMNS = ("query", "queries")


class Phrases:
    def __init__(self, given: Iterable[str], columns_win: bool) -> None:
        given = [given] if isinstance(given, str) else list(given)
        if not all(isinstance(phrase, str) and phrase.strip() for phrase in given):
            raise UsageError("A phrase to look for must be text, and cannot be empty.")
        self.given = _distinct(given)
        self._reads_column = columns_win or not given

    def check_columns(self, names: Iterable[str]) -> None:
        if not self.given and not any(column_key(name) in _COLUMNS for name in names):
            raise UsageError("Say what to look for: give -q PHRASE, or a manifest with a `query` column.")

    def used_cells(self, row: Row) -> dict[str, Any]:
        if own := self._own(row):
            return {"query": own}
        return named_cells("\n".join(self.given), row)

    def of(self, row: Row) -> list[str]:
        own = self._own(row)
        if any(isinstance(phrase, dict | list | bytes) for phrase in own):
            raise RowError("manifest", "The row's `query` must be a phrase or a list of phrases.")
        phrases = _distinct(own or (message(one, [], named_cells(one, row))[-1] for one in self.given))
        if not phrases:
            raise RowError("manifest", "The row has no phrase to look for: its `query` is empty.")
        return phrases

    def _own(self, row: Row) -> list[Any]:
        for name in _COLUMNS if self._reads_column and row.cells else ():
            if values := [value for value in cell_items(row.cell(name)) if cell_text(value).strip()]:
                return values
        return []


def _distinct(values: Iterable[Any]) -> list[str]:
    texts = (cell_text(value).strip() for value in values)
    return list(dict.fromkeys(filter(None, texts)))
