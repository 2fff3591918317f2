"""What the first release wrote for every task, with SmolVLM-256M in float32. See fixtures/README.md."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from vlmbatch.store.reader import open_results

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "tests" / "fixtures" / "format-1-tasks"
COMMANDS = [shlex.split(line) for line in (KEPT / "commands.txt").read_text().splitlines()]
each_command = pytest.mark.parametrize("arguments", COMMANDS, ids=[arguments[-1] for arguments in COMMANDS])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    (photos := tmp_path / "photos").mkdir()
    for name in ("cat", "coffee", "rocket"):
        shutil.copy(ROOT / "sample_data" / f"{name}.jpg", photos)
    (photos / "broken.jpg").write_text("not a photo")
    for photo in photos.iterdir():
        os.utime(photo, (1_700_000_000, 1_700_000_000))
    monkeypatch.chdir(tmp_path)


def results(path):
    """Messages and sources name the folder, which has moved."""
    return [row | {"source": None, "error": None} for row in open_results(path).rows()]


@each_command
def test_it_opens_and_no_photo_is_run_again(desk, folder, arguments):
    before = results(arguments[-1])
    again = desk(*arguments)
    assert not set(again.ran) - {"photos/gone.jpg"}, (
        again.err
    )  # a missing file is looked for in its new place
    assert again.code == (3 if "items.csv" in arguments else 0)
    assert results(arguments[-1])[: len(before)] == before


@pytest.mark.real_model
@pytest.mark.parametrize("kept", ["prompted.jsonl", "classify.jsonl", "embed.parquet"])
def test_float32_results_are_the_same_today(folder, smolvlm, command, monkeypatch, kept):
    """New rows must compare with stored ones, where the task still asks the model the same."""
    from vlmbatch.run import session

    monkeypatch.setattr(session, "Session", lambda *_: smolvlm)
    monkeypatch.setattr(smolvlm, "close", lambda: None)
    (arguments,) = (one[:-1] for one in COMMANDS if one[-1] == kept)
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
