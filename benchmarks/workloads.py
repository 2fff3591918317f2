"""vlmbatch on each kind of work: the gain from batching, each stage's share, and use of the processor.

The gain is against `--batch-size 1 --workers 0`. Loading the model, and a task's own start-up, are not timed.
"""

import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, replace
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


def main() -> None:
    parser = arguments(__doc__, count=32)
    parser.add_argument("--long", type=int, default=32, help="photos for long captions")
    settings = parser.parse_args()
    files, options = photos(settings.photos, settings.count), ModelOptions(settings.model, detail="low")
    clips = [file for file in sorted(DATA.glob("video/*")) if file.suffix in (".mp4", ".webm")][-2:]
    labels = hundred_labels() if DATA.exists() else [f"thing {number}" for number in range(100)]
    with tempfile.TemporaryDirectory() as scratch:
        work = {
            "Short captions": (Caption(), rows(files)),
            "12-megapixel JPEGs": (Caption(), rows(enlarged(files, Path(scratch)))),
            "Long captions": (Caption(style="detailed"), rows(photos(settings.photos, settings.long))),
            "2 labels": (Classify(labels[:2]), rows(files)),
            "100 labels": (Classify(labels), rows(files)),
            "1 question": (Ask(QUESTIONS[:1], generation=SHORT_ANSWERS), rows(files)),
            "8 questions": (Ask(QUESTIONS, generation=SHORT_ANSWERS), rows(files)),
        } | ({"Video, 8 frames": (Caption(), rows(clips, "video"))} if clips else {})
        with Session(options) as batched, Session(replace(options, batch_size=1)) as serial:
            for session in (batched, serial):
                records(session, Caption(), rows(files[:1]))
            timings, lines = {}, []
            for name, (task, inputs) in work.items():
                fast = timings[name] = timed(batched, task, inputs)
                slow = timed(serial, task, inputs, workers=0)
                shares = [fast.stages[stage] / fast.seconds for stage in STAGES]
                figures = [f"{fast.rate:.2f}", f"{slow.rate:.2f}", f"{fast.rate / slow.rate:.2f}"]
                print(name, *figures, file=sys.stderr)
                lines.append([name, *figures, *(f"{share:.0%}" for share in [*shares, 1 - sum(shares)])])
        print_table(["Work", "Rows/s", "One by one", "Gain", "Vision", "Language", "Logits", "Other"], lines)
        with Session(replace(options, cache=Path(scratch))) as cached:
            first = timed(cached, Caption(), rows(files))
            again, second = (
                timed(cached, task, rows(files))
                for task in (Caption(style="alt-text"), Classify(labels[:10]))
            )
    with Session(replace(options, dtype="float32")) as exact:
        records(exact, Caption(), rows(files[:1]))
        before = matmul_peak()
        floats = timed(exact, Caption(), rows(files))
        peak, reached = max(before, matmul_peak()), operations(exact.prompter.config, floats) / floats.seconds

    def ratio(one: str, other: str) -> str:
        return f"{timings[one].rate / timings[other].rate:.2f}"

    print_table(
        ["Ratio", "Measured"],
        [
            ["Rate of 12-megapixel JPEGs to small ones", ratio("12-megapixel JPEGs", "Short captions")],
            ["Cost of 8 questions to 1", ratio("1 question", "8 questions")],
            ["Cost of 100 labels to 2", ratio("2 labels", "100 labels")],
            ["Rate of a new prompt over cached photos to the first", f"{again.rate / first.rate:.2f}"],
            ["Rate of classify over cached photos to the first", f"{second.rate / first.rate:.2f}"],
            [
                "Float32 captions to the matmul peak",
                f"{reached / peak:.0%} ({reached / 1e9:.0f} of {peak / 1e9:.0f} GFLOPS)",
            ],
        ],
    )


if __name__ == "__main__":
    main()
