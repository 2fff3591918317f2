"""Typed answers and a search of a video, beside the code of an earlier commit.

    git worktree add ../earlier 18eb08d
    python -m benchmarks.earlier ../earlier/src

Each version runs in a warm process of its own, and they take turns.
"""

import argparse
import functools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.common import ASK_MODEL, DATA, photos, print_table

THINGS = "people animals vehicles food furniture electronics plants buildings"
FIELDS = {f"has_{thing}": {"type": "boolean"} for thing in THINGS.split()}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}


def use(source: str) -> None:
    sys.path.insert(0, source)


@functools.cache
def model(name: str | None, cache: str | None = None) -> Any:
    import vlmbatch

    return vlmbatch.Model(name, cache=cache)


def seconds_of(results: Any) -> float:
    start = time.perf_counter()
    if not all(result.ok for result in list(results)):
        sys.exit("A row failed.")
    return time.perf_counter() - start


def booleans(folder: str, count: int) -> tuple[float, str]:
    """The image's cost is that of a caption of one token. Its features are cached, to spare the noise."""
    own, files = model(ASK_MODEL, folder), photos(DATA / "coco" / "images", count)
    image = seconds_of(own.caption(files, ".", max_tokens=1))
    return (seconds_of(own.ask(files, schema=SCHEMA)) - image) / count, ""


def search(folder: str) -> tuple[float, str]:
    """A copy under a new name has no kept vectors."""
    video = shutil.copy(DATA / "video" / "car-detection.mp4", tempfile.mkdtemp(dir=folder))
    for session in model(None)._sessions.loaded.values():
        session.service.engine.encoder.forget()
    start = time.perf_counter()
    hits = model(None).search(video, "a car", segment=2, top_k=15)
    return time.perf_counter() - start, f"hits from {sorted(int(hit.start) for hit in hits)} s"


CASES: dict[str, Callable[[str], tuple[float, str]]] = {
    "booleans, 1 photo": functools.partial(booleans, count=1),
    "booleans, 16 photos": functools.partial(booleans, count=16),
    "search": search,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="the earlier commit's src folder")
    parser.add_argument("--only", nargs="+", default=[""], help="beginnings of the cases' names")
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    sources = asked.source.resolve(), Path(__file__).resolve().parents[1] / "src"
    pools = [ProcessPoolExecutor(1, get_context("spawn"), use, (str(one),)) for one in sources]

    def line(name: str, folder: str) -> list[str]:
        rounds = []
        for number in range(1 + asked.rounds):  # the first warms up
            order = -1 if number % 2 else 1
            rounds.append([pool.submit(CASES[name], folder).result() for pool in pools[::order]][::order])
        ratios = [now[0] / earlier[0] for earlier, now in rounds[1:]]
        cells = [
            f"{statistics.median(seconds for seconds, _ in own):.3f} s {own[0][1]}"
            for own in zip(*rounds[1:], strict=True)
        ]
        return [name, *cells, f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"]

    with tempfile.TemporaryDirectory() as folder, pools[0], pools[1]:
        names = [name for name in CASES if name.startswith(tuple(asked.only))]
        print_table(["Case", "Earlier", "Now", "Share of the time"], (line(name, folder) for name in names))


if __name__ == "__main__":
    main()
