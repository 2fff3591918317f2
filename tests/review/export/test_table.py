import csv
import json
import os
import resource
import sys
from datetime import date, datetime

import openpyxl
import pytest
from review.samples import FAILED, box, export, job, row, save, scored

from vlmbatch.errors import UsageError


def exported(tmp_path, rows, name="r.jsonl"):
    export(save(tmp_path / name, rows), "csv", tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+A1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1", "\0=1"])
def test_no_cell_or_header_is_a_formula(tmp_path, text):
    answers = [{"question": f"{text}?", "answer": text}]
    (line,) = exported(
        tmp_path, [row(None, text, caption=text, answers=answers, data={"f": text}, **{text: text})]
    )
    filled = {name: cell for name, cell in line.items() if cell}
    assert filled == dict.fromkeys(["id", "caption", f"'{text}?", "data.f", f"'{text}"], f"'{text}")


@pytest.mark.parametrize("name", ["r.jsonl", "r.parquet"])
def test_keeps_every_row_and_every_other_value(tmp_path, name):
    good = row(
        None, "a", caption='Café, "x=1"\n猫', score=-0.5, offset="-12.5", boxes=[box("cat")], seen=True
    )
    first, second = exported(tmp_path, [good, row(None, "b", **FAILED)], name)
    assert (first["caption"], first["score"], first["offset"], first["seen"]) == (
        good["caption"],
        "-0.5",
        "-12.5",
        "true",
    )
    assert json.loads(first["boxes"]) == good["boxes"]
    assert (second["caption"], second["error"]) == ("", "It broke.")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_rows_with_questions_of_their_own_keep_one_cell(tmp_path):
    rows = [row(None, str(n), answers=[{"question": f"Q{n}", "answer": "A"}]) for n in range(101)]
    assert json.loads(exported(tmp_path, rows)[100]["answers"]) == rows[100]["answers"]


def test_replaces_a_file_only_when_told_and_never_the_results(tmp_path):
    results, out = save(tmp_path / "r.jsonl", [row(None, "a")]), tmp_path / "manifest.csv"
    out.write_text("mine")
    for target, overwrite in ((out, False), (results, True), (tmp_path, True)):
        with pytest.raises(UsageError):
            export(results, "csv", target, overwrite=overwrite)
    assert out.read_text() == "mine"
    assert "Wrote 1 row" in export(results, "csv", out, overwrite=True)


def sheet(path):
    return [[cell.value for cell in line] for line in openpyxl.load_workbook(path).active.iter_rows()]


def test_escape_codes_stay_text_on_a_terminal(tmp_path, capsys, monkeypatch):
    results = save(tmp_path / "r.jsonl", [row(None, "a", caption="\x1b[2Jgone\rx\x9b\nnext")])
    export(results, "csv")
    assert '"\x1b[2Jgone\rx\x9b\nnext"' in capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    export(results, "csv")
    assert '"\\x1b[2Jgone\\rx\\x9b\nnext"' in capsys.readouterr().out


def test_a_workbook_has_the_users_columns_first_and_text_stays_text(tmp_path):
    own = {"sku": "00101", "input_label": "=1+1", "price": 2.5, "ean": 2**60, "sold": date(2024, 5, 1)}
    own |= {"note": "<r>\x07&</r>", "link": "https://example.invalid", "image": "a.jpg"}
    rows = [row(tmp_path / "a.jpg", label="=mug", score=0.9, scores=scored(mug=0.9), **own)]
    export(save(tmp_path / "r.parquet", rows), "xlsx", tmp_path / "out.xlsx")
    header, values = sheet(tmp_path / "out.xlsx")
    assert header[:10] == ["sku", "label", *list(own)[2:], "result_label", "error"] and "id" in header
    assert values[:5] == ["00101", "=1+1", 2.5, str(2**60), datetime(2024, 5, 1)]
    assert openpyxl.utils.escape.unescape(values[5]).startswith("<r>\x07&</r>") and values[8] == "=mug"
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert not any(cell.data_type == "f" or cell.hyperlink for cell in cells)


def test_the_manifests_own_id_comes_first_and_a_long_cell_is_reported(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(None, "007", caption="x" * 40_000, name="Mug")])
    assert "Cut 1 because a cell holds 32,767" in export(results, "xlsx")
    header, values = sheet(tmp_path / "r-results.xlsx")
    assert (header[:3], values[0], len(values[2])) == (["id", "name", "caption"], "007", 32_767)
    assert values[2].endswith("x… [cut: too long for a cell]")


