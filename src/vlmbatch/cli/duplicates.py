"""The command `duplicates`."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout, suppress
from itertools import groupby
from typing import TYPE_CHECKING

import typer

from vlmbatch.cli.command import set_quiet
from vlmbatch.cli.search import SearchFlags
from vlmbatch.errors import UsageError
from vlmbatch.options import InputOptions, MediaOptions, ModelOptions
from vlmbatch.options.duplicates import DuplicatesOptions
from vlmbatch.results.terminal import counted
from vlmbatch.rows import Record

if TYPE_CHECKING:
    import pyarrow as pa

    from vlmbatch.duplicates.finder import Headway

log = logging.getLogger("vlmbatch")

_FOR_A_MODEL = ("revision", "adapter", "dtype", "detail", "batch_size", "cache", "trust_remote_code")


def duplicates(options: DuplicatesOptions, flags: SearchFlags) -> None:
    """Group the copies of each image, also resized, recompressed, cropped or turned, and mark the original.

    It needs no model. With -m, or a flag for a model, that model proposes further pairs, such as deep crops.

    \b
    Examples:
      vlmbatch duplicates photos/
      vlmbatch duplicates photos/ backup/ -o copies.jsonl
    """
    if not _wants_model(flags):  # its own threads fill the cores, which those of a library would only crowd
        for name in ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM") if "numpy" not in sys.modules else ():
            os.environ.setdefault(name, "1")
    from vlmbatch.cli.run import SOME_ROWS_FAILED
    from vlmbatch.cli.signals import Signals, kept_awake
    from vlmbatch.duplicates.finder import Headway
    from vlmbatch.duplicates.keepers import with_chosen_keepers
    from vlmbatch.results.stream import ReaderGone, write_lines
    from vlmbatch.search.output import check_output, write_output

    set_quiet(flags.quiet)
    output, headway, found = None if str(flags.output) == "-" else flags.output, Headway(), None
    if output:
        check_output(output, "duplicates", flags.overwrite, flags.inputs)
    elif sys.stdout is None:
        raise UsageError("stdout is closed; name an output with -o.")
    with Signals() as signals, redirect_stdout(sys.stderr), suppress(KeyboardInterrupt), kept_awake():
        found = _find(options, flags, headway)
    if found is None:
        log.warning("Interrupted. Run it again to go on.")
        raise typer.Exit(128 + (signals.received or signal.SIGINT))
    table, left_out = found
    rows = table.to_pylist()
    if output:
        write_output(with_chosen_keepers(table, output), output, "duplicates")
    else:
        with suppress(ReaderGone):
            write_lines(sys.stdout, rows, _readable(rows))
    line = _summary(rows, headway) + (f" Left out: {', '.join(left_out)}." if left_out else "")
    log.log(
        logging.WARNING if headway.failed else logging.INFO,
        line + (f" Results are in {output}." if output else ""),
    )
    raise typer.Exit(SOME_ROWS_FAILED if headway.failed else 0)


def _wants_model(flags: SearchFlags) -> bool:
    return bool(
        flags.model or flags.given(*_FOR_A_MODEL) or (flags.given("device") and flags.device == "gpu")
    )


def _find(options: DuplicatesOptions, flags: SearchFlags, headway: "Headway") -> tuple["pa.Table", list[str]]:
    """Gives the rows, and the kinds of files that were left out."""
    from vlmbatch.cli.display import ProgressDisplay
    from vlmbatch.cli.run import open_sessions
    from vlmbatch.duplicates.finder import CopyFinder
    from vlmbatch.inputs import open_inputs
    from vlmbatch.store.editing import publish_inputs

    values, sessions = vars(flags), None
    inputs, media, model = InputOptions.pick(values), MediaOptions.pick(values), ModelOptions.pick(values)
    publish_inputs(flags.inputs)
    with ExitStack() as stack:
        dataset = stack.enter_context(open_inputs(flags.inputs, inputs, no_remote=flags.no_remote))
        for note in dataset.notes:
            log.info(note)
        if _wants_model(flags):
            log.info("Loading the model.")  # before its imports, which take time
            sessions = stack.enter_context(closing(open_sessions()))
        headway.total = dataset.count()
        stack.enter_context(closing(display := ProgressDisplay(headway)))
        display.open(has_total=not dataset.streamed)
        finder = CopyFinder(options, inputs, media, model, sessions, headway)
        return finder.find(dataset, dataset.has_video), dataset.left_out()


def _summary(rows: list[Record], headway: "Headway") -> str:
    groups = [row["group"] for row in rows if not row["keep"]]  # of each copy
    found = (
        f"{counted(len(groups), 'copy', 'copies')} in {counted(len(set(groups)), 'group')}"
        if groups
        else "no copies"
    )
    parts = [f"Found {found} among {counted(headway.done, 'input')}"]
    if headway.repeated:
        parts.append(f"{headway.repeated:,} named a file again, as a link does")
    if headway.failed:
        parts.append(f"{len(headway.failed):,} failed")
    return "; ".join(parts) + "."


def _readable(rows: list[Record]) -> Iterator[str]:
    from vlmbatch.results.stream import row_name

    for number, group in groupby(rows, lambda row: row["group"]):
        yield f"Group {number}:"
        for row in group:
            mark, size = "keep" if row["keep"] else f"{row['score']:.3f}", f"{row['width']}x{row['height']}"
            weight = "" if row["bytes"] is None else f"{row['bytes'] / 1000:,.0f} kB"
            yield f"  {mark:5}  {size:>11}  {weight:>9}  {row_name(row)}"
