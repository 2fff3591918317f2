"""How well `search` does, and how long a second search of a large folder takes.

choose   the thresholds, from the even-numbered photos; `search/fit.py` holds them
hits     words and examples, on the odd-numbered photos and on all
others   other collections, and video
speed    a second search

The things that no photo shows are COCO's classes without a box, and model-labelled queries.
"""

import argparse
import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import vlmbatch
from benchmarks import label_sets
from benchmarks.classes import share
from benchmarks.common import DATA, coco_truth, print_table
from benchmarks.label_sets import ALL, CHOSEN_ON, REPORTED, large_things
from vlmbatch.search import fit

ABSENT = """a penguin, a volcano, a submarine, a violin, a camel, a lighthouse, a hot air balloon,
a chess board, a tractor, a waterfall, a snake, a pineapple, a helicopter, an octopus, a windmill, a snowman,
a kangaroo, a typewriter, fireworks, a pyramid, a butterfly, a sewing machine, a dinosaur skeleton,
a campfire, an x-ray, a gorilla, sushi, a roller coaster, a cactus, an igloo, a harp, a crocodile,
a ballet dancer, a microscope, a pumpkin, a panda, a telescope, the northern lights, a dog on a beach,
a child blowing out candles, two people playing chess in a park, a red sports car in the desert,
a lion sleeping under a tree, a firefighter climbing a ladder, a choir singing on a stage,
a sailing ship in a storm, a surgeon in an operating room""".replace("\n", " ").split(", ")
WITHOUT_HIT, WITHOUT_LIKE = 0.97, 0.95  # of absent things and of examples, on the half that chooses


def embedded(model, files, folder, name):
    """A result of `embed` stands for the files, so that each is encoded once."""
    output = folder / f"{name}.parquet"
    list(model.embed([{"id": str(file), "image": file} for file in files], output=output))
    return output


def hits_of(model, inputs, queries, **options):
    hits = {query: [] for query in queries}
    for hit in model.search(inputs, list(hits), top_k=1000, **options):
        hits[hit.query].append(hit)
    return hits


def coco(model, half, folder):
    """Gives the vectors of some photos, their truth by id, and the classes that none of them shows."""
    photos = {str(DATA / "coco" / photo["file"]): photo for photo in coco_truth()[half]}
    shown = {box["label"] for photo in photos.values() for box in photo["boxes"]}
    absent = [name for name in (DATA / "coco" / "labels.txt").read_text().splitlines() if name not in shown]
    return embedded(model, photos, folder, f"coco {half.start}"), photos, [f"a {name}" for name in absent]


def words(model, half, folder):
    vectors, photos, classes = coco(model, half, folder)
    captions = {id: photo["captions"][0] for id, photo in photos.items()}
    large = [(id, name) for id, photo in photos.items() for name in large_things(photo)]
    things = {name for _, name in large}
    hits = hits_of(model, vectors, [*classes, *ABSENT, *captions.values(), *(f"a {name}" for name in things)])
    ids = {query: [hit.id for hit in own] for query, own in hits.items()}
    right = {
        name: [any(box["label"] == name for box in photos[id]["boxes"]) for id in ids[f"a {name}"]]
        for name in things
    }
    return {
        "A thing that no photo shows gets no hit": share([not ids[one] for one in (*classes, *ABSENT)]),
        "Of those, COCO's own classes": share([not ids[one] for one in classes]),
        "A photo's first caption finds it first": share(
            [ids[one][:1] == [id] for id, one in captions.items()]
        ),
        '"a CLASS" finds a photo, where one shows it large': share([any(own) for own in right.values()]),
        "It finds each such photo": share([id in ids[f"a {name}"] for id, name in large]),
        "Its hits show the thing": share([*itertools.chain(*right.values())]),
    }


def likeness(model, half, folder):
    """Gives each Imagenette photo's best score among the others of its class, and among the rest."""
    known = label_sets.classes(half=half)
    labels = {row.id: min(truth) for row, truth in zip(known.rows, known.truths, strict=True)}
    vectors, best = embedded(model, labels, folder, f"classes {half.start}"), {True: {}, False: {}}
    examples = [{"id": id, "image": id} for id in labels]
    for hit in model.search(vectors, like=examples, top_k=len(labels), min_score=0):
        if hit.id != hit.query:
            best[labels[hit.id] == labels[hit.query]].setdefault(hit.query, hit.score)
    return np.array([*best[True].values()]), np.array([*best[False].values()])


