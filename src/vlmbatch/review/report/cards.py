"""Each row in the compact form that the page's script reads."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import cache

import pyarrow as pa

from vlmbatch.correct.shown import Pictures
from vlmbatch.inputs.names import extension, is_url
from vlmbatch.inputs.redaction import printable_location
from vlmbatch.results.steps import original_of
from vlmbatch.results.values import is_list
from vlmbatch.review.report.thumbnails import ThumbnailCandidate, has_picture
from vlmbatch.review.results import ResultStep, ReviewResults
from vlmbatch.review.rows import ReviewRow, as_text, early_stop, texts_of
from vlmbatch.rows import Record
from vlmbatch.tasks.accuracy import label_key, label_names

log = logging.getLogger("vlmbatch")
_MIN_SCORES, _SCORES_IN_PAGE = 10, 2_000_000  # for one row, and for all rows together
_MAX_TEXT, _MAX_DATA = 100_000, 500  # characters of a cell that holds text, and of bytes or a vector
_BOX_FIELDS = ("label", "x1", "y1", "x2", "y2", "score", "time")
_BROWSER_FORMATS = ("jpg", "jpeg", "jfif", "png", "gif", "bmp", "avif", "webp")


class Cards:
    """Iterates the cards once, and keeps what the rest of the page needs to know of them."""

    def __init__(self, results: ReviewResults, truth_column: str | None) -> None:
        self._results = results
        truths, asked = (
            results.truth_columns(truth_column),
            truth_column and results.find_column(truth_column, True),
        )
        self._steps = [
            _StepCards(step, truths.get(number), truths.get(number) == asked)
            for number, step in enumerate(results.steps)
        ]
        self._cell_limits = {
            name: _cell_limit(results.schema.field(name).type) for name in results.own_columns
        }
        self._max_scores = cache(  # the rows are counted only if one has many scores
            lambda: max(_MIN_SCORES, _SCORES_IN_PAGE // sum(1 for _ in results.file.rows(["id"])))
        )
        self._pictures = Pictures(results.file)
        self.count = self.changed = 0
        self.candidates: list[ThumbnailCandidate] = []

    def __iter__(self) -> Iterator[Record]:
        for row in self._results.rows():
            card = self._card(row)
            if has_picture(row):
                is_shown = card.get("original") == "shown"
                self.candidates.append(ThumbnailCandidate(self.count, is_shown, card.get("confidence")))
            self.count += 1
            self.changed += "changed" in card
            yield card

    def about(self) -> Record:
        """Describes the whole file. Call it after the cards have been read."""
        results = self._results
        return {
            "name": results.path.name,
            "path": os.path.abspath(results.path),
            "task": results.settings.get("task"),
            "settings": results.file.settings and results.settings,
            "steps": [step.about() for step in self._steps],
            "groupColumn": results.group_column,
        }

    def _card(self, row: ReviewRow) -> Record:
        results, source = self._results, row.get("source")
        views = [step.view(row) for step in results.steps]
        parts = [
            step.part(view, row, self._max_scores) for step, view in zip(self._steps, views, strict=True)
        ]
        failed: Record = next((view for view in views if view.get("error") is not None), {})
        return _compact(
            id=str(row["id"]),
            source=None if not source or is_url(source) else source,
            url=printable_location(source) if source and is_url(source) else None,
            movedTo=row.location if row.location != source and not is_url(source or "") else None,
            original=_original(row, has_boxes=any(view["boxes"] for view in views)),
            changed=results.has_changed(row) or None,
            picture=self._pictures.of(row, row.page) or None,
            video=row.is_video or None,
            start=row.get("start"),
            end=row.get("end"),
            page=row.page,
            parts=parts,
            confidence=min((part["confidence"] for part in parts if "confidence" in part), default=None),
            errorKind=(failed.get("error_kind") or "unknown") if failed else None,
            cells=[
                [name, _cut(as_text(row[name]), limit)]
                for name, limit in self._cell_limits.items()
                if row.get(name) is not None and not (name == "page" and row.page)
            ],
        )


class _StepCards:
    """One step's share of the cards. They name a label by its number, as its text would be in each."""

    def __init__(self, step: ResultStep, truth_column: str | None, is_asked_for: bool) -> None:
        self._step, self._truth_column, self._is_asked_for = step, truth_column, is_asked_for
        asked = texts_of(step.settings.get("labels")) + texts_of(step.settings.get("other"))
        self._labels = {label: number for number, label in enumerate(dict.fromkeys(asked))}
        self._truths: dict[str, int] = {}

    def about(self) -> Record:
        step, column = self._step, self._truth_column
        # Labels match as under `classify --truth-column`: the truth `Golf_Ball` is `golf ball`.
        labels = {label_key(label): label for label in self._labels}
        if column and not any(label_key(truth) in labels for truth in self._truths):
            log.warning(f"The column {column} holds none of the labels, so it cannot be the truth.")
            column = column if self._is_asked_for else None
        return {
            "name": step.name,
            "kind": step.kind.form,
            "column": step.column,
            "isEditable": bool(step.kind.settable),
            "labels": list(self._labels),
            "truthColumn": column,
            "truths": [labels.setdefault(label_key(truth), truth) for truth in self._truths]
            if column
            else [],
        }

    def part(self, view: ReviewRow, row: ReviewRow, max_scores: Callable[[], int]) -> Record:
        if view.is_skipped:
            return {"skipped": True}
        step, kind, labels = self._step, self._step.kind, self._labels
        value, confidence = view[kind.main], kind.confidence(view)
        for label in texts_of(value) if kind.form in ("label", "labels") else ():
            labels.setdefault(label, len(labels))
        scores = view["scores"] or ([view] if view["label"] is not None and not view["corrected"] else ())
        scores = sorted(
            (each for each in scores if each.get("score") is not None), key=lambda each: -each["score"]
        )
        shown = scores if len(scores) <= _MIN_SCORES else scores[: max_scores()]
        part = _compact(
            scores=[
                [labels.setdefault(each["label"], len(labels)), round(each["score"], 4)] for each in shown
            ],
            moreScores=len(scores) - len(shown) or None,
            confidence=None if confidence is None else round(confidence, 8),
            fields=kind.field_confidences(view) or None,
            size=[view["width"], view["height"]] if view["width"] and view["height"] else None,
            stopped=early_stop(view),
            error=view["error"],
            raw=view["raw"] if view["data"] is None else None,
            corrected=view["corrected"] or None,
        )
        if view["corrected"] and (original := original_of(row).get(step.column, value)) != value:
            part["original"] = ", ".join(texts_of(original)) or "nothing"
        if value is not None and kind.form == "boxes":
            part["value"] = [[box.get(name) for name in _BOX_FIELDS] for box in value]
        elif value is not None and kind.form != "vector":
            part["value"] = _safe_numbers(value) if kind.form == "data" else value
        if (cell := row.get(self._truth_column or "")) is not None:
            truths = label_names(cell, kind.form == "labels").values()
            if truths or (
                kind.form == "labels" and isinstance(cell, list)
            ):  # an empty list says that none is true
                part["truth"] = [self._truths.setdefault(name, len(self._truths)) for name in truths]
        return part


def _compact(**values: object) -> Record:
    return {name: value for name, value in values.items() if value is not None and value != []}


def _original(row: ReviewRow, has_boxes: bool) -> str | None:
    """Returns `shown` if a browser can show the file as the model saw it, or `linked` if it cannot."""
    path = row.path
    if path is None or path != row.location or not os.path.isabs(path) or not os.path.isfile(path):
        return None
    ending = extension(path)
    # Browsers disagree on a WebP's rotation tag, and the boxes must lie right.
    if ending not in _BROWSER_FORMATS or row.is_video or (ending == "webp" and has_boxes):
        return "linked"
    return "linked" if row.get("error_kind") in ("decode", "too_large", "not_allowed") else "shown"


def _cell_limit(kind: pa.DataType) -> int:
    is_vector = is_list(kind) and pa.types.is_floating(kind.value_type)
    return _MAX_DATA if is_vector or pa.types.is_binary(kind) or pa.types.is_large_binary(kind) else _MAX_TEXT


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text):,} characters in all)"


def _safe_numbers(value: object) -> object:
    """A browser would round an integer beyond 2**53, so it becomes text."""
    if isinstance(value, dict):
        return {name: _safe_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_safe_numbers(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value
