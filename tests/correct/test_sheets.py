"""Sheets that were exported, and come back after the results have changed."""

import os
import shutil
from pathlib import Path

import openpyxl
import pytest
from correct.edits import OUT, answers, correct, edit_sheet, seen
from review.samples import box, row, save, scored

from vlmbatch.inputs.redaction import with_secrets, without_secrets
from vlmbatch.store.journal import Journal

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMS = ["csv", "stdout", "bare csv", "bare stdout", "xlsx", "bare xlsx", "workbook", "copy"]
each_form = pytest.mark.parametrize("form", FORMS)


def manifest(desk, photos=range(4), ids=None):
    book = openpyxl.Workbook()
    book.active.append(["id", "image"])
    for id, number in zip(ids or "abcd", photos, strict=False):
        book.active.append([id, f"photos/{number:02}.jpg"])
    book.save("m.xlsx")


def caption(desk, *flags, out=OUT):
    return desk("caption", "m.xlsx", "-o", out, *flags)


def export(desk, form, stem="sheet", out=OUT):
    if form == "copy":
        return Path(shutil.copy(out, f"{stem}.jsonl"))
    columns = {"xlsx": "id,source,caption,error"}.get(form, "id,caption" if "bare" in form else None)
    flags = ("--columns", columns) if columns else ()
    if "stdout" in form:
        return desk.write(f"{stem}.csv", desk("export", out, "--to", "csv", *flags).out)
    ending = "csv" if "csv" in form else "xlsx"
    done = desk("export", out, "--to", ending, *flags, "-o", f"{stem}.{ending}", "--overwrite")
    assert ("a copy of m.xlsx" in done.err) == (form == "workbook")
    return Path(f"{stem}.{ending}")


@pytest.fixture
def four(desk):
    """Four rows, of which the first has failed."""
    desk.photos(4)
    os.rename("photos/00.jpg", "away.jpg")
    manifest(desk)
    caption(desk)
    return desk


def retry(desk):
    os.rename("away.jpg", "photos/00.jpg")
    caption(desk)
    return 0


def replace_photo(desk):
    desk.write("photos/01.jpg", "other 1")  # as many tokens as before
    caption(desk)
    return 1


def correct_row(desk):
    correct(desk, OUT, {"id": "b", "caption": "since the export"})
    return 1


def overwrite(desk):
    caption(desk, "--overwrite", "--prompt", "again")
    return 1


@each_form
@pytest.mark.parametrize("change", [retry, replace_photo, correct_row, overwrite])
def test_only_edits_count_and_one_to_a_changed_row_is_a_conflict(four, form, change):
    sheet = export(four, form)
    changed = change(four)
    before, expected = Path(OUT).read_bytes(), four.column(OUT, "caption")
    assert four("correct", OUT, sheet).err.startswith("Nothing to correct")
    if change is not overwrite:
        edit_sheet(sheet, {(2, "caption"): "mine"})
        expected[2] = "mine"
    edit_sheet(clash := shutil.copy(sheet, sheet.with_stem("clash")), {(changed, "caption"): "too late"})
    refused = four("correct", OUT, clash)
    assert (refused.code, Path(OUT).read_bytes()) == (1, before)
    assert f"{clash}, " in refused.err and "Nothing was applied, because of a conflict" in refused.err
    assert four("correct", OUT, sheet).code == 0
    assert four.column(OUT, "caption") == expected
    assert four("correct", OUT, clash, "--force").code == 0
    expected[changed] = "too late"
    assert four.column(OUT, "caption") == expected


@pytest.mark.parametrize("form", ["csv", "bare csv", "bare xlsx", "workbook"])
@pytest.mark.parametrize("change", [retry, replace_photo, correct_row, overwrite])
@pytest.mark.parametrize("stem", ["sheet", "new"])
def test_a_new_sheet_settles_the_conflict_and_the_old_one_is_still_known(four, form, change, stem):
    sheet = export(four, form)
    old, changed = shutil.copy(sheet, sheet.with_stem("old")), change(four)
    edit_sheet(new := export(four, form, stem), {(changed, "caption"): "mine"})
    assert four("correct", OUT, new).err.startswith("Corrected 1 row")
    assert four("correct", OUT, old).err.startswith("Nothing to correct")
    assert four.column(OUT, "caption")[changed] == "mine"


@each_form
def test_a_filtered_sheet_sets_only_its_edits(four, form):
    sheet = export(four, form)
    replace_photo(four)
    edit_sheet(sheet, {(3, "caption"): "mine"}, keep=[1, 2, 3])
    four("correct", OUT, sheet)
    assert seen(four, OUT)[1:] == [("other 1", False), ("photo 2", False), ("mine", True)]


