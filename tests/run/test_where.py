"""`--where` on runs, exports and reports."""

import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import vlmbatch
from vlmbatch.store import identity

OUT = "out.jsonl"
SHEET = """image,price,note
photos/00.jpg,9,x
photos/01.jpg,10,') OR 1 --
photos/02.jpg,n/a,[1]
photos/03.jpg,100,
"""
IDS = [f"photos/{number:02}.jpg" for number in range(4)]


@pytest.fixture
def caption(desk):
    desk.photos(4)
    desk.write("m.csv", SHEET)
    return lambda where, *flags, out=OUT: desk("caption", "m.csv", "--where", where, "-o", out, *flags)


def test_only_the_chosen_rows_run(desk, caption, out):
    done = caption("price > 9", out=out)
    assert (done.code, desk.column(out), sorted(done.ran)) == (0, IDS[1::2], IDS[1::2])
    assert "2 left out by --where" in done.err and "m.csv, line 4 has 'n/a'" in done.err
    assert caption("price > 9", out=out).loads == []


def test_another_condition_adds_its_rows_in_input_order_and_prunes_only_what_is_gone(desk, caption):
    caption("price > 9")
    desk.correct(OUT, {"id": IDS[1], "caption": "Mine."})
    done = caption("price = 9", "--prune")
    assert (done.ran, desk.column(OUT), "absent" in done.err) == (IDS[:1], [*IDS[:2], IDS[3]], False)
    desk.write("m.csv", SHEET.replace("photos/03.jpg,100,\n", "").replace(",10,", ",11,"))
    assert "1 pruned" in caption("0", "--prune").err
    assert [(row["caption"], row["price"]) for row in desk.rows(OUT)] == [("photo 0", "9"), ("Mine.", "11")]
    assert desk("caption", "m.csv", "-o", OUT).ran == [IDS[2]]


@pytest.mark.parametrize("flags", [[], ["--limit", 9], ["--sample", 9]])
def test_a_row_that_is_left_out_keeps_its_result_whatever_has_changed(desk, caption, flags):
    prompt = "--prompt", "Costs {price}."
    caption("1", *prompt)
    before = desk.column(OUT, "caption")
    desk.write("photos/00.jpg", "another")
    Path("photos/02.jpg").unlink()
    desk.write("m.csv", SHEET.replace(",10,", ",11,"))
    done = caption("price = 100", "--prune", *prompt, *flags)
    assert (done.code, done.ran, sorted(desk.column(OUT, "caption"))) == (0, [], before)
    assert sorted(caption("price < 50", *prompt).ran) == IDS[:2]
    assert sorted(desk.column(OUT)) == IDS


def test_a_file_that_is_left_out_is_read_only_to_follow_its_rename(desk, monkeypatch):
    desk.photos(30)  # which are of two sizes
    chosen = "caption", "photos", "-o", OUT, "--where", "id BETWEEN '10.jpg' AND '20.jpg'", "--prune"
    desk(*chosen)
    read = []
    monkeypatch.setattr(
        identity, "file_hash", lambda path, own=identity.file_hash: read.append(path) or own(path)
    )
    assert (desk(*chosen).ran, read) == ([], [])
    Path("photos/10.jpg").rename("photos/x.jpg")
    assert (desk(*chosen).ran, desk.column(OUT, "caption")[-1]) == ([], "photo 10")


def test_limit_and_sample_count_the_chosen_rows(desk, caption):
    assert caption("price > 9", "--limit", 1).ran == [IDS[1]]
    assert sorted(caption("price > 9", "--sample", 2, out="sample.jsonl").ran) == IDS[1::2]


def test_shards_merge_only_with_one_condition(desk, caption):
    def merged(*conditions):
        for number, where in enumerate(conditions):
            caption(where, "--shard", f"{number}/2", out=f"part-{number}.jsonl")
        return desk("merge", "part-0.jsonl", "part-1.jsonl", "-o", OUT).code

    assert (merged("price >= 9", "price >= 9"), desk.column(OUT)) == (0, [*IDS[:2], IDS[3]])
    assert merged("price >= 9", "1") == 1


@pytest.mark.parametrize("where", ["prize > 9", "price >", "caption = 'x'"])
def test_a_wrong_condition_is_refused_before_any_work(desk, caption, where):
    refused = caption(where)
    assert (refused.code, refused.loads, list(desk.folder.glob("*out*"))) == (2, [], [])
    assert where == "price >" or "there are id, source, image, price, note." in refused.err


def test_a_row_that_cannot_be_judged_is_named_and_stops_no_other(desk, caption):
    done = caption("json_array_length(note) = 1")
    assert (done.code, desk.column(OUT)) == (3, [IDS[2]])
    assert "m.csv, line 2 is left out" in done.err and "malformed JSON" in done.err


