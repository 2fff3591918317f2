"""Results in the forms that other tools read. Each format is a module with an `export` function."""

import dataclasses
import importlib

from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.review.export.job import ExportOptions, Summary
from vlmbatch.store.reader import ResultFile

_IMAGES = ("copy", "no_remote")
# Each format's module, and the options that it takes besides `output` and `overwrite`.
_FORMATS = {
    "sidecar": ("sidecar", (*_IMAGES, "column", "prefix", "suffix", "extension", "include_unfinished")),
    "imagefolder": ("imagefolder", _IMAGES),
    "coco": ("coco", (*_IMAGES, "class_map", "include_unfinished")),
    "yolo": ("yolo", (*_IMAGES, "class_map", "val_fraction", "seed")),
    "folders": ("folders", (*_IMAGES, "column")),
    "csv": ("table", ()),
}


def export_results(results: ResultFile, format: str, options: ExportOptions) -> Summary:
    module, taken = _FORMATS[format]
    for field in dataclasses.fields(options):
        if (
            field.name not in ("output", "overwrite", *taken)
            and getattr(options, field.name) != field.default
        ):
            raise UsageError(f"--{field.name.replace('_', '-')} does not apply to --to {format}.")
    summary = Summary()
    try:
        importlib.import_module(f"{__name__}.{module}").export(results, options, summary)
    except BrokenPipeError:
        raise
    except OSError as error:
        where = error.filename or options.output or "the export"
        raise VlmbatchError(f"Cannot write {where}: {error.strerror or describe(error)}.") from error
    return summary
