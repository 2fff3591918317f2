import csv
import re

import pytest
from scripted import Script

from vlmbatch.options import ModelOptions
from vlmbatch.rows import Media
from vlmbatch.run.session import Session
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.sentences import bare, is_whole
from vlmbatch.tasks.visible import only_visible, things_in


def test_the_things_that_a_caption_names():
    caption = "Two cats sleeping on a red bed, with a black and white dog, toys and a tall building nearby."
    assert things_in(caption) == ["cats", "red bed", "black and white dog", "toys", "tall building"]


@pytest.mark.parametrize(
    ("caption", "missing", "kept"),
    [
        ("A sofa, a rug, and a television in the corner.", ["television"], "A sofa and a rug."),
        ("A bus on a road, and a blue and white train.", ["blue and white train"], "A bus on a road."),
        ("A bed in a room. A cup is on it. It is made.", ["cup"], "A bed in a room. It is made."),
        ("A cup of coffee on a saucer, suggesting a break.", [], "A cup of coffee on a saucer."),
        ("A red mug on a desk, perfect for tea. It might be new.", [], "A red mug on a desk."),
        ("A street with a white car, a white car, and a white car.", [], "A street with a white car."),
        ("A chicken runs on a lawn.", ["chicken"], "A chicken runs on a lawn."),
        ("A street lined with trees. They are tall.", ["trees"], "A street."),
        ("A flock of black and white sheep.", ["white sheep"], "A flock of black and white sheep."),
        ("A group of people are gathered around a table.", ["table"], "A group of people."),
        ("A cat. It naps.", ["dog"], "A cat. It naps."),
        ("", [], ""),
    ],
)
def test_a_caption_ends_before_a_guess_or_a_missing_thing(caption, missing, kept):
    assert only_visible(caption, missing) == kept


@pytest.mark.parametrize("style", ["alt-text", "lora"])
def test_the_model_is_asked_about_each_thing_that_it_named(noise, style):
    script = Script(
        noise.prompter, {"an umbrella": -1, "": 4}, {"": "A gull over a beach, with an umbrella."}
    )
    assert script.record(Caption(style=style))["caption"] == "A gull over a beach."


@pytest.mark.parametrize("text", ["Red", "Light blue", "12.50", "3", "No", "B"])
def test_a_value_loses_its_full_stop(text):
    assert bare(f"{text}.") == text


@pytest.mark.parametrize("text", ["It is red.", "It is.", "U.S.", "Main St.", "Hmm...", "Red"])
def test_a_sentence_or_an_abbreviation_keeps_it(text):
    assert bare(text) == text


@pytest.mark.long
@pytest.mark.real_model
def test_the_default_models_lora_captions_are_whole_and_name_the_subject(run, row, shared_data):
    with (shared_data / "classes" / "truth.csv").open() as file:
        dogs = [one["file"] for one in csv.DictReader(file) if one["label"] == "dog"][:4]
    rows = [row(Media("image", str(shared_data / "classes" / name))) for name in dogs]
    with Session(ModelOptions(device="cpu")) as session:
        records = run(session, Caption(style="lora"), rows)
    assert [record["finish_reason"] for record in records] == ["stop"] * 4
    for record in records:
        assert is_whole(record["caption"]) and re.search("dog|spaniel|puppy", record["caption"], re.I)


def test_a_thing_that_the_user_has_named_is_not_doubted():
    caption = "A table with a red Rossa cup and a spoon."
    assert things_in(caption, "It is the Rossa Cup.") == ["table", "spoon"]
