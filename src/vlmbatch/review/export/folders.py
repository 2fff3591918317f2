"""One folder for each label, with links to the files that got it."""

import os
from collections.abc import Iterator

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import KINDS, extension
from vlmbatch.media.images import open_image
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder, safe_name, stem_of
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.rows import file_name, manifest_of, path_of, read_rows, texts_of, value_reader
from vlmbatch.rows import Media, Record

_NO_LABEL = "_unlabelled"
_LabelledRow = tuple[Record, list[str]]


def write(job: ExportJob) -> str:
    read = value_reader(job.results, job.options.column, ("labels", "label", "boxes"))
    written, used = 0, set()

    def labelled() -> Iterator[tuple[Record, _LabelledRow]]:
        seen: set[tuple[object, str]] = set()  # a video goes once under each label that a segment got
        for row in job.succeeded(read_rows(job.results)):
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
        name = file_name(item[0])
        ending = os.path.splitext(name)[1] if extension(name) in KINDS else None
        with job.originals.open(media) as file:
            if ending is None:
                image = open_image(file)
                ending = f".{image.format.lower()}" if image and image.format else ""
            file.seek(0)
            return ending, path_of(item[0]) or file.read()

    with ExportFolder(job.output, job) as folder:
        for (row, labels), file in job.originals.map(original, labelled()):
            if isinstance(file, RowError):
                job.fail(row, file)
                continue
            for label in labels:
                parent = folder.subfolder(safe_name(label or _NO_LABEL), key=label)
                folder.place(parent, stem_of(row["id"], flat=True), *file)
                used.add(parent)
                written += 1
    return f"Sorted {counted(written, 'file')} into {counted(len(used), 'folder')} in {job.output}."
