"""`vlmbatch export`, from Python."""

import os
from dataclasses import dataclass
from typing import Any

from vlmbatch.api.keywords import takes
from vlmbatch.errors import UsageError
from vlmbatch.options.review import ExportOptions
from vlmbatch.review.export import export_results
from vlmbatch.store import open_results


@dataclass(frozen=True, slots=True)
class Exported:
    """What an export did."""

    ok: bool  # False where the command would exit with 3
    count: int  # of the rows or files that the export holds
    summary: str


@takes(ExportOptions)
def export(results: str | os.PathLike[str], to: str, **options: Any) -> Exported:
    """Write a result file in the form that another tool reads. The keywords are the command's flags."""
    asked = ExportOptions.pick(options)
    if str(asked.output) == "-" or (to == "csv" and asked.output is None):
        raise UsageError("Name the file to write with output.")
    job = export_results(open_results(os.path.expanduser(results)), to, asked)
    return Exported(not job.failures, job.exported, "\n".join(job.lines()))
