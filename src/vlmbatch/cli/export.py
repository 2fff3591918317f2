import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlmbatch.cli.flags import flag, switch

Format = Literal["sidecar", "imagefolder", "coco", "yolo", "folders", "csv"]


def export(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The .jsonl or .parquet file of a run.")],
    to: Annotated[Format, flag("The format to write.", case_sensitive=False)],
    output: Annotated[
        Path | None,
        flag(
            "Default: beside each image (sidecar), stdout (csv), or a folder beside RESULTS.",
            "-o",
            "--output",
            value="PATH",
        ),
    ] = None,
    overwrite: Annotated[bool, switch("--overwrite", "Replace an earlier export.")] = False,
    copy: Annotated[bool, switch("--copy", "Copy the originals instead of linking to them.")] = False,
    no_remote: Annotated[bool, switch("--no-remote", "Download nothing.")] = False,
    column: Annotated[
        str | None, flag("sidecar, folders: the column to use, or data.FIELD.", value="NAME")
    ] = None,
    prefix: Annotated[str, flag("sidecar: goes before each caption, exactly as given.", value="TEXT")] = "",
    suffix: Annotated[str, flag("sidecar: goes after each caption, exactly as given.", value="TEXT")] = "",
    extension: Annotated[str, flag("sidecar: the text files' ending. Default: txt.", value="EXT")] = "txt",
    include_unfinished: Annotated[
        bool, switch("--include-unfinished", "sidecar, coco: keep captions that were cut off or looped.")
    ] = False,
    class_map: Annotated[
        Path | None, flag("coco, yolo: lines of phrase,class or a JSON object, in id order.", value="FILE")
    ] = None,
    val_fraction: Annotated[float, flag("yolo: the share held out. Default: 0.2.", value="SHARE")] = 0.2,
    seed: Annotated[int, flag("yolo: picks the split. Default: 0.", value="N")] = 0,
) -> None:
    """Write results in the form that another tool reads.

    \b
    Examples:
      vlmbatch export captions.jsonl --to sidecar --prefix "sks, "
      vlmbatch export boxes.parquet --to yolo -o dataset
      vlmbatch export labels.jsonl --to folders -o sorted
      vlmbatch export answers.jsonl --to csv -o answers.csv
    """
    from vlmbatch.review.export import ExportOptions, export_results
    from vlmbatch.store.reader import open_results

    options = ExportOptions(
        output=output and output.expanduser(),
        overwrite=overwrite,
        copy=copy,
        no_remote=no_remote,
        column=column,
        prefix=prefix,
        suffix=suffix,
        extension=extension,
        include_unfinished=include_unfinished,
        class_map=class_map and class_map.expanduser(),
        val_fraction=val_fraction,
        seed=seed,
    )
    summary = export_results(open_results(results.expanduser()), to, options)
    for line in summary.lines():
        logging.getLogger("vlmbatch").info(line)
    if summary.failures:
        raise typer.Exit(3)
