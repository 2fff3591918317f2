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

_METADATA = "metadata.jsonl"
_LEFT_OUT = ("source", "error", "error_kind", "raw", "logprobs")
# `datasets` takes these words in a path for splits, and then finds no metadata. It is case-sensitive.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(train(ing)?|valid(ation)?|dev|val|test(ing)?|eval(uation)?)(?![^-._ 0-9/])"
)
_TYPED_BYTES = 8 << 20  # `datasets` fixes the columns' types from the first 10 MB


def write(job: ExportJob) -> str:
    results, root = job.results, job.output
    names = _column_names(results.schema.names)
    images = (image for row in job.succeeded(results.rows()) for image in images_of(row))
    written = 0
    filled: set[tuple[str, ...]] = set()
    with (
        ExportFolder(root, job, _METADATA) as folder,
        folder.create(_METADATA) as file,
        tempfile.TemporaryFile(dir=root) as rest,
    ):
        for image in place_images(job, folder, images, _stem, reads_exif=True):
            row = image.row | {"boxes": image.boxes}
            record = {"file_name": image.path} | {new: row.get(old) for old, new in names.items()}
            # A late row that is the first to fill a column moves up to where its type is seen.
            paths = set(_filled(record))
            is_early = file.tell() < _TYPED_BYTES or not paths <= filled
            filled |= paths
            (file if is_early else rest).write(json_line(record))
            written += 1
        rest.seek(0)
        shutil.copyfileobj(rest, file)
    return f"Wrote {counted(written, 'image')} and {_METADATA} to {root}."


def _stem(image: TrainingImage) -> str:
    return _SPLIT_WORD.sub(lambda match: match[0].capitalize(), image.stem())


def _column_names(columns: list[str]) -> dict[str, str]:
    """`datasets` would open the cells of a `file_name` or `x_file_name` column, and fill `image` itself."""
    names = {}
    for column in columns:
        name = re.sub(r"(^|_)file_(names?)$", r"\1file\2", column)
        while name == "image" or (name != column and name in columns):
            name = f"input_{name}"
        if column not in _LEFT_OUT:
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
