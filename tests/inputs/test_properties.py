import csv
import io
import json
import tarfile
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.names import shown

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
texts = st.text(st.sampled_from("ab0 ,;\t\"'\\\n\r{}[]é猫🙂\x85\u2028"), max_size=8)
chunks = st.integers(1, 40)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)
records = st.lists(st.dictionaries(st.sampled_from("abc"), values), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@pytest.fixture(scope="module")
def both_ways(read, folder):
    def both_ways(name, data, chunk):
        (folder / name).write_bytes(data)
        return read(folder / name), read("-", stdin=data, chunk=chunk)

    return both_ways


@seeded
@given(
    st.lists(st.tuples(texts, texts), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    chunks,
)
def test_csv_round_trips(both_ways, cells, delimiter, quoting, encoding, chunk):
    rows = [{"a": a, "image": f"{number}.jpg", "b": b} for number, (a, b) in enumerate(cells)]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    for result in both_ways("m.csv", text.getvalue().encode(encoding), chunk):
        assert result.cells == rows


@seeded
@given(records, st.sampled_from(["lines", None, 1]), chunks)
def test_json_round_trips(both_ways, records, indent, chunk):
    rows = [{"image": f"{number}.jpg"} | record for number, record in enumerate(records)]
    if indent == "lines":
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    else:
        text = json.dumps(rows, indent=indent)
    for result in both_ways("m.json", text.encode(), chunk):
        found = [
            {name: row.cell(name) for name in given} for row, given in zip(result.rows, rows, strict=True)
        ]
        assert repr(found) == repr(rows)


@seeded
@given(st.lists(texts, min_size=1, max_size=5), chunks)
def test_nul_separated_paths_round_trip(read, stems, chunk):
    paths = ["first.jpg", *(f"x{stem}.jpg" for stem in stems)]
    assert read("-", stdin="\0".join(paths).encode(), chunk=chunk).ids == paths


@seeded
@given(st.lists(st.tuples(st.binary(), st.none() | texts), max_size=9), st.integers(1, 4))
def test_parquet_round_trips(read, folder, rows, group):
    schema = pa.schema({"image": pa.binary(), "note": pa.string()})
    table = pa.table([[row[0] for row in rows], [row[1] for row in rows]], schema=schema)
    pq.write_table(table, folder / "m.parquet", row_group_size=group)
    assert [(row.media[0].data, row.cells["note"]) for row in read(folder / "m.parquet").rows] == rows


@seeded
@given(records, st.integers(0, 12_000))
def test_a_shard_cut_anywhere_gives_true_rows_or_says_so(read, folder, records, cut):
    with tarfile.open(folder / "whole.tar", "w") as archive:
        for key, record in enumerate(records):
            for ending, data in (("json", json.dumps(record).encode()), ("jpg", b"%d" % key)):
                member = tarfile.TarInfo(f"{key}.{ending}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    (folder / "cut.tar").write_bytes((folder / "whole.tar").read_bytes()[:cut])
    rows = read(folder / "cut.tar").rows
    good = [row for row in rows if not row.error]
    assert [row.media[0].data for row in good] == [b"%d" % key for key in range(len(good))]
    assert [{name: row.cell(name) for name in row.cells} for row in good] == records[: len(good)]
    assert len(good) == len(records) or rows[-1].error


PIECES = [
    b"image",
    b"images",
    b"id",
    b"a.jpg",
    b"data:,",
    b"sep=",
    b'{"image":',
    b"\\ud800",
    b"\xff\xfe",
    b"\x1f\x8b",
]


@settings(seeded, max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES + [bytes([byte]) for byte in b'\n\n\r\0,,;"" []{}:1\xe9']), max_size=25),
    st.sampled_from(["m.csv", "m.json", "m.jsonl", "m.txt"]),
    chunks,
)
def test_any_bytes_give_rows_or_a_clear_error(both_ways, pieces, name, chunk):
    with suppress(VlmbatchError):
        for result in both_ways(name, b"".join(pieces), chunk):
            assert all(row.media or row.error for row in result.rows)


@settings(seeded, max_examples=100)
@given(st.sets(st.lists(st.sampled_from(["\\", "x", "ff", "5c", "\udcff"]), max_size=4).map("".join)))
def test_shown_names_stay_distinct(names):
    assert len({shown(name).encode() for name in names}) == len(names)
