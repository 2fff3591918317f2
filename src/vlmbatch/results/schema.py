"""The columns of an output: their order, their names, and their types from run to run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from vlmbatch.results.values import arrow_array, is_list, is_text
from vlmbatch.rows import Outcome, Record

# Every column that vlmbatch can write, in the order in which it writes them.
COLUMNS = (
    *("id", "source", "caption", "label", "score", "scores", "labels", "answers", "data"),
    *("boxes", "width", "height", "embedding", "start", "end", "frame_times", "raw", "logprobs"),
    *("extra", "finish_reason", "prompt_tokens", "output_tokens", "error", "error_kind"),
)
_RANK = {name: rank for rank, name in enumerate(COLUMNS)}


class Layout:
    """The columns of one output: the task's `fields` in their fixed order, then the `carried` ones."""

    def __init__(
        self, fields: Iterable[pa.Field], carried: Iterable[pa.Field] = (), extra: bool = False
    ) -> None:
        always = ["id", "source", "error", "error_kind", *(["extra"] if extra else [])]
        own = {name: pa.field(name, pa.string()) for name in always} | {f.name: f for f in fields}
        columns = sorted(own.values(), key=lambda field: _RANK.get(field.name, len(_RANK)))
        self._own = [field.name for field in columns]
        carried = list(carried)
        self._names = carried_names([field.name for field in carried])
        columns += [field.with_name(self._names[field.name]) for field in carried]
        self.schema = pa.schema(field.with_nullable(True) for field in columns)

    def flatten(
        self, id: str, source: str | None, records: Iterable[Record], cells: Mapping, extra: str | None
    ) -> Iterator[Record]:
        """The output rows of one input, each with every column."""
        shared = {"id": id, "source": source}
        if "extra" in self._own:
            shared["extra"] = extra
        for own_name, name in self._names.items():
            shared[name] = cells.get(own_name)
        for record in records:
            yield {name: record.get(name) for name in self._own} | shared

    def rows(self, outcome: Outcome) -> Iterator[Record]:
        row = outcome.row
        return self.flatten(row.id, row.source, outcome.records, row.cells, row.extra)

    def table(self, outcomes: Iterable[Outcome]) -> pa.Table:
        return to_table([row for outcome in outcomes for row in self.rows(outcome)], self.schema)


def to_table(rows: Sequence[Record], schema: pa.Schema) -> pa.Table:
    columns = [arrow_array([row.get(field.name) for row in rows], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def carried_names(names: Sequence[str]) -> dict[str, str]:
    """What each manifest column is called in the output. One of ours takes `input_` until it is free."""
    taken = {*COLUMNS, *names}
    renamed = {}
    for name in names:
        new = name
        if name in _RANK:
            while new in taken:
                new = f"input_{new}"
            taken.add(new)
        renamed[name] = new
    return renamed


def merge_fields(*groups: Iterable[pa.Field]) -> list[pa.Field]:
    """The fields of all groups, in order of first appearance, each wide enough for all its values."""
    merged: dict[str, pa.Field] = {}
    for group in groups:
        for field in group:
            known = merged.setdefault(field.name, field)
            merged[field.name] = known.with_type(_widen(known.type, field.type)).with_nullable(True)
    return list(merged.values())


def _widen(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    types = pa.types
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if is_text(a) and is_text(b):
        return a
    if is_list(a) and is_list(b):
        return pa.list_(_widen(a.value_type, b.value_type))
    if types.is_struct(a) and types.is_struct(b):
        return pa.struct(merge_fields(a, b))
    if all(types.is_integer(t) or types.is_floating(t) for t in (a, b)):
        if types.is_floating(a) or types.is_floating(b):
            return pa.float64()
        return pa.decimal128(20) if pa.uint64() in (a, b) else pa.int64()
    if any(test(a) and test(b) for test in (types.is_timestamp, types.is_decimal, types.is_duration)):
        try:
            pair = [pa.schema({"": a}), pa.schema({"": b})]
            return pa.unify_schemas(pair, promote_options="permissive").field(0).type
        except pa.ArrowException:
            pass  # such as two time zones
    return pa.string()
