"""Hand-written lines, and what a correction then holds."""

import json
import os
import shutil
from pathlib import Path

import openpyxl
import pytest
from correct.edits import OUT, answers, correct, edit_sheet, page_line, seen
from review.samples import row, save

import vlmbatch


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
    assert "1 correction set aside" in desk("caption", "photos", "-o", OUT).err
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
    edit_sheet("sheet.csv", {(1, "caption"): "007"})
    assert desk("correct", out, "sheet.csv").err == f"Corrected 1 row of {out}.\n"
    assert seen(desk, out) == [("photo 0", False), ("007", True), ("since the export", True), ("=1+1", False)]


def test_a_sheets_questions_and_own_columns(desk):
    desk.photos(2)
    desk("ask", "photos", "-q", "Who?", "-q", "Why?", "-o", OUT)
    desk("export", OUT, "--to", "csv", "-o", "sheet.csv")
    edit_sheet("sheet.csv", {(1, "Why?"): "because"})
    desk("correct", OUT, "sheet.csv")
    assert answers(desk, OUT) == [["photo 0 Who?", "photo 0 Why?"], ["photo 1 Who?", "because"]]

    desk.write("m.csv", "image,labels\nphotos/00.jpg,own\n")
    desk("classify", "m.csv", "--labels", "a,b,c", "--multi-label", "-o", "tags.jsonl")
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
        ({"label": ""}, None, []),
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
        for number, header in ((1, "alt"), (2, "why"), (3, "result_alt")):
            if column[0].value == header:
                column[number].value = "mine"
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


JOB = """
[[step]]
name = "alt"
task = "caption"
[[step]]
name = "tags"
task = "classify"
labels = ["blue", "green", "red"]
multi-label = true
[[step]]
name = "checks"
task = "ask"
question = ["Who?", "Why?"]
"""


def test_a_label_is_matched_to_the_steps_own(desk):
    desk.photos(3)
    desk("classify", "photos", "--labels", "green,light blue", "--other", "None", "-o", OUT)
    refused = desk("correct", OUT, desk.write("a.csv", "id,label\n00.jpg,green\n01.jpg,gren\n"))
    assert (refused.code, "corrected" in desk.rows(OUT)[0]) == (1, False)
    assert "a.csv, line 3: label cannot be 'gren'; the nearest choices are green" in refused.err
    desk.write("a.csv", "id,label\n00.jpg,Green\n01.jpg,LIGHT_BLUE\n02.jpg,none\n")
    assert desk("correct", OUT, "a.csv").code == 0
    assert desk.column(OUT, "label") == ["green", "light blue", "None"]
    assert desk("correct", OUT, "a.csv").err.startswith("Nothing to correct")
    assert json.loads(desk("status", OUT, "--json").out)["set_aside"] == 0


@pytest.mark.parametrize(("flags", "is_open"), [((), False), (("--top-k", 1), True)])
def test_labels_that_examples_added_can_be_given(desk, flags, is_open):
    desk.photos(1)
    for label in ("finch", "heron", "robin"):
        desk.write(f"examples/{label}/a.jpg", f"a {label}")
    desk("classify", "photos", "--labels", "finch,heron", "--examples", "examples", *flags, "-o", OUT)
    assert correct(desk, OUT, {"id": "00.jpg", "label": "finsch"}).code == 1
    assert correct(desk, OUT, {"id": "00.jpg", "label": "eagle"}).code == (0 if is_open else 1)
    assert correct(desk, OUT, {"id": "00.jpg", "label": "robin"}).code == 0
    assert seen(desk, OUT, "label", "corrected") == [("robin", True)]


SCHEMA = {
    "type": "object",
    "required": ["count", "colour"],
    "$defs": {"colour": {"enum": ["green", "red"]}},
    "properties": {
        "count": {"type": "integer", "minimum": 0},
        "colour": {"anyOf": [{"$ref": "#/$defs/colour"}, {"type": "null"}]},
        "price": {"type": "number"},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/colour"}},
        "size": {"enum": [1, 2, "huge"]},
    },
}
DATA = {"count": 1, "colour": "red", "price": 1.5, "parts": ["red"], "size": "1"}


def typed_results(desk):
    return save(desk.folder / "r.parquet", [row(None, "a", data=DATA)], {"task": "ask", "schema": SCHEMA})


