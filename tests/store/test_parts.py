"""Pages and segments are saved, counted and resumed one by one."""

import signal

import echo_model
import numpy as np
import pytest
from PIL import Image

from vlmbatch.run.progress import Progress
from vlmbatch.store import read_status

PAGES = [f"page {number:02}" for number in range(1, 13)]


def write_scan(texts):
    first, *rest = (Image.fromarray(np.array([list(text.encode())] * 2, np.uint8)) for text in texts)
    first.save("scan.tif", save_all=True, append_images=rest)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_killed_run_keeps_the_finished_pages_of_an_unchanged_file(desk, out, is_replaced):
    write_scan(PAGES)
    command = "caption", "scan.tif", "--pages", "-o", out, "--batch-size", 1, "--workers", 0
    assert desk.start(*command, env={"ECHO_DIE_AT": PAGES[8]}).wait() == -signal.SIGKILL
    texts = [text.upper() + "!" for text in PAGES[:10]] if is_replaced else PAGES
    if is_replaced:
        write_scan(texts)
    ran = len(desk(*command).steps)
    assert (ran == 10) if is_replaced else (4 <= ran <= 5)  # a page finishes as the next is looked at
    assert [(row["page"], row["caption"]) for row in desk.rows(out)] == list(enumerate(texts, 1))
    assert desk(*command).loads == []


def test_pages_are_counted_while_their_file_runs(desk, monkeypatch):
    write_scan(PAGES)
    seen, start = [], Progress.start
    monkeypatch.setattr(Progress, "start", lambda self, *given: (seen.append(self), start(self, *given)))

    def look_at(self, text):
        if text == PAGES[-1]:
            desk.wait_until(lambda: read_status(desk.folder / "out.jsonl")["rows"] >= 8, 20)
            seen.append(seen[0].status_line())

    monkeypatch.setattr(echo_model.EchoRunner, "look_at", look_at)
    assert desk("caption", "scan.tif", "--pages", "-o", "out.jsonl", "--batch-size", 1).code == 0
    assert seen[1] in [f"0 of 1 row, {count} pages" for count in range(8, 12)]


def test_only_the_page_that_failed_is_tried_again(desk):
    write_scan(["one", "fetch", "three"])
    command = "caption", "scan.tif", "--pages", "-o", "out.jsonl"
    assert [len(desk(*command).steps) for _ in range(2)] == [3, 1]
    assert desk.column("out.jsonl", "caption") == ["one", None, "three"]
