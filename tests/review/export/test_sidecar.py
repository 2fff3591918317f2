import os

import pytest
from PIL import Image
from review.samples import FAILED, RED, export, files_in, photo, red_patch, row, save, video

from vlmbatch.errors import UsageError
from vlmbatch.inputs.names import shown


@pytest.mark.parametrize("name", ["r.jsonl", "r.parquet"])
def test_writes_one_line_beside_each_image(tmp_path, name):
    rows = [
        row(photo(tmp_path / "a.v2.jpg"), caption="A cat.\n\nOn a mat 猫"),
        row(photo(tmp_path / "sub/a.jpg"), "../../a.jpg", caption="A dog"),
        row(photo(tmp_path / "b.jpg"), **FAILED),
    ]
    told = export(save(tmp_path / name, rows), "sidecar", prefix="sks, ", suffix=", 4k", extension=".caption")
    assert (tmp_path / "a.v2.caption").read_text() == "sks, A cat. On a mat 猫, 4k\n"
    assert (tmp_path / "sub/a.caption").read_text() == "sks, A dog, 4k\n"
    assert not (tmp_path / "b.caption").exists()
    assert "Wrote 2 " in told and "Skipped 1 because the row failed in the run: b.jpg" in told


def test_keeps_existing_files_unless_told_and_never_writes_through_a_link(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="new")])
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "a.txt").symlink_to(tmp_path / "mine")
    assert "Kept 1 because the file exists" in export(results, "sidecar")
    assert (tmp_path / "a.txt").read_text() == "mine"
    export(results, "sidecar", overwrite=True)
    assert ((tmp_path / "a.txt").read_text(), (tmp_path / "mine").read_text()) == ("new\n", "mine")


def test_skips_unfinished_and_empty_captions(tmp_path):
    reasons = ("length", "repetition", "stop")
    rows = [row(photo(tmp_path / f"{each}.jpg"), caption="text", finish_reason=each) for each in reasons]
    results = save(tmp_path / "r.jsonl", [*rows, row(photo(tmp_path / "empty.jpg"), caption=" ")])
    told = export(results, "sidecar")
    assert (
        "Skipped 2 because the text was cut off or looped" in told and "1 because the row has no text" in told
    )
    assert [path.name for path in tmp_path.glob("*.txt")] == ["stop.txt"]
    export(results, "sidecar", include_unfinished=True)
    assert len(list(tmp_path.glob("*.txt"))) == 3


def test_namesakes_get_no_caption_of_the_other(tmp_path):
    rows = [row(photo(tmp_path / name), caption=name) for name in ("a.jpg", "b.jpg", "a.png")]
    results = save(tmp_path / "r.jsonl", rows)
    assert "a.jpg with a.png" in export(results, "sidecar", overwrite=True)
    assert [path.name for path in tmp_path.glob("*.txt")] == ["b.txt"]
    assert "a.png as a-2.png" in export(results, "sidecar", tmp_path / "out")
    assert files_in(tmp_path / "out") == ["a-2.png", "a-2.txt", "a.jpg", "a.txt", "b.jpg", "b.txt"]
    assert (tmp_path / "out/a-2.txt").read_text() == "a.png\n"


def test_a_training_folder_has_upright_images(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg", 6), caption="x")])
    export(results, "sidecar", tmp_path / "out")
    assert red_patch(Image.open(tmp_path / "out/a.jpg")) == RED


def test_joins_the_segments_of_a_video_only_if_all_are_good(tmp_path):
    good, bad = video(tmp_path / "good.mp4"), video(tmp_path / "bad.mp4")
    rows = [
        row(good, caption="First.", start=0.0, end=2.0),
        row(good, caption="Second.", start=2.0, end=4.0),
        row(bad, caption="First.", start=0.0, end=2.0),
        row(bad, start=2.0, end=4.0, **FAILED),
    ]
    assert "another segment" in export(save(tmp_path / "r.jsonl", rows), "sidecar")
    assert (tmp_path / "good.txt").read_text() == "First. Second.\n"
    assert not (tmp_path / "bad.txt").exists()


def test_counts_rows_without_a_file_of_their_own(tmp_path):
    (tmp_path / "data.parquet").touch()
    sources = ["https://example.invalid/a.jpg", None, tmp_path / "data.parquet", tmp_path / "s.tar#1.jpg"]
    rows = [row(source, str(n), caption="x") for n, source in enumerate([*sources, tmp_path / "gone.jpg"])]
    told = export(save(tmp_path / "r.jsonl", rows), "sidecar")
    assert "Skipped 4 because there is no file" in told and "gone.jpg is not there" in told
    assert not list(tmp_path.glob("*.txt"))


def test_finds_a_file_whose_name_is_not_utf8(tmp_path):
    try:
        paths = [photo(tmp_path / name) for name in (os.fsdecode(b"caf\xe9.jpg"), "caf\\xe9.jpg")]
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    rows = [row(shown(str(path)), str(n), caption=str(n)) for n, path in enumerate(paths)]
    export(save(tmp_path / "r.jsonl", rows), "sidecar")
    assert [path.with_suffix(".txt").read_text() for path in paths] == ["0\n", "1\n"]


@pytest.mark.parametrize(
    ("columns", "column", "text"),
    [
        ({"labels": ["cat", "sofa"]}, None, "cat, sofa"),
        ({"answers": [{"question": "Q?", "answer": "Yes", "finish_reason": "stop"}]}, None, "Yes"),
        ({"data": {"title": "Dune", "year": 1965}}, "data.title", "Dune"),
        ({"caption": "x", "Alt Text": "given"}, "alt_text", "given"),
    ],
)
def test_takes_the_text_of_other_tasks(tmp_path, columns, column, text):
    export(save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), **columns)]), "sidecar", column=column)
    assert (tmp_path / "a.txt").read_text() == f"{text}\n"


@pytest.mark.parametrize(
    "options", [{"extension": e} for e in ("JPG", "../x", "", "a/b")] + [{"column": "no"}, {"seed": 1}]
)
def test_refuses_wrong_options(tmp_path, options):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="x")])
    with pytest.raises(UsageError):
        export(results, "sidecar", overwrite=True, **options)
    assert files_in(tmp_path) == ["a.jpg", "r.jsonl"]


def test_never_replaces_the_results(tmp_path):
    results = save(tmp_path / "a.jsonl", [row(photo(tmp_path / "a.jpg"), caption="x")])
    before = results.read_text()
    assert "is an input" in export(results, "sidecar", extension="jsonl", overwrite=True)
    assert results.read_text() == before


def test_of_a_raw_and_jpeg_pair_the_jpeg_has_the_text(tmp_path):
    (tmp_path / "a.CR2").write_bytes(b"raw")
    rows = [row(tmp_path / "a.CR2", caption="raw"), row(photo(tmp_path / "a.JPG"), caption="jpeg")]
    assert "a.CR2 with a.JPG" in export(save(tmp_path / "r.jsonl", rows), "sidecar")
    assert (tmp_path / "a.txt").read_text() == "jpeg\n"
