"""vlmbatch against its peers, on the same photos, model, resolution and token limit.

Each peer's settings are tried on a few photos, one kind at a time. Then all run the whole set at
their best, in turns, each in a warm process of its own. Loading the model is not timed.
"""

import argparse
import difflib
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.common import arguments, print_table
from benchmarks.peers import Failed, Worker
from benchmarks.timing import in_turns
from vlmbatch import machine
from vlmbatch.models import devices

TOO_SLOW = 0.05  # images a second: such a peer is timed on one photo
_SLOW_SECONDS = 120  # a tool that takes longer runs in the first round only
_SHORT = 64  # tokens, if the answers are of at most so many
_CALIBRATION_PHOTOS = 8


@dataclass
class Contestant:
    name: str
    module: str
    loads: list[dict[str, Any]]  # to choose from: settings that the model is loaded with
    jobs: list[dict[str, Any]] = field(default_factory=lambda: [{}])  # and settings of a run
    count: int | None = None  # photos, for a peer too slow for all
    always: dict[str, Any] = field(default_factory=dict)  # settings of a run that need no trial
    setup: dict[str, Any] = field(default_factory=dict)  # and settings of a load
    streams: int = 1  # batches that it runs side by side
    trial_batch: int = 1  # with which its loads are tried on a CPU
    load: dict[str, Any] = field(default_factory=dict)
    job: dict[str, Any] = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    peak: int = 0


