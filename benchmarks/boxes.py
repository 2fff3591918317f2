"""How good `localize`'s boxes are on COCO photos, beside the best box that never looks at the photo.

    python -m benchmarks.boxes [--model ID] [--method NAME] [--crops] [--limit N]

Each photo is asked about its classes, and about absent ones: all of them for a detector, else three.
A class is large if an instance covers 5% of the photo. The first box of a phrase is scored against that
class's instances, and no box is a miss. For a detector, pycocotools also scores all boxes above 0.01.
Exits 1 if, on the half that chose no constant, IoU reaches 0.5 for under 80% of large things or 45% of small
ones, or under 90% of absent classes give no box.
"""

import argparse
import io
import itertools
import json
import random
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.common import DATA, print_table, records, rows
from benchmarks.label_sets import ALL, CHOSEN_ON, REPORTED
from vlmbatch.models.encoders import Detector
from vlmbatch.options import ModelOptions
from vlmbatch.rows import Record
from vlmbatch.run.session import Session
from vlmbatch.tasks.localize import Localize

MODEL = "google/owlvit-base-patch32"
LARGE_AREA, ABSENT = 0.05, 3
TARGETS = (0.80, 0.45, 0.90)


@dataclass
class Photo:
    """Boxes are shares of the photo's sides."""

    path: Path
    present: dict[str, np.ndarray]  # each class's instances, largest first
    absent: list[str]
    truth: Record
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
            if len(boxes):
                present[name] = boxes[np.argsort(-area(boxes))]
        absent = [name for name in classes if name not in named]
        random.Random(truth["file"]).shuffle(absent)
        photos.append(Photo(folder / truth["file"], present, absent, truth))
    return photos


def fits(box: np.ndarray | None, instances: np.ndarray) -> bool:
    """Whether the box has an IoU of 0.5 with any instance."""
    if box is None:
        return False
    shared = area(np.hstack([np.maximum(box[:2], instances[:, :2]), np.minimum(box[2:], instances[:, 2:])]))
    return bool((shared >= 0.5 * (area(box) + area(instances) - shared)).any())


def verdicts(
    photos: list[Photo], fixed: np.ndarray | None = None
) -> tuple[list[bool], list[bool], list[bool]]:
    """Judges the phrases for large things, for small things and for absent things."""
    large, small = [], []
    for photo in photos:
        for name, instances in photo.present.items():
            box = photo.first.get(name) if fixed is None else fixed
            (large if area(instances[0]) >= LARGE_AREA else small).append(fits(box, instances))
    return (
        large,
        small,
        [fixed is None and name not in photo.first for photo in photos for name in photo.absent],
    )


def best_fixed_box(photos: list[Photo]) -> np.ndarray:
    """It has edges at tenths, and is chosen on the very photos that score it."""
    lows, highs = np.arange(0, 0.31, 0.1), np.arange(0.7, 1.01, 0.1)
    boxes = map(np.array, itertools.product(lows, lows, highs, highs))
    return max(boxes, key=lambda box: sum(verdicts(photos, box)[0]))


def localize(session: Session, task: Localize, photos: list[Photo]) -> list[Record]:
    inputs = rows(photo.path for photo in photos)
    for row, photo in zip(inputs, photos, strict=True):
        row.cells["query"] = [*photo.present, *photo.absent]
    return records(session, task, inputs)


def corners(box: Record) -> list[float]:
    return [box[name] for name in ("x1", "y1", "x2", "y2")]


def average_precision(photos: list[Photo], found: list[Record]) -> list[str]:
    """Gives COCO's AP over IoUs from 0.5 to 0.95, and at 0.5. Its ids count from 1."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    classes = sorted({name for photo in photos for name in (*photo.present, *photo.absent)})

    def entry(image: int, label: str, x1: float, y1: float, x2: float, y2: float) -> Record:
        place = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        return {"image_id": image, "category_id": classes.index(label) + 1, **place}

    true, predicted = [], []
    for image, (photo, record) in enumerate(zip(photos, found, strict=True), 1):
        for box in photo.truth["boxes"]:
            true.append(
                entry(image, box["label"], *box["xyxy"]) | {"id": len(true) + 1, "iscrowd": box["iscrowd"]}
            )
        predicted += [
            entry(image, box["label"], *corners(box)) | {"score": box["score"]} for box in record["boxes"]
        ]
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        images, categories = ([{"id": n + 1} for n in range(len(some))] for some in (photos, classes))
        truth.dataset = {"images": images, "categories": categories, "annotations": true}
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(predicted), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [f"{100 * value:.1f}" for value in evaluation.stats[:2]]


def shares(judged: tuple[list[bool], ...]) -> list[str]:
    return [f"{np.mean(some):.1%} of {len(some)}" if some else "" for some in judged]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=DATA / "coco", help="holds truth.jsonl and labels.txt")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--method", default="auto", choices=["auto", "detector", "native", "relevance"])
    parser.add_argument("--crops", action="store_true", help="as for a model that shows no attention")
    parser.add_argument("--limit", type=int, help="only the first N photos")
    parser.add_argument("--cache", type=Path, help="keep vision features here; it shortens the time")
    arguments = parser.parse_args()
    photos = read_photos(arguments.data)[: arguments.limit]
    with tempfile.TemporaryDirectory() as scratch:
        options = ModelOptions(arguments.model, dtype=arguments.dtype, cache=arguments.cache or Path(scratch))
        with Session(options) as session:
            print(f"{session.options.model}, {session.options.dtype}", flush=True)
            is_detector = isinstance(session.prompter, Detector)
            if not is_detector:
                session.prompter.gives_attention &= not arguments.crops
                for photo in photos:
                    del photo.absent[ABSENT:]
            found = localize(session, Localize(method=arguments.method), photos)
            every = localize(session, Localize(min_score=0.01), photos) if is_detector else []
    for photo, record in zip(photos, found, strict=True):
        for box in record["boxes"]:
            photo.first.setdefault(
                box["label"], np.divide(corners(box), [record["width"], record["height"]] * 2)
            )
    lines = []
    for name, half in [
        ("The half that chose the constants", CHOSEN_ON),
        ("The other half", REPORTED),
        ("All", ALL),
    ]:
        precisions = [average_precision(photos[half], one[half]) for one in (every, found) if is_detector]
        lines.append((name, *shares(verdicts(photos[half])), *(" / ".join(one) for one in precisions)))
    lines.append(("The best fixed box", *shares(verdicts(photos, best_fixed_box(photos)))))
    precisions = ["AP / AP50 above 0.01", "AP / AP50 by default"] if is_detector else []
    print_table(["", "Large: IoU ≥ 0.5", "Small: IoU ≥ 0.5", "Absent: no box", *precisions], lines)
    return int(
        any(np.mean(some) < least for some, least in zip(verdicts(photos[REPORTED]), TARGETS, strict=True))
    )


if __name__ == "__main__":
    sys.exit(main())
