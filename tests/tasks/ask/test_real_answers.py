"""The default model, on photos that are not among those that its lean is measured on."""

import json
from pathlib import Path

import pytest

from vlmbatch.options import ModelOptions
from vlmbatch.rows import Media
from vlmbatch.run.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.classify import Classify

pytestmark = [pytest.mark.real_model, pytest.mark.long]
CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(scope="module")
def model():
    with Session(ModelOptions(purpose="answering", device="cpu")) as session:
        yield session


def test_nothing_is_found_in_a_photo_of_a_wall(model, run, row):
    questions = ["How many people are there?", "Is there a dog in the image?", "What colour is the car?"]
    (record,) = run(model, Ask([*questions, "Are there any bricks?"]), [row("brick_wall")])
    assert [one["answer"] for one in record["answers"]] == ["0", "No", "There is no car.", "Yes"]
    task = Classify(["yes", "no"], prompt="Are there any animals in the image?")
    assert [one["label"] for one in run(model, task, [row("brick_wall"), row("horse")])] == ["no", "yes"]


def test_each_field_of_a_schema_is_true(model, run, row, shared_data):
    fields = {
        name: {"type": "boolean", "description": f"any {name}"} for name in ("people", "animals", "vehicles")
    }
    fields |= {
        "animal": {"enum": ["cat", "horse", "dog", "none"]},
        "dog_count": {"type": "integer"},
        "phone_number": {"type": ["string", "null"], "maxLength": 15},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    rows = [row("brick_wall"), row(Media("image", str(shared_data / "classes" / "images" / "022.jpg")))]
    wall, dog = (one["data"] for one in run(model, Ask(schema=schema), rows))
    assert list(wall.values()) == [False, False, False, "none", 0, None]
    assert list(dog.values()) == [False, True, False, "dog", 1, None]


def test_the_catalogue_preset_finds_people_only_where_there_are_some(model, run, row, shared_data):
    truth = list(map(json.loads, (shared_data / "coco" / "truth.jsonl").read_text().splitlines()))[1:16:2]
    rows = [row(Media("image", str(shared_data / "coco" / photo["file"]))) for photo in truth]
    records = run(model, Ask(["Describe this photo."], CONFIGS / "describe.schema.json"), rows)
    right = [
        record["data"]["has_people"] == any(box["label"] == "person" for box in photo["boxes"])
        for record, photo in zip(records, truth, strict=True)
    ]
    assert sum(right) >= 7