def examples(model, half, folder):
    same, other = likeness(model, half, folder)
    return {
        "`--like` finds another photo of its class": share(same > fit.FITTING_COSINE),
        "It finds none of the nine other classes": share(other <= fit.FITTING_COSINE),
    }


def choose(model, folder):
    """Takes the middle of the lowest range of logits that leaves enough absent things without a hit."""
    (vectors, _, classes), shares = coco(model, CHOSEN_ON, folder), {}
    for logit in np.arange(1, 6, 0.1):
        with patch.object(fit, "FITTING_LOGIT", logit):
            shares[logit] = np.mean(
                [not own for own in hits_of(model, vectors, [*classes, *ABSENT]).values()]
            )
    enough = min(one for one in shares.values() if one >= WITHOUT_HIT)
    logit = np.mean([logit for logit, one in shares.items() if one == enough])
    cosine = np.quantile(likeness(model, CHOSEN_ON, folder)[1], WITHOUT_LIKE, method="higher")
    print(f"FITTING_LOGIT = {logit:.1f}, FITTING_COSINE = {cosine:.1f}")


def hits(model, folder):
    found = [words(model, half, folder) | examples(model, half, folder) for half in (REPORTED, ALL)]
    print_table(
        ["", "The other half", "All photos"], [(name, *(one[name] for one in found)) for name in found[0]]
    )


def others(model, folder):
    known, lines = label_sets.classes(), []
    vectors = embedded(model, [row.id for row in known.rows], folder, f"classes {REPORTED.start}")
    for name, names in {
        "its class": label_sets.CLASSES,
        "a broad word": label_sets.RENAMED["Broad categories"],
    }.items():
        known = label_sets.classes(names)
        found = hits_of(model, vectors, known.labels)
        right = [
            row.id in {hit.id for hit in found[min(truth)]}
            for row, truth in zip(known.rows, known.truths, strict=True)
        ]
        lines.append((f"Imagenette: a photo is found by {name}", share(right)))
    receipts, road = DATA / "receipts" / "images", DATA / "video" / "car-detection.mp4"
    lines.append(
        ('Receipts that "a receipt" finds, of 33', len(model.search(receipts, "a receipt", top_k=99)))
    )
    collections = {
        "Imagenette": (vectors, {}),
        "Receipts": (receipts, {}),
        "PDF pages": (DATA / "pages", {"pages": True}),
        "The road video": (road, {"segment": 5}),
    }
    for name, (inputs, options) in collections.items():
        found = hits_of(model, inputs, ABSENT, **options)
        lines.append((f"{name}: an absent thing gets no hit", share([not own for own in found.values()])))
    list(model.embed(road, segment=5, output=(means := folder / "road.parquet")))
    for name, (inputs, options) in {
        "The road video": collections["The road video"],
        "Its `embed`": (means, {}),
    }.items():
        for query, own in hits_of(model, inputs, ["a car", "a white car", "a pedestrian"], **options).items():
            lines.append(
                (f'{name}: the starts that "{query}" finds', sorted(round(hit.start) for hit in own))
            )
    print_table(["", "Result"], lines)


def second_search(model, count, folder):
    """The folder repeats a few photos, whose features stay in memory, so that the first search is short."""
    folder.mkdir()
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
    parser.add_argument(
        "--parts", nargs="+", choices=(names := ["choose", "hits", "others", "speed"]), default=names
    )
    parser.add_argument("--model", default="google/siglip2-base-patch16-224")
    parser.add_argument("--cache", type=Path, help="for vision features")
    asked = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        vlmbatch.Model(asked.model, cache=asked.cache or Path(scratch, "features")) as model,
    ):
        os.environ["VLMBATCH_CACHE_HOME"] = scratch
        parts = {"choose": choose, "hits": hits, "others": others}
        parts["speed"] = lambda model, folder: second_search(model, asked.photos, folder / "photos")
        for name in asked.parts:
            parts[name](model, Path(scratch))


if __name__ == "__main__":
    main()
