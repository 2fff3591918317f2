"""The user's own workbook, given back with the results. Photo 03.jpg is always captioned "photo 3"."""

import contextlib
import csv
import datetime
import io
import os
import random
import re
import resource
import shutil
import subprocess
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from PIL import Image
from review.samples import FAILED, export, row, save
from workbooks import make_strict, parts_of, rewrite

from vlmbatch.errors import VlmbatchError

BACK = "r-results.xlsx"


def products(desk, count=4, header=("sku", "image", "price"), name="m.xlsx"):
    lines = [[f"A{n}", f"photos/{photo}", 10 + n] for n, photo in enumerate(desk.photos(count))]
    write(name, [header, *lines])
    return [list(header), *lines]


def write(name, lines):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    book.save(name)


def cells(name=BACK):
    return [list(line) for line in openpyxl.load_workbook(name).active.values]


def edit(name, **values):
    book = openpyxl.load_workbook(name)
    for cell, value in values.items():
        book.active[cell] = value
    book.save(name)


def caption(desk, *flags):
    desk("caption", "m.xlsx", "-o", "r.jsonl", *flags)


def back(desk, *flags, results="r.jsonl"):
    done = desk("export", results, "--to", "xlsx", *flags)
    assert done.code == 0, done.err
    return done.err


@pytest.fixture
def shop(desk):
    """A workbook with all that a load and save through a library might lose."""
    desk.photos(3)
    Image.new("RGB", (40, 20), "red").save(logo := io.BytesIO(), "PNG")
    with xlsxwriter.Workbook("m.xlsx") as book:
        notes, sheet = book.add_worksheet("Notes"), book.add_worksheet("Stock")
        notes.write_formula("A1", "=SUM(Goods[price])", None, 62.7)
        notes.insert_textbox("B3", "Prices are without tax.")
        sheet.merge_range("A1:H1", "Spring", book.add_format({"bold": True}))
        names = ["sku", "image", "price", "since", "gross"]
        sheet.add_table("A3:E7", {"name": "Goods", "columns": [{"header": name} for name in names]})
        for n, at in enumerate((3, 4, 6)):
            sheet.write_string(at, 0, f"0010{n}")
            sheet.write_url(at, 1, f"external:photos/0{n}.jpg", string="photo")
            sheet.write_number(at, 2, 19.9 + n, book.add_format({"num_format": '0.00 "EUR"'}))
            sheet.write_datetime(at, 3, datetime.date(2024, 5, 1), book.add_format({"num_format": 14}))
            sheet.write_formula(at, 4, f"=C{at + 1}*2", None, 2 * (19.9 + n))
        sheet.write_row("A9", ["Total", None, 62.7])
        sheet.set_column("A:XFD", 17)
        sheet.write_comment("C4", "Checked")
        sheet.data_validation("C4:C7", {"validate": "decimal", "criteria": ">", "value": 0})
        sheet.add_sparkline("C11", {"range": "Stock!C4:C7"})
        sheet.insert_image("A12", "logo.png", {"image_data": logo})
        (chart := book.add_chart({"type": "column"})).add_series({"values": "=Stock!$C$4:$C$7"})
        sheet.insert_chart("J3", chart)
    caption(desk)
    return desk


