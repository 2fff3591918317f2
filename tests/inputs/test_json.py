import json
import math

import pyarrow as pa
import pytest

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs import limits
from vlmbatch.tasks.templates import named_cells

ROWS = [{"id": 7, "image": "a.jpg", "tags": ["é"]}, {"id": 8, "image": "b.jpg", "tags": []}]


def is_json(text):
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", ["m.json", "m.jsonl", "m"])
@pytest.mark.parametrize(
    "data",
    [
        jsonl(*ROWS).encode(),
        jsonl(*ROWS).replace("\n", "\r\n\r\n ").encode("utf-16"),
        json.dumps(ROWS).encode("utf-8-sig"),
        json.dumps(ROWS, indent=2, ensure_ascii=False).encode("cp1252"),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    ],
)
def test_lines_arrays_and_spread_objects_read_alike(read, write, name, data):
    for result in (read(write(name, data)), read("-", stdin=data, chunk=3)):
        assert result.ids == ["7", "8"]
        assert result.cells == [{"image": "a.jpg", "tags": ["é"]}, {"image": "b.jpg", "tags": []}]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, 1], pa.int64()),
        ([1, 2.5, math.inf], pa.float64()),
        ([1, 2**64 - 1], pa.uint64()),
        ([True, None], pa.bool_()),
        ([None], pa.null()),
        ([[], [1]], pa.list_(pa.int64())),
        ([{"a": 1}, {"b": ["x"]}], pa.struct({"a": pa.int64(), "b": pa.list_(pa.string())})),
        ([1, "1", True, [1], {"a": None}], pa.string()),
        ([10**30, 1], pa.string()),
        ([2**53 + 1, 0.5], pa.string()),
        ([{}], pa.string()),
        ([{"a": [{}]}], pa.string()),
        ([json.loads("[" * 90 + "]" * 90)], pa.string()),
    ],
)
def test_types_come_from_all_rows_and_values_survive(read, write, values, kind):
    result = read(write("m.jsonl", jsonl(*({"image": "a.jpg", "v": value} for value in values))))
    assert result.types["v"] == kind
    assert repr([row.cell("v") for row in result.rows]) == repr(values)


