import logging
from pathlib import Path
from typing import Annotated

import typer

from vlmbatch.cli.flags import flag, switch


def report(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The .jsonl or .parquet file of a run.")],
    output: Annotated[
        Path | None, flag("The page to write. Default: RESULTS as .html.", "-o", "--output", value="FILE")
    ] = None,
    truth_column: Annotated[
        str | None, flag("The true labels. Default: the run's truth column, or input_label.", value="NAME")
    ] = None,
    thumbnails: Annotated[
        int, flag("Most rows whose thumbnails go into the page. Default: 1000.", value="N", min=0)
    ] = 1000,
    all_thumbnails: Annotated[
        bool, switch("--all-thumbnails", "Put the other rows' thumbnails in a folder beside the page.")
    ] = False,
    no_remote: Annotated[bool, switch("--no-remote", "Download nothing for thumbnails.")] = False,
) -> None:
    """Write a page for reviewing results, which needs no server.

    \b
    Examples:
      vlmbatch report captions.jsonl -o report.html
      vlmbatch report labels.parquet --truth-column species
    """
    from vlmbatch.review.report import ReportOptions, write_report
    from vlmbatch.store.reader import open_results

    options = ReportOptions(truth_column, thumbnails, all_thumbnails, no_remote)
    found = open_results(results.expanduser())
    for line in write_report(found, (output or results.with_suffix(".html")).expanduser(), options):
        logging.getLogger("vlmbatch").info(line)
