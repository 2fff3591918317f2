"""Reads labelled examples: a folder with a subfolder for each label, a manifest, or a corrected result."""

import hashlib
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs import open_inputs
from vlmbatch.inputs.names import extension, kind_of
from vlmbatch.media import MediaLoader
from vlmbatch.media.decoded import Span
from vlmbatch.models.prompter import PreparedMedia, Preprocessor
from vlmbatch.options import InputOptions
from vlmbatch.results.steps import StepColumns, original_of
from vlmbatch.rows import Media, Row, find_column
from vlmbatch.store import ResultFile, open_results
from vlmbatch.tasks.accuracy import label_names


@dataclass(frozen=True)
class Example:
    row: Row
    labels: dict[str, str]  # the names, by the form in which they are compared
    span: Span | None = None
    page: int | None = None
    is_checked: bool = True  # False for a model's own label

    def preprocess(self, loader: MediaLoader, model: Preprocessor) -> list[PreparedMedia]:
        if self.row.error:
            raise self.row.error
        decoded = (loader.load(one, model.min_size, self.span, self.page) for one in self.row.media)
        return list(map(model.preprocess, decoded))

    def digest(self) -> str:
        """Identifies its media by content, so that examples may be moved or renamed."""
        digest = hashlib.sha256(ascii((self.span, self.page)).encode())
        for media in self.row.media:
            try:
                with open(media.location or "", "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except (OSError, ValueError):  # it is inline, remote or missing
                digest.update(ascii(self.row.stamp or media.location).encode())
        return digest.hexdigest()


def read_examples(path: Path, multi_label: bool, encoding: str | None) -> dict[str, Example]:
    """Gives the examples by their digests. Their order is that of the digests, and so as good as random."""
    name = None
    if not path.exists() and "#" in path.name:
        file, _, name = str(path).rpartition("#")
        path = Path(file)
    if not path.exists():
        raise UsageError(f"The examples {path} do not exist.")
    results = _as_results(path)
    step = _label_step(path, results, name)
    examples: dict[str, Example] = {}
    for example in (
        _from_results(results, step, multi_label)
        if results and step
        else _from_inputs(path, multi_label, encoding)
    ):
        # A photo that is given twice counts once, with all of its labels.
        examples.setdefault(example.digest(), example).labels.update(example.labels)
    if not any(example.labels for example in examples.values()):
        if results and step and step.name and results.has_corrections:
            raise UsageError(f"{path} has no row with a corrected label in the step {step.name}.")
        raise UsageError(
            f"{path} has no labelled examples; give a folder with a subfolder for each label, "
            "or a manifest or corrected result with a `label` column."
        )
    return dict(sorted(examples.items()))


def _as_results(path: Path) -> ResultFile | None:
    if extension(path.name) in ("jsonl", "parquet"):
        with suppress(VlmbatchError):  # then it is read as a manifest, which names any fault
            results = open_results(path)
            return results if {"source", "error_kind"} <= set(results.schema.names) else None
    return None


def _label_step(path: Path, results: ResultFile | None, name: str | None) -> StepColumns | None:
    """Finds the step that is named, or else the only one that gave labels or had them corrected."""
    steps = [one for one in results.steps.steps if one.kind.form in ("label", "labels")] if results else []
    if name is not None and not (steps := [one for one in steps if one.name == name]):
        raise UsageError(f"{path} is no result with a classify step named {name!r}.")
    if results and len(steps) > 1 and results.has_corrections:
        rows = results.rows(["corrected", "original"])
        corrected = {one.name for row in rows for one in steps if one.is_corrected(row)}
        steps = [one for one in steps if one.name in corrected] or steps
    if len(steps) > 1:
        raise UsageError(
            f"{path} has the labels of several steps: {', '.join(one.name for one in steps)}. "
            f"Name the one to learn from, as in {shlex.quote(f'{path}#{steps[0].name}')}."
        )
    return steps[0] if steps else None


def _from_results(results: ResultFile, step: StepColumns, multi_label: bool) -> Iterator[Example]:
    """Of a result with corrections, only the rows in which a person has checked the step count."""
    is_corrected = results.has_corrections
    for record in results.rows():
        own, changed = step.own(record), step.own(original_of(record))
        is_list_outdated = "label" in changed and "labels" not in changed
        has_list = multi_label and own.get("labels") is not None and not is_list_outdated
        labels = label_names(own.get("labels" if has_list else "label"), multi_label)
        if (
            (labels or has_list)
            and (source := record["source"])
            and (step.is_corrected(record) or not is_corrected)
        ):
            span = None if record.get("end") is None else (record["start"], record["end"])
            media = Media("video" if span else kind_of(extension(source), "image"), source)
            page = record.get("page") if isinstance(record.get("page"), int) else None
            yield Example(Row(str(record["id"]), source, (media,), record), labels, span, page, is_corrected)


def _from_inputs(path: Path, multi_label: bool, encoding: str | None) -> Iterator[Example]:
    with open_inputs([str(path)], InputOptions(media="all", encoding=encoding)) as dataset:
        names = dataset.schema.names
        column = find_column(names, "label") or find_column(names, "labels")
        for row in dataset:
            if column:
                labels = label_names(row.cell(column), multi_label)
            else:
                folders = Path(os.path.relpath(row.source or path, path)).parts[:-1]
                labels = label_names(list(folders[:1]), False) if path.is_dir() else {}
            # Under --multi-label, a row with an empty cell is an example of having none of the labels.
            if labels or (multi_label and column):
                yield Example(row, labels)
