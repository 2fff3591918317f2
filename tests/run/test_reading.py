"""Pages, and reads that hang."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
from PIL import Image

from vlmbatch.media import MediaLoader

HANGING = """
import sys, time, echo_model
from vlmbatch.cli import main
from vlmbatch.media import MediaLoader
echo_model.install()
load = MediaLoader.load
MediaLoader.load = lambda self, one, *a: time.sleep(999) if "01" in one.location else load(self, one, *a)
main()
"""


def test_pages_gives_a_row_for_each_page(desk, out):
    desk.photos(1)
    pages = [Image.fromarray(np.array([list(text), [0] * 3], np.uint8)) for text in (b"one", b"two")]
    pages[0].save("photos/scan.tif", save_all=True, append_images=pages[1:])
    desk("caption", "photos", "--pages", "-o", out)
    assert [(row["id"], row["page"], row["caption"]) for row in desk.rows(out)] == [
        ("00.jpg", None, "photo 0"),
        ("scan.tif", 1, "one"),
        ("scan.tif", 2, "two"),
    ]
    assert desk("caption", "photos", "--pages", "-o", out).loads == []
    plain = desk("caption", "photos")
    assert [json.loads(line)["caption"] for line in plain.out.splitlines()] == ["photo 0", "one"]
    assert "page" not in json.loads(plain.out.splitlines()[1])


def test_reads_that_hang_become_errors_and_are_retried_by_the_next_run(desk, monkeypatch):
    ids, never = desk.photos(6), threading.Event()

    def load(self, media, *arguments, load=MediaLoader.load):
        if Path(media.location).name in ids[1:4]:
            never.wait()
        return load(self, media, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(MediaLoader, "load", load)
        done = desk("caption", "photos", "-o", "out.jsonl", "--timeout", 1, "--workers", 2)
    never.set()
    assert done.code == 3
    assert desk.column("out.jsonl", "error_kind") == [None, "fetch", "fetch", "fetch", None, None]
    assert "01.jpg: reading it took more than 1 s" in done.err
    assert desk("caption", "photos", "-o", "out.jsonl").ran == ids[1:4]


def test_a_read_that_hangs_does_not_keep_the_process_from_ending(desk):
    desk.photos(2)
    command = [sys.executable, "-c", HANGING, "caption", "photos", "--timeout", "1"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, timeout=60)
    assert done.returncode == 3
