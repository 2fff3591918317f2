"""What a condition makes of cells."""

import random
import sqlite3

import pyarrow as pa
import pytest

from vlmbatch.conditions import Condition, RowFilter
from vlmbatch.errors import UsageError

ROW = {
    "label": "cat",
    "group": 2,
    "end": 4.0,
    "labels": ["cat", "dog"],
    "tags": "cat, red car",
    "scores": [{"label": "golf ball", "score": 0.7}, {"label": "7", "score": 0.3}],
    "answers": [
        {"question": "Is it indoors?", "answer": "Yes", "confidence": 0.9},
        {"question": "How many?", "answer": "12", "confidence": 0.4},
    ],
    "data": {
        "total": 12.5,
        "paid": True,
        "items": [{"name": "tea", "price": 3}, {"name": "pie", "price": 9}],
    },
    "boxes": [{"label": "cat", "score": 0.2, "x1": 1}, {"label": "dog", "score": 0.9, "x1": 50}],
    "Unit price": "10",
    "sheet.total": "3",
}


def holds(text, row=ROW):
    where = RowFilter(text, dict(zip(row, pa.Table.from_pylist([row]).schema.types, strict=True)), "it")
    return where.takes(row.get, "the row")


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("data.total > 12", "data.total > 13"),
        ("data.paid", "NOT data.paid"),
        (
            "data.items.name = 'pie' AND data.items.price > 5",
            "data.items.name = 'tea' AND data.items.price > 5",
        ),
        ("data.items.0.name = 'tea'", "data.items[1].name = 'tea'"),
        ("sum(data.items.price) = 12", "count(data.items) = 3"),
        ("boxes.label = 'dog' AND boxes.score > 0.5", "boxes.label = 'cat' AND boxes.score > 0.5"),
        ("'cat' IN boxes AND 'dog' IN boxes.label", "'cat' NOT IN boxes"),
        ("boxes", "boxes = '[]'"),
        ("count(boxes) = 2 AND length(boxes) = 2 AND length(label) = 3", "max(boxes.score) < 0.5"),
        ("'dog' IN labels AND labels = 'dog'", "labels IN ('owl', 'do')"),
        ("'red car' IN tags", "'car' IN tags"),
        ("answers LIKE 'ye%' AND answers NOT LIKE 'no%'", "answers LIKE '%indoors%'"),
        ("labels GLOB 'do*' AND boxes REGEXP '^d[aeiou]g$'", "labels NOT LIKE 'c%' OR NOT labels LIKE 'c%'"),
        ("""labels LIKE '%"cat"%' AND boxes.label LIKE 'd%'""", "substr(label, 2) = upper(label)"),
        ("answers = 'Yes'", "answers = 'No'"),
        ("answers.confidence < 0.5", "min(answers.confidence) > 0.5"),
        ('answers."Is it indoors?" AND answers."how many?" > 9', "answers.0 = '12'"),
        ('answers."How many?".confidence < 0.5', 'answers."Is it indoors?".confidence < 0.5'),
        ("scores.golf_ball > 0.5 AND scores.7 < 0.5", "scores.owl < 0.5"),
        ("group = 2 AND end > 3", "CASE WHEN end > 3 THEN group ELSE 0 END > 2"),
        ('"unit price" BETWEEN 9 AND 11 AND sheet.total = 3', "[Unit price] NOT BETWEEN 9 AND 11"),
        ('"data.total" > 12', "CAST(data.total AS INTEGER) > 12"),
        ("label REGEXP '^c.t$'", "label = 'CAT'"),
        ("label = 'CAT' COLLATE NOCASE", "label LIKE 'd%'"),
        ("'cat' IN (SELECT value FROM json_each(labels))", "data ->> 'total' > 13"),
        (
            "EXISTS (SELECT 1 FROM json_each(data.items) one WHERE one.value ->> 'price' < \"Unit price\")",
            "(SELECT count(value) FROM json_each(boxes)) > 2",
        ),
    ],
)
def test_nested_results_are_in_reach(true, false):
    assert (holds(true), holds(false)) == (True, False)


@pytest.mark.parametrize(
    "cell", ["10", " 9.5", "010", "1e2", "$10.00", "9,50 €", "1,299.00", "1.299,00", "1 299"]
)
def test_a_number_in_text_is_compared_as_one(cell):
    tests = "n > 9", "9 < n", "n BETWEEN 9.1 AND 1299", "n > '9'", "n <= 9", "n > 1299"
    assert [Condition(text).holds([cell]) for text in tests] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("cell", ["n/a", "10 kg", "2024-05-01", "1,2,3"])
def test_other_text_is_neither_more_nor_less_than_a_number(cell, caplog):
    for text in (
        "n > 9",
        "n <= 9",
        "NOT n > 9",
        "n BETWEEN 1 AND 9",
        "n NOT BETWEEN 1 AND 9",
        "trim(n) > 4 + 5",
    ):
        assert not holds(text, {"n": cell})
    assert f"where the row has {cell!r}" in caplog.text
    assert holds("n > '1'", {"n": cell})


