"""How often COCO's things get their own label from their crops, and from their whole photos.

python -m benchmarks.crops [--half 0|1]

The boxes are COCO's own, given as corrections, so no detector runs. Half 0 chose how small boxes are widened.
"""

import argparse
import json
import tempfile
from pathlib import Path

import vlmbatch
from benchmarks.common import DATA, coco_truth, print_table
from vlmbatch.cli.app import run

SIZES = {"Small, under 32×32 pixels": (0, 32**2), "Medium, under 96×96": (32**2, 96**2)}


def area(box):
    return (box["x2"] - box["x1"]) * (box["y2"] - box["y1"])


def things_in(photo):
    boxes = (box for box in photo["boxes"] if not box["iscrowd"])
    things = (
        {"label": box["label"], **dict(zip(("x1", "y1", "x2", "y2"), box["xyxy"], strict=True))}
        for box in boxes
    )
    return [thing for thing in things if area(thing) < 96**2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    photos = coco_truth()[parser.parse_args().half :: 2]
    rows = [
        {"id": one["file"], "image": str(DATA / "coco/images" / Path(one["file"]).name)} for one in photos
    ]
    labels = {"task": "classify", "labels": str(DATA / "coco/labels.txt")}
    steps = [
        {"name": "whole", **labels},
        {"name": "things", "task": "localize", "query": "thing", "when": "FALSE"},
        {"name": "cropped", "crops": "things", **labels},
    ]
    with tempfile.TemporaryDirectory() as scratch, vlmbatch.Model() as model:
        output, boxes = Path(scratch, "out.jsonl"), Path(scratch, "boxes.jsonl")
        list(model.run(steps, rows, output=output))
        boxes.write_text(
            "".join(json.dumps({"id": one["file"], "things": things_in(one)}) + "\n" for one in photos)
        )
        if run(["correct", str(output), str(boxes)]):
            raise SystemExit("The boxes were refused.")
        results = model.run(steps, rows, output=output).to_arrow().to_pylist()
    found = [
        (area(box), box["label"] == row["whole"], box["label"] == label)
        for row in results
        for box, label in zip(row["things"], row["cropped"], strict=True)
    ]
    lines = []
    for name, (least, most) in SIZES.items():
        _, *rights = zip(*(one for one in found if least <= one[0] < most), strict=True)
        lines.append([name, len(rights[0]), *(f"{sum(right) / len(right):.0%}" for right in rights)])
    print_table(["Things", "Count", "Right from the whole photo", "From the crop"], lines)


if __name__ == "__main__":
    main()
