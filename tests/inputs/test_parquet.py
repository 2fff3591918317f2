import datetime
import decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlmbatch.errors import VlmbatchError


@pytest.fixture
def save(write):
    def save(name, columns, **options):
        path = write(name)
        pq.write_table(pa.table(columns), path, **options)
        return path

    return save


def assert_carried(result, table):
    for name in table.schema.names:
        carried = pa.array([cells[name] for cells in result.cells], result.types[name])
        assert carried.equals(table[name].combine_chunks()), name


def test_types_and_values_are_kept(read, save):
    path = save(
        "m.parquet",
        {
            "image": ["a.jpg", "b.jpg"],
            "small": pa.array([1, None], pa.int8()),
            "half": pa.array([0.1, 2], pa.float32()),
            "price": [decimal.Decimal("1.10"), None],
            "day": [datetime.date(2020, 1, 2), None],
            "moment": pa.array([1, 2], pa.timestamp("ns", "UTC")),
            "kind": pa.array(["x", "y"]).dictionary_encode(),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
            "hash": [b"\xff", b""],
        },
    )
    for result in (read(path), read("-", stdin=path.read_bytes())):
        assert result.ids == ["a.jpg", "b.jpg"]
        assert_carried(result, pq.read_table(path))


def test_public_parquet_files_carry_through(read, save, shared_data):
    files = sorted((shared_data / "formats/parquet").glob("*.parquet"))
    assert len(files) == 10
    for file in files:
        table = pq.read_table(file)
        result = read(save("m.parquet", table.append_column("image", pa.array(["a.jpg"] * len(table)))))
        assert_carried(result, table.drop_columns(["id"] * ("id" in table.schema.names)))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("image", [b"one", b"two"]),
        ("jpg", pa.array([b"one", b"two"], pa.large_binary())),
        ("images", [[b"one"], [b"two"]]),
        ("scan", [{"bytes": b"one", "path": "1.png"}, {"bytes": b"two", "path": None}]),
    ],
)
def test_inline_images_are_read_and_not_carried(read, save, name, cells):
    path = save("m.parquet", {name: cells, "label": [3, 4]})
    result = read(path)
    assert [row.media[0].data for row in result.rows] == [b"one", b"two"]
    assert (result.ids, result.cells) == (["1", "2"], [{"label": 3}, {"label": 4}])
    assert result.rows[0].source == str(path) and result.rows[0].stamp != result.rows[1].stamp
    assert not result.dataset.has_video


def test_a_struct_without_bytes_names_a_file(read, save, tmp_path):
    cells = [{"bytes": b"x", "path": None}, {"bytes": None, "path": "a.mp4"}, None]
    result = read(save("m.parquet", {"image": cells}))
    assert (result.ids, result.errors) == (["1", "a.mp4", "row 3"], [None, None, "manifest"])
    assert result.rows[1].source == str(tmp_path / "a.mp4") and result.dataset.has_video


def test_a_number_column_is_not_the_media(read, save):
    assert read(save("m.parquet", {"image": [1], "file_name": ["a.jpg"]})).ids == ["a.jpg"]


def test_a_folder_of_parts_is_one_manifest(read, save, write):
    save("set/kind=a%20b/0.parquet", {"image": [b"1", b"2"], "n": pa.array([1, 2], pa.int8())})
    write("set/kind=c/1.parquet", b"PAR1 cut off")
    save("set/kind=c/2.parquet", {"image": [b"3"], "n": [300]})
    write("set/_SUCCESS")
    result = read("set")
    assert result.ids == ["1", "2", "kind=c/1.parquet, all rows", "4"]
    assert result.errors == [None, None, "manifest", None]
    assert result.cells[0] == {"kind": "a b", "n": 1} and result.types["n"] == pa.int64()
    assert len({row.scope for row in result.rows}) == 1
    assert result.dataset.covers(Path("set/out.parquet")) and not result.dataset.covers(Path("set/out.jsonl"))
    with pytest.raises(VlmbatchError, match=r"1\.parquet as Parquet"):
        read("set/kind=c/1.parquet")


def test_a_damaged_row_group_costs_only_its_rows(read, save):
    path = save("m.parquet", {"image": [f"{number}.jpg" for number in range(6)]}, row_group_size=2)
    start = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * 20 + data[start + 20 :])
    assert read(path).ids == ["0.jpg", "1.jpg", "row 3", "row 4", "4.jpg", "5.jpg"]


def test_a_cell_that_python_cannot_hold_costs_only_its_row(read, save):
    path = save("m.parquet", {"image": ["a.jpg", "b.jpg"], "day": pa.array([2**30, 0], pa.date32())})
    assert read(path).errors == ["manifest", None]


def test_class_labels_of_hugging_face_are_read_as_their_names(read, write):
    datasets = pytest.importorskip("datasets")
    classes = datasets.ClassLabel(names=["cat", "dog"])
    features = {"path": datasets.Value("string"), "label": classes, "tags": datasets.List(classes)}
    columns = {"path": ["a.jpg", "b.jpg"], "label": [1, -1], "tags": [[0, 1], []]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path := write("m.parquet"))
    result = read(path)
    assert [(cells["label"], cells["tags"]) for cells in result.cells] == [
        ("dog", ["cat", "dog"]),
        (None, []),
    ]


def test_nested_fields_serve_as_columns(read, save):
    cells = [{"clip": "a.mp4", "scans": [b"one"], "n": 7}, None]
    path = save("m.parquet", {"data": cells})
    named = read(path, image_column="data.clip", id_column="data.n")
    assert (named.ids, named.errors, named.dataset.has_video) == (["7", "row 2"], [None, "manifest"], True)
    inline = read(path, image_column="data.scans.0").rows[0]
    assert inline.media[0].data == b"one" and inline.cells == {"data": cells[0] | {"scans": [None]}}