@pytest.mark.filterwarnings("ignore:Sparkline")
def test_the_workbook_comes_back_as_it_was_with_one_column_more(shop):
    before = parts_of("m.xlsx")
    assert "Wrote 3 rows in r-results.xlsx, a copy of m.xlsx with caption added." in back(shop)
    after = parts_of(BACK)
    assert parts_of("m.xlsx") == before and after.keys() == before.keys()
    changed = {name for name in before if after[name] != before[name]}
    assert changed == {"xl/worksheets/sheet2.xml", "xl/tables/table1.xml", "xl/styles.xml"}
    assert after["xl/worksheets/sheet2.xml"].endswith(
        before["xl/worksheets/sheet2.xml"].split(b"</sheetData>")[1]
    )
    for data_only in (False, True):
        old, new = (openpyxl.load_workbook(name, data_only=data_only)["Stock"] for name in ("m.xlsx", BACK))
        for cell in (cell for line in old.iter_rows(max_col=5) for cell in line):
            kept = new[cell.coordinate]
            assert (kept.value, kept.number_format, kept.font.b) == (
                cell.value,
                cell.number_format,
                cell.font.b,
            )
    assert [cell.value for cell in new["F"]][2:9] == [
        "caption",
        "photo 0",
        "photo 1",
        None,
        "photo 2",
        None,
        None,
    ]
    assert (new["C4"].value, new["E4"].value, new["G3"].value) == (19.9, 39.8, None)
    table = new.tables["Goods"]
    assert (table.ref, table.autoFilter.ref, table.column_names[-1]) == ("A3:F7", "A3:F7", "caption")
    spans = [(one.min, one.max, round(one.width)) for one in new.column_dimensions.values()]
    assert spans == [(1, 5, 18), (6, 6, 12), (7, 16384, 18)]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_shows_it_and_what_it_saves_can_be_applied(shop):
    def convert(ending):
        profile = f"-env:UserInstallation={(shop.folder / 'profile').as_uri()}"
        command = ["soffice", profile, "--headless", "--convert-to", ending, "--outdir", "saved", BACK]
        subprocess.run(command, check=True, capture_output=True, timeout=120)

    back(shop)
    rewrite(BACK, lambda _, data: data.replace(b">photo 1<", b">Mended.<"))
    convert("csv:Text - txt - csv (StarCalc):44,34,76,1,,0,false,true,true,false,false,2")
    with open("saved/r-results-Stock.csv") as file:
        line = list(csv.reader(file))[3]
    assert (line[:3], line[4:6]) == (["00100", "photo", "19.90 EUR"], ["39.8", "photo 0"])
    convert("xlsx")
    assert shop("correct", "r.jsonl", f"saved/{BACK}").code == 0
    assert shop.column("r.jsonl", "caption")[:3] == ["photo 0", "Mended.", "photo 2"]


def test_a_strict_workbook_and_one_with_prefixes_and_no_cell_names_come_back(desk):
    def usual(name, data):
        data = data.replace(b"<x:", b"<").replace(b"</x:", b"</").replace(b"xmlns:x=", b"xmlns=")
        return re.sub(rb"purl.oclc.org/ooxml/(\w+)/", rb"schemas.openxmlformats.org/\1/2006/", data)

    def prefixed(name, data):
        if "worksheets/" in name:
            data = re.sub(rb"(</?)(?=\w)", rb"\1x:", re.sub(rb' r="\w+"', b"", data))
            return data.replace(b"xmlns=", b"xmlns:x=")
        return data

    lines = products(desk, 2)
    rewrite("m.xlsx", prefixed)
    make_strict("m.xlsx")
    caption(desk)
    back(desk)
    sheet = parts_of(BACK)["xl/worksheets/sheet1.xml"]
    assert b"openxmlformats" not in sheet and sheet.count(b"xmlns") == 1
    rewrite(BACK, usual)
    assert cells() == [
        [*line, ours] for line, ours in zip(lines, ("caption", "photo 0", "photo 1"), strict=True)
    ]


def test_a_filter_takes_in_the_new_column_and_a_chart_makes_way(desk):
    lines = products(desk)
    with xlsxwriter.Workbook("m.xlsx") as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(lines):
            sheet.write_row(number, 0, line)
        sheet.write("G3", "A note at the side")
        sheet.autofilter("A1:C5")
        (chart := book.add_chart({"type": "bar"})).add_series({"values": "=Sheet1!$C$2:$C$5"})
        sheet.insert_chart("D4", chart)
    caption(desk)
    assert "select them too" not in back(desk)
    sheet, parts = openpyxl.load_workbook(BACK).active, parts_of(BACK)
    assert (sheet["D2"].value, sheet["G3"].value, sheet.auto_filter.ref) == (
        "photo 0",
        "A note at the side",
        "A1:D5",
    )
    assert (
        b"$A$1:$D$5" in parts["xl/workbook.xml"]
        and b"<xdr:from><xdr:col>4<" in parts["xl/drawings/drawing1.xml"]
    )
    assert "select them too when you sort" in back(
        desk, "--columns", "caption,error,error_kind,output_tokens"
    )
    assert cells()[2][6:8] == ["A note at the side", "photo 1"]


