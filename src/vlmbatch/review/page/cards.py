"""Each row, and the file as a whole, in the compact form that the page's script reads."""

import os
from collections.abc import Callable

import pyarrow as pa

from vlmbatch.inputs.names import is_url
from vlmbatch.inputs.redaction import printable_location
from vlmbatch.results.crops import CropsKind, boxes_in
from vlmbatch.results.schema import BOX_FIELDS
from vlmbatch.results.steps import original_of
from vlmbatch.results.values import is_list
from vlmbatch.review.page.tags import Tagged, Tagger, item_form
from vlmbatch.review.results import ResultStep, ReviewResults
from vlmbatch.review.rows import ReviewRow, as_text, early_stop, texts_of
from vlmbatch.rows import Record

MIN_SCORES = 10  # that a card always has
_MAX_TEXT, _MAX_DATA = 100_000, 500  # characters of a cell that holds text, and of bytes or a vector
_LINE_FIELDS = ("text", "x1", "y1", "x2", "y2", "score", "time")


class Cards:
    def __init__(self, results: ReviewResults, tagger: Tagger, max_scores: Callable[[], int | None]) -> None:
        """`max_scores` is asked only for a row that has many."""
        self._results, self._tagger, self._max_scores = results, tagger, max_scores
        self._numbers = [{label: at for at, label in enumerate(labels)} for labels in tagger.labels]
        self.cell_limits = {
            name: _cell_limit(results.schema.field(name).type) for name in results.own_columns
        }

    def about(self) -> Record:
        results, tagger = self._results, self._tagger
        steps = [
            {
                "name": step.name,
                "kind": "crops"
                if step.settings.get("crops") and item_form(step) != "vector"
                else item_form(step),
                "item": item_form(step),
                "crops": step.settings.get("crops"),
                "column": step.column,
                "labels": tagger.labels[number],
                "truthColumn": tagger.truth_columns.get(number),
            }
            for number, step in enumerate(results.steps)
        ]
        return {
            "name": results.path.name,
            "task": results.settings.get("task"),
            "settings": results.file.settings and results.settings,
            "steps": steps,
            "pairs": tagger.pairs,
            "groupColumn": results.group_column,
        }

    def card(self, tagged: Tagged, address: int, has_changed: bool) -> Record:
        row, source = tagged.row, tagged.row.get("source")
        failed: Record = next((view for view in tagged.views if view.get("error") is not None), {})
        return _compact(
            key=f"{address:x}",
            id=str(row["id"]),
            source=None if not source or is_url(source) else source,
            url=printable_location(source) if source and is_url(source) else None,
            movedTo=row.location if row.location != source and not is_url(source or "") else None,
            changed=has_changed or None,
            video=row.is_video or None,
            start=row.get("start"),
            end=row.get("end"),
            page=row.page,
            group=next((tag[1] for tag in tagged.tags if tag[0] == "group"), None),
            copy=_copy(row) if self._results.group_column == "group" else None,
            parts=[self._part(tagged, number, step) for number, step in enumerate(self._results.steps)],
            confidence=tagged.confidences.get(""),
            isDoubtful=("status", "worth a look") in tagged.tags or None,
            differs=[tag[1] for tag in tagged.tags if tag[0] == "differ"],
            errorKind=(failed.get("error_kind") or "unknown") if failed else None,
            cells=[
                [name, _cut(as_text(row[name]), limit)]
                for name, limit in self.cell_limits.items()
                if row.get(name) is not None and not (name == "page" and row.page)
            ],
        )

    def restore_urls(self, card: Record, whole: ReviewRow) -> None:
        """Gives typed values their whole URLs, as an edit would save what stands in for a signature."""
        for step, part in zip(self._results.steps, card["parts"], strict=True):
            if "value" in part and step.kind.settable and step.kind.form in ("text", "answers", "data"):
                part["value"] = _packed(step, step.view(whole)[step.kind.main])

    def text(self, tagged: Tagged) -> str:
        """Gives what a search looks through. The report's script takes the same from the card."""
        row = tagged.row
        texts = [
            row["id"],
            (row.get("source") or "").rpartition("/")[2],
            row.get(self._results.group_column or ""),
        ]
        for step, view in zip(self._results.steps, tagged.views, strict=True):
            value = None if step.kind.form in ("vector", "group") else view[step.main]
            value = _facts(step, view) if step.kind.is_prefixed else value
            texts += view["error"], view["raw"] if view["data"] is None else None
            texts += value.values() if isinstance(value, dict) else texts_of(value)
        cells = ((row.get(name), limit) for name, limit in self.cell_limits.items())
        texts += [as_text(cell)[:limit] for cell, limit in cells if cell is not None]
        return "\n".join([as_text(text) for text in texts if text is not None])

    def _part(self, tagged: Tagged, number: int, step: ResultStep) -> Record:
        view, kind, numbers = tagged.views[number], step.kind, self._numbers[number]
        if view.is_skipped:
            return {"skipped": True}
        scores = view["scores"] or ([view] if view["label"] is not None and not view["corrected"] else ())
        scores = sorted(
            (one for one in scores if one.get("score") is not None), key=lambda one: -one["score"]
        )
        shown = scores if len(scores) <= MIN_SCORES else scores[: self._max_scores()]
        confidence, verdict = kind.confidence(view), tagged.verdicts.get(number)
        part = _compact(
            # A label that the step lists goes by its number, as its text would be in every card.
            scores=[[numbers.get(one["label"], one["label"]), round(one["score"], 4)] for one in shown],
            moreScores=len(scores) - len(shown) or None,
            confidence=None if confidence is None else round(confidence, 8),
            fields=kind.field_confidences(view) or None,
            size=[view["width"], view["height"]] if view["width"] and view["height"] else None,
            stopped=early_stop(view),
            error=view["error"],
            raw=view["raw"] if view["data"] is None else None,
            corrected=view["corrected"] or None,
        )
        if lines := _lines(step, tagged.row):
            part["lines"] = [[_rounded(line.get(name)) for name in _LINE_FIELDS] for line in lines]
        value, items = view[kind.main], kind.items(view) if isinstance(kind, CropsKind) else None
        if isinstance(kind, CropsKind) and items:
            part["itemScores"] = [kind.item.confidence(item) if item else None for item in items]
        if kind.is_prefixed:
            part |= _compact(value=_facts(step, view) or None)
            part |= {"summary": " ".join(kind.lines(view))} if items is None and "value" in part else {}
        elif value is not None and kind.form not in ("vector", "group"):
            part["value"] = _packed(step, value)
        if view["corrected"] and (model := original_of(tagged.row).get(step.column, value)) != value:
            part["model"] = _packed(step, model)
        return part | ({"truth": verdict.truth, "right": verdict.is_right} if verdict else {})


