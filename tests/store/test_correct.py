import csv
import json
import os
from pathlib import Path

import openpyxl
import pytest

import vlmbatch

OUT = "out.jsonl"


def correct(desk, out, *lines):
    return desk("correct", out, desk.manifest("fixes.jsonl", lines))


def seen(desk, out, *names):
    return [tuple(row.get(name) for name in names or ("caption", "corrected")) for row in desk.rows(out)]


def edit_sheet(name, edits):
    """`edits` maps an id and a header to the new cell."""
    with open(name, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row.update({header: cell for (id, header), cell in edits.items() if id == row["id"]})
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def test_corrections_outlive_reruns_and_keep_the_models_answer(desk, out):
    desk.photos(3)
    desk.write("photos/02.jpg", "decode")
    desk("caption", "photos", "-o", out)
    lines = [{"id": "00.jpg", "caption": "first"}, {"id": "02.jpg", "caption": "a scan"}]
    assert correct(desk, out, *lines).err == f"Corrected 2 rows of {out}.\n"
    correct(desk, out, {"id": "00.jpg", "caption": "mine"})
    os.utime("photos/00.jpg", (5, 5))
    os.rename("photos", "moved")
    desk.write("moved/03.jpg", "new")
    again = desk("caption", "moved", "-o", out, "--retry-errors")
    assert (again.code, again.ran) == (0, ["03.jpg"])
    assert seen(desk, out) == [("mine", True), ("photo 1", False), ("a scan", True), ("new", False)]
    first, second, failed, _ = desk.rows(out)
    assert (json.loads(first["original"]), second["original"]) == ({"caption": "photo 0"}, None)
    assert (failed["error"], json.loads(failed["original"])["error_kind"]) == (None, "decode")
    assert "state: finished" in desk("status", out).out
    with vlmbatch.Model() as model:
        results = list(model.caption("moved", output=out))
    assert [(one.caption, one.corrected) for one in results][:2] == [("mine", True), ("photo 1", False)]
    assert results[0].original == {"caption": "photo 0"}
    assert vlmbatch.to_arrow(results).to_pylist() == desk.rows(out)


def test_a_row_can_be_marked_right_and_a_correction_withdrawn(desk):
    desk.photos(2)
    desk("caption", "photos", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "caption": "photo 0"}, {"id": "01.jpg", "caption": "x"})
    assert seen(desk, OUT) == [("photo 0", True), ("x", True)]
    assert correct(desk, OUT, {"id": "01.jpg", "caption": "x"}).err.startswith("Nothing to correct")
    correct(desk, OUT, {"id": "01.jpg", "corrected": False})
    assert seen(desk, OUT) == [("photo 0", True), ("photo 1", False)]


def test_an_id_may_be_typed_with_spaces_or_another_form_of_its_accents(desk):
    desk.write("photos/cafe\u0301.jpg", "photo")
    desk("caption", "photos", "-o", OUT)
    desk("correct", OUT, desk.write("fixes.csv", "ID;Caption\n caf\xe9.jpg ;mine\n"))
    assert seen(desk, OUT) == [("mine", True)]


def test_a_correction_does_not_pass_to_another_photo(desk):
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "caption": "mine"})
    desk.write("photos/00.jpg", "another")
    assert 'no longer holds: {"caption": "mine"}' in desk("caption", "photos", "-o", OUT).err
    assert seen(desk, OUT) == [("another", False)]


def test_corrections_of_a_shard_and_of_the_merged_file_outlive_merge(desk):
    ids = desk.photos(6)
    for number in (0, 1):
        desk("caption", "photos", "--shard", f"{number}/2", "-o", f"{number}.jsonl")
    in_shard, other = desk.column("1.jsonl")[-1], desk.column("0.jsonl")[-1]
    correct(desk, "1.jsonl", {"id": in_shard, "caption": "first"})
    assert desk("merge", "0.jsonl", "1.jsonl", "-o", OUT).code == 0
    correct(desk, "0.jsonl", {"id": other, "caption": "older"})
    correct(desk, OUT, {"id": other, "caption": "b"}, {"id": in_shard, "caption": "older"})
    correct(desk, "1.jsonl", {"id": in_shard, "caption": "a"})
    desk("merge", "0.jsonl", "1.jsonl", "-o", OUT)
    assert desk.column(OUT) == ids
    assert {row["id"]: row["caption"] for row in desk.rows(OUT) if row["corrected"]} == {
        in_shard: "a",
        other: "b",
    }


def test_start_or_source_picks_among_rows_of_one_id_and_an_ambiguous_line_applies_nothing(desk):
    desk.write("a.mp4", "film")
    desk.write("b.mp4", "clip")
    desk("caption", desk.write("m.csv", "id,video\nx,a.mp4\nx,b.mp4\n"), "--segment", 2, "-o", OUT)
    before, source = Path(OUT).read_bytes(), str(desk.folder / "b.mp4")
    good = {"id": "x", "source": source, "start": 2, "caption": "mine"}
    refused = correct(desk, OUT, good, {"id": "x", "start": 2, "caption": "?"})
    assert (refused.code, Path(OUT).read_bytes()) == (1, before)
    assert "fixes.jsonl, line 2: 2 rows have the id 'x'" in refused.err
    correct(desk, OUT, good)
    assert desk.column(OUT, "caption") == ["film", "film", "clip", "mine"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ({"id": "gone.jpg", "labels": []}, "has no row with the id 'gone.jpg'"),
        ({"labels": []}, "has no id"),
        ({"id": "00.jpg", "lables": []}, "has nothing to set; give label"),
        ({"id": "00.jpg", "labels": 3}, "labels must be a list, each item text, not 3"),
    ],
)
def test_a_bad_line_is_named(desk, line, said):
    desk.photos(1)
    desk("classify", "photos", "--labels", "a,b", "--multi-label", "-o", OUT)
    refused = correct(desk, OUT, line)
    assert (refused.code, "fixes.jsonl, line 1" in refused.err, said in refused.err) == (1, True, True)


