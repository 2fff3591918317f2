"""A result file as the report and the exports see it, whether one task, a job or a search wrote it."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vlmbatch.conditions import RowFilter
from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import extension, shown, unescaped
from vlmbatch.results.crops import EACH, CropsKind
from vlmbatch.results.kinds import KINDS, Form, Kind
from vlmbatch.results.schema import COLUMNS
from vlmbatch.results.steps import STATUS, StepColumns, our_columns
from vlmbatch.review.rows import ReviewRow, public
from vlmbatch.rows import Record, find_column
from vlmbatch.store import ResultFile

ValueReader = Callable[[Record], object]
_ROW_COLUMNS = ("id", "source", "start", "end", "frame_times", "error", "error_kind")
_NO_RESULT = dict.fromkeys(name for name in COLUMNS if name not in (*_ROW_COLUMNS, "extra"))
_MOVE_SAMPLES = 2000  # files that are looked for under --moved-to, at most 20 from a folder


@dataclass(frozen=True)
class ResultStep:
    """The columns that one task wrote. Only the steps of a `run` have a name."""

    name: str
    kind: Kind
    columns: dict[str, str]  # from that task's name for each column to its name in the file
    settings: Record
    errors: Sequence[str] = ()  # the columns that hold the errors of the job's steps

    @property
    def main(self) -> str:
        return self.kind.main

    @property
    def column(self) -> str:
        return self.columns.get(self.main, "")

    @property
    def item(self) -> Kind:
        """The kind of each box's result for a step on crops, and else its own."""
        return self.kind.item if isinstance(self.kind, CropsKind) else self.kind

    @property
    def parts(self) -> list["ResultStep"]:
        """The steps whose results it shows."""
        return [self]

    def column_of(self, own: str) -> str | None:
        """Finds one of the task's columns, also where it is a list for the crops."""
        return self.columns.get(own) or self.columns.get(EACH + own)

    def view(self, row: ReviewRow) -> ReviewRow:
        """Returns the row as if this step had run alone. `corrected` then speaks of this step's result."""
        own = {name: row.get(column) for name, column in self.columns.items()}
        view = row.with_columns(
            row | _NO_RESULT | dict.fromkeys((self.main, *self.kind.details, *STATUS)) | own
        )
        view["corrected"] = StepColumns(self.name, self.kind).is_corrected(row)
        if view["corrected"]:
            view.update(dict.fromkeys(STATUS))
        elif all(value is None for value in own.values()):
            if row.get("error") is not None and not any(row.get(name) for name in self.errors):
                view.update((name, row.get(name)) for name in STATUS)  # the input could not be opened
            else:
                view.is_skipped = bool(self.name) and self.column in row  # vectors are often not read
        return view


