"""What the releases wrote for every task, with real models. See fixtures/README.md."""

import csv
import json
import os
import shlex
import shutil
from pathlib import Path

import echo_model
import openpyxl
import pytest

from vlmbatch.store.reader import open_results

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
FIRST, SECOND, CORRECTED = "format-1-tasks", "format-2-tasks", "format-2-tasks/corrected"


def commands(release):
    """The command that wrote each output."""
    lines = (FIXTURES / release / "commands.txt").read_text().splitlines()
    return {arguments[-1]: arguments for arguments in map(shlex.split, lines)}


COMMANDS = {FIRST: commands(FIRST), SECOND: commands(SECOND)}
# A plain run continues a merged file.
COMMANDS[SECOND]["merged.parquet"] = ["caption", "photos", "-o", "merged.parquet"]
COMMANDS[CORRECTED] = {
    name: arguments for name, arguments in COMMANDS[SECOND].items() if (FIXTURES / CORRECTED / name).exists()
}
FINISHED = [(kept, name) for kept in COMMANDS for name in COMMANDS[kept] if name != "killed.parquet"]
each_output = pytest.mark.parametrize(("kept", "name"), FINISHED)

ANSWER = {"finish_reason": None}
# What people's corrections left in each row, by its position.
CORRECTIONS = {
    "caption.jsonl": {
        0: {"caption": "A torn print.", "error_kind": None},
        1: {"caption": "Mörchen, a tabby cat, looks up."},
        2: {},  # marked as right; the correction of the next row was withdrawn
    },
    "prompt-column.parquet": {1: {"caption": "Yellow and green."}},
    "template.jsonl": {
        0: {"caption": "Our cat, close up."},
        1: {"caption": "A photo that was lost.", "error_kind": None},
    },
    "classify.parquet": {1: {}, 2: {"label": "cat"}},
    "multi-label.jsonl": {
        0: {"label": None, "labels": []},
        2: {"label": "vehicle", "labels": ["vehicle"]},
        3: {"label": "drink", "labels": ["drink"]},
    },
    "question.parquet": {
        2: {"answers": [{"question": "What colour is it?", "answer": "Red and white."} | ANSWER]}
    },
    "questions.jsonl": {
        1: {
            "answers": [
                {"question": "Is it indoors?", "answer": "Yes, it is indoors.", "finish_reason": "stop"},
                {"question": "What colour is it?", "answer": "Tabby.", "finish_reason": "stop"},
            ]
        }
    },
    "schema.parquet": {3: {"data": {"animal": False, "colour": "blue"}}},
    "localize.jsonl": {
        1: {"boxes": []},
        2: {
            "boxes": [
                {"label": "cup", "x1": 128, "y1": 12, "x2": 310, "y2": 225, "score": None, "time": None}
            ]
        },
    },
    "job.parquet": {
        0: {"blurb": "Our cat, close up.", "colour": "Tabby.", "things": []},
        2: {"topics": ["vehicle"], "facts": {"animal": False, "colour": "blue"}},
        3: {
            "alt": "An espresso.",
            "tags": "espresso, cup",
            "kind": "cat",
            "checks": [
                {"question": "Is it indoors?", "answer": "Yes."} | ANSWER,
                {"question": "Is it alive?", "answer": "No."} | ANSWER,
            ],
        },
        4: {"alt": "A torn print.", "alt_error_kind": None},
    },
    "short-job.jsonl": {1: {"kind": "coffee"}, 3: {}, 5: {"kind_of_light": "Yes."}},
    "failed-step.jsonl": {
        1: {
            "reply": [{"question": "What drink is this?", "answer": "Espresso."} | ANSWER],
            "reply_error_kind": None,
            "error_kind": None,
        },
        2: {"kind": "cat"},
    },
    "segments.jsonl": {1: {"caption": "An espresso."}},
    "pages.parquet": {2: {"caption": "A rocket on its pad."}},
    "absent.jsonl": {2: {"caption": "An espresso."}},
    "part-0.parquet": {1: {"caption": "Corrected in the shard first."}},
    "part-1.parquet": {0: {"caption": "Corrected in the shard last."}},
    "merged.parquet": {
        1: {"caption": "Corrected in the merged file last."},
        2: {"caption": "Corrected in the merged file first."},
    },
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Puts a release's outputs in the working folder, with their inputs as they were."""

    def lay_out(kept):
        for folder in (SECOND, CORRECTED) if kept == CORRECTED else (kept,):
            shutil.copytree(FIXTURES / folder, tmp_path, dirs_exist_ok=True)
        for folder, names in {"photos": ["cat", "coffee", "rocket"], "album": ["cat", "rocket"]}.items():
            Path(folder).mkdir()
            for name in names:
                shutil.copy(ROOT / "sample_data" / f"{name}.jpg", folder)
        Path("photos/broken.jpg").write_text("not a photo")
        for folder in ("photos", "album", "media"):
            for path in Path(folder).glob("*"):
                os.utime(path, (1_700_000_000, 1_700_000_000))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(echo_model.EchoPrompter, "vision_width", 768)  # as the real model's vectors
    return lay_out


def placeless(row):
    """Messages and sources name the folder, which has moved."""
    row = {name: value for name, value in row.items() if name != "source" and name.split("_")[-1] != "error"}
    if row.get("original"):
        row["original"] = placeless(json.loads(row["original"]))
    return row


def brought_up_to_date(row):
    """Format 2 left the model's values in the columns that repeat a step's corrected one."""
    for step in list(row.get("original") or ()):
        if isinstance(row[step], str) and row.get(f"{step}_answers"):
            row[f"{step}_answers"] = [row[f"{step}_answers"][0] | {"answer": row[step]}]
        if f"{step}_label" in row and row[f"{step}_label"] not in row[step]:
            row["original"] |= {f"{step}_label": row[f"{step}_label"]}
            row[f"{step}_label"] = row[step][0]
    return row


def without_null_confidences(value):
    """Answers gain them once a model has been loaded for their output."""
    if isinstance(value, dict):
        kept = (name for name in value if value[name] is not None or not name.endswith("confidence"))
        return {name: without_null_confidences(value[name]) for name in kept}
    return list(map(without_null_confidences, value)) if isinstance(value, list) else value


def results(path):
    return [brought_up_to_date(placeless(without_null_confidences(row))) for row in open_results(path).rows()]


def run_again(desk, kept, name):
    """Only a missing file may be looked for again."""
    arguments = COMMANDS[kept][name]
    again = desk(*arguments)
    assert not set(again.ran) - {"photos/gone.jpg"}, again.err
    return again


@each_output
def test_it_opens_whole(desk, lay_out, kept, name):
    lay_out(kept)
    written = desk.rows(name)
    assert list(open_results(name).rows()) == written
    status = json.loads(desk("status", name, "--json").out)
    failed = sum(row["error"] is not None for row in written)
    assert (status["state"], status["rows"], status["failed"]) == ("finished", len(written), failed)


@each_output
def test_no_photo_is_run_again(desk, lay_out, kept, name):
    lay_out(kept)
    before = results(name)
    is_missing = any(row["error_kind"] == "not_found" for row in before)
    for _ in range(2):
        again = run_again(desk, kept, name)
        assert again.code == (3 if is_missing else 0), again.err
        assert results(name)[: len(before)] == before
        assert kept == FIRST or len(results(name)) == len(before)


@each_output
def test_a_deleted_output_is_rebuilt_from_its_journal(desk, lay_out, kept, name):
    lay_out(kept)
    before = results(name)
    os.remove(name)
    run_again(desk, kept, name)
    assert results(name)[: len(before)] == before
    assert kept == FIRST or len(results(name)) == len(before)


@pytest.mark.parametrize("name", COMMANDS[CORRECTED])
def test_each_correction_stays_on_its_row(desk, lay_out, name):
    lay_out(CORRECTED)
    os.remove(name)
    run_again(desk, CORRECTED, name)
    models, corrections = results(FIXTURES / SECOND / name), CORRECTIONS[name]
    for position, (row, model) in enumerate(zip(results(name), models, strict=True)):
        values = corrections.get(position, {})
        assert bool(row.pop("corrected")) == (position in corrections)
        original = row.pop("original") or {}
        assert row | {"original": values} == brought_up_to_date(model | values | {"original": values})
        assert {column: original[column] for column in values} == {column: model[column] for column in values}


def test_a_killed_run_does_only_the_rest(desk, lay_out):
    """Its journal has one row more than its output."""
    lay_out(SECOND)
    status = json.loads(desk("status", "killed.parquet", "--json").out)
    assert (status["state"], status["rows"]) == ("interrupted", 2)
    again = desk(*COMMANDS[SECOND]["killed.parquet"])
    assert (again.code, again.ran) == (0, ["coffee.jpg", "rocket.jpg"]), again.err
    broken, cat, *rest = results("killed.parquet")
    assert broken["error_kind"] == "decode"
    assert cat["caption"].startswith("A close-up of a cat's face, focusing on")
    assert [(row["id"], row["error_kind"]) for row in rest] == [("coffee.jpg", None), ("rocket.jpg", None)]


def test_the_shards_merge_as_they_did(desk, lay_out):
    lay_out(SECOND)
    assert desk("merge", "part-0.parquet", "part-1.parquet", "-o", "new.parquet").code == 0
    assert results("new.parquet") == results("merged.parquet")


def test_the_later_correction_wins_when_the_shards_are_merged_again(desk, lay_out):
    lay_out(CORRECTED)
    assert desk("merge", "part-0.parquet", "part-1.parquet", "-o", "merged.parquet").code == 0
    assert desk.column("merged.parquet", "caption")[1:3] == [
        "Corrected in the merged file last.",
        "Corrected in the shard last.",
    ]


@pytest.mark.parametrize("name", COMMANDS[CORRECTED])
def test_the_corrections_files_give_the_same_rows_today(desk, lay_out, name):
    """That of `short-job.jsonl` was saved by the release's page."""
    lay_out(SECOND)
    for arguments in map(shlex.split, Path("corrections.txt").read_text().splitlines()):
        if arguments[1] == name:
            done = desk(*arguments)
            assert done.code == 0, done.err
    expected = results(FIXTURES / CORRECTED / name)
    if name == "questions.jsonl":  # the release left the model's `finish_reason` on a person's answer
        expected[1]["answers"][1] |= ANSWER
    assert results(name) == expected


def change_cell(path, row, column, value):
    if path.suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        book.active.cell(row + 2, [cell.value for cell in book.active[1]].index(column) + 1, value)
        book.save(path)
    else:
        header, *lines = csv.reader(path.read_text("utf-8-sig").splitlines(keepends=True))
        lines[row][header.index(column)] = value
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([header, *lines])


@pytest.mark.parametrize("kept", [SECOND, CORRECTED])
@pytest.mark.parametrize("ending", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("name", "position", "column"),
    [("caption.jsonl", 3, "caption"), ("job.parquet", 2, "alt"), ("short-job.jsonl", 6, "kind_of_light")],
)
def test_only_the_changed_cell_of_an_exported_sheet_counts(
    desk, lay_out, kept, ending, name, position, column
):
    """The sheets were exported before any correction, and must undo none."""
    lay_out(kept)
    expected, sheet = results(name), Path("sheets", name).with_suffix(ending)
    change_cell(sheet, position, column, "Typed in the sheet.")
    done = desk("correct", name, sheet)
    assert done.code == 0, done.err
    expected[position] |= {column: "Typed in the sheet.", "corrected": True}
    for row, wanted in zip(results(name), expected, strict=True):
        assert bool(row.pop("corrected")) == bool(wanted.pop("corrected", None))
        assert row | {"original": None} == brought_up_to_date(wanted | {"original": row["original"]}) | {
            "original": None
        }


@pytest.mark.real_model
@pytest.mark.parametrize("kept", ["prompted.jsonl", "classify.jsonl", "embed.parquet"])
def test_float32_results_are_the_same_today(lay_out, smolvlm, command, monkeypatch, kept):
    """New rows must compare with stored ones, where the task still asks the model the same."""
    from vlmbatch.run import session

    monkeypatch.setattr(session, "Session", lambda *_: smolvlm)
    monkeypatch.setattr(smolvlm, "close", lambda: None)
    lay_out(FIRST)
    arguments = COMMANDS[FIRST][kept][:-1]
    code, _, err = command(*arguments, f"new-{kept}", "-m", smolvlm.options.model, "--limit", 2)
    assert code == 3, err
    assert_close(results(f"new-{kept}"), results(kept)[:2])


def assert_close(found, expected):
    """Sums in float32 differ a little between processors. Columns that came later are left out."""
    if isinstance(expected, dict):
        for key in expected:
            assert_close(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    else:
        assert found == (
            pytest.approx(expected, rel=1e-3, abs=1e-4) if isinstance(expected, float) else expected
        )
