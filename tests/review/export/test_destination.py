"""A repeated export adds what is new, follows the results, and keeps what was done by hand."""

import json

import pytest
from review.samples import FAILED, SIZE, box, export, files_in, photo, row, save

from vlmbatch.review.export import ExportOptions, export_results
from vlmbatch.store.reader import open_results

OUTPUTS = {"csv": "out.csv", "xlsx": "out.xlsx", "xmp": None, "sidecar": None, "srt": "out"}
OUTPUTS |= dict.fromkeys(["imagefolder", "coco", "yolo", "label-studio", "folders"], "out")


def modified(folder):
    return {name: (folder / name).lstat().st_mtime_ns for name in files_in(folder)}


@pytest.mark.parametrize(("format", "output"), [*OUTPUTS.items(), ("sidecar", "out")])
def test_an_export_that_is_up_to_date_writes_nothing_and_a_new_row_is_added(tmp_path, format, output):
    times = {"start": 0.0, "end": 1.0} if format == "srt" else {}
    columns = (
        {"caption": "A patch.", **times} if format in ("sidecar", "srt") else {"boxes": [box("x")], **SIZE}
    )
    rows = [row(photo(tmp_path / name), **columns) for name in ("a.jpg", "b.tif", "c.jpg")]
    options = ExportOptions(output and tmp_path / output)

    def run(rows):
        results = save(tmp_path / "r.jsonl", rows)
        before = modified(tmp_path)
        job = export_results(open_results(results), format, options)
        assert not job.failures
        return next(job.lines()), modified(tmp_path) != before

    assert run(rows[:2])[0].startswith("Wrote ")
    told, has_changed = run(rows[:2])
    assert told.startswith("The export is up to date") and not has_changed
    told, has_changed = run(rows)
    assert has_changed and "3 " in told


@pytest.mark.parametrize("output", [None, "out"])
def test_sidecars_follow_the_results_unless_edited_and_an_empty_one_is_filled(tmp_path, output):
    paths = [photo(tmp_path / f"{name}.jpg") for name in "abc"]
    output = output and tmp_path / output
    a, b, c = ((output or tmp_path) / f"{name}.txt" for name in "abc")
    export(save(tmp_path / "r.jsonl", [row(path, caption="old") for path in paths]), "sidecar", output)
    a.write_text("mine")
    b.write_text("\ufeff\r\n")
    results = save(tmp_path / "r.jsonl", [row(path, caption="new") for path in paths])
    for _ in range(2):
        assert "Kept 1 because the file was edited by hand" in export(results, "sidecar", output)
        assert [path.read_text() for path in (a, b, c)] == ["mine", "new\n", "new\n"]
    export(results, "sidecar", output, overwrite=True)
    assert a.read_text() == "new\n"


def test_an_edited_caption_stays_with_its_image_when_a_namesake_arrives(tmp_path):
    old, out = row(photo(tmp_path / "old/a.jpg"), caption="old"), tmp_path / "out"
    export(save(tmp_path / "r.jsonl", [old]), "sidecar", out)
    (out / "a.txt").write_text("mine")
    export(
        save(tmp_path / "r.jsonl", [row(photo(tmp_path / "new/a.jpg", 2), caption="new"), old]),
        "sidecar",
        out,
    )
    assert (out / "a.jpg").read_bytes() == (tmp_path / "old/a.jpg").read_bytes()
    assert (out / "a.txt").read_text() == "mine"
    assert (out / "a-2.txt").read_text() == "new\n"


def test_folders_follow_a_new_label_but_not_over_sorting_done_by_hand(tmp_path):
    a, b, c, out = *(photo(tmp_path / f"{name}.jpg") for name in "abc"), tmp_path / "out"
    first = [row(a, label="cat"), row(b, label="cat"), row(c, label="bird")]
    export(save(tmp_path / "r.jsonl", first), "folders", out)
    (out / "fox").mkdir()
    (out / "cat/b.jpg").rename(out / "fox/b.jpg")
    told = export(save(tmp_path / "r.jsonl", [*first[:2], row(c, label="dog")]), "folders", out)
    assert files_in(out) == ["cat/a.jpg", "dog/c.jpg", "fox/b.jpg"] and not (out / "bird").exists()
    assert "Left out 1 because it was moved or deleted by hand" in told and "Removed 1" in told


def test_a_copy_outlives_its_original_and_its_row(tmp_path):
    rows = [row(photo(tmp_path / f"{name}.jpg"), label="cat") for name in "abc"]
    export(save(tmp_path / "r.jsonl", rows), "folders", tmp_path / "out", copy=True)
    (tmp_path / "a.jpg").unlink()
    export(save(tmp_path / "r.jsonl", rows[:2]), "folders", tmp_path / "out", copy=True)
    assert files_in(tmp_path / "out") == ["cat/a.jpg", "cat/b.jpg", "cat/c.jpg"]


def test_a_yolo_label_that_was_emptied_is_hand_work_and_holds_its_image_in_place(tmp_path):
    rows = [row(photo(tmp_path / f"{n}.jpg"), boxes=[box("cat")], **SIZE) for n in range(4)]
    results, out = save(tmp_path / "r.jsonl", rows), tmp_path / "out"
    export(results, "yolo", out, val_fraction=0.9)
    label = next((out / "labels/val").iterdir())
    label.write_text("")
    export(results, "yolo", out, val_fraction=0)
    assert label.read_text() == "" and files_in(out / "images/val") == [f"{label.stem}.jpg"]
    assert len(files_in(out / "images")) == len(files_in(out / "labels")) == 4


@pytest.mark.parametrize(
    ("format", "output", "edited"),
    [("csv", "o.csv", "o.csv"), ("xlsx", "o.xlsx", "o.xlsx"), ("coco", "o", "o/annotations.json")],
)
def test_an_edited_table_is_kept(tmp_path, format, output, edited):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="x")])
    export(results, format, tmp_path / output)
    (tmp_path / edited).write_text("mine")
    assert "Kept 1 because the file was edited" in export(results, format, tmp_path / output)
    assert (tmp_path / edited).read_text() == "mine"


@pytest.mark.parametrize("copy", [False, True])
def test_takes_over_a_folder_whose_log_has_only_paths(tmp_path, copy):
    rows, out = [row(photo(tmp_path / f"{name}.jpg"), caption="x") for name in "ab"], tmp_path / "out"
    export(save(tmp_path / "r.jsonl", rows[:1]), "sidecar", out, copy=copy)
    (out / ".vlmbatch-export").write_text("a.jpg\na.txt\n")
    (out / "a.txt").write_text("mine")
    export(save(tmp_path / "r.jsonl", rows), "sidecar", out, copy=copy)
    assert files_in(out) == ["a.jpg", "a.txt", "b.jpg", "b.txt"] and (out / "a.txt").read_text() == "mine"


def test_an_emptied_folder_is_filled_again(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption="x")])
    for _ in range(2):
        export(results, "coco", tmp_path / "out")
        assert len(json.loads((tmp_path / "out/annotations.json").read_text())["images"]) == 1
        (tmp_path / "out/images/a.jpg").unlink()


@pytest.mark.parametrize("format", ["sidecar", "xmp", "coco", "folders", "imagefolder", "label-studio"])
def test_an_export_that_can_use_no_row_says_so(tmp_path, format):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), caption=None, label=None, **FAILED)])
    job = export_results(open_results(results), format, ExportOptions())
    assert job.failures and next(job.lines()).startswith("Nothing was exported")
    assert files_in(tmp_path) == ["a.jpg", "r.jsonl"]