@pytest.mark.parametrize(
    ("cell", "truth"), [("TRUE", True), ("Yes.", True), ("1", True), ("False", False), ("no", False)]
)
def test_a_truth_in_text_is_one(cell, truth):
    tests = "x", "(x) AND 1", "x = TRUE", "x IS NOT FALSE", "NOT x", "x = false"
    assert [Condition(text).holds([cell]) for text in tests] == [truth] * 4 + [not truth] * 2


def test_the_lists_of_a_step_on_crops_go_together():
    row = {"species": ["gull", "duck"], "species_score": [0.9, 0.4]}
    assert [holds(f"species = '{name}' AND species_score > 0.5", row) for name in row["species"]] == [
        True,
        False,
    ]


def test_a_row_without_a_result_meets_nothing_but_is_null():
    tests = "count(x) = 0", "'a' NOT IN x", "x.score < 1", "x != 'a'", "x IS NULL"
    assert [Condition(text).holds([None]) for text in tests] == [False] * 4 + [True]
    assert [Condition(text).holds([[]]) for text in tests[:3]] == [True, True, False]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("lable = 'cat'", "names lable, which is no column of it; there are label, group"),
        ('label = "cat"', "Text goes in single quotes"),
        ('1 IN (SELECT 1 WHERE "lable" = 1)', "names lable"),
        ("data.totl > 1", "data has only total, paid, items"),
        ("boxes.scor > 1", "boxes has only label, score, x1"),
        ("answers.confidnce > 1", "answers has only question"),
        ("label.x = 1", "label has no fields"),
        ("1 < group < 3", "BETWEEN"),
        ("Unit price > 9", "double quotes"),
        ("label = 'cat", "a quote is left open"),
        ("1) OR (1", "bracket"),
        ("1; SELECT 1", "not an SQL condition"),
        ("label REGEXP '('", "not an SQL condition"),
        ("label = ?", "not an SQL condition"),
        ("", "not an SQL condition"),
    ],
)
def test_a_wrong_condition_is_refused(text, said):
    with pytest.raises(UsageError) as refusal:
        holds(text)
    assert said in str(refusal.value)


def test_on_numbers_it_agrees_with_sqlite():
    rng, db = random.Random(0), sqlite3.connect(":memory:")
    forms = [
        *(f"{{}} {one} {{}}" for one in ["+", "*", "<", ">=", "=", "!=", "AND", "OR", "IS", "IS NOT"]),
        *("NOT {}", "({})", "-({})", "{} BETWEEN {} AND {}", "{} NOT BETWEEN {} AND {}", "{} IN ({}, {})"),
        *("CASE WHEN {} THEN {} ELSE {} END", "CASE {} WHEN {} THEN {} END", "max({}, {})", "{} ISNULL"),
    ]

    def expression(depth):
        if not depth:
            return rng.choice(["a", "b", "a", "b", "0", "2", "1.5", "NULL"])
        return rng.choice(forms).format(*(expression(rng.randrange(depth)) for _ in range(3)))

    compared = 0
    for text in (expression(4) for _ in range(1000)):
        row = {name: rng.choice([0, 1, 2, -1.5, None]) for name in "ab"}
        try:
            condition = Condition(text)
        except UsageError:
            continue
        expected = db.execute(f"SELECT 1 FROM (SELECT :a AS a, :b AS b) WHERE {text}", row).fetchall()
        assert condition.holds([row[name] for name in condition.names]) == bool(expected), (text, row)
        compared += 1
    assert compared > 900


@pytest.mark.parametrize("cell", ["2016-07-02T10:00:00", "2016-07-02 10:00:00", "2016/07/02 10:00"])
def test_a_time_is_the_same_with_a_t_or_a_space(cell):
    true = "t = '2016-07-02 10:00'", "t = '2016-07-02T10:00:00'", "t < datetime('2016-07-02T11:00')"
    false = "t > '2016-07-02 11:00'", "t < '2016-07-02T09:00'", "t < '2016-07'", "t != '2016-07-02 10:00:00'"
    assert [Condition(text).holds([cell]) for text in (*true, *false)] == [True] * 3 + [False] * 4


@pytest.mark.parametrize("cell", ["7/3/2017 10:00", "03.07.2017", "3-Jul-17", "July 3, 2017"])
def test_a_date_in_a_local_form_is_named_and_not_sorted_as_text(cell, caplog):
    assert not any(holds(f"t {test} '2016-07'", {"t": cell}) for test in ("<", ">="))
    assert f"where the row has {cell!r}" in caplog.text


def test_a_list_that_csv_holds_as_json_is_compared_by_its_items():
    tests = "x = 'dog'", "x IN ('dog', 'owl')", """x = '["cat", "dog"]'""", "x = 'owl'"
    assert [Condition(text).holds(['["cat", "dog"]']) for text in tests] == [True] * 3 + [False]
