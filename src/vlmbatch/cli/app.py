"""The commands, and how their failures are shown."""

import functools
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from vlmbatch.cli import duplicates, results, search, system, tasks
from vlmbatch.cli.command import command
from vlmbatch.errors import UsageError, VlmbatchError, describe
from vlmbatch.results.terminal import printable

COMMANDS = (
    *(tasks.caption, tasks.classify, tasks.ask, tasks.localize, tasks.embed),
    *(tasks.ocr, tasks.inspect, tasks.run),
    *(search.search, duplicates.duplicates),
    *(results.status, results.review, results.report, results.correct, results.export, results.merge),
    *(system.models, system.bench, system.doctor),
)

log = logging.getLogger("vlmbatch")
app = typer.Typer(
    name="vlmbatch",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker to show, and leaves [brackets] alone
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"vlmbatch {metadata.version('vlmbatch')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run a local vision-language model over a whole dataset.

    \b
    Examples:
      vlmbatch caption photos/ -o captions.jsonl
      vlmbatch classify photos/ --labels cat,dog -o labels.parquet
      vlmbatch ask products.csv -q "What colour is it?"

    Run the same command again to continue it. `vlmbatch COMMAND --help` has more.
    """


for _function in COMMANDS:
    app.command()(command(_function))


@functools.cache
def root() -> Any:
    return typer.main.get_command(app)


def run(arguments: Sequence[str]) -> int:
    """Returns the exit code."""
    _send_log_to_stderr()
    try:
        root().main(list(arguments), prog_name="vlmbatch")
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except Exception as error:
        debug = log.isEnabledFor(logging.DEBUG)
        if isinstance(error, VlmbatchError):
            message = str(error)
        elif isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        else:
            message = f"Unexpected {type(error).__name__}: {describe(error)}. --debug shows where."
        log.error(f"Error: {message}", exc_info=error if debug else None)
        return 2 if isinstance(error, UsageError) else 1
    return 0


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message)

    def format(self, record: logging.LogRecord) -> str:
        from vlmbatch.inputs.redaction import without_secrets

        return without_secrets(super().format(record))


class _StderrHandler(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A run outlives its terminal or its log's reader."""


def _send_log_to_stderr() -> None:
    handler = _StderrHandler(sys.stderr)
    handler.setFormatter(_PrintableFormatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # such as damaged EXIF, which names no file
