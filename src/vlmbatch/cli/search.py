"""The command `search`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import closing, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vlmbatch.cli.command import ConfigFile
from vlmbatch.errors import UsageError
from vlmbatch.options import InputOptions, MediaOptions
from vlmbatch.options.declare import Option
from vlmbatch.options.run import LocalModelOptions, Quiet
from vlmbatch.options.search import SearchOptions
from vlmbatch.results.terminal import counted

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger("vlmbatch")

_INPUTS = "Media as for `embed`, or for `search` one result of it. Default: stdin if it is a pipe, else ."


@dataclass(frozen=True)
class SearchFlags(MediaOptions, InputOptions, LocalModelOptions):
    inputs: Annotated[tuple[str, ...], Option(_INPUTS, "INPUT", may_be_path=True, is_positional=True)] = ()
    output: Annotated[
        Path | None, Option("A .jsonl or .parquet file. Default: stdout.", "FILE", ("-o", "--output"))
    ] = None
    overwrite: Annotated[bool, Option("Replace an output that holds something else.")] = False
    quiet: Quiet = False
    config: ConfigFile = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_without("output", "overwrite")


def search(options: SearchOptions, flags: SearchFlags) -> None:
    """Find the images or video segments that fit some words, or look like an example.

    \b
    Examples:
      vlmbatch search photos/ -q "a dog on a beach"
      vlmbatch search photos/ --like cat.jpg --top-k 50 -o hits.jsonl
      vlmbatch search clip.mp4 --segment 5 -q "a white car"
    """
    from vlmbatch.cli.run import SOME_ROWS_FAILED, open_sessions, run_job, set_quiet

    set_quiet(flags.quiet)
    log.info("Loading the model.")  # before its imports, which take time
    from vlmbatch.run.job import Job
    from vlmbatch.search.finder import Finder, example_rows
    from vlmbatch.search.output import check_output, write_output
    from vlmbatch.tasks.embed import Embed

    output, codes = None if str(flags.output) == "-" else flags.output, [0]
    if output:
        check_output(output, "search", flags.overwrite, flags.inputs)
    elif sys.stdout is None:
        raise UsageError("stdout is closed; name an output with -o.")

    def embed(job: Job) -> None:
        codes.append(run_job(job, sessions))
        if codes[-1] not in (0, SOME_ROWS_FAILED):
            raise typer.Exit(codes[-1])

    with closing(open_sessions()) as sessions, redirect_stdout(sys.stderr):
        job = Job.of(Embed(), vars(flags) | {"output": None, "overwrite": False})
        table = Finder(job, sessions, embed).search(options, example_rows(options.like))
    if output:
        write_output(table, output, "search")
    else:
        _print(table)
    log.info(f"Found {counted(len(table), 'row')}." + (f" Results are in {output}." if output else ""))
    raise typer.Exit(max(codes))


def _print(table: "pa.Table") -> None:
    from vlmbatch.results.stream import ReaderGone, write_lines

    with suppress(ReaderGone):
        write_lines(sys.stdout, table.to_pylist(), _readable(table))


def _readable(table: "pa.Table") -> Iterator[str]:
    from vlmbatch.results.stream import row_name

    for title, rows in groupby(table.to_pylist(), lambda row: row["query"]):
        yield f"{title}:"
        yield from (f"  {row['score']:.3f}  {row_name(row)}" for row in rows)
