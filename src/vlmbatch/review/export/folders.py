"""One folder for each label, with links to the files that got it."""

import os
from collections.abc import Iterator

from vlmbatch.errors import RowError
from vlmbatch.inputs.names import KINDS, extension
from vlmbatch.media.images import open_image
from vlmbatch.review.export.columns import light_rows, texts_of, value_reader
from vlmbatch.review.export.folder import Folder, default_folder
from vlmbatch.review.export.inline import is_manifest
from vlmbatch.review.export.job import ExportOptions, Summary, counted
from vlmbatch.review.export.names import safe_name, stem_of
from vlmbatch.review.export.originals import Originals, name_of, path_of
from vlmbatch.rows import Media, Record
from vlmbatch.store.reader import ResultFile

_NO_LABEL = "_unlabelled"
Job = tuple[Record, list[str]]


def export(results: ResultFile, options: ExportOptions, summary: Summary) -> None:
    read = value_reader(results, options.column, ("labels", "label", "boxes"))
    root = options.output or default_folder(results, "folders")
    written, used = 0, set()

    def jobs() -> Iterator[tuple[Record, Job]]:
        seen: set[tuple[object, str]] = set()  # a video goes once under each label that a segment got
        for row in summary.succeeded(light_rows(results)):
            if not (source := row.get("source")):
                summary.skip("the row names no file", row["id"])
                continue
            key = (source, row["id"]) if is_manifest(source) else source
            if labels := [label for label in texts_of(read(row)) or [""] if (key, label) not in seen]:
                seen.update((key, label) for label in labels)
                yield row, (row, labels)
            else:
                summary.skip("an earlier row gave the file the same label", row["id"])

    with Folder(root, results, options) as folder, Originals(results, options.no_remote) as originals:
        for (row, labels), file in originals.each(lambda job, media: _file(job[0], media, originals), jobs()):
            if isinstance(file, RowError):
                summary.fail(row, file)
                continue
            for label in labels:
                parent = folder.subfolder(safe_name(label or _NO_LABEL), key=label)
                folder.place(parent, stem_of(row["id"], flat=True), *file)
                used.add(parent)
                written += 1
    summary.headline = f"Sorted {counted(written, 'file')} into {counted(len(used), 'folder')} in {root}."


def _file(row: Record, media: Media, originals: Originals) -> tuple[str, str | bytes]:
    """The extension, and the path or the bytes, of the original as it is."""
    name = name_of(row)
    ending = os.path.splitext(name)[1] if extension(name) in KINDS else None
    with originals.open(media) as file:
        if ending is None:
            image = open_image(file)
            ending = f".{image.format.lower()}" if image and image.format else ""
        file.seek(0)
        return ending, path_of(row) or file.read()
