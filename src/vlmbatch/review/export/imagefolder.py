"""Images with a metadata.jsonl, for `datasets.load_dataset("imagefolder", data_dir=...)`."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from vlmbatch.results.terminal import counted
from vlmbatch.results.values import json_line
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.images import TrainingImage, images_of, one_class_each, place_images
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.splits import file_of, held_out
from vlmbatch.review.export.truth import TrueLabels, true_labels
from vlmbatch.review.results import ResultStep, ValueReader, field_reader
from vlmbatch.review.rows import ReviewRow
from vlmbatch.rows import Record

_JSONL, _PARQUET = "metadata.jsonl", "metadata.parquet"
_TRAIN, _VALIDATION = "train/", "validation/"
_LEFT_OUT = ("error", "error_kind", "raw", "logprobs")
# `datasets` takes these words in a path for splits, and then finds no metadata. It is case-sensitive.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(train(ing)?|valid(ation)?|dev|val|test(ing)?|eval(uation)?)(?![^-._ 0-9/])"
)
_TYPED_BYTES = 8 << 20  # `datasets` fixes the columns' types from the first 10 MB


class _Metadata:
    """The lines of one split. A late row that is the first to fill a column moves up to where it is seen."""

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._early = io.BytesIO()
        self._rest = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._filled: set[tuple[str, ...]] = set()
        self.count = 0

    def add(self, record: Record) -> None:
        paths = set(_filled(record))
        is_early = self._early.tell() < _TYPED_BYTES or not paths <= self._filled
        self._filled |= paths
        (self._early if is_early else self._rest).write(json_line(record))
        self.count += 1

    def schema(self) -> pa.Schema:
        return _parsed(self._early.getvalue()).schema

    def save(self, file: IO[bytes]) -> None:
        file.write(self._early.getvalue())
        self._rest.seek(0)
        shutil.copyfileobj(self._rest, file)


def write(job: ExportJob) -> str:
    results, root = job.results, job.output
    truths = true_labels(job)
    columns, step = _columns(job, truths), results.step("boxes")
    rows = _rows(job, truths)
    is_job = len(results.steps) > 1  # whose row is of use though a step failed
    usable = (row for row in results.rows(["id", "source", "error"]) if is_job or row.get("error") is None)
    validation = held_out(job, ((row, ()) for row in usable))
    parts = (_TRAIN, _VALIDATION) if job.val_fraction else ("",)

    def stem(image: TrainingImage) -> str:
        part = parts[file_of(image.row) in validation]
        return part + _SPLIT_WORD.sub(lambda match: match[0].capitalize(), image.stem())

    images = (image for row in rows for image in images_of(row, row[step.column] if step else None))
    with ExportFolder(job, root, *(part + _JSONL for part in parts)) as folder, ExitStack() as stack:
        folder.make_folders(*(part.rstrip("/") for part in parts if part))
        metadata = {part: _Metadata(stack, root) for part in parts}
        for image in place_images(job, folder, images, stem, reads_exif=True):
            row = image.row.with_columns(image.row)
            if step and row[step.column] is not None:  # no boxes would say that it shows nothing
                row[step.column] = one_class_each(job, image)
            part = next((part for part in parts if image.path.startswith(part)), parts[0])
            record = {"file_name": os.path.relpath(image.path, part or ".")}
            metadata[part].add(record | {name: read(row) for name, read in columns.items()})
        name = _save(folder, {part: each for part, each in metadata.items() if each.count or not part})
    counts = [each.count for each in metadata.values()]
    shares = " ({:,} train, {:,} validation)".format(*counts) if job.val_fraction else ""
    return f"{counted(sum(counts), 'image')}{shares} and {name} in {root}"


def _save(folder: ExportFolder, metadata: dict[str, _Metadata]) -> str:
    """`datasets` refuses splits whose types differ, as when a column is empty in one. Parquet states them."""
    is_alike = len(metadata) < 2 or len({each.schema() for each in metadata.values()}) == 1
    name, lines, start = _JSONL if is_alike else _PARQUET, io.BytesIO(), 0
    for each in () if is_alike else metadata.values():
        each.save(lines)
    table = None if is_alike else _parsed(lines.getvalue())
    for part, each in metadata.items():
        with folder.create(part + name) as file:
            if table is None:
                each.save(file)
            else:
                pq.write_table(table.slice(start, each.count), file)
        start += each.count
    known = {part + each for part in ("", _TRAIN, _VALIDATION) for each in (_JSONL, _PARQUET)}
    folder.retire(*known - {part + name for part in metadata})
    return name


def _parsed(lines: bytes) -> pa.Table:
    options = pyarrow.json.ReadOptions(block_size=4 * _TYPED_BYTES)
    return pyarrow.json.read_json(pa.BufferReader(lines), options)


def _rows(job: ExportJob, truths: list[TrueLabels]) -> Iterator[ReviewRow]:
    steps = job.results.steps

    def is_usable(row: ReviewRow) -> bool:
        views = [step.view(row) for step in steps]
        return job.has_succeeded(*views) and all(map(job.is_finished, steps, views))

    def has_truth(step: ResultStep, row: ReviewRow) -> bool:
        return any(truth.replaces(step, row) for truth in truths)

    return filter(is_usable, job.rows(steps, job.results.schema.names, has_truth))


def _columns(job: ExportJob, truths: list[TrueLabels]) -> dict[str, ValueReader]:
    """Returns the reader of each column. Where there are true labels, ours become `result_label`."""
    results = job.results
    names = [name for name in results.schema.names if not _is_left_out(name, job)]
    readers = {name: field_reader(name) for name in names}
    for truth in truths:
        for name in filter(None, map(truth.step.columns.get, ("label", "labels"))):
            readers[f"result_{name}"] = readers.pop(name)
    for name in [truth.column for truth in truths] or ("input_label", "input_labels"):
        if name in readers and (own := results.manifest_name(name)) not in readers:
            readers[own] = readers.pop(name)
    readers |= {truth.step.column: truth.of for truth in truths}  # type: ignore[misc]
    chosen: dict[str, ValueReader] = {}
    for name in job.columns:
        column, fields = (name, []) if name in readers else results.find_field(name)
        is_whole = column in readers and not fields
        chosen[".".join((column, *fields))] = readers[column] if is_whole else field_reader(column, fields)
    readers = chosen or readers
    return {_loadable(name, readers): read for name, read in readers.items()}


def _is_left_out(column: str, job: ExportJob) -> bool:
    of_steps = (step.columns.get(name) for step in job.results.steps for name in _LEFT_OUT)
    return column in ("source", "error", "error_kind", *of_steps)


def _loadable(column: str, columns: Record) -> str:
    """`datasets` would open the cells of a `file_name` or `x_file_name` column, and fill `image` itself."""
    name = re.sub(r"(^|_)file_(names?)$", r"\1file\2", column)
    while name == "image" or (name != column and name in columns):
        name = f"input_{name}"
    return name


def _filled(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _filled(item, (*path, key))
    elif isinstance(value, list):
        for item in value if value and not isinstance(value[0], float) else value[:1]:
            yield from _filled(item, (*path, ""))
    if value is not None:
        yield path
