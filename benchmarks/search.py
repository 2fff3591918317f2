"""How well `search` and `duplicates` do, and how long a second search of a large folder takes.

python -m benchmarks.search [--photos 10000]
"""

import argparse
import io
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import vlmbatch
from benchmarks.common import DATA, coco_truth, print_table


def cropped(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def jpeg(image, quality=85):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


COPIES = {
    "Half the size": lambda image: jpeg(image.reduce(2)),
    "JPEG quality 30": lambda image: jpeg(image, 30),
    "5% off each edge": lambda image: jpeg(cropped(image, 0.05, 0.05, 0.05, 0.05)),
    "10% off two edges": lambda image: jpeg(cropped(image, 0.1, 0.1, 0, 0)),
    "Cropped, halved and at quality 60": lambda image: jpeg(cropped(image, 0, 0.05, 0.05, 0).reduce(2), 60),
}


def first_hits(model):
    truth = coco_truth()
    hits = model.search(DATA / "coco" / "images", [photo["captions"][0] for photo in truth], top_k=1)
    right = [hit.id == Path(photo["file"]).name for hit, photo in zip(hits, truth, strict=True)]
    print(f"A photo's first caption finds it first: {np.mean(right):.1%} of {len(right)}")


def copies(model):
    """The limit was chosen on the even photos, so the odd ones are its test."""
    coco, classes = (sorted((DATA / name / "images").iterdir())[1::2] for name in ("coco", "classes"))
    rows = [{"id": f"{path.name} original", "image": path.read_bytes()} for path in (*coco, *classes)]
    for kind, make in COPIES.items():
        rows += [
            {"id": f"{path.name} {kind}", "image": make(Image.open(path).convert("RGB"))} for path in coco
        ]
    groups = {one.id: one.group for one in model.duplicates(rows)}
    found = [
        (
            kind,
            sum(groups.get(f"{path.name} {kind}", 0) == groups.get(f"{path.name} original") for path in coco),
        )
        for kind in COPIES
    ]
    print_table(["Copy", f"Grouped with its original, of {len(coco)}"], found)
    photos = {(group, id.split()[0]) for id, group in groups.items()}
    print(f"Of {len(coco) + len(classes)} photos, wrongly grouped: {len(photos) - len(set(groups.values()))}")


def second_search(model, count, folder):
    """The folder repeats a few photos, whose features stay in memory, so that the first search is short."""
    photos = sorted((DATA / "classes" / "images").iterdir())[:10]
    for number in range(count):
        shutil.copyfile(photos[number % len(photos)], folder / f"{number:06}.jpg")
    model.search(folder, "a dog")
    for change in ("nothing new", "one new photo"):
        start = time.perf_counter()
        model.search(folder, f"a church with {change}")
        print(f"Another search of {count:,} photos, with {change}: {time.perf_counter() - start:.1f} s")
        shutil.copyfile(next((DATA / "coco" / "images").iterdir()), folder / "new.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=int, default=10_000)
    parser.add_argument("--only", choices=["hits", "copies", "speed"])
    parser.add_argument("--cache", type=Path, help="for vision features")
    asked = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        vlmbatch.Model("google/siglip2-base-patch16-224", cache=asked.cache) as model,
    ):
        os.environ["VLMBATCH_CACHE_HOME"] = scratch
        (folder := Path(scratch, "photos")).mkdir()
        parts = {
            "hits": first_hits,
            "copies": copies,
            "speed": lambda model: second_search(model, asked.photos, folder),
        }
        for name, part in parts.items():
            if asked.only in (None, name):
                part(model)


if __name__ == "__main__":
    main()
