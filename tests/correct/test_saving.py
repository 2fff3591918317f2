"""All or nothing, beside other processes, and in linear time."""

import os
import subprocess
import sys
from pathlib import Path

import echo_model
import pytest
from correct.edits import OUT, edit_sheet


@pytest.mark.long
@pytest.mark.parametrize(("name", "how"), [("out.jsonl", "kill"), ("out.parquet", "fill")])
def test_a_kill_or_a_full_disk_leaves_all_or_nothing(desk, name, how):
    paths = os.pathsep.join([os.path.dirname(echo_model.__file__), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, Path(__file__).with_name("kill_correct.py"), name, how]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-2000:]
    assert int(done.stdout) >= 10


def test_a_sheet_is_exported_and_applied_during_a_run(desk):
    desk.photos(2)
    desk("caption", "photos", "-o", OUT)
    desk.photos(3)
    desk.log.write_text("")
    running = desk.start("caption", "photos", "-o", OUT, env={"ECHO_SECONDS": "2"})
    desk.wait_until(lambda: desk.events("row"))
    desk("export", OUT, "--to", "csv", "--columns", "id,caption", "-o", "sheet.csv")
    edit_sheet("sheet.csv", {(1, "caption"): "mine"})
    done = desk("correct", OUT, "sheet.csv")
    assert (done.code, "A run is writing" in done.err, running.wait()) == (0, True, 0)
    assert desk.column(OUT, "caption") == ["photo 0", "mine", "photo 2"]
    assert not Path(f".{OUT}.sheets").exists()


@pytest.mark.parametrize("has_journal", [True, False])
def test_several_at_once_lose_nothing(desk, has_journal):
    ids = desk.photos(4)
    desk("caption", "photos", "-o", OUT)
    if not has_journal:
        os.remove(f"{OUT}.journal")
    files = [desk.manifest(f"{id}.jsonl", [{"id": id, "caption": f"mine {id}"}]) for id in ids]
    processes = [desk.start("correct", OUT, one) for one in files]
    assert [one.wait() for one in processes] == [0] * 4
    assert desk.column(OUT, "caption") == [f"mine {id}" for id in ids]


@pytest.mark.parametrize("form", ["lines", "sheet", "sheet without start"])
def test_the_work_grows_as_the_segments_do(desk, form):
    def calls(count):
        Path(f"{count}.mp4").write_bytes(echo_model.photo("film", count))
        desk("caption", f"{count}.mp4", "--segment", 1, "--frames", 1, "-o", out := f"{count}.jsonl")
        if form == "lines":
            lines = [{"id": f"{count}.mp4", "start": at, "caption": f"mine {at}"} for at in range(count)]
            path = desk.manifest("fixes.jsonl", lines)
        else:
            columns = "id,start,caption" if form == "sheet" else "id,caption"
            desk("export", out, "--to", "csv", "--columns", columns, "-o", path := f"{count}.csv")
            edit_sheet(path, {(at, "caption"): f"mine {at}" for at in range(count) if form == "sheet"})
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            done = desk("correct", out, path)
        finally:
            sys.setprofile(None)
        assert done.err.startswith("Nothing" if "without" in form else f"Corrected {count:,} rows"), done.err
        return len(events)

    calls(5)  # which imports what is needed
    assert calls(250) < 10.5 * calls(25)
