"""Label Studio tasks with the results as predictions, their images, and the labelling config that fits."""

import json
import os
from collections.abc import Iterator
from urllib.parse import quote

from lxml import etree

from vlmbatch.errors import UsageError
from vlmbatch.inputs.values import without_surrogates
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
from vlmbatch.review.export.xmp.packet import xml_text
from vlmbatch.review.results import ResultStep
from vlmbatch.review.rows import ReviewRow, as_text, texts_of
from vlmbatch.rows import Record

_CHOICES = {"label": "single", "labels": "multiple", "group": "single"}  # by the form of the result
_MAX_QUESTIONS = 100


class _LabelConfig:
    """Collects the controls and their labels as the predictions use them."""

    def __init__(self) -> None:
        self._view = etree.Element("View")
        etree.SubElement(self._view, "Image", name="image", value="$image", zoom="true")
        self._controls: dict[tuple[str, str], tuple[etree._Element, set[str]]] = {}

    def to_bytes(self) -> bytes:
        return etree.tostring(self._view, encoding="UTF-8", pretty_print=True)

    def control(self, step: ResultStep, title: str = "", labels: list[str] | None = None) -> str:
        """Returns the name of the step's control, or of the one for a question or field that it has."""
        if (step.column, title) not in self._controls:
            self._controls[step.column, title] = self._add(step, title), set()
        element, known = self._controls[step.column, title]
        for label in labels or ():
            if label not in known:
                known.add(label)
                # Annotations hold the alias, so the label comes back as it was.
                names = {"value": _literal(label)} | ({"alias": label} if "$" in label else {})
                etree.SubElement(element, "Label" if step.kind.form == "boxes" else "Choice", names)
        return element.get("name")

    def _add(self, step: ResultStep, title: str) -> etree._Element:
        if len(self._controls) > _MAX_QUESTIONS:
            raise UsageError("The rows have too many different questions for one labelling config.")
        name = f"{step.column}_{len(self._controls) + 1}" if title or step.column == "image" else step.column
        etree.SubElement(self._view, "Header", value=_literal(title or step.column))
        if step.kind.form == "boxes":
            return etree.SubElement(self._view, "RectangleLabels", name=name, toName="image")
        if choice := _CHOICES.get(step.kind.form):
            return etree.SubElement(self._view, "Choices", name=name, toName="image", choice=choice)
        return etree.SubElement(
            self._view, "TextArea", name=name, toName="image", editable="true", maxSubmissions="1", rows="2"
        )


def write(job: ExportJob) -> str:
    results, (root, name) = job.results, images_and_file(job.output, "tasks.json")
    config_name = "../config.xml" if root.parent == job.output else f"{os.path.splitext(name)[0]}.xml"
    steps = [step for step in results.steps if step.kind.form != "vector" and step.main != "group"]
    chosen, offered = [], ["id", *(step.column for step in steps), *results.own_columns]
    for each in job.columns:
        column, fields = results.find_field(each)
        if fields or column not in offered:
            raise UsageError(f"A task cannot hold {each} alone; --columns takes {', '.join(offered)}.")
        chosen.append(column)
    steps = [step for step in steps if step.column in chosen] or steps
    if not steps:
        raise UsageError(
            f"{results.path} has no captions, labels, answers or boxes to check in Label Studio."
        )
    own_columns = [column for column in results.own_columns if not chosen or column in chosen]
    config = _LabelConfig()
    for step in steps:
        phrases = (phrase for phrase in _labels(step.settings.get("queries")) if "{" not in phrase)
        if labels := list(phrases) if step.kind.form == "boxes" else _labels(step.settings.get("labels")):
            config.control(step, labels=labels)
    rows = (row for row in job.rows(steps) if job.has_succeeded(*(step.view(row) for step in steps)))
    box_column = next((step.column for step in steps if step.kind.form == "boxes"), "")
    images = (image for row in rows for image in images_of(row, row[box_column] if box_column else None))
    written = 0
    with ExportFolder(job, root, name, config_name) as folder:
        with folder.create(name) as file:
            file.write(b"[")
            for written, image in enumerate(place_images(job, folder, images, TrainingImage.stem), 1):
                url = "/data/local-files/?d=" + quote(f"{root.name}/{image.path}")
                data = {"image": url, "row_id": image.row["id"]}
                data |= {"input_image" if name == "image" else name: image.row[name] for name in own_columns}
                task = {"data": data, "predictions": [_prediction(job, image, steps, config)]}
                file.write(
                    (b",\n" if written > 1 else b"\n")
                    + json.dumps(without_surrogates(task, finite=True)).encode()
                )
            file.write(b"\n]\n")
        with folder.create(config_name) as file:
            file.write(config.to_bytes())
    tasks, config_file = (os.path.normpath(root / each) for each in (name, config_name))
    return f"{counted(written, 'task')} in {tasks}, with the labelling config in {config_file}"


def _prediction(
    job: ExportJob, image: TrainingImage, steps: list[ResultStep], config: _LabelConfig
) -> Record:
    views = [(step, step.view(image.row)) for step in steps]
    found = [
        each
        for step, view in views
        if view["error"] is None and not view.is_skipped
        for each in _results(job, image, step, view, config)
    ]
    models = dict.fromkeys(step.settings.get("model") or "vlmbatch" for step in steps)
    result = [{"id": f"r{number}", "to_name": "image"} | each for number, each in enumerate(found, 1)]
    scores = [score for step, view in views if (score := step.kind.confidence(view)) is not None]
    return {"model_version": ", ".join(models), "result": result} | ({"score": min(scores)} if scores else {})


def _results(
    job: ExportJob, image: TrainingImage, step: ResultStep, view: ReviewRow, config: _LabelConfig
) -> Iterator[Record]:
    value = view[step.main]
    if step.kind.form == "boxes":
        time = image.time or 0
        boxes = [box for box in value or () if box.get("time") is None or abs(box["time"] - time) < 0.001]
        for box in one_class_each(job, image, boxes):
            yield _rectangle(box, image.size) | {"from_name": config.control(step, "", _labels(box["label"]))}
    elif step.kind.form in _CHOICES:
        name = config.control(step, labels=_labels(view["scores"]) + _labels(value))
        if labels := _labels(value):
            yield {"from_name": name, "type": "choices", "value": {"choices": labels}}
    else:
        texts = value if isinstance(value, dict) else {"": value}
        if step.kind.form == "answers":
            texts = {each["question"]: each["answer"] for each in value or ()}
        for title, text in texts.items():
            name = config.control(step, title)
            if text is not None:
                yield {"from_name": name, "type": "textarea", "value": {"text": [as_text(text)]}}


def _rectangle(box: Record, size: tuple[int, int]) -> Record:
    """Label Studio measures a box in percent of the image."""
    x1, y1, x2, y2 = (
        100 * edge / length for edge, length in zip(corners_within(box, size), size * 2, strict=True)
    )
    value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
    return {
        "type": "rectanglelabels",
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 0,
        "value": value | {"rectanglelabels": _labels(box["label"])},
    } | ({} if box.get("score") is None else {"score": box["score"]})


def _literal(text: str) -> str:
    """Label Studio reads `$word` in a config as a field of the task."""
    return xml_text(text).replace("$", "＄")


def _labels(value: object) -> list[str]:
    return [xml_text(text) for text in texts_of(value)]
