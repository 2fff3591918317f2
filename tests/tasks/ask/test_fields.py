import enum
import json
import math

import jsonschema
import pydantic
import pytest
from scripted import Script

from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.ask.schema import Schema

COLOURS = ["red", "green", "light blue"]
BOOLEAN, WHOLE = {"type": "boolean"}, {"type": "integer"}


def record_of(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def filled(script, schema, *questions, **cells):
    record = script.record(Ask(list(questions), schema), **cells)
    jsonschema.validate(json.loads(record["raw"]), schema)
    return record


def test_fields_are_found_through_references_and_nesting():
    class Size(pydantic.BaseModel):
        wide: bool

    class Item(pydantic.BaseModel):
        colour: enum.Enum("Colour", {name: name for name in COLOURS}) | None
        size: Size
        other_size: Size | None = None

    colour, wide, other = Schema(Item.model_json_schema()).fields
    assert [colour.path, wide.path, other.path] == [("colour",), ("size", "wide"), ("other_size",)]
    assert colour.value_type.choices == tuple(COLOURS) and not other.is_required
    assert [colour.accepts(one) for one in ("red", None, "pink")] == [True, True, False]


def test_a_field_may_refer_to_another_or_to_the_whole():
    schema = record_of(a={"$ref": "#/properties/b"}, b=WHOLE, parts={"type": "array", "items": {"$ref": "#"}})
    a, _, parts = Schema(schema).fields
    assert [a.accepts(one) for one in (1, "one")] == [True, False]
    assert [parts.accepts([one]) for one in ({"a": 1, "b": 2, "parts": []}, {"parts": []})] == [True, False]


def test_fields_that_depend_on_each_other_are_written_together(noise, run, row):
    pairs = [("cat", "miaow"), ("dog", "woof")]
    schema = {"anyOf": [record_of(kind={"const": kind}, says={"const": says}) for kind, says in pairs]}
    (record,) = run(noise, Ask(schema=schema), [row("cat")])
    assert tuple(record["data"].values()) in pairs and record["confidence"].keys() == {"kind", "says"}


def test_no_field_depends_on_the_others_or_on_their_order(noise, run, row):
    fields = {
        "a/b ~é": BOOLEAN,
        "colour": {"enum": COLOURS},
        "n": WHOLE,
        "s": {"type": "string", "maxLength": 9},
    }
    (together,) = run(noise, Ask(schema=record_of(**fields)), [row("cat")])
    for name, field in fields.items():
        field = {"enum": COLOURS[::-1]} if name == "colour" else field
        (alone,) = run(noise, Ask(schema=record_of(**{name: field})), [row("cat")])
        assert alone["data"][name] == together["data"][name]
        assert alone["confidence"][name] == pytest.approx(together["confidence"][name], rel=1e-3)
    assert json.loads(together["raw"]) == together["data"]


def test_booleans_and_counts_are_scored_in_one_request(noise):
    believes = {"has people": -2, "wet: it rains": 1, r"Is it day\?": -1, "any dogs": -3, "any cats": 3}
    script = Script(noise.prompter, believes, {"How many": "3."})
    schema = record_of(
        hasPeople=BOOLEAN,
        wet=BOOLEAN | {"description": "whether it rains"},
        day={"enum": ["Yes", "No"], "description": "Is it day?"},
        pets=record_of(number_of_dogs=WHOLE | {"description": "Number of dogs"}, cats=WHOLE),
    )
    record = filled(script, schema, "Describe this photo.")
    assert record["data"] == {
        "hasPeople": False,
        "wet": True,
        "day": "No",
        "pets": {"number_of_dogs": 0, "cats": 3},
    }
    assert record["confidence"]["hasPeople"] == pytest.approx(1 / (1 + math.exp(-2))) and script.requests == 1


def test_a_field_takes_the_users_question_that_asks_for_it(noise):
    script = Script(noise.prompter, {"^(?!.*cat).*a dog\\?": 2, "a cat": -2, "any birds": -2}, {"birds": "2"})
    schema = record_of(cat=BOOLEAN, has_dog=BOOLEAN, answer=WHOLE)
    record = filled(script, schema, "Is there a dog?", "Is there a cat?", "How many birds are there?")
    assert record["data"] == {"cat": False, "has_dog": True, "answer": 0}
    assert filled(script, BOOLEAN, "Is there a cat?")["data"] is False


def test_a_count_stays_within_its_bounds(noise):
    script = Script(noise.prompter, {"dogs": -5}, {"with a number": "14.", "JSON": '{"dogs": 5}'})
    assert filled(script, record_of(dogs=WHOLE | {"minimum": 1, "maximum": 5}))["data"] == {"dogs": 5}


@pytest.mark.parametrize(
    ("field", "believes", "expected"),
    [
        ({"enum": ["cat", "dog"]}, {}, "cat"),
        ({"enum": ["cat", "dog", "none"]}, {"cat": 3, "dog": -3}, "cat"),
        ({"enum": ["cat", "dog", "none"]}, {"cat": -3, "dog": 3}, "dog"),
        ({"enum": ["cat", "dog", "none"]}, {"cat": 0.5, "": -3}, "none"),
        ({"enum": ["cat", "dog", "none"]}, {"cat": 0.5, "an animal": 3, "": -3}, "cat"),
        ({"enum": ["cat", "dog", "None"]}, {"": -3}, "None"),
        ({"enum": ["cat", "dog", "no_animal"]}, {"": -3}, "no_animal"),
        ({"enum": ["cat", "dog", None]}, {"": -3}, None),
        ({"enum": ["cat", "dog", "none", "other"]}, {"": -3}, "none"),
        ({"enum": ["cat", "dog", "none", "other"]}, {"an animal": 3, "": -3}, "other"),
        ({"enum": ["cat", "dog", "no parking"]}, {}, "cat"),
        (
            {"type": "array", "items": {"enum": ["cat", "dog", "cow"]}},
            {"cow": 1, "dog": 3, "": -3},
            ["dog", "cow"],
        ),
        ({"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 1}, {"cat": 1, "dog": 3}, ["dog"]),
        ({"type": "array", "items": {"enum": ["cat", "none"]}, "minItems": 1}, {"": -3}, ["none"]),
    ],
)
def test_a_choice_must_hold_where_there_is_a_way_out(noise, field, believes, expected):
    script = Script(noise.prompter, believes, prefers={"": {"cat": -0.5, "dog": -1.5}})
    assert filled(script, record_of(animal=field))["data"] == {"animal": expected}


@pytest.mark.parametrize(
    ("schema", "written", "lacking"),
    [
        (record_of(phone={"type": ["string", "null"]}), "1234567890", {"phone": None}),
        ({"type": "object", "properties": {"phone": {"type": "string"}}}, "1234567890", {}),
    ],
)
def test_a_value_that_may_be_missing_is_confirmed(noise, schema, written, lacking):
    script = Script(noise.prompter, {"": -4}, {"": json.dumps({"phone": written})})
    assert json.loads(filled(script, schema)["raw"]) == lacking
    assert filled(script, schema, "The ad says {ad}", ad="Call 1234567890!")["data"] == {"phone": written}
    script.believes = {"1234567890": 2, "": -4}
    assert filled(script, schema)["data"] == {"phone": written}


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("A dog sleeps on a bed. It has a collar on", "A dog sleeps on a bed."),
        ("A brown dog, asleep on a comfortable bed", "A brown dog, asleep"),
        ("Exactly thirty characters long", "Exactly thirty characters long"),
    ],
)
def test_a_text_that_is_too_long_ends_on_a_whole_sentence_or_word(noise, written, kept):
    text = {"type": "string", "maxLength": 30}
    value = {"one": written, "many": [{"text": written}]}
    script = Script(noise.prompter, writes={"": json.dumps(value)})
    schema = record_of(one=text, many={"type": "array", "items": record_of(text=text), "minItems": 1})
    assert filled(script, schema)["data"] == {"one": kept, "many": [{"text": kept}]}


def test_a_text_is_valid_even_where_a_whole_word_would_be_too_short(noise, run, row):
    schema = record_of(code={"type": "string", "minLength": 12, "maxLength": 12})
    records = run(noise, Ask(schema=schema, temperature=2), [row("cat", question=f"{n}?") for n in range(8)])
    assert [len(record["data"]["code"]) for record in records] == [12] * 8


@pytest.mark.parametrize("begun", ['{"animals": []}', '{"animals": [",'])
def test_a_list_that_the_model_cannot_begin_is_asked_for_in_words(noise, begun):
    writes = {"JSON": begun, "Which animals": "A dog, a sofa, a cat and a duck."}
    script = Script(noise.prompter, {"sofa": -2, "": 2}, writes)
    schema = record_of(animals={"type": "array", "items": {"type": "string"}, "maxItems": 2})
    assert filled(script, schema)["data"] == {"animals": ["dog", "cat"]}
    script.believes = {"": -2}
    assert filled(script, schema)["data"] == {"animals": []}


def test_a_rating_is_told_its_range_and_is_never_dropped(noise):
    script = Script(noise.prompter, writes={"from 1 to 5": '{"quality": 4}'})
    schema = {"properties": {"quality": WHOLE | {"minimum": 1, "maximum": 5}}}
    assert filled(script, schema)["data"] == {"quality": 4}