def test_a_failed_row_says_why_and_only_then_is_there_a_column_for_it(desk):
    products(desk, 2)
    os.rename("photos/01.jpg", "away.jpg")
    caption(desk)
    back(desk)
    header, first, second = cells()
    assert (header[3:], first[3:], second[3]) == (["caption", "error"], ["photo 0", None], None)
    assert "01.jpg" in second[4] and "row 3" not in second[4]
    shutil.copy(BACK, "old.xlsx")
    os.rename("away.jpg", "photos/01.jpg")
    caption(desk)
    back(desk)
    assert [line[3:] for line in cells()] == [["caption"], ["photo 0"], ["photo 1"]]
    assert desk("correct", "r.jsonl", "old.xlsx").err.startswith("Nothing to correct")


@pytest.mark.parametrize("flags", [("--limit", 2), ("--sample", 3), ("--shard", "1/2")])
def test_rows_that_did_not_run_stay_empty_also_if_they_share_a_photo(desk, flags):
    desk.photos(2)
    write("m.xlsx", [["sku", "image"], *([f"A{n}", f"photos/0{n % 2}.jpg"] for n in range(8))])
    caption(desk, *flags)
    ran = dict(zip(desk.column("r.jsonl", "sku"), desk.column("r.jsonl", "caption"), strict=True))
    assert f"Left empty {8 - len(ran)} because" in back(desk)
    assert [(sku, ours) for sku, _, ours in cells()[1:]] == [(f"A{n}", ran.get(f"A{n}")) for n in range(8)]
    caption(desk)
    assert "corrected" not in desk("correct", "r.jsonl", BACK).err.lower()
    assert all(desk.column("r.jsonl", "caption"))


def test_merged_shards_fill_the_whole_workbook(desk):
    products(desk)
    for shard in (0, 1):
        desk("caption", "m.xlsx", "-o", f"part{shard}.parquet", "--shard", f"{shard}/2")
    desk("merge", "part0.parquet", "part1.parquet", "-o", "r.parquet")
    back(desk, results="r.parquet")
    assert [line[3] for line in cells()[1:]] == [f"photo {n}" for n in range(4)]


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        (("sku", "image", "price"), ()),
        (("ID", "image", "price"), ()),
        (("sku", "foto", "price"), ("--id-column", "sku", "--image-column", "foto")),
    ],
)
def test_however_the_sheet_is_changed_a_caption_is_beside_its_photo_or_absent(desk, header, flags):
    header, *lines = products(desk, 8, header)
    lines[7][1] = lines[0][1]
    write("m.xlsx", [header, *lines])
    caption(desk, *flags)
    for seed in range(8):
        shuffled, order = random.Random(seed), random.Random(seed).sample(range(3), 3)
        changed = [[sku, image, price + seed % 2] for sku, image, price in shuffled.sample(lines, 6)]
        changed[0][1], changed[1][1] = "photos/new.jpg", changed[2][1] if seed % 4 == 3 else changed[1][1]
        changed.insert(3, ["B1", "photos/other.jpg", 1])
        write("m.xlsx", [["A title"], [], *([line[at] for at in order] for line in (header, *changed))])
        assert "Skipped" in back(desk)
        assert cells()[2][3] == "caption"
        for (sku, image, _), line in zip(changed, cells()[3:], strict=True):
            is_known = any(old[:2] == [sku, image] for old in lines)
            assert line[3] == (f"photo {image[-5]}" if is_known else None)


def test_a_changed_prompt_cell_or_id_gets_no_old_result(desk):
    products(desk, header=("id", "image", "price"))
    caption(desk, "--prompt", "At {Price}")
    edit("m.xlsx", C2=99, A3="B1")
    back(desk)
    assert [line[3] for line in cells()[1:]] == [None, None, "photo 2 At 12", "photo 3 At 13"]


def test_other_products_under_the_same_file_names_get_nothing(desk):
    lines = products(desk, 2)
    caption(desk)
    desk.write("tuesday/photos/00.jpg", "a kettle")
    shutil.copy("photos/01.jpg", "tuesday/photos")
    write("tuesday/t.xlsx", lines)
    assert "names another file by the same name" in back(desk, "--workbook", "tuesday/t.xlsx")
    assert [line[3] for line in cells()[1:]] == [None, "photo 1"]
    desk.write("photos/00.jpg", "a kettle")
    edit("m.xlsx", A2="K1")
    assert "both the row and its file changed" in back(desk)
    assert [line[3] for line in cells()[1:]] == [None, "photo 1"]


