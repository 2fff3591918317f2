"""How time and memory grow with the manifest, what a rerun costs, and how large the journal is.

python -m benchmarks.scale [--rows 100000 1000000] [--format jsonl parquet] [--folder N] [--vectors N]

The command line runs whole, with a stand-in for decoding and the model. Each row of the CSV manifest has its
own id, and names one of 1,000 files. The rerun is the real command, which would fail if it tried to load the
stand-in's name as a model. Times are processor time, start-up included, so that other programs matter less.

The second table is of a finished folder: a rerun with nothing to do, and one with a new file in its middle,
the least of three turns each. The last is of `embed`, with random vectors of length 1.
A size of 0 leaves a table out.
"""

import argparse
import csv
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.common import print_table
from vlmbatch import cli
from vlmbatch.rows import Part, StepResult
from vlmbatch.run.executors import Capacity, Resolved
from vlmbatch.tasks.base import embedding_field, unit_vector

FILES = 1_000
VECTOR_WIDTH = 768
WITHOUT_MODEL = "from benchmarks.scale import without_model; without_model()"
RECORD = {"caption": "A cup of coffee on a wooden table by a window.", "finish_reason": "stop"}
RECORD |= {"prompt_tokens": 84, "output_tokens": 12}
LOOK = "4032x3024@512x384:0123456789abcdef"
DONE = Future()
DONE.set_result([Part(0, {}, {"": StepResult(RECORD, "")}, LOOK)])


class NoModel:
    """Stands for the sessions and for their executor."""

    def __init__(self, on_load):
        self.capacity = Capacity(256, 32, 4)

    def pipeline(self, plan, needed):
        self.plan, (step,) = plan, plan.job.steps
        self.rng = np.random.default_rng(0) if step.task.name == "embed" else None
        fields = [embedding_field(VECTOR_WIDTH)] if self.rng else step.task.fields(None)
        self.resolved = {"": Resolved(replace(step.model, model="no model"), fields)}
        return self

    def submit(self, row, listener):
        listener.on_loaded()
        if self.rng is None:
            return DONE
        record = {"embedding": unit_vector(self.rng.normal(size=VECTOR_WIDTH))}
        (future := Future()).set_result([Part(0, {}, {"": StepResult(record, "")}, LOOK)])
        return future

    def take_tokens(self):
        return {}

    def close(self):
        pass


def without_model() -> None:
    sys.modules["vlmbatch.run.session"] = SimpleNamespace(Sessions=NoModel)
    cli.main()


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def write_manifest(folder: Path, rows: int) -> Path:
    for number in range(FILES):
        (folder / f"{number}.jpg").touch()
    with open(manifest := folder / "manifest.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "image", "sku"])
        writer.writerows((f"row-{row}", f"{row % FILES}.jpg", f"{row:09}") for row in range(rows))
    return manifest


def measure(*arguments: str | Path) -> Cost:
    """Of a Python process, from its start to its end."""
    command = [sys.executable, *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(usage.ru_utime + usage.ru_stime, peak / 1e6)


def run_twice(rows: int, ending: str) -> tuple[Cost, Cost, float]:
    """The first run, the rerun, and the journal's bytes for each row."""
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, f"out.{ending}")
        command = "caption", write_manifest(Path(name), rows), "-o", output, "--quiet"
        first = measure("-c", WITHOUT_MODEL, *command)
        return first, measure("-m", "vlmbatch", *command), os.path.getsize(f"{output}.journal") / rows


def add_one_file(count: int, endings: list[str]) -> Iterator[tuple[str, ...]]:
    with tempfile.TemporaryDirectory() as name:
        photos = Path(name, "photos")
        for number in range(count):
            if number % FILES == 0:
                (album := photos / f"{number // FILES:04}").mkdir(parents=True)
            (album / f"{number:07}.jpg").write_text(str(number))
        for ending in endings:
            command = "caption", photos, "-o", Path(name, f"out.{ending}"), "--quiet"
            measure("-c", WITHOUT_MODEL, *command)
            idle, added = [], []
            for turn in range(3):
                idle.append(measure("-m", "vlmbatch", *command).seconds)
                (photos / f"{count // FILES // 2:04}" / f"{ending}-{turn}.jpg").write_text(
                    ending * (turn + 1)
                )
                added.append(measure("-c", WITHOUT_MODEL, *command).seconds)
            yield (
                ending,
                f"{count:,}",
                f"{min(idle):.1f} s",
                f"{min(added):.1f} s ({min(added) / min(idle):.2f}x)",
            )


def embed(rows: int) -> Iterator[tuple[str, ...]]:
    with tempfile.TemporaryDirectory() as name:
        output = Path(name, "out.parquet")
        cost = measure(
            "-c", WITHOUT_MODEL, "embed", write_manifest(Path(name), rows), "-o", output, "--quiet"
        )
        parquet, journal = (os.path.getsize(f"{output}{ending}") / rows for ending in ("", ".journal"))
        sizes = f"{parquet:,.0f} bytes a row", f"{journal:,.0f} bytes a row ({journal / parquet:.2f}x)"
        yield f"{rows:,}", f"{cost.seconds:.1f} s", *sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", nargs="+", choices=["jsonl", "parquet"], default=["jsonl", "parquet"])
    parser.add_argument("--folder", type=int, default=200_000)
    parser.add_argument("--vectors", type=int, default=20_000)
    asked = parser.parse_args()

    def lines():
        for ending in asked.format:
            base = None
            for rows in asked.rows:
                first, rerun, journal = run_twice(rows, ending)
                base = base or first
                yield (
                    ending,
                    f"{rows:,}",
                    f"{first.seconds:.1f} s ({first.seconds / base.seconds:.1f}x)",
                    f"{first.megabytes:.0f} MB ({first.megabytes / base.megabytes:.2f}x)",
                    f"{rows / rerun.seconds:,.0f} rows/s",
                    f"{rerun.megabytes:.0f} MB",
                    f"{journal:.0f} bytes a row",
                )

    if any(asked.rows):
        print_table(["Output", "Rows", "First run", "Its memory", "Rerun", "Its memory", "Journal"], lines())
    if asked.folder:
        print_table(
            ["Output", "Files", "Nothing to do", "One new file"], add_one_file(asked.folder, asked.format)
        )
    if asked.vectors:
        print_table(["Vectors", "First run", "Parquet", "Journal"], embed(asked.vectors))


if __name__ == "__main__":
    main()
