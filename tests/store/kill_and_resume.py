"""Kills runs at seeded moments, and resumes each. It forks, so it is a process of its own."""

import json
import os
import random
import shutil
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import echo_model

from vlmbatch.cli.run import run_job
from vlmbatch.run.job import Job
from vlmbatch.store import store
from vlmbatch.store.reader import open_results
from vlmbatch.tasks.caption import Caption

DISK_CALLS = {"open", "write", "writelines", "flush", "fsync", "replace", "unlink", "ftruncate", "close"}
DISK_CALLS |= {"execute", "executemany"}
ROWS = 24


def caption(manifest, output):
    return run_job(Job.of(Caption(), {"inputs": manifest, "output": output, "workers": 0, "batch_size": 1}))


def caption_until(moment, output):
    """In a child that dies at its nth use of the disk, or halfway through it. Returns whether it died."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    left, write = moment, os.write

    def count(frame, event, function):
        nonlocal left
        if event == "c_return" and function.__name__ in DISK_CALLS and (left := left - 1) <= 0:
            os.kill(os.getpid(), signal.SIGKILL)

    os.write = lambda file, data: write(file, data[: len(data) // 2] if left == 1 else data)
    store.PUBLISH_SECONDS, store.COMMIT_SECONDS = 0, 0.002
    threading.setprofile(count)
    sys.setprofile(count)
    caption("tonight.txt", output)
    os._exit(0)


def rows(output):
    return list(open_results(output).rows())


def main(name, kills):
    echo_model.install()
    rng, log = random.Random(name), Path(os.environ["ECHO_LOG"])
    names = [f"{number}.jpg" for number in range(ROWS)]
    for photo in names:
        Path(photo).write_bytes(echo_model.photo("decode" if photo == "5.jpg" else photo))
    Path("yesterday.txt").write_text("\n".join(names[:10]))
    Path("tonight.txt").write_text("\n".join(rng.sample(names[2:], ROWS - 2)))
    Path("fresh").mkdir()
    caption("yesterday.txt", Path("continued", name))
    earlier = {row["id"] for row in rows(Path("continued", name))}
    Path("3.jpg").write_bytes(echo_model.photo("changed since yesterday"))
    expected = {}
    for start in ("fresh", "continued"):
        caption("tonight.txt", shutil.copytree(start, Path(f"{start}-whole")) / name)
        expected[start] = rows(Path(f"{start}-whole", name))

    killed = 0
    while killed < kills:
        start, moment = rng.choice(list(expected)), rng.randint(1, 330)
        shutil.rmtree("trial", ignore_errors=True)
        output = shutil.copytree(start, Path("trial")) / name
        log.write_text("")
        killed += caption_until(moment, output)
        if start == "continued" or output.exists():
            assert {row["id"] for row in rows(output)} >= (earlier if start == "continued" else set()), moment
        caption("tonight.txt", output)
        assert rows(output) == expected[start], (start, moment)
        assert sorted(os.listdir("trial")) == [name, f"{name}.journal"], (start, moment)
        ran = Counter(json.loads(line).get("row") for line in log.read_text().splitlines())
        assert sum(count - 1 for id, count in ran.items() if id) <= 1, "more than the row in flight was lost"
    print(killed)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
