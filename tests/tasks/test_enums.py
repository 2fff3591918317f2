import enum
import json

import jsonschema
import pydantic
import pytest

from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.enums import EnumScorer, enums_of
from vlmbatch.tasks.schema import Schema

COLOURS = ["red", "green", "light blue"]


def record_of(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


@pytest.fixture
def prefer(monkeypatch):
    def set_scores(*liked):
        def probabilities(self, result):
            return {choice: 0.8 if choice in liked else 0.1 for choice in self.choices}

        monkeypatch.setattr(EnumScorer, "probabilities", probabilities)

    return set_scores


def test_enums_of_texts_are_found_through_references_and_unions():
    class Item(pydantic.BaseModel):
        colour: enum.Enum("Colour", {name: name for name in COLOURS}) | None

    assert enums_of(Schema(Item.model_json_schema()).value_type) == {"colour": tuple(COLOURS)}
    schema = record_of(
        narrowed={"allOf": [{"enum": COLOURS}, {"enum": ["green", "red", "pink"]}]},
        free={"anyOf": [{"enum": COLOURS}, {"type": "string"}]},
        number={"enum": [1, 2]},
        blank={"enum": ["", "a"]},
    )
    assert enums_of(Schema(schema).value_type) == {"narrowed": ("red", "green")}


@pytest.mark.parametrize("best", COLOURS)
def test_the_choice_that_scores_best_is_written_in_its_place(noise, run, row, prefer, best):
    prefer(best)
    schema = record_of(before={"type": "boolean"}, colour={"enum": COLOURS}, after={"enum": [1, 2]})
    (record,) = run(noise, Ask(schema=schema, logprobs=True), [row("cat")])
    assert (record["data"]["colour"], record["confidence"]["colour"]) == (best, 0.8)
    assert list(json.loads(record["raw"]).items()) == list(record["data"].items())
    assert "".join(one["token"] for one in record["logprobs"]).strip() == record["raw"]
    (record,) = run(noise, Ask(schema={"enum": COLOURS}), [row("cat")])
    assert (record["data"], record["confidence"]) == (best, 0.8)


def test_choices_that_the_schema_forbids_together_leave_the_first_answer(noise, run, row, prefer):
    prefer("cat", "woof")
    pairs = [("cat", "miaow"), ("dog", "woof")]
    schema = {"anyOf": [record_of(kind={"const": kind}, says={"const": says}) for kind, says in pairs]}
    (record,) = run(noise, Ask(schema=schema), [row("cat")])
    jsonschema.validate(record["data"], schema)
    assert sorted(record["confidence"].values()) == [0.1, 0.8]


def test_the_order_of_the_choices_changes_nothing(noise, run, row):
    one, other = (run(noise, Ask(schema={"enum": COLOURS[::step]}), [row("cat")])[0] for step in (1, -1))
    assert one["data"] == other["data"] and 1 / 3 < one["confidence"] == pytest.approx(other["confidence"])
