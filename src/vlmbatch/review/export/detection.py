"""The COCO and YOLO formats, which both have one entry for each image and a class for each phrase."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import yaml

from vlmbatch.errors import UsageError
from vlmbatch.results.terminal import counted
from vlmbatch.review.export.destination import ExportFolder
from vlmbatch.review.export.images import (
    TrainingImage,
    corners_within,
    images_and_file,
    images_of,
    one_class_each,
    place_images,
)
from vlmbatch.review.export.job import ExportJob
from vlmbatch.review.export.sidecar import captioned
from vlmbatch.review.export.splits import file_of, held_out
from vlmbatch.review.results import ResultStep
from vlmbatch.review.rows import texts_of
from vlmbatch.rows import Record
from vlmbatch.tasks.lists import read_list
from vlmbatch.tasks.templates import cell_items

_CLASS_MAP = "class-map.json"
_YOLO_FOLDERS = ("images/train", "images/val", "labels/train", "labels/val")
_Corners = tuple[float, float, float, float]
_ClassBox = tuple[int, _Corners, float | None]  # class, corners and score


class _ClassIds:
    """Numbers classes from 0 in order of first appearance. A phrase that has no class becomes one."""

    def __init__(self, known: Iterable[tuple[str, str]]) -> None:
        self.names: list[str] = []
        self._phrases: dict[str, tuple[str, int]] = {}
        self._numbers: dict[str, int] = {}
        for phrase, name in known:
            self._phrases[_compared(phrase)] = phrase, self._number_of(name)

    def add(self, phrases: Iterable[str]) -> None:
        """Adds phrases in sorted order, so that ids do not depend on the order of the rows."""
        for phrase in sorted(phrases, key=lambda phrase: (_compared(phrase), phrase)):
            if _compared(phrase) not in self._phrases:
                self._phrases[_compared(phrase)] = phrase, self._number_of(phrase.strip())

    def id_of(self, phrase: str) -> int:
        return self._phrases[_compared(phrase)][1]

    def save(self, folder: ExportFolder, root: Path) -> None:
        """A saved map that was edited has been read, so it can be rewritten to hold new phrases too."""
        pairs = sorted(self._phrases.values(), key=lambda pair: pair[1])
        mapping = {phrase: self.names[number] for phrase, number in pairs}
        saved = root / _CLASS_MAP
        content = json.dumps(mapping, ensure_ascii=False, indent=2).encode() + b"\n"
        if saved.is_file() and set(_read_class_map(saved)) < set(mapping.items()):
            folder.replace(_CLASS_MAP, content, digest=hashlib.sha256(content).hexdigest())
        else:
            folder.write(_CLASS_MAP, content)

    def _number_of(self, name: str) -> int:
        number = self._numbers.setdefault(_compared(name), len(self.names))
        if number == len(self.names):
            self.names.append(name)
        return number


def write_coco(job: ExportJob) -> str:
    results, (root, name) = job.results, images_and_file(job.output, "annotations.json")
    if not (job.options.column or results.step("boxes", "text")):
        raise UsageError(f"{results.path} has neither boxes nor captions, which are what COCO files hold.")
    step = (selection := job.select("boxes", "text")).step
    if step.kind.form == "boxes":
        images, classes = _gather(job, step, root)
    else:
        job.options.refuse_unused("class_map", why="on captions")
        images, classes = list(captioned(job, selection)), None
    validation = held_out(job, ((image.row, ()) for image in images))
    train, val = (f"{os.path.splitext(name)[0]}-{part}.json" for part in ("train", "val"))
    about = {"info": {"description": f"Model-labelled by {step.settings.get('model') or 'vlmbatch'}"}}
    documents: dict[str, Record] = {
        each: about | {"licenses": [], "images": [], "annotations": []}
        for each in ((train, val) if job.options.val_fraction else (name,))
    }
    number = count = 0
    with ExportFolder(job, root, *documents, _CLASS_MAP) as folder:
        if classes:
            classes.save(folder, root)
        for number, image in enumerate(place_images(job, folder, images, TrainingImage.stem), 1):
            document = documents.get(name) or documents[val if file_of(image.row) in validation else train]
            entry = {"id": number, "file_name": image.path, "width": image.size[0], "height": image.size[1]}
            time = {} if image.time is None else {"time": image.time}
            document["images"].append(entry | {"row_id": image.row["id"]} | time)
            found = _boxes(job, image, classes) if classes else None
            for annotation in [{"caption": image.text}] if found is None else map(_instance, found):
                count += 1
                document["annotations"].append({"id": count, "image_id": number} | annotation)
        for each, document in documents.items():
            if classes:
                names = enumerate(classes.names, 1)
                document["categories"] = [{"id": id, "name": one, "supercategory": one} for id, one in names]
            with folder.create(each) as file:  # in ASCII, as pycocotools reads in the locale's encoding
                file.write(json.dumps(document).encode())
        folder.retire(*{name, train, val} - documents.keys())
    files = " and ".join(os.path.normpath(root / each) for each in documents)
    return f"{counted(count, 'annotation')} in {files}, and {counted(number, 'image')} in {root}"


def _instance(box: _ClassBox) -> Record:
    number, (x1, y1, x2, y2), score = box
    bbox = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
    instance = {"category_id": number + 1, "bbox": bbox, "area": round((x2 - x1) * (y2 - y1), 2)}
    return instance | {"iscrowd": 0} | ({} if score is None else {"score": score})


def write_yolo(job: ExportJob) -> str:
    """Writes the Ultralytics layout: images/ and labels/, each with train/ and val/, and a data.yaml."""
    root = job.output
    step = job.select().step if job.options.column else job.results.step("boxes")
    if step is None or step.kind.form != "boxes":
        raise UsageError(f"{job.results.path} has no boxes; this format needs the results of `localize`.")
    images, classes = _gather(job, step, root)
    validation = held_out(job, ((image.row, ()) for image in images))
    counts, boxes = {"train": 0, "val": 0}, 0

    def stem(image: TrainingImage) -> str:
        return f"images/{'val' if file_of(image.row) in validation else 'train'}/{image.stem(flat=True)}"

    with ExportFolder(job, root, "data.yaml", _CLASS_MAP) as folder:
        classes.save(folder, root)
        folder.make_folders(*_YOLO_FOLDERS)
        for image in place_images(job, folder, images, stem, companion=_label_file):
            width, height = image.size
            lines = [
                f"{number} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
                f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
                for number, (x1, y1, x2, y2), _ in _boxes(job, image, classes)
            ]
            content, label_file = "".join(lines).encode(), _label_file(image.path)
            if folder.entry(label_file).get("digest") != hashlib.sha256(content).hexdigest():
                # Ultralytics trusts its cache of the labels while the sum of their sizes is the same.
                (root / label_file).parent.with_suffix(".cache").unlink(missing_ok=True)
            folder.write(label_file, content, may_be_empty=True)
            counts[image.path.split("/")[1]] += 1
            boxes += len(lines)
        # Without a `path`, the folders are found beside the file, so the export can be moved.
        about = {"train": "images/train", "val": "images/val" if counts["val"] else "images/train"}
        names = {"nc": len(classes.names), "names": dict(enumerate(classes.names))}
        folder.write("data.yaml", yaml.safe_dump(about | names, sort_keys=False, allow_unicode=True).encode())
    return (
        f"{counted(sum(counts.values()), 'image')} "
        f"({counts['train']:,} train, {counts['val']:,} val) with "
        f"{counted(boxes, 'box', 'boxes')} of {counted(len(classes.names), 'class', 'classes')} in {root}"
    )


def _label_file(image: str) -> str:
    return f"labels/{os.path.splitext(image)[0].removeprefix('images/')}.txt"


def _gather(job: ExportJob, step: ResultStep, root: Path) -> tuple[list[TrainingImage], _ClassIds]:
    """Merges the rows about each image. An image is left out if one of them has no boxes to give."""
    class_map = job.options.class_map or (root / _CLASS_MAP if (root / _CLASS_MAP).is_file() else None)
    classes = _ClassIds(_read_class_map(class_map, job.options.encoding) if class_map else ())
    asked = texts_of(step.settings.get("queries"))
    phrases = {phrase for phrase in asked if "{" not in phrase}  # one with a `{column}` is a template
    query = job.results.find_column("query") or job.results.find_column("queries") or ""
    images: dict[tuple[object, float | None], TrainingImage] = {}
    failed = set()
    for row in map(step.view, job.rows([step])):
        file = file_of(row), row.page
        phrases.update(texts_of(cell_items(row.get(query))), texts_of(row[step.main]))
        if not (
            job.has_succeeded(row) and job.is_finished(step, row)
        ):  # missing boxes would pass for background
            failed.add((file, row.get("start") or 0))
            continue
        kept = ("id", "source", "width", "height", "start", "end", "frame_times")
        for image in images_of(
            row.with_columns({name: row.get(name) for name in kept}), row[step.main] or []
        ):
            known = images.setdefault((file, image.time), image)
            known.boxes += [box for box in image.boxes if box not in known.boxes]
    classes.add(phrases)
    for key, image in list(images.items()):
        if (key[0], image.row["start"] or 0) in failed:
            job.skip("another row about the same image was left out", images.pop(key).row.name)
    return list(images.values()), classes


def _boxes(job: ExportJob, image: TrainingImage, classes: _ClassIds) -> list[_ClassBox]:
    """Returns the distinct boxes, clipped to the image."""
    found: dict[tuple[int, _Corners], float | None] = {}
    for box in one_class_each(job, image):
        x1, y1, x2, y2 = corners_within(box, image.size)
        if x1 < x2 and y1 < y2:
            found.setdefault((classes.id_of(box["label"]), (x1, y1, x2, y2)), box.get("score"))
        else:
            job.note("Dropped", "the box has no area", image.row.name)
    return [(*key, score) for key, score in found.items()]


def _compared(phrase: str) -> str:
    """Returns the form in which two phrases, or two classes, are the same."""
    return " ".join(unicodedata.normalize("NFKC", phrase).casefold().split())


def _read_class_map(path: Path, encoding: str | None = None) -> list[tuple[str, str]]:
    """Reads a JSON object from phrase to class, lines of `phrase,class`, or lines of class names alone."""
    pairs: list[tuple[str, str]] = []
    names: dict[str, str] = {}
    for item in read_list(path, encoding, ("phrase",), "class", separators="\t=:;,"):
        cells = [cell for cell in (item.text, *item.details) if cell]
        if len(cells) > 2:
            raise UsageError(f"{item.place}: it has {len(cells)} cells, not a phrase and its class.")
        phrase, name = cells[0], cells[-1]
        if _compared(first := names.setdefault(_compared(phrase), name)) != _compared(name):
            raise UsageError(f"{path} gives {phrase!r} two classes: {first!r} and {name!r}.")
        pairs.append((phrase, name))
    if not pairs and path.suffix != ".json":  # an export that found no boxes writes an empty object
        raise UsageError(f"{path} names no class.")
    return pairs
