"""How often `ask` gets a value from a page, and what reading first costs on photos.

receipts: ICDAR's scans, by their organisers' labels. documents: drawn ones, under a schema and as questions.
photos: the time and the truth of answers about COCO's photos, with and without reading.
Wordings and limits were chosen on the even-numbered ones, so the default is the other half.
"""

import argparse
import datetime
import json
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks import answers, documents
from benchmarks.common import ASK_MODEL, DATA, print_table, records, rows
from benchmarks.quality import HALVES
from vlmbatch.options import MediaOptions, ModelOptions
from vlmbatch.results.kinds import Kind
from vlmbatch.rows import Media, Row
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask, reading
from vlmbatch.tasks.scoring import PRESENCE_QUESTION, fill_phrase

RECEIPT = answers.record_of(shop=documents.TEXT, date=documents.DATE, total=documents.NUMBER)
TRUE_DATES = ["%d %b %Y", "%d %b %y", "%d-%m-%Y", "%d-%m-%y", "%d/%m/%Y", "%d/%m/%y", "%Y-%m-%d"]
Lines = Iterator[list[str]]


class Mark(NamedTuple):
    is_right: bool
    confidence: float
    is_printed: bool = True  # somewhere on the page, rightly or not


def letters(text: Any) -> str:
    return re.sub(r"\W", "", str(text)).casefold()


def true_date(text: str) -> str:
    for form in TRUE_DATES:
        try:
            return datetime.datetime.strptime(text, form).date().isoformat()
        except ValueError:
            continue
    raise ValueError(text)


def summary(title: str, marks: list[Mark]) -> list[str]:
    def share(chosen: list[Mark]) -> str:
        right = sum(one.is_right for one in chosen)
        return f"{right} of {len(chosen)} ({right / max(len(chosen), 1):.0%})"

    invented = sum(one.confidence > 0.5 and not one.is_printed for one in marks)
    return [
        title,
        share(marks),
        share([one for one in marks if one.confidence >= Kind.sure_from]),
        str(invented),
    ]


def run(session: Session, task: Ask, inputs: list[Row]) -> list[dict[str, Any]]:
    return [outcome.records[0] for outcome in session.run(task, map(replace, inputs), MediaOptions())]


def receipts(session: Session, settings: argparse.Namespace) -> Lines:
    every = (DATA / "receipts" / "truth.jsonl").read_text().splitlines()
    truths = list(map(json.loads, every))[HALVES[settings.half]][: settings.count]
    inputs = rows(DATA / "receipts" / "images" / truth["file"] for truth in truths)
    marks: dict[str, list[Mark]] = {"total": [], "date": [], "shop": []}
    for truth, record in zip(
        truths, run(session, Ask(schema=RECEIPT, ocr=settings.ocr), inputs), strict=True
    ):
        data, sure = record.get("data") or {}, record.get("confidence") or {}
        printed = {float(one) for one in re.findall(r"\d*\.\d+|\d+", " ".join(truth["lines"]))}
        shop, true_shop = letters(data.get("shop")), letters(truth["shop"])
        found = {
            "total": (data.get("total") == truth["total"], data.get("total") in printed),
            "date": (data.get("date") == true_date(truth["date"]), True),
            "shop": (len(shop) > 4 and (shop in true_shop or true_shop in shop), True),
        }
        for name, (is_right, is_printed) in found.items():
            marks[name].append(Mark(is_right, sure.get(name, 0), is_printed))
            if settings.verbose:
                print(
                    "+" if is_right else "-", truth["file"], truth[name], "|", data.get(name), sure.get(name)
                )
    return (summary(f"Receipts: `{name}`", own) for name, own in marks.items())


