"""Every night makes progress, and says how the output stands."""

import echo_model
import pytest

from vlmbatch.media import MediaLoader
from vlmbatch.run.guards import FAULTS_IN_A_ROW
from vlmbatch.store import read_status

OUT = "out.jsonl"


def break_model(monkeypatch, fails_on=lambda text: True):
    def look_at(self, text):
        if fails_on(text):
            raise RuntimeError("the device is lost")

    monkeypatch.setattr(echo_model.EchoRunner, "look_at", look_at)


@pytest.mark.parametrize("count", [3, 150])
def test_a_model_that_fails_on_every_row_stops_the_run_and_leaves_them_to_do(desk, monkeypatch, count):
    desk.photos(count)
    with monkeypatch.context() as patch:
        break_model(patch)
        broken = desk("caption", "photos", "-o", OUT)
    assert (broken.code, len(broken.ran) < 100) == (1, True)
    assert "The model fails on every row" in broken.err
    assert "the device is lost" in broken.err.splitlines()[-1]
    healthy = desk("caption", "photos", "-o", OUT)
    assert (healthy.code, len(healthy.ran)) == (0, count)


def test_many_rows_that_a_sound_model_fails_on_are_errors_and_never_called_finished(desk, monkeypatch):
    bad = FAULTS_IN_A_ROW + 2
    desk.photos(bad)
    desk.write("photos/z.jpg", "good")
    break_model(monkeypatch, lambda text: text.startswith("photo"))
    assert desk("caption", "photos", "-o", OUT, "--batch-size", 1, "--workers", 0).code == 3
    assert desk.column(OUT, "error_kind") == ["model"] * bad + [None]
    again = desk("caption", "photos", "-o", OUT)
    assert (again.code, again.loads) == (0, [])
    assert again.err.startswith(f"Nothing to do: {bad} failed ({bad} model; {bad} from earlier runs")
    assert ", 1 already finished." in again.err
    assert desk("caption", "photos", "-o", OUT, "--quiet").err == ""


def test_dead_links_do_not_starve_new_rows_under_max_errors(desk):
    for number in range(6):
        desk.write(f"photos/-{number}.jpg", "fetch")
    desk.photos(2)
    command = "caption", "photos", "-o", OUT, "--max-errors", 2, "--batch-size", 1, "--workers", 0
    assert [desk(*command).code for _ in range(2)] == [1, 1]
    last = desk(*command)
    assert (last.code, last.ran[:2], len(last.ran)) == (3, ["00.jpg", "01.jpg"], 8)
    assert desk.column(OUT, "caption")[6:] == ["photo 0", "photo 1"]


def test_a_slow_row_does_not_keep_later_ones_from_being_saved(desk, monkeypatch):
    desk.write("photos/-slow.jpg", "slow")
    ids = desk.photos(99)

    def load(self, media, *arguments, load=MediaLoader.load, **more):
        if media.location.endswith("slow.jpg"):
            desk.wait_until(lambda: read_status(desk.folder / OUT)["succeeded"] == 99, 20)
        return load(self, media, *arguments, **more)

    monkeypatch.setattr(MediaLoader, "load", load)
    assert desk("caption", "photos", "-o", OUT, "--batch-size", 1, "--workers", 2).code == 0
    assert desk.column(OUT) == ["-slow.jpg", *ids]


def test_the_log_has_no_secrets_of_a_url(desk):
    desk.write("list.txt", "https://me:hunter2@127.0.0.1/a.jpg?sig=s3cret\n")
    said = desk("caption", "list.txt", "-o", OUT, "--no-remote", "--max-errors", 0).err
    assert "127.0.0.1/a.jpg?" in said
    assert "hunter2" not in said
    assert "s3cret" not in said


def test_ask_without_a_question_is_refused_before_the_model_loads(desk):
    desk.photos(1)
    refused = desk("ask", "photos", "-o", OUT)
    assert (refused.code, refused.loads, "Say what to ask" in refused.err) == (2, [], True)
    assert not list(desk.folder.glob("*out*"))


def test_loading_is_said_before_the_model_loads(desk):
    desk.photos(1)
    failed = desk("caption", "photos", "-m", "no/such")
    assert failed.err.splitlines() == ["Loading the model.", "Error: There is no model no/such."]