def test_a_workbook_that_moved_is_found_or_named_and_one_that_is_gone_is_made_anew(desk, monkeypatch):
    (desk.folder / "monday").mkdir()
    desk.photos(1, "monday/photos")
    write("monday/m.xlsx", [["sku", "image", "price"], ["007", "photos/00.jpg", 19.9]])
    desk("caption", "monday/m.xlsx", "-o", "monday/r.jsonl")
    os.rename("monday", "archive")
    monkeypatch.chdir("archive")
    assert "a copy of m.xlsx" in back(desk)
    os.rename("m.xlsx", "renamed.xlsx")
    assert "m.xlsx is no longer there. So the export is a new workbook; --workbook" in back(desk)
    assert cells()[1][:4] == ["007", "photos/00.jpg", 19.9, "photo 0"]
    back(desk, "--workbook", "renamed.xlsx")
    assert cells()[1] == ["007", "photos/00.jpg", 19.9, "photo 0"]
    write("other.xlsx", [["image"], ["else.jpg"]])
    done = desk("export", "r.jsonl", "--to", "xlsx", "--workbook", "other.xlsx")
    assert done.code == 1 and "other.xlsx has no header with a row of r.jsonl" in done.err


def test_of_several_workbooks_the_named_one_gets_only_its_own_results(desk):
    for name in ("a", "b"):
        desk.write(f"{name}/1.jpg", f"photo {name}")
        write(f"{name}/m.xlsx", [["image"], ["1.jpg"]])
    desk("caption", "a/m.xlsx", "b/m.xlsx", "-o", "r.jsonl")
    assert "The run had 2 inputs" in back(desk) and len(cells()) == 3
    back(desk, "--workbook", "b/m.xlsx")
    assert cells() == [["image", "caption"], ["1.jpg", "photo b"]]


def test_results_from_before_merges_and_formulas_were_read_find_their_rows(tmp_path):
    book = openpyxl.Workbook()
    for line in (["image", "kind", "gross"], ["a.jpg", "ball", "=1+1"], ["b.jpg", None, "=2+2"]):
        book.active.append(line)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "m.xlsx")
    rows = [
        row(tmp_path / "a.jpg", caption="=A", image="a.jpg", kind="ball", gross="=1+1"),
        row(tmp_path / "b.jpg", caption="<r>_x0041_\x07</r>", image="b.jpg", kind="", gross="=2+2"),
    ]
    export(save(tmp_path / "r.parquet", rows, {"task": "caption"}), "xlsx", workbook=tmp_path / "m.xlsx")
    _, first, second = openpyxl.load_workbook(tmp_path / BACK).active["D"]
    assert (first.value, first.data_type, second.value) == ("=A", "s", "<r>_x005F_x0041__x0007_</r>")


def test_the_users_workbook_is_never_the_output_and_a_repeat_keeps_hand_work(desk):
    products(desk)
    caption(desk)
    os.link("m.xlsx", "linked.xlsx")
    for flags in (("-o", "m.xlsx"), ("-o", "linked.xlsx"), ("-o", "m.xlsx", "--columns", "id")):
        assert desk("export", "r.jsonl", "--to", "xlsx", "--overwrite", *flags).code == 2
    back(desk)
    assert "up to date" in back(desk) and len(cells("m.xlsx")[0]) == 3
    edit(BACK, D2="Mine")
    assert "Kept 1" in back(desk) and cells()[1][3] == "Mine"


def test_columns_adds_those_it_names_unless_they_make_a_table_of_their_own(desk):
    products(desk, 1)
    desk("classify", "m.xlsx", "--labels", "a,b", "-o", "r.jsonl")
    (result,) = desk.rows("r.jsonl")
    back(desk, "--columns", "label,score")
    assert cells()[1] == ["A0", "photos/00.jpg", 10, result["label"], result["score"]]
    back(desk, "--columns", "id,label")
    assert cells() == [["id", "label"], ["photos/00.jpg", result["label"]]]
    back(desk, "--columns", "id,label", "--workbook", "m.xlsx")
    assert cells()[0] == ["sku", "image", "price", "id", "label"]
    assert desk("export", "r.jsonl", "--to", "xlsx", "--columns", "id", "--moved-to", ".").code == 2


