"""Outputs of every format version so far must stay readable, and their runs must go on."""

import json
import os
import shutil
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


def test_corrections_and_vectors_of_format_2_are_read(desk):
    shutil.copy(FIXTURES / "format-2/corrected.jsonl.journal", desk.folder)
    lay_out_inputs(desk.folder)
    assert desk(*COMMAND, "--embeddings", "-o", "corrected.jsonl").loads == []
    cat = desk.rows("corrected.jsonl")[0]
    assert (cat["caption"], cat["original"]) == ("a kitten", '{"caption": "a cat"}')
    assert cat["embedding"] == pytest.approx([0.99503719, 0.09950372])


def test_a_newer_format_is_refused_and_left_as_it_is(desk, out, monkeypatch):
    desk.photos(1)
    with monkeypatch.context() as newer:
        newer.setattr(journal, "FORMAT", journal.FORMAT + 1)
        desk("caption", "photos", "-o", out)
    written = Path(f"{out}.journal").read_bytes()
    for command in (("caption", "photos", "-o", out), ("status", out)):
        assert "written by a newer vlmbatch" in desk(*command).err
    assert Path(f"{out}.journal").read_bytes() == written
