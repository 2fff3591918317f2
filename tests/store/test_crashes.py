import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import echo_model
import pytest

from vlmbatch import files
from vlmbatch.run.session import Session
from vlmbatch.store import store
from vlmbatch.store.publish import Publisher

HERE = Path(__file__).parent


@pytest.mark.long
def test_killed_at_50_random_moments_each_resumed_output_equals_a_whole_run(desk, out):
    done = subprocess.run(
        [sys.executable, HERE / "kill_and_resume.py", out, "50"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "50\n", done.stderr[-2000:]


@pytest.mark.long
@pytest.mark.parametrize("scenario", ["crashing_rows", "plain_kills", "many_nights", "corrected_nights"])
def test_the_nights_after_a_death(desk, scenario):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, HERE / "nights.py", scenario], env=env, capture_output=True, text=True
    )
    assert done.stdout == "passed\n", done.stderr[-2000:]


@pytest.mark.parametrize("is_fatal", [False, True])
def test_a_disk_that_fills_up_leaves_the_earlier_output_and_the_finished_rows(desk, out, is_fatal):
    """The limit's signal kills the process in the middle of one of SQLite's writes."""
    ids = [f"{number:03}.jpg" for number in range(300)]
    for id in ids:
        desk.write(f"photos/{id}", f"photo {id}")
    desk("caption", "photos", "-o", out, "--limit", 20)
    room = os.path.getsize(f"{out}.journal") + 12_000
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))  # noqa: E731
    env = {"ECHO_LOG": "", "ECHO_DIES_WHEN_FULL": "yes" * is_fatal}
    full = desk.start("caption", "photos", "-o", out, preexec_fn=limit, env=env)
    assert full.wait() == (-signal.SIGXFSZ if is_fatal else 1)
    assert is_fatal or full.stderr.read().decode().splitlines()[-1].startswith(f"Error: Cannot write {out}")
    assert desk.column(out)[:20] == ids[:20]
    assert 0 < len(desk("caption", "photos", "-o", out).ran) < 280
    assert desk.column(out, "caption") == [f"photo {id}" for id in ids]


@pytest.mark.parametrize("syncs", range(4))
def test_a_disk_that_is_full_at_any_step_of_saving(desk, out, monkeypatch, syncs):
    ids = desk.photos(6)
    desk.write("list.txt", "\n".join(f"photos/{id}" for id in ids[3:]))
    desk("caption", "list.txt", "-o", out)
    desk.write("list.txt", "\n".join(f"photos/{id}" for id in ids))
    left = iter(range(syncs))

    def sync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", sync)
        patch.setattr(store, "COMMIT_SECONDS", 60)
        full = desk("caption", "list.txt", "-o", out)
    assert (full.code, "No space left" in full.err) == ((1, True) if syncs < 2 else (0, False))
    assert len(desk.rows(out)) in (3, 6)
    assert not list(Path().glob(".*.tmp"))
    assert desk("caption", "list.txt", "-o", out).loads == []
    assert desk.column(out, "caption") == [f"photo {number}" for number in range(6)]


@pytest.mark.parametrize(("number", "out"), [(signal.SIGINT, "out.parquet"), (signal.SIGTERM, "out.jsonl")])
def test_a_running_job_shows_its_status_keeps_others_out_and_saves_when_told_to_end(desk, number, out):
    desk.photos(3)
    running = desk.start("caption", "-", "-o", out, stdin=subprocess.PIPE)
    running.stdin.write(b"photos/00.jpg\nphotos/gone.jpg\n")
    running.stdin.flush()
    desk.wait_until(lambda: "rows: 2" in desk("status", out).out)
    assert "state: running\nrows: 2\nsucceeded: 1\nfailed: 1\n  not_found: 1\n" in desk("status", out).out
    second = desk("caption", "photos", "-o", out, "--overwrite")
    assert (second.code, second.loads) == (1, [])
    assert "Another run is already writing" in second.err
    running.send_signal(number)
    running.send_signal(number)  # as `timeout` does
    assert running.wait() == 128 + number
    assert running.stderr.read().decode().splitlines()[-1].startswith("Interrupted: 2 rows run")
    assert desk.column(out, "caption") == ["photo 0", None]
    assert "state: interrupted" in desk("status", out).out


def test_a_signal_during_the_last_save_lets_it_finish(desk, monkeypatch):
    ids = desk.photos(3)
    publish = Publisher.publish
    monkeypatch.setattr(
        Publisher, "publish", lambda *given: (signal.raise_signal(signal.SIGTERM), publish(*given))
    )
    assert desk("caption", "photos", "-o", "out.parquet").code == 143
    assert desk.column("out.parquet") == ids


def test_an_interrupted_run_does_not_wait_for_the_model(desk, monkeypatch):
    desk.photos(1)
    closed, main = [], threading.get_ident()
    monkeypatch.setattr(
        Session, "close", lambda self, close=Session.close: closed.append(close(self) or True)
    )
    assert (desk("caption", "photos").code, closed) == (0, [True])
    monkeypatch.setattr(echo_model.EchoRunner, "look_at", lambda *_: signal.pthread_kill(main, signal.SIGINT))
    assert (desk("caption", "photos").code, closed) == (130, [True])


def test_results_can_be_looked_at_during_a_long_run(desk, out, monkeypatch):
    ids = desk.photos(3)

    def slow(self, text):
        if text == "photo 2":
            desk.wait_until(lambda: os.path.exists(out) and desk.column(out) == ids[:2])

    monkeypatch.setattr(store, "PUBLISH_SECONDS", 0)
    monkeypatch.setattr(store, "_PUBLISH_SHARE", 1)
    monkeypatch.setattr(echo_model.EchoRunner, "look_at", slow)
    assert desk("caption", "photos", "-o", out, "--batch-size", 1, "--workers", 1).code == 0
    assert desk.column(out) == ids