@pytest.mark.parametrize("theirs", [("caption", "price"), ("Caption", "result_caption")])
def test_a_header_that_collides_keeps_its_name_and_ours_is_still_corrected(desk, theirs):
    products(desk, 2, (theirs[0], "image", theirs[1]))
    caption(desk)
    back(desk)
    assert cells()[0] == [theirs[0], "image", theirs[1], f"result_{theirs[1].replace('price', 'caption')}"]
    edit(BACK, A2="Theirs", C2="Theirs too", D3="Ours")
    assert desk("correct", "r.jsonl", BACK).code == 0
    assert desk.column("r.jsonl", "caption") == ["photo 0", "Ours"]


def test_edits_come_back_from_a_sorted_sheet_in_which_rows_share_a_photo(desk, out):
    header, *lines = products(desk)
    lines[3][1] = lines[0][1]
    write("m.xlsx", [header, *lines, ["Total", None, 46]])
    desk("caption", "m.xlsx", "-o", out)
    back(desk, "-o", BACK, results=out)
    header, *lines = cells()
    lines[3][3] = "The other size"
    write("sorted.xlsx", [header, *reversed(lines)])
    edit(BACK, D3=None)
    assert desk("correct", out, "sorted.xlsx").code == desk("correct", out, BACK).code == 0
    assert desk.column(out, "caption") == ["photo 0", None, "photo 2", "The other size", None]
    edit(BACK, B4="photos/new.jpg")
    assert "row 4: no row of the results has its id, media and prompt" in desk("correct", out, BACK).err
    assert desk("correct", out, "m.xlsx").code == 1


def test_the_segments_of_a_video_share_its_row_and_are_corrected_one_by_one(desk):
    desk.write("a.mp4", "a film"), desk.photos(1)
    write("m.xlsx", [["file"], ["a.mp4"], ["photos/00.jpg"]])
    caption(desk, "--segment", 2)
    first, second, _ = desk.column("r.jsonl", "caption")
    back(desk)
    assert cells()[1:] == [["a.mp4", f"[0:00] {first}\n[0:02] {second}"], ["photos/00.jpg", "photo 0"]]
    edit(BACK, B2="All of it")
    assert "must give each part once" in desk("correct", "r.jsonl", BACK).err
    edit(BACK, B2=f"[0:00] {first}\n[0:02] The\nend")
    desk("correct", "r.jsonl", BACK)
    assert desk.column("r.jsonl", "corrected") == [False, True, False]
    assert desk.column("r.jsonl", "caption")[1] == "The\nend"


def test_pages_questions_and_typed_fields_get_their_cells_and_come_back(desk, tmp_path):
    def answer(id, page, count, text):
        answers, data = [{"question": "Why?", "answer": text}], {"n": count, "ok": bool(count)}
        return {"page": page} | row(tmp_path / id, answers=answers, data=data, file=id)

    write("m.xlsx", [["file"], ["b.jpg"], ["a.pdf"]])
    rows = [
        answer("a.pdf", 1, 0, "So."),
        answer("a.pdf", 2, 3, "x" * 40_000),
        answer("b.jpg", None, 2, "No."),
    ]
    save(tmp_path / "r.parquet", rows, {"task": "ask", "schema": {"type": "object"}, "pages": True})
    assert "Cut 1" in back(desk, "--workbook", "m.xlsx", "--columns", "data,answers", results="r.parquet")
    header, photo, document = cells()
    assert (header, photo) == (["file", "data.n", "data.ok", "Why?"], ["b.jpg", 2, True, "No."])
    assert document[1:3] == ["[page 1] 0\n[page 2] 3", "[page 1] false\n[page 2] true"]
    edit(BACK, C2=False, B3="[page 1] 5")
    assert desk("correct", "r.parquet", BACK).code == 0
    assert desk.column("r.parquet", "data") == [{"n": 5, "ok": False}, rows[1]["data"], {"n": 2, "ok": False}]
    assert desk.column("r.parquet", "answers")[1][0]["answer"] == "x" * 40_000


