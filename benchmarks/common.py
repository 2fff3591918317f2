"""The data, the model and the table printing that the speed and quality benchmarks share."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAPTION_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"  # the defaults on a CPU
ASK_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
QUESTIONS = [
    "Is there a person? Answer yes or no.",
    "Is it indoors or outdoors?",
    "What is the main colour?",
    "Is there an animal? Answer yes or no.",
    "Is it day or night?",
    "How many people are there?",
    "Is there any food? Answer yes or no.",
    "What is the main object?",
]


def arguments(description: str | None, count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path, default=DATA / "coco" / "images", help="a folder of JPEGs")
    parser.add_argument("--count", type=int, default=count, help="photos to take from it")
    parser.add_argument("--model", default=MODEL)
    return parser


def photos(folder: Path, count: int) -> list[str]:
    """Without the public data, the project's own few."""
    if not folder.exists() and folder.is_relative_to(DATA):
        folder = Path(__file__).resolve().parents[1] / "sample_data"
        print(f"The public test data is absent, so this runs on {folder}.", file=sys.stderr)
    found = sorted(str(file) for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    return found[:count] or sys.exit(f"There are no JPEGs in {folder}.")


def rows(files: Iterable[str | Path], kind: Any = "image") -> list[Any]:
    from vlmbatch.rows import Media, Row

    return [Row(str(file), str(file), (Media(kind, str(file)),)) for file in files]


def records(session: Any, task: Any, inputs: list[Any], **media: Any) -> list[dict[str, Any]]:
    """Runs a task with no features in memory. A failed row would flatter the time, so it ends the run."""
    from vlmbatch.options import MediaOptions

    session.service.engine.encoder.forget()
    found = [
        record for outcome in session.run(task, inputs, MediaOptions(**media)) for record in outcome.records
    ]
    for record in found:
        if record["error"]:
            sys.exit(record["error"])
    return found


def coco_truth() -> list[dict[str, Any]]:
    return [json.loads(line) for line in (DATA / "coco" / "truth.jsonl").read_text().splitlines()]


def print_table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    """As Markdown, ready for the docs."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for line in lines:
        print(f"| {' | '.join(map(str, line))} |", flush=True)
