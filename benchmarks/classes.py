"""How often classify, ask and embed are right on the half of the public photos that chose no constant.

classes      the ten classes, in each precision, with the nearest-neighbour accuracy of embed
sets         other label sets, with the calibration of their scores
other        --other, with narrow and with broad labels for some of the classes
broad        broad words on COCO, under --other and --multi-label
multi        --multi-label against COCO's boxes
examples     --examples, learnt from the other half
precision    --precision, over 200 draws of checked rows
order        the labels, reversed
baseline     the ten classes by free generation with string matching (generative models)
ask          answers that fit a schema, and that equal those of each question alone (generative models)
"""

import argparse
import copy
import functools
import itertools
import json
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import label_sets
from benchmarks.common import DATA, QUESTIONS, coco_truth, records
from benchmarks.label_sets import ALL, CHOSEN_ON, LabelSet, large_things
from vlmbatch.models.prompter import Prompter
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.rows import Record
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.ask.schema import read_schema
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.classify.precision import find_promise

MODEL = "google/siglip2-base-patch16-224"
Lines = Iterator[tuple[str, str]]
SCHEMA = Path(__file__).resolve().parents[1] / "configs" / "describe.schema.json"
BRIEF = {"max_tokens": 16}


def share(right: list[bool]) -> str:
    return f"{np.mean(right):.1%} ({sum(right)} of {len(right)})"


def accuracy(found: list[str | None], known: LabelSet) -> str:
    return share([label in truth for label, truth in zip(found, known.truths, strict=True)])


def classified(session: Session, known: LabelSet, step: int = 1) -> list[str | None]:
    return [
        one["label"] for one in records(session, Classify(known.labels[::step], **known.options), known.rows)
    ]


def calibration(scores: list[float], right: list[bool]) -> str:
    """The expected calibration error is the gap between score and share right, over ten equal bins."""
    bins = np.minimum(np.multiply(scores, 10).astype(int), 9)
    error = np.abs(np.bincount(bins, np.subtract(scores, right))).sum() / len(scores)
    return f"mean score {np.mean(scores):.1%}, calibration error {error:.1%}"


def judged(found: list[Record], known: LabelSet) -> tuple[list[float], list[bool]]:
    right = [one["label"] in truth for one, truth in zip(found, known.truths, strict=True)]
    return [one["score"] for one in found], right


def by_score(name: str, scores: list[float], right: list[bool], edges: list[float]) -> Lines:
    for low, high in itertools.pairwise(edges):
        if own := [pair for pair in zip(scores, right, strict=True) if low < pair[0] <= high]:
            mean = np.mean([score for score, _ in own])
            yield f"{name}, {low} to {high} (mean {mean:.1%})", share([is_right for _, is_right in own])


def first_named(text: str, labels: list[str]) -> str | None:
    """Case and spaces do not count, so "Chainsaw" names `chain saw`."""
    plain = {label: re.sub(r"\W", "", label.casefold()) for label in [text, *labels]}
    named = [label for label in labels if plain[label] in plain[text]]
    return min(named, key=lambda label: plain[text].index(plain[label]), default=None)


