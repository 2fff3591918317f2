"""Which results reach an export: scores, steps, corrections, searches, and files that have moved."""

import json
import os

import pytest
from PIL import Image
from review.samples import RED, SIZE, box, export, files_in, job, photo, red_patch, row, save, scored

from vlmbatch.errors import UsageError


def test_min_score_leaves_out_weak_labels_but_not_corrected_ones(tmp_path):
    rows = [
        row(photo(tmp_path / "sure.jpg"), label="cat", score=0.8),
        row(photo(tmp_path / "weak.jpg"), label="cat", score=0.79),
        row(
            photo(tmp_path / "fixed.jpg"), label="dog", score=0.1, corrected=True, original='{"label": "cat"}'
        ),
    ]
    told = export(save(tmp_path / "r.jsonl", rows), "folders", tmp_path / "out", min_score=0.8)
    assert files_in(tmp_path / "out") == ["cat/sure.jpg", "dog/fixed.jpg"]
    assert "Skipped 1 because the score is below --min-score: weak.jpg" in told


def test_min_score_takes_labels_and_boxes_one_by_one(tmp_path):
    path = photo(tmp_path / "a.jpg")
    results = save(tmp_path / "r.jsonl", [row(path, labels=["cat", "dog"], scores=scored(cat=0.9, dog=0.6))])
    export(results, "sidecar", min_score=0.7)
    assert (tmp_path / "a.txt").read_text() == "cat\n"
    boxes = [box("cat", (n, 0, n + 9, 9), n / 100) for n in range(100)]
    export(save(tmp_path / "b.jsonl", [row(path, boxes=boxes, **SIZE)]), "yolo", min_score=0.9)
    assert len((tmp_path / "b-yolo/labels/train/a.txt").read_text().splitlines()) == 10


def test_min_score_is_refused_where_nothing_has_a_score(tmp_path):
    with pytest.raises(UsageError, match="no scores"):
        export(save(tmp_path / "r.jsonl", [row(None, "a", caption="x")]), "csv", min_score=0.5)


@pytest.mark.parametrize("name", ["r.parquet", "saved-stdout.jsonl"])
def test_each_format_finds_its_step_and_minds_only_that_steps_failure(tmp_path, name):
    good = {"label": "A mug.", "label_error": None, "kind": "mug", "kind_scores": scored(mug=1.0)}
    good |= {
        "kind_error": None,
        "where": [box("mug")],
        "where_width": 160,
        "where_height": 100,
        "where_error": None,
    }
    failed = {"label": None, "label_error": "It broke.", "error": "It broke.", "error_kind": "model"}
    rows = [row(photo(tmp_path / "a.jpg"), **good), row(photo(tmp_path / "b.jpg"), **good | failed)]
    rows.append(row(photo(tmp_path / "c.jpg"), **good | {"label": "A mug on"}, label_finish_reason="length"))
    results = job(tmp_path / name, rows, label="caption", kind="classify", where="localize")
    export(results, "sidecar")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {"a.txt": "A mug.\n"}
    export(results, "sidecar", column="kind", extension="tags")
    assert (tmp_path / "b.tags").read_text() == "mug\n"
    export(results, "folders", tmp_path / "sorted")
    assert files_in(tmp_path / "sorted") == ["mug/a.jpg", "mug/b.jpg", "mug/c.jpg"]
    export(results, "coco", tmp_path / "coco")
    assert len(json.loads((tmp_path / "coco/annotations.json").read_text())["annotations"]) == 3


def test_a_corrected_caption_counts_though_the_models_was_cut_off(tmp_path):
    fixed = {"corrected": True, "original": '{"caption": "A"}', "finish_reason": "length"}
    export(save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="A cat.", **fixed)]), "sidecar")
    assert (tmp_path / "a.txt").read_text() == "A cat.\n"


@pytest.mark.parametrize(("column", "values"), [("query", ["a dog", "snow"]), ("group", [1, 2])])
def test_hits_and_twins_sort_into_a_folder_for_each_query_or_group(tmp_path, column, values):
    path = photo(tmp_path / "a.jpg")
    rows = [{"id": "a.jpg", "source": str(path), column: value, "score": 0.9} for value in values]
    export(save(tmp_path / "r.jsonl", rows), "folders", tmp_path / "out")
    assert files_in(tmp_path / "out") == [f"{value}/a.jpg" for value in values]


def test_each_page_is_an_image_and_a_manifests_own_page_column_is_not(tmp_path):
    first, second = Image.new("RGB", (160, 100), "blue"), Image.open(photo(tmp_path / "p.png"))
    first.save(tmp_path / "scan.tif", save_all=True, append_images=[second])
    rows = [row(tmp_path / "scan.tif", caption=f"Page {page}.", page=page) for page in (1, 2)]
    results = save(tmp_path / "r.parquet", rows, {"task": "caption", "pages": True})
    export(results, "sidecar", tmp_path / "out")
    assert [red_patch(Image.open(tmp_path / f"out/scan_p000{page}.jpg")) for page in (1, 2)] == [None, RED]
    export(results, "sidecar")
    assert (tmp_path / "scan.txt").read_text() == "Page 1. Page 2.\n"
    export(save(tmp_path / "own.parquet", rows[1:], {"task": "caption"}), "sidecar", tmp_path / "own")
    assert red_patch(Image.open(tmp_path / "own/scan.jpg")) is None


def test_finds_a_folder_that_has_moved_without_taking_a_namesake(tmp_path):
    names = ["1.jpg", "sub/1.jpg", "sub/2.jpg", "gone/1.jpg"]
    results = save(tmp_path / "r.jsonl", [row(tmp_path / "old" / name, name, caption=name) for name in names])
    for name in names[:3]:
        photo(tmp_path / "new" / name)
    assert "--moved-to" in export(results, "sidecar")
    assert "Could not export 1" in export(results, "sidecar", moved_to=tmp_path / "new")
    assert [(tmp_path / "new" / name).with_suffix(".txt").read_text().strip() for name in names[:3]] == names[
        :3
    ]
    with pytest.raises(UsageError, match="holds none of the files"):
        export(results, "sidecar", moved_to=tmp_path / "elsewhere")


def test_notes_a_file_that_changed_after_the_run(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="x")])
    assert "changed" not in export(results, "sidecar")
    os.utime(results, (0, 0))
    assert "1 because the file changed after the run: a.jpg" in export(results, "sidecar")


def test_a_hit_whose_file_changed_after_the_search_gets_no_keyword(tmp_path):
    times = {"same.jpg": 1e9, "replaced.jpg": 1.2e9, "wrong_clock.jpg": 4e9}
    hits = [row(photo(tmp_path / name), query="a horse", score=0.2) for name in times]
    results = save(tmp_path / "r.jsonl", hits)
    for name, time in (times | {"r.jsonl": 1.1e9}).items():
        os.utime(tmp_path / name, (time, time))
    assert "Skipped 1 because the file changed" in export(results, "xmp")
    assert sorted(path.name for path in tmp_path.glob("*.xmp")) == ["same.jpg.xmp", "wrong_clock.jpg.xmp"]