class ReviewResults:
    def __init__(self, file: ResultFile, moved_to: Path | None = None, where: str | None = None) -> None:
        self.file = file
        self.path = file.path
        self.schema = file.schema
        self.settings: Record = public(file.settings or {})
        found = [(step, file.columns_of(step)) for step in file.steps.steps]
        errors = [columns["error"] for step, columns in found if step.name and "error" in columns]
        self.steps = [
            ResultStep(step.name, step.kind, columns, self._settings_of(step), errors)
            for step, columns in found
        ]
        types = dict(zip(self.schema.names, self.schema.types, strict=True))
        seen = types, str(self.path), {file.doubt.name: file.doubt.holds_of_cells}, file.steps.box_lists()
        self.where = RowFilter(where, *seen) if where is not None and types else None
        self._moved = self._find_move(moved_to) if moved_to else None

    @property
    def group_column(self) -> str | None:
        """`query` for the results of `search`, and `group` for those of `duplicates`."""
        return self.steps[0].main if self.steps[0].kind.form == "group" else None

    @cached_property
    def own_columns(self) -> list[str]:
        """The columns that came from the user's manifest."""
        ours = {*_ROW_COLUMNS, *(column for step in self.steps for column in step.columns.values())}
        has_pages = self.file.settings is not None and "page" in our_columns(self.schema.names)
        if has_pages or self.settings.get("pages") or self.group_column:
            ours.add("page")
        if self.file.has_corrections:
            ours.update(("corrected", "original"))
        return [name for name in self.schema.names if name not in ours]

    def rows(self, columns: Sequence[str] | None = None, every: bool = False) -> Iterator[ReviewRow]:
        """Reads the `columns` that exist. By default, that is all but embeddings, which are large.

        Unless `every` row is wanted, it gives those that meet `where`.
        Every export and the report get their rows here, so this is where URLs lose their secrets.
        """
        if columns is None:
            embeddings = {step.column_of("embedding") for step in self.steps}
            columns = [name for name in self.schema.names if name not in embeddings]
        names = [name for name in dict.fromkeys(columns) if name in self.schema.names]
        return self.shown(
            self._chosen(names, self.where) if self.where and not every else self.file.rows(names)
        )

    def shown(self, rows: Iterable[Record]) -> Iterator[ReviewRow]:
        """Gives published rows as `rows` does, whether or not they meet `where`."""
        may_have_pages = self.file.settings is None or "page" not in self.own_columns
        for row in rows:
            source, page = row.get("source"), row.get("page")
            is_page = may_have_pages and isinstance(page, int) and _may_be_paged(source, self.settings)
            if self._moved and source and source.startswith(self._moved[0]):
                source = self._moved[1] + source.removeprefix(self._moved[0])
            shown_row = ReviewRow(public(row), source, page if is_page else None, str(row.get("id")))
            shown_row.had_secrets, shown_row.stored = shown_row != row, row
            yield shown_row

    def has_changed(self, row: ReviewRow, for_sure: bool = False) -> bool:
        """Tells whether the row's file is no longer what the model saw. Only the journal knows for sure.

        Hits and groups have no journal, and are quick to make again, so for them a newer file is enough.
        """
        if not (path := row.path) or not os.path.isfile(path):
            return False
        if (has_changed := self.file.changed_since_run(row.stored_id, row["source"], path)) is not None:
            return has_changed
        has_moved = row.location != row["source"]  # the times of a copy say nothing
        if has_moved or (for_sure and not self.group_column):
            return False
        changed = os.path.getmtime(path)
        is_in_doubt = for_sure and changed > time.time()  # a camera's clock may err
        return changed > os.path.getmtime(self.path) and not is_in_doubt

    def step(self, *forms: Form) -> ResultStep | None:
        """Returns the first step with the first of `forms` that any step has."""
        return next(
            (step for name in _columns_of(forms) for step in self.steps if name in step.columns), None
        )

    def select(self, name: str | None, forms: Sequence[Form]) -> tuple[ResultStep, ValueReader]:
        """Finds a column, a `data.FIELD` or one of `forms`. The reader takes the step's view of a row."""
        if name is None:
            wanted = _columns_of(forms)
            if (step := self.step(*forms)) is None:
                raise UsageError(
                    f"{self.path} has none of the columns {', '.join(wanted)}; name another with --column."
                )
            return step, field_reader(next(own for own in wanted if own in step.columns))
        column, fields = self.find_field(name)
        for step in self.steps:
            for key in (key for key, own in step.columns.items() if own == column):
                return step, field_reader(key, fields)
        return ResultStep(
            "", Kind(), {Kind.main: column} | {name: name for name in STATUS}, {}
        ), field_reader(Kind.main, fields)

    def truth_columns(self, asked: str | None = None) -> dict[int, str]:
        """Gives the column of true labels for each step that has one, by the step's number."""
        steps = {n: step for n, step in enumerate(self.steps) if step.kind.form in ("label", "labels")}
        named = {n: name for n, step in steps.items() if (name := step.settings.get("truth_column"))}
        found = {n: column for n, name in named.items() if (column := self.find_column(name, own_only=True))}
        if asked is None:
            column = self.find_column("input_label", True) or self.find_column("input_labels", True)
            column = None if self._is_earlier_guess(column) else column
            return found or ({min(steps): column} if steps and column else {})
        if not steps:
            raise UsageError(f"{self.path} has no labels; --truth-column needs the results of `classify`.")
        if (column := self.find_column(asked, own_only=True)) is None:
            raise UsageError(f"{self.path} has no column {asked}; it has {', '.join(self.schema.names)}.")
        if column in found.values():
            return found
        namesakes = [n for n, step in steps.items() if step.name == self.manifest_name(column)]
        return found | {min(namesakes or found or steps): column}

    def find_field(self, name: str) -> tuple[str, list[str]]:
        """Splits `data.FIELD` into its column and the fields within it. It raises if there is none."""
        if column := self.find_column(name):
            return column, []
        head, *fields = name.split(".")
        column = self.find_column(head)
        kind = self.schema.field(column).type if column else None
        for part in fields:
            kind = {field.name: field.type for field in getattr(kind, "fields", ())}.get(part)
        if column is None or kind is None:
            raise UsageError(f"{self.path} has no column {name}; it has {', '.join(self.schema.names)}.")
        return column, fields

    def find_column(self, name: str, own_only: bool = False) -> str | None:
        """Finds a column in any letter case and spacing. With `own_only`, `label` means `input_label`."""
        names = self.own_columns if own_only else self.schema.names
        return find_column(names, name) or find_column(names, f"input_{name}")

    def manifest_name(self, column: str) -> str:
        """Returns what the manifest called a column, which got `input_` if its name was one of ours."""
        name = column.removeprefix("input_")
        was_taken = name in COLUMNS or name in self.schema.names
        return name if column in self.own_columns and was_taken and name not in self.own_columns else column

    def _settings_of(self, step: StepColumns) -> Record:
        """In a file without settings, the columns may have shown whose boxes a step ran on."""
        return (public(step.settings) or self.settings) | ({"crops": step.crops} if step.crops else {})

    def _chosen(self, names: list[str], where: RowFilter) -> Iterator[Record]:
        doubt = self.file.doubt
        tested = (one for name in where.columns for one in (doubt.columns if name == doubt.name else [name]))
        for number, row in enumerate(self.file.rows(list(dict.fromkeys([*names, *tested, "id"]))), 1):
            if where.takes(row.get, f"{self.path}, row {number}"):
                yield {name: row[name] for name in names}

    def _is_earlier_guess(self, column: str | None) -> bool:
        """Where the input was a result, each `classify` before left labels and scores, which are no truth."""
        own = Counter(re.sub(r"\A(input_)+", "", name) for name in self.own_columns)
        return bool(column and own["error_kind"]) and own["label"] <= own["scores"] > 0

    def _find_move(self, folder: Path) -> tuple[str, str]:
        """Finds the folder that became `folder`: the one that accounts for the most files."""
        new = os.path.join(os.path.abspath(folder), "")
        sampled: Counter[str] = Counter()
        found: Counter[str] = Counter()
        for row in self.file.rows(["source"]) if "source" in self.schema.names else ():
            source = row["source"] or ""
            if not source.startswith("/") or sampled[os.path.dirname(source)] >= 20:
                continue
            sampled[os.path.dirname(source)] += 1
            for cut in (at + 1 for at, letter in enumerate(source) if letter == "/"):
                path = new + unescaped(source[cut:])
                found[source[:cut]] += os.path.isfile(path) or os.path.isfile(path.partition("#")[0])
            if sampled.total() >= _MOVE_SAMPLES:
                break
        if not found.total():
            raise UsageError(f"{folder} holds none of the files that {self.path} is about.")
        return found.most_common(1)[0][0], shown(new)


def field_reader(column: str, fields: Sequence[str] = ()) -> ValueReader:
    def read(row: Record) -> object:
        value = row.get(column)
        for field in fields:
            value = value and value.get(field)
        return value

    return read


def _columns_of(forms: Sequence[Form]) -> list[str]:
    return [kind.main for form in forms for kind in KINDS.values() if kind.form == form]


def _may_be_paged(source: str | None, settings: Record) -> bool:
    return bool(settings.get("pages")) or extension(source or "") in ("pdf", "tif", "tiff")