def frame_times(results: ReviewResults, row: ReviewRow) -> list[float | None]:
    """Gives the times of a video's frames that have boxes or lines, or else that of its middle frame."""
    if not row.is_video:
        return [None]
    boxes = (box for step in results.steps for box in (*(boxes_in(step.view(row)) or ()), *_lines(step, row)))
    return list(dict.fromkeys(box["time"] for box in boxes if box.get("time") is not None)) or [
        row.middle_time
    ]


def _copy(row: ReviewRow) -> Record:
    """Gives what a person chooses among copies by."""
    path = row.path
    modified = os.path.getmtime(path) if path and os.path.isfile(path) else None
    is_gone = (bool(path) and modified is None) or None
    return _compact(keep=row.get("keep"), bytes=row.get("bytes"), modified=modified, isGone=is_gone)


def _facts(step: ResultStep, view: ReviewRow) -> Record | list[str | None]:
    """Gives all columns of a step that has no one result, or for each box those columns in words."""
    if isinstance(kind := step.kind, CropsKind):
        return [" ".join(kind.item.lines(item)) if item else None for item in kind.items(view)]
    return {own: view[own] for own in (*kind.details, step.main) if view[own] is not None}


def _lines(step: ResultStep, row: ReviewRow) -> list[Record]:
    found = row.get(step.column_of("lines") or "") or []
    return [
        line for lines in (found if isinstance(step.kind, CropsKind) else [found]) for line in lines or ()
    ]


def _packed(step: ResultStep, value: object) -> object:
    if step.kind.form == "boxes" and isinstance(value, list):
        return [[box.get(name) for name in BOX_FIELDS] for box in value]
    return _safe_numbers(value)


def _rounded(value: object) -> object:
    return round(value, 3) if isinstance(value, float) else value


def _compact(**values: object) -> Record:
    return {name: value for name, value in values.items() if value is not None and value != []}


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
