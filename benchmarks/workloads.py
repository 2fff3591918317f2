"""vlmbatch on each kind of work: the gain from batching, each stage's share, and use of the processor.

The gain is against `--batch-size 1 --workers 0`. Loading the model, and a task's own start-up, are not timed.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import DATA, QUESTIONS, arguments, photos, print_table, records, rows
from vlmbatch.models import devices
from vlmbatch.options import GenerationOptions, ModelOptions
from vlmbatch.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify

Ratios = Iterator[tuple[str, str]]
STAGES = ("vision", "language", "logits")
SHORT_ANSWERS = GenerationOptions(max_tokens=16)


@dataclass
class Timing:
    rate: float  # rows a second
    seconds: float
    stages: Counter[str]
    tiles: float
    tokens: Counter[str]


def timed(session: Session, task: Any, inputs: list[Any], **media: Any) -> Timing:
    records(session, task, [], **media)
    engine = session.service.engine
    stages, tiles, tokens, start = (
        Counter(engine.seconds),
        engine.encoder.tiles,
        engine.tokens.copy(),
        time.perf_counter(),
    )
    records(session, task, inputs, **media)
    seconds = time.perf_counter() - start
    return Timing(
        len(inputs) / seconds,
        seconds,
        Counter(engine.seconds) - stages,
        engine.encoder.tiles - tiles,
        engine.tokens - tokens,
    )


def enlarged(files: list[str], folder: Path) -> list[Path]:
    """12-megapixel copies, with a sensor's noise, so that they are as big as a camera's files."""
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for number, file in enumerate(files):
        pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC))
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(
            folder / f"{number:04}.jpg", quality=92
        )
    return sorted(folder.glob("*.jpg"))


def hundred_labels() -> list[str]:
    if not DATA.exists():
        return [f"thing {number}" for number in range(100)]
    things = (DATA / "coco" / "labels.txt").read_text().splitlines()
    return [*things, *(f"toy {thing}" for thing in things)][:100]


def matmul_peak() -> float:
    """The best float32 rate of any library here, on the vision tower's shapes and on a large square."""
    import mlx.core as mx
    import torch

    from vlmbatch import machine

    torch.set_num_threads(machine.cores())
    rates = []
    for height, inner, width in [(1024, 768, 3072), (1024, 768, 768), (2048, 2048, 2048)]:
        x, w = (
            np.random.default_rng(0).standard_normal((size, inner), np.float32) for size in (height, width)
        )
        ways = [lambda x=x, w=w: x @ w.T, lambda x=x, w=w: torch.from_numpy(x) @ torch.from_numpy(w).T]
        if devices.is_tuned("auto"):
            from vlmbatch.kernels.matmul import Linear
            from vlmbatch.kernels.weights import Weights

            layer = Linear(Weights.of("float32", w))
            ways.append(lambda x=x, layer=layer: layer(x))
        else:
            on_device = mx.array(x), mx.array(w)
            ways.append(lambda pair=on_device: mx.eval(pair[0] @ pair[1].T))
        for way in ways:
            rates.append(2 * height * inner * width / min(_seconds(way) for _ in range(12)))
    return max(rates)


def _seconds(work: Any) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def operations(config: Any, timing: Timing) -> float:
    """Those of SmolVLM's matmuls, less the language model's attention."""
    vision, text = config.vision_config, config.text_config
    patches, width = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    layer = width * (4 * width + 2 * vision.intermediate_size + 2 * patches)
    tile = patches * (
        vision.num_hidden_layers * layer + width * (3 * vision.patch_size**2 + text.hidden_size)
    )
    shared = text.num_key_value_heads / text.num_attention_heads
    token = (
        text.num_hidden_layers
        * text.hidden_size
        * (text.hidden_size * (2 + 2 * shared) + 3 * text.intermediate_size)
    )
    head, decoded = text.hidden_size * text.vocab_size, timing.tokens["decode"]
    return float(2 * (timing.tiles * tile + (timing.tokens["prefill"] + decoded) * token + decoded * head))


