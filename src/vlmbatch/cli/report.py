"""`vlmbatch report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The .jsonl or .parquet file of a run.")],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="The page to write. Default: RESULTS as .html."),
    ] = None,
    truth_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column of true labels, for the confusion matrix. Default: the run's, or input_label.",
        ),
    ] = None,
    thumbnails: Annotated[
        int, typer.Option(min=0, metavar="N", help="Most rows whose thumbnails go into the page itself.")
    ] = 1000,
    all_thumbnails: Annotated[
        bool,
        typer.Option("--all-thumbnails", help="Put the other rows' thumbnails in a folder beside the page."),
    ] = False,
    no_remote: Annotated[bool, typer.Option("--no-remote", help="Download nothing for thumbnails.")] = False,
) -> None:
    """Write a page for reviewing results, which opens from disk with no server or network.

    \b
    vlmbatch report captions.jsonl -o report.html
    vlmbatch report labels.parquet --truth-column species
    """
    from vlmbatch.outputs.report import ReportOptions, write_report
    from vlmbatch.outputs.results import open_results

    options = ReportOptions(truth_column, thumbnails, all_thumbnails, no_remote)
    for line in write_report(open_results(results), output or results.with_suffix(".html"), options):
        typer.echo(line, err=True)
