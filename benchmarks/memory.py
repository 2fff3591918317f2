"""The memory of the real command, on work that makes other tools grow or die.

mix:    tiny images, huge images and long prompts, on eight workers, under --max-memory 2GB.
long:   500 photos; memory at the end against that after 50.
sizes:  2,000 images, each of another size, and then 2,000 more of those sizes, on MLX's own kernels and
        their buffer cache. The model is a tiny random Qwen2-VL, whose tensors take the shape of each image.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from typing import Any

import mlx.core as mx
import psutil
from PIL import Image

from benchmarks.common import arguments, photos, print_table
from vlmbatch.models import hub
from vlmbatch.models.resolve import resolve
from vlmbatch.options import ModelOptions


def watch(inputs: Path, *flags: str, **environment: str) -> tuple[list[dict[str, Any]], list[int], int]:
    """Gives the rows, the memory in use as each came out, and the peak."""
    command = [sys.executable, "-m", "vlmbatch", "caption", str(inputs), "--quiet", *flags]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)
    rows, memory, watched = [], [], psutil.Process(process.pid)
    for line in process.stdout or ():
        rows.append(json.loads(line))
        memory.append(watched.memory_info().rss)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        sys.exit("The run failed.")
    return rows, memory, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def resized(files: list[str], sizes: list[tuple[int, int]], folder: Path, suffix: str = "jpg") -> list[Path]:
    copies = [
        folder / f"{number:04}-{width}x{height}.{suffix}" for number, (width, height) in enumerate(sizes)
    ]
    for copy, size, file in zip(copies, sizes, cycle(files)):
        Image.open(file).convert("RGB").resize(size, Image.Resampling.BILINEAR).save(copy, compress_level=1)
    return copies


def mix(settings: argparse.Namespace, files: list[str], folder: Path) -> str:
    images = [
        *resized(
            files, [(8000, 8000), (7000, 6000), (5000, 4000), (3000, 2500), (1, 1), (8, 8)], folder, "png"
        ),
        *resized(files, [(14000, 14000), (9000, 12000), (4000, 3000), (16000, 200), (64, 64)], folder),
        *resized(files, [(4000, 3000), (2500, 2000)], folder, "webp"),
        *resized(files, [(6000, 6000)], folder, "tif"),
    ]
    dice, notes = random.Random(1), [0, 0, 50, 0, 200, 0, 650] * 5
    asked = [
        (dice.choice(images), f"Note {number} on the light comes first. " * count + "Describe this image.")
        for number, count in enumerate(notes)
    ]
    manifest = folder / "mix.jsonl"
    manifest.write_text("".join(json.dumps({"image": str(a), "prompt": b}) + "\n" for a, b in asked))
    flags = "--max-memory", "2GB", "--max-tokens", "32", "--workers", "8"
    rows, _, peak = watch(manifest, "-m", settings.model, *flags)
    longest = max(row["prompt_tokens"] or 0 for row in rows)
    return f"{_outcome(rows, peak)}; prompts of up to {longest:,} tokens"


def long(settings: argparse.Namespace, files: list[str], folder: Path) -> str:
    resized(files, [(400 + number * 37 % 500, 900 - number) for number in range(500)], folder)
    model = shallow(settings.model, settings.layers, folder / ".model") if settings.layers else settings.model
    return _growth(*watch(folder, "-m", model, "--max-tokens", "24"), marks=[50, 500])


def shallow(model: str, layers: int, folder: Path) -> str:
    """SmolVLM with only its first layers. Each row allocates what it would in the whole model's layers."""
    shutil.copytree(hub.folder_of(resolve(ModelOptions(model))), folder)
    config = json.loads((folder / "config.json").read_text())
    for part in ("text_config", "vision_config"):
        config[part]["num_hidden_layers"] = layers
    (folder / "config.json").write_text(json.dumps(config))
    weights = mx.load(str(folder / "model.safetensors"))
    depths = {name: re.search(r"layers\.(\d+)\.", name) for name in weights}
    kept = {name: weights[name] for name, depth in depths.items() if not depth or int(depth[1]) < layers}
    mx.eval(kept)
    mx.save_safetensors(str(folder / "model.safetensors"), kept, {"format": "pt"})
    return str(folder)


def sizes(settings: argparse.Namespace, files: list[str], folder: Path) -> str:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    import tiny

    (folder / "images").mkdir()
    shapes = [(20 + number % 50 * 2, 20 + number // 50 * 37 % 40 * 2) for number in range(2000)]
    resized(files[:79], shapes * 2, folder / "images")  # a prime, so that no image comes twice
    flags = "-m", str(tiny.build("qwen2_vl", folder / "model")), "--max-tokens", "2", "--detail", "high"
    return _growth(*watch(folder / "images", *flags, VLMBATCH_KERNELS="mlx"), marks=[500, 2000, 3000, 4000])


def _growth(rows: list[dict[str, Any]], memory: list[int], peak: int, marks: list[int]) -> str:
    """The most over the rows before each mark, as memory rises and falls within each step."""
    levels = [max(memory[mark - marks[0] // 2 : mark]) for mark in marks]
    each = ", ".join(
        f"{level / 1e9:.3f} GB after {mark:,}" for mark, level in zip(marks, levels, strict=True)
    )
    return f"{_outcome(rows, peak)}; {each} ({levels[-1] / levels[-2] - 1:+.1%})"


def _outcome(rows: list[dict[str, Any]], peak: int) -> str:
    return f"{len(rows):,} rows, {sum(bool(row['error']) for row in rows)} failed; peak {peak / 1e9:.2f} GB"


def main() -> None:
    cases = {case.__name__: case for case in (mix, long, sizes)}
    parser = arguments(__doc__, count=80)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--layers", type=int, help="in `long`, cut the model to so many layers, to save time")
    settings = parser.parse_args()

    def measured(name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            return [name, cases[name](settings, photos(settings.photos, settings.count), Path(folder))]

    print_table(["Case", "Measured"], map(measured, settings.only))


if __name__ == "__main__":
    main()