def test_macros_stay_in_an_xlsm_file_and_cannot_in_an_xlsx_file(desk):
    lines = products(desk, 1)
    with xlsxwriter.Workbook("m.xlsm") as book:
        book.add_vba_project(io.BytesIO(b"macros"), is_stream=True)
        sheet = book.add_worksheet()
        sheet.write_row("A1", lines[0]), sheet.write_row("A2", lines[1])
    desk("caption", "m.xlsm", "-o", "r.jsonl")
    back(desk)
    assert parts_of("r-results.xlsm")["xl/vbaProject.bin"] == b"macros"
    assert "cannot hold the macros" in back(desk, "-o", BACK) and cells()[1][3] == "photo 0"
    parts = parts_of(BACK)
    assert "xl/vbaProject.bin" not in parts and b"vbaProject" not in parts["xl/_rels/workbook.xml.rels"]
    assert b"macroEnabled" not in parts["[Content_Types].xml"]


def test_a_secret_stays_in_the_users_cell_and_in_none_of_ours(desk):
    url = "https://bob:hunter2@shop.example/a.jpg"
    write("m.xlsx", [["image"], [url]])
    caption(desk, "--no-remote")
    said = back(desk)
    assert "your own cells stay as they are" in said and cells()[1][0] == url
    assert "--no-remote" in cells()[1][2] and "hunter2" not in said + cells()[1][2]


def test_a_link_gets_its_result_and_not_an_old_failure_of_its_shown_text(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "image", "photo"
    book.active["A2"].hyperlink = "a.jpg"
    book.save(tmp_path / "m.xlsx")
    rows = [
        row(tmp_path / "a.jpg", caption="A", image="a.jpg"),
        row(tmp_path / "photo", image="photo", **FAILED),
    ]
    export(save(tmp_path / "r.parquet", rows, {"task": "caption"}), "xlsx", workbook=tmp_path / "m.xlsx")
    assert cells(tmp_path / BACK) == [["image", "caption"], ["photo", "A"]]


def test_a_copy_that_cannot_be_written_is_one_line_and_leaves_nothing(shop):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    process = shop.start("export", "r.jsonl", "--to", "xlsx", preexec_fn=little_room)
    assert re.fullmatch(
        rf"Error: Cannot write \S*{BACK}: File too large\.\n", process.communicate()[1].decode()
    )
    assert not [name for name in os.listdir() if "r-results" in name]


def test_damage_anywhere_in_the_file_is_a_plain_error_or_harmless(shop):
    whole, parts, chance = Path("m.xlsx").read_bytes(), parts_of("m.xlsx"), random.Random(0)
    for number in range(60):
        Path("bad.xlsx").write_bytes(whole)
        if number % 3:
            part = chance.choice([name for name in parts if name.endswith((".xml", ".rels"))])
            found = chance.choice(
                list(re.finditer(rb'(?<==")[^"]*|(?<=>)\w+(?=<)| \w+="[^"]*"', parts[part]))
            )
            new = (
                found.string[: found.start()]
                + chance.choice([b"", b"x", b"-1"])
                + found.string[found.end() :]
            )
            rewrite("bad.xlsx", lambda name, data, part=part, new=new: new if name == part else data)
        else:
            at = chance.randrange(len(whole))
            Path("bad.xlsx").write_bytes(whole[:at] + chance.randbytes(4) + whole[at + 4 :])
        with contextlib.suppress(VlmbatchError):
            export(Path("r.jsonl"), "xlsx", workbook=Path("bad.xlsx"), overwrite=True)
            assert b">caption<" in parts_of(BACK)["xl/worksheets/sheet2.xml"]


def test_the_hits_of_a_search_are_not_pressed_into_the_workbooks_rows(desk, tmp_path):
    products(desk, 1)
    save(tmp_path / "r.jsonl", [row(tmp_path / "a.jpg", query=query, score=0.5) for query in ("cup", "mug")])
    done = desk("export", "r.jsonl", "--to", "xlsx", "--workbook", "m.xlsx", "--columns", "query")
    assert done.code == 2 and "a row for each hit" in done.err
