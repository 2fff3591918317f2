"""One folder for each label, with links to the files that got it. With a split, it is a training set."""

import os
from collections.abc import Iterator

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import KINDS, extension
from vlmbatch.media.images import open_image
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.names import stem_of
from vlmbatch.review.export.splits import file_of, held_out
from vlmbatch.review.export.truth import true_labels
from vlmbatch.review.rows import ReviewRow, texts_of
from vlmbatch.rows import Media

_NO_LABEL = "_unlabelled"
_LabelledRow = tuple[ReviewRow, list[str]]


def write(job: ExportJob) -> str:
    step, read = job.select("labels", "label", "boxes", "group")
    truths = true_labels(job) if job.is_for_training and not job.options.column else []
    truth = next((truth for truth in truths if truth.fits and truth.step is step), None)
    rows = job.rows([step], is_spared=truth.replaces if truth else None)
    written, used = 0, set()

    def labelled() -> Iterator[tuple[ReviewRow, _LabelledRow]]:
        seen: set[tuple[object, str]] = set()  # a video goes once under each label that a segment got
        for whole in rows:
            if not job.has_succeeded(row := step.view(whole)):
                continue
            if not (names := texts_of(truth.of(whole) if truth else read(row))) and job.is_for_training:
                job.skip("the row has no label to train on", row.name)
                continue
            if not (source := row.get("source")):
                job.skip("the row names no file", row.name)
                continue
            key = file_of(row)
            if labels := [label for label in names or [""] if (key, label) not in seen]:
                seen.update((key, label) for label in labels)
                small = row.with_columns({"id": row["id"], "source": source, "end": row.get("end")})
                yield small, (small, labels)
            else:
                job.skip("an earlier row gave the file the same label", row.name)

    def original(item: _LabelledRow, media: Media) -> tuple[str, str | bytes]:
        """Returns the file's extension, and its path or else its bytes."""
        name = item[0].file_name
        ending = os.path.splitext(name)[1] if extension(name) in KINDS else None
        with job.originals.open(media) as file:
            if ending is None:
                image = open_image(file)
                ending = f".{image.format.lower()}" if image and image.format else ""
            file.seek(0)
            return ending, item[0].path or file.read()

    items = list(labelled()) if job.val_fraction else labelled()
    validation = held_out(job, (item for _, item in items))
    parts = ("train", "val") if job.val_fraction else ("",)
    with ExportFolder(job, job.output) as folder:
        folder.make_folders(*parts)
        for (row, labels), file in job.originals.map(original, items):
            if isinstance(file, RowError):
                job.fail(row, file)
                continue
            for label in labels:
                parent = folder.label_folders(parts, label, label or _NO_LABEL)[file_of(row) in validation]
                if folder.place(row, f"{parent}/{stem_of(row['id'], flat=True)}", *file, key=label):
                    used.add(parent)
                    written += 1
    return f"{counted(written, 'file')} in {counted(len(used), 'folder')} in {job.output}"
