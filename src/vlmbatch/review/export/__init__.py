"""Writes results in the formats that other tools read."""

from contextlib import closing
from dataclasses import replace

from vlmbatch.errors import UsageError, VlmbatchError, option_name
from vlmbatch.options.review import ExportOptions
from vlmbatch.review.export import (
    crops,
    detection,
    folders,
    imagefolder,
    label_studio,
    sidecar,
    subtitles,
    table,
    xmp,
)
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.job import ExportJob, val_fraction
from vlmbatch.review.export.log import LOG_NAME
from vlmbatch.review.export.names import apple_library
from vlmbatch.review.results import ReviewResults
from vlmbatch.review.writing import cannot_write
from vlmbatch.store.reader import ResultFile

_IMAGES = ("output", "copy", "no_remote", "moved_to")
_TEXT = ("column", "include_unfinished")
_SPLIT = ("val_fraction", "seed")
_BOXES = (*_IMAGES, *_TEXT, *_SPLIT, "class_map", "encoding")
# Each format's writer, which returns what the export holds, and the options that only some formats take.
_FORMATS = {
    "sidecar": (sidecar.write, (*_IMAGES, *_TEXT, "template", "prefix", "suffix", "extension")),
    "xmp": (xmp.write, (*_TEXT, "template", "columns", "xmp_name", "moved_to")),
    "srt": (subtitles.write, (*_TEXT, "output", "moved_to")),
    "imagefolder": (imagefolder.write, (*_IMAGES, *_SPLIT, "columns", "include_unfinished")),
    "coco": (detection.write_coco, _BOXES),
    "yolo": (detection.write_yolo, _BOXES),
    "label-studio": (label_studio.write, (*_IMAGES, "columns")),
    "folders": (folders.write, (*_IMAGES, *_SPLIT, "column")),
    "crops": (
        crops.write,
        ("output", "no_remote", "moved_to", *_TEXT, *_SPLIT, "prefix", "suffix", "extension"),
    ),
    "csv": (table.write_csv, ("output", "columns")),
    "xlsx": (table.write_xlsx, ("output", "columns", "workbook", "moved_to")),
}


def export_results(file: ResultFile, format: str, options: ExportOptions) -> ExportJob:
    if format not in _FORMATS:
        raise UsageError(f"{option_name('to')} must be one of {', '.join(_FORMATS)}, not {format!r}.")
    if str(options.output) == "-":
        if format != "csv":
            raise UsageError(f"--to {format} cannot go to stdout; name a path with -o.")
        options = replace(options, output=None)
    _check_options(format, options)
    if options.output and (library := apple_library(options.output)):
        raise UsageError(f"{options.output} is inside {library}, which only Photos may change.")
    has_rows = next(file.rows(["id"]), None) is not None
    results = ReviewResults(file, options.moved_to if has_rows else None, options.where)
    has_rows = has_rows and next(results.rows(["id"]), None) is not None
    job = ExportJob(results, format, options)
    try:
        with closing(job.originals):
            if has_rows or (format in ("csv", "xlsx") and file.schema.names):  # a table still has its header
                job.check_scores(job.results.steps)
                job.headline = _FORMATS[format][0](job)
            elif options.overwrite and (job.output / LOG_NAME).is_file():
                with ExportFolder(job, job.output):
                    pass  # which removes the earlier rows' files
    except BrokenPipeError:
        raise
    except OSError as error:
        if format == "csv" and options.output is None:
            raise VlmbatchError(f"Cannot write to stdout: {error.strerror}.") from error
        raise cannot_write(error.filename or options.output or job.output, error) from error
    return job


def _check_options(format: str, options: ExportOptions) -> None:
    """Refuses each option that would do nothing, with the reason."""
    if format == "xmp":
        options.refuse_unused("output", why="on --to xmp, as photo managers look beside each original")
    accepted = ("overwrite", "min_score", "where", *_FORMATS[format][1])
    others = (one.name for one in options.declared() if one.name not in accepted)
    options.refuse_unused(*others, why=f"on --to {format}")
    if format == "sidecar":
        options.refuse_without("output", "copy", "no_remote")
    if format == "csv":
        options.refuse_without("output", "overwrite")
    if format == "srt" and options.output:
        options.refuse_unused("moved_to", why="with --output, as no video is looked for")
    options.refuse_both("template", "column")
    options.refuse_without("class_map", "encoding")
    if not val_fraction(format, options):
        options.refuse_unused("seed", why="without a --val-fraction above 0")
    if not 0 <= (options.val_fraction or 0) < 1:
        raise UsageError("--val-fraction must be at least 0 and below 1.")
    for name in options.given("column", "columns"):
        if not getattr(options, name).strip(", "):
            raise UsageError(f"{option_name(name)} names no column.")
