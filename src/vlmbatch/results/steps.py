"""From the steps' results to one flat row, and back. Only this module spells `NAME_column`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from vlmbatch.errors import TRANSIENT_ERRORS, UsageError
from vlmbatch.inputs.values import is_list, is_text, json_text
from vlmbatch.results.crops import EACH, CropsKind, boxes_in, places_of
from vlmbatch.results.kinds import KINDS, Form, Kind
from vlmbatch.results.schema import COLUMNS, OPTIONAL_COLUMNS, YIELDED, has_confidences
from vlmbatch.rows import Part, Record, StepResult

PLACE_COLUMNS = ("start", "end", "frame_times", "page", "pages_left_out")  # which all steps share
PLACE = "source"  # stands for a step where they are kept beside steps' columns, as no step has this name
STATUS = ("error", "error_kind")
CORRECTION_FIELDS = [pa.field("corrected", pa.bool_()), pa.field("original", pa.string())]
_SUCCESS: Record = dict.fromkeys(STATUS)
_RESERVED = ("id", "source", *STATUS, "extra", "corrected", "original", *PLACE_COLUMNS)


@dataclass(frozen=True)
class StepColumns:
    """The one step of a plain command has no name, and its columns keep their own."""

    name: str
    kind: Kind
    otherwise: str | None = None  # the step whose result it takes where it is skipped
    settings: Record = field(default_factory=dict, compare=False)  # as they were recorded, if they were
    crops: str | None = None  # the step on each of whose boxes it runs

    @property
    def own_names(self) -> tuple[str, ...]:
        """The columns that it may have, by the task's names for them."""
        vector = () if isinstance(self.kind, CropsKind) else ("embedding",)
        return tuple(dict.fromkeys((self.kind.main, *self.kind.details, *vector, *STATUS)))

    def column(self, own: str) -> str:
        """Gives the published name of one of the task's columns."""
        if not self.name:
            return own
        is_main = own == self.kind.main and not self.kind.is_prefixed
        return self.name if is_main else f"{self.name}_{own.removeprefix(EACH)}"

    def header(self, own: str, key: str | None) -> str:
        """Gives the header of a `Slot` in a sheet. A plain command's questions stand by themselves."""
        if key is None:
            return self.column(own)
        if own == "answers":
            return f"{self.name}.{key}" if self.name else key
        return f"{self.column(own)}.{key}"

    def flat(self, record: Record) -> Record:
        return {self.column(own): value for own, value in record.items()}

    def own(self, flat: Record) -> Record:
        """Takes its columns out of a published row, in their order there."""
        names = {self.column(own): own for own in self.own_names}
        return {names[name]: value for name, value in flat.items() if name in names}

    def published(self, names: Sequence[str]) -> dict[str, str]:
        """Finds its columns among a file's, by the task's names for them."""
        ours = names if self.name or self.kind.form == "group" else our_columns(names)
        found = self.own({name: name for name in ours})
        return found | ({"confidence": YIELDED} if not self.name and YIELDED in ours else {})

    def is_corrected(self, flat: Record) -> bool:
        """Tells whether a person set or checked its result in a published row."""
        return flat.get("corrected") is True and (not self.name or bool(self.own(original_of(flat))))

    def fields(self, own: Sequence[pa.Field]) -> list[pa.Field]:
        if not self.name:
            return list(own)
        if isinstance(self.kind, CropsKind):
            single, status = replace(self, kind=self.kind.item).fields(own), set(map(self.column, STATUS))
            return [one if one.name in status else one.with_type(pa.list_(one.type)) for one in single]
        # A main column that the task lacks is a text that its kind adds.
        first = [] if self.kind.is_prefixed else [self.kind.main]
        fields = {name: pa.field(name, pa.string()) for name in first}
        if self.kind.is_named and any(has_confidences(field.type) for field in own):
            fields["confidence"] = pa.field("confidence", pa.float64())
        fields |= {field.name: field for field in own}
        fields |= {name: pa.field(name, pa.string()) for name in STATUS}
        return [field.with_name(self.column(name)) for name, field in fields.items()]


