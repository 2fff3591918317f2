"""COCO annotations: boxes as an instances file, or captions as a captions file."""

import json
from collections.abc import Iterable

from vlmbatch.errors import UsageError
from vlmbatch.files import replacing
from vlmbatch.review.export.detection import CLASS_MAP, Classes, boxes_of, gather
from vlmbatch.review.export.folder import Folder, check_replaceable, default_folder
from vlmbatch.review.export.images import Placed, Shot, place_images
from vlmbatch.review.export.job import ExportOptions, Summary, counted
from vlmbatch.review.export.originals import Originals
from vlmbatch.review.export.sidecar import captioned
from vlmbatch.rows import Record
from vlmbatch.store.reader import ResultFile


def export(results: ResultFile, options: ExportOptions, summary: Summary) -> None:
    target = options.output or default_folder(results, "coco")
    if target.suffix.lower() == ".json":
        root = target.with_name(target.stem + "-images")
    else:
        root, target = target / "images", target / "annotations.json"
    shots: Iterable[Shot]
    if "boxes" in results.schema.names:
        shots, classes = gather(results, root, options, summary)
    elif "caption" in results.schema.names:
        shots, classes = captioned(results.rows(), lambda row: row["caption"], options, summary), None
    else:
        raise UsageError(f"{results.path} has neither boxes nor captions, which are what COCO files hold.")
    check_replaceable(target, results, options.overwrite)
    images: list[Record] = []
    annotations: list[Record] = []
    with (
        Folder(root, results, options, CLASS_MAP) as folder,
        Originals(results, options.no_remote) as originals,
    ):
        if classes:
            with folder.create(CLASS_MAP) as file:
                file.write(classes.to_json())
        for number, image in enumerate(place_images(shots, Shot.stem, folder, originals, summary), 1):
            entry = {"id": number, "file_name": image.path, "width": image.width, "height": image.height}
            time = {} if image.shot.time is None else {"time": image.shot.time}
            images.append(entry | {"row_id": image.shot.row["id"]} | time)
            for found in _instances(image, classes, summary) if classes else [{"caption": image.shot.text}]:
                annotations.append({"id": len(annotations) + 1, "image_id": number} | found)
    document = {
        "info": {"description": f"Model-labelled by {(results.settings or {}).get('model') or 'vlmbatch'}"},
        "licenses": [],
        "images": images,
        "annotations": annotations,
    }
    if classes:
        document["categories"] = [
            {"id": number, "name": name, "supercategory": name}
            for number, name in enumerate(classes.names, 1)
        ]
    with replacing(target) as file:
        file.write(json.dumps(document).encode())  # ASCII, because pycocotools reads in the locale's encoding
    summary.headline = (
        f"Wrote {counted(len(annotations), 'annotation')} to {target}, "
        f"and {counted(len(images), 'image')} to {root}."
    )


def _instances(image: Placed, classes: Classes, summary: Summary) -> list[Record]:
    return [
        {
            "category_id": number + 1,
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "area": round((x2 - x1) * (y2 - y1), 2),
            "iscrowd": 0,
        }
        | ({} if score is None else {"score": score})
        for number, (x1, y1, x2, y2), score in boxes_of(image, classes, summary)
    ]
