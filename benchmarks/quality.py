"""The quality of each caption style on the COCO photos, at `--detail low`.

The styles were chosen on the even-numbered photos, so the default is the other half.
The other names for COCO's things are model-labelled.
"""

import re
from pathlib import Path
from typing import Any

from pycocoevalcap.cider.cider import Cider

from benchmarks.common import CAPTION_MODEL, DATA, arguments, coco_truth, print_table, records, rows
from benchmarks.label_sets import ALL, CHOSEN_ON, REPORTED
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.styles import STYLES

HALVES = {"held-out": REPORTED, "tuning": CHOSEN_ON, "both": ALL}
OTHER_NAMES = {
    "person": "people,man,men,woman,women,boy,girl,child,children,kid,baby,player,skier,surfer,rider,"
    "skateboarder,snowboarder",
    "airplane": "plane,aircraft,jet",
    "baseball bat": "bat",
    "baseball glove": "glove",
    "bicycle": "bike",
    "cell phone": "phone,cellphone,smartphone",
    "couch": "sofa",
    "cow": "cattle",
    "cup": "mug",
    "dining table": "table",
    "donut": "doughnut",
    "fire hydrant": "hydrant",
    "motorcycle": "motorbike",
    "potted plant": "plant",
    "refrigerator": "fridge",
    "skis": "ski",
    "sports ball": "ball",
    "suitcase": "luggage",
    "tennis racket": "racket,racquet",
    "tv": "television,monitor",
}
# Simpler than the product's own rules, so that it shows what they miss.
FILLER = re.compile(r"(\S+ ){0,3}(image|picture|photo|photograph|see)\b", re.IGNORECASE)


def cider(captions: list[str], references: list[list[str]]) -> float:
    def words(text: str) -> str:
        return " ".join(re.findall(r"[a-z0-9']+", text.lower()))

    truth = {number: list(map(words, own)) for number, own in enumerate(references)}
    return 100 * float(Cider().compute_score(truth, {n: [words(text)] for n, text in enumerate(captions)})[0])


def things_named(text: str) -> set[str]:
    """Finds COCO's things in a text. The longest name counts, so "hot dogs" is no dog."""
    things = (DATA / "coco" / "labels.txt").read_text().splitlines()
    names = {name: thing for thing in things for name in [thing, *OTHER_NAMES.get(thing, thing).split(",")]}
    pattern = rf"\b({'|'.join(sorted(names, key=len, reverse=True))})(?:e?s)?\b"
    text = re.sub(
        r"(?<!an )\borange\b|an orange(?= (?!on|in|with|and [^w])\w)", "", text.lower()
    )  # the colour
    return {names[name] for name in re.findall(pattern, text)}


def things_shown(photo: dict[str, Any]) -> set[str]:
    return {box["label"] for box in photo["boxes"]}


def tag_figures(captions: list[str], truth: list[dict[str, Any]]) -> dict[str, str]:
    tags = [caption.split(", ") if caption else [] for caption in captions]
    named, present = list(map(things_named, captions)), list(map(things_shown, truth))
    right = sum(len(one & other) for one, other in zip(named, present, strict=True))
    return {
        "Tags a photo": f"{sum(map(len, tags)) / len(tags):.1f}",
        "Precision": f"{right} of {sum(map(len, named))}",
        "Recall": f"{right} of {sum(map(len, present))}",
    }


def prose_figures(captions: list[str], truth: list[dict[str, Any]]) -> dict[str, str]:
    return {
        "CIDEr": f"{cider(captions, [photo['captions'] for photo in truth]):.1f}",
        "Words": f"{sum(len(caption.split()) for caption in captions) / len(captions):.0f}",
        "Name an absent thing": str(
            sum(
                bool(things_named(one) - things_shown(photo))
                for one, photo in zip(captions, truth, strict=True)
            )
        ),
        "End on a full stop": str(sum(caption.rstrip('"').endswith(".") for caption in captions)),
        "Open with filler": str(sum(bool(FILLER.match(caption)) for caption in captions)),
    }


def main() -> None:
    parser = arguments(__doc__, count=80)
    parser.set_defaults(model=CAPTION_MODEL)
    parser.add_argument("--styles", nargs="+", default=["short", "alt-text", "lora", "tags"], choices=STYLES)
    parser.add_argument("--half", default="held-out", choices=HALVES)
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float32"])
    parser.add_argument("--cache", type=Path, help="keep vision features here")
    parser.add_argument(
        "--show", action="store_true", help="print each caption, with the absent things in it"
    )
    settings = parser.parse_args()
    truth = coco_truth()[HALVES[settings.half]][: settings.count]
    for dtype in settings.dtypes:
        options = ModelOptions(settings.model, dtype=dtype, detail="low", cache=settings.cache)
        with Session(options) as session:
            for style in settings.styles:
                photos = rows(DATA / "coco" / photo["file"] for photo in truth)
                found = records(session, Caption(style=style), photos)
                for record, photo in zip(found, truth, strict=True) if settings.show else ():
                    print(
                        photo["file"],
                        record["caption"],
                        things_named(record["caption"]) - things_shown(photo) or "",
                    )
                measure = tag_figures if style == "tags" else prose_figures
                figures = {"Style": style, "Arithmetic": session.options.dtype, "Photos": len(found)}
                figures |= measure([record["caption"] for record in found], truth)
                figures["Cut off or looped"] = sum(record["finish_reason"] != "stop" for record in found)
                print_table(list(figures), [list(figures.values())])


if __name__ == "__main__":
    main()