def drawn(session: Session, settings: argparse.Namespace) -> Lines:
    marks: dict[str, list[Mark]] = {"a field": [], "a question": [], "null where it is absent": []}
    for kind in documents.KINDS:
        for seed in range(6)[HALVES[settings.half]][: settings.count]:
            image, lines, facts = documents.document(kind, seed)
            inputs, text = [Row(kind, media=(Media("image", data=image),))], letters(lines)
            schema = answers.record_of(**{name: fact.schema for name, fact in facts.items()})
            stated = [fact for fact in facts.values() if fact.value is not None]
            (typed,) = run(session, Ask(schema=schema, ocr=settings.ocr), inputs)
            (worded,) = run(session, Ask([one.question for one in stated], ocr=settings.ocr), inputs)
            data, sure = typed.get("data") or {}, typed.get("confidence") or {}
            said = [
                (
                    fact,
                    "a field" if fact in stated else "null where it is absent",
                    data.get(name, ""),
                    sure.get(name, 0),
                )
                for name, fact in facts.items()
            ]
            said += [
                (fact, "a question", one["answer"], one["confidence"])
                for fact, one in zip(stated, worded["answers"], strict=True)
            ]
            for fact, form, value, confidence in said:
                wanted = letters((fact.printed or str(fact.value)).removesuffix(" EUR"))
                is_right = wanted in letters(value) if form == "a question" else value == fact.value
                is_printed = (
                    not isinstance(value, float | int) or letters(f"{value:.2f}".removesuffix(".00")) in text
                )
                marks[form].append(Mark(is_right, confidence, is_printed))
                if settings.verbose:
                    print(
                        "+" if is_right else "-",
                        kind,
                        form,
                        fact.question,
                        fact.value,
                        "|",
                        value,
                        confidence,
                    )
    return (summary(f"Drawn documents: {form}", own) for form, own in marks.items())


def photos(session: Session, settings: argparse.Namespace) -> None:
    """Each photo has one question, which makes a glance at it count the most."""
    chosen = answers.photos_of(HALVES[settings.half], settings.count)
    things = [
        one.things[number % len(one.things)] if one.things else "dog" for number, one in enumerate(chosen)
    ]
    inputs = [
        replace(one.row, cells={"question": fill_phrase(PRESENCE_QUESTION, thing)})
        for one, thing in zip(chosen, things, strict=True)
    ]
    lines = []
    for ocr in ("never", "auto"):
        records(session, Ask(ocr=ocr), [replace(inputs[0])])
    for ocr in ("never", "auto", "auto", "never"):
        reading.forget()
        started = time.perf_counter()
        found = records(session, Ask(ocr=ocr), list(map(replace, inputs)))
        seconds = time.perf_counter() - started
        right = sum(
            (record["answers"][0]["answer"] == "Yes") == bool(one.counts[thing])
            for record, one, thing in zip(found, chosen, things, strict=True)
        )
        lines.append(
            [ocr, f"{seconds:.2f}", f"{right} of {len(found)}", sum(one["prompt_tokens"] for one in found)]
        )
    print_table(["--ocr", "Seconds", "Right", "Prompt tokens"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {"receipts": receipts, "documents": drawn}
    parser.add_argument("--only", nargs="+", default=[*parts, "photos"], choices=[*parts, "photos"])
    parser.add_argument("--model", default=ASK_MODEL)
    parser.add_argument("--half", default="held-out", choices=HALVES)
    parser.add_argument("--count", type=int, default=80, help="the most pictures of each kind")
    parser.add_argument("--ocr", default="auto", choices=["auto", "always", "never"])
    parser.add_argument("--verbose", action="store_true", help="print every answer")
    settings = parser.parse_args()
    with Session(ModelOptions(settings.model, detail="low")) as session:
        if lines := [
            line for name in settings.only if name in parts for line in parts[name](session, settings)
        ]:
            print_table(
                ["", "Right", "Of those not doubtful", "Numbers above 0.5 that are not printed"], lines
            )
        if "photos" in settings.only:
            photos(session, settings)


if __name__ == "__main__":
    main()
