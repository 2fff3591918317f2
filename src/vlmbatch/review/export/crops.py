"""Each box as an image, in a folder for its label, with its caption beside it if a step gave one."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vlmbatch.conditions import OneBox
from vlmbatch.errors import RowError, UsageError
from vlmbatch.inputs.names import extension
from vlmbatch.media.crops import Cutter, cutting_order, pixel_edges
from vlmbatch.results.crops import CORNERS, boxes_in
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.images import TrainingImage, encoded, one_class_each
from vlmbatch.review.export.job import ExportedColumn, ExportJob
from vlmbatch.review.export.sidecar import text_content, text_ending
from vlmbatch.review.export.splits import file_of, held_out
from vlmbatch.review.export.vouched import crop_views
from vlmbatch.review.results import ResultStep, field_reader
from vlmbatch.review.rows import ReviewRow, texts_of
from vlmbatch.rows import Media, Record

_LOSSLESS = ("png", "gif", "bmp")


class _CropSteps(NamedTuple):
    """The steps that give the boxes, the folders' names and the captions."""

    boxes: ResultStep
    labels: ResultStep | None
    texts: ResultStep | None


class _CropFile(NamedTuple):
    box: Record  # in a video, with the time of its frame
    label: str
    text: str


_CropsOfRow = tuple[ReviewRow, list[_CropFile]]


def write(job: ExportJob) -> str:
    named = job.select().step if job.options.column else None
    steps, ending = _steps(job, named), text_ending(job.options)
    if steps.texts is None:
        job.options.refuse_unused("prefix", "suffix", "extension", why="here, as no step captioned the crops")

    def text_file(image: str) -> str:
        return os.path.splitext(image)[0] + ending

    def cut(found: _CropsOfRow, media: Media) -> list[tuple[bytes, str]]:
        row, crops = found
        cutter = Cutter(lambda time, size: job.originals.picture(media, time, row.page, size))
        is_lossless = bool(row.page) or extension(row.file_name) in _LOSSLESS
        return [encoded(cutter.cut(crop.box).image, is_lossless) for crop in crops]

    rows = filter(None, (_crops_of(job, steps, row) for row in job.rows([named or steps.boxes])))
    found = list(rows) if job.val_fraction else rows
    validation = held_out(job, ((row, [crop.label for crop in crops]) for row, crops in found))
    parts = ("train", "val") if job.val_fraction else ("",)
    written, used = 0, set()
    with ExportFolder(job, job.output) as folder:
        folder.make_folders(*parts)
        for (row, crops), files in job.originals.map(cut, ((one[0], one) for one in found)):
            if isinstance(files, RowError):
                job.fail(row, files)
                continue
            for (box, label, text), (content, suffix) in zip(crops, files, strict=True):
                parent = folder.label_folders(parts, label)[file_of(row) in validation]
                # A file is known by its box and not by its number, so a deleted box moves no other's edits.
                image, corners = TrainingImage(row, box.get("time")), [round(box[name]) for name in CORNERS]
                stem = f"{parent}/{image.stem(flat=True)}_{corners[0]}_{corners[1]}"
                key = f"{image.part} {corners} {label}"
                if path := folder.place(row, stem, suffix, content, key, text_file if text else None):
                    if text:
                        folder.write(text_file(path), text_content(job, text))
                    used.add(parent)
                    written += 1
    captions = f", each with a {ending} file," if steps.texts else ""
    return f"{counted(written, 'crop')}{captions} in {counted(len(used), 'folder')} in {job.output}"


def _steps(job: ExportJob, named: ResultStep | None) -> _CropSteps:
    """--column names the boxes, or a step on them that then goes before the others."""
    steps = [step for step in job.results.steps if step.column]
    finders = {step.name: step for step in steps if step.item.form == "boxes"}
    if not finders:
        raise UsageError(f"{job.results.path} has no boxes; this format needs the results of `localize`.")
    on_crops = [
        step
        for step in steps
        if step.settings.get("crops") in finders and step.name not in finders and step.kind.settable
    ]
    if named and named not in (*on_crops, *finders.values()):
        raise UsageError(f"--column must name boxes, or their crops' labels or texts, not {named.column}.")
    first = named or next(iter((*on_crops, *finders.values())))
    boxes = finders[first.settings["crops"]] if first in on_crops else first
    replaced = {step.settings.get("otherwise") for step in on_crops}  # by a second opinion
    own = [step for step in on_crops if step.settings["crops"] == boxes.name and step.name not in replaced]
    own = [named, *own] if named and named is not boxes else own
    labels = [step for step in own if step.item.form in ("label", "labels")]
    texts = (step for step in own if step.item.main == "caption" or (step is named and step not in labels))
    return _CropSteps(boxes, next(iter(labels), None), next(texts, None))


def _crops_of(job: ExportJob, steps: _CropSteps, whole: ReviewRow) -> _CropsOfRow | None:
    if not job.has_succeeded(view := steps.boxes.view(whole)):
        return None
    if not (boxes := boxes_in(view)):
        job.skip("the row has no box", view.name)
        return None
    row = view.with_columns(
        {name: view.get(name) for name in ("id", "source", "start", "end", "frame_times")}
    )
    frames = ([box for box in boxes if box.get("time") == at] for at in {box.get("time") for box in boxes})
    kept = [box for same in frames for box in one_class_each(job, TrainingImage(row), same)]
    if where := job.results.where:
        stored = whole.stored  # --min-score has taken no box from it
        found = boxes_in({own: stored.get(column) for own, column in steps.boxes.columns.items()}) or []
        each = ((box, OneBox(steps.boxes.column, number, len(found))) for number, box in enumerate(found))
        boxes_taken = [box for box, one in each if where.takes(stored.get, whole.name, one)]
        kept = [box for box in kept if box in boxes_taken]
    labels, texts = (crop_views(step, whole) if step else [] for step in (steps.labels, steps.texts))
    size, crops = (view.get("width"), view.get("height")), dict[object, _CropFile]()
    for number, box in enumerate(boxes):
        if all(size) and pixel_edges(box, size) is None:  # type: ignore[arg-type]
            job.note("Dropped", "the box has no area", row.name)
        elif box in kept:
            box = box | {"time": row.middle_time} if row.is_video and box.get("time") is None else box
            for crop in _files_of(job, steps, row, box, labels[number:][:1], texts[number:][:1]):
                crops.setdefault((crop.label, box.get("time"), *(round(box[name]) for name in CORNERS)), crop)
    return (row, sorted(crops.values(), key=lambda crop: cutting_order(crop.box))) if crops else None


def _files_of(
    job: ExportJob,
    steps: _CropSteps,
    row: ReviewRow,
    box: Record,
    label: list[ReviewRow],
    text: list[ReviewRow],
) -> Iterator[_CropFile]:
    """Gives a file for each of the box's labels. `label` and `text` hold its results, if it has such."""
    names, caption = [box["label"]], ""
    if steps.labels:
        names = texts_of(label[0].get(steps.labels.item.main)) if label else []
        if not names:
            return job.skip("the crop has no label, or none that passes --min-score", row.name)
    if steps.texts:
        step = replace(steps.texts, kind=steps.texts.item)
        if not (text and text[0].get(step.main)):
            return job.skip("the crop has no caption", row.name)
        if not (caption := job.text_of(text[0], ExportedColumn(step, field_reader(step.main)))):
            return
    yield from (_CropFile(box, name, caption) for name in names)
