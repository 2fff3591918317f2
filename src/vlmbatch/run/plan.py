"""A job as it will run: its steps in order, what each needs of the others, and the models that they use."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from vlmbatch.conditions import Condition
from vlmbatch.errors import RowError, UsageError
from vlmbatch.options import ModelOptions
from vlmbatch.results.crops import EACH, CropsKind, boxes_in, places_of
from vlmbatch.results.steps import JobColumns
from vlmbatch.rows import Part, Record, Row, StepResult, find_column
from vlmbatch.run.crops import Crop
from vlmbatch.run.job import Job, Step
from vlmbatch.store.corrections import slot
from vlmbatch.store.settings import Settings
from vlmbatch.tasks.templates import column_names

_ROW_COLUMNS = ("id", "source", "page", "start", "end")  # which a condition may use besides the manifest's
_BOXES = ("boxes", EACH + "boxes")
_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode


class Due(NamedTuple):
    """A step that can run now."""

    step: Step
    row: Row  # with the earlier results that its prompt names among its cells
    digest: str
    crops: tuple[Crop, ...] = ()  # of a step that runs on boxes


class _Earlier(NamedTuple):
    """A column of an earlier step."""

    step: str
    own: str  # its task's name for it


class _Needs(NamedTuple):
    condition: Condition | None
    tested: dict[str, _Earlier]  # the earlier columns in its condition
    named: dict[str, _Earlier]  # and in its prompt
    steps: frozenset[str]


class Plan:
    """It is made once for a run, and never changes.

    `names` are the input's columns, as far as they are known. `recorded` is what its output goes on with.
    """

    def __init__(self, job: Job, names: Collection[str] = (), recorded: Settings | None = None) -> None:
        known = (
            {name: step.values for name, step in recorded.steps.items() if step.is_resolved}
            if recorded
            else {}
        )
        steps = tuple(replace(step, model=step.model.pinned(known.get(step.name, {}))) for step in job.steps)
        kept: Record = {name: recorded.shared.get(name) for name in job.implied} if recorded else {}
        self.job, self._names = replace(job, steps=steps, input=replace(job.input, **kept)), names
        self.columns = JobColumns(step.columns for step in steps)
        self.columns.check_names()
        self._needs: dict[str, _Needs] = {}
        for number, step in enumerate(steps):
            try:
                self._needs[step.name] = _needs_of(step, steps[:number], names)
            except UsageError as error:
                raise UsageError(f"Step {step.name}: {error}") from error
        self.has_rounds = any(needs.steps for needs in self._needs.values())
        self.steps_by_id = [step.name for step in steps if step.task.depends_on_id]

    def settings(self) -> Settings:
        """Each step also records all the steps that it depends on, for `correct`, which has no plan."""
        settings, needs = self.job.settings(), dict[str, set[str]]()
        for name, own in self._needs.items():
            needs[name] = set(own.steps).union(*(needs[step] for step in own.steps))
            settings.steps[name].values.update({"needs": sorted(needs[name])} if own.steps else {})
        return settings

    def with_models(self, models: Mapping[str, ModelOptions]) -> "Plan":
        steps = tuple(replace(step, model=models.get(step.name, step.model)) for step in self.job.steps)
        return Plan(replace(self.job, steps=steps), self._names)

    def check_columns(self, names: Mapping[str, pa.DataType | None]) -> list[str]:
        """Refuses a step that uses a column or a field which the input lacks. Returns any warnings."""
        warnings, own = [], ["id", "source"]
        own += ["page"] * bool(self.job.input.pages) + ["start", "end"] * bool(self.job.media.segment)
        for number, step in enumerate(self.job.steps):
            needs, earlier = self._needs[step.name], _columns_of(self.job.steps[:number])
            try:
                step.task.check_columns(
                    [*names, *(name for name in _named(step) if _head(name) in needs.named)]
                )
                for name in needs.condition.names if needs.condition else ():
                    if not (name in needs.tested or name.lower() in own or _in_input(name, names)):
                        listed = ", ".join([*earlier, *names, *own])
                        raise UsageError(
                            f"`when` names {name}, which is no column of the input or of an earlier step; "
                            f"there are {listed}. Text goes in single quotes."
                        )
                    if needs.condition and name not in needs.tested:
                        needs.condition.check_fields(name, names.get(find_column(names, name) or ""))
            except UsageError as error:
                raise UsageError(f"Step {step.name}: {error}" if step.name else str(error)) from error
            warnings += [
                f"In the step {step.name}, {{{name}}} is the input's column; to use the step, rename it."
                for name in _named(step)
                if find_column(earlier, name) and find_column(names, name)
            ]
        return warnings

    def needed_for(self, row: Row | None) -> set[str]:
        """Names the steps that are sure to run, for this row or else for any new one."""
        if row is None or row.error:
            return {name for name, needs in self._needs.items() if not (needs.condition or needs.steps)}
        return {one.step.name for part in row.earlier or [Part()] for one in self.due(row, part)}

    def prompt(self, row: Row) -> str:
        """A plain command knows an input by its prompt too, as a manifest may ask a photo many things."""
        step = self.job.steps[0]
        if step.name or row.error or not (row.cells or row.columns or step.task.text_column):
            return ""
        if not step.task.uses_model:
            return ""
        return _digest(step.task.used_cells(row))

    def due(self, row: Row, part: Part) -> list[Due]:
        """Gives the steps whose results are stale and that can run now.

        On the way it skips the steps that need not run, and applies the corrections that hold.
        """
        due, waiting = [], set[str]()
        for step in self.job.steps:
            needs, name = self._needs[step.name], step.name
            if not needs.steps.isdisjoint(waiting):
                waiting.add(name)
                continue
            try:
                asked, runs = (
                    self._on_crops(step, row, part) if step.crops else self._on_part(step, row, part)
                )
            except RowError as error:
                part.results[name] = StepResult(row.status(error), "failed")
                continue
            digest, old = asked.digest, part.results.pop(name, None)
            record = old.record if old and old.digest == digest else None
            if step.crops and runs and not asked.crops:  # no box needs no model
                record = {"crops": []}
            if record is None and runs:
                due.append(asked)
                waiting.add(name)
            else:
                part.results[name] = StepResult(record, digest, not runs)
            if row.corrections:
                _apply_corrections(row, part, step, digest)
        return due

    def _on_part(self, step: Step, row: Row, part: Part) -> tuple[Due, bool]:
        """Gives what the step would be asked, and whether it runs."""
        needs, runs = self._needs[step.name], True
        if needs.condition or needs.steps:
            row, runs = self._asked(needs, row, part, self.columns.shown(part))
        return Due(step, row, _digest(step.task.used_cells(row))), runs

    def _on_crops(self, step: Step, row: Row, part: Part) -> tuple[Due, bool]:
        """Each box is judged by itself, and sees its own item of the steps that ran on the same boxes."""
        shown, finder = self.columns.shown(part), step.crops or ""
        if (boxes := boxes_in(shown[finder])) is None:
            return Due(step, row, ""), False
        items = {
            one.name: one.kind.items(shown[one.name]) or [{}] * len(boxes)
            for one in self.columns.steps
            if isinstance(one.kind, CropsKind) and one.crops == finder
        }
        crops = []
        for number, box in enumerate(boxes):
            # Copies of the box stand for the list, so that a condition sees its fields and their number.
            seen = shown | {finder: shown[finder] | dict.fromkeys(_BOXES, [box] * len(boxes))}
            for name, own in items.items():
                lists = (column for column in shown[name] if column.startswith(EACH))
                seen[name] = shown[name] | {one: own[number].get(one.removeprefix(EACH)) for one in lists}
            asked, runs = self._asked(self._needs[step.name], row, part, seen, finder)
            crops.append(
                Crop(box, asked if runs else None, items[step.otherwise][number] if step.otherwise else {})
            )
        asks = [crop.otherwise if crop.row is None else [step.task.used_cells(crop.row)] for crop in crops]
        due = Due(step, row, _digest({"boxes": places_of(boxes), "asks": asks}), tuple(crops))
        if not crops:
            return due, self._asked(self._needs[step.name]._replace(named={}), row, part, shown)[1]
        return due, any(crop.row for crop in crops)

    def _asked(
        self, needs: _Needs, row: Row, part: Part, shown: dict[str, Record], finder: str | None = None
    ) -> tuple[Row, bool]:
        """Gives the row as the step sees it, and whether it runs. It cannot without the results it names."""
        named = {}
        for name, (step, own) in needs.named.items():
            if not row.has_column(name):
                named[name] = shown[step].get(own)
                if step == finder and own in _BOXES:  # `{birds}` is the box's label
                    box = shown[step][own][0]
                    named |= {f"{name}.{key}": one for key, one in box.items() if one is not None}
                    named[name] = box["label"]
        asked = replace(row, cells=row.cells | {name: _in_words(value) for name, value in named.items()})
        if any(value in (None, "", []) for value in named.values()):
            return asked, False
        if needs.condition is None:
            return asked, True

        def value(name: str) -> Any:
            if name in needs.tested:
                return shown[needs.tested[name].step].get(needs.tested[name].own)
            own = {"id": row.id, "source": row.source} | part.place
            if name.lower() in _ROW_COLUMNS and name.lower() in own:
                return own[name.lower()]
            return row.cell(name if row.has_column(name) else name.removeprefix("input_"))

        return asked, needs.condition.holds(list(map(value, needs.condition.names)), row.origin or row.id)


def _needs_of(step: Step, before: tuple[Step, ...], names: Collection[str]) -> _Needs:
    lists = JobColumns(one.columns for one in before).box_lists()
    others = {name: boxes for name, boxes in lists.items() if boxes != step.crops}  # of its own it sees one
    earlier, condition = (
        _columns_of(before),
        None if step.when is None else Condition(step.when, names, others),
    )

    def among_earlier(wanted: list[str]) -> dict[str, _Earlier]:
        return {name: earlier[found] for name in wanted if (found := find_column(earlier, name))}

    tested = among_earlier(condition.names if condition else [])
    for name in tested if condition else ():
        theirs = next(one for one in before if one.name == tested[name].step)
        types = {field.name: field.type for field in theirs.columns.fields(theirs.task.fields(None))}
        condition.check_fields(name, types.get(theirs.columns.column(tested[name].own)))  # type: ignore[union-attr]
    named = among_earlier([head for head in map(_head, _named(step)) if not find_column(names, head)])
    steps = {one.step for one in (*tested.values(), *named.values())}
    if step.crops is not None:
        _check_crops(step, before)
        steps.add(step.crops)
    if step.otherwise is not None:
        _check_otherwise(step, before, is_conditional=bool(condition or named))
        steps.add(step.otherwise)
    return _Needs(condition, tested, named, frozenset(steps))


def _check_crops(step: Step, before: tuple[Step, ...]) -> None:
    finders = [one.name for one in before if one.columns.kind.main in _BOXES]
    if step.crops not in finders:
        listed = f"; there is {', '.join(finders)}" if finders else ""
        raise UsageError(f"`crops` must name an earlier `localize` step, not {step.crops!r}{listed}.")


def _check_otherwise(step: Step, before: tuple[Step, ...], is_conditional: bool) -> None:
    if not is_conditional:
        raise UsageError("`otherwise` has no effect without `when`.")
    if (other := next((one for one in before if one.name == step.otherwise), None)) is None:
        listed = f"; there are {', '.join(one.name for one in before)}" if before else ""
        raise UsageError(f"`otherwise` must name an earlier step, not {step.otherwise!r}{listed}.")
    own, theirs = (one.columns.fields(one.task.fields(None))[0].type for one in (step, other))
    if step.crops != other.crops:
        raise UsageError(f"`otherwise` needs a step with the same `crops`, which {other.name} lacks.")
    if step.columns.kind.form == "vector":
        raise UsageError("`otherwise` would mix two steps' vectors, which cannot be compared.")
    if own != theirs:
        kinds = f"{other.columns.kind.main}, and this one {step.columns.kind.main}"
        raise UsageError(f"`otherwise` needs results of one type, but {other.name} gives {kinds} of another.")


def _columns_of(steps: tuple[Step, ...]) -> dict[str, _Earlier]:
    own = ((step.columns, name) for step in steps for name in step.columns.own_names)
    return {
        step.column(name): _Earlier(step.name, name)
        for step, name in own
        if name.removeprefix(EACH) not in ("embedding", "logprobs")
    }


def _named(step: Step) -> list[str]:
    return [*column_names(step.task.template), *filter(None, [step.task.text_column])]


def _head(name: str) -> str:
    """`{data.colour}` is a field of the column `data`."""
    return name.partition(".")[0]


def _in_input(name: str, names: Collection[str]) -> bool:
    return bool(find_column(names, name) or find_column(names, name.removeprefix("input_")))


def _in_words(value: Any) -> Any:
    return (
        ", ".join(value) if isinstance(value, list) and all(isinstance(one, str) for one in value) else value
    )


def _apply_corrections(row: Row, part: Part, step: Step, digest: str) -> None:
    part.corrections.pop(step.name, None)
    for one in reversed(row.corrections.get(slot(part.number, part.place), ())):
        is_here = one.step == step.name and one.is_at(part) and (step.crops or one.digest in (None, digest))
        if is_here and one.answers(part, bool(step.otherwise)) and one.is_of(row, part.look):
            if one.value is not None:
                part.corrections[step.name] = one.value
            return


def _digest(cells: Record) -> str:
    """Never change it: stored results are known by it."""
    if not cells:
        return ""
    return hashlib.blake2b(_sorted_json(cells).encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()
