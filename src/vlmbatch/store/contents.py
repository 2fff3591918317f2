"""A journal as its users see it: the model's results, with the corrections that hold."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from vlmbatch.inputs.values import merge_fields
from vlmbatch.results.doubt import Doubt
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.steps import CORRECTION_FIELDS
from vlmbatch.rows import Part, Record
from vlmbatch.store import corrections
from vlmbatch.store.journal import PAGE, Journal, StoredInput, read_schema

Entry = tuple[StoredInput, list[Part]]


class Standing(NamedTuple):
    """How an output stands."""

    failed_inputs: Counter[str]  # by the kind of each one's first error
    failed_rows: Counter[str]
    corrected: int  # corrections that hold
    set_aside: int


class Contents:
    """It has the corrections of the moment when it was made. The journal must have settings."""

    def __init__(self, journal: Journal, keys: Iterable[int] | None = None) -> None:
        """With `keys`, it knows the corrections of only those inputs."""
        assert journal.notes.settings is not None
        self._journal, self.settings = journal, journal.notes.settings
        self.columns = self.settings.columns
        self._holding = corrections.holding(journal, keys)

    def schema(self, is_widest: bool = False) -> ResultSchema:
        """The manifest's columns are in the order of the first inputs that have them.

        The widest schema reads no row, and also has the columns that rows once had, or get by a correction.
        """
        notes = self._journal.notes
        used = list(range(len(notes.columns)))
        if len(used) > 1 and not is_widest:
            pages = (self._journal.inputs(keys) for keys in self._pages())
            used = list(dict.fromkeys(stored.columns for page in pages for stored in page))
        carried = [notes.columns[number] for number in used] if notes.columns else []
        fields = self.columns.fields(notes.own_fields())
        fields += CORRECTION_FIELDS if is_widest or self._journal.last_correction() else []
        schemas: list[pa.Schema] = [read_schema(text) for text, _ in carried]
        return ResultSchema(fields, merge_fields(*schemas), extra=any(extra for _, extra in carried))

    def entries(
        self, keys: list[int], as_arrays: bool = False, numbers: Iterable[int] | None = None
    ) -> list[Entry]:
        parts = self._journal.parts(keys, as_arrays, numbers)
        for key in parts if self._holding else ():
            for part in parts[key]:
                values = {one.step: one.value for one in self._holding.get((key, part.number), ())}
                part.corrections = {step: value for step, value in values.items() if value is not None}
        return [(stored, parts.get(stored.key, [])) for stored in self._journal.inputs(keys)]

    def __iter__(self) -> Iterator[Entry]:
        """Gives every input in the output's order."""
        return (entry for keys in self._pages() for entry in self.entries(keys))

    def chunks(self, schema: ResultSchema, as_arrays: bool = False) -> Iterator[list[Record]]:
        """Gives the output's rows, a few at a time. `as_arrays` makes their vectors numpy's."""
        return (self.rows(self.entries(keys, as_arrays), schema) for keys in self._pages())

    def rows(self, entries: list[Entry], schema: ResultSchema) -> list[Record]:
        """Gives a row for each part."""
        flatten, record, rows = schema.flatten, self.columns.record, []
        carried = json.loads(f"[{','.join([stored.cells or '[{},null]' for stored, _ in entries])}]")
        for (stored, parts), (cells, extra) in zip(entries, carried, strict=True):
            rows += flatten(stored.id, stored.source, map(record, parts), cells, extra)
        return rows

    def standing(self) -> Standing:
        inputs, rows = Counter[str](), Counter[str]()
        corrected = {key for key, _ in self._holding}
        for key, errors in self._journal.query(
            "SELECT key, errors FROM inputs WHERE errors != '' AND NOT is_retired"
        ):
            kinds = errors.split(",")
            if key in corrected:
                records = (self.columns.record(part) for _, parts in self.entries([key]) for part in parts)
                kinds = [record["error_kind"] for record in records if record["error_kind"]]
            inputs.update(kinds[:1])
            rows.update(kinds)
        reasons = [one.reason for one in corrections.read(self._journal) if one.value is not None]
        return Standing(inputs, rows, reasons.count(None), len(reasons) - reasons.count(None))

    def count_doubtful(self) -> int:
        """Of the rows in the file. They were counted as it was written, unless by an earlier release."""
        if not (written := self._journal.notes.outputs) or "doubtful" in written[-1]:
            return written[-1]["doubtful"] if written else 0
        schema = self.schema()
        doubt = Doubt(self.columns, schema.schema.names)
        return sum(map(doubt.holds, chain.from_iterable(self.chunks(schema, as_arrays=True))))

    def count_rows(self) -> int:
        parts = "SELECT DISTINCT input, part FROM results JOIN inputs ON key = input WHERE NOT is_retired"
        return self._journal.query(f"SELECT count(*) FROM ({parts})")[0][0]

    def _pages(self) -> Iterator[list[int]]:
        return (self._order[start : start + PAGE].tolist() for start in range(0, len(self._order), PAGE))

    @cached_property
    def _order(self) -> np.ndarray:
        """It is read once, so that two passes give the same rows while a run adds others."""
        return self._journal.order()
