"""How often `ask --schema` reads the total of a drawn receipt, and whether its confidence shows the misses.

A short receipt has 5 items, and a long one 30, so that its print is small once it is fitted to a tile.
"""

import argparse
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import print_table
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Media, Row
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask

MODELS = ["HuggingFaceTB/SmolVLM-500M-Instruct"]
ITEMS = {"short": 5, "long": 30}
GOODS = ["Milk", "Bread", "Eggs", "Coffee", "Apples", "Rice", "Soap", "Butter", "Tea", "Pasta", "Cheese"]
SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}
QUESTION = "What is the total on this receipt?"
LINE = 34  # pixels


def receipt(items: int, seed: int) -> tuple[Image.Image, float]:
    """Draws a receipt askew on a table, with a subtotal, cash and change to mistake for the total."""
    rng = random.Random(f"{items} {seed}")
    bought = [(rng.choice(GOODS), rng.randrange(60, 1500)) for _ in range(items)]
    subtotal = sum(cents for _, cents in bought)
    total = subtotal + subtotal * 8 // 100
    cash = (total // 2000 + 1) * 2000
    sums = {
        "Subtotal": subtotal,
        "Tax": total - subtotal,
        "TOTAL": total,
        "Cash": cash,
        "Change": cash - total,
    }
    paper = Image.new("RGB", (480, LINE * (items + 9)), "ivory")
    draw, font = ImageDraw.Draw(paper), ImageFont.load_default(24)
    draw.text((240, LINE), "CORNER MARKET", "black", font, "mm")
    for line, (name, cents) in enumerate([*bought, *sums.items()], 2):
        top = LINE * (line + (name in sums))
        draw.text((30, top), name, "black", font)
        draw.text((450, top), f"{cents / 100:.2f}", "black", font, "ra")
    height = paper.height + 120
    photo = Image.new("RGB", (max(600, height * 3 // 4), height), "sienna")
    photo.paste(paper, ((photo.width - paper.width) // 2, 60))
    return photo.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor="sienna"), total / 100


def readings(session: Session, items: int, count: int) -> list[tuple[bool, float]]:
    """Gives for each receipt whether its total was read, and the confidence. A failed row has none."""
    images, totals = zip(*(receipt(items, seed) for seed in range(count)), strict=True)
    rows = [Row(str(number), media=(Media("image", data=image),)) for number, image in enumerate(images)]
    outcomes = session.run(Ask([QUESTION], SCHEMA, max_tokens=24), rows, MediaOptions())
    records = [outcome.records[0] for outcome in outcomes]
    return [
        (False, 0.0) if record["error"] else (record["data"]["total"] == total, record["confidence"]["total"])
        for record, total in zip(records, totals, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--details", nargs="+", default=["low", "medium"])
    parser.add_argument("--lengths", nargs="+", default=list(ITEMS), choices=ITEMS)
    parser.add_argument("--count", type=int, default=6, help="receipts of each length")
    parser.add_argument("--cache", type=Path, help="keep vision features here")
    settings = parser.parse_args()

    def lines() -> Iterator[list[str]]:
        for model, detail in itertools.product(settings.models, settings.details):
            with Session(ModelOptions(model, detail=detail, cache=settings.cache)) as session:
                for length in settings.lengths:
                    found = readings(session, ITEMS[length], settings.count)
                    right, wrong = (
                        [p for is_right, p in found if is_right == kind] for kind in (True, False)
                    )
                    yield [
                        model,
                        detail,
                        length,
                        f"{len(right)} of {len(found)}",
                        spread(right),
                        spread(wrong),
                    ]

    print_table(["Model", "Detail", "Receipts", "Right", "Confidence when right", "When wrong"], lines())


def spread(values: list[float]) -> str:
    return f"{np.median(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else ""


if __name__ == "__main__":
    main()
