"""Each row in the compact form that the page's script reads."""

import math
import os

from vlmbatch.inputs.names import extension, is_url, printable_location
from vlmbatch.results.schema import COLUMNS
from vlmbatch.review.rows import as_text, early_stop, is_video, path_of, texts_of
from vlmbatch.rows import Record
from vlmbatch.tasks.accuracy import label_names

_MAX_SCORES = 10
_MAX_CELL_LENGTH = 500
_BROWSER_FORMATS = ("jpg", "jpeg", "jfif", "png", "gif", "bmp", "avif", "webp")


class LabelNumbers:
    """Numbers the labels, so that a card need not repeat their text."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.predicted: set[int] = set()

    def number(self, label: object, predicted: bool = True) -> int:
        number = self.numbers.setdefault(str(label), len(self.numbers))
        if predicted:
            self.predicted.add(number)
        return number

    def canonical(self) -> list[int]:
        """Maps each label to the predicted label that it matches: the truth `Golf_Ball` is `golf ball`."""
        own = {_compared(name): number for name, number in self.numbers.items() if number in self.predicted}
        return [
            number if number in self.predicted else own.setdefault(_compared(name), number)
            for name, number in self.numbers.items()
        ]


def _compared(label: str) -> tuple[str, ...]:
    """Normalises a label as `classify --truth-column` does, so that both give the same accuracy."""
    return tuple(label_names([label], False))


def card_of(row: Record, labels: LabelNumbers, truth_column: str | None) -> Record:
    source = row.get("source")
    boxes = row.get("boxes") or ()
    answers = () if "data" in row else row.get("answers") or ()  # under a schema, they repeat `data`
    given = row.get("labels") if "labels" in row else boxes or row.get("label")
    card = {
        "id": str(row["id"]),
        "source": printable_location(source) if source and is_url(source) else source,
        "original": _original(row),
        "caption": row.get("caption"),
        "answers": [[each.get("question"), each.get("answer")] for each in answers],
        "data": _data(row.get("data")),
        "labels": [labels.number(label) for label in texts_of(given)],
        "scores": _scores(row, labels),
        "confidence": _rounded(_confidence(row), 8),
        "boxes": [
            [
                labels.number(box["label"]),
                *(_rounded(box[name], 1) for name in ("x1", "y1", "x2", "y2")),
                *(_rounded(box.get(name)) for name in ("score", "time")),
            ]
            for box in boxes
        ],
        "size": [row["width"], row["height"]] if row.get("width") and row.get("height") else None,
        "video": is_video(row) or None,
        "span": None if row.get("end") is None else [_rounded(row.get("start") or 0), _rounded(row["end"])],
        "stopped": early_stop(row),
        "error": row.get("error"),
        "kind": row.get("error") and (row.get("error_kind") or "unknown"),
        "raw": row.get("raw") if row.get("data") is None else None,
        "cells": [
            [name, as_text(value)[:_MAX_CELL_LENGTH]]
            for name, value in row.items()
            if (name not in COLUMNS or name == "extra") and value is not None
        ],
    }
    card = {name: value for name, value in card.items() if value is not None and value != []}
    if (truths := _truths(row, truth_column)) is not None:
        card["truth"] = [labels.number(name, predicted=False) for name in truths]
    return card


def _original(row: Record) -> str | None:
    """Returns `shown` if a browser can show the file as the model saw it, or `linked` if it cannot."""
    path = path_of(row)
    if path is None or path != row["source"] or not os.path.isabs(path) or not os.path.isfile(path):
        return None
    ending = extension(path)
    # Browsers disagree on a WebP's rotation tag, and the boxes must lie right.
    if ending not in _BROWSER_FORMATS or is_video(row) or (ending == "webp" and row.get("boxes")):
        return "linked"
    return "linked" if row.get("error_kind") in ("decode", "too_large", "not_allowed") else "shown"


def _data(data: object) -> list[list[str]] | None:
    if data is None:
        return None
    fields = data if isinstance(data, dict) else {"data": data}
    return [[name, "null" if value is None else as_text(value)] for name, value in fields.items()]


def _scores(row: Record, labels: LabelNumbers) -> list[list[float | None]]:
    scores = row.get("scores") or ([row] if row.get("label") is not None else ())
    best = sorted((each for each in scores if each.get("score") is not None), key=lambda each: -each["score"])
    return [[labels.number(each["label"]), round(each["score"], 4)] for each in best[:_MAX_SCORES]]


def _truths(row: Record, column: str | None) -> list[str] | None:
    """Returns None if the truth is unknown. For multi-label results, an empty list means no label."""
    cell = row.get(column) if column else None
    names = list(label_names(cell, "labels" in row).values()) if cell is not None else []
    return names if names or ("labels" in row and isinstance(cell, list)) else None


def _confidence(row: Record) -> float | None:
    """Returns the probability of the row's weakest decision."""
    scores = [each["score"] for each in row.get("scores") or () if each.get("score") is not None]
    if "labels" in row and scores:
        return min(max(score, 1 - score) for score in scores)
    if row.get("score") is not None or scores:
        return row["score"] if row.get("score") is not None else max(scores)
    if scores := [box["score"] for box in row.get("boxes") or () if box.get("score") is not None]:
        return min(scores)
    if logprobs := [each["logprob"] for each in row.get("logprobs") or () if each.get("logprob") is not None]:
        return math.exp(min(0, sum(logprobs) / len(logprobs)))
    return None


def _rounded(value: float | None, digits: int = 4) -> float | None:
    return None if value is None else round(value, digits)
