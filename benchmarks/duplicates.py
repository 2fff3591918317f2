"""How well `duplicates` does, and how fast it is beside an imagehash script on all cores.

python -m benchmarks.duplicates [--only PART...] [--folder DIR]

The timed folders are made from the public photos and drawn pages. A tenth of each folder's files are copies.
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import vlmbatch
from benchmarks.common import DATA, print_table
from tests.duplicates import drawn
from tests.duplicates.drawn import COPIES, jpeg, opened, png

# What people write: a perceptual hash of each file in a pool of processes, then all pairs of hashes.
PEER = """
import multiprocessing, pathlib, sys
import imagehash, numpy as np
from PIL import Image

def hashed(path):
    return int(str(imagehash.phash(Image.open(path))), 16)

if __name__ == "__main__":
    paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
    with multiprocessing.Pool() as pool:
        hashes = np.array(pool.map(hashed, paths), np.uint64)
    for at, own in enumerate(hashes):
        for other in np.flatnonzero(np.bitwise_count(hashes[:at] ^ own) <= 8):
            print(paths[at].name, paths[other].name)
"""


def real_files(name):
    return sorted((DATA / name / "images").iterdir())


def accuracy():
    paths, model, lines = [*real_files("coco"), *real_files("receipts")], vlmbatch.Model(), []
    originals = {path.name: path.read_bytes() for path in paths}
    for kind, make in COPIES.items():
        rng = random.Random(kind)
        copies = {f"{name} copy": make(opened(data), rng) for name, data in originals.items()}
        # The copies come first, and have no times or names that would help.
        rows = model.duplicates([{"id": id, "image": data} for id, data in (copies | originals).items()])
        keepers = {row.group: row.id for row in rows if row.keep}
        pairs = [(keepers[row.group], row.id) for row in rows if not row.keep]
        right = {
            one.split()[0]: one in originals for one, other in pairs if one.split()[0] == other.split()[0]
        }
        found = len(right), sum(right.values()), len(pairs) - len(right)
        missed, swapped = sorted(originals.keys() - right.keys()), [name for name in right if not right[name]]
        print(f"{kind}: missed {missed}, and kept the copy of {swapped}", file=sys.stderr)
        lines.append((kind, *found))
    totals = [sum(column) for column in list(zip(*lines, strict=True))[1:]]
    header = [f"Found, of {len(paths)}", "The original is kept", "False"]
    print_table(["Copy", *header], [*lines, ("All", *totals)])


def mosaic(photos, rng, size):
    """Nine random cuts of real photos, so that there are as many different pictures as are needed."""
    image, width, height = Image.new("RGB", size), -(-size[0] // 3), -(-size[1] // 3)
    for at in range(9):
        cut = drawn.cropped(rng.choice(photos), *(rng.uniform(0, 0.3) for _ in range(4)))
        image.paste(
            cut.resize((width, height), Image.Resampling.BILINEAR), (at % 3 * width, at // 3 * height)
        )
    return image


def small_photo(photos, rng):
    return jpeg(mosaic(photos, rng, (500, 375)))


def large_photo(photos, rng):
    return jpeg(drawn.grainy(mosaic(photos, rng, (4000, 3000)), rng.randrange(1000), 3), 92)


def text_page(photos, rng):
    return png(drawn.page(rng.random()).convert("L"))


def filled_form(photos, rng):
    name = drawn.words(rng, 1).title()
    return png(drawn.form(name, f"{rng.randrange(10**6) / 100:.2f}", (850, 1100), 16).convert("L"))


FOLDERS = {
    "large": ("JPEGs of 12 megapixels", 100, large_photo),
    "small": ("JPEGs of 500×375", 2000, small_photo),
    "many": ("JPEGs of 500×375", 20_000, small_photo),
    "few-pages": ("text pages of one layout", 100, text_page),
    "pages": ("text pages of one layout", 1000, text_page),
    "forms": ("forms that differ in two fields", 1000, filled_form),
}
PLANTED = ("Half the size", "JPEG quality 25", "Up to a tenth off any edges", "Mirrored", "Turned")


def fill(folder, count, make):
    photos, rng = [Image.open(path).convert("RGB").reduce(2) for path in real_files("coco")], random.Random(0)
    folder.mkdir(parents=True)
    for number in range(count - count // 10):
        data = make(photos, rng)
        (folder / f"{number}.{Image.open(io.BytesIO(data)).format.lower()}").write_bytes(data)
        if number < count // 10:
            copy = COPIES[PLANTED[number % len(PLANTED)]](opened(data), rng)
            (folder / f"{number}.copy.jpg").write_bytes(copy)


def timed(*arguments):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    )
    return time.perf_counter() - start, done.stdout.splitlines()


def right_and_false(pairs):
    right = sum(one.split(".")[0] == other.split(".")[0] for one, other in pairs)
    return f"{right:,}, {len(pairs) - right:,}"


def speed(folder, scratch):
    (script := scratch / "peer.py").write_text(PEER)
    os.environ["VLMBATCH_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)
    theirs, pairs = timed(script, folder)
    (ours, lines), (again, _) = (timed("-m", "vlmbatch", "duplicates", folder, "--quiet") for _ in range(2))
    rows = list(map(json.loads, lines))
    keepers = {row["group"]: row["id"] for row in rows if row["keep"]}
    found = right_and_false([(keepers[row["group"]], row["id"]) for row in rows if not row["keep"]])
    times = f"{theirs:.1f} s", f"{ours:.1f} s", f"{ours / theirs:.2f}", f"{again:.1f} s"
    return *times, right_and_false([pair.split() for pair in pairs]), found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ["accuracy", *FOLDERS]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", type=Path, help="keeps the timed folders for another run")
    asked, lines = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLMBATCH_CACHE_HOME"] = scratch
        if "accuracy" in asked.only:
            accuracy()
        for name in (name for name in FOLDERS if name in asked.only):
            (title, count, make), folder = FOLDERS[name], (asked.folder or Path(scratch)) / name
            if not folder.exists():
                fill(folder, count, make)
            lines.append((f"{count:,} {title}", *speed(folder, Path(scratch))))
    if lines:
        header = ["imagehash", "`duplicates`", "Ratio", "A second run"]
        print_table(["Folder", *header, "imagehash: right, false", "`duplicates`: right, false"], lines)


if __name__ == "__main__":
    main()
