"""The command line on the real engine, with a tiny random model."""

import json
import subprocess
import sys
from pathlib import Path

import tiny

CAT = Path(__file__).parents[2] / "sample_data" / "cat.jpg"
AS_INSTALLED = "import sys; sys.modules['torch'] = None; from vlmbatch.cli import main; main()"


def test_broken_files_among_good_ones_give_three_error_rows_and_exit_code_3(tmp_path):
    photo = CAT.read_bytes()
    files = {"a": photo, "b": photo[: len(photo) // 2], "c": b"", "d": b"<html></html>", "e": photo}
    (photos := tmp_path / "photos").mkdir()
    for name, data in files.items():
        (photos / f"{name}.jpg").write_bytes(data)
    model = tiny.build("smolvlm", tmp_path / "model")
    command = [sys.executable, "-c", AS_INSTALLED, "caption", photos, "-m", model, "--max-tokens", "4"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row["error_kind"] for row in rows] == [None, "decode", "decode", "decode", None]
    assert rows[0]["caption"] == rows[4]["caption"] is not None
    assert [line.partition(":")[0] for line in done.stderr.splitlines()] == [
        "Loading the model.",
        "Model",
        "Done",
    ]
