"""Images with a metadata.jsonl, for `datasets.load_dataset("imagefolder", data_dir=...)`."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from vlmbatch.results.values import json_line
from vlmbatch.review.export.folder import Folder, default_folder
from vlmbatch.review.export.images import Shot, place_images, shots_of
from vlmbatch.review.export.job import ExportOptions, Summary, counted
from vlmbatch.review.export.originals import Originals
from vlmbatch.store.reader import ResultFile

_METADATA = "metadata.jsonl"
_LEFT_OUT = ("source", "error", "error_kind", "raw", "logprobs")
# `datasets` takes these words in a path for splits, and then finds no metadata. It minds their case.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(train(ing)?|valid(ation)?|dev|val|test(ing)?|eval(uation)?)(?![^-._ 0-9/])"
)
_TYPED_BYTES = 8 << 20  # `datasets` fixes the columns' types from the first 10 MB


def export(results: ResultFile, options: ExportOptions, summary: Summary) -> None:
    root = options.output or default_folder(results, "imagefolder")
    names = _column_names(results.schema.names)
    shots = (shot for row in summary.succeeded(results.rows()) for shot in shots_of(row))
    written = 0
    filled: set[tuple[str, ...]] = set()
    with (
        Folder(root, results, options, _METADATA) as folder,
        Originals(results, options.no_remote) as originals,
        folder.create(_METADATA) as file,
        tempfile.TemporaryFile(dir=root) as rest,
    ):
        for image in place_images(shots, _stem, folder, originals, summary, reads_exif=True):
            row = image.shot.row | {"boxes": image.shot.boxes}
            record = {"file_name": image.path} | {new: row.get(old) for old, new in names.items()}
            # A late row that is the first to fill a column moves up to where its type is seen.
            paths = set(_filled(record))
            is_early = file.tell() < _TYPED_BYTES or not paths <= filled
            filled |= paths
            (file if is_early else rest).write(json_line(record))
            written += 1
        rest.seek(0)
        shutil.copyfileobj(rest, file)
    summary.headline = f"Wrote {counted(written, 'image')} and {_METADATA} to {root}."


def _stem(shot: Shot) -> str:
    return _SPLIT_WORD.sub(lambda match: match[0].capitalize(), shot.stem())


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


def _filled(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _filled(item, (*path, key))
    elif isinstance(value, list):
        for item in value if value and not isinstance(value[0], float) else value[:1]:
            yield from _filled(item, (*path, ""))
    if value is not None:
        yield path
