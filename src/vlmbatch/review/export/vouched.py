"""What --min-score leaves of a result. A correction vouches only for what the person set or confirmed."""

from collections.abc import Iterable

from vlmbatch.results.crops import CropsKind, boxes_in
from vlmbatch.results.steps import original_of
from vlmbatch.review.results import ResultStep
from vlmbatch.review.rows import ReviewRow, early_stop
from vlmbatch.rows import Record
from vlmbatch.tasks.sentences import is_whole


def model_part(step: ResultStep, view: ReviewRow) -> Record:
    """Gives the step's view with what rests on the model's word alone, or nothing if no part does."""
    form, value, original = step.kind.form, view[step.main], original_of(view)
    before, rest = original.get(step.column), view | {"corrected": False}
    if form == "labels" and step.column not in original and step.columns.get("label") in original:
        before = [label for label in value or () if label != view["label"]]  # only the best one was picked
    elif not view["corrected"] or (original and step.column not in original):
        return rest
    if before is None or value is None or _is_same(value, before):  # written whole, or marked as right
        return {}
    if form == "boxes":
        # A box that was added has no score, and one that was moved or renamed has that of one that is gone.
        scores = {None, *(box.get("score") for box in before if not _is_among(box, value))}
        own = [box for box in value if box.get("score") in scores and not _is_among(box, before)]
        if any(box.get("score") is None for box in own):  # so the person has looked for what was cut off
            rest["finish_reason"] = None
        return rest | {step.main: [box for box in value if box not in own]}
    kept: object = None
    if form == "data" and isinstance(value, dict) and isinstance(before, dict):
        kept = {name: each for name, each in value.items() if _is_same(each, before.get(name))}
    elif form in ("labels", "answers"):
        kept, rest["finish_reason"] = [item for item in before if _is_among(item, value)], None
    return rest | {step.main: kept} if kept else {}


def unfinished(step: ResultStep, view: ReviewRow) -> str | None:
    """Says why the model's text is not fit to use: it was cut off at a `length`, or is a `repetition`."""
    reason = early_stop(model_part(step, view))
    # A style drops the half sentence that the token limit leaves, and what remains is fit to use.
    is_trimmed = reason == "length" and view.get("caption") is not None and is_whole(view["caption"])
    return None if is_trimmed else reason


def drop_weak(row: ReviewRow, step: ResultStep, min_score: float) -> bool:
    """Removes the model's results that score too low from the row. Returns whether that left none."""
    view, form = step.view(row), step.kind.form
    if isinstance(step.kind, CropsKind):
        return _drop_weak_crops(row, step, step.kind, min_score)
    if view["error"] is not None or not (rest := model_part(step, view)):
        return False
    value, unchecked = view[step.main], rest[step.main] or ()
    if form == "boxes":  # the image stays, as one in which nothing was found
        boxes = [box for box in unchecked if box.get("score") is not None and box["score"] < min_score]
        row[step.column] = [box for box in value or () if box not in boxes]
        return False
    if form == "labels":
        scored = (each for each in view["scores"] or () if each["score"] is not None)
        weak = {each["label"] for each in scored if each["score"] < min_score} & {*unchecked}
        labels = row[step.column] = [label for label in value or () if label not in weak]
        if "label" in step.columns and view["label"] not in labels:
            row[step.columns["label"]] = next(iter(labels), None)
        return not labels
    if (confidence := step.kind.confidence(view)) is None or confidence >= min_score:
        return False
    if form == "answers":  # one of an earlier release has only the row's confidence
        low = [one for one in unchecked if (one.get("confidence") or confidence) < min_score]
        row[step.column] = [answer for answer in value if not _is_among(answer, low)] or None
    elif rest[step.main] is value:
        row[step.column] = None
    else:
        scores = step.kind.field_confidences(view) or dict.fromkeys(unchecked, confidence)
        row[step.column] = value | {name: None for name in unchecked if scores.get(name, 1) < min_score}
    return not row[step.column]


def crop_views(step: ResultStep, row: ReviewRow) -> list[ReviewRow]:
    """Gives each box's result as a row. It is `corrected` if a person changed it, or marked all as right."""
    assert isinstance(step.kind, CropsKind)
    view, main = step.view(row), step.kind.item.main
    items, before = step.kind.items(view), original_of(view).get(step.column) or []
    changed = [at >= len(before) or not _is_same(item.get(main), before[at]) for at, item in enumerate(items)]
    return [
        row.with_columns(
            {"id": row["id"], main: None, "corrected": view["corrected"] and (is_changed or not any(changed))}
            | item
        )
        for item, is_changed in zip(items, changed, strict=True)
    ]


def drop_crops(row: ReviewRow, before: ReviewRow, steps: list[ResultStep]) -> None:
    """Removes the results of the boxes that the row has lost, so that its lists still line up."""
    finders = {step.name: step for step in steps}
    for step in (one for one in steps if isinstance(one.kind, CropsKind)):
        had, has = (boxes_in(finders[step.settings["crops"]].view(one)) or [] for one in (before, row))
        for name in (name for name in step.columns.values() if isinstance(row.get(name), list)):
            row[name] = [item for box, item in zip(had, row[name], strict=False) if box in has]


def _drop_weak_crops(row: ReviewRow, step: ResultStep, kind: CropsKind, min_score: float) -> bool:
    kept = []
    for view in crop_views(step, row):
        value, confidence = view[kind.item.main], kind.item.confidence(view)
        if view["corrected"] or confidence is None or confidence >= min_score:
            kept.append(value)
        elif kind.item.form == "boxes":
            kept.append([box for box in value if (box.get("score") or min_score) >= min_score])
        else:
            kept.append(None)
    if kept:
        row[step.column] = kept
    return bool(kept) and all(value is None for value in kept)


def _is_among(item: object, items: Iterable[object]) -> bool:
    return any(_is_same(item, other) for other in items)


def _is_same(one: object, other: object) -> bool:
    """A key that is missing is like one that is null. People leave out what the model says of an answer."""
    if isinstance(one, dict) and isinstance(other, dict):
        remarks = {"finish_reason", "confidence"} if "question" in one else set()
        return all(_is_same(one.get(key), other.get(key)) for key in {*one, *other} - remarks)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one == other
