"""The task commands, and `run`, which joins them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vlmbatch.cli.command import ConfigFile
from vlmbatch.options import InputOptions, MediaOptions, ModelOptions, OutputOptions, RunOptions
from vlmbatch.options.declare import Option, Options
from vlmbatch.options.run import RedoOptions
from vlmbatch.options.tasks import (
    AskOptions,
    CaptionOptions,
    ClassifyOptions,
    EmbedOptions,
    LocalizeOptions,
    OcrOptions,
)

if TYPE_CHECKING:
    from vlmbatch.run.job import Step
    from vlmbatch.tasks.base import Task


@dataclass(frozen=True)
class RunFlags(RunOptions, MediaOptions, InputOptions, ModelOptions, OutputOptions):
    """The flags of every run."""


@dataclass(frozen=True)
class JobFlags(RunFlags):
    config: ConfigFile = None


@dataclass(frozen=True)
class InspectFlags(RunOptions, MediaOptions, InputOptions, OutputOptions):
    config: ConfigFile = None


@dataclass(frozen=True)
class StepFlags(RunFlags, RedoOptions):
    """The flags of `run`."""


def _run(name: str, options: Options, flags: JobFlags) -> None:
    from vlmbatch.tasks import task_class

    _start(task_class(name).pick(vars(options)), flags)


def _start(steps: "Task | list[Step]", flags: RunFlags | InspectFlags) -> None:
    from vlmbatch.cli.run import run_job
    from vlmbatch.run.job import Job

    values = vars(flags) | ({"output": None} if str(flags.output) == "-" else {})
    job = Job.of(steps, values)
    if not any(step.task.uses_model for step in job.steps):
        job.model.refuse_all("here, as no model is used")
    raise typer.Exit(run_job(job))


def caption(options: CaptionOptions, flags: JobFlags) -> None:
    """Describe each image or video.

    \b
    Examples:
      vlmbatch caption photos/
      vlmbatch caption photos/ --style detailed -o captions.parquet
      vlmbatch caption products.csv --prompt "Describe this {category}." -o out.jsonl
      vlmbatch caption labels.parquet --where "label = 'cat' AND score > 0.9" -o cats.parquet
      find . -name '*.heic' -print0 | vlmbatch caption -
    """
    _run("caption", options, flags)


def classify(options: ClassifyOptions, flags: JobFlags) -> None:
    """Give each row one of your labels, with probabilities.

    \b
    Examples:
      vlmbatch classify photos/ --labels cat,dog,bird
      vlmbatch classify photos/ --labels receipt,invoice --other neither
      vlmbatch classify photos/ --examples sorted/ -o out.parquet
      vlmbatch classify posts.csv --labels labels.txt --text-column title -o out.parquet
      vlmbatch classify test.csv --labels labels.txt --truth-column label -o out.jsonl
    """
    _run("classify", options, flags)


def ask(options: AskOptions, flags: JobFlags) -> None:
    """Answer questions about each row, as text or as typed data.

    \b
    Examples:
      vlmbatch ask photos/ -q "Is it indoors?" -q "How many people are there?"
      vlmbatch ask questions.jsonl -o answers.jsonl
      vlmbatch ask receipts/ --schema receipt.json -o receipts.parquet
    """
    _run("ask", options, flags)


def localize(options: LocalizeOptions, flags: JobFlags) -> None:
    """Find things, and give their boxes in pixels.

    \b
    Examples:
      vlmbatch localize photos/ -q dog -q "red car" --draw boxes/
      vlmbatch localize manifest.jsonl -o boxes.parquet
    """
    _run("localize", options, flags)


def embed(options: EmbedOptions, flags: JobFlags) -> None:
    """Give each row a vector of length 1, for search and clustering.

    \b
    Examples:
      vlmbatch embed photos/ -o vectors.parquet
      vlmbatch embed posts.csv --pool mean --text-column title -o vectors.parquet
    """
    _run("embed", options, flags)


def inspect(flags: InspectFlags) -> None:
    """Give each file's size, date, camera, place, sharpness and brightness. It needs no model.

    \b
    Examples:
      vlmbatch inspect photos/
      vlmbatch inspect photos/ --media all -o facts.parquet
    """
    from vlmbatch.tasks.inspect import Inspect

    _start(Inspect(), flags)


def ocr(options: OcrOptions, flags: JobFlags) -> None:
    """Read the text in each picture, and in each page of a PDF.

    \b
    Examples:
      vlmbatch ocr scans/ -o text.parquet
      vlmbatch ocr report.pdf --markdown -o report.jsonl
    """
    _run("ocr", options, flags)


def run(
    job: Annotated[Path, Option("A TOML file of flags and [[step]] tables.", "JOB", is_positional=True)],
    flags: StepFlags,
) -> None:
    """Run several tasks over each row in one pass, into one table.

    \b
    Examples:
      vlmbatch run shop.toml
      vlmbatch run shop.toml products.xlsx -o products.parquet
      vlmbatch run shop.toml --redo colour
    """
    from vlmbatch.run.job_file import JobFile, read_toml

    _start(JobFile(job, read_toml(job)).steps(vars(flags)), flags)
