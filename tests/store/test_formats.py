"""Outputs of every format version so far must stay readable, and their runs must go on."""

import fcntl
import json
import os
import resource
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from vlmbatch.store import journal
from vlmbatch.store.reader import open_results

FIXTURES = Path(__file__).parents[1] / "fixtures"
PHOTOS = {"cat.jpg": "a cat", "broken.jpg": "decode", "café.jpg": "un café", "dog.jpg": "a dog"}
MANIFEST = "image,label,sku\n" + "".join(f"{name},{name[:-4]},00{at}\n" for at, name in enumerate(PHOTOS))
COMMAND = "caption", "photos.csv", "--max-tokens", 32
EXPECTED = [
    ("cat.jpg", "a cat", None, "cat", "000"),
    ("broken.jpg", None, "decode", "broken", "001"),
    ("café.jpg", "un café", None, "café", "002"),
    ("dog.jpg", "a dog", None, "dog", "003"),
]


def lay_out_inputs(folder):
    for name, text in PHOTOS.items():
        (folder / name).write_text(text, "utf-8")
        os.utime(folder / name, (1_700_000_000, 1_700_000_000))
    (folder / "photos.csv").write_text(MANIFEST, "utf-8")


def essence(rows):
    return [tuple(row[key] for key in ("id", "caption", "error_kind", "input_label", "sku")) for row in rows]


@pytest.fixture(params=range(1, journal.FORMAT + 1))
def old(request, desk):
    shutil.copytree(FIXTURES / f"format-{request.param}", desk.folder, dirs_exist_ok=True)
    lay_out_inputs(desk.folder)


def test_a_result_file_is_read_with_its_settings(desk, old, out):
    results = open_results(out)
    assert essence(results.rows()) == EXPECTED
    assert results.settings.items() >= {"task": "caption", "model": "scripted/v1", "max_tokens": 32}.items()
    assert json.loads(desk("status", out, "--json").out)["errors"] == {"decode": 1}


def test_a_finished_run_has_nothing_to_do(desk, old):
    again = desk(*COMMAND, "-o", "out.jsonl")
    assert (again.code, again.loads) == (0, [])
    assert essence(desk.rows("out.jsonl")) == EXPECTED


def test_a_killed_run_goes_on_with_its_model(desk, old, monkeypatch):
    monkeypatch.setenv("ECHO_RELEASE", "2")
    desk.write("dog.jpg", "a dog")
    resumed = desk(*COMMAND, "-o", "killed.parquet")
    assert (resumed.ran, resumed.loads[0]["model"]) == (["dog.jpg"], "scripted/v1")
    assert essence(desk.rows("killed.parquet")) == EXPECTED


@pytest.mark.parametrize("version", range(2, journal.FORMAT + 1))
def test_corrections_and_vectors_are_read(desk, version):
    shutil.copy(FIXTURES / f"format-{version}/corrected.jsonl.journal", desk.folder)
    lay_out_inputs(desk.folder)
    assert desk(*COMMAND, "--embeddings", "-o", "corrected.jsonl").loads == []
    cat = desk.rows("corrected.jsonl")[0]
    assert (cat["caption"], cat["original"]) == ("a kitten", '{"caption": "a cat"}')
    assert cat["embedding"] == pytest.approx([0.99503719, 0.09950372])


def test_a_newer_format_is_refused_and_left_as_it_is(desk, out):
    desk.photos(1)
    desk("caption", "photos", "-o", out)
    with closing(sqlite3.connect(f"{out}.journal")) as database:
        database.execute(f"PRAGMA user_version = {journal.FORMAT + 1}")
    written = Path(f"{out}.journal").read_bytes()
    for command in (("caption", "photos", "-o", out), ("status", out)):
        assert "written by a newer vlmbatch" in desk(*command).err
    assert Path(f"{out}.journal").read_bytes() == written


@pytest.fixture
def corrected(desk):
    """Returns the command that goes on with a corrected journal of format 2."""
    shutil.copy(FIXTURES / "format-2/corrected.jsonl.journal", desk.folder)
    lay_out_inputs(desk.folder)
    return *COMMAND, "--embeddings", "-o", "corrected.jsonl"


def test_reading_an_old_journal_leaves_it_as_it_is(desk, corrected):
    assert json.loads(desk("status", "corrected.jsonl", "--json").out)["corrected"] == 1
    desk(*corrected, "--dry-run")
    assert (
        Path("corrected.jsonl.journal").read_bytes()
        == (FIXTURES / "format-2/corrected.jsonl.journal").read_bytes()
    )


@pytest.mark.parametrize("is_fatal", [False, True])
@pytest.mark.parametrize("room", [9_000, 29_000])
def test_a_full_disk_or_a_kill_during_the_migration_leaves_the_old_journal(desk, corrected, room, is_fatal):
    old = Path("corrected.jsonl.journal").read_bytes()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))  # noqa: E731
    full = desk.start(*corrected, preexec_fn=limit, env={"ECHO_DIES_WHEN_FULL": "yes" * is_fatal})
    assert full.wait() == (-signal.SIGXFSZ if is_fatal else 1)
    assert is_fatal or full.stderr.read().decode().startswith("Error: Cannot write corrected.jsonl.journal")
    assert Path("corrected.jsonl.journal").read_bytes() == old
    assert desk(*corrected).loads == []
    assert desk.column("corrected.jsonl", "caption") == ["a kitten", None, "un café", "a dog"]
    assert sorted(map(str, Path().glob("*corrected*"))) == ["corrected.jsonl", "corrected.jsonl.journal"]


def test_a_run_of_an_older_release_keeps_the_migration_away(desk, corrected):
    with open("corrected.jsonl.journal", "rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run is already writing" in desk(*corrected).err


def test_a_torn_or_damaged_line_of_an_old_journal_costs_only_its_row(desk):
    shutil.copytree(FIXTURES / "format-2", desk.folder, dirs_exist_ok=True)
    lay_out_inputs(desk.folder)
    desk.write("dog.jpg", "a dog")
    old = Path("out.jsonl.journal")
    old.write_bytes(old.read_bytes().replace(b'"a dog"', b'"a fog"') + b'1234\t{"clo')
    assert desk(*COMMAND, "-o", "out.jsonl").ran == ["dog.jpg"]
    assert essence(desk.rows("out.jsonl")) == EXPECTED
