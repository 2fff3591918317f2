"""What the five task commands share: their inputs and output, and the start of the job."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmbatch.cli import values
from vlmbatch.cli.flags import Config, InputFlags, MediaFlags, ModelFlags, flag, switch
from vlmbatch.errors import UsageError

if TYPE_CHECKING:
    from vlmbatch.tasks.base import Task

_INPUTS = (
    "Folders, media files, globs, URLs, manifests, or - for stdin. Default: stdin if it is a pipe, else ."
)


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    inputs: Annotated[list[str] | None, typer.Argument(metavar="INPUT", help=_INPUTS, show_default=False)] = (
        None
    )
    output: Annotated[
        Path | None,
        flag(
            "A .jsonl or .parquet file, which a rerun continues. Default, or -: stdout.",
            "-o",
            "--output",
            value="FILE",
            readable=False,
        ),
    ] = None
    overwrite: Annotated[bool, switch("--overwrite", "Start the output afresh.")] = False
    retry_errors: Annotated[bool, switch("--retry-errors", "Redo every row that failed.")] = False
    prune: Annotated[bool, switch("--prune", "Drop the output's rows that this run's input lacks.")] = False
    model: ModelFlags
    reading: InputFlags
    loading: MediaFlags
    limit: Annotated[int | None, flag("Take only the first N inputs.", value="N", min=0)] = None
    sample: Annotated[int | None, flag("Take N inputs at random, as a preview.", value="N", min=0)] = None
    seed: Annotated[int, flag("For --sample and --temperature. Default: 0.", value="N")] = 0
    shard: Annotated[
        str | None,
        flag(
            "Take share K of N, with K from 0. `merge` joins the outputs.",
            value="K/N",
            callback=values.checked(values.shard),
        ),
    ] = None
    ray: Annotated[
        str | None, flag("Run the model on a Ray cluster, or start one here.", value="ADDRESS|local")
    ] = None
    ray_workers: Annotated[
        int | None, flag("Copies of the model on Ray. Default: one for each GPU, or node.", value="N", min=1)
    ] = None
    max_errors: Annotated[int | None, flag("Stop once more than N rows have failed.", value="N", min=0)] = (
        None
    )
    dry_run: Annotated[bool, switch("--dry-run", "Check every input, without the model.")] = False
    quiet: Annotated[bool, switch("--quiet", "Say nothing unless something fails.")] = False
    config: Config = None

    def run(self, task: "Task", **more: Any) -> None:
        """`more` is for the fields of Job that only some tasks have."""
        log = logging.getLogger("vlmbatch")
        if self.quiet and not log.isEnabledFor(logging.DEBUG):
            log.setLevel(logging.WARNING)
        if self.ray_workers is not None and self.ray is None:
            raise UsageError("--ray-workers needs --ray.")

        from vlmbatch.job.run import run
        from vlmbatch.job.spec import Job

        job = Job(
            task=task,
            inputs=tuple(self.inputs or ()),
            output=None if self.output is None or str(self.output) == "-" else self.output.expanduser(),
            reading=self.reading.options(),
            media=self.loading.options(),
            model=self.model.options(),
            limit=self.limit,
            sample=self.sample,
            seed=self.seed,
            shard=values.shard(self.shard) if self.shard else None,
            overwrite=self.overwrite,
            retry_errors=self.retry_errors,
            prune=self.prune,
            max_errors=self.max_errors,
            dry_run=self.dry_run,
            ray=self.ray,
            ray_workers=self.ray_workers,
            **more,
        )
        raise typer.Exit(run(job))
