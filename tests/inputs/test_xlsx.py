import datetime
import zipfile

import openpyxl
import pytest

from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs import limits, open_inputs
from vlmbatch.inputs.readers import read_records
from vlmbatch.options import InputOptions
from vlmbatch.tasks.labels import Label, read_labels


@pytest.fixture
def save(write):
    def save(*rows, edit=None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        if edit:
            edit(book)
        book.save(path := write("m.xlsx"))
        return path

    return save


def replace_in_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    assert old in parts[sheet]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new) if name == sheet else data)


def test_a_sheet_reads_like_csv(read, save, tmp_path):
    path = save(
        ["Spring; products"],
        [],
        ["SKU", "Image", "Note"],
        ["00101", "a.jpg", 'two\nlines, "quoted"'],
        [],
        ["00102", "b.jpg", None, "beside the table"],
        ["Total"],
    )
    for result in (read("-", stdin=path.read_bytes(), id_column="sku"), read("m.xlsx", id_column="sku")):
        assert (result.ids, result.errors) == (["00101", "00102", "Total"], [None, None, "manifest"])
        assert result.cells[:2] == [
            {"Image": "a.jpg", "Note": 'two\nlines, "quoted"', "column_4": ""},
            {"Image": "b.jpg", "Note": "", "column_4": "beside the table"},
        ]
    assert [row.origin for row in result.rows] == ["m.xlsx, row 4", "m.xlsx, row 6", "m.xlsx, row 7"]
    assert (
        result.rows[0].source == str(tmp_path / "a.jpg") and "header is on row 3" in result.dataset.notes[0]
    )


def test_cells_become_the_text_that_people_mean(read, save):
    cells = {
        "00101": 101,
        "4006381333931": 4006381333931.0,
        "0.3": 0.1 + 0.2,
        "TRUE": True,
        "2024-05-01": datetime.date(2024, 5, 1),
        "2024-05-01 08:30:00": datetime.datetime(2024, 5, 1, 8, 30),
        "=1+1": "=1+1",
        "5": "=2+3",
        "a\r\nb": "a_x000D_\nb",
    }
    rows = (["a.jpg", value] for value in cells.values())
    path = save(["image", "v"], *rows, edit=lambda book: setattr(book.active["B2"], "number_format", "00000"))
    replace_in_sheet(path, b"<f>2+3</f>", b"<f>2+3</f><v>5</v>")
    replace_in_sheet(path, b'ref="A1:B10"', b'ref="A1:A1"')
    assert [row["v"] for row in read(path).cells] == list(cells)


def test_the_sheet_with_the_table_is_found_and_named(read, save):
    def more(book):
        for title, name in (("Old", "old.jpg"), ("Products", "a.jpg")):
            sheet = book.create_sheet(title)
            sheet.append(["image"]), sheet.append([name])
        book["Old"].sheet_state = "hidden"

    result = read(save(["Read me first"], edit=more))
    assert result.ids == ["a.jpg"] and "the sheet 'Products', and not 'Sheet'" in result.dataset.notes[0]


def test_a_column_of_paths_and_an_empty_workbook(read, save):
    assert read(save(["a.jpg"], ["b, c.jpg"])).ids == ["a.jpg", "b, c.jpg"]
    assert "is empty" in read(save()).dataset.notes[0]


def test_saving_the_workbook_during_the_run_changes_no_row(save):
    with open_inputs([save(["image"], ["a.jpg"])], InputOptions()) as dataset:
        save(["image"], ["b.jpg"])
        assert [row.id for row in dataset] == ["a.jpg"]


def test_a_damaged_or_huge_workbook_is_refused(read, save, write, monkeypatch):
    path = save(["image"], ["a.jpg"])
    with pytest.raises(VlmbatchError, match=r"cut\.xlsx as an Excel workbook"):
        read(write("cut.xlsx", path.read_bytes()[:-100]))
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 100)
    with pytest.raises(VlmbatchError, match="unpacks to more than the limit"):
        read(path)


def test_labels_may_be_a_sheet(save):
    path = save(["Ours"], [], ["Label", "Description"], ["007", "an agent, of sorts"], ["cat"])
    assert read_labels(str(path)) == [Label("007", "an agent, of sorts"), Label("cat")]


def test_any_table_can_be_read_as_plain_records(save, write):
    records = [{"ID": "007", "caption": "a, b"}, {"ID": "8", "caption": ""}]
    save(["Fixes"], ["ID", "caption"], ["007", "a, b"], [8])
    write("m.csv", "Fixes\nID;caption\n007;a, b\n8;\n".encode("utf-16"))
    write("m.jsonl", '\n\n{"ID": "007", "caption": "a, b"}\n{"ID": "8", "caption": ""}\n')
    for name, noun in (("m.xlsx", "row"), ("m.csv", "line"), ("m.jsonl", "line")):
        assert list(read_records(name)) == [
            (f"{name}, {noun} 3", records[0]),
            (f"{name}, {noun} 4", records[1]),
        ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", "image,caption\na.jpg,x\n", "no header with a column id"),
        ("m.csv", "id,caption\n1,a,b\n", "m.csv, line 2: it has 3 cells"),
        ("m.jsonl", '{"id": 1}\n{id}\n', "m.jsonl, line 2: not valid JSON"),
    ],
)
def test_a_bad_table_of_records_is_refused(write, name, text, message):
    write(name, text)
    with pytest.raises(VlmbatchError, match=message):
        list(read_records(name))
