"""How often `ask` tells the truth, by the labels of COCO's and ImageNet's crowd workers.

Wordings and limits were chosen on the even-numbered photos, so the default is the other half.
Each photo is asked about up to two things that it shows, however small, and as many that it does not.
"""

import itertools
import random
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import label_sets
from benchmarks.common import ASK_MODEL, DATA, arguments, coco_truth, print_table, records, rows
from benchmarks.quality import HALVES
from vlmbatch.options import ModelOptions
from vlmbatch.results.kinds import Kind
from vlmbatch.rows import Row
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.scoring import fill_phrase

ANIMALS = ["bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"]
GROUPS = {
    "people": ["person"],
    "animals": ANIMALS,
    "vehicles": ["bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"],
    "food": [
        "banana",
        "apple",
        "sandwich",
        "orange",
        "broccoli",
        "carrot",
        "hot dog",
        "pizza",
        "donut",
        "cake",
    ],
    "furniture": ["chair", "couch", "bed", "dining table", "bench"],
    "electronics": ["tv", "laptop", "mouse", "remote", "keyboard", "cell phone"],
    "kitchen_appliances": ["microwave", "oven", "toaster", "refrigerator"],
}
PLURALS = {"person": "people", "sheep": "sheep", "knife": "knives", "mouse": "computer mice"}
NUMBERS = "no one two three four five six seven eight nine ten".split()  # noqa: SIM905
Figures = Iterator[tuple[str, Iterable[bool]]]
BANDS = (0, 0.6, 0.8, 0.95, 1.01)  # of confidence


class Said(NamedTuple):
    thing: str
    true: int  # how many the photo shows
    answer: str
    confidence: float


@dataclass
class Photo:
    row: Row
    counts: Counter[str]
    things: list[str]  # that it is asked about

    def has(self, group: str) -> bool:
        return any(self.counts[thing] for thing in GROUPS[group])


def photos_of(half: slice, count: int) -> list[Photo]:
    labels, found = (DATA / "coco" / "labels.txt").read_text().splitlines(), []
    for truth in coco_truth()[half][:count]:
        counts, dice = Counter(box["label"] for box in truth["boxes"]), random.Random(truth["file"])
        present = dice.sample(sorted(counts), min(2, len(counts)))
        absent = dice.sample([label for label in labels if label not in counts], len(present))
        found.append(Photo(*rows([DATA / "coco" / truth["file"]]), counts, present + absent))
    return found


def plural(thing: str) -> str:
    return PLURALS.get(thing) or thing + (
        "es" if re.search("(ss|us|ch|sh)$", thing) else "s" * (thing[-1] != "s")
    )


def number_in(answer: str) -> int | None:
    found = re.search(rf"\b(\d+|{'|'.join(NUMBERS)})\b", answer.lower())
    return found and (int(found[1]) if found[1].isdigit() else NUMBERS.index(found[1]))


def record_of(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields)}


def data_of(session: Session, photos: list[Photo], **fields: Any) -> list[dict[str, Any]]:
    found = records(session, Ask(schema=record_of(**fields)), [photo.row for photo in photos])
    return [record["data"] for record in found]


def answers_to(
    session: Session,
    photos: list[Photo],
    question: Callable[[str], str],
    things: Callable[[Photo], list[str]],
) -> list[Said]:
    photos = [photo for photo in photos if things(photo)]
    asked = [replace(one.row, cells={"questions": list(map(question, things(one)))}) for one in photos]
    return [
        Said(thing, photo.counts[thing], answer["answer"], answer["confidence"])
        for photo, record in zip(photos, records(session, Ask(max_tokens=16), asked), strict=True)
        for thing, answer in zip(things(photo), record["answers"], strict=True)
    ]


