"""The commands that read results: status, review, report, correct, export and merge."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlmbatch.cli.command import AsJson
from vlmbatch.options.declare import Option
from vlmbatch.options.review import ExportOptions, ReportOptions, ReviewOptions
from vlmbatch.options.run import Encoding, Overwrite
from vlmbatch.results.terminal import counted, printable

log = logging.getLogger("vlmbatch")

_RESULT_FILE = "The .jsonl or .parquet file of a run."
ResultPath = Annotated[Path, Option(_RESULT_FILE, "RESULTS", is_positional=True)]
_ExportFormat = Literal[
    "sidecar", "xmp", "srt", "imagefolder", "coco", "yolo", "label-studio", "folders", "crops", "csv", "xlsx"
]
_STATES = {
    "interrupted": "interrupted; run it again, without any --overwrite or --redo, to go on",
    "unknown": "unknown, as it has no journal beside it",
}


def status(
    output: Annotated[Path, Option(_RESULT_FILE, "OUT", is_positional=True)], as_json: AsJson = False
) -> None:
    """Show an output's settings, counts and errors, also during a run.

    \b
    Examples:
      vlmbatch status captions.parquet
      vlmbatch status captions.parquet --json | jq .failed
    """
    from vlmbatch.run.progress import doubt_command
    from vlmbatch.store import read_status
    from vlmbatch.store.publish import set_aside_path

    found = read_status(output)
    if as_json:
        print(json.dumps(found))
        return
    path = Path(found["output"])
    lines = [
        f"output: {found['output']}",
        f"state: {_STATES.get(found['state'], found['state'])}",
        *(f"{name}: {found[name]}" for name in ("rows", "succeeded", "failed")),
        *(f"  {kind}: {count}" for kind, count in found["errors"].items()),
        *([f"worth a look: {found['doubtful']}"] if found["doubtful"] else []),
        *([f"  to see them: {doubt_command(path)}"] if found["doubtful"] and path.exists() else []),
        *([f"corrections: {found['corrected']}"] if found["corrected"] or found["set_aside"] else []),
        *([f"  set aside: {found['set_aside']}, in {set_aside_path(path)}"] if found["set_aside"] else []),
        *(["settings:"] if found["settings"] else []),
    ]
    for name, value in (found["settings"] or {}).items():
        if value is not None and value != []:
            lines.append(
                f"  {name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            )
    print("\n".join(map(printable, lines)))


def review(results: ResultPath, options: ReviewOptions) -> None:
    """Look through results in a browser, and correct them. Each edit is saved at once, also during a run.

    \b
    Examples:
      vlmbatch review captions.jsonl
      vlmbatch review boxes.parquet --port 8765 --no-browser
    """
    from vlmbatch.cli.signals import Signals
    from vlmbatch.review.live.server import serve

    def announce(address: str) -> None:
        print(address, flush=True)
        log.info(f"Each edit is saved in {results} at once. Ctrl-C stops the server.")

    with Signals(), suppress(KeyboardInterrupt):
        serve(results, options, announce)


def report(
    results: ResultPath,
    *,
    output: Annotated[
        Path | None, Option("The page to write. Default: RESULTS as .html.", "FILE", ("-o", "--output"))
    ] = None,
    options: ReportOptions,
) -> None:
    """Write a page of results to keep or send. It needs no server, and changes nothing.

    \b
    Examples:
      vlmbatch report captions.jsonl -o report.html
      vlmbatch report labels.parquet --truth-column species
      vlmbatch report labels.parquet --where "score < 0.8" -o doubtful.html
    """
    from vlmbatch.review.report import write_report
    from vlmbatch.store import open_results

    for line in write_report(open_results(results), output or results.with_suffix(".html"), options):
        log.info(line)


def export(
    results: ResultPath,
    to: Annotated[_ExportFormat, Option("The format to write.")],
    options: ExportOptions,
) -> None:
    """Write results in the form that another tool reads.

    \b
    Examples:
      vlmbatch export captions.jsonl --to sidecar --prefix "sks, "
      vlmbatch export archive.parquet --to xmp --template "{caption} ({file_place}, {file_taken:%Y})"
      vlmbatch export boxes.parquet --to yolo -o dataset
      vlmbatch export labels.jsonl --to folders -o sorted
      vlmbatch export captions.parquet --to xmp
      vlmbatch export answers.jsonl --to xlsx -o answers.xlsx
    """
    from vlmbatch.review.export import export_results
    from vlmbatch.store import open_results

    summary = export_results(open_results(results), to, options)
    for line in summary.lines():
        log.info(line)
    if summary.failures:
        raise typer.Exit(3)


def correct(
    results: ResultPath,
    corrections: Annotated[
        Path,
        Option("JSONL, CSV or xlsx with `id` and the columns to set.", "CORRECTIONS", is_positional=True),
    ],
    encoding: Encoding = None,
    force: Annotated[bool, Option("Set values also on rows that have changed since they were seen.")] = False,
) -> None:
    """Apply an exported sheet that was edited, or a file of corrections.

    \b
    Examples:
      vlmbatch correct captions.jsonl corrections.jsonl
      vlmbatch correct products.parquet edited.xlsx
    """
    from vlmbatch.correct.command import Corrector

    (done := Corrector(results, corrections, encoding, force)).run()
    for reason in done.left:
        log.warning(f"Still set aside: {reason}")
    if done.corrected:
        log.info(f"Corrected {counted(done.corrected, 'row')} of {results}.")
        if done.needs_run:
            log.info("Run the job again to bring its later steps up to date.")
    elif done.settled:
        log.info(f"Settled {counted(len(done.settled), 'correction')}, and changed no row of {results}.")
    else:
        log.info(f"Nothing to correct: {corrections} has {counted(done.lines, 'line')}, and changes no row.")


def merge(
    parts: Annotated[
        tuple[Path, ...],
        Option("Every shard's output, with its journal beside it.", "PART", is_positional=True),
    ],
    output: Annotated[Path, Option("A .jsonl or .parquet file.", "FILE", ("-o", "--output"))],
    overwrite: Overwrite = False,
    force: Annotated[bool, Option("Merge although shards are missing, unfinished or unlike.")] = False,
) -> None:
    """Join the outputs of --shard K/N, in input order.

    \b
    Example:
      vlmbatch caption photos/ --shard 0/2 -o part-0.parquet
      vlmbatch caption photos/ --shard 1/2 -o part-1.parquet
      vlmbatch merge part-*.parquet -o captions.parquet
    """
    from vlmbatch.run.progress import correction_counts
    from vlmbatch.store import merge_shards

    count, kept, standing = merge_shards(parts, output, overwrite, force)
    others = (
        f" It keeps {counted(kept, 'older row')} that no part has; --overwrite drops them." if kept else ""
    )
    said = [f"Merged {counted(count, 'row')} into {output}", *correction_counts(*standing[2:], output)]
    log.info(f"{', '.join(said)}.{others}")