def choices(**values: Iterable[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def preferred(candidates: list[dict[str, Any]], wanted: list[str]) -> list[dict[str, Any]]:
    """Keeps the settings that have the most of the `wanted` ones, which are written as KEY=VALUE."""
    counts = [sum(f"{key}={value}" in wanted for key, value in one.items()) for one in candidates]
    return [one for one, count in zip(candidates, counts, strict=True) if count == max(counts)]


def open_vino(images: list[str], jobs: list[dict[str, Any]], **language: Iterable[Any]) -> Contestant:
    """It is calibrated on the last of the images."""
    calibration = [str(Path(file).resolve()) for file in images[-_CALIBRATION_PHOTOS:]]
    setup = {"cores": machine.cores(), "calibration": calibration}
    loads = choices(layers=("convolution", "matmul"), **language)
    return Contestant("OpenVINO, int8", "open_vino", loads, jobs, setup=setup, streams=machine.cores())


def llama_cpp(jobs: list[dict[str, Any]]) -> Contestant:
    return Contestant(
        "llama.cpp, best", "llama_cpp", choices(dtype=("F16", "Q8_0"), flash=("on", "off")), jobs
    )


def hugging_face(jobs: list[dict[str, Any]], **always: Any) -> Contestant:
    loads = choices(dtype=("bfloat16", "float16") if devices.has_gpu() else ("float32", "bfloat16"))
    return Contestant("transformers, best", "hugging_face", loads, jobs, always=always)


def defaults() -> Contestant:
    return Contestant("vlmbatch, defaults", "ours", [{"dtype": "auto"}])


class Comparison:
    def __init__(
        self, settings: argparse.Namespace, files: list[str], prompts: list[str], **job: Any
    ) -> None:
        """The last of the files is for warming up."""
        self.settings, self.prompts, self.job = settings, prompts, job
        *self.files, self.spare = files
        self.best_jobs: dict[str, dict[str, Any]] = {}  # by tool and load, so that no trial is made twice

    def start(self, entry: Contestant, load: dict[str, Any], warm: bool = True) -> Worker:
        ours, theirs = self.settings.python, self.settings.openvino_python
        python = {"ours": ours, "stock_mlx": ours, "open_vino": theirs}.get(entry.module, sys.executable)
        worker = Worker(entry.module, python, model=self.settings.model, **load, **entry.setup)
        if entry.count is None and warm:
            files, tokens = [self.spare] * entry.streams, min(4, self.settings.max_tokens)
            prompts = self.prompts[:1] if tokens else self.prompts  # labels are encoded once, and now
            tokens = self.settings.max_tokens if self.job else tokens  # a schema's answer must be whole
            worker.run(files=files, prompts=prompts, max_tokens=tokens, **self.job, **entry.jobs[0])
        return worker

    def rate(self, worker: Worker, count: int | None, job: dict[str, Any]) -> tuple[float, list[str]]:
        files = self.files[:count]
        seconds, texts = worker.run(
            files=files, prompts=self.prompts, max_tokens=self.settings.max_tokens, **self.job, **job
        )
        return len(files) / seconds, texts

    def trial(self, entry: Contestant, worker: Worker, load: dict[str, Any], job: dict[str, Any]) -> float:
        """Times one full batch."""
        count = job["batch"] * entry.streams
        rate = self.rate(
            worker, max(1, count // len(self.prompts)) if self.settings.max_tokens else count, job
        )[0]
        print(f"{entry.name} with {load | job}: {rate:.3f} images/s", file=sys.stderr)
        return rate

    def tuned(self, entry: Contestant) -> Worker:
        def try_load(load: dict[str, Any]) -> float:
            # On a CPU one photo tells, and a precision that it lacks can take minutes for each.
            is_gpu = devices.has_gpu()
            worker = self.start(entry, load, warm=is_gpu or entry.module == "open_vino")
            rate = self.trial(entry, worker, load, entry.jobs[0] if is_gpu else {"batch": entry.trial_batch})
            worker.close()
            return rate

        entry.loads, entry.jobs = (preferred(one, self.settings.prefer) for one in (entry.loads, entry.jobs))
        rates = list(map(try_load, entry.loads)) if entry.loads[1:] else [math.inf]
        entry.load = entry.loads[rates.index(max(rates))]
        if max(rates) < TOO_SLOW and self.settings.max_tokens <= _SHORT:
            entry.count, entry.jobs = 1, [{"batch": 1}]
        worker, entry.job = self.start(entry, entry.load), entry.jobs[0]
        if entry.jobs[1:] and (key := f"{entry.module} {entry.load}") not in self.best_jobs:
            self.best_jobs[key] = max(entry.jobs, key=lambda job: self.trial(entry, worker, entry.load, job))
        entry.job = self.best_jobs.get(f"{entry.module} {entry.load}", entry.job) | entry.always
        return worker

    def timed_run(self, entry: Contestant, worker: Worker) -> Callable[[], None]:
        def run() -> None:
            is_slow = entry.count or (entry.rates and len(self.files) / entry.rates[0] > _SLOW_SECONDS)
            if not (entry.rates and is_slow):
                rate, entry.texts = self.rate(worker, entry.count, entry.job)
                print(f"{entry.name}: {rate:.3f} images/s", file=sys.stderr)
                entry.rates.append(rate)

        return run

    def run(self, wanted: list[Contestant]) -> list[Contestant]:
        ready = []
        for entry in [one for one in wanted if any(word in one.name for word in self.settings.only)]:
            try:
                ready.append((entry, self.tuned(entry)))
            except (Failed, FileNotFoundError) as failure:
                print(f"{entry.name} did not run: {failure}")
        runs = {entry.name: self.timed_run(entry, worker) for entry, worker in ready}
        in_turns(runs, self.settings.rounds, math.inf)
        for entry, worker in ready:
            entry.peak = worker.close()
        return [entry for entry, _ in ready]


def report(done: list[Contestant]) -> None:
    rates = {entry.name: statistics.median(entry.rates) for entry in done}
    ours = [name for name in rates if name.startswith("vlmbatch")]
    print_table(
        ["Tool", "Settings", "Images/s", "Range", "Peak GB", *(f"Ratio of {name}" for name in ours)],
        [
            [
                entry.name,
                ", ".join(f"{key} {value}" for key, value in (entry.load | entry.job).items())
                + (", one photo" if entry.count else ""),
                f"{rates[entry.name]:.3f}",
                f"{min(entry.rates):.3f}-{max(entry.rates):.3f}" if entry.rates[1:] else "one round",
                f"{entry.peak / 1e9:.2f}",
                *(f"{rates[name] / rates[entry.name]:.2f}" for name in ours),
            ]
            for entry in done
        ],
    )
    print()
    for entry in done[1:]:
        equal = sum(mine == theirs for mine, theirs in zip(done[0].texts, entry.texts, strict=False))
        mine, theirs = ([text.split() for text in one.texts[: len(entry.texts)]] for one in (done[0], entry))
        alike = statistics.mean(
            difflib.SequenceMatcher(None, *pair, autojunk=False).ratio()
            for pair in zip(mine, theirs, strict=True)
        )
        print(
            f"{entry.name}: {equal} of {len(theirs)} results equal those of {done[0].name}. "
            f"It wrote {sum(map(len, theirs))} words to {sum(map(len, mine))}, and {alike:.0%} are alike."
        )
    if len(exact := [entry.texts for entry in done if entry.name.endswith("float32")]) == 2:
        equal = sum(mine == theirs for mine, theirs in zip(*exact, strict=True))
        print(f"In float32, {equal} of {len(exact[0])} results equal those of transformers.")


def comparison_arguments(description: str | None, count: int) -> argparse.ArgumentParser:
    parser = arguments(description, count)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the tools whose names hold one of these words"
    )
    parser.add_argument(
        "--python", default=sys.executable, help="for vlmbatch and mlx-vlm; best one with no torch"
    )
    parser.add_argument("--openvino-python", default=".venv-openvino/bin/python")
    parser.add_argument(
        "--prefer",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="the peers' best settings, such as batch=8, to spare their trials",
    )
    return parser