@pytest.mark.parametrize(
    ("field", "cell", "value"),
    [
        ("count", "3", 3),
        ("count", "3.0", 3),
        ("colour", "Green", "green"),
        ("price", "12,50", 12.5),
        ("parts", "RED, green", ["red", "green"]),
        ("size", "2", "2"),
    ],
)
def test_a_field_takes_what_its_schema_allows(desk, field, cell, value):
    done = desk("correct", typed_results(desk), desk.write("a.csv", f"id;data.{field}\na;{cell}\n"))
    assert desk.column("r.parquet", "data") == [DATA | {field: value}], done.err


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"count": 2.5}, "data.count must be a whole number, not 2.5"),
        ({"count": True}, "data.count must be a whole number, not true"),
        ({"count": -1}, "data.count does not fit the schema: -1 is less than the minimum of 0"),
        ({"colour": "gren"}, "data.colour cannot be 'gren'"),
        ({"parts": ["red", "blue"]}, "data.parts cannot be 'blue'"),
        ({"price": "1,234"}, "data.price must be a number"),
        ({"price": "NaN"}, "data.price must be a number"),
        ({"size": "3"}, "data.size cannot be '3'"),
        ({"cuont": 1}, "data has no field 'cuont'"),
        ([1], "data must be an object with count"),
    ],
)
def test_a_value_outside_the_schema_is_refused_by_row_and_field(desk, data, said):
    refused = correct(desk, typed_results(desk), {"id": "a", "data": data})
    assert (refused.code, desk.column("r.parquet", "data")) == (1, [DATA])
    assert f"fixes.jsonl, line 1: {said}" in refused.err


def test_a_correction_holds_only_the_answers_that_a_person_changed(desk):
    desk.photos(1)
    ask = "ask", "photos", "-q", "Who?", "-q", "Why?", "-q", "How?", "-o", OUT
    desk(*ask)
    (given,) = desk.column(OUT, "answers")
    correct(desk, OUT, {"id": "00.jpg", "answers": [*given[:2], given[2] | {"answer": "so"}]})
    correct(desk, OUT, {"id": "00.jpg", "Who?": "me"})
    assert (
        "is not asked"
        in correct(desk, OUT, {"id": "00.jpg", "answers": [{"question": "When?", "answer": "now"}]}).err
    )
    desk(*ask, "--overwrite", "--max-tokens", 5)
    assert answers(desk, OUT) == [["me", "photo", "so"]]


def test_a_correction_holds_only_the_fields_that_a_person_changed(desk):
    desk.write("photos/a.jpg", '{"first": "model", "second": "model"}')
    fields = {name: {"type": "string"} for name in ("first", "second")}
    schema = desk.write("s.json", json.dumps({"properties": fields, "allOf": [{"type": "object"}]}))
    print(desk("ask", "photos", "--schema", schema, "-o", OUT).err)
    correct(desk, OUT, {"id": "a.jpg", "data": {"first": "model", "second": "mine"}})
    assert desk.column(OUT, "data") == [{"first": "model", "second": "mine"}]
    desk.write("photos/a.jpg", '{"first": "other", "second": "other"}')
    desk("ask", "photos", "--schema", schema, "-o", OUT)
    assert desk.column(f"{OUT}.set-aside.jsonl", "data") == [{"second": "mine"}]


def test_one_step_of_a_job_is_marked_right_corrected_and_withdrawn(desk):
    desk.photos(1)
    desk("run", desk.write("job.toml", JOB), "photos", "-o", OUT)

    def held(**line):
        done = correct(desk, OUT, {"id": "00.jpg"} | line)
        assert done.code == 0, done.err
        return set(json.loads(desk.rows(OUT)[0]["original"] or "{}"))

    assert held(alt_corrected=True) == {"alt"}
    held(tags=["Red", "blue"])
    assert held(tags_label="green") == {"alt", "tags", "tags_label"}
    assert seen(desk, OUT, "tags_label", "tags") == [("green", ["green", "blue"])]
    assert "do not fit" in correct(desk, OUT, {"id": "00.jpg", "tags": ["blue"], "tags_label": "red"}).err
    assert held(tags_corrected=False, **{"checks.Why?": "so"}) == {"alt", "checks"}
    assert held(corrected=True) >= {"alt", "checks", "tags"}
    assert answers(desk, OUT, "checks") == [["photo 0 Who?", "so"]]
    assert held(corrected=False) == set()


