"""The command `search`."""

import logging
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vlmbatch.cli.command import ConfigFile, set_quiet
from vlmbatch.errors import UsageError
from vlmbatch.options import InputOptions, MediaOptions
from vlmbatch.options.declare import Option
from vlmbatch.options.run import LocalModelOptions, Quiet
from vlmbatch.options.search import SearchOptions
from vlmbatch.results.terminal import counted

if TYPE_CHECKING:
    import pyarrow as pa

    from vlmbatch.search.given import GivenResult

log = logging.getLogger("vlmbatch")

_INPUTS = "Media, manifests or results, as for a task. Default: stdin if it is a pipe, else ."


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

    In a result of `ocr` or `caption`, it finds the rows whose text holds the words.

    \b
    Examples:
      vlmbatch search photos/ -q "a dog on a beach"
      vlmbatch search photos/ --like cat.jpg --top-k 50 -o hits.jsonl
      vlmbatch search texts.parquet -q "invoice 20417"
      vlmbatch search clip.mp4 --segment 5 -q "a white car"
    """
    from vlmbatch.search.given import GivenResult
    from vlmbatch.search.output import check_output, write_output
    from vlmbatch.search.words import is_for_words, search_words

    set_quiet(flags.quiet)
    output = None if str(flags.output) == "-" else flags.output
    if output:
        check_output(output, "search", flags.overwrite, flags.inputs)
    elif sys.stdout is None:
        raise UsageError("stdout is closed; name an output with -o.")
    with ExitStack() as stack:
        given = [_piped(stack) if name == "-" else GivenResult.open(name) for name in flags.inputs or ["-"]]
        if is_for_words(given, options, bool(options.like)):
            unused = (
                one.name
                for group in (MediaOptions, InputOptions, LocalModelOptions)
                for one in group.declared()
            )
            flags.refuse_unused(*unused, why="on a search of text; --by pictures searches those instead")
            table, code = search_words(list(filter(None, given)), options), 0
        else:
            table, code = _search_pictures(options, flags, given)
    if output:
        write_output(table, output, "search")
    else:
        _print(table)
    log.info(f"Found {counted(len(table), 'row')}." + (f" Results are in {output}." if output else ""))
    raise typer.Exit(code)


def _piped(stack: ExitStack) -> "GivenResult | None":
    """Only its rows tell a result from a manifest, so stdin is copied to a file, which takes its place."""
    from vlmbatch.inputs.manifest import file_mode
    from vlmbatch.search.given import GivenResult

    stdin = getattr(sys.stdin, "buffer", None)
    if stdin is None or stdin.closed or stat.S_ISCHR(file_mode(stdin)):
        return None
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vlmbatch-")), "stdin.jsonl")
    with open(path, "wb") as file:
        shutil.copyfileobj(stdin, file)
    stack.callback(setattr, sys, "stdin", sys.stdin)
    sys.stdin = stack.enter_context(open(path))  # noqa: SIM115
    return GivenResult.open(str(path))


def _search_pictures(
    options: SearchOptions, flags: SearchFlags, given: "list[GivenResult | None]"
) -> tuple["pa.Table", int]:
    """Gives the hits and the exit code."""
    log.info("Loading the model.")  # before its imports, which take time
    from vlmbatch.cli.run import SOME_ROWS_FAILED, open_sessions, run_job
    from vlmbatch.run.job import Job
    from vlmbatch.search.finder import Finder, example_rows
    from vlmbatch.tasks.embed import Embed

    codes = [0]

    def embed(job: Job) -> None:
        codes.append(run_job(job, sessions))
        if codes[-1] not in (0, SOME_ROWS_FAILED):
            raise typer.Exit(codes[-1])

    with closing(open_sessions()) as sessions, redirect_stdout(sys.stderr):
        job = Job.of(Embed(), vars(flags) | {"output": None, "overwrite": False})
        return Finder(job, sessions, embed).search(options, example_rows(options.like), given), max(codes)


def _print(table: "pa.Table") -> None:
    from vlmbatch.results.stream import ReaderGone, write_lines

    with suppress(ReaderGone):
        write_lines(sys.stdout, table.to_pylist(), _readable(table))


def _readable(table: "pa.Table") -> Iterator[str]:
    from vlmbatch.results.stream import row_name

    for title, rows in groupby(table.to_pylist(), lambda row: row["query"]):
        yield f"{title}:"
        yield from (f"  {row['score']:.3f}  {row_name(row)}" for row in rows)