def classes(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.classes(each=settings.each)
    found = records(session, Classify(known.labels, embeddings=True), known.rows)
    yield "Ten classes", accuracy([one["label"] for one in found], known)
    vectors = np.array([one["embedding"] for one in found])
    nearest = (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(axis=1)
    yield "Class of the nearest other embedding", accuracy([min(known.truths[one]) for one in nearest], known)


def baseline(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.classes(each=settings.each)
    questions = {"open": "What is this?", "listed": f"Which one is this: {', '.join(known.labels)}?"}
    found = records(session, Ask(questions.values(), **BRIEF), known.rows)
    for number, name in enumerate(questions):
        named = [first_named(one["answers"][number]["answer"], known.labels) for one in found]
        yield f"Free generation, {name} question", accuracy(named, known)


def order(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.classes(each=settings.each)
    pairs = zip(classified(session, known), classified(session, known, step=-1), strict=True)
    yield "Same label with the labels reversed", share([one == other for one, other in pairs])


def sets(session: Session, settings: argparse.Namespace) -> Lines:
    all_scores, all_right = [], []
    for name, known in label_sets.others(settings.each, settings.count).items():
        task = Classify(known.labels, **known.options)
        if re.search(settings.only, name) and isinstance(session.prompter, task.capabilities):
            scores, right = judged(records(session, task, known.rows), known)
            yield f"{name} ({len(known.labels)} labels)", f"{share(right)}; {calibration(scores, right)}"
            if all(len(truth) == 1 for truth in known.truths):
                all_scores, all_right = all_scores + scores, all_right + right
    if all_scores:
        yield "All sets with one true label", f"{share(all_right)}; {calibration(all_scores, all_right)}"
        yield from by_score("Right at scores of", all_scores, all_right, [0, 0.6, 0.8, 0.95, 1])


def other(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.classes(each=settings.each)
    for name, names in label_sets.PARTIAL.items():
        renamed = dict(zip(label_sets.CLASSES.split(","), names.split(","), strict=True))
        found = records(session, Classify({*renamed.values()} - {"-"}, other="-"), known.rows)
        pairs = [(one["label"], renamed[min(truth)]) for one, truth in zip(found, known.truths, strict=True)]
        yield (
            f"--other, {name}: fitting photos keep their label",
            share([a == b for a, b in pairs if b != "-"]),
        )
        yield f"--other, {name}: the others get it", share([a == b for a, b in pairs if b == "-"])


def broad(session: Session, settings: argparse.Namespace) -> Lines:
    """A photo fits a word if such a thing covers a twentieth of it, and is foreign to it if it has none."""
    photos, rows = coco_truth()[label_sets.REPORTED], label_sets.coco(None).rows
    for option, value in (("other", "-"), ("multi_label", True)):
        kept, refused = [], []
        for word, things in label_sets.COCO_GROUPS.items():
            for photo, one in zip(
                photos, records(session, Classify([word], **{option: value}), rows), strict=True
            ):
                if large_things(photo) & set(things):
                    kept.append(one["label"] == word)
                elif not any(box["label"] in things for box in photo["boxes"]):
                    refused.append(one["label"] != word)
        yield f"COCO's broad groups, {option}: fitting photos get the word", share(kept)
        yield f"COCO's broad groups, {option}: the others do not", share(refused)


def multi(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.coco(settings.count, settings.things)
    found = records(session, Classify(known.labels, multi_label=True), known.rows)
    pairs = list(zip(found, known.truths, strict=True))
    yield "Multi-label precision", share([label in truth for one, truth in pairs for label in one["labels"]])
    yield "Multi-label recall", share([label in one["labels"] for one, truth in pairs for label in truth])
    scores = [each["score"] for one in found for each in one["scores"]]
    right = [each["label"] in truth for one, truth in pairs for each in one["scores"]]
    yield "Multi-label, every score", calibration(scores, right)
    yield from by_score("Present at scores of", scores, right, [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])


def taught(session: Session, teaching: LabelSet, known: LabelSet, each: int, **options: object) -> str:
    """Averages over five draws of `each` examples of every label."""
    scores, right = [], []
    for seed in range(5):
        with tempfile.TemporaryDirectory() as folder:
            rng = random.Random(seed)
            for label in teaching.labels:
                own = [
                    row for row, truth in zip(teaching.rows, teaching.truths, strict=True) if label in truth
                ]
                Path(folder, label).mkdir()
                for number, row in enumerate(rng.sample(own, each)):
                    image = row.media[0].data or Image.open(row.source)
                    image.save(Path(folder, label, f"{number}.png"))
            rows = list(map(copy.copy, known.rows))  # a run lets go of its rows' pixels
            found = judged(records(session, Classify(examples=folder, **options), rows), known)
        scores, right = scores + found[0], right + found[1]
    return f"{share(right)}; {calibration(scores, right)}"


def examples(session: Session, settings: argparse.Namespace) -> Lines:
    for radius in (4, 2):
        sharpness = "sharp", "blurry", functools.partial(label_sets.blurred, radius=radius), settings.each
        teaching, known = label_sets.altered(*sharpness, CHOSEN_ON), label_sets.altered(*sharpness)
        yield f"Sharp or blurred by {radius}, from 8 examples of each", taught(session, teaching, known, 8)
        yield "The same with the labels' words", taught(session, teaching, known, 8, labels=known.labels)
    teaching, known = label_sets.classes(half=CHOSEN_ON), label_sets.classes(each=settings.each)
    for each in (1, 3):
        yield f"Ten classes from {each} of each, without words", taught(session, teaching, known, each)
    five = ",".join(known.labels[:5] + ["-"] * 5)
    known.truths = [truth & set(known.labels[:5]) or {"other"} for truth in known.truths]
    teaching = label_sets.classes(five, half=CHOSEN_ON)
    yield "Five of them from 3 of each, and --other", taught(session, teaching, known, 3, other="other")


def precision(session: Session, settings: argparse.Namespace) -> Lines:
    """Checked rows are drawn with replacement, so the precision over all photos is the true one."""
    known = label_sets.classes(label_sets.RENAMED["Broad categories"], half=ALL)
    scores, right = map(np.array, judged(records(session, Classify(known.labels), known.rows), known))
    yield "Broad categories, all photos", share(list(right))
    for wanted, count in [(0.9, 100), (0.95, 150), (0.95, 400)]:
        draws = np.random.default_rng(0).integers(len(scores), size=(200, count))
        promises = (find_promise(scores[one], right[one], wanted, 0, has_words=True) for one in draws)
        kept = [scores >= promise.min_score for promise in promises if promise.min_score <= 1]
        held = share([right[one].mean() >= wanted for one in kept]) if kept else "none made"
        labelled = f", labelling {np.mean(kept):.0%} of rows" if kept else ""
        yield f"Promises of {wanted} from {count} checked rows that hold", held + labelled


def ask(session: Session, settings: argparse.Namespace) -> Lines:
    import jsonschema

    rows, schema = label_sets.classes(each=5).rows, read_schema(SCHEMA)
    found = [outcome.records[0] for outcome in session.run(Ask(schema=schema), rows, MediaOptions())]
    finished = [one.get("finish_reason") == "stop" for one in found]
    texts = [one["raw"] for one, is_finished in zip(found, finished, strict=True) if is_finished]
    yield "Schema answers that finish", share(finished)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    yield "Of those, valid", share([is_valid(json.loads(text)) for text in texts])
    rows = rows[::10]
    together = records(session, Ask(QUESTIONS, **BRIEF), rows)
    same = [
        alone["answers"][0] == both["answers"][number]
        for number, question in enumerate(QUESTIONS)
        for alone, both in zip(records(session, Ask([question], **BRIEF), rows), together, strict=True)
    ]
    yield "Answers equal to those of each question alone", share(same)


PARTS = {
    part.__name__: part
    for part in (classes, sets, other, broad, multi, examples, precision, order, baseline, ask)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float32"], help="the first runs every part")
    parser.add_argument("--each", type=int, help="most photos of each class")
    parser.add_argument("--count", type=int, help="most COCO photos")
    parser.add_argument("--things", type=int, help="only the commonest of COCO's things, in `multi`")
    parser.add_argument("--only", default="", help="a pattern for the names of the sets to run")
    parser.add_argument("--cache", type=Path, help="keep vision features here")
    settings = parser.parse_args()
    if not DATA.is_dir():
        sys.exit("The public test data is not beside the checkout.")
    print("| Measure | Precision | Result |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for number, dtype in enumerate(settings.dtypes):
            if not (parts := [part for part in settings.parts if number == 0 or part == "classes"]):
                break
            cache = settings.cache or Path(scratch)
            with Session(ModelOptions(settings.model, dtype=dtype, detail="low", cache=cache)) as session:
                for part in parts:
                    if part in ("baseline", "ask") and not isinstance(session.prompter, Prompter):
                        continue
                    for name, result in PARTS[part](session, settings):
                        print(f"| {name} | {session.options.dtype} | {result} |", flush=True)


if __name__ == "__main__":
    main()
