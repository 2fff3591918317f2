import pyarrow as pa
import pytest

from vlmbatch.results.kinds import KINDS
from vlmbatch.results.steps import JobColumns, StepColumns
from vlmbatch.results.stream import readable
from vlmbatch.rows import Outcome, Part, Row, StepResult

BOX = {"label": "dog", "x1": 1.2, "y1": 2, "x2": 30, "y2": 40, "score": None, "time": None}
ANSWERS = [
    {"question": "Who?", "answer": "Me.", "finish_reason": "stop"},
    {"question": "Why?", "answer": "So so so", "finish_reason": "repetition"},
]


def shown(steps, part):
    return list(readable(Outcome(Row("a"), [part], [steps.record(part)]), steps))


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
    steps = JobColumns.guessed(pa.Table.from_pylist([row]).schema)
    assert shown(steps, steps.part(row)) == expected


def test_a_terminal_shows_each_step_of_a_job():
    kinds = {"alt": "caption", "kind": "label", "where": "boxes"}
    steps = JobColumns(StepColumns(name, KINDS[kind]) for name, kind in kinds.items())
    results = {
        "alt": StepResult({"caption": "A cat."}, ""),
        "kind": StepResult({"error": "No.", "error_kind": "model"}, ""),
        "where": StepResult(None, "", is_skipped=True),
    }
    lines = ["a [page 2]:", "  alt: A cat.", "  kind: error (model): No.", "  where: skipped"]
    assert shown(steps, Part(place={"page": 2}, results=results)) == lines