def test_vectors_cannot_be_corrected(desk):
    desk.photos(1)
    desk("embed", "photos", "-o", "v.jsonl")
    assert "has no caption, label" in correct(desk, "v.jsonl", {"id": "00.jpg", "embedding": [1, 0]}).err
    desk("run", desk.write("job.toml", JOB + '[[step]]\nname = "v"\ntask = "embed"\n'), "photos", "-o", OUT)
    assert "has nothing to set" in correct(desk, OUT, {"id": "00.jpg", "v": [1, 0]}).err
    correct(desk, OUT, {"id": "00.jpg", "corrected": True})
    assert "v" not in json.loads(desk.rows(OUT)[0]["original"])


@pytest.mark.parametrize("newer", [{"caption": "second"}, {"corrected": False}])
def test_an_older_file_does_not_undo_a_newer_one(desk, newer):
    desk.photos(2)
    desk("caption", "photos", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "caption": "first"}, name="monday.jsonl")
    correct(desk, OUT, {"id": "00.jpg"} | newer)
    before = Path(OUT).read_bytes()
    assert desk("correct", OUT, "fixes.jsonl").err.startswith("Nothing to correct")
    refused = desk("correct", OUT, "monday.jsonl")
    assert (refused.code, Path(OUT).read_bytes()) == (1, before)
    assert "monday.jsonl, line 1: the caption of 00.jpg has a newer correction" in refused.err
    assert "conflict" in refused.err and "--force" in refused.err
    desk("correct", OUT, "monday.jsonl", "--force")
    assert desk.column(OUT, "caption")[0] == "first"
    correct(desk, OUT, {"id": "00.jpg", "caption": "second"})  # written since, so it is a change of mind
    assert desk.column(OUT, "caption")[0] == "second"


def test_a_pages_line_rests_on_the_value_that_was_seen(desk, out):
    desk.photos(1)
    desk("caption", "photos", "-o", out)
    older = page_line(desk, out, 0, caption="older")
    correct(desk, out, newer := page_line(desk, out, 0, caption="newer"))
    assert correct(desk, out, newer).err.startswith("Nothing to correct")
    assert 'has changed since it was looked at, and is now "newer"' in correct(desk, out, older).err
    newer["seen"]["values"]["caption"].append("newer")  # the same page is edited and saved again
    correct(desk, out, newer | {"caption": "newest"})
    assert desk.column(out, "caption") == ["newest"]


@pytest.mark.parametrize("flags", [(), ("--prune",)])
def test_a_pages_line_follows_its_picture_through_a_star_and_a_new_name(desk, flags):
    desk.photos(2)
    desk("caption", "photos", "-o", OUT)
    lines = [page_line(desk, OUT, number, caption=f"mine {number}") for number in (0, 1)]
    with open("photos/00.jpg", "ab") as file:
        file.write(b"five stars")
    os.rename("photos/01.jpg", "photos/cat.jpg")
    desk("caption", "photos", "-o", OUT, *flags)
    assert correct(desk, OUT, *lines).code == 0
    assert seen(desk, OUT, "id", "caption")[:2] == [("00.jpg", "mine 0"), ("cat.jpg", "mine 1")]


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("is_old_page", [False, True])
def test_mondays_corrections_are_refused_on_tuesdays_results(desk, is_old_page, is_deleted):
    for day in ("monday", "tuesday"):
        desk.write(f"{day}/IMG_0001.jpg", f"same {day}")
        desk("caption", day, "--max-tokens", 4, "-o", f"{day}.jsonl")
    line = page_line(desk, "monday.jsonl", 0, caption="mine")
    if is_old_page:
        del line["seen"]
    if is_deleted:
        shutil.rmtree("monday")
    refused = correct(desk, "tuesday.jsonl", line)
    assert (refused.code, seen(desk, "tuesday.jsonl")) == (1, [("same", None)])
    assert ("it is about" if is_old_page else "is now another picture") in refused.err
    assert correct(desk, "monday.jsonl", line).code == 0


