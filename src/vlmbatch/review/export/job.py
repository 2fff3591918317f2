"""One export: its options, and a count of the rows that it skipped or could not write."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vlmbatch.correct.shown import SheetNotes
from vlmbatch.errors import RowError, UsageError
from vlmbatch.options.review import ExportOptions
from vlmbatch.results.kinds import Form
from vlmbatch.results.terminal import counted, printable
from vlmbatch.review.export.template import TemplateStep
from vlmbatch.review.export.vouched import drop_crops, drop_weak, unfinished
from vlmbatch.review.originals import Originals
from vlmbatch.review.results import ResultStep, ReviewResults, ValueReader, field_reader
from vlmbatch.review.rows import ReviewRow, texts_of

_MAX_EXAMPLES = 3
_FOR_TRAINING = ("sidecar", "imagefolder", "coco", "yolo", "crops")
_WITH_URLS = ("imagefolder", "coco", "label-studio", "csv")
_CONTROL = re.compile(r"(?!\s)[\x00-\x1f\x7f-\x9f]")
_Spared = Callable[[ResultStep, ReviewRow], bool] | None


class ExportedColumn(NamedTuple):
    """A column or a field to export. `read` takes the step's view of a row."""

    step: ResultStep
    read: ValueReader

    @property
    def is_print(self) -> bool:
        """Text that was read in a picture has lines that matter, and a page may have none."""
        return self.step.main == "text"


def val_fraction(format: str, options: ExportOptions) -> float:
    return 0.2 if format == "yolo" and options.val_fraction is None else options.val_fraction or 0


