"""What goes into the page, without a browser."""

import json
import re

import pytest
from PIL import Image
from review.samples import RED, photo, red_patch, row, save

from vlmbatch.errors import UsageError
from vlmbatch.review import report
from vlmbatch.review.report import ReportOptions, write_report
from vlmbatch.store.reader import open_results


def written(results, kind, **options):
    write_report(open_results(results), results.with_suffix(".html"), ReportOptions(**options))
    blocks = re.findall(f'class="{kind}">(.*?)</script>', results.with_suffix(".html").read_text(), re.DOTALL)
    return [item for block in blocks for item in json.loads(block)["items"]]


@pytest.mark.parametrize(
    ("flag", "recorded", "expected"),
    [
        (None, None, "input_label"),
        (None, "kind", "Kind"),
        ("species", "kind", "species"),
        ("label", "kind", "input_label"),
    ],
)
def test_truth_comes_from_the_flag_the_run_or_input_label(tmp_path, flag, recorded, expected):
    rows = [row(None, "a", label="cat", input_label="cat", Kind="cat", species="cat")]
    results = save(tmp_path / "r.parquet", rows, {"truth_column": recorded})
    assert written(results, "about", truth_column=flag)[0]["steps"][0]["truthColumn"] == expected


def test_a_label_column_about_something_else_is_not_taken_for_the_truth(tmp_path, caplog):
    results = save(tmp_path / "r.jsonl", [row(None, "a", label="cat", input_label=3)])
    assert written(results, "about")[0]["steps"][0]["truthColumn"] is None
    assert "input_label" in caplog.text


@pytest.mark.parametrize(
    ("columns", "name", "truth", "message"),
    [
        ({"label": "cat"}, "r.html", "nope", "no column nope"),
        ({"n": 1}, "r.html", "n", "classify"),
        ({}, "r.jsonl", None, "html"),
    ],
)
def test_wrong_usage_writes_nothing(tmp_path, columns, name, truth, message):
    results = save(tmp_path / "r.jsonl", [row(None, "a", **columns)])
    with pytest.raises(UsageError, match=message):
        write_report(open_results(results), tmp_path / name, ReportOptions(truth))
    assert list(tmp_path.iterdir()) == [results]


def test_thumbnails_go_first_to_what_a_browser_cannot_show(tmp_path):
    scores = {"first.jpg": 0.9, "b.jpg": 0.8, "c.jpg": 0.7, "doubtful.jpg": 0.1, "scan.tif": 0.99}
    results = save(
        tmp_path / "r.jsonl", [row(photo(tmp_path / name), label="x", score=s) for name, s in scores.items()]
    )
    assert [number for number, _ in written(results, "pictures", thumbnails=1)] == [4]
    assert [number for number, _ in written(results, "pictures", thumbnails=3)] == [0, 3, 4]


def test_the_folder_of_thumbnails_follows_the_files(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / f"{n}.png"), caption="x") for n in range(2)])

    def thumbnails():
        pictures = written(results, "pictures", thumbnails=0, all_thumbnails=True)
        return [(url, (tmp_path / url).stat().st_ino) for _, ((_, url),) in pictures]

    kept, old = thumbnails()
    photo(tmp_path / "1.png", 6)
    again, new = thumbnails()
    assert again == kept and new[0] != old[0]
    assert len(list((tmp_path / "r-thumbnails").iterdir())) == 2


def test_a_thumbnail_is_of_the_rows_page(tmp_path):
    first, second = Image.new("RGB", (160, 100), "blue"), Image.open(photo(tmp_path / "p.png"))
    first.save(tmp_path / "scan.tif", save_all=True, append_images=[second])
    results = save(tmp_path / "r.jsonl", [row(tmp_path / "scan.tif", caption="x", page=n) for n in (1, 2)])
    pictures = written(results, "pictures", thumbnails=0, all_thumbnails=True)
    assert [red_patch(Image.open(tmp_path / url)) for _, ((_, url),) in pictures] == [None, RED]


def test_where_scores_are_too_many_for_the_page_it_says_how_many_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_SCORES_IN_PAGE", 40)
    scores = [{"label": str(n), "score": n / 50} for n in range(50)]
    results = save(tmp_path / "r.jsonl", [row(None, id, labels=["0"], scores=scores) for id in "ab"])
    (part,) = written(results, "rows")[0]["parts"]
    assert (len(part["scores"]), part["scores"][0][1], part["moreScores"]) == (20, 0.98, 30)
