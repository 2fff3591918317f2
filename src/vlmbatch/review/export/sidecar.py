"""A text file for each image, under the image's own name, as kohya and diffusers trainers read them."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs.names import KINDS, RAW, extension, valid_text
from vlmbatch.options.review import ExportOptions
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.images import TrainingImage, place_images
from vlmbatch.review.export.job import ExportedColumn, ExportJob
from vlmbatch.review.export.log import ExportLog
from vlmbatch.review.export.names import apple_library, namesakes
from vlmbatch.review.rows import ReviewRow, group_by_input
from vlmbatch.review.writing import is_disk_full


def write(job: ExportJob) -> str:
    options = job.options
    ending = text_ending(options)
    chosen = job.select("text", "answers", "labels", "label")
    if options.output is None:
        _write_beside(job, chosen, ending)
        return f"{counted(job.exported, f'{ending} file')} beside the originals"

    def text_file(image: str) -> str:
        return os.path.splitext(image)[0] + ending

    written, images = 0, captioned(job, chosen)
    with ExportFolder(job, options.output) as folder:
        for image in place_images(
            job, folder, images, lambda image: image.stem(flat=True), companion=text_file
        ):
            folder.write(text_file(image.path), text_content(job, image.text))
            written += 1
    return f"{counted(written, 'image')}, each with a {ending} file, in {options.output}"


def text_ending(options: ExportOptions) -> str:
    ending = ".txt" if options.extension is None else "." + options.extension.removeprefix(".")
    if not re.fullmatch(r"(\.[\w-]+)+", ending) or extension(ending) in (*KINDS, "journal", "xmp"):
        raise UsageError(f"--extension {options.extension} does not suit a text file; try txt or caption.")
    return ending


def captioned(job: ExportJob, chosen: ExportedColumn) -> Iterator[TrainingImage]:
    """Gives an image for each row whose text is fit to train on."""
    texts = ((row, job.text_of(row, chosen, chosen.is_print)) for row in job.succeeded(chosen.step))
    return (TrainingImage(row, row.middle_time, text=text) for row, text in texts if text)


class SidecarNames:
    """Names the file that goes beside each original. `a.jpg` and `a.png` cannot both have `a.txt`."""

    def __init__(self, job: ExportJob, ending: str, goes_first: Callable[[str], bool] | None) -> None:
        """Without `goes_first` the original's extension is kept. With it, it picks among namesakes."""
        self._job = job
        self._ending = ending
        self._goes_first = goes_first
        paths = (row.path for row in job.results.rows(["source"], every=True) if row.path)
        self._namesakes = namesakes(paths) if goes_first else {}

    def beside(self, row: ReviewRow, count: int = 1) -> Path | None:
        """Returns the row's sidecar. If it can have none, `count` rows are counted as skipped."""
        job, path = self._job, row.path
        if path is None:
            job.skip("there is no file to write beside, as for a URL or inline data", row.name, count)
            return None
        if not os.path.isfile(path):
            job.fail(row, f"{row.location} is not there")
            return None
        if apple_library(os.path.dirname(path)):
            job.skip(
                "the file is inside a library of Apple Photos, which only Photos may change", row.name, count
            )
            return None
        if self._goes_first is None:
            return Path(path + self._ending)
        target = Path(os.path.splitext(path)[0] + self._ending)
        for other in self._namesakes.get(path, ()):
            if self._goes_first(other) or not self._goes_first(path):
                is_tie = self._goes_first(other) == self._goes_first(path)
                reason = "two files would share one sidecar" if is_tie else "its twin has the sidecar"
                job.skip(reason, f"{row['id']} with {os.path.basename(other)}", count)
                return None
        if target.exists() and (target.samefile(job.results.path) or target.samefile(path)):
            job.fail(row, f"{target} is an input")
            return None
        return target


@contextmanager
def exporting(job: ExportJob, row: ReviewRow, target: Path) -> Iterator[None]:
    """Counts a sidecar. One that cannot be written does not stop the others, unless the disk is full."""
    try:
        yield
        job.exported += 1
    except RowError as error:
        job.fail(row, error)
    except OSError as error:
        if is_disk_full(error):
            raise
        job.fail(row, f"{error.filename or target}: {error.strerror}")


def _write_beside(job: ExportJob, chosen: ExportedColumn, ending: str) -> None:
    names = SidecarNames(job, ending, goes_first=lambda path: extension(path) not in RAW)
    done: set[Path] = set()
    with ExportLog(job) as log:
        for rows in group_by_input(map(chosen.step.view, job.rows([chosen.step]))):
            found = [job.text_of(row, chosen, chosen.is_print) for row in rows if job.has_succeeded(row)]
            texts = list(filter(None, found))
            if not texts or not (target := names.beside(rows[0], len(texts))):
                continue
            if len(found if chosen.is_print else texts) < len(rows):
                job.skip("another segment or page of the file was skipped", rows[0].name, len(texts))
            elif target in done:
                job.skip("an earlier row is about the same file", rows[0].name, len(texts))
            else:
                text = "\n\n".join(texts) if chosen.is_print else " ".join(dict.fromkeys(texts))
                with exporting(job, rows[0], target):
                    log.write(target, text_content(job, text))
                done.add(target)


def text_content(job: ExportJob, text: str) -> bytes:
    return valid_text(f"{job.options.prefix}{text}{job.options.suffix}\n").encode()
