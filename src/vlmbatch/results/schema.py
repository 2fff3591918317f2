"""The columns of an output: their order, their names, and their types from run to run."""

from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from vlmbatch.results.values import arrow_array
from vlmbatch.rows import Record

_STEPS = "*"  # the place of all other columns, in their own order
# Users rely on this order. A new kind needs no entry, which would rename manifests' columns in every output.
_ORDER = (
    *("query", "id", "source", "page", "group", "caption", "label", "score", "scores", "labels", "answers"),
    *("data", "confidence", "boxes", "width", "height", "embedding", "start", "end", "frame_times", "raw"),
    *(
        "logprobs",
        "extra",
        "finish_reason",
        "prompt_tokens",
        "output_tokens",
        _STEPS,
        "corrected",
        "original",
    ),
    *("error", "error_kind"),
)
# A manifest's column may have one of these names, unless the output has our column of that name.
OPTIONAL_COLUMNS = ("query", "page", "group", "confidence", "corrected", "original")
# The names that are ours in every output.
COLUMNS = tuple(name for name in _ORDER if name not in (_STEPS, *OPTIONAL_COLUMNS))
YIELDED = "data_confidence"  # our `confidence`, where the manifest has a column of that name
VIDEO_FIELDS = list(
    pa.schema({"start": pa.float64(), "end": pa.float64(), "frame_times": pa.list_(pa.float64())})
)
BOX_FIELDS = ("label", "x1", "y1", "x2", "y2", "score", "time")
BOXES = pa.list_(pa.struct({name: pa.string() if name == "label" else pa.float64() for name in BOX_FIELDS}))
_RANK = {name: rank for rank, name in enumerate(_ORDER)}
_RANK |= dict.fromkeys(("text", "lines"), _RANK["caption"])


class ResultSchema:
    """The columns of one output: the task's `fields` in their fixed order, then the `carried` ones."""

    def __init__(
        self, fields: Iterable[pa.Field], carried: Iterable[pa.Field] = (), extra: bool = False
    ) -> None:
        always = ["id", "source", "error", "error_kind", *(["extra"] if extra else [])]
        own = {name: pa.field(name, pa.string()) for name in always} | {f.name: f for f in fields}
        columns = sorted(own.values(), key=lambda field: _RANK.get(field.name, _RANK[_STEPS]))
        carried = list(carried)
        # Manifests had a `confidence` column under --schema before we did, so theirs keeps the name.
        names = [field.name for field in carried]
        self._yields = "confidence" in own and "confidence" in names and "error_kind" not in names
        if self._yields:
            columns[columns.index(own["confidence"])] = own["confidence"].with_name(YIELDED)
        self._blank: Record = {field.name: False if field.name == "corrected" else None for field in columns}
        self._names = carried_names(names, self._blank)
        self.carried = list(self._names.values())
        columns += [field.with_name(self._names[field.name]) for field in carried]
        self._answers = [field.name for field in own.values() if has_confidences(field.type)]
        self.schema = pa.schema(field.with_nullable(True) for field in columns)

    def flatten(
        self, id: str, source: str | None, records: Iterable[Record], cells: Mapping, extra: str | None
    ) -> list[Record]:
        """Returns the output rows of one input, each with every column."""
        shared = {"id": id, "source": source}
        if "extra" in self._blank:
            shared["extra"] = extra
        for own_name, name in self._names.items():
            shared[name] = cells.get(own_name)
        blank, rows = self._blank, []
        for record in records:
            row = blank | record
            if self._yields:
                row[YIELDED] = row.pop("confidence", None)
            for name in self._answers:  # those of an earlier release have none
                if row[name] and any("confidence" not in one for one in row[name]):
                    row[name] = [one | {"confidence": one.get("confidence")} for one in row[name]]
            if len(row) > len(blank):  # a record may hold more than is published
                row = {name: row[name] for name in blank}
            row.update(shared)
            rows.append(row)
        return rows


def has_confidences(kind: pa.DataType) -> bool:
    """Tells whether a column is a list of answers that have them, which those of older outputs do not."""
    names = getattr(getattr(kind, "value_type", None), "names", ())
    return {"question", "answer", "finish_reason", "confidence"} <= {*names}


def to_table(rows: Sequence[Record], schema: pa.Schema) -> pa.Table:
    columns = [arrow_array([row.get(field.name) for row in rows], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def carried_names(names: Sequence[str], own: Iterable[str] = ()) -> dict[str, str]:
    """Names each manifest column in an output that has our columns `own`. A clash takes `input_`."""
    # An earlier result's corrections must not pass for this one's.
    ours = {*COLUMNS, *own, *(("corrected", "original") if "error_kind" in names else ())}
    taken = {*ours, *names}
    renamed = {}
    for name in names:
        new = name
        if name in ours:
            while new in taken:
                new = f"input_{new}"
            taken.add(new)
        renamed[name] = new
    return renamed
