"""How often classify, ask and embed are right on the public photos, at `--detail low`.

classes   the ten classes in each precision, with the nearest-neighbour accuracy of embed
baseline  the same by free generation with string matching
order     the labels, reversed
sets      other label sets
multi     --multi-label against COCO's boxes
ask       answers that fit a schema, and answers that equal those of each question alone
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import label_sets
from benchmarks.common import DATA, MODEL, QUESTIONS, records
from benchmarks.label_sets import LabelSet
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.schema import read_schema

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


def first_named(text: str, labels: list[str]) -> str | None:
    """Case and spaces do not count, so "Chainsaw" names `chain saw`."""
    plain = {label: re.sub(r"\W", "", label.casefold()) for label in [text, *labels]}
    named = [label for label in labels if plain[label] in plain[text]]
    return min(named, key=lambda label: plain[text].index(plain[label]), default=None)


def classes(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.classes()
    found = records(session, Classify(known.labels, embeddings=True), known.rows)
    yield "Ten classes", accuracy([one["label"] for one in found], known)
    vectors = np.array([one["embedding"] for one in found])
    nearest = (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(axis=1)
    yield "Class of the nearest other embedding", accuracy([min(known.truths[one]) for one in nearest], known)


def baseline(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.classes()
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
    for name, known in label_sets.others(settings.each, settings.count).items():
        if re.search(settings.only, name):
            yield f"{name} ({len(known.labels)} labels)", accuracy(classified(session, known), known)


def multi(session: Session, settings: argparse.Namespace) -> Lines:
    known = label_sets.coco(settings.count, commonest=12)
    found = records(session, Classify(known.labels, multi_label=True), known.rows)
    pairs = list(zip((one["labels"] for one in found), known.truths, strict=True))
    yield "Multi-label precision", share([label in truth for own, truth in pairs for label in own])
    yield "Multi-label recall", share([label in own for own, truth in pairs for label in truth])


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


PARTS = {part.__name__: part for part in (classes, baseline, order, sets, multi, ask)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float32"], help="the first runs every part")
    parser.add_argument("--each", type=int, default=3, help="photos of each class, in `order` and `sets`")
    parser.add_argument("--count", type=int, default=12, help="COCO photos")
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
                    for name, result in PARTS[part](session, settings):
                        print(f"| {name} | {session.options.dtype} | {result} |", flush=True)


if __name__ == "__main__":
    main()
