"""One folder for each label, with links to the files that got it."""

import os
from collections.abc import Iterator

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import KINDS, extension
from vlmbatch.media.images import open_image
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.names import safe_name, stem_of
from vlmbatch.review.rows import ReviewRow, manifest_of, texts_of
from vlmbatch.rows import Media

_NO_LABEL = "_unlabelled"
_LabelledRow = tuple[ReviewRow, list[str]]


def write(job: ExportJob) -> str:
    step, read = job.results.select(job.options.column, ("labels", "label", "boxes", "query", "group"))
    written, used = 0, set()

    def labelled() -> Iterator[tuple[ReviewRow, _LabelledRow]]:
        seen: set[tuple[object, str]] = set()  # a video goes once under each label that a segment got
        for row in job.succeeded(step):
            if not (source := row.get("source")):
                job.skip("the row names no file", row["id"])
                continue
            key = (source, row["id"]) if manifest_of(source) else source
            if labels := [label for label in texts_of(read(row)) or [""] if (key, label) not in seen]:
                seen.update((key, label) for label in labels)
                yield row, (row, labels)
            else:
                job.skip("an earlier row gave the file the same label", row["id"])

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

    with ExportFolder(job, job.output) as folder:
        for (row, labels), file in job.originals.map(original, labelled()):
            if isinstance(file, RowError):
                job.fail(row, file)
                continue
            for label in labels:
                parent = folder.subfolder(safe_name(label or _NO_LABEL), label)
                if folder.place(row, f"{parent}/{stem_of(row['id'], flat=True)}", *file, key=label):
                    used.add(parent)
                    written += 1
    return f"{counted(written, 'file')} in {counted(len(used), 'folder')} in {job.output}"
