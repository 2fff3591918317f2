import datetime
import json
import os
import resource
import zipfile

import openpyxl
import pytest
import xlsxwriter
from workbooks import make_strict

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


def replace_in_sheet(path, old, new, sheet="xl/worksheets/sheet1.xml"):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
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
        "": "=1+1",
        "a_x000D_": "a_x005F_x000D_",
        "1 day, 2:00:00": datetime.timedelta(hours=26),
        "5": "=2+3",
        "a\r\nb": "a_x000D_\nb",
    }
    rows = (["a.jpg", value] for value in cells.values())
    path = save(["image", "v"], *rows, edit=lambda book: setattr(book.active["B2"], "number_format", "00000"))
    replace_in_sheet(path, b"<f>2+3</f>", b"<f>2+3</f><v>5</v>")
    replace_in_sheet(path, b'ref="A1:B12"', b'ref="A1:A1"')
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


def test_a_strict_workbook_reads_like_a_usual_one(read, save):
    path = save(["sku", "image", "since"], ["A1", "a.jpg", datetime.date(2024, 5, 1)])
    replace_in_sheet(path, b't="n"><v>45413</v>', b't="d"><v>2024-05-01</v>')
    make_strict(path)
    assert read(path).cells == [{"sku": "A1", "image": "a.jpg", "since": "2024-05-01"}]


def test_a_sheet_with_cells_is_never_empty(read, save):
    def far_down(book):
        book.active["C900"], book.active["C901"] = "image", "a.jpg"

    def hidden(book):
        book.create_sheet("Blank")
        book.active.sheet_state = "hidden"

    def after_a_template(book):
        sheet = book.create_sheet("Filled")
        sheet.append(["image"]), sheet.append(["a.jpg"])

    assert read(save(edit=far_down)).ids == read(save(["image"], edit=after_a_template)).ids == ["a.jpg"]
    with pytest.raises(VlmbatchError, match="only in the hidden sheet 'Sheet'"):
        read(save(["image"], ["a.jpg"], edit=hidden))


@pytest.mark.parametrize(
    ("shown", "link", "address"),
    [
        ("photo", "red.jpg", "red.jpg"),
        ("photo", "my%20photos/red.jpg", "my photos/red.jpg"),
        ("front.jpg", "https://shop.example/a%20b.jpg", "https://shop.example/a%20b.jpg"),
        ("here.jpg", "https://shop.example/page", "here.jpg"),
        ("https://shop.example/new.jpg", "https://shop.example/old.jpg", "https://shop.example/new.jpg"),
        ('=HYPERLINK("red.jpg", "photo")', None, "red.jpg"),
        ('=HYPERLINK("https://shop.example/"&A2&".jpg","a, b")', None, "https://shop.example/A7.jpg"),
        (
            '=_xlfn.IMAGE(CONCATENATE("https://shop.example/", $A2, "/", 1))',
            None,
            "https://shop.example/A7/1",
        ),
        ('=IFERROR(IMAGE("https://shop.example/a.jpg", 1), "")', None, "https://shop.example/a.jpg"),
    ],
)
def test_a_link_in_the_media_column_gives_its_address(read, save, write, shown, link, address):
    def links(book):
        book.active["B2"].hyperlink = link
        book.active["A2"].hyperlink = book.active["C2"].hyperlink = "https://shop.example/page"

    write("here.jpg")
    result = read(save(["sku", "image", "page"], ["A7", shown, "shop page"], edit=links))
    assert (result.ids, result.errors) == ([address], [None])
    assert result.cells == [{"sku": "A7", "image": address, "page": "shop page"}]


def test_calculated_and_shared_link_formulas_are_followed_or_named(read, save):
    path = save(["image", "sku"], ["=ONE", "a"], ["=TWO", "b"], ["=THREE", "c"], ["=FOUR", "d"])
    for name, kind, formula, shown in (
        ("ONE", "str", '<f t="shared" ref="A2:A3" si="0">HYPERLINK(B2&amp;".jpg","photo")</f>', "photo"),
        ("TWO", "str", '<f t="shared" si="0"/>', "photo"),
        ("THREE", "e", '<f>_xlfn.IMAGE("https://shop.example/c.jpg")</f>', "#VALUE!"),
        ("FOUR", "str", '<f>HYPERLINK(VLOOKUP(B5,Links!A:B,2),"photo")</f>', "photo"),
    ):
        replace_in_sheet(
            path, f"><f>{name}</f><v></v>".encode(), f' t="{kind}">{formula}<v>{shown}</v>'.encode()
        )
    result = read(path)
    assert result.ids == ["a.jpg", "b.jpg", "https://shop.example/c.jpg", "row 5"]
    assert "row 5: cell A5 has a link whose formula cannot be followed" in str(result.rows[3].error)


