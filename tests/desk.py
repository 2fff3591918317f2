"""The `desk` fixture, which tests of the command line work at."""

import functools
import json
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import echo_model
import pyarrow.parquet as pq
import pytest
from PIL import Image, PngImagePlugin

from vlmbatch.cli.app import run


class Desk:
    """A folder to work in, and the command line with the toy model of `echo_model`."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.log = folder / "echo.log"
        self.processes = []

    def __call__(self, *arguments):
        self.log.write_text("")
        self.capsys.readouterr()
        handlers = {
            number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        }
        try:
            code = run([str(argument) for argument in arguments])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        out, err = self.capsys.readouterr()
        return SimpleNamespace(
            code=code,
            out=out,
            err=err,
            ran=self.events("row"),
            loads=self.events("load"),
            steps=self.events("step"),
        )

    def start(self, *arguments, env=None, **more):
        """In a process of its own."""
        self.log.touch()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, echo_model.__file__, *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, env=os.environ | (env or {}), **pipes | more))
        return self.processes[-1]

    def events(self, kind):
        events = [
            json.loads(line) for line in self.log.read_text().splitlines(keepends=True) if line[-1] == "\n"
        ]
        return [event[kind] for event in events if kind in event]

    def photos(self, count, folder="photos"):
        """Returns their ids. Photo 03.jpg shows "photo 3"."""
        for number in range(count):
            self.write(f"{folder}/{number:02}.jpg", f"photo {number}")
        return [f"{number:02}.jpg" for number in range(count)]

    def write(self, name, text):
        """A file with the name of a photo or a video becomes a toy one that shows the text."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        seconds = {".jpg": 0, ".mp4": 4}.get(path.suffix)
        path.write_bytes(text.encode() if seconds is None else echo_model.photo(text, seconds))
        return path

    def star(self, name, stars=5):
        """Changes a toy photo's metadata alone, as a photo manager does."""
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Rating", "*" * stars)
        with Image.open(self.folder / name) as image:
            image.copy().save(self.folder / name, "PNG", pnginfo=notes)

    def correct(self, results, *lines):
        done = self("correct", results, self.manifest("corrections.jsonl", lines))
        assert done.code == 0, done.err
        return done

    def manifest(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    @staticmethod
    def rows(name):
        if str(name).endswith(".parquet"):
            return pq.read_table(name).to_pylist()
        return [json.loads(line) for line in Path(name).read_bytes().splitlines()]

    def column(self, name, column="id"):
        return [row[column] for row in self.rows(name)]

    @staticmethod
    def wait_until(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def desk(tmp_path, monkeypatch, capsys):
    for name in [
        name for name in os.environ if name.startswith("VLMBATCH_") and name != "VLMBATCH_CACHE_HOME"
    ]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECHO_LOG", str(tmp_path / "echo.log"))
    echo_model.install(functools.partial(monkeypatch.setattr, raising=False))
    log = logging.getLogger("vlmbatch")
    before = log.handlers, log.propagate, log.level
    desk = Desk(tmp_path, capsys)
    yield desk
    log.handlers, log.propagate = before[:2]
    log.setLevel(before[2])
    for process in desk.processes:
        with process:
            process.terminate()


@pytest.fixture(params=["out.jsonl", "out.parquet"])
def out(request):
    return request.param
