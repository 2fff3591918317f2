"""The Ultralytics layout: images/ and labels/, each with train/ and val/, and a data.yaml."""

import hashlib
import os

from vlmbatch.errors import UsageError
from vlmbatch.review.export.detection import CLASS_MAP, Classes, boxes_of, gather
from vlmbatch.review.export.folder import Folder, default_folder
from vlmbatch.review.export.images import Shot, place_images
from vlmbatch.review.export.job import ExportOptions, Summary, counted
from vlmbatch.review.export.originals import Originals
from vlmbatch.store.reader import ResultFile

_FOLDERS = ("images/train", "images/val", "labels/train", "labels/val")


def export(results: ResultFile, options: ExportOptions, summary: Summary) -> None:
    if not 0 <= options.val_fraction < 1:
        raise UsageError("--val-fraction must be at least 0 and below 1.")
    root = options.output or default_folder(results, "yolo")
    shots, classes = gather(results, root, options, summary)
    held_out = _held_out({shot.row["id"] for shot in shots}, options)
    counts, boxes = {"train": 0, "val": 0}, 0

    def split_of(shot: Shot) -> str:
        return "val" if shot.row["id"] in held_out else "train"

    def stem(shot: Shot) -> str:
        return f"images/{split_of(shot)}/{shot.stem(flat=True)}"

    with (
        Folder(root, results, options, "data.yaml", CLASS_MAP) as folder,
        Originals(results, options.no_remote) as originals,
    ):
        with folder.create(CLASS_MAP) as file:
            file.write(classes.to_json())
        for name in _FOLDERS:
            if folder.subfolder(name) != name:
                raise UsageError(f"{root / name} is taken by a file or a link; name another folder with -o.")
        for image in place_images(shots, stem, folder, originals, summary):
            width, height = image.width, image.height
            lines = [
                f"{number} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
                f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
                for number, (x1, y1, x2, y2), _ in boxes_of(image, classes, summary)
            ]
            with folder.create(
                "labels" + os.path.splitext(image.path)[0].removeprefix("images") + ".txt"
            ) as file:
                file.write("".join(lines).encode())
            counts[split_of(image.shot)] += 1
            boxes += len(lines)
        with folder.create("data.yaml") as file:
            file.write(_data_yaml(classes, "val" if counts["val"] else "train").encode())
    summary.headline = (
        f"Wrote {counted(sum(counts.values()), 'image')} "
        f"({counts['train']:,} train, {counts['val']:,} val) with "
        f"{counted(boxes, 'box', 'boxes')} of {counted(len(classes.names), 'class', 'classes')} to {root}."
    )


def _held_out(ids: set[str], options: ExportOptions) -> set[str]:
    """By a hash of the id, so that new rows move no old one, and a video's frames stay together."""
    draws = {
        id: int.from_bytes(hashlib.sha256(f"{options.seed} {id}".encode()).digest()[:6]) / 2**48 for id in ids
    }
    held_out = {id for id, draw in draws.items() if draw < options.val_fraction}
    if options.val_fraction and len(ids) > 1:  # training needs both parts
        held_out.add(min(draws, key=draws.__getitem__))
        held_out.discard(max(draws, key=draws.__getitem__))
    return held_out if len(ids) > 1 else set()


def _data_yaml(classes: Classes, validation: str) -> str:
    """Without a `path`, the folders are found beside the file, so the export can be moved."""
    names = "".join(f"\n  {number}: {_quoted(name)}" for number, name in enumerate(classes.names))
    return (
        f"train: images/train\nval: images/{validation}\nnc: {len(classes.names)}\nnames:{names or ' {}'}\n"
    )


def _quoted(text: str) -> str:
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text) + '"'
