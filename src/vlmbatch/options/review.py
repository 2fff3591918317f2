"""The options of `export` and `report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from vlmbatch.options.declare import Option, Options
from vlmbatch.options.run import Encoding, NoRemote


@dataclass(frozen=True)
class ExportOptions(Options):
    output: Annotated[
        Path | None,
        Option(
            "Default: beside each image (sidecar), stdout (csv), or a folder beside RESULTS.",
            "PATH",
            ("-o", "--output"),
        ),
    ] = None
    overwrite: Annotated[bool, Option("Replace an earlier export.")] = False
    copy: Annotated[bool, Option("Copy the originals instead of linking to them.")] = False
    no_remote: NoRemote = False
    column: Annotated[str | None, Option("sidecar, folders: the column to use, or data.FIELD.", "NAME")] = (
        None
    )
    prefix: Annotated[str, Option("sidecar: goes before each caption, exactly as given.", "TEXT")] = ""
    suffix: Annotated[str, Option("sidecar: goes after each caption, exactly as given.", "TEXT")] = ""
    extension: Annotated[str, Option("sidecar: the text files' ending.", "EXT")] = "txt"
    include_unfinished: Annotated[
        bool, Option("sidecar, coco: keep captions that were cut off or looped.")
    ] = False
    class_map: Annotated[
        Path | None, Option("coco, yolo: lines of phrase,class or a JSON object, in id order.", "FILE")
    ] = None
    encoding: Encoding = None
    val_fraction: Annotated[float, Option("yolo: the share held out.", "SHARE")] = 0.2
    seed: Annotated[int, Option("yolo: picks the split.", "N")] = 0


@dataclass(frozen=True)
class ReportOptions(Options):
    truth_column: Annotated[
        str | None, Option("The true labels. Default: the run's truth column, or input_label.", "NAME")
    ] = None
    thumbnails: Annotated[int, Option("Most rows whose thumbnails go into the page.", "N", least=0)] = 1000
    all_thumbnails: Annotated[bool, Option("Put the other rows' thumbnails in a folder beside the page.")] = (
        False
    )
    no_remote: NoRemote = False
