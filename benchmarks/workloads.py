"""vlmbatch on each kind of work: the gain from batching, each stage's share, and use of the processor.

The gain is against `--batch-size 1 --workers 0`. Loading the model, and a task's own start-up, are not timed.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import DATA, QUESTIONS, arguments, photos, print_table, records, rows
from benchmarks.matmul_peak import matmul_peak, operations
from benchmarks.specialists import TASKS
from benchmarks.timing import Timing, in_turns, ratio, rounds, timed
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify

Ratios = Iterator[tuple[str, str]]
Work = tuple[str, Any, list[Any]]  # its name, task and rows
STAGES = ("vision", "language", "logits")
SHORT_ANSWERS = {"max_tokens": 16}
UNEVEN_PROMPTS = [
    "Describe this image in detail.",
    "What is shown in this image? Answer in one sentence.",
    "Can you describe this image?",
    "Describe this image briefly.",
]


def enlarged(files: list[str], folder: Path) -> list[Path]:
    """12-megapixel copies, with a sensor's noise, so that they are as big as a camera's files."""
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC))
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(
            folder / f"{number:04}.jpg", quality=92
        )
    return sorted(folder.glob("*.jpg"))


def prompted(inputs: list[Any]) -> list[Any]:
    """Each row gets a prompt of its own, as from a manifest."""
    return [replace(row, cells={"prompt": prompt}) for row, prompt in zip(inputs, cycle(UNEVEN_PROMPTS))]


def hundred_labels() -> list[str]:
    if not DATA.exists():
        return [f"thing {number}" for number in range(100)]
    things = (DATA / "coco" / "labels.txt").read_text().splitlines()
    return [*things, *(f"toy {thing}" for thing in things)][:100]


def workloads(settings: argparse.Namespace, scratch: Path) -> Iterator[list[Work]]:
    """Those that come as a pair are compared with each other."""
    files = photos(settings.photos, settings.count)
    clips = [file for file in sorted(DATA.glob("video/*")) if file.suffix in (".mp4", ".webm")]
    small, labels = partial(rows, files), hundred_labels()
    groups = [
        [
            ("12-megapixel JPEGs", Caption(), lambda: rows(enlarged(files, scratch))),
            ("Short captions", Caption(), small),
        ],
        [("Long captions", Caption(style="detailed"), small)],
        [("Uneven captions", Caption(max_tokens=384), lambda: prompted(small()))],
        [("2 labels", Classify(labels[:2]), small), ("100 labels", Classify(labels), small)],
        [
            ("1 question", Ask(QUESTIONS[:1], **SHORT_ANSWERS), small),
            ("8 questions", Ask(QUESTIONS, **SHORT_ANSWERS), small),
        ],
        [("Video, 8 frames", Caption(), lambda: rows(clips, "video"))],
    ]
    for group in groups:
        yield [
            (name, task, inputs)
            for name, task, make in group
            if any(word in name for word in settings.only) and (inputs := make())
        ]


def line(name: str, batched: list[Timing], serial: list[Timing] | None) -> list[str]:
    seconds = sum(one.seconds for one in batched)
    shares = [sum(one.stages[stage] for one in batched) / seconds for stage in STAGES]
    lengths = [record["output_tokens"] for record in batched[0].records if record.get("output_tokens")]
    return [
        name,
        f"{min(lengths)}-{max(lengths)}" if lengths else "",
        f"{statistics.median(one.rate for one in batched):.2f}",
        ratio(batched, serial) if serial else "",
        *(f"{share:.0%}" for share in [*shares, 1 - sum(shares)]),
    ]


def each_workload(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    ratios = []

    def lines(sessions: dict[str, Session]) -> Iterator[list[str]]:
        for group in workloads(settings, scratch):
            runs = {}
            for number, (name, task, inputs) in enumerate(group):
                for way in list(sessions)[:: 1 if number else -1]:  # runs that are compared are neighbours
                    workers = 0 if way == "serial" else None
                    runs[name, way] = partial(timed, sessions[way], task, inputs, workers=workers)
            timings, names = in_turns(runs, settings.rounds), [name for name, _, _ in group]
            for name in names:
                yield line(name, timings[name, "batched"], timings.get((name, "serial")))
            if len(names) == 2:
                ratios.append((" to ".join(names), ratio(*(timings[name, "batched"] for name in names))))

    with ExitStack() as stack:
        sizes = {"batched": None} | ({} if settings.no_gain else {"serial": 1})
        sessions = {
            way: stack.enter_context(Session(replace(options, batch_size=size)))
            for way, size in sizes.items()
        }
        records(sessions["batched"], Caption(), rows(photos(settings.photos, 1)))  # compiles the kernels
        header = ["Work", "Tokens out", "Rows/s", "Gain", "Vision", "Language", "Logits", "Other"]
        print_table(header, lines(sessions))
    yield from ratios


def cache(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    *files, spare = photos(settings.photos, settings.count + 1)
    later = {"A new prompt": Caption(style="alt-text"), "Ten labels": Classify(hundred_labels()[:10])}
    timings: dict[str, list[Timing]] = {name: [] for name in ["first", *later]}
    for number in rounds(settings.rounds):
        with Session(replace(options, cache=scratch / f"cache {number}")) as session:
            records(session, Caption(), rows([spare]))
            for name, task in ({"first": Caption()} | later).items():
                timings[name].append(timed(session, task, rows(files)))
    for name in later:
        yield f"{name} over cached photos to their first captions", ratio(timings[name], timings["first"])


def large_photos(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    """With a dual encoder, decoding is a far larger share of the work than in a caption."""
    files, (model, labels) = photos(settings.photos, settings.count), TASKS["classify"]
    inputs = {"large": enlarged(files, scratch), "small": files}
    with Session(replace(options, model=model)) as session:
        records(session, Classify(labels), rows(files[:1]))

        def run(size: str) -> Timing:
            return timed(session, Classify(labels), rows(inputs[size]))

        timings = in_turns({size: partial(run, size) for size in inputs}, settings.rounds)
    yield "Labels of 12-megapixel JPEGs to small ones, with the dual encoder", ratio(*timings.values())


def peak(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    files = photos(settings.photos, settings.count)
    with Session(replace(options, dtype="float32")) as session:
        records(session, Caption(), rows(files[:1]))
        peaks, rates = [matmul_peak()], []
        for _ in rounds(settings.rounds):
            timing = timed(session, Caption(), rows(files))
            rates.append(operations(session.prompter.config, timing) / timing.seconds / 1e9)
            peaks.append(matmul_peak())
    reached, best = statistics.median(rates), max(peaks) / 1e9
    spread = f"{min(rates):.0f}-{max(rates):.0f} in {len(rates)} rounds"
    share = f"{reached / best:.2f} ({reached:.0f} of {best:.0f} GFLOPS; {spread})"
    yield "Float32 captions to the best matmul", share


def main() -> None:
    parts = {"work": each_workload, "cache": cache, "large": large_photos, "peak": peak}
    parser = arguments(__doc__, count=32)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the work whose name holds one of these words"
    )
    parser.add_argument("--no-gain", action="store_true", help="skip the runs of one row at a time")
    parser.add_argument("--rounds", type=int, default=5, help="at most; slow work gets fewer")
    settings = parser.parse_args()
    options = ModelOptions(settings.model, detail="low")
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [one for part in settings.parts for one in parts[part](settings, options, Path(scratch))]
    if ratios:
        print_table(["Ratio of rates", "Measured"], ratios)


if __name__ == "__main__":
    main()
