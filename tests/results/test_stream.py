import pytest

from vlmbatch.results.stream import readable

BOX = {"label": "dog", "x1": 1.2, "y1": 2, "x2": 30, "y2": 40, "score": None, "time": None}
ANSWERS = [
    {"question": "Who?", "answer": "Me.", "finish_reason": "stop"},
    {"question": "Why?", "answer": "So so so", "finish_reason": "repetition"},
]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"caption": "A cat on", "finish_reason": "length"}, ["a: A cat on [cut off]"]),
        ({"caption": "One.\nTwo."}, ["a:", "  One.", "  Two."]),
        ({"caption": "A run.", "start": 0.0, "end": 2.5}, ["a [0-2.5 s]: A run."]),
        (
            {"caption": None, "error": "No file.", "error_kind": "not_found"},
            ["a: error (not_found): No file."],
        ),
        ({"label": "cat", "score": 0.904}, ["a: cat (90%)"]),
        ({"label": None, "score": 0.1}, ["a: no label"]),
        ({"label": "cat", "labels": ["cat", "dog"]}, ["a: cat, dog"]),
        ({"answers": ANSWERS}, ["a:", "  Who? Me.", "  Why? So so so [looped]"]),
        ({"answers": ANSWERS, "data": {"é": 1}}, ['a: {"é": 1}']),
        ({"boxes": []}, ["a: nothing found"]),
        ({"boxes": [BOX]}, ["a: dog (1, 2) to (30, 40)"]),
        ({"boxes": [BOX | {"score": 0.5, "time": 1.5}]}, ["a: dog (50%) (1, 2) to (30, 40) at 1.5 s"]),
        ({"embedding": [0.5] * 6}, ["a: [0.500, 0.500, 0.500, 0.500, ...] (6 numbers)"]),
    ],
)
def test_a_terminal_shows_each_tasks_result(row, expected):
    assert list(readable({"id": "a", "error": None} | row)) == expected


def test_a_terminal_shows_each_step_of_a_job():
    steps = {"alt": lambda row: {"caption": row["alt"], "error": None}, "kind": lambda row: row}
    row = {"id": "a", "page": 2, "alt": "A cat.", "error": "No.", "error_kind": "model"}
    assert list(readable(row, steps)) == ["a [page 2]:", "  alt: A cat.", "  kind: error (model): No."]