@pytest.mark.parametrize("columns", [None, ("id", "caption")])
def test_of_an_edited_sheet_only_changed_cells_count(desk, out, columns):
    desk.photos(4)
    desk.write("photos/03.jpg", "=1+1")
    desk("caption", "photos", "-o", out)
    desk("export", out, "--to", "csv", "-o", "sheet.csv")
    if columns:
        desk.write("sheet.csv", "id,caption\n00.jpg,photo 0\n01.jpg,photo 1\n02.jpg,photo 2\n03.jpg,'=1+1\n")
    correct(desk, out, {"id": "02.jpg", "caption": "since the export"})
    edit_sheet("sheet.csv", {("01.jpg", "caption"): "007"})
    assert desk("correct", out, "sheet.csv").err == f"Corrected 1 row of {out}.\n"
    assert seen(desk, out) == [("photo 0", False), ("007", True), ("since the export", True), ("=1+1", False)]


def test_a_sheets_questions_and_own_columns(desk):
    desk.photos(2)
    desk("ask", "photos", "-q", "Who?", "-q", "Why?", "-o", OUT)
    desk("export", OUT, "--to", "csv", "-o", "sheet.csv")
    edit_sheet("sheet.csv", {("01.jpg", "Why?"): "because"})
    desk("correct", OUT, "sheet.csv")
    answers = [[one["answer"] for one in row] for row in desk.column(OUT, "answers")]
    assert answers == [["photo 0 Who?", "photo 0 Why?"], ["photo 1 Who?", "because"]]

    desk.write("m.csv", "image,labels\nphotos/00.jpg,own\n")
    desk("classify", "m.csv", "--labels", "a,b", "--multi-label", "-o", "tags.jsonl")
    desk("correct", "tags.jsonl", desk.write("x.csv", 'labels,result_labels,id\nown,"b, c",photos/00.jpg\n'))
    assert seen(desk, "tags.jsonl", "labels", "input_labels") == [(["b", "c"], "own")]


@pytest.mark.parametrize(
    ("line", "label", "labels"),
    [
        ({"labels": ["c", "b"]}, "c", ["c", "b"]),
        ({"labels": ["c", "a"]}, "a", ["c", "a"]),
        ({"labels": []}, None, []),
        ({"label": "c"}, "c", ["c", "b"]),
        ({"label": "b"}, "b", ["a", "b"]),
        ({"label": None}, None, []),
    ],
)
def test_the_best_label_stays_one_of_the_labels(desk, line, label, labels):
    desk.photos(1)
    desk("classify", "photos", "--labels", "a,b,c", "--multi-label", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "label": "a", "labels": ["a", "b"]})
    correct(desk, OUT, {"id": "00.jpg"} | line)
    assert seen(desk, OUT, "label", "labels") == [(label, labels)]


def test_a_jobs_edited_workbook_corrects_one_step_and_clears_its_error(desk, out):
    desk.photos(2)
    desk.write("photos/02.jpg", "decode")
    desk.write("m.csv", "id,image,alt\n" + "".join(f"0010{n},photos/0{n}.jpg,own\n" for n in range(3)))
    steps = (
        '[[step]]\nname = "alt"\ntask = "caption"\n[[step]]\nname = "why"\ntask = "ask"\nquestion = "Why?"\n'
    )
    desk("run", desk.write("job.toml", steps), "m.csv", "-o", out)
    desk("export", out, "--to", "xlsx", "-o", "sheet.xlsx")
    assert desk("correct", out, "sheet.xlsx").err.startswith("Nothing to correct")
    book = openpyxl.load_workbook("sheet.xlsx")
    for column in book.active.iter_cols():
        for row, header in ((1, "alt"), (2, "why"), (3, "result_alt")):
            if column[0].value == header:
                column[row].value = "mine"
    book.save("sheet.xlsx")
    desk("correct", out, "sheet.xlsx")
    assert desk("run", "job.toml", "m.csv", "-o", out, "--retry-errors").ran == ["00102"]
    assert seen(desk, out, "alt", "why", "corrected", "alt_error_kind", "error_kind") == [
        ("photo 0", "photo 0 Why?", False, None, None),
        ("photo 1", "mine", True, None, None),
        ("mine", None, True, None, "decode"),
    ]


def test_a_hand_edited_result_leads_to_correct_which_takes_its_edits(desk):
    desk.photos(2)
    desk("caption", "photos", "-o", OUT)
    edited = desk.write(OUT, Path(OUT).read_text().replace("photo 1", "mine")).read_text()
    assert f"`vlmbatch correct {OUT} {OUT}`" in desk("caption", "photos", "-o", OUT).err
    assert desk("correct", OUT, OUT).code == 0
    assert desk("caption", "photos", "-o", OUT).err.startswith("Nothing to do")
    assert seen(desk, OUT) == [("photo 0", False), ("mine", True)]
    assert Path("out.edited.jsonl").read_text() == edited


def test_a_result_without_its_journal_is_corrected_in_place(desk, out):
    desk.photos(2)
    desk("caption", desk.write("m.csv", "image,original\nphotos/00.jpg,x\nphotos/01.jpg,y\n"), "-o", out)
    os.remove(f"{out}.journal")
    for text in ("first", "mine"):
        assert correct(desk, out, {"id": "photos/01.jpg", "caption": text}).code == 0
    assert seen(desk, out, "caption", "corrected", "original", "input_original") == [
        ("photo 0", False, None, "x"),
        ("mine", True, '{"caption": "photo 1"}', "y"),
    ]
