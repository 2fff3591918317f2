"""A result's kind is described once, and a new task or kind takes no edit to the source."""

import csv
import json
import re
import shutil
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest
import typer

from vlmbatch.cli import app, config, tasks
from vlmbatch.cli.command import command
from vlmbatch.options.declare import Options
from vlmbatch.options.tasks import TASK_OPTIONS
from vlmbatch.results.kinds import KINDS, Kind
from vlmbatch.results.steps import JobColumns
from vlmbatch.store import open_results
from vlmbatch.tasks.base import Task

RELEASED = Path(__file__).parent.parent / "fixtures/format-2-tasks"
JOB = '[[step]]\nname = "alt"\ntask = "caption"\n[[step]]\nname = "new"\ntask = "spell"\n'


@dataclass(frozen=True)
class SpellOptions(Options):
    pass


@pytest.fixture(params=["caption", "spelling"])
def main(request, monkeypatch):
    """Adds the task `spell`, of an old kind or of a new one, and gives the name of its column."""
    known = dict(KINDS)

    class SpellingKind(Kind):
        main, details, form = "spelling", ("letters",), "text"

        def lines(self, record):
            yield f"{record['spelling']} ({record['letters']} letters)"

        def confidence(self, record):
            return 0.25

    kind = KINDS[request.param]

    class Spell(Task, SpellOptions):
        name = "spell"

        def kind(self, is_named):
            return kind

        def columns(self, model):
            own = {kind.main: pa.string()} | ({"letters": pa.int64()} if kind.main == "spelling" else {})
            return list(pa.schema(own))

        def work(self, sample, model):
            yield from ()
            sample.record[kind.main] = (text := sample.media[0].visuals[0].key).upper()
            sample.record |= {"letters": len(text)} if kind.main == "spelling" else {}

    def spell(options: SpellOptions, flags: tasks.JobFlags):
        """Spell each photo."""
        tasks._run("spell", options, flags)

    monkeypatch.setitem(sys.modules, "vlmbatch.tasks.spell", types.SimpleNamespace(Spell=Spell))
    monkeypatch.setitem(TASK_OPTIONS, "spell", SpellOptions)
    monkeypatch.setitem(config.COMMAND_OPTIONS, "spell", {})
    monkeypatch.setattr(app.app, "registered_commands", list(app.app.registered_commands))
    app.app.command()(command(spell))
    root = typer.main.get_command(app.app)
    monkeypatch.setattr(app, "root", lambda: root)
    yield kind.main
    KINDS.clear()
    KINDS.update(known)


def in_report(desk, results, block):
    assert desk("report", results, "-o", "r.html", "--thumbnails", 0).code == 0
    return json.loads(re.search(f'class="{block}">(.*)', Path("r.html").read_text())[1])["items"]


@pytest.mark.parametrize("is_step", [False, True])
@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "saved-stdout.jsonl"])
def test_a_new_task_is_shown_exported_and_corrected(desk, main, is_step, out, monkeypatch):
    desk.photos(2)
    run = ("run", desk.write("job.toml", JOB), "photos") if is_step else ("spell", "photos")
    column = "new" if is_step else main
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        lines = desk(*run).out.splitlines()
    text = "PHOTO 1 (7 letters)" if main == "spelling" else "PHOTO 1"
    assert lines[-1] == (f"  new: {text}" if is_step else f"01.jpg: {text}")

    done = desk(*run) if out.startswith("saved") else desk(*run, "-o", out)
    assert done.code == 0, done.err
    if done.out:
        desk.write(out, done.out)
    step = in_report(desk, out, "about")[0]["steps"][-1]
    assert (step["kind"], step["column"]) == ("text", column)
    card = in_report(desk, out, "rows")[1]
    assert card["parts"][-1] == {"value": "PHOTO 1"} | ({"confidence": 0.25} if main == "spelling" else {})
    assert "cells" not in card

    assert desk("export", out, "--to", "csv", "-o", "sheet.csv").code == 0
    sheet = Path("sheet.csv").read_text("utf-8-sig")
    assert [row[column] for row in csv.DictReader(sheet.splitlines())] == ["PHOTO 0", "PHOTO 1"]
    Path("sheet.csv").write_text(sheet.replace("PHOTO 1", "By hand"))
    done = desk("correct", out, "sheet.csv")
    assert done.code == 0, done.err
    assert desk.column(out, column) == ["PHOTO 0", "By hand"]
    assert desk.column(out, "corrected") == [False, True]
    assert in_report(desk, out, "rows")[1]["parts"][-1]["model"] == "PHOTO 1"


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in RELEASED.glob("*.journal") if path.with_suffix("").exists())
)
def test_a_files_columns_tell_the_same_steps_as_its_settings(name, tmp_path):
    for each in (name, f"{name}.journal"):
        shutil.copy(RELEASED / each, tmp_path)
    results = open_results(tmp_path / name)
    assert all(step.settings["model"] for step in results.steps.steps)
    assert JobColumns.guessed(results.schema).steps == results.steps.steps


def test_a_manifests_columns_are_not_taken_for_results():
    ours = ["id", "source", "caption", "finish_reason", "error", "error_kind"]
    theirs = ["answer", "query", "input_score", "weight", "weight_error"]
    (step,) = JobColumns.guessed(pa.schema(dict.fromkeys(ours + theirs, pa.string()))).steps
    assert (step.name, step.kind) == ("", KINDS["caption"])
