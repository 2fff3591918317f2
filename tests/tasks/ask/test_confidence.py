import json
import math
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import vlmbatch
from vlmbatch.engine.requests import Text
from vlmbatch.review.results import ReviewResults
from vlmbatch.store.reader import open_results
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.ask.confidence import confidences, of_words
from vlmbatch.tasks.ask.value_types import value_type_of

LEGS = {"type": "object", "properties": {"legs": {"type": "integer"}}}


def confidence_of(pieces, *fields):
    """Each piece is a token's text and its probability."""
    texts, shares = zip(*pieces, strict=True)
    answer = Text("", "stop", len(pieces), list(texts), [], list(map(math.log, shares)))
    return confidences(value_type_of({"properties": dict.fromkeys(fields, True)}), answer)


def test_a_field_counts_the_tokens_of_its_value_and_not_those_of_keys():
    pieces = [(' {"', 0.1), ("total", 0.1), ('":', 0.1), (" ", 0.9), ("1", 0.5), ("2", 0.8), (",", 0.5)]
    pieces += [(' "', 0.1), ("paid", 0.1), ('":', 0.1), (" true", 0.7), ("}", 0.1)]
    found = confidence_of(pieces, "total", "tip", "paid")
    assert found == {"total": pytest.approx(0.9 * 0.5 * 0.8 * 0.5), "tip": None, "paid": pytest.approx(0.7)}


def test_a_nested_value_and_text_that_looks_like_keys_belong_to_their_field():
    pieces = [
        ('{"a":', 1),
        (' {"b": "', 1),
        ('\\", \\"b\\": é', 0.5),
        ('"}', 0.5),
        (', "b":', 1),
        (" null", 0.9),
    ]
    assert confidence_of([*pieces, ("}", 1)], "a", "b") == pytest.approx({"a": 0.25, "b": 0.9})


def test_a_text_does_not_lose_confidence_by_its_length():
    pieces = [('{"a": "', 1), ("red", 0.5), (" car", 0.5), (" door", 0.5), ('"}', 1)]
    assert confidence_of(pieces, "a") == pytest.approx({"a": 0.5})


@pytest.mark.parametrize(
    ("pieces", "reason", "expected"),
    [
        ({" The": 0.4, " dog": 0.9, " is": 0.9, " brown": 0.6, ".": 0.5}, "stop", 0.6),
        ({" 1": 0.9, "2": 0.5, ".": 1, "5": 0.8}, "stop", 0.36),
        ({" Black": 0.9, " with": 0.3, " spots": 0.1}, "length", 0.3),
        ({" A": 0.5, " dog": 0.5}, "stop", 0.25),
        ({"棕": 0.4, "色": 0.9}, "stop", 0.6),
        ({" no": 0.99, " no no": 0.99}, "repetition", 0),
        ({}, "stop", 0),
    ],
)
def test_an_answer_in_words_is_as_sure_as_its_new_words(pieces, reason, expected):
    answer = Text("", reason, len(pieces), list(pieces), list(map(math.log, pieces.values())))
    assert of_words(answer, "What colour is the dog?") == pytest.approx(expected)


def test_the_confidences_of_a_choice_add_up_to_one(noise, run, row):
    fields = {"n": {"enum": [1, 2]}, "k": {"const": 7}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    rows = [row("cat") for _ in range(12)]
    for number, one in enumerate(rows):
        one.id = str(number)
    records = run(noise, Ask(schema=schema, temperature=5), rows)
    seen = {record["data"]["n"]: record["confidence"]["n"] for record in records}
    assert sum(seen.values()) == pytest.approx(1, abs=0.02) and len(seen) == 2
    assert all(record["confidence"]["k"] == pytest.approx(1, abs=0.02) for record in records)


def test_a_value_without_fields_has_one_probability(noise, run, row):
    task = Ask(schema={"type": "boolean"})
    assert pa.field("confidence", pa.float64()) in task.fields(noise.prompter)
    assert 0 < run(noise, task, [row("cat")])[0]["confidence"] <= 1


@pytest.mark.parametrize(("own", "ours"), [("note", "confidence"), ("confidence", "data_confidence")])
def test_the_column_yields_to_a_manifests_own(desk, out, own, ours):
    desk.write("cat.jpg", '{"legs": 4}')
    desk.write("m.csv", f"image,{own}\ncat.jpg,high\n")
    desk.write("s.json", json.dumps(LEGS))
    assert desk("ask", "m.csv", "--schema", "s.json", "-o", out).code == 0
    (written,) = desk.rows(out)
    (printed,) = map(json.loads, desk("ask", "m.csv", "--schema", "s.json").out.splitlines())
    with vlmbatch.Model() as model:
        (result,) = model.ask("m.csv", schema=LEGS)
    assert result.confidence.keys() == {"legs"} and result.columns[own] == "high"
    for row in (written, printed, *vlmbatch.to_arrow([result]).to_pylist()):
        assert (row[own], row[ours], row["data"]) == ("high", result.confidence, {"legs": 4})


def test_an_output_from_before_confidence_goes_on_and_its_new_rows_have_one(desk):
    for file in (Path(__file__).parents[2] / "fixtures" / "format-1-tasks").glob("schema.*"):
        shutil.copy(file, ".")
    before = desk.rows("schema.parquet")
    desk.write("photos/new.jpg", '{"animal": true, "colour": "red"}')
    assert desk("ask", "photos", "--schema", "schema.json", "-o", "schema.parquet").ran == ["new.jpg"]
    rows = {row["id"]: row for row in desk.rows("schema.parquet")}
    assert rows.pop("new.jpg")["confidence"].keys() == {"animal", "colour"}
    for row in before:
        row["answers"] = row["answers"] and [one | {"confidence": None} for one in row["answers"]]
    assert list(rows.values()) == [row | {"confidence": None} for row in before]


@pytest.mark.parametrize(("schema", "answer"), [(LEGS, '{"legs": 4}'), ({"type": "integer"}, "4")])
@pytest.mark.parametrize("own", ["note", "confidence"])
def test_the_review_page_sorts_by_ours_and_not_by_the_manifests(desk, schema, answer, own):
    desk.write("cat.jpg", answer)
    desk.manifest("m.jsonl", [{"image": "cat.jpg", own: 0.25}])
    desk.write("s.json", json.dumps(schema))
    desk("ask", "m.jsonl", "--schema", "s.json", "-o", "out.parquet")
    (step,) = ReviewResults(open_results("out.parquet")).steps
    assert step.columns["confidence"] == ("data_confidence" if own == "confidence" else "confidence")
