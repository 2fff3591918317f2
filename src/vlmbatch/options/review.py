"""The options of `export`, `report` and `review`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from vlmbatch.options.declare import Option, Options
from vlmbatch.options.run import Encoding, NoRemote, Where

MovedTo = Annotated[Path | None, Option("The folder that the files have moved to since the run.", "DIR")]
TruthColumn = Annotated[
    str | None, Option("The true labels. Default: the run's truth column, or input_label.", "NAME")
]


@dataclass(frozen=True)
class ExportOptions(Options):
    output: Annotated[
        Path | None,
        Option(
            "Default: beside each original (sidecar, xmp, srt), stdout (csv), or beside RESULTS.",
            "PATH",
            ("-o", "--output"),
        ),
    ] = None
    overwrite: Annotated[bool, Option("Replace files that were edited or made by hand too.")] = False
    copy: Annotated[
        bool, Option("Copy the originals instead of linking to them, as training sets always do.")
    ] = False
    no_remote: NoRemote = False
    column: Annotated[str | None, Option("The column, step or data.FIELD to export.", "NAME")] = None
    columns: Annotated[
        str | None, Option("The columns of a table, in order; for xmp, those that give keywords.", "A,B")
    ] = None
    min_score: Annotated[
        float | None, Option("Leave out labels, boxes and hits that score less.", "P", least=0, most=1)
    ] = None
    where: Where = None
    template: Annotated[
        str | None, Option("sidecar, xmp: the text, with a {name} or {name:format} for each column.", "TEXT")
    ] = None
    prefix: Annotated[str, Option("sidecar, crops: goes before each caption, exactly as given.", "TEXT")] = ""
    suffix: Annotated[str, Option("sidecar, crops: goes after each caption, exactly as given.", "TEXT")] = ""
    extension: Annotated[
        str | None, Option("sidecar, crops: the text files' ending. Default: txt.", "EXT")
    ] = None
    include_unfinished: Annotated[bool, Option("Keep rows whose text or boxes were cut off or looped.")] = (
        False
    )
    class_map: Annotated[
        Path | None, Option("coco, yolo: lines of phrase,class or a JSON object, in id order.", "FILE")
    ] = None
    encoding: Encoding = None
    val_fraction: Annotated[
        float | None,
        Option(
            "yolo, coco, imagefolder, folders, crops: the share held out. Default: 0.2 for yolo, else 0.",
            "SHARE",
        ),
    ] = None
    seed: Annotated[int | None, Option("Picks the split. Default: 0.", "N")] = None
    xmp_name: Annotated[
        Literal["long", "short"] | None, Option("xmp: IMG.jpg.xmp (long) or IMG.xmp (short). Default: long.")
    ] = None
    workbook: Annotated[
        Path | None, Option("xlsx: the workbook to add the results to. Default: the run's input.", "FILE")
    ] = None
    moved_to: MovedTo = None


@dataclass(frozen=True)
class ReportOptions(Options):
    truth_column: TruthColumn = None
    thumbnails: Annotated[int, Option("Most rows whose thumbnails go into the page.", "N", least=0)] = 1000
    all_thumbnails: Annotated[bool, Option("Put the other rows' thumbnails in a folder beside the page.")] = (
        False
    )
    no_remote: NoRemote = False
    moved_to: MovedTo = None
    where: Where = None


@dataclass(frozen=True)
class ReviewOptions(Options):
    port: Annotated[
        int | None, Option("The port on 127.0.0.1. Default: any that is free.", "N", least=0, most=65535)
    ] = None
    no_browser: Annotated[bool, Option("Only print the page's address.")] = False
    truth_column: TruthColumn = None
    no_remote: NoRemote = False
    moved_to: MovedTo = None
    where: Where = None
