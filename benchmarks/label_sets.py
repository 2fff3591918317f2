"""Label sets for `classes.py`. Photos keep the truth of ImageNet's and COCO's crowd workers.

The other names for their classes, and the texts, are model-labelled. Of each set of photos, the even-numbered
ones chose the constants, and the odd-numbered ones are reported.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageFilter

from benchmarks.common import DATA, coco_truth
from vlmbatch.rows import Media, Row

CHOSEN_ON, REPORTED, ALL = slice(0, None, 2), slice(1, None, 2), slice(None)
CLASSES = "fish,dog,cassette player,chain saw,church,French horn,garbage truck,gas pump,golf ball,parachute"
# For each of the classes in turn; "-" leaves it out.
RENAMED = {
    "Two of the classes": "-,-,-,chain saw,-,-,-,gas pump,-,-",
    "Four of the classes": "fish,dog,-,-,-,French horn,-,-,golf ball,-",
    "Synonyms": "carp,spaniel,stereo,power tool,cathedral,brass instrument,lorry,petrol station,"
    "golf,skydiving",
    "Broad categories": "animal,animal,electronics,tool,building,musical instrument,vehicle,-,sport,sport",
    "Labels that start alike": "-,dog,-,-,church,-,-,-,golf ball,-,dog food,church bell,golf",
    "Codes with descriptions": "K1: an animal that swims,K2: a pet that barks,-,-,K3: a place of worship,-,"
    "K4: a vehicle that collects rubbish,-,-,-",
    "German": "Fisch,Hund,Kassettenrekorder,Kettensäge,Kirche,Waldhorn,Müllwagen,Zapfsäule,Golfball,"
    "Fallschirm",
}
PARTIAL = {
    "the first five": "fish,dog,cassette player,chain saw,church,-,-,-,-,-",
    "the last five": "-,-,-,-,-,French horn,garbage truck,gas pump,golf ball,parachute",
    "four broad words": "animal,animal,-,tool,building,-,vehicle,-,-,-",
    "those in German": "Tier,Tier,-,Werkzeug,Gebäude,-,Fahrzeug,-,-,-",
    "three more": "-,-,electronics,-,-,musical instrument,-,-,sport,sport",
}
COCO_GROUPS = {
    word: things.split(",")
    for word, things in {
        "animal": "bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe",
        "vehicle": "bicycle,car,motorcycle,airplane,bus,train,truck,boat",
        "food": "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake",
        "furniture": "chair,couch,bed,dining table",
        "electronic device": "tv,laptop,mouse,remote,keyboard,cell phone",
        "people": "person",
    }.items()
}
TEXTS = {
    "travel": [
        "Two nights in Lisbon, flights included.",
        "Our hotel was right on the beach.",
        "Pack light for Peru.",
    ],
    "health": ["Take two tablets after meals.", "The doctor says my knee is healing.", "Flu shots are here."],
    "finance": [
        "Shares fell 4% on weak earnings.",
        "The bank raised its rates.",
        "How to save for a pension.",
    ],
    "music": [
        "Their new album drops on Friday.",
        "She plays bass in a jazz trio.",
        "The choir sang in tune.",
    ],
}


@dataclass
class LabelSet:
    labels: list[str]
    rows: list[Row]
    truths: list[set[str]]  # any of a row's is right
    options: dict[str, Any] = field(default_factory=dict)


def _row(file: Any, **cells: str) -> Row:
    return Row(str(file), str(file), (Media("image", str(file)),), cells)


def classes(names: str = CLASSES, each: int | None = None, half: slice = REPORTED) -> LabelSet:
    """`each` photos of each class, under other `names`. Names past the tenth are true of no photo."""
    renamed = dict(zip(CLASSES.split(","), names.split(","), strict=False))
    with (DATA / "classes" / "truth.csv").open() as file:
        photos = list(csv.DictReader(file))[half]
    found = LabelSet(list(dict.fromkeys(name for name in names.split(",") if name != "-")), [], [])
    for own, name in renamed.items():
        for photo in [one for one in photos if one["label"] == own and name != "-"][:each]:
            found.rows.append(_row(DATA / "classes" / photo["file"]))
            found.truths.append({name.split(":")[0]})
    return found


def coco(count: int | None, commonest: int | None = None) -> LabelSet:
    photos = coco_truth()[REPORTED][:count]
    truths = [{box["label"] for box in photo["boxes"]} for photo in photos]
    labels = (DATA / "coco" / "labels.txt").read_text().splitlines()
    labels = sorted(labels, key=lambda label: -sum(label in truth for truth in truths))[:commonest]
    rows = [_row(DATA / "coco" / photo["file"]) for photo in photos]
    return LabelSet(labels, rows, [truth & set(labels) for truth in truths])


def large_things(photo: dict[str, Any]) -> set[str]:
    """Gives the classes of the boxes that cover a twentieth of a COCO photo."""
    sized = ((box["label"], *box["xyxy"]) for box in photo["boxes"])
    least = photo["width"] * photo["height"] / 20
    return {label for label, x1, y1, x2, y2 in sized if (x2 - x1) * (y2 - y1) >= least}


def blurred(image: Image.Image, radius: float = 2) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(radius))


def grey(image: Image.Image) -> Image.Image:
    return image.convert("L")


def altered(
    before: str,
    after: str,
    alter: Callable[[Image.Image], Image.Image],
    each: int | None,
    half: slice = REPORTED,
) -> LabelSet:
    """`each` photos of each class, as they are and altered."""
    rows = classes(each=each, half=half).rows
    images = [alter(Image.open(str(row.source)).convert("RGB")) for row in rows]
    copies = [Row(after, media=(Media("image", data=image),)) for image in images]
    return LabelSet([before, after], rows + copies, [{name} for name in (before, after) for _ in rows])


def texts() -> LabelSet:
    """Each text is shown with a photo that has nothing to do with it."""
    photos, pairs = classes(each=2).rows, [(name, text) for name, own in TEXTS.items() for text in own]
    rows = [_row(photo.source, text=text) for photo, (_, text) in zip(photos, pairs, strict=False)]
    return LabelSet(list(TEXTS), rows, [{name} for name, _ in pairs], {"text_column": "text"})


def others(each: int | None, count: int | None) -> dict[str, LabelSet]:
    return {name: classes(names, each) for name, names in RENAMED.items()} | {
        "COCO's 80 things": coco(count),
        "Sharp or blurry": altered("sharp", "blurry", blurred, each),
        "Colour or not": altered("colour", "black and white", grey, each or 3),
        "Topics that only the text gives": texts(),
    }
