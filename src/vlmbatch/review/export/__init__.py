"""Writes results in the formats that other tools read."""

import dataclasses
from contextlib import closing

from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.options.review import ExportOptions
from vlmbatch.review.export import (
    detection,
    folders,
    imagefolder,
    label_studio,
    sidecar,
    subtitles,
    table,
    xmp,
)
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.rows import confidence_of
from vlmbatch.store.reader import ResultFile

_IMAGES = ("copy", "no_remote", "moved_to")
_TEXT = ("column", "include_unfinished")
# Each format's writer, which returns what the export holds, and the options that only some formats take.
_FORMATS = {
    "sidecar": (sidecar.write, (*_IMAGES, *_TEXT, "prefix", "suffix", "extension")),
    "xmp": (xmp.write, (*_TEXT, "columns", "xmp_name", "moved_to")),
    "srt": (subtitles.write, (*_TEXT, "moved_to")),
    "imagefolder": (imagefolder.write, (*_IMAGES, "columns")),
    "coco": (detection.write_coco, (*_IMAGES, *_TEXT, "class_map")),
    "yolo": (detection.write_yolo, (*_IMAGES, "column", "class_map", "val_fraction", "seed")),
    "label-studio": (label_studio.write, (*_IMAGES, "columns")),
    "folders": (folders.write, (*_IMAGES, "column")),
    "csv": (table.write_csv, ("columns",)),
    "xlsx": (table.write_xlsx, ("columns", "workbook", "moved_to")),
}


def export_results(file: ResultFile, format: str, options: ExportOptions) -> ExportJob:
    write, accepted = _FORMATS[format]
    for field in dataclasses.fields(options):
        is_set = getattr(options, field.name) != field.default
        if is_set and field.name not in ("output", "overwrite", "encoding", "min_score", *accepted):
            raise UsageError(f"--{field.name.replace('_', '-')} does not apply to --to {format}.")
    results = ReviewResults(file, options.moved_to)
    if options.min_score is not None and _lacks_scores(results):
        raise UsageError(f"{results.path} has no scores, so --min-score cannot choose among its results.")
    job = ExportJob(results, format, options)
    try:
        with closing(job.originals):
            job.headline = write(job)
    except BrokenPipeError:
        raise
    except OSError as error:
        where = error.filename or options.output or "the export"
        raise VlmbatchError(f"Cannot write {where}: {error.strerror or describe(error)}.") from error
    return job


def _lacks_scores(results: ReviewResults) -> bool:
    """Tells whether there are results, and none of them has a score."""
    has_results = False
    for row in results.rows():
        for step in results.steps:
            if confidence_of(view := step.view(row)) is not None:
                return False
            has_results |= bool(view.get(step.kind))
    return has_results