class JobColumns:
    """The steps of one output."""

    def __init__(self, steps: Iterable[StepColumns]) -> None:
        self.steps = list(steps)
        self._is_plain = [step.name for step in self.steps] == [""]

    @classmethod
    def of(cls, settings: Mapping[str, Record]) -> "JobColumns":
        """`settings` are the recorded ones, by step."""
        return cls(
            StepColumns(name, KINDS[own["result"]], own.get("otherwise"), own, own.get("crops"))
            for name, own in settings.items()
        )

    @classmethod
    def guessed(cls, schema: pa.Schema) -> "JobColumns":
        """Tells the steps of a file without settings from its columns.

        A table that was joined by other means may have several steps without a name.
        """
        names = our_columns(schema.names)
        plain = [kind for kind in KINDS.values() if kind.main in names and not kind.is_named]
        stems = (name.removesuffix("_error") for name in schema.names if name.endswith("_error"))
        named = [name for name in stems if {name, f"{name}_{KINDS['facts'].main}"} & {*schema.names}]
        if named and all(kind.main in named for kind in plain):
            steps: list[StepColumns] = []
            for name in named:
                finders = (step.name for step in reversed(steps) if step.kind.form == "boxes")
                steps.append(_likeliest(name, schema, next(finders, None)))
            return cls(steps)
        details = {name for kind in plain for name in kind.details}
        results = [
            kind for kind in plain if kind.main not in details and kind.form not in ("vector", "group")
        ]
        groups = [
            one for one in KINDS.values() if one.form == "group" and {one.main, "score"} <= {*schema.names}
        ]
        return cls(StepColumns("", kind) for kind in results or groups[:1] or [KINDS["embedding"]])

    def box_lists(self) -> dict[str, str]:
        """Leads from each column that has an item for each box to the column of those boxes."""
        lists = {one.column("boxes"): one.column("boxes") for one in self.steps if one.kind.form == "boxes"}
        return lists | {
            step.column(own): step.crops for step in self.steps if step.crops for own in step.own_names
        }

    def check_names(self) -> None:
        owners = dict.fromkeys(_RESERVED, "every table")
        for step in self.steps if not self._is_plain else ():
            own = {*COLUMNS, *OPTIONAL_COLUMNS, *step.own_names} - {*PLACE_COLUMNS}
            names = set(map(step.column, own))
            for name in sorted(names & owners.keys()):
                raise UsageError(
                    f"The step {step.name!r} needs another name, as {owners[name]} has a column {name}."
                )
            owners |= dict.fromkeys(names, f"the step {step.name!r}")

    def fields(self, own: Mapping[str, Sequence[pa.Field]]) -> list[pa.Field]:
        """Gives the published columns from each step's own, and from those of `PLACE`."""
        steps = (field for step in self.steps if step.name in own for field in step.fields(own[step.name]))
        return [*steps, *own.get(PLACE, ())]

    def shown(self, part: Part) -> dict[str, Record]:
        """Gives each step's columns as users see them.

        A corrected step also has `corrected`, and the model's values in `original`.
        """
        shown: dict[str, Record] = {}
        for step in self.steps:
            result, record = part.results.get(step.name), {}
            if result and not result.is_skipped:
                record = step.kind.completed(result.record or {})
            elif result and step.otherwise:
                record = shown[step.otherwise]
            value = part.corrections.get(step.name)
            if isinstance(step.kind, CropsKind) and step.crops and (value or "crops" in record):
                record = step.kind.aligned({"crops": []} | record, places_of(boxes_in(shown[step.crops])))
            if value is not None:
                model = record | record.get("original", {})
                record = step.kind.corrected(record, value) | _SUCCESS
                changed = (name for name in step.kind.settable if record.get(name) != model.get(name))
                names = *value, *changed, *(STATUS if model.get("error") else ())
                original = {name: model.get(name) for name in names if name != "crops"}
                record |= {"corrected": True, "original": original}
            shown[step.name] = record
        return shown

    def with_boxes(self, part: Part, name: str, value: Record | None) -> Record | None:
        """Makes a correction of a step on crops name the boxes that it is about."""
        step = next(one for one in self.steps if one.name == name)
        if value is None or not step.crops or "crops" in value:
            return value
        shown = self.shown(replace(part, corrections=part.corrections | {name: value}))[name]
        given, before = shown[step.kind.main], shown["original"][step.kind.main]
        # A box that has no result yet, and was given none, is left to the model.
        boxes = zip(shown["crops"], given, before, strict=True)
        return {
            step.kind.main: given,
            "crops": [None if new is old is None else box for box, new, old in boxes],
        }

    def record(self, part: Part) -> Record:
        """Gives a part's columns as they are published. One that it lacks is null."""
        if self._is_plain and not part.corrections:  # as most rows are, so it is quick
            result = part.results.get("")
            return _SUCCESS | ((result and result.record) or {}) | part.place
        shown, flat, original = self.shown(part), dict(part.place), Record()
        for step in self.steps:
            own = dict(shown[step.name])
            if own.pop("corrected", False):
                original |= step.flat(own.pop("original"))
            flat |= step.flat(own)
        flat |= self._status(part, shown)
        if original:
            model = self.record(replace(part, corrections={}))
            original |= {name: model[name] for name in STATUS if model["error"] and not flat["error"]}
            flat |= {"corrected": True, "original": json_text(original)}
        return flat

    def part(self, flat: Record, number: int = 0) -> Part:
        """Takes a published row apart again. Its results have no digests."""
        original = original_of(flat)
        part = Part(number, {name: flat[name] for name in PLACE_COLUMNS if flat.get(name) is not None})
        for step in self.steps:
            record = step.own(flat | original)
            finder = next((one for one in self.steps if step.crops and one.name == step.crops), None)
            boxes = {"crops": places_of(boxes_in(finder.own(flat)))} if finder else {}
            if any(value is not None for value in record.values()):
                part.results[step.name] = StepResult(record | boxes, "")
            if set_columns := [own for own in step.own(original) if own not in STATUS]:
                part.corrections[step.name] = {own: flat.get(step.column(own)) for own in set_columns} | boxes
        if not part.results and (model := flat | original).get("error_kind"):
            part.place |= {name: model[name] for name in STATUS}
        return part

    def error_kinds(self, parts: Iterable[Part]) -> str:
        """Joins the kinds of the errors that the model left, corrected or not."""
        records = (self.record(replace(part, corrections={}) if part.corrections else part) for part in parts)
        return ",".join([record["error_kind"] for record in records if record["error_kind"]])

    def _status(self, part: Part, shown: dict[str, Record]) -> Record:
        """A row has failed if any step has. It is tried again if any step would be."""
        if "error" in part.place and not {*part.corrections, *part.results} >= shown.keys():
            return {name: part.place[name] for name in STATUS}
        failed = {name: record for name, record in shown.items() if record.get("error_kind")}
        if not failed:
            return _SUCCESS
        name, worst = max(failed.items(), key=lambda pair: pair[1]["error_kind"] in TRANSIENT_ERRORS)
        ran = [record for record in shown.values() if record]
        is_common = all(record.get("error") == worst["error"] for record in ran)
        error = worst["error"] if is_common else f"Step {name}: {worst['error']}"
        return {"error": error, "error_kind": worst["error_kind"]}