@pytest.mark.parametrize("form", ["csv", "stdout", "bare csv", "bare xlsx", "workbook", "copy"])
@pytest.mark.parametrize("stem", ["sheet", "new"])
def test_the_models_value_can_be_typed_back_into_a_new_sheet(four, form, stem):
    edit_sheet(sheet := export(four, form), {(1, "caption"): "mine"})
    four("correct", OUT, sheet)
    edit_sheet(sheet := export(four, form, stem), {(1, "caption"): "photo 1", (2, "caption"): "other"})
    assert four("correct", OUT, sheet).code == 0
    assert seen(four, OUT)[1:] == [("photo 1", True), ("other", True), ("photo 3", False)]


@each_form
def test_a_sheet_can_be_edited_again_after_it_was_applied(four, form):
    sheet = export(four, form)
    for text in ("first", "second", "photo 1", "third"):
        edit_sheet(sheet, {(1, "caption"): text})
        shutil.copy(sheet, sheet.with_stem(text))
        assert four("correct", OUT, sheet).err.startswith("Corrected 1 row")
        assert four("correct", OUT, sheet).err.startswith("Nothing to correct")
        assert four.column(OUT, "caption")[1] == text
    assert "conflict" in four("correct", OUT, sheet.with_stem("first")).err


def test_a_second_persons_copy_undoes_nothing_even_under_the_same_name(four):
    shutil.copy(sheet := export(four, "bare csv"), "theirs.csv")
    edit_sheet(sheet, {(1, "caption"): "mine"})
    edit_sheet("theirs.csv", {(2, "caption"): "theirs"})
    four("correct", OUT, sheet)
    shutil.copy("theirs.csv", sheet)
    assert "would undo a correction" in four("correct", OUT, sheet).err
    four("correct", OUT, "theirs.csv")
    assert four.column(OUT, "caption")[1:3] == ["mine", "theirs"]


def test_a_sheet_that_is_saved_over_the_next_export_is_still_known(four):
    shutil.copy(sheet := export(four, "workbook"), "open.xlsx")
    replace_photo(four)
    export(four, "workbook")
    edit_sheet(shutil.copy("open.xlsx", sheet), {(2, "caption"): "mine"})
    assert four("correct", OUT, sheet).code == 0
    assert four.column(OUT, "caption")[1:3] == ["other 1", "mine"]


def test_a_short_table_is_written_by_hand_whatever_was_exported(four):
    export(four, "csv")
    replace_photo(four), correct(four, OUT, {"id": "c", "caption": "mine"})
    four("correct", OUT, four.write("fixes.csv", "id,caption\nb,by hand\nc,photo 2\nd,\n"))
    assert seen(four, OUT)[1:] == [("by hand", True), ("photo 2", True), ("photo 3", False)]


def test_a_sheets_flag_marks_a_row_right_and_withdraws(four):
    correct_row(four)
    edit_sheet(sheet := export(four, "csv"), {(1, "corrected"): "FALSE", (2, "corrected"): "TRUE"})
    assert four("correct", OUT, sheet).err.startswith("Corrected 2 rows")
    assert four("correct", OUT, sheet).err.startswith("Nothing to correct")
    assert seen(four, OUT)[1:] == [("photo 1", False), ("photo 2", True), ("photo 3", False)]


@each_form
def test_an_edit_does_not_follow_an_id_to_another_photo(desk, form):
    desk.photos(3)
    manifest(desk, [0, 1, 2], "123")
    caption(desk, "--max-tokens", 5)  # so that all have the same caption
    edit_sheet(sheet := export(desk, form), {(1, "caption"): "mine"})
    manifest(desk, [0, 2, 1], "123")
    caption(desk, "--max-tokens", 5, "--prune")
    assert (desk("correct", OUT, sheet).code, desk.column(OUT, "caption")) == (1, ["photo"] * 3)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "bare stdout"])
def test_mondays_sheet_is_refused_on_tuesdays_results(four, form):
    edit_sheet(sheet := export(four, form), {(1, "caption"): "mine"})
    four.write("photos/01.jpg", "a longer story")
    caption(four, out="tuesday.jsonl")
    assert "conflict" in four("correct", "tuesday.jsonl", sheet).err
    assert four.column("tuesday.jsonl", "caption")[1] == "a longer story"


@pytest.mark.parametrize("form", ["csv", "bare csv"])
@pytest.mark.parametrize("other", ["7", "8"])
def test_an_id_that_lost_its_zeros_is_refused(desk, form, other):
    desk.photos(2)
    manifest(desk, [0, 1], ["007", other])
    caption(desk)
    edit_sheet(sheet := export(desk, form), {(1, "caption"): "kept its zeros"})
    assert desk("correct", OUT, sheet).code == 0
    edit_sheet(sheet := export(desk, form), {(0, "id"): "7", (0, "caption"): "mine"}, keep=[0])
    refused = desk("correct", OUT, sheet)
    assert (refused.code, desk.column(OUT, "caption")) == (1, ["photo 0", "kept its zeros"])
    assert "007" in refused.err or "00.jpg" in refused.err