def test_the_set_aside_file_is_taken_as_far_as_it_fits(desk):
    aside, ids = Path(f"{OUT}.set-aside.jsonl"), desk.photos(5)
    desk("classify", "photos", "--labels", "a,b,c", "-o", OUT)
    correct(desk, OUT, *({"id": id, "label": label} for id, label in zip(ids, "bbccb", strict=True)))
    desk.write("photos/00.jpg", "retouched"), desk.write("photos/new.jpg", "cropped")
    os.remove("photos/01.jpg"), os.remove("photos/04.jpg")
    desk("classify", "photos", "--labels", "a,b,d", "-o", OUT, "--overwrite")
    assert desk.column(aside) == ids
    done = desk("correct", OUT, aside)
    assert (done.code, desk.column(aside), done.err.count("Still set aside")) == (0, ids[1:], 4)
    assert "has no row with the id '01.jpg'" in done.err and "label cannot be 'c'" in done.err
    edit_sheet(aside, {(0, "id"): "new.jpg", (1, "label"): "d", (2, "corrected"): False})
    desk("correct", OUT, aside)
    assert desk.column(aside) == ["04.jpg"]
    labels = {one["id"]: one["label"] for one in desk.rows(OUT) if one["corrected"]}
    assert labels == {"00.jpg": "b", "02.jpg": "d", "new.jpg": "b"}
    desk("classify", "photos", "--labels", "a,b,d", "-o", OUT)
    assert desk.column(aside) == ["04.jpg"]


def test_a_line_that_is_set_aside_gives_way_to_a_newer_correction(desk):
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "caption": "of the old photo"})
    desk.write("photos/00.jpg", "another")
    desk("caption", "photos", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "caption": "of the new photo"})
    assert "has a newer correction" in desk("correct", OUT, f"{OUT}.set-aside.jsonl").err
    assert desk.column(OUT, "caption") == ["of the new photo"]


def test_an_old_copy_of_the_set_aside_file_leaves_a_correction_that_holds_again(desk):
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "caption": "mine"})
    desk.write("photos/00.jpg", "another")
    desk("caption", "photos", "-o", OUT)
    shutil.copy(f"{OUT}.set-aside.jsonl", "copy.jsonl")
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    assert desk("correct", OUT, "copy.jsonl").err.startswith("Nothing to correct")
    assert seen(desk, OUT) == [("mine", True)]


def test_a_source_is_still_known_after_its_folder_has_moved(desk):
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    (source,) = desk.column(OUT, "source")
    os.rename("photos", "moved")
    desk("caption", "moved", "-o", OUT)
    correct(desk, OUT, {"id": "00.jpg", "source": source, "caption": "mine"})
    assert seen(desk, OUT) == [("mine", True)]


@pytest.mark.parametrize(
    "use", ['question = "Why?"', 'question = "Why {alt}?"', 'question = "Why?"\nwhen = "alt != \'\'"']
)
def test_a_job_whose_steps_use_others_is_to_be_run_again(desk, use):
    desk.photos(1)
    steps = f'[[step]]\nname = "alt"\ntask = "caption"\n[[step]]\nname = "why"\ntask = "ask"\n{use}\n'
    desk("run", desk.write("job.toml", steps), "photos", "-o", OUT)
    said = correct(desk, OUT, {"id": "00.jpg", "alt": "mine"}).err
    assert ("Run the job again" in said) == ("alt" in use)


@pytest.mark.parametrize("file", ["sheet.csv", OUT])
@pytest.mark.parametrize("typed", ["mine", "cat One?"])
def test_a_cell_picks_among_the_rows_that_ask_one_photo_many_things(desk, file, typed):
    desk.write("a.jpg", "cat")
    rows = [{"image": "a.jpg", "prompt": prompt} for prompt in ("One?", "Two?", "Three?")]
    desk("caption", desk.manifest("in.jsonl", rows), "-o", OUT)
    desk("export", OUT, "--to", "csv", "-o", "sheet.csv")
    header, *lines = Path(file).read_text().replace("cat Two?", typed).splitlines(keepends=True)
    Path(file).write_text("".join([header, *reversed(lines)]))
    assert desk("correct", OUT, file).code == 0
    assert seen(desk, OUT) == [("cat One?", False), (typed, True), ("cat Three?", False)]
    desk("caption", desk.manifest("in.jsonl", rows[1:]), "-o", OUT, "--overwrite")
    assert seen(desk, OUT) == [(typed, True), ("cat Three?", False)]


def test_each_bad_line_is_named_on_a_line_of_its_own(desk):
    desk.photos(1)
    desk("caption", "photos", "-o", OUT)
    *named, last = correct(desk, OUT, *({"id": id, "caption": "x"} for id in range(12))).err.splitlines()
    assert all(f"fixes.jsonl, line {number}: " in text for number, text in enumerate(named, 1))
    assert (len(named), last) == (10, "Error: Nothing was applied, as 12 lines cannot be taken.")
