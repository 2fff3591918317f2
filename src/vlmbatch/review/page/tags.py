"""What a row is filtered, counted and sorted by. Both pages get it from here, and so they agree."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations, islice
from typing import Any, NamedTuple

import xxhash

from vlmbatch.results.checks import label_key
from vlmbatch.results.crops import CropsKind, overlap
from vlmbatch.review.results import ResultStep, ReviewResults
from vlmbatch.review.rows import ReviewRow, early_stop, texts_of
from vlmbatch.rows import Record
from vlmbatch.tasks.accuracy import label_names

log = logging.getLogger("vlmbatch")

Tag = tuple[str, ...]  # a facet and a value in it, such as ("status", "failed")
_STOPS = {"length": "cut off", "repetition": "looped"}
_WORDED = ("text", "label")  # a label can be compared with a short answer
_SAME_BOX = 0.5  # the least IoU
_label_names = lru_cache(maxsize=4096)(label_names)


class LabelVerdict(NamedTuple):
    """One step's labels against the true ones."""

    truth: list[str]
    missed: list[str]
    wrongly_given: list[str]
    is_right: bool


class Tagged(NamedTuple):
    row: ReviewRow
    views: list[ReviewRow]  # each step's
    verdicts: dict[int, LabelVerdict]  # by the step's number
    tags: list[Tag]
    confidences: dict[str, float]  # by the name of the order; "" is the row's weakest decision


class Tagger:
    def __init__(self, results: ReviewResults, truth_column: str | None, sample: Iterable[ReviewRow]) -> None:
        """The `sample` is read only as far as it takes to see that a column holds true labels."""
        self._results, self.steps = results, results.steps
        self.labels = [step_labels(step) for step in self.steps]
        self._names = [{label_key(label): label for label in labels} for labels in self.labels]
        self._spelt: list[dict[str, str]] = [{} for _ in self.steps]
        self.truth_columns = results.truth_columns(truth_column)
        asked = truth_column and results.find_column(truth_column, True)
        for number in self._unrelated(sample):
            column = self.truth_columns[number]
            log.warning(f"The column {column} holds none of the labels, so it cannot be the truth.")
            if column != asked:
                del self.truth_columns[number]
        self.pairs = {
            f"{a.name} and {b.name}": (i, j)
            for (i, a), (j, b) in combinations(enumerate(self.steps), 2)
            if a.name and a.kind.settable and b.kind.settable
            if isinstance(a.kind, CropsKind) == isinstance(b.kind, CropsKind)
            if item_form(a) == item_form(b) or {a.kind.form, b.kind.form} == {*_WORDED}
        }

    def tagged(self, row: ReviewRow) -> Tagged:
        views = [step.view(row) for step in self.steps]
        found = Tagged(row, views, {}, [], {})
        tags, statuses = found.tags, list[str]()
        for number, (step, view) in enumerate(zip(self.steps, views, strict=True)):
            if view.is_skipped:
                statuses.append(f"not asked: {step.name}")
                continue
            if view["error"] is not None and "failed" not in statuses:
                statuses += "failed", f"error: {view.get('error_kind') or 'unknown'}"
            if stop := early_stop(view):
                statuses.append(_STOPS[stop])
            if item_form(step) in ("label", "labels") or step.kind.form == "boxes":
                self._add_labels(found, number)
            _add_confidences(found.confidences, step, view)
        statuses += [] if "failed" in statuses else ["succeeded"]
        if self._results.file.doubt.holds(row):
            statuses.append("worth a look")
        if self._results.group_column != "group" or row.get("keep"):  # a keeper speaks for its copies
            statuses.append("reviewed" if any(view["corrected"] for view in views) else "not reviewed")
        if verdicts := found.verdicts.values():
            statuses.append("right" if all(one.is_right for one in verdicts) else "wrong")
        if column := self._results.group_column:
            tags.append(("group", str("(none)" if row.get(column) is None else row[column])))
        tags += [("status", status) for status in statuses]
        tags += [("order", name) for name in found.confidences]
        tags += [("differ", name) for name, pair in self.pairs.items() if self._differ(views, pair)]
        return found._replace(tags=list(dict.fromkeys(tags)))

    def _add_labels(self, found: Tagged, number: int) -> None:
        step, view, tags = self.steps[number], found.views[number], found.tags
        form, prefix = step.kind.form, f"{step.name}: " if step.name else ""
        value, is_each = view[step.main], isinstance(step.kind, CropsKind)
        labels = [label for item in value or () for label in texts_of(item)] if is_each else texts_of(value)
        given = [self._name(number, label) for label in labels]
        if (view["error"] is not None or is_each) and not given:
            return
        shown = given or ["(nothing found)" if form == "boxes" else "(no label)"]
        tags += [("label", prefix + label) for label in shown]
        if (cell := found.row.get(self.truth_columns.get(number))) is None:  # type: ignore[arg-type]
            return
        truth = [self._name(number, name) for name in _true_labels(cell, form)]
        if not truth and not (
            form == "labels" and isinstance(cell, list)
        ):  # an empty list says that none is true
            return
        missed = [name for name in truth if name not in given]
        wrong = [name for name in given if name not in truth]
        is_right = not wrong and (not missed if form == "labels" else bool(given))
        if form == "labels":
            for facet, names in (("missed", missed), ("wrongly given", wrong)):
                tags += [tag for name in names for tag in ((facet, prefix + name), ("status", facet))]
        else:
            truth = given if is_right else truth  # of several acceptable labels, the one given
            tags.append(("pair", prefix + truth[0], prefix + shown[0]))
        tags += [("truth", prefix + name) for name in truth]
        tags += [("judged", step.name), *([("right", step.name)] if is_right else [])]
        found.verdicts[number] = LabelVerdict(truth, missed, wrong, is_right)

    def _name(self, number: int, label: str) -> str:
        """Labels match as under `classify --truth-column`: the truth `Golf_Ball` is `golf ball`."""
        if (name := self._spelt[number].get(label)) is None:
            name = self._spelt[number][label] = self._names[number].setdefault(label_key(label), label)
        return name

    def _unrelated(self, sample: Iterable[ReviewRow]) -> list[int]:
        """Finds the steps whose column of true labels has values, and none of their labels."""
        truths = {number: set[str]() for number in self.truth_columns}
        for row in islice(sample, None if truths else 0):
            for number in list(truths):
                step = self.steps[number]
                for label in texts_of((view := step.view(row))[step.main]) + texts_of(view["scores"]):
                    self._name(number, label)
                truths[number].update(
                    map(label_key, _true_labels(row.get(self.truth_columns[number]), step.kind.form))
                )
                if not truths[number].isdisjoint(self._names[number]):
                    del truths[number]
            if not truths:
                break
        return [number for number, seen in truths.items() if seen]

    def _differ(self, views: list[ReviewRow], pair: tuple[int, int]) -> bool:
        if any(views[at].is_skipped or views[at]["error"] is not None for at in pair):
            return False
        a, b = (views[at][self.steps[at].main] for at in pair)
        if self.steps[pair[0]].kind.form == "boxes":
            return len(a or ()) != len(b or ()) or not (_all_matched(a, b) and _all_matched(b, a))
        if self.steps[pair[0]].kind.form == "labels":
            return set(_comparable(a) or ()) != set(_comparable(b) or ())
        return _comparable(a) != _comparable(b)


