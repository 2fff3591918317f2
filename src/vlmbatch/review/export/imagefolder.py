"""Images with a metadata.jsonl, for `datasets.load_dataset("imagefolder", data_dir=...)`."""

import re
import shutil
import tempfile
from collections.abc import Iterator

from vlmbatch.results.terminal import counted
from vlmbatch.results.values import json_line
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.images import TrainingImage, images_of, place_images
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.rows import ReviewRow

_METADATA = "metadata.jsonl"
_LEFT_OUT = ("error", "error_kind", "raw", "logprobs")
# `datasets` takes these words in a path for splits, and then finds no metadata. It is case-sensitive.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(train(ing)?|valid(ation)?|dev|val|test(ing)?|eval(uation)?)(?![^-._ 0-9/])"
)
_TYPED_BYTES = 8 << 20  # `datasets` fixes the columns' types from the first 10 MB


def write(job: ExportJob) -> str:
    results, root = job.results, job.output
    chosen = [results.find_field(name)[0] for name in job.columns]
    names = _column_names(chosen or [name for name in results.schema.names if not _is_left_out(name, job)])
    step = results.step("boxes")
    images = (image for row in _rows(job) for image in images_of(row, step.column if step else None))
    written = 0
    filled: set[tuple[str, ...]] = set()
    with (
        ExportFolder(job, root, _METADATA) as folder,
        folder.create(_METADATA) as file,
        tempfile.TemporaryFile(dir=root) as rest,
    ):
        for image in place_images(job, folder, images, _stem, reads_exif=True):
            row = image.row | ({step.column: image.boxes} if step else {})
            record = {"file_name": image.path} | {new: row.get(old) for old, new in names.items()}
            # A late row that is the first to fill a column moves up to where its type is seen.
            paths = set(_filled(record))
            is_early = file.tell() < _TYPED_BYTES or not paths <= filled
            filled |= paths
            (file if is_early else rest).write(json_line(record))
            written += 1
        rest.seek(0)
        shutil.copyfileobj(rest, file)
    return f"{counted(written, 'image')} and {_METADATA} in {root}"


def _rows(job: ExportJob) -> Iterator[ReviewRow]:
    steps = job.results.steps
    rows = job.rows(steps, job.results.schema.names)
    return (row for row in rows if job.has_succeeded(*(step.view(row) for step in steps)))


def _is_left_out(column: str, job: ExportJob) -> bool:
    of_steps = (step.columns.get(name) for step in job.results.steps for name in _LEFT_OUT)
    return column in ("source", "error", "error_kind", *of_steps)


def _stem(image: TrainingImage) -> str:
    return _SPLIT_WORD.sub(lambda match: match[0].capitalize(), image.stem())


def _column_names(columns: list[str]) -> dict[str, str]:
    """`datasets` would open the cells of a `file_name` or `x_file_name` column, and fill `image` itself."""
    names = {}
    for column in columns:
        name = re.sub(r"(^|_)file_(names?)$", r"\1file\2", column)
        while name == "image" or (name != column and name in columns):
            name = f"input_{name}"
        names[column] = name
    return names


def _filled(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _filled(item, (*path, key))
    elif isinstance(value, list):
        for item in value if value and not isinstance(value[0], float) else value[:1]:
            yield from _filled(item, (*path, ""))
    if value is not None:
        yield path