class ExportJob:
    def __init__(self, results: ReviewResults, format: str, options: ExportOptions) -> None:
        self.results = results
        self.format = format
        self.options = options
        self.val_fraction = val_fraction(format, options)
        self.is_for_training = format in _FOR_TRAINING or bool(options.val_fraction)
        self.originals = Originals(results, options.no_remote)
        self.output = options.output or results.path.with_name(f"{results.path.stem}-{format}")
        self.columns = [name.strip() for name in (options.columns or "").split(",") if name.strip()]
        self.sheet_notes = SheetNotes(results.file)
        self.headline = ""
        self.ids: set[str] = set()  # of the rows that were read
        self.failed_ids: set[str] = set()  # of the rows whose files could not be read or written
        self.exported = 0  # rows or files that are in the export, whenever they were written
        self.unchanged = 0  # files that were up to date
        self.written = 0  # files that were added or updated
        self._missing = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], list[str]] = defaultdict(list)

    @property
    def failures(self) -> bool:
        """Whether a row could not be exported, or there were rows and none was of use."""
        is_unjudged = self.results.where and self.results.where.failed
        return bool(self.failed_ids or is_unjudged or (self.ids and not self.exported))

    def select(self, *forms: Form) -> ExportedColumn:
        """Finds what --template or --column names, or else the first result of the first of `forms`."""
        if self.options.template is not None:
            step = TemplateStep.of(self.options.template, self.results)
            return ExportedColumn(step, field_reader(step.main))
        return ExportedColumn(*self.results.select(self.options.column, forms))

    def rows(
        self, steps: Sequence[ResultStep], columns: Sequence[str] | None = None, is_spared: _Spared = None
    ) -> Iterator[ReviewRow]:
        """Reads the rows without what `steps` scored below --min-score, and skips those left empty."""
        self.check_scores(steps := [part for step in steps for part in step.parts])
        return self._rows(steps, columns, is_spared)

    def _rows(
        self, steps: Sequence[ResultStep], columns: Sequence[str] | None, is_spared: _Spared
    ) -> Iterator[ReviewRow]:
        for row in self.results.rows(columns):
            self.ids.add(str(row["id"]))
            if row.had_secrets and self.format in _WITH_URLS:
                self.note("Shortened URLs in", "they hold a password or signature", row.name)
            if self._is_too_weak(row, steps, is_spared):
                self.skip("the score is below --min-score", row.name)
            else:
                yield row

    def _is_too_weak(self, row: ReviewRow, steps: Sequence[ResultStep], is_spared: _Spared) -> bool:
        if (min_score := self.options.min_score) is None:
            return False
        asked, before = (step for step in steps if not step.view(row).is_skipped), row.with_columns(row)
        emptied = [
            not (is_spared and is_spared(step, row)) and drop_weak(row, step, min_score) for step in asked
        ]
        drop_crops(row, before, self.results.steps)
        return bool(emptied) and all(emptied)

    def check_scores(self, steps: Sequence[ResultStep]) -> None:
        """Refuses --min-score if the steps have results, and none of them has a score."""
        has_results = False
        for row in self.results.rows() if self.options.min_score is not None else ():
            for step in steps:
                if step.kind.confidence(view := step.view(row)) is not None:
                    return
                has_results |= bool(view.get(step.main))
        if has_results:
            names = " or ".join(step.column for step in steps)
            raise UsageError(f"{self.results.path} has no scores for {names}, so --min-score cannot choose.")

    def succeeded(self, step: ResultStep) -> Iterator[ReviewRow]:
        """Yields the step's view of each row in which it succeeded, and counts the others."""
        return filter(self.has_succeeded, map(step.view, self.rows([step])))

    def has_succeeded(self, *views: ReviewRow) -> bool:
        """Tells whether any step of a row succeeded, and counts the row if none did."""
        asked = [view for view in views if not view.is_skipped]
        if all(view["error"] is not None for view in asked):
            reason = "the row failed in the run" if asked else "the step's `when` left the row out"
            self.skip(reason, views[0].name)
            return False
        if self.results.has_changed(views[0]):
            if self.results.has_changed(views[0], for_sure=True):
                self.skip("the file changed after the run (run it again)", views[0].name)
                return False
            self.note("Results may be out of date for", "the file changed after the run", views[0].name)
        return True

    def is_finished(self, step: ResultStep, view: ReviewRow) -> bool:
        """Tells whether the model ended its text, or else it is wanted anyway. Counts the row if not."""
        if unfinished(step, view) and not self.options.include_unfinished:
            self.skip("the text was cut off or looped (--include-unfinished keeps it)", view.name)
            return False
        return True

    def text_of(self, view: ReviewRow, chosen: ExportedColumn, keep_lines: bool = False) -> str:
        """Returns the row's text, on one line by default. A row with none that is fit to use is counted."""
        if not self.is_finished(chosen.step, view):
            return ""
        if isinstance(value := chosen.read(view), RowError):
            self.fail(view, value)
            return ""
        text = _CONTROL.sub("", ", ".join(texts_of(value)))
        if not (text := text.strip() if keep_lines else " ".join(text.split())):
            self.skip("the row has no text", view.name)
        return text

    def note(self, verb: str, reason: str, example: str, count: int = 1) -> None:
        self._counts[verb, reason] += count
        if len(examples := self._examples[verb, reason]) <= _MAX_EXAMPLES and example not in examples:
            examples.append(str(example) if len(examples) < _MAX_EXAMPLES else "...")

    def skip(self, reason: str, example: str, count: int = 1) -> None:
        self.note("Skipped", reason, example, count)

    def keep(self, name: str, reason: str = "the file was edited by hand") -> None:
        self.note("Kept", f"{reason} (--overwrite replaces it)", name)

    def fail(self, row: ReviewRow, cause: object) -> None:
        self.failed_ids.add(str(row["id"]))
        self.note("Could not export", "of errors", f"{row.name} ({cause})")
        self._missing += bool(row.path) and not os.path.exists(row.path or "")

    def lines(self) -> Iterator[str]:
        verbs = {verb for verb, _ in self._counts}
        if not self.ids and self.results.where:
            yield f"No row of {self.results.path} meets --where, so none was exported."
        elif not self.ids:
            yield f"{self.results.path} has no rows, as when a search finds nothing, so none was exported."
        elif not self.exported:
            yield f"Nothing was exported: no row of {self.results.path} can be used for {self.format}."
        elif not (self.unchanged or verbs & {"Kept", "Left out", "Removed"}):
            yield f"Wrote {self.headline}."
        elif "Kept" in verbs:  # an edited table may lack rows, so the headline would say too much
            yield f"Added or updated {counted(self.written, 'file')}; {self.unchanged:,} needed no change."
        elif self.written or verbs & {"Removed", "Copied"}:
            yield f"Added or updated {counted(self.written, 'file')}. The export has {self.headline}."
        else:
            yield f"The export is up to date: {self.headline}."
        for (verb, reason), count in self._counts.items():
            yield f"{verb} {count:,} because {reason}: {printable('; '.join(self._examples[verb, reason]))}"
        if self._missing and not self.options.moved_to:
            yield "If the files have moved, name their new folder with --moved-to."