def test_a_long_header_and_emoji_are_cut_as_excel_counts_and_the_cut_is_no_correction(desk, tmp_path):
    results = save(tmp_path / "r.jsonl", [row(None, "a", caption="🙂" * 20_000, **{"h" * 40_000: "x"})])
    assert "Cut 2 because" in export(results, "xlsx")
    header, values = sheet(tmp_path / "r-results.xlsx")
    assert all(len(cell.encode("utf-16-le")) // 2 in (32_766, 32_767) for cell in (header[1], values[2]))
    desk("correct", results, "r-results.xlsx")
    assert desk.column(results, "caption") == ["🙂" * 20_000]


def test_no_column_lacks_a_header(tmp_path):
    answers = [{"question": "", "answer": '{"x": 1}'}]
    (line,) = exported(tmp_path, [row(None, "a", answers=answers, data={"x": 1}, **{" ": "theirs"})])
    assert {name: cell for name, cell in line.items() if cell} == {
        "id": "a",
        "data.x": "1",
        "column_6": "theirs",
    }


def test_columns_of_numbers_and_dates_in_a_csv_manifest_are_typed_and_codes_are_not(desk):
    desk.photos(2)
    desk.write(
        "m.csv",
        "image,price,stock,since,zip,ean,article,mixed\n"
        "photos/00.jpg,19.90,-3,2024-05-01,10115,4006381333931,92.750,1\n"
        "photos/01.jpg,5,,2024-05-02 08:30:00,01067,4006381333948,93.750,2024-13-01\n",
    )
    desk("caption", "m.csv", "-o", "r.jsonl")
    desk("export", "r.jsonl", "--to", "xlsx")
    _, first, second = sheet("r-results.xlsx")
    assert first[1:8] == [19.9, -3, datetime(2024, 5, 1), "10115", "4006381333931", "92.750", "1"]
    assert second[1:5] == [5, None, datetime(2024, 5, 2, 8, 30), "01067"]
    assert openpyxl.load_workbook("r-results.xlsx").active["B2"].number_format == "0.00"


@pytest.mark.parametrize("count", [3, 3000])
def test_a_write_that_fails_is_one_line_and_leaves_nothing(desk, tmp_path, count):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    os.mkdir("out")
    save(tmp_path / "out/r.jsonl", [row(None, str(n), caption=f"photo {n}") for n in range(count)])
    process = desk.start("export", "out/r.jsonl", "--to", "xlsx", preexec_fn=little_room)
    (line,) = process.communicate()[1].decode().splitlines()
    assert process.returncode == 1 and "out/r-results.xlsx" in line and "File too large" in line
    assert [name for name in os.listdir("out") if "exports" not in name] == ["r.jsonl"]


def test_columns_are_chosen_in_order_and_by_field_or_question(tmp_path):
    answers = [{"question": "Why?", "answer": "So."}]
    results = save(tmp_path / "r.jsonl", [row(None, "a", answers=answers, data={"x": 1, "y": 2}, Name="n")])
    export(results, "xlsx", tmp_path / "out.xlsx", columns="name, data.y,Why?,id")
    assert sheet(tmp_path / "out.xlsx") == [["Name", "data.y", "Why?", "id"], ["n", 2, "So.", "a"]]
    with pytest.raises(UsageError, match="no column nope"):
        export(results, "csv", columns="id,nope")


def test_the_steps_of_a_job_spread_and_a_weak_label_leaves_the_rest_of_its_row(tmp_path):
    columns = {"kind": "mug", "kind_score": 0.4, "alt": "A mug.", "alt_output_tokens": 3, "sku": "1"}
    columns |= {"info": {"colour": "red"}, "ask": [{"question": "New?", "answer": "Yes"}]}
    steps = {"kind": "classify", "alt": "caption", "info": {"task": "ask", "result": "data"}, "ask": "ask"}
    export(job(tmp_path / "r.parquet", [row(None, "a", **columns)], **steps), "xlsx", min_score=0.5)
    header, values = sheet(tmp_path / "r-results.xlsx")
    assert header[:6] == ["id", "sku", "kind", "alt", "info.colour", "ask.New?"]
    assert values[:6] == ["a", "1", None, "A mug.", "red", "Yes"]