def test_a_line_that_cannot_be_read_is_still_an_error_row(desk):
    desk.photos(1)
    desk.write("m.jsonl", '{"image": "photos/00.jpg", "n": 1}\n{"image": \n')
    done = desk("caption", "m.jsonl", "--where", "n > 1", "-o", OUT)
    assert (done.code, desk.column(OUT, "error_kind")) == (3, ["manifest"])


def test_a_folder_an_id_column_and_a_job_file(desk, caption):
    assert desk("embed", "photos", "--where", "id LIKE '01%'", "--dry-run").out.count("\n") == 1
    assert caption("price = 10", "--id-column", "price").ran == ["10"]
    desk.write("job.toml", 'where = "price = 9"\n[[step]]\ntask = "caption"\n')
    assert desk("run", "job.toml", "m.csv").ran == IDS[:1]
    with vlmbatch.Model() as model:
        assert [one.id for one in model.run("job.toml", "m.csv")] == IDS[:1]


def test_python_chooses_among_any_inputs(desk, caption):
    frame = pd.read_csv("m.csv").set_axis(list("abcd"))
    with vlmbatch.Model() as model:
        assert list(model.caption(frame, where="price > 9").to_pandas().index) == ["b", "d"]
        asked = model.ask(iter(frame.to_dict("records")), per_input=list("ABCD"), where="price > 9")
        assert [(one.index, one.answers[0].question) for one in asked] == [(1, "B"), (3, "D")]
        assert len(model.caption("m.csv", where="0").to_arrow()) == 0
        with pytest.raises(vlmbatch.UsageError, match=r"^where names prize"):
            list(model.caption(frame, where="prize > 9"))


def test_a_sheet_and_a_report_have_the_chosen_rows(desk, caption, out):
    caption("1", out=out)
    where = "--where", "price > 9 AND caption LIKE 'photo%'"
    assert desk("export", out, "--to", "csv", "--columns", "id", *where).out.split() == ["id", *IDS[1::2]]
    assert desk("report", out, *where).code == 0
    assert [json.dumps(id) in Path("out.html").read_text() for id in IDS] == [False, True] * 2
    nothing = desk("export", out, "--to", "csv", "--columns", "id", "--where", "0")
    assert (nothing.code, nothing.out.split(), "meets --where" in nothing.err) == (0, ["id"], True)
    for command in (["report", out, "-o", "no.html"], ["export", out, "--to", "sidecar", "-o", "no"]):
        refused = desk(*command, "--where", "prize > 9")
        assert (refused.code, "there are id, source, caption" in refused.err) == (2, True)
    assert not list(desk.folder.glob("no*"))


def test_a_training_set_follows_the_condition_but_keeps_hand_work(desk, caption):
    caption("1")

    def export(where):
        assert desk("export", OUT, "--to", "sidecar", "-o", "set", "--where", where).code == 0
        return sorted(path.stem[-2:] for path in Path("set").glob("*.txt"))

    assert export("price >= 9") == ["00", "01", "03"]
    next(Path("set").glob("*01.txt")).write_text("Mine.")
    assert export("price = 100") == export("0") == ["01", "03"]
    assert export("1") == ["00", "01", "02", "03"]


def test_a_workbook_keeps_its_other_rows_and_their_blanks_are_no_edits(desk, caption):
    pd.read_csv("m.csv").to_excel("m.xlsx", index=False)
    desk("caption", "m.xlsx", "-o", OUT)
    assert desk("export", OUT, "--to", "xlsx", "-o", "back.xlsx", "--where", "price > 9").code == 0
    book = openpyxl.load_workbook("back.xlsx")
    assert [cell.value for cell in book.active["D"]] == ["caption", None, "photo 1", None, "photo 3"]
    book.active["D3"] = "Mine."
    book.save("back.xlsx")
    assert desk("correct", OUT, "back.xlsx").code == 0
    assert desk.column(OUT, "caption") == ["photo 0", "Mine.", "photo 2", "photo 3"]


def test_a_namesake_that_is_left_out_still_shares_the_sidecar(desk):
    desk.photos(1)
    Path("photos/00.png").write_bytes(Path("photos/00.jpg").read_bytes())
    desk("caption", "photos", "-o", OUT)
    assert "share one sidecar" in desk("export", OUT, "--to", "sidecar", "--where", "id = '00.jpg'").err


def test_when_refuses_a_wrong_field_of_the_input_and_names_a_cell_that_is_no_number(desk):
    desk.photos(1)
    desk.manifest("m.jsonl", [{"image": IDS[0], "item": {"price": "n/a"}}])
    for field, code, said in (("prize", 2, "item has only price"), ("price", 0, "line 1 has 'n/a'")):
        desk.write("job.toml", f'[[step]]\ntask = "caption"\nwhen = "item.{field} > 9"\n')
        done = desk("run", "job.toml", "m.jsonl")
        assert (done.code, done.steps, said in done.err) == (code, [], True), done.err
