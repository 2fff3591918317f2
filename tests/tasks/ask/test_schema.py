import json
import random

import jsonschema
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from llguidance import LLTokenizer

from vlmbatch.errors import RowError, UsageError
from vlmbatch.models.grammar import json_grammar
from vlmbatch.tasks.ask.schema import Schema, read_schema

TEXT, WHOLE, REAL = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


POINT = record(x=WHOLE, y=REAL)
POINT_TYPE = pa.struct([("x", pa.int64()), ("y", pa.float64())])
TYPES = {
    "scalars": (record(a=TEXT, b={"type": "boolean"}), pa.struct([("a", pa.string()), ("b", pa.bool_())])),
    "nested": (record(p={"type": "array", "items": POINT}), pa.struct([("p", pa.list_(POINT_TYPE))])),
    "no type beside properties": ({"properties": POINT["properties"]}, POINT_TYPE),
    "no type beside items": (record(a={"items": WHOLE}), pa.struct([("a", pa.list_(pa.int64()))])),
    "optional": ({"type": "object", "properties": POINT["properties"]}, POINT_TYPE),
    "more keys allowed": (POINT | {"additionalProperties": True}, POINT_TYPE),
    "only required": ({"type": "object", "required": ["a"]}, pa.struct([("a", pa.string())])),
    "enum": ({"enum": ["cat", "猫", 'a "b"']}, pa.string()),
    "enum of numbers": ({"enum": [1, 2.5, None]}, pa.float64()),
    "enum of several types": ({"enum": [1, "one", [1]]}, pa.string()),
    "const": ({"const": True}, pa.bool_()),
    "nullable": ({"type": ["integer", "null"]}, pa.int64()),
    "nullable record": ({"anyOf": [POINT, {"type": "null"}]}, POINT_TYPE),
    "either number": ({"anyOf": [WHOLE, REAL]}, pa.float64()),
    "text or number": ({"anyOf": [TEXT, WHOLE]}, pa.string()),
    "either record": (
        {"oneOf": [record(kind={"const": "a"}, n=WHOLE), record(kind={"const": "b"}, s=TEXT)]},
        pa.struct([("kind", pa.string()), ("n", pa.int64()), ("s", pa.string())]),
    ),
    "both records": ({"allOf": [record(x=WHOLE), record(x=REAL, y=REAL)]}, POINT_TYPE),
    "reference": (
        record(a={"$ref": "#/$defs/a~1b"}, b={"$ref": "#/$defs/a~1b"}) | {"$defs": {"a/b": POINT}},
        pa.struct([("a", POINT_TYPE), ("b", POINT_TYPE)]),
    ),
    "reference at the root": ({"$ref": "#/definitions/p", "definitions": {"p": POINT}}, POINT_TYPE),
    "older draft": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "$ref": "#/definitions/p",
            "definitions": {"p": POINT},
        },
        POINT_TYPE,
    ),
    "own id": ({"$id": "point.json", "$ref": "#/$defs/p", "$defs": {"p": POINT}}, POINT_TYPE),
    "always null": (record(a={"type": "null"}), pa.struct([("a", pa.string())])),
    "recursive": (
        record(name=TEXT, parts={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
        pa.struct([("name", pa.string()), ("parts", pa.list_(pa.string()))]),
    ),
    "tuple": ({"type": "array", "prefixItems": [WHOLE, REAL], "items": False}, pa.list_(pa.float64())),
    "table": ({"type": "object", "additionalProperties": WHOLE}, pa.string()),
    "bounds": (
        record(n=WHOLE | {"minimum": 3, "maximum": 7}, s=TEXT | {"pattern": "^[a-c]{2}$"}),
        pa.struct([("n", pa.int64()), ("s", pa.string())]),
    ),
    "formats": (
        record(format=TEXT | {"format": "date"}, b=TEXT | {"format": "binary"}),
        pa.struct([("format", pa.string()), ("b", pa.string())]),
    ),
}


@pytest.fixture(scope="module")
def guide():
    return LLTokenizer("byte")


def babble(guide, schema, seed):
    """Any text that the grammar allows, with a liking for what ends it."""
    dice, grammar, text = random.Random(seed), json_grammar(guide, json.dumps(schema.enforced))(), b""
    while True:
        allowed = np.flatnonzero(grammar.allowed(guide.vocab_size + 100)).tolist()
        closing = [token for token in allowed if token in list(b'"]},') or token == guide.eos_token]
        token = dice.choice(closing if closing and dice.random() < 0.4 else allowed)
        if token == guide.eos_token:
            return text.decode()
        text += bytes([token])
        if grammar.accept(token):
            return text.decode()


@pytest.mark.parametrize("name", TYPES)
def test_whatever_the_grammar_allows_is_valid_and_fits_the_column(name, guide, tmp_path):
    given, kind = TYPES[name]
    schema, values = Schema(given), []
    assert schema.value_type.arrow_type() == kind
    for seed in range(30):
        text = babble(guide, schema, seed)
        jsonschema.validate(json.loads(text), given)
        try:
            values.append(schema.value_type.typed(json.loads(text)))
        except RowError as error:
            assert "64 bits" in error.message
    assert len(values) >= 15
    pq.write_table(pa.table({"data": pa.array(values, kind)}), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["data"].to_pylist() == values


def test_keys_that_the_column_has_no_place_for_cannot_be_written(guide):
    grammar = json_grammar(guide, json.dumps(Schema(record(a={"type": "boolean"})).enforced))()
    for byte in b'{"a": true':
        grammar.accept(byte)
    assert np.flatnonzero(grammar.allowed(256)).tolist() == [ord("}")]


@pytest.mark.parametrize(("kind", "start"), [(WHOLE, b"1"), (REAL, b"0."), (TEXT, b'"')])
def test_a_number_cannot_loop_but_a_text_may_hold_any_digits(guide, kind, start):
    grammar, zeros = json_grammar(guide, json.dumps(Schema(record(n=kind)).enforced))(), 0
    for byte in b'{"n": ' + start:
        grammar.accept(byte)
    while zeros < 40 and grammar.allowed(256)[ord("0")]:
        grammar.accept(ord("0"))
        zeros += 1
    assert zeros == {b"1": 17, b"0.": 18, b'"': 40}[start] and grammar.allowed(256)[ord("}")]


def test_what_has_no_one_type_is_json_text():
    schema = Schema(record(a={"anyOf": [TEXT, WHOLE]}, b={"type": "object"}, c=TEXT))
    assert schema.value_type.typed({"a": "1", "b": {"é": [1]}, "c": "1"}) == {
        "a": '"1"',
        "b": '{"é": [1]}',
        "c": "1",
    }


@pytest.mark.parametrize(
    ("kind", "number"), [(WHOLE, str(2**63)), (REAL, "1e999"), (REAL, "9" * 400), ({}, "1e999")]
)
def test_a_number_that_does_not_fit_is_the_rows_error(kind, number):
    with pytest.raises(RowError, match=r"data\.n\[1\] does not fit") as caught:
        Schema(record(n={"type": "array", "items": kind})).value_type.typed({"n": [1, json.loads(number)]})
    assert caught.value.kind == "parse"


def test_the_model_is_told_the_fields_but_no_choices_to_copy():
    schema = Schema(record(kind={"enum": ["cat", "dog"]}, legs=WHOLE | {"description": "how many are seen"}))
    assert schema.value_type.outline() == '{"kind": string, "legs": integer (how many are seen)}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1, column 1: this is not valid JSON"),
        ('// mine\n{"type": object}', "line 2, column 10: this is not valid JSON"),
        ('{"type": "string" /* c */}', "line 1, column 19: this is not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"animal": "cat"}', "not an example"),
        ('{"type": "str"}', "invalid type: str"),
        ('{"type": "object", "properties": {"a": "string"}}', "must be an object"),
        ('{"type": "object", "properties": []}', "properties"),
        ('{"type": "array", "uniqueItems": true}', '"uniqueItems" cannot be enforced'),
        ('{"$ref": "#/$defs/gone"}', "does not exist"),
        ('{"$ref": "other.json"}', "is outside it"),
        ('{"oneOf": [{"type": "integer"}, {"type": "number"}]}', 'write "anyOf"'),
        ('{"type": "string", "pattern": "("}', "unclosed group"),
        ('{"type": "integer", "minimum": 5, "maximum": 1}', "unsatisfiable"),
        ('{"type": "number", "maximum": NaN}', "not JSON"),
    ],
)
def test_a_bad_schema_is_one_sentence(text, cause, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UsageError) as caught:
        read_schema(tmp_path / "bad.json")
    assert cause in str(caught.value) and "bad.json" in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_schema_is_read_as_people_save_it(encoding, tmp_path):
    text = '```json\r\n{\r\n  // mine\r\n"enum": ["é // ,]", "#b"]}\r\n```\r\n'
    (tmp_path / "s.json").write_bytes(text.encode(encoding))
    assert read_schema(tmp_path / "s.json") == {"enum": ["é // ,]", "#b"]}


def test_a_schema_in_the_wrapping_of_a_hosted_api_is_taken_out():
    assert Schema({"type": "json_schema", "json_schema": {"name": "p", "schema": POINT}}).given == POINT
