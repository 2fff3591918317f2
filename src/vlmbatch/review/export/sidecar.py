"""A text file for each image, under the image's own name, as kohya and diffusers trainers read them."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import KINDS, extension, valid_text
from vlmbatch.review.export.columns import early_stop, light_rows, texts_of, value_reader
from vlmbatch.review.export.folder import Folder
from vlmbatch.review.export.images import Shot, place_images
from vlmbatch.review.export.job import ExportOptions, Summary, counted
from vlmbatch.review.export.names import folded
from vlmbatch.review.export.originals import Originals, middle_of, path_of
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile

Read = Callable[[Record], object]


def export(results: ResultFile, options: ExportOptions, summary: Summary) -> None:
    ending = "." + options.extension.removeprefix(".")
    if not re.fullmatch(r"(\.[\w-]+)+", ending) or extension(ending) in (*KINDS, "journal"):
        raise UsageError(f"--extension {options.extension} is no ending for a text file; try txt or caption.")
    read = value_reader(results, options.column, ("caption", "answers", "labels", "label"))
    if options.output is None:
        written = _write_beside(results, read, ending, options, summary)
        summary.headline = f"Wrote {counted(written, f'{ending} file')} beside the originals."
    else:
        written = _write_folder(results, read, ending, options.output, options, summary)
        summary.headline = (
            f"Wrote {counted(written, 'image')}, each with a {ending} file, to {options.output}."
        )


def captioned(rows: Iterable[Record], read: Read, options: ExportOptions, summary: Summary) -> Iterator[Shot]:
    """The rows whose text is fit to train on, each on one line: trainers take a line for a caption."""
    for row in summary.succeeded(rows):
        text = " ".join(", ".join(texts_of(read(row))).split())
        if early_stop(row) and not options.include_unfinished:
            summary.skip("the text was cut off or looped (--include-unfinished keeps it)", row["id"])
        elif not text:
            summary.skip("the row has no text", row["id"])
        else:
            yield Shot(row, middle_of(row), text=text)


def _content(text: str, options: ExportOptions) -> bytes:
    return valid_text(f"{options.prefix}{text}{options.suffix}\n").encode()


def _write_folder(
    results: ResultFile, read: Read, ending: str, root: Path, options: ExportOptions, summary: Summary
) -> int:
    written = 0
    with Folder(root, results, options) as folder, Originals(results, options.no_remote) as originals:
        shots = captioned(light_rows(results), read, options, summary)
        for image in place_images(
            shots, lambda shot: shot.stem(flat=True), folder, originals, summary, twin=ending
        ):
            with folder.create(os.path.splitext(image.path)[0] + ending) as file:
                file.write(_content(image.shot.text, options))
            written += 1
    return written


def _write_beside(
    results: ResultFile, read: Read, ending: str, options: ExportOptions, summary: Summary
) -> int:
    namesakes = _namesakes(results)
    written: set[str] = set()
    for rows in _by_input(light_rows(results)):
        shots = list(captioned(rows, read, options, summary))
        if not shots:
            continue
        row, path = rows[0], path_of(rows[0])
        target = Path(os.path.splitext(path or "")[0] + ending)
        if path is None:
            summary.skip(
                "there is no file to write beside (-o FOLDER takes URLs and inline data)",
                row["id"],
                len(shots),
            )
        elif len(shots) < len(rows):
            summary.skip("another segment of the video was skipped", row["id"], len(shots))
        elif not os.path.isfile(path):
            summary.fail(row, f"{row['source']} is not there")
        elif path in namesakes:
            summary.skip(
                "two files would share one caption (rename one, or use -o FOLDER)",
                f"{row['id']} with {namesakes[path]}",
                len(shots),
            )
        elif path in written:
            summary.skip("an earlier row is about the same file", row["id"], len(shots))
        elif os.path.lexists(target) and not options.overwrite:
            summary.skip("the file exists (--overwrite replaces it)", target.name, len(shots))
        elif target.exists() and (target.samefile(results.path) or target.samefile(path)):
            summary.fail(row, f"{target} is an input")
        else:
            try:
                target.unlink(missing_ok=True)  # never write through a link
                with open(target, "xb") as file:
                    file.write(_content(" ".join(dict.fromkeys(shot.text for shot in shots)), options))
                written.add(path)
            except OSError as error:
                summary.fail(row, f"{target}: {error.strerror}")
    return len(written)


def _by_input(rows: Iterable[Record]) -> Iterator[list[Record]]:
    """Each row alone, but the segments of one video together."""
    number = 0

    def input_number(row: Record) -> int:
        nonlocal number
        number += not row.get("start")
        return number

    for _, group in itertools.groupby(rows, lambda row: (input_number(row), row["id"])):
        yield list(group)


def _namesakes(results: ResultFile) -> dict[str, str]:
    """For each file that shares its name but for the extension, the name of another that does."""
    by_stem: dict[str, tuple[str, ...]] = {}
    for row in results.rows(["source"]):
        if path := path_of(row):
            key = folded(os.path.splitext(path)[0])
            if path not in (known := by_stem.get(key, ())):
                by_stem[key] = (*known, path)
    return {
        path: os.path.basename(other)
        for paths in by_stem.values()
        for path, other in itertools.permutations(paths, 2)
        if _share_stem(path, other)
    }


def _share_stem(path: str, other: str) -> bool:
    """The disk knows whether `A.png` and `a.jpg` do."""
    twin = os.path.splitext(path)[0] + os.path.splitext(other)[1]
    return os.path.exists(twin) and os.path.exists(other) and os.path.samefile(twin, other)
