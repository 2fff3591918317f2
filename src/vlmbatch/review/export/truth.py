"""The label that a training set gives a row: a person's where there is one, and else the model's."""

from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.results import ResultStep
from vlmbatch.review.rows import ReviewRow, texts_of
from vlmbatch.tasks.accuracy import label_key, label_names
from vlmbatch.tasks.templates import cell_items


class TrueLabels:
    """The manifest's `column` of true labels, for the guesses of `step`."""

    def __init__(self, job: ExportJob, step: ResultStep, column: str) -> None:
        self._job = job
        self.step, self.column = step, column
        self._is_multi_label = step.kind.form == "labels"
        self._spellings: dict[str, object] = {}  # so that `Golf_Ball` and our `golf ball` are one class
        offered = set(map(label_key, texts_of(step.settings.get("labels"))))
        for row in job.results.rows([column, step.column, step.columns.get("scores", "")]):
            cell, view = row[column], step.view(row)
            for key, name in label_names(cell, self._is_multi_label).items():
                self._spellings.setdefault(key, cell if isinstance(cell, int | float) else name)
            offered.update(map(label_key, texts_of(view[step.main]) + texts_of(view["scores"])))
        self.is_empty = not self._spellings
        # A column with none of the labels is about something else, so no guess can fill its gaps.
        self.fits = not offered.isdisjoint(self._spellings)
        self._is_text = all(isinstance(each, str) for each in self._spellings.values())

    def replaces(self, step: ResultStep, row: ReviewRow) -> bool:
        """Tells whether the manifest's label stands in for the step's result, so that its score is moot."""
        return step is self.step and self._has(row) and not (self.fits and step.view(row)["corrected"])

    def _has(self, row: ReviewRow) -> bool:
        cell = row[self.column]
        says_none = self._is_multi_label and cell is not None and cell != "" and cell_items(cell) == []
        return says_none or bool(label_names(cell, self._is_multi_label))

    def of(self, row: ReviewRow) -> object:
        """A correction is a person's latest word, so it comes before the manifest's."""
        if not self.fits:
            return row[self.column]
        view = self.step.view(row)
        names = guessed = label_names(view[self.step.main], False)
        if not view["corrected"] and self._has(row):
            names = label_names(row[self.column], self._is_multi_label)
        elif view[self.step.main] is None:
            return None
        elif not view["corrected"]:
            self._job.note("Used the model's label for", f"{self.column} is empty", row.name)
        keys = names if self._is_multi_label else sorted(names, key=lambda key: key not in guessed)
        labels = [self._spellings.get(key, names[key] if self._is_text else None) for key in keys]
        return labels if self._is_multi_label else next(iter(labels), None)


def true_labels(job: ExportJob) -> list[TrueLabels]:
    """Gives those of each step that has any."""
    steps, columns = job.results.steps, job.results.truth_columns()
    found = (TrueLabels(job, steps[number], column) for number, column in columns.items())
    return [labels for labels in found if not labels.is_empty]
