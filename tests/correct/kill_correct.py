"""Stops `correct` at one moment after another. It forks, so it is a process of its own."""

import itertools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import echo_model

from vlmbatch.cli.app import run
from vlmbatch.correct import command  # noqa: F401  (so that no child imports it)
from vlmbatch.store.reader import open_results, read_status

DISK_CALLS = {"open", "writelines", "flush", "fsync", "replace", "unlink", "close", "execute"}
ROWS = 6


def kill_at(moment):
    calls = itertools.count()

    def count(frame, event, function):
        if event == "c_return" and function.__name__ in DISK_CALLS and next(calls) == 3 * moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)


def fill_at(moment):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000 * moment, 4000 * moment))


def corrected(output):
    return [row["caption"].startswith("mine") for row in open_results(output).rows()]


def main(name, how):
    echo_model.install()
    Path("photos").mkdir()
    for number in range(ROWS):
        Path(f"photos/{number}.jpg").write_bytes(echo_model.photo(f"photo {number}"))
    lines = (json.dumps({"id": f"{number}.jpg", "caption": "mine" * 500}) for number in range(ROWS))
    Path("fixes.jsonl").write_text("\n".join(lines))
    run(["caption", "photos", "-o", f"start/{name}", "--workers", "0", "--quiet"])
    for moment in itertools.count():
        shutil.rmtree("trial", ignore_errors=True)
        output = shutil.copytree("start", Path("trial")) / name
        if not (child := os.fork()):
            {"kill": kill_at, "fill": fill_at}[how](moment)
            os._exit(run(["correct", str(output), "fixes.jsonl"]))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        shown, held = corrected(output), read_status(output)["corrected"]
        assert len(set(shown)) == 1 and held in (0, ROWS) and held >= sum(shown), moment
        if how == "fill":
            assert (code, held, sum(shown)) in ((1, 0, 0), (0, ROWS, ROWS)), moment
        assert run(["correct", str(output), "fixes.jsonl"]) == 0 and all(corrected(output)), moment
        if code == 0:
            return print(moment)


if __name__ == "__main__":
    main(*sys.argv[1:])