def test_a_cut_cell_is_no_edit_and_cannot_be_edited(desk):
    results = save(desk.folder / "r.jsonl", [row(None, id, caption=id * 40_000) for id in "abc"])
    desk("export", results, "--to", "xlsx", "--columns", "id,caption", "-o", "s.xlsx")
    edit_sheet("s.xlsx", {(1, "caption"): "short"}, keep=[0, 1])
    desk("correct", results, "s.xlsx")
    assert seen(desk, results) == [("a" * 40_000, False), ("short", True), ("c" * 40_000, False)]
    edit_sheet("s.xlsx", {(0, "caption"): "b" + openpyxl.load_workbook("s.xlsx").active["B2"].value[1:]})
    assert "row 2: caption was cut to fit its cell" in desk("correct", results, "s.xlsx").err


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_what_min_score_left_out_is_no_edit(desk, ending):
    columns = {"where": [box("a", score=0.9), box("b", score=0.1)], "where_width": 9, "where_error": None}
    columns |= {
        "tags": ["a", "b"],
        "tags_label": "a",
        "tags_scores": scored(a=0.9, b=0.55),
        "tags_error": None,
    }
    results = save(desk.folder / "r.jsonl", [{"id": "x"} | columns | {"error": None, "error_kind": None}])
    desk("export", results, "--to", ending, "--min-score", 0.6, "-o", f"s.{ending}")
    done = desk("correct", results, f"s.{ending}")
    assert done.err.startswith("Nothing to correct"), done.err


@pytest.mark.parametrize("kept", ["format-1-tasks", "format-2-tasks", "format-2-tasks/corrected"])
@pytest.mark.parametrize("is_noted", [True, False])
def test_an_untouched_sheet_of_any_task_changes_nothing(desk, kept, is_noted):
    """The journals are old, so the exports note what they show in a file of their own."""
    journals = sorted((FIXTURES / kept).glob("*.journal"))
    assert len(journals) >= 8
    for number, journal in enumerate(one for one in journals if not one.name.startswith(("killed", "embed"))):
        out = Path(shutil.copy(journal.with_suffix(""), "."))
        shutil.copy(journal, ".")
        ending = ("csv", "xlsx")[number % 2 == is_noted]
        desk("export", out, "--to", ending, "-o", sheet := f"{number}.{ending}")
        assert Path(journal.name).read_bytes() == journal.read_bytes()
        if not is_noted:
            os.remove(f".{out}.sheets")
        assert desk("correct", out, sheet).err.startswith("Nothing to correct"), out


def test_one_answer_of_a_stale_sheet_joins_a_correction_of_another(desk):
    desk.photos(2)
    desk("ask", "photos", "-q", "Who?", "-q", "Why?", "-o", OUT)
    edit_sheet(sheet := export(desk, "csv"), {(0, "Who?"): "me"})
    correct(desk, OUT, {"id": "00.jpg", "Why?": "so"})
    desk("correct", OUT, sheet)
    assert answers(desk, OUT)[0] == ["me", "so"]


def test_a_sheet_is_exported_and_applied_where_nothing_can_be_noted(four, monkeypatch):
    def read_only(self, *arguments, open=Journal.__init__):
        open(self, *arguments)
        self.query("PRAGMA query_only = ON")

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "__init__", read_only)
        assert "by its cells alone" in four("export", OUT, "--to", "csv", "-o", "sheet.csv").err
    replace_photo(four)
    edit_sheet("sheet.csv", {(2, "caption"): "mine"})
    four("correct", OUT, "sheet.csv")
    assert seen(four, OUT)[1:3] == [("other 1", False), ("mine", True)]


def test_a_stale_sheet_of_a_result_without_its_journal(four):
    os.remove(f"{OUT}.journal")
    sheet = export(four, "bare csv")
    correct_row(four)
    edit_sheet(sheet, {(2, "caption"): "mine"}, keep=[1, 2])
    four("correct", OUT, sheet)
    assert four.column(OUT, "caption")[1:3] == ["since the export", "mine"]


@each_form
def test_a_link_keeps_its_secrets_when_the_text_around_it_is_edited(four, form):
    links = ["https://shop.example/pay?n=1&token=12345", *(f"ftp://{one}:pw@host.example/a" for one in "xy")]
    text = "Pay at {}, t0day ({} or {}).".format(*links)
    correct(four, OUT, {"id": "b", "caption": text})
    sheet = export(four, form)
    shown = text if form == "copy" else without_secrets(text)
    edit_sheet(
        sheet, {(1, "caption"): shown.replace("t0day", "today"), (2, "caption"): "ftp://host.example/a"}
    )
    assert four("correct", OUT, sheet).code == 0
    assert four.column(OUT, "caption")[1:3] == [text.replace("t0day", "today"), "ftp://host.example/a"]


def test_so_does_a_link_in_a_list_or_an_object():
    link = "https://shop.example/pay?token=12345"
    edited = {"all": ["new", without_secrets(link)], "count": 2}
    assert with_secrets(edited, {"all": [link], "count": 1}) == {"all": ["new", link], "count": 2}