def item_form(step: ResultStep) -> str:
    """Gives the form of its result, or of each of them where it has one for each box."""
    return "facts" if step.item.is_prefixed else step.item.form


def step_labels(step: ResultStep) -> list[str]:
    """Gives the labels, or the phrases of boxes, that the step was asked for."""
    names = ("queries",) if step.kind.form == "boxes" else ("labels", "other")
    asked = (label for name in names for label in texts_of(step.settings.get(name)))
    return list(dict.fromkeys(label for label in asked if step.kind.form != "boxes" or "{" not in label))


def address(row: ReviewRow, group_column: str | None, twin: object = None) -> int:
    """Names a row by what it is about, which a rerun does not change. `twin` tells equal ones apart."""
    query = row.get(group_column) if group_column == "query" else None
    about = row["id"], row.get("source"), row.page, row.get("start"), query, twin
    return xxhash.xxh3_64_intdigest(ascii(about).encode()) >> 1


def _true_labels(cell: object, form: str) -> list[str]:
    names = _label_names if isinstance(cell, str) else label_names
    return list(names(cell, form == "labels").values())


def _add_confidences(found: dict[str, float], step: ResultStep, view: ReviewRow) -> None:
    if (confidence := step.kind.confidence(view)) is not None and confidence == confidence:
        found[""] = min(found.get("", confidence), confidence)
        found[step.name] = found[""] if not step.name else confidence
    for name, value in step.kind.field_confidences(view).items():
        found[f"{step.name}.{name}" if step.name else name] = value


def _comparable(value: Any) -> Any:
    """`Cat.` is `cat`, and only the answers count of two lists of questions."""
    if isinstance(value, list):
        return [_comparable(one.get("answer", one) if isinstance(one, dict) else one) for one in value]
    if isinstance(value, dict):
        return {name: _comparable(one) for name, one in value.items()}
    return label_key(value).rstrip(".") if isinstance(value, str) else value


def _all_matched(boxes: list[Record] | None, others: list[Record] | None) -> bool:
    return all(any(_is_same_box(box, other) for other in others or ()) for box in boxes or ())


def _is_same_box(a: Record, b: Record) -> bool:
    is_alike = label_key(a["label"]) == label_key(b["label"]) and a.get("time") == b.get("time")
    return is_alike and overlap(a, b) >= _SAME_BOX
