"""A Session without a model. `python tests/scripted.py ARGS` is the command line with it.

A "photo" is a text file, and its caption is that text. The texts `decode`, `fetch` and the other error kinds
fail in that way. Variables steer it, so that they reach other processes:

    SCRIPTED_LOG        a file that gets a JSON line for each load and each row
    SCRIPTED_SECONDS    the time that each row takes
    SCRIPTED_DIE_AT     the id of a row that kills the process, once
    SCRIPTED_RELEASE    changes what the default model and `auto` resolve to
"""

import json
import os
import signal
import sys
import time
import types
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import get_args

import pyarrow as pa

from vlmbatch.errors import ErrorKind, VlmbatchError
from vlmbatch.pulling import pulled_apart, pulled_here
from vlmbatch.rows import Outcome

COLUMNS = {
    "caption": [("caption", pa.string()), ("finish_reason", pa.string()), ("output_tokens", pa.int64())],
    "classify": [("label", pa.string()), ("score", pa.float64())],
    "embed": [("embedding", pa.list_(pa.float32(), 2))],
}
VIDEO = [("start", pa.float64()), ("end", pa.float64()), ("frame_times", pa.list_(pa.float64()))]


def log(**event):
    if path := os.environ.get("SCRIPTED_LOG"):
        with open(path, "a") as file:
            file.write(json.dumps(event | {"pid": os.getpid()}, default=str) + "\n")


class Session:
    def __init__(self, options):
        if options.model == "no/such":
            raise VlmbatchError("There is no model no/such.")
        log(load=asdict(options))
        print("a library's chatter")
        release = os.environ.get("SCRIPTED_RELEASE", "1")
        self.notes = []
        self.options = replace(
            options,
            model=options.model or f"scripted/v{release}",
            revision=options.revision if len(options.revision or "") == 40 else release * 40,
            dtype={"1": "float32", "2": "int8"}[release] if options.dtype == "auto" else options.dtype,
            detail="low" if options.detail == "auto" else options.detail,
        )

    def close(self):
        pass

    def fields(self, task, media, video):
        columns = COLUMNS.get(task.name, [("raw", pa.string())])
        return [pa.field(*field) for field in columns + (VIDEO if video or media.segment else [])]

    def run(self, task, rows, media):
        pull = pulled_here if media.workers == 0 else pulled_apart
        yield from pull(Pipeline(task, media), rows, Pipeline.ahead)


class Pipeline:
    ahead = 8

    def __init__(self, task, media):
        self.task, self.media = task, media
        self.seconds = float(os.environ.get("SCRIPTED_SECONDS", 0))
        self.die_at = os.environ.get("SCRIPTED_DIE_AT")

    def submit(self, row, on_loaded):
        on_loaded()
        return Answer(self, row)

    def records(self, row):
        if row.id == self.die_at and not (marker := Path(os.environ["SCRIPTED_LOG"] + ".died")).exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.seconds:
            time.sleep(self.seconds)
        log(row=row.id)
        if row.error:
            return [{"error": row.error.message, "error_kind": row.error.kind}]
        try:
            text = " ".join((media.data or Path(media.location).read_bytes()).decode() for media in row.media)
        except OSError:
            text = "not_found"
        if text in get_args(ErrorKind):
            return [{"error": f"{row.id}: it failed.", "error_kind": text}]
        text = " ".join([text, *map(str, self.task.used_cells(row).values())])
        record = {"caption": text, "finish_reason": "stop", "output_tokens": len(text), "raw": text}
        record |= {"label": text, "score": 0.75, "embedding": [len(text), 0.5]}
        record = {name: record[name] for name, _ in COLUMNS.get(self.task.name, [("raw", None)])}
        record |= {"error": None, "error_kind": None}
        if not any(media.kind == "video" for media in row.media):
            return [record]
        length = self.media.segment or 4.0
        starts = [number * length for number in range(int(4 / length))]
        return [record | {"start": start, "end": start + length, "frame_times": [start]} for start in starts]


class Answer(Future):
    """Worked out when it is asked for, so that the rows before it have been handed over by then."""

    def __init__(self, pipeline, row):
        self.pipeline, self.row = pipeline, row

    def done(self):
        return True

    def result(self, timeout=None):
        return Outcome(self.row, self.pipeline.records(self.row))


def module():
    """To put in `sys.modules` as vlmbatch.session."""
    stand_in = types.ModuleType("vlmbatch.session")
    stand_in.Session = Session
    return stand_in


if __name__ == "__main__":
    import scripted  # by name, so that Ray's workers can find the class

    from vlmbatch.cli import main

    sys.modules["vlmbatch.session"] = scripted.module()
    main()
