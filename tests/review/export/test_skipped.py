"""A step that `when` left out gave no answer: no empty text, no "no label", and no background image."""

import csv
import json

import pytest
from review.samples import box, export, files_in, job, photo, row, scored

from vlmbatch.review.export.xmp.packet import Packet

LEFT_OUT = "Skipped 1 because the step's `when` left the row out: skipped.jpg"
JOB = """
inputs = ["photos"]
output = "{}"
step = [
    {{name = "alt", task = "caption"}},
    {{name = "more", task = "ask", question = "Why?", when = "alt = 'photo 1'"}},
]
"""


def results_of(tmp_path, names=("asked", "skipped")):
    asked = {"tags": ["cat"], "tags_label": "cat", "tags_scores": scored(cat=0.9)}
    asked |= {"where": [box("cat", score=0.9)], "where_width": 160, "where_height": 100}
    rows = [
        row(
            photo(tmp_path / f"{name}.jpg"),
            alt="A patch.",
            **{key: None if name == "skipped" else value for key, value in asked.items()},
        )
        for name in names
    ]
    tags = {"task": "classify", "multi_label": True}
    return job(tmp_path / "r.parquet", rows, alt="caption", tags=tags, where="localize")


@pytest.mark.parametrize("min_score", [None, 0.5])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("yolo", {}),
        ("coco", {}),
        ("folders", {}),
        ("sidecar", {"column": "tags"}),
        ("label-studio", {"columns": "where"}),
    ],
)
def test_a_format_of_that_step_alone_leaves_the_row_out(tmp_path, format, options, min_score):
    assert LEFT_OUT in export(results_of(tmp_path), format, tmp_path / "out", min_score=min_score, **options)
    assert [path.name for path in (tmp_path / "out").rglob("*.jpg")] == ["asked.jpg"]


@pytest.mark.parametrize("min_score", [None, 0.5])
def test_a_format_of_all_steps_has_null_and_no_empty_list(tmp_path, min_score):
    results = results_of(tmp_path)
    for format in ("imagefolder", "label-studio"):
        export(results, format, min_score=min_score)
    found = json.loads((tmp_path / "r-imagefolder/metadata.jsonl").read_text().splitlines()[1])
    assert (found["alt"], found["tags"], found["where"]) == ("A patch.", None, None)
    task = json.loads((tmp_path / "r-label-studio/tasks.json").read_text())[1]
    assert [each["from_name"] for each in task["predictions"][0]["result"]] == ["alt"]
    export(results, "csv", tmp_path / "o.csv", min_score=min_score, columns="id,tags,where")
    assert list(csv.reader((tmp_path / "o.csv").read_text().splitlines()))[2] == ["skipped.jpg", "", ""]


def test_true_labels_fill_no_gap_with_an_empty_list(tmp_path):
    asked = {"tags": ["cat"], "tags_scores": scored(cat=0.9), "input_labels": "cat"}
    rows = [row(photo(tmp_path / "a.jpg"), alt="A", **asked), row(photo(tmp_path / "b.jpg"), alt="B")]
    results = job(tmp_path / "r.parquet", rows, alt="caption", tags={"task": "classify", "multi_label": True})
    export(results, "imagefolder")
    lines = (tmp_path / "r-imagefolder/metadata.jsonl").read_text().splitlines()
    assert [json.loads(line)["tags"] for line in lines] == [["cat"], None]


def test_a_row_that_is_now_left_out_loses_its_keywords_and_its_place(tmp_path):
    path, other = photo(tmp_path / "a.jpg"), row(photo(tmp_path / "b.jpg"), kind="dog")
    for label in ("cat", None):
        results = job(tmp_path / "r.parquet", [row(path, kind=label), other], kind="classify")
        export(results, "xmp"), export(results, "folders")
        assert Packet((tmp_path / "a.jpg.xmp").read_bytes()).keywords() == ([(label,)] if label else [])
    assert files_in(tmp_path / "r-folders") == ["dog/b.jpg"]


def test_a_run_with_when_exports_just_the_rows_that_were_asked(desk, out):
    desk.photos(2)
    assert desk("run", desk.write("job.toml", JOB.format(out))).code == 0
    done = desk("export", out, "--to", "folders", "--column", "more", "-o", "sorted")
    assert done.code == 0 and "`when` left the row out: 00.jpg" in done.err
    assert [name.rpartition("/")[2] for name in files_in(desk.folder / "sorted")] == ["01.jpg"]
