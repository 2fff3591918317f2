"""A carried value goes to the journal as JSON, and must come back from it unchanged."""

import io
import json
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlmbatch.inputs.values import merge_fields
from vlmbatch.results import formats
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.values import encoder, json_line


def through_parquet(values, was, now=None):
    """Stored under the type `was`, and written under `now`."""
    encode, file = encoder([pa.field("x", was)]), io.BytesIO()
    rows = [json.loads(json.dumps(encode({"x": value}))) for value in values]
    formats.write_parquet(file, [rows], pa.schema({"x": now or was}), {})
    return pq.read_table(file, use_threads=False)["x"].combine_chunks()


@pytest.mark.parametrize(
    ("kind", "value", "as_json"),
    [
        (pa.string(), "007", "007"),
        (pa.uint64(), 2**64 - 1, 2**64 - 1),
        (pa.float32(), 0.5, 0.5),
        (pa.float64(), float("inf"), None),
        (pa.bool_(), False, False),
        (pa.decimal128(30, 10), Decimal("1e-10"), "0.0000000001"),
        (pa.binary(), b"\xff\0", "/wA="),
        (pa.uuid(), uuid.UUID(int=1).bytes, "00000000-0000-0000-0000-000000000001"),
        (pa.date32(), -1, "1969-12-31"),
        (pa.time64("us"), 1, "00:00:00.000001"),
        (pa.timestamp("ms"), -1, "1969-12-31T23:59:59.999"),
        (pa.timestamp("us", "UTC"), 86_400 * 10**6, "1970-01-02T00:00:00Z"),
        (pa.timestamp("ns"), 1, "1970-01-01T00:00:00.000000001"),
        (pa.duration("ms"), -1500, "-PT1.500S"),
        (pa.dictionary(pa.int32(), pa.string()), "cat", "cat"),
        (pa.map_(pa.string(), pa.date32()), [("a", 0)], [["a", "1970-01-01"]]),
        (pa.list_(pa.struct({"b": pa.binary()})), [{"b": b"a"}, None], [{"b": "YQ=="}, None]),
    ],
    ids=str,
)
def test_a_value_keeps_its_type_in_parquet_and_has_a_standard_form_in_jsonl(kind, value, as_json):
    column = pa.array([value, None], kind)
    assert through_parquet([value, None], kind).equals(column)
    assert json.loads(json_line(encoder([pa.field("x", kind)])({"x": value}))) == {"x": as_json}


def test_a_line_is_strict_json_that_no_reader_splits():
    line = json_line({"id": "a\udcff\u2028猫\n", "scores": [float("nan")]})
    assert line.decode() == '{"id": "a\\\\xff\\u2028猫\\n", "scores": [null]}\n'


@pytest.mark.parametrize(
    ("was", "value", "later", "expected"),
    [
        (pa.int8(), 1, pa.int64(), 1),
        (pa.int64(), 1, pa.float32(), 1.0),
        (pa.uint64(), 2**64 - 1, pa.int8(), Decimal(2**64 - 1)),
        (pa.int64(), 7, pa.string(), "7"),
        (pa.list_(pa.int64()), [1], pa.string(), "[1]"),
        (pa.list_(pa.null()), [], pa.list_(pa.string()), []),
        (pa.struct({"a": pa.int64()}), {"a": 1}, pa.struct({"b": pa.string()}), {"a": 1, "b": None}),
        (pa.struct([]), {}, pa.null(), "{}"),
        (pa.timestamp("s", "UTC"), 0, pa.timestamp("s", "Asia/Tokyo"), "1970-01-01T00:00:00Z"),
    ],
    ids=str,
)
def test_a_column_widens_when_a_later_run_brings_another_type(was, value, later, expected):
    (field,) = merge_fields([pa.field("x", was)], [pa.field("x", later)])
    (found,) = through_parquet([value], was, field.type).to_pylist()
    assert (found, type(found)) == (expected, type(expected))


def test_a_carried_column_never_takes_a_name_of_ours_or_of_another():
    cells = {"label": 1, "input_label": 2, "boxes": 3, "Label": 4}
    layout = ResultSchema([pa.field("caption", pa.string())], [pa.field(name, pa.int64()) for name in cells])
    (row,) = layout.flatten("a", None, [{"caption": "text"}], cells, None)
    assert list(row) == layout.schema.names
    assert list(row.items())[5:] == [
        ("input_input_label", 1),
        ("input_label", 2),
        ("input_boxes", 3),
        ("Label", 4),
    ]