def original_of(flat: Record) -> Record:
    """Gives the model's own values of the columns that were corrected."""
    try:
        original = json.loads(flat.get("original") or "{}") if flat.get("corrected") is True else {}
    except (TypeError, ValueError):  # the manifest has columns of these names
        return {}
    return original if isinstance(original, dict) else {}


def our_columns(names: Sequence[str]) -> list[str]:
    """Leaves out the manifest's columns, which follow `error_kind`."""
    end = names.index("error_kind") + 1 if "error_kind" in names else len(names)
    return [*names[:end], *(name for name in names[end:] if name in COLUMNS)]


def _likeliest(name: str, schema: pa.Schema, finder: str | None) -> StepColumns:
    """Takes the kind that accounts for the most columns, and of those the first that suits the type.

    A step that has lists in the place of single values ran on the boxes of `finder`.
    """
    types = dict(zip(schema.names, schema.types, strict=True))
    main = types.get(name, pa.null())
    singles = (types.get(f"{name}_{own}", pa.null()) for own in ("score", "finish_reason", "width"))
    is_vectors = is_list(main) and _form_of(main.value_type) == "vector"
    crops = finder if is_vectors or any(map(is_list, singles)) else None
    form = _form_of(main.value_type if crops and is_list(main) else main)
    kinds = (kind for kind in KINDS.values() if kind.form != "group" and kind.is_prefixed != (name in types))
    kind = max(kinds, key=lambda one: (len(StepColumns(name, one).own(types)), one.form == form))
    return StepColumns(name, CropsKind(kind) if crops else kind, crops=crops)


def _form_of(type: pa.DataType) -> Form:
    if not is_list(type):
        return "text" if is_text(type) else "data"
    if pa.types.is_struct(item := type.value_type):
        return "answers"
    return "vector" if pa.types.is_floating(item) else "labels"
