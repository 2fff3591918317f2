"""The columns of an output: their order, their names, and their types from run to run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa

from vlmbatch.results.values import arrow_array
from vlmbatch.rows import Record

# Every column that vlmbatch can write, in the order in which it writes them.
COLUMNS = (
    *("id", "source", "caption", "label", "score", "scores", "labels", "answers", "data"),
    *("boxes", "width", "height", "embedding", "start", "end", "frame_times", "raw", "logprobs"),
    *("extra", "finish_reason", "prompt_tokens", "output_tokens", "error", "error_kind"),
)
VIDEO_FIELDS = list(
    pa.schema({"start": pa.float64(), "end": pa.float64(), "frame_times": pa.list_(pa.float64())})
)
_RANK = {name: rank for rank, name in enumerate(COLUMNS)}


class ResultSchema:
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
