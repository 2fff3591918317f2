"""A text file for each image, under the image's own name, as kohya and diffusers trainers read them."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import KINDS, extension, valid_text
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder, folded
from vlmbatch.review.export.images import TrainingImage, place_images
from vlmbatch.review.export.job import ExportJob, ExportOptions
from vlmbatch.review.rows import (
    ValueReader,
    early_stop,
    group_segments,
    middle_time,
    path_of,
    read_rows,
    texts_of,
    value_reader,
)
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile


def write(job: ExportJob) -> str:
    options = job.options
    ending = "." + options.extension.removeprefix(".")
    if not re.fullmatch(r"(\.[\w-]+)+", ending) or extension(ending) in (*KINDS, "journal"):
        raise UsageError(f"--extension {options.extension} does not suit a text file; try txt or caption.")
    read = value_reader(job.results, options.column, ("caption", "answers", "labels", "label"))
    if options.output is None:
        return f"Wrote {counted(_write_beside(job, read, ending), f'{ending} file')} beside the originals."
    written = 0
    with ExportFolder(options.output, job) as folder:
        images = captioned(job, read_rows(job.results), read)
        for image in place_images(job, folder, images, lambda image: image.stem(flat=True), companion=ending):
            folder.write(os.path.splitext(image.path)[0] + ending, _content(image.text, options))
            written += 1
    return f"Wrote {counted(written, 'image')}, each with a {ending} file, to {options.output}."


def captioned(job: ExportJob, rows: Iterable[Record], read: ValueReader) -> Iterator[TrainingImage]:
    """Yields the rows whose text is fit to train on. It is put on one line, as trainers expect."""
    for row in job.succeeded(rows):
        text = " ".join(", ".join(texts_of(read(row))).split())
        if early_stop(row) and not job.options.include_unfinished:
            job.skip("the text was cut off or looped (--include-unfinished keeps it)", row["id"])
        elif not text:
            job.skip("the row has no text", row["id"])
        else:
            yield TrainingImage(row, middle_time(row), text=text)


def _content(text: str, options: ExportOptions) -> bytes:
    return valid_text(f"{options.prefix}{text}{options.suffix}\n").encode()


def _write_beside(job: ExportJob, read: ValueReader, ending: str) -> int:
    results, options = job.results, job.options
    namesakes = _namesakes(results)
    written: set[str] = set()
    for rows in group_segments(read_rows(results)):
        images = list(captioned(job, rows, read))
        if not images:
            continue
        row, path = rows[0], path_of(rows[0])
        target = Path(os.path.splitext(path or "")[0] + ending)
        reason, example = "", row["id"]
        if path is None:
            reason = "there is no file to write beside (-o FOLDER takes URLs and inline data)"
        elif len(images) < len(rows):
            reason = "another segment of the video was skipped"
        elif not os.path.isfile(path):
            job.fail(row, f"{row['source']} is not there")
        elif path in namesakes:
            reason = "two files would share one caption (rename one, or use -o FOLDER)"
            example = f"{row['id']} with {namesakes[path]}"
        elif path in written:
            reason = "an earlier row is about the same file"
        elif os.path.lexists(target) and not options.overwrite:
            reason, example = "the file exists (--overwrite replaces it)", target.name
        elif target.exists() and (target.samefile(results.path) or target.samefile(path)):
            job.fail(row, f"{target} is an input")
        else:
            try:
                target.unlink(missing_ok=True)  # never write through a link
                with open(target, "xb") as file:
                    file.write(_content(" ".join(dict.fromkeys(image.text for image in images)), options))
                written.add(path)
            except OSError as error:
                job.fail(row, f"{target}: {error.strerror}")
        if reason:
            job.skip(reason, example, len(images))
    return len(written)


def _namesakes(results: ResultFile) -> dict[str, str]:
    """Maps each file to the name of another that differs only in its extension, if there is one."""
    by_stem = defaultdict(list)
    for path in dict.fromkeys(filter(None, map(path_of, results.rows(["source"])))):
        by_stem[folded(os.path.splitext(path)[0])].append(path)
    return {
        path: os.path.basename(other)
        for paths in by_stem.values()
        for path, other in itertools.permutations(paths, 2)
        if _share_stem(path, other)
    }


def _share_stem(path: str, other: str) -> bool:
    """Asks the file system, which decides whether `A.png` and `a.jpg` have the same stem."""
    twin = os.path.splitext(path)[0] + os.path.splitext(other)[1]
    return os.path.exists(twin) and os.path.exists(other) and os.path.samefile(twin, other)