def test_a_merged_cell_is_in_each_of_its_rows(read, save):
    def merge(book):
        for area in ("A1:C1", "A2:A3", "B2:B3", "B4:B6", "A7:A8", "B7:B8", "C7:C8"):
            book.active.merge_cells(area)

    rows = [["a.jpg", "ball", 1], ["b.jpg", None, 2], ["c.jpg"], ["d.jpg", "cup", 4], [], ["e.jpg"]]
    result = read(save(["Spring"], ["image", "label", "size"], [None, None, "cm"], *rows, edit=merge))
    assert [(row.id, row.cells["label"]) for row in result.rows] == [
        *((f"{name}.jpg", "ball") for name in "abc"),
        *(("d.jpg", "cup"), ("e.jpg", "")),
    ]


@pytest.mark.parametrize("in_job", [False, True])
def test_a_formula_that_was_never_calculated_is_an_error_only_where_it_is_used(desk, in_job):
    def run(gross):
        with xlsxwriter.Workbook("m.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["image", "gross", "unused"])
            for number in range(3):
                sheet.write_row(number + 1, 0, [f"photos/0{number}.jpg", "", "=1/0"])
            sheet.write_formula("B2", "=10*1.2", None, gross)
            sheet.write_formula("B3", "=NA()", None, "#N/A")
            sheet.write_formula("B4", "=20*1.2", None, 24)
            sheet.write_formula("A5", '="photos/"&"00.jpg"')
        job = desk.write("job.toml", 'step = [{name = "alt", task = "caption", prompt = "For {gross}"}]')
        desk(*(("run", job) if in_job else ("caption", "--prompt", "For {gross}")), "m.xlsx", "-o", "r.jsonl")
        return desk.rows("r.jsonl")

    desk.photos(3)
    first, second, third, fourth = run(gross=0)
    assert "m.xlsx, row 2: cell B2 has a formula that was never calculated" in first["error"]
    assert "cell B3 holds the error #N/A" in second["error"] and "cell A5 has a formula" in fourth["error"]
    assert (first["gross"], third["error"], third["unused"]) == ("", None, "")
    assert "cell B2 has a formula" in desk("caption", "m.xlsx", "--prompt", "{gross}", "--dry-run").out
    assert "For 24" in json.dumps(third) and "For 12" in json.dumps(run(gross=12)[0])


def test_a_zero_that_was_calculated_is_a_value(read, save):
    path = save(["image", "v"], ["a.jpg", "=1-1"])
    replace_in_sheet(path, b"<v></v>", b"<v>0</v>")
    replace_in_sheet(path, b' fullCalcOnLoad="1"', b"", "xl/workbook.xml")
    assert read(path).rows[0].cell("v") == "0"


def test_a_label_that_was_never_calculated_is_refused(save):
    with pytest.raises(VlmbatchError, match="cell A3 has a formula that was never calculated"):
        read_labels(str(save(["label", "note"], ["cat", "=1"], ['="do"&"g"'])))


def test_a_style_that_is_not_to_the_standard_does_not_matter(read, save):
    path = save(["image"], ["a.jpg"])
    replace_in_sheet(path, b'<family val="2"/>', b'<family val="34"/>', "xl/styles.xml")
    with pytest.raises(ValueError, match="Unable to read workbook"):
        openpyxl.load_workbook(path)
    assert read(path).ids == ["a.jpg"]


def test_a_refusal_gives_its_own_cause(read, save, write):
    def zipped(name):
        with zipfile.ZipFile(path := write("other.zip"), "w") as archive:
            archive.writestr(name, "<a/>")
        return path.read_bytes()

    def edited(*change):
        replace_in_sheet(path := save(["image"], ["a.jpg"]), *change)
        return path.read_bytes()

    old = b"\xd0\xcf\x11\xe0" + bytes(600)
    for content, cause in (
        (old + "EncryptedPackage".encode("utf-16-le"), "has a password"),
        (old, "an old .xls file"),
        (b"", "0 bytes"),
        (b"image\na.jpg\n", "if it is CSV"),
        (b"<html><table>", "a web page"),
        (zipped("content.xml"), "an OpenDocument file"),
        (zipped("a.jpg"), "no workbook in it"),
        (edited(b"</sheetData>", b""), "its XML is damaged"),
        (edited(b'r="A2"', b'r="?"'), "a cell named '?'"),
        (edited(b'<row r="2"', b'<row r="9999999"'), "a row numbered"),
        (edited(b"sheet1.xml", b"gone.xml", "xl/_rels/workbook.xml.rels"), "gone.xml is missing"),
    ):
        with pytest.raises(VlmbatchError, match=r"bad\.xlsx as an Excel workbook") as raised:
            read(write("bad.xlsx", content))
        assert cause in str(raised.value) and ("password" in cause or "password" not in str(raised.value))


def test_more_workbooks_than_open_files(read, save, write):
    content, limit = save(["image"], ["a.jpg"]).read_bytes(), resource.getrlimit(resource.RLIMIT_NOFILE)
    room = max(map(int, os.listdir("/dev/fd"))) + 20
    paths = [write(f"{number}.xlsx", content) for number in range(room + 10)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limit[1]))
    try:
        assert read(*paths).ids == ["a.jpg"] * len(paths)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
