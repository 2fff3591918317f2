"""After a correction, only what the person set or confirmed passes whatever the model made of it."""

import csv
import json

import pytest
from review.samples import SIZE, box, export, files_in, job, photo, row, save, scored

STRONG, WEAK, WRONG = (
    box(label, (40 * n, 10, 40 * n + 30, 40), score)
    for n, (label, score) in enumerate({"strong": 0.9, "weak": 0.1, "wrong": 0.2}.items())
)
ADDED = box("added", (120, 50, 150, 90))


@pytest.fixture
def correct(desk):
    def correct(results, **values):
        done = desk("correct", results, desk.manifest("fix.jsonl", [{"id": "a.jpg"} | values]))
        assert done.code == 0, done.err
        return results

    return correct


def result(tmp_path, name="r.jsonl", settings=None, **columns):
    first = {"id": "a.jpg", "source": str(photo(tmp_path / "a.jpg"))}
    return save(tmp_path / name, [first | columns | {"error": None, "error_kind": None}], settings)


def table(results, **options):
    export(results, "csv", output := results.with_suffix(".csv"), overwrite=True, **options)
    return list(csv.DictReader(output.read_text("utf-8-sig").splitlines())) if output.exists() else []


@pytest.mark.parametrize("name", ["r.jsonl", "r.parquet"])
@pytest.mark.parametrize(
    ("values", "passing"),
    [
        ({"boxes": [STRONG, WEAK]}, ["strong"]),
        ({"boxes": [WEAK]}, []),
        ({"boxes": [STRONG, WEAK, ADDED]}, ["strong", "added"]),
        ({"boxes": [STRONG, WEAK, WRONG | {"label": "renamed"}]}, ["strong", "renamed"]),
        ({"boxes": [WEAK | {"x2": 75}, WRONG]}, ["weak"]),
        ({"boxes": [STRONG, WEAK, WRONG]}, ["strong", "weak", "wrong"]),
        ({"corrected": True}, ["strong", "weak", "wrong"]),
    ],
)
def test_boxes_that_were_left_untouched_keep_their_scores(tmp_path, correct, name, values, passing):
    results = correct(result(tmp_path, name, boxes=[STRONG, WEAK, WRONG], **SIZE), **values)
    export(results, "coco", min_score=0.5)
    coco = json.loads((tmp_path / "r-coco/annotations.json").read_text())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    assert [names[each["category_id"]] for each in coco["annotations"]] == passing
    assert len(coco["images"]) == 1


def test_an_untouched_box_does_not_pass_for_a_persons_once_another_model_has_run(tmp_path):
    original = json.dumps({"boxes": [box("other", score=0.7)]})
    results = result(tmp_path, boxes=[STRONG, WEAK, ADDED], **SIZE, corrected=True, original=original)
    assert json.loads(table(results, min_score=0.5)[0]["boxes"]) == [STRONG, ADDED]


@pytest.mark.parametrize(
    ("values", "passing"),
    [
        ({"labels": ["cat", "dog"]}, ["cat"]),
        ({"labels": ["dog"]}, None),
        ({"labels": ["dog", "owl"]}, ["owl"]),
        ({"label": "fox"}, ["cat", "fox"]),
        ({"labels": []}, []),
        ({"corrected": True}, ["cat", "dog", "fox"]),
    ],
)
def test_labels_that_were_left_untouched_keep_their_scores(tmp_path, correct, values, passing):
    scores = scored(cat=0.9, dog=0.6, fox=0.55, owl=0.1)
    results = result(tmp_path, label="cat", labels=["cat", "dog", "fox"], score=0.9, scores=scores)
    rows = table(correct(results, **values), min_score=0.7)
    assert [json.loads(each["labels"]) for each in rows] == ([] if passing is None else [passing])
    assert all(each["label"] in (passing or [""]) for each in rows)


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        ({"data": {"total": 12, "shop": "Acme", "tax": 1}}, ["12", "Acme", ""]),
        ({"corrected": True}, ["9", "Acme", "1"]),
    ],
)
def test_a_corrected_field_vouches_for_no_other(tmp_path, correct, values, cells):
    data, confidence = {"total": 9, "shop": "Acme", "tax": 1}, {"total": 0.1, "shop": 0.9, "tax": 0.2}
    results = result(tmp_path, data=data, confidence=confidence, raw="{}")
    assert table(results, min_score=0.5) == []
    (found,) = table(correct(results, **values), min_score=0.5)
    assert [found[f"data.{name}"] for name in data] == cells


def answers(*reasons):
    return [{"question": f"Q{n}", "answer": f"A{n}", "finish_reason": one} for n, one in enumerate(reasons)]


def test_a_corrected_answer_vouches_for_no_other(tmp_path, correct):
    results = result(tmp_path, answers=answers("stop", "stop"), logprobs=[{"logprob": -3.0}])
    correct(results, answers=[{"question": "Q0", "answer": "Mine"}, {"question": "Q1", "answer": "A1"}])
    assert table(results, min_score=0.5, columns="id,answers") == [{"id": "a.jpg", "Q0": "Mine", "Q1": ""}]


@pytest.mark.parametrize(("mended", "is_finished"), [(0, False), (1, True)])
def test_an_answer_that_was_cut_off_stays_so_until_it_is_mended_itself(
    tmp_path, correct, mended, is_finished
):
    given = answers("stop", "length")
    results = result(tmp_path, answers=given, finish_reason="length")
    given[mended] |= {"answer": "Mine"}
    export(correct(results, answers=given), "sidecar")
    assert (tmp_path / "a.txt").exists() == is_finished


@pytest.mark.parametrize(
    ("boxes", "trains"), [([STRONG], False), ([STRONG, ADDED], True), ([STRONG, WRONG], True)]
)
def test_dropping_a_box_does_not_complete_a_list_that_was_cut_off(tmp_path, correct, boxes, trains):
    results = result(tmp_path, boxes=[STRONG, WRONG], **SIZE, finish_reason="length")
    export(correct(results, boxes=boxes), "yolo")
    assert bool(files_in(tmp_path / "r-yolo/images")) == trains


@pytest.mark.parametrize(
    "person", [{"corrected": True, "original": '{"kind": "dog"}'}, {"input_label": "cat"}]
)
def test_a_persons_label_vouches_for_no_other_step(tmp_path, person):
    columns = {"kind": "cat", "kind_score": 0.1, "mood": "calm", "mood_score": 0.1, "where": [STRONG, WEAK]}
    rows = [row(photo(tmp_path / "a.jpg"), **columns, **person)]
    results = job(tmp_path / "r.parquet", rows, kind="classify", mood="classify", where="localize")
    export(results, "imagefolder", min_score=0.5)
    found = json.loads((tmp_path / "r-imagefolder/metadata.jsonl").read_text())
    assert (found["kind"], found["mood"], found["where"]) == ("cat", None, [STRONG])
