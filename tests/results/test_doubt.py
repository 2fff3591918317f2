import json
import math
import os
import shlex
import shutil
from pathlib import Path

import pytest

from vlmbatch.results.doubt import Doubt
from vlmbatch.results.kinds import KINDS
from vlmbatch.results.steps import JobColumns, StepColumns
from vlmbatch.tasks.ask import text

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROSE = "A tabby cat lies on a wooden floor and looks up at the camera with its wide green eyes."


def answers(*pairs):
    return [{"question": f"{n}?", "answer": one, "confidence": p} for n, (one, p) in enumerate(pairs)]


def scores(*values):
    return [{"label": str(value), "score": value} for value in values]


@pytest.mark.parametrize(
    ("kind", "row", "is_doubtful"),
    [
        ("label", {"label": "a", "score": 0.79}, True),
        ("label", {"label": "a", "score": 0.8}, False),
        ("label", {"label": None, "score": None, "scores": scores(0.9, 0.1)}, True),
        ("label", {"label": "a", "score": 0.5, "corrected": True}, False),
        ("labels", {"labels": [], "label": None, "scores": scores(0.3, 0.1)}, False),
        ("labels", {"labels": ["a"], "scores": scores(0.99, 0.45)}, True),
        ("answers", {"answers": answers(("Yes", 0.99), ("No", 0.6))}, True),
        ("answers", {"answers": answers(("Yes", 0.99), ("No", None))}, False),
        ("answers", {"answers": answers((PROSE, 0.5))}, False),
        ("answers", {"answers": answers((PROSE, 0.1))}, True),
        ("data", {"data": {"a": PROSE, "b": 1}, "confidence": {"a": 0.5, "b": 0.9}}, False),
        ("data", {"data": {"a": PROSE, "b": None}, "confidence": {"a": 0.5, "b": 0.6}}, True),
        ("data", {"data": 4, "data_confidence": 0.4, "error_kind": None, "confidence": 1}, True),
        ("data", {"data": None, "confidence": 0.4, "error_kind": "parse"}, False),
        ("boxes", {"boxes": [{"score": 0.4}, {"score": 0.1}]}, True),
        ("boxes", {"boxes": [{"score": 0.4}, {"score": None}]}, False),
        ("caption", {"caption": PROSE}, False),
        ("caption", {"caption": PROSE, "logprobs": [{"logprob": math.log(0.2)}]}, True),
        ("query", {"query": "a dog", "score": 0.1}, False),
    ],
)
def test_each_kind_has_its_own_limit(kind, row, is_doubtful):
    assert Doubt(JobColumns([StepColumns("", KINDS[kind])]), list(row)).holds(row) == is_doubtful


def test_a_second_opinion_replaces_the_first():
    row = {"quick": "a", "quick_score": 0.5, "slow": "b", "slow_score": 0.9}
    steps = [StepColumns("quick", KINDS["label"]), StepColumns("slow", KINDS["label"], otherwise="quick")]
    assert Doubt(JobColumns(steps[:1]), list(row)).holds(row)
    assert not Doubt(JobColumns(steps), list(row)).holds(row)
    assert Doubt(JobColumns(steps), list(row)).holds(row | {"slow_score": 0.7})


@pytest.fixture
def unsure(desk, monkeypatch):
    """The toy model is unsure of the photos that show a blur."""
    monkeypatch.setattr(text, "of_words", lambda answer, _: 0.55 if "blur" in answer.text else 0.95)
    for name, shown in {"a": "cat", "b": "blur", "c": "blur 2"}.items():
        desk.write(f"photos/{name}.jpg", shown)


def status(desk, out):
    return json.loads(desk("status", out, "--json").out)["doubtful"]


def test_the_summary_and_status_count_them_until_they_are_corrected(desk, unsure, out):
    said = f"2 rows are worth a look: `vlmbatch report {out} --where doubtful`.\n"
    for _ in range(2):
        assert desk("ask", "photos", "-q", "What?", "-o", out).err.endswith(said)
    assert (
        f"worth a look: 2\n  to see them: vlmbatch report {out} --where doubtful" in desk("status", out).out
    )
    desk.correct(out, {"id": "b.jpg", "answers": [{"question": "What?", "answer": "A dog"}]})
    assert [row["answers"][0]["confidence"] for row in desk.rows(out)] == [0.95, 1, 0.55]
    assert "1 row is worth a look" in desk("ask", "photos", "-q", "What?", "-o", out).err
    assert status(desk, out) == 1
    os.remove(f"{out}.journal")
    assert status(desk, out) == 1


@pytest.mark.parametrize("own", ["note", "doubtful"])
def test_the_command_works_as_printed_and_its_condition_elsewhere_too(desk, unsure, out, own):
    desk.manifest("m.jsonl", [{"image": f"photos/{name}.jpg", own: "no"} for name in "abc"])
    out = f"my {out}"
    command = shlex.split(desk("ask", "m.jsonl", "-q", "What?", "-o", out).err.split("`")[1])
    assert desk(*command[1:]).code == 0
    page = Path("my out.html").read_text()
    assert [name for name in "abc" if f"photos/{name}.jpg" in page] == ["b", "c"]
    assert desk("caption", out, *command[-2:]).ran == ["photos/b.jpg", "photos/c.jpg"]
    sheet = desk("export", out, "--to", "csv", "--columns", "id", "--where", f"NOT {command[-1]}").out
    assert sheet.split()[1:] == ["photos/a.jpg"]


def test_rows_on_stdout_are_counted_too(desk, unsure):
    assert "2 rows are worth a look; with -o FILE" in desk("ask", "photos", "-q", "What?").err
    assert "worth a look" not in desk("ask", "photos/a.jpg", "-q", "What?").err


JOB = """
[[step]]
name = "what"
task = "ask"
question = "What?"

[[step]]
name = "again"
task = "caption"
when = "what_confidence < 0.8"
"""


def test_a_step_with_one_question_has_a_column_that_later_steps_test(desk, unsure, out):
    desk.write("job.toml", JOB)
    assert desk("run", "job.toml", "photos", "-o", out).code == 0
    assert desk.column(out, "what_confidence") == [0.95, 0.55, 0.55]
    assert desk.column(out, "again") == [None, "blur", "blur 2"]
    desk.correct(out, {"id": "b.jpg", "what": "A dog"})
    assert "1 row is worth a look" in desk("run", "job.toml", "photos", "-o", out).err
    assert desk.column(out, "what_confidence") == [0.95, 1, 0.55]
    assert desk.column(out, "again") == [None, None, "blur 2"]


@pytest.mark.parametrize("name", ["questions.jsonl", "question.parquet"])
def test_the_rows_of_an_earlier_release_have_null_beside_new_ones(desk, name):
    folder = FIXTURES / "format-2-tasks"
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    commands = map(shlex.split, (folder / "commands.txt").read_text().splitlines())
    command = next(one for one in commands if one[-1] == name)
    assert status(desk, name) == 0
    desk.write("more/new.jpg", "new")
    assert desk(command[0], "more", *command[2:]).ran == ["new.jpg"]
    new, *old = ([one["confidence"] for one in row["answers"]] for row in desk.rows(name) if row["answers"])
    assert all(new) and old and not any(one is not None for row in old for one in row)


def test_an_earlier_releases_labels_are_counted(desk):
    shutil.copytree(FIXTURES / "format-2-tasks", ".", dirs_exist_ok=True)
    low = sum(row["score"] < 0.8 for row in desk.rows("classify.parquet") if row["score"])
    assert status(desk, "classify.parquet") == low