def test_nan_and_lone_surrogates(read, write):
    row = {"image": "\udcff.jpg", "n": math.nan, "\ud83d": {"k": ["a\ud83d", "🙂"]}}
    for result in (read(write("m.jsonl", jsonl(row))), read("-", stdin=jsonl(row).encode())):
        assert result.ids == ["\\xff.jpg"] and result.rows[0].media[0].location.endswith("\udcff.jpg")
        assert math.isnan(result.cells[0]["n"]) and result.cells[0]["\\ud83d"] == {"k": ["a\\ud83d", "🙂"]}


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        ('{"image": "b.jpg"', "manifest"),
        ('{"image": "b.jpg}', "manifest"),
        ('{"image": b.jpg}', "manifest"),
        ("{'image': 'b.jpg'}", "manifest"),
        ("42", "manifest"),
        ('{"image": 42}', "manifest"),
        ('{"other": 1}', "manifest"),
        ('{"image": "b.jpg", "v": ' + "[" * 101 + "]" * 101 + "}", "too_large"),
        ('{"image": "b.jpg", "v": ' + "[" * 20_000 + "]" * 20_000 + "}", "too_large"),
        ('{"image": "b.jpg", "v": ' + "9" * 5000 + "}", "too_large"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize(("start", "between", "end"), [("", "\n", ""), ("[", ",\n", "]"), ("[", ", ", "]")])
def test_a_malformed_row_is_one_error_and_broken_syntax_ends_an_array(
    read, write, bad, kind, start, between, end
):
    text = start + between.join(['{"image": "a.jpg"}', bad, '{"url": "c.jpg"}', '{"image": "d.jpg"}']) + end
    for result in (read(write("m.json", text)), read("-", stdin=text.encode(), chunk=7 + len(text) // 50)):
        if start and not is_json(bad):
            assert result.errors == [None, kind] and "nothing after it is read" in str(result.rows[1].error)
        else:
            assert result.errors == [None, kind, None, None]
            assert result.ids[2:] == ["c.jpg", "d.jpg"]
        assert ("line 2" if "\n" in between else "item 2") in str(result.rows[1].error)


@pytest.mark.parametrize("tail", ["", ",", ', {"image": "b.j'])
def test_a_cut_off_array_ends_with_an_error_row(read, write, tail):
    assert read(write("m.json", '[{"image": "a.jpg"}' + tail)).errors == [None, "manifest"]


def test_array_items_and_columns_have_limits(read, write, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 100_000)
    monkeypatch.setattr(limits, "JSON_COLUMNS", 2)
    rows = [{"image": "b.jpg", "v": 1}, {"image": "c.jpg", "w": 1}, {"image": "a.jpg", "v": "x" * 400_000}]
    assert read(write("m.json", json.dumps(rows))).errors == [None, "too_large", "too_large"]


def test_arrays_of_paths_and_empty_ones(read, write):
    assert read(write("m.json", '["a.jpg", "b.jpg"]')).ids == ["a.jpg", "b.jpg"]
    assert read(write("m.json", "[]")).ids == read(write("m.jsonl", "")).ids == []


def test_inputs_with_clashing_types_share_a_schema(read, write):
    first = write("a.jsonl", jsonl({"image": "a.jpg", "n": 1, "x": 1, "big": 2**60 + 1, "o": {"a": 1}}))
    second = write("b.jsonl", jsonl({"image": "a.jpg", "x": 0.5, "big": 0.5, "o": {"b": "x"}}))
    result = read(first, second, write("c.csv", "image,n\na.jpg,007\n"))
    assert result.types == {
        "image": pa.string(),
        "n": pa.string(),
        "x": pa.float64(),
        "big": pa.string(),
        "o": pa.struct({"a": pa.int64(), "b": pa.string()}),
    }
    assert [cells.get("n") for cells in result.cells] == ["1", None, "007"]
    assert result.cells[0]["big"] == str(2**60 + 1)
    assert len({row.scope for row in result.rows}) == 3


@pytest.mark.parametrize(
    "body",
    [
        '{"image": "a.jpg"}\n{"image": "#b.jpg"}',
        '{"image": "a.jpg"},\n// left out\n{"image": "#b.jpg"},',
        '[{"image": "a.jpg"}, {"image": "#b.jpg"}]',
        '[\n  {"image": "a.jpg"},\n  // {"image": "left out.jpg"},\n  {"image": "#b.jpg"},\n]',
    ],
)
@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```", "// exported\n{}\n", "# a\r\n# b\r\n{}\n# end"])
def test_fences_comments_and_commas_between_rows_are_not_rows(read, write, body, form):
    data = form.format(body).encode()
    for result in (read(write("m.json", data)), read("-", stdin=data), read("-", stdin=data, chunk=1)):
        assert (result.ids, result.errors) == (["a.jpg", "#b.jpg"], [None, None])


@pytest.mark.parametrize("key", ["data", "images"])
@pytest.mark.parametrize("indent", [None, 1])
def test_rows_inside_one_object_are_pointed_out(read, write, key, indent):
    text = json.dumps({"version": 1, key: [{"file_name": "a.jpg"}, {"file_name": "b.jpg"}]}, indent=indent)
    with pytest.raises(VlmbatchError, match=f"rows under '{key}'.*jq -c"):
        read(write("m.json", text))


def test_one_row_with_a_list_of_objects_is_still_a_row(read, write):
    (row,) = read(write("m.json", '{"images": [{"path": "a.jpg"}], "turns": [{"text": "Hi"}]}')).rows
    assert len(row.media) == 1 and row.error is None


def test_a_key_that_a_row_lacks_is_an_empty_cell_in_a_prompt(read, write):
    rows = [{"image": "a.jpg", "Title": "Dusk"}, {"image": "b.jpg"}, {"image": "c.jpg", "Title": None}]
    for result in (read(write("m.jsonl", jsonl(*rows))), read("-", stdin=jsonl(*rows).encode())):
        cells = [named_cells("{title} {other}", row) for row in result.rows]
        assert cells == [{"title": "Dusk"}, {"title": None}, {"title": None}]
    late = read("-", stdin=jsonl(rows[1], rows[0], rows[1]).encode())
    assert [named_cells("{title}", row) for row in late.rows[1:]] == [{"title": "Dusk"}, {"title": None}]


def test_nested_fields_serve_as_columns(read, write, tmp_path):
    tasks = [{"data": {"image": "a.jpg", "sku": 7, "more": [{"path": "b.jpg"}]}}, {"data": {"sku": 8}}]
    path = write("tasks.json", json.dumps(tasks))
    with pytest.raises(VlmbatchError, match=r"--image-column 'data\.image'"):
        read(path)
    for result in (
        read(path, image_column="data.image", id_column="Data.SKU"),
        read("-", stdin=path.read_bytes(), image_column="data.image", id_column="Data.SKU"),
    ):
        assert (result.ids, result.errors) == (["7", "8"], [None, "manifest"])
        assert result.rows[0].source == str(tmp_path / "a.jpg") and "data.sku" in result.dataset.names
        assert [named_cells("{data.image}", row)["data.image"] for row in result.rows] == ["a.jpg", None]
    assert read(path, image_column="data.more.0.path").ids[0] == "b.jpg"
