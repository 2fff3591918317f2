"""`vlmbatch export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Format = Literal["sidecar", "imagefolder", "coco", "yolo", "folders", "csv"]
_IMAGES, _TEXT, _BOXES = "Images", "Text (sidecar)", "Boxes (coco, yolo)"


def _option(panel: str, help: str, *names: str, metavar: str | None = None) -> object:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


def export(
    results: Annotated[Path, typer.Argument(metavar="RESULTS", help="The .jsonl or .parquet file of a run.")],
    to: Annotated[Format, typer.Option(case_sensitive=False, help="The format to write.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="PATH",
            help="Default: beside each image (sidecar), stdout (csv), or a folder beside RESULTS.",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The column, or data.FIELD, that sidecar writes or folders sorts by."
        ),
    ] = None,
    copy: Annotated[
        bool, _option(_IMAGES, "Copy the originals instead of linking to them.", "--copy")
    ] = False,
    no_remote: Annotated[bool, _option(_IMAGES, "Download nothing.", "--no-remote")] = False,
    prefix: Annotated[
        str, _option(_TEXT, "Goes before each caption, exactly as given.", metavar="TEXT")
    ] = "",
    suffix: Annotated[str, _option(_TEXT, "Goes after each caption, exactly as given.", metavar="TEXT")] = "",
    extension: Annotated[str, _option(_TEXT, "The ending of the text files.", metavar="EXT")] = "txt",
    include_unfinished: Annotated[
        bool, _option(_TEXT, "Also write captions that were cut off or looped.", "--include-unfinished")
    ] = False,
    class_map: Annotated[
        Path | None,
        _option(_BOXES, "Lines of phrase,class or a JSON object; fixes the class ids.", metavar="FILE"),
    ] = None,
    val_fraction: Annotated[
        float, _option(_BOXES, "The share of images in yolo's val.", metavar="SHARE")
    ] = 0.2,
    seed: Annotated[int, _option(_BOXES, "Picks yolo's split.", metavar="N")] = 0,
) -> None:
    """Write results in the form that another tool reads.

    \b
    vlmbatch export captions.jsonl --to sidecar --prefix "sks, "
    vlmbatch export boxes.parquet --to yolo -o dataset
    vlmbatch export labels.jsonl --to folders -o sorted
    vlmbatch export answers.jsonl --to csv -o answers.csv
    """
    from vlmbatch.outputs.export import ExportOptions, export_results
    from vlmbatch.outputs.results import open_results

    options = ExportOptions(
        output=output,
        overwrite=overwrite,
        copy=copy,
        no_remote=no_remote,
        column=column,
        prefix=prefix,
        suffix=suffix,
        extension=extension,
        include_unfinished=include_unfinished,
        class_map=class_map,
        val_fraction=val_fraction,
        seed=seed,
    )
    summary = export_results(open_results(results), to, options)
    for line in summary.lines():
        typer.echo(line, err=True)
    if summary.failures:
        raise typer.Exit(3)
