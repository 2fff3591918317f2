"""How good `localize`'s boxes are on COCO photos, beside the best box that never looks at the photo.

    python benchmarks/boxes.py [--model ID] [--method NAME] [--crops] [--limit N]

Each photo is asked about every class whose largest instance covers 5% of it, and about three absent classes.
The first box of a phrase is scored against that class's instances; no box is a miss.
Exits 1 if the centre is in an object for under 75%, IoU reaches 0.5 for under 35%, or under 80% of absent
classes give no box.
"""

import argparse
import io
import itertools
import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from common import DATA, MODEL, print_table

from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Media, Record, Row
from vlmbatch.run.session import Session
from vlmbatch.tasks.localize import Localize

LEAST_AREA, ABSENT = 0.05, 3
TARGETS = (0.75, 0.35, 0.80)


@dataclass
class Photo:
    """Boxes are shares of the photo's sides."""

    path: Path
    present: dict[str, np.ndarray]  # each class's instances, largest first
    absent: list[str]
    first: dict[str, np.ndarray] = field(default_factory=dict)  # each phrase's first box


def area(boxes: np.ndarray) -> np.ndarray:
    return np.prod((boxes[..., 2:] - boxes[..., :2]).clip(0), axis=-1)


def read_photos(folder: Path) -> list[Photo]:
    classes, photos = (folder / "labels.txt").read_text().splitlines(), []
    for truth in map(json.loads, (folder / "truth.jsonl").read_text().splitlines()):
        named, present = {box["label"] for box in truth["boxes"]}, {}
        for name in sorted(named):
            own = [box["xyxy"] for box in truth["boxes"] if box["label"] == name and not box["iscrowd"]]
            boxes = np.reshape(own, (-1, 4)) / ([truth["width"], truth["height"]] * 2)
            if (area(boxes) >= LEAST_AREA).any():
                present[name] = boxes[np.argsort(-area(boxes))]
        absent = random.Random(truth["file"]).sample([name for name in classes if name not in named], ABSENT)
        photos.append(Photo(folder / truth["file"], present, absent))
    return photos


def judge(box: np.ndarray | None, instances: np.ndarray) -> list[bool]:
    """Centre inside and IoU of 0.5: for any instance, then for the largest."""
    if box is None:
        return [False] * 4
    centre = (box[:2] + box[2:]) / 2
    inside = ((instances[:, :2] <= centre) & (centre <= instances[:, 2:])).all(axis=1)
    shared = area(np.hstack([np.maximum(box[:2], instances[:, :2]), np.minimum(box[2:], instances[:, 2:])]))
    fits = shared >= 0.5 * (area(box) + area(instances) - shared)
    return [inside.any(), fits.any(), inside[0], fits[0]]


def rates(photos: list[Photo], fixed: np.ndarray | None = None) -> np.ndarray:
    verdicts = [
        judge(photo.first.get(name) if fixed is None else fixed, instances)
        for photo in photos
        for name, instances in photo.present.items()
    ]
    empty = [fixed is None and name not in photo.first for photo in photos for name in photo.absent]
    centre, fit, *largest = np.mean(verdicts, axis=0)
    return np.array([centre, fit, np.mean(empty), *largest])


def best_fixed_box(photos: list[Photo]) -> np.ndarray:
    """Of boxes with edges at twentieths, and chosen on the very photos that score it."""
    lows, highs = np.arange(0, 0.31, 0.05), np.arange(0.7, 1.01, 0.05)
    boxes = map(np.array, itertools.product(lows, lows, highs, highs))
    return max(boxes, key=lambda box: rates(photos, box)[:2].sum())


def localize(photos: list[Photo], arguments: argparse.Namespace) -> Iterator[Record]:
    rows = [
        Row(
            photo.path.name,
            media=(Media("image", str(photo.path)),),
            cells={"query": [*photo.present, *photo.absent]},
        )
        for photo in photos
    ]
    with Session(ModelOptions(arguments.model, dtype=arguments.dtype, cache=arguments.cache)) as session:
        session.prompter.gives_attention &= not arguments.crops
        print(f"{session.options.model}, {session.options.dtype}", flush=True)
        outcomes = session.run(Localize(method=arguments.method), rows, MediaOptions())
        for row, outcome in zip(rows, outcomes, strict=True):
            yield {**outcome.records[0], "id": row.id}


def find_boxes(photos: list[Photo], arguments: argparse.Namespace) -> None:
    with arguments.keep.open("a+") if arguments.keep else io.StringIO() as kept:
        kept.seek(0)
        records = {record["id"]: record for record in map(json.loads, kept)}
        if left := [photo for photo in photos if photo.path.name not in records]:
            for record in localize(left, arguments):
                records[record["id"]] = record
                print(json.dumps(record), file=kept, flush=True)
    for photo in photos:
        record = records[photo.path.name]
        if record["error"]:  # which must not pass for finding no absent class
            print(f"{photo.path.name}: {record['error']}", file=sys.stderr)
            photo.first = dict.fromkeys(photo.absent, np.zeros(4))
        for box in record.get("boxes") or ():
            corners = np.array([box[name] for name in ("x1", "y1", "x2", "y2")])
            photo.first.setdefault(box["label"], corners / ([record["width"], record["height"]] * 2))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=DATA / "coco", help="holds truth.jsonl and labels.txt")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--method", default="auto", choices=["auto", "native", "relevance"])
    parser.add_argument("--crops", action="store_true", help="as for a model that shows no attention")
    parser.add_argument("--limit", type=int, help="only the first N photos")
    parser.add_argument("--cache", type=Path, help="keep vision features here; it shortens the time")
    parser.add_argument("--keep", type=Path, help="keep the rows in this file, and go on from those in it")
    arguments = parser.parse_args()
    photos = read_photos(arguments.data)[: arguments.limit]
    find_boxes(photos, arguments)
    fixed = best_fixed_box(photos)
    lines = [
        (name, count, *(f"{rate:.0%}" for rate in rates(some, box)))
        for name, some, box in [
            ("All photos", photos, None),
            ("The half that chose the settings", photos[::2], None),
            ("The other half", photos[1::2], None),
            (f"Best fixed box, {' '.join(f'{edge:.2f}' for edge in fixed)}", photos, fixed),
        ]
        if (count := sum(len(photo.present) for photo in some))
    ]
    scores = ["Centre in an object", "IoU ≥ 0.5", "Absent: no box", "Largest: centre", "Largest: IoU"]
    print_table(["", "Phrases", *scores], lines)
    return int((rates(photos)[:3] < TARGETS).any())


if __name__ == "__main__":
    sys.exit(main())
