import json
from urllib.parse import unquote

import pytest
from label_studio_sdk.label_interface import LabelInterface
from lxml import etree
from PIL import Image
from review.samples import FAILED, RED, SIZE, box, export, job, photo, red_patch, row, save, scored

ODD = 'a <b> & "c" 猫'


def validated(results, tmp_path):
    """The exported tasks, once Label Studio's SDK has accepted them with their config."""
    export(results, "label-studio", tmp_path / "out")
    config = LabelInterface((tmp_path / "out/config.xml").read_text())
    config.validate()
    tasks = json.loads((tmp_path / "out/tasks.json").read_text())
    for task in tasks:
        assert config.validate_task({"data": task["data"]})  # given predictions, it raises TypeError
        assert config.validate_prediction(task["predictions"][0], return_errors=True) == []
    return config, tasks


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ({"caption": ODD}, [{"text": [ODD]}]),
        ({"label": ODD, "score": 0.7, "scores": scored(**{ODD: 0.7, "dog": 0.3})}, [{"choices": [ODD]}]),
        ({"label": None, "scores": scored(cat=0.5, dog=0.5)}, []),
        ({"labels": ["cat", "dog"]}, [{"choices": ["cat", "dog"]}]),
        ({"answers": [{"question": "Is it $5 or $cheap?", "answer": "No"}]}, [{"text": ["No"]}]),
        ({"data": {"title": "Dune", "year": 1965, "isbn": None}}, [{"text": ["Dune"]}, {"text": ["1965"]}]),
    ],
)
def test_the_sdk_accepts_the_results_of_each_task(tmp_path, columns, values):
    path = photo(tmp_path / "a #1.jpg")
    rows = [row(path, **columns, image="a #1.jpg", sku="007"), row(path, "bad", **FAILED)]
    _, (task,) = validated(save(tmp_path / "r.jsonl", rows), tmp_path)
    assert [each["value"] for each in task["predictions"][0]["result"]] == values
    assert (tmp_path / "out" / unquote(task["data"]["image"].partition("?d=")[2])).samefile(path)
    assert task["data"]["sku"] == "007"


def test_boxes_lie_on_the_upright_image_and_the_sdk_would_refuse_a_stray_label(tmp_path):
    results = save(
        tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg", 6), boxes=[box(ODD, score=0.5)], **SIZE)]
    )
    config, (task,) = validated(results, tmp_path)
    (prediction,) = task["predictions"]
    value = prediction["result"][0]["value"]
    x, y, width, height = (value[name] for name in ("x", "y", "width", "height"))
    assert (
        red_patch(Image.open(tmp_path / "out/images/a.jpg"))
        == (1.6 * x, y, 1.6 * (x + width), y + height)
        == RED
    )
    value["rectanglelabels"] = ["stray"]
    assert not config.validate_prediction(prediction)


def test_each_step_of_a_job_has_a_control(tmp_path):
    rows = [row(photo(tmp_path / "a.jpg"), kind="mug", kind_score=0.6, alt="A mug.")]
    results = job(
        tmp_path / "r.parquet", rows, kind={"task": "classify", "labels": ["mug", "bag"]}, alt="caption"
    )
    config, (task,) = validated(results, tmp_path)
    assert config.get_control("kind").labels == ["mug", "bag"]
    assert [each["from_name"] for each in task["predictions"][0]["result"]] == ["kind", "alt"]


@pytest.mark.parametrize("kind", ["label", "boxes"])
def test_a_price_in_a_label_is_no_field_of_the_task(tmp_path, kind):
    columns = {"label": "under $10"} if kind == "label" else {"boxes": [box("under $10")], **SIZE}
    config, (task,) = validated(
        save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), **columns)]), tmp_path
    )
    values = etree.parse(tmp_path / "out/config.xml").xpath("//@value")
    assert [value for value in values if "$" in value] == ["$image"]
    assert ["under $10"] in task["predictions"][0]["result"][0]["value"].values()
    assert config.get_control(kind).labels == ["under $10"]