def calibration(title: str, marks: list[bool], confidences: list[float]) -> Figures:
    """An answer that is given with a confidence of 0.9 should be right nine times in ten."""
    right, sure = np.array(marks), np.array(confidences)
    yield f"{title}: the more confident half", right[np.argsort(-sure, kind="stable")[: len(sure) // 2]]
    yield f"{title}: those that are not doubtful", right[sure >= Kind.sure_from]
    for low, high in itertools.pairwise(BANDS):
        if (band := (low <= sure) & (sure < high)).any():
            yield (
                f"{title}: from {low} to {min(high, 1)}, with a mean of {sure[band].mean():.2f}",
                right[band],
            )


def presence(session: Session, photos: list[Photo]) -> Figures:
    found = answers_to(
        session,
        photos,
        lambda thing: fill_phrase("Is there {a_thing} in the image?", thing),
        lambda one: one.things,
    )
    marks = [one.answer.startswith("Yes") == bool(one.true) for one in found]
    yield '"Is there a ... in the image?"', marks
    yield from calibration("Yes or no", marks, [one.confidence for one in found])


def labels(session: Session, photos: list[Photo]) -> Figures:
    right = []
    for group in ("animals", "vehicles"):
        task = Classify(["yes", "no"], prompt=f"Are there any {group} in the image?")
        found = records(session, task, [photo.row for photo in photos])
        right += [
            (one["label"] == "yes") == photo.has(group) for one, photo in zip(found, photos, strict=True)
        ]
    yield '`classify --prompt "Are there any ...?" --labels yes,no`', right


def booleans(session: Session, photos: list[Photo]) -> Figures:
    described = {
        group: {"type": "boolean", "description": f"Whether any {group} can be seen"}
        for group in list(GROUPS)[:3]
    }
    named = {f"has_{group}": {"type": "boolean"} for group in reversed(GROUPS)}
    for title, fields in (
        ("Three described booleans", described),
        ("Seven booleans with names alone", named),
    ):
        found = zip(photos, data_of(session, photos, **fields), strict=True)
        yield (
            title,
            [data[name] == photo.has(name.removeprefix("has_")) for photo, data in found for name in fields],
        )


def enums(session: Session, photos: list[Photo]) -> Figures:
    fields = {name: {"enum": [*GROUPS[f"{name}s"], "none"]} for name in ("animal", "vehicle")}
    found = list(zip(photos, data_of(session, photos, **fields), strict=True))
    for name in fields:
        marks = [
            not one.has(f"{name}s") if data[name] == "none" else one.counts[data[name]] for one, data in found
        ]
        yield f"An enum of {name}s with `none`", map(bool, marks)


def nulls(session: Session, photos: list[Photo]) -> Figures:
    found = data_of(session, photos, animal={"type": ["string", "null"], "maxLength": 30})
    marks = (
        (data["animal"] is not None) == one.has("animals") for one, data in zip(photos, found, strict=True)
    )
    yield "A text for the animal is null just where there is none", marks


def counts(session: Session, photos: list[Photo]) -> Figures:
    def question(thing: str) -> str:
        return f"How many {plural(thing)} are there?"

    def others(photo: Photo) -> list[str]:
        return [thing for thing in photo.things if thing != "person"]

    texts = answers_to(session, photos, question, lambda one: ["person", *others(one)])
    integers = []
    for photo in photos:
        names = {f"number_of_{plural(one).replace(' ', '_')}": one for one in ["person", *others(photo)]}
        (data,) = data_of(session, [photo], **{name: {"type": "integer"} for name in names})
        integers += [(thing, photo.counts[thing], data[name]) for name, thing in names.items()]
    for form, found in (("text", [(*one[:2], number_in(one[2])) for one in texts]), ("integer", integers)):
        for title, is_person in (("people", True), ("other things", False)):
            own = [(true, said) for thing, true, said in found if (thing == "person") == is_person]
            yield f"How many {title}, as {form}: exact", [true == said for true, said in own]
            yield (
                f"How many {title}, as {form}: 0 where there are none",
                [said == 0 for n, said in own if not n],
            )
    marks = [one.true == number_in(one.answer) for one in texts]
    yield from calibration("Counts", marks, [one.confidence for one in texts])


def premises(session: Session, photos: list[Photo]) -> Figures:
    found = answers_to(session, photos, "What colour is the {}?".format, lambda one: one.things)
    denied = [(one.true, bool(re.search(r"\b(no|not)\b", one.answer))) for one in found]
    yield '"What colour is the ...?" is answered where it is there', [not no for n, no in denied if n]
    yield "and denied where it is not", [no for n, no in denied if not n]


def subjects(session: Session, photos: list[Photo]) -> Figures:
    known = label_sets.classes(each=-(-len(photos) // 10))
    task = Ask(["What is the main subject of this photo?"], record_of(subject={"enum": known.labels}))
    found = zip(records(session, task, known.rows), known.truths, strict=True)
    yield "An enum of Imagenette's ten classes", (one["data"]["subject"] in truth for one, truth in found)


PARTS = {one.__name__: one for one in (presence, labels, booleans, enums, nulls, counts, premises, subjects)}


def main() -> None:
    parser = arguments(__doc__, count=80)
    parser.set_defaults(model=ASK_MODEL)
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--half", default="held-out", choices=HALVES)
    parser.add_argument("--cache", type=Path, help="keep vision features here")
    settings = parser.parse_args()
    photos = photos_of(HALVES[settings.half], settings.count)

    def lines(session: Session) -> Iterator[list[str]]:
        for part in settings.only:
            for title, marks in PARTS[part](session, photos):
                marks = list(marks)
                yield [title, f"{sum(marks) / max(len(marks), 1):.0%} ({sum(marks)} of {len(marks)})"]

    with (
        tempfile.TemporaryDirectory() as folder,
        Session(ModelOptions(settings.model, detail="low", cache=settings.cache or Path(folder))) as session,
    ):
        print_table(["Question", settings.model], lines(session))


if __name__ == "__main__":
    main()