def workloads(settings: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Any, list[Any]]]:
    files = photos(settings.photos, settings.count)
    clips = [file for file in sorted(DATA.glob("video/*")) if file.suffix in (".mp4", ".webm")]
    work = {
        "Short captions": (Caption(), lambda: rows(files)),
        "12-megapixel JPEGs": (Caption(), lambda: rows(enlarged(files, scratch))),
        "Long captions": (Caption(style="detailed"), lambda: rows(files)),
        "2 labels": (Classify(hundred_labels()[:2]), lambda: rows(files)),
        "100 labels": (Classify(hundred_labels()), lambda: rows(files)),
        "1 question": (Ask(QUESTIONS[:1], generation=SHORT_ANSWERS), lambda: rows(files)),
        "8 questions": (Ask(QUESTIONS, generation=SHORT_ANSWERS), lambda: rows(files)),
        "Video, 8 frames": (Caption(), lambda: rows(clips, "video")),
    }
    for name, (task, make) in work.items():
        if any(word in name for word in settings.only) and (inputs := make()):
            yield name, task, inputs


def each_workload(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    rates = {}
    with ExitStack() as stack:
        sizes = [None] if settings.no_gain else [None, 1]
        batched, *serial = (stack.enter_context(Session(replace(options, batch_size=one))) for one in sizes)
        records(batched, Caption(), rows(photos(settings.photos, 1)))  # compiles the kernels

        def line(name: str, task: Any, inputs: list[Any]) -> list[str]:
            fast = timed(batched, task, inputs)
            rates[name] = fast.rate
            gain = f"{fast.rate / timed(serial[0], task, inputs, workers=0).rate:.2f}" if serial else ""
            shares = [fast.stages[stage] / fast.seconds for stage in STAGES]
            return [name, f"{fast.rate:.3f}", gain, *(f"{share:.0%}" for share in [*shares, 1 - sum(shares)])]

        header = ["Work", "Rows/s", "Gain", "Vision", "Language", "Logits", "Other"]
        print_table(header, starmap(line, workloads(settings, scratch)))
    for title, one, other in [
        ("Rate of 12-megapixel JPEGs to small ones", "12-megapixel JPEGs", "Short captions"),
        ("Cost of 8 questions to 1", "1 question", "8 questions"),
        ("Cost of 100 labels to 2", "2 labels", "100 labels"),
    ]:
        if one in rates and other in rates:
            yield title, f"{rates[one] / rates[other]:.2f}"


def cache(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    *files, spare = photos(settings.photos, settings.count + 1)
    with Session(replace(options, cache=scratch)) as session:
        records(session, Caption(), rows([spare]))
        first = timed(session, Caption(), rows(files))
        later = {"a new prompt": Caption(style="alt-text"), "classify": Classify(hundred_labels()[:10])}
        for name, task in later.items():
            rate = timed(session, task, rows(files)).rate
            yield f"Rate of {name} over cached photos to the first task", f"{rate / first.rate:.2f}"


def peak(settings: argparse.Namespace, options: ModelOptions, scratch: Path) -> Ratios:
    files = photos(settings.photos, settings.count)
    with Session(replace(options, dtype="float32")) as session:
        records(session, Caption(), rows(files[:1]))
        before, timing = matmul_peak(), timed(session, Caption(), rows(files))
        best = max(before, matmul_peak())
        reached = operations(session.prompter.config, timing) / timing.seconds
    share = f"{reached / best:.0%} ({reached / 1e9:.0f} of {best / 1e9:.0f} GFLOPS)"
    yield "Float32 captions to the matmul peak", share


def main() -> None:
    parts = {"work": each_workload, "cache": cache, "peak": peak}
    parser = arguments(__doc__, count=32)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the work whose name holds one of these words"
    )
    parser.add_argument("--no-gain", action="store_true", help="skip the runs of one row at a time")
    settings = parser.parse_args()
    options = ModelOptions(settings.model, detail="low")
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [one for part in settings.parts for one in parts[part](settings, options, Path(scratch))]
    print_table(["Ratio", "Measured"], ratios)


if __name__ == "__main__":
    main()
