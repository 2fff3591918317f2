"""Writes results in the formats that other tools read."""

import dataclasses
from contextlib import closing

from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.review.export import detection, folders, imagefolder, sidecar, table
from vlmbatch.review.export.job import ExportJob, ExportOptions
from vlmbatch.store.reader import ResultFile

_IMAGES = ("copy", "no_remote")
# Each format's writer, which returns the summary's first line, and the options that only some formats take.
_FORMATS = {
    "sidecar": (sidecar.write, (*_IMAGES, "column", "prefix", "suffix", "extension", "include_unfinished")),
    "imagefolder": (imagefolder.write, _IMAGES),
    "coco": (detection.write_coco, (*_IMAGES, "class_map", "include_unfinished")),
    "yolo": (detection.write_yolo, (*_IMAGES, "class_map", "val_fraction", "seed")),
    "folders": (folders.write, (*_IMAGES, "column")),
    "csv": (table.write_csv, ()),
}


def export_results(results: ResultFile, format: str, options: ExportOptions) -> ExportJob:
    write, accepted = _FORMATS[format]
    for field in dataclasses.fields(options):
        is_set = getattr(options, field.name) != field.default
        if is_set and field.name not in ("output", "overwrite", "encoding", *accepted):
            raise UsageError(f"--{field.name.replace('_', '-')} does not apply to --to {format}.")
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
