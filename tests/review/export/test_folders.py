"""The `folders` format, and what holds for every format that fills a folder."""

import io
import os
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from review.samples import FAILED, SIZE, box, export, files_in, photo, row, save, video

from vlmbatch.errors import UsageError
from vlmbatch.review.export.names import folded

AWKWARD = [
    *(
        "../../up",
        "/etc/abs",
        "..",
        ".",
        "a/b",
        "a_b",
        "a\\b",
        "A_B",
        "é",
        "e\u0301",
        "nul",
        "x\0y\n",
        "長" * 300,
    ),
    *(
        "長" * 301,
        "a",
        "a.jpg",
        "a.jpg/b",
        "a-2",
        "a.txt",
        "_unlabelled",
        "metadata.jsonl/x",
        ".vlmbatch-export",
    ),
]


def test_sorts_links_by_label(tmp_path):
    clip = video(tmp_path / "v.mp4")
    rows = [
        row(photo(tmp_path / "a.JPG"), labels=["cat", "dog"]),
        row(photo(tmp_path / "sub/a.tif"), "sub/a.tif", labels=[]),
        row(photo(tmp_path / "bad.jpg"), **FAILED),
        row(tmp_path / "gone.jpg", labels=["cat"]),
        *(
            row(clip, labels=[label], start=float(n), end=n + 1.0)
            for n, label in enumerate(["cat", "cat", "dog"])
        ),
    ]
    told = export(save(tmp_path / "r.jsonl", rows), "folders")
    out = tmp_path / "r-folders"
    assert files_in(out) == ["_unlabelled/sub_a.tif", "cat/a.JPG", "cat/v.mp4", "dog/a.JPG", "dog/v.mp4"]
    assert (out / "dog/a.JPG").readlink() == tmp_path / "a.JPG"
    assert "Wrote 5 files in 3 folders" in told and "Could not export 1" in told


def test_a_split_has_every_class_in_both_parts_and_trains_on_the_users_labels(tmp_path):
    truths = {"Cat": 12, "dog": 2, "fox": 1, None: 1}
    rows = [
        row(photo(tmp_path / f"in/{truth}{n}.jpg"), label="cat", input_label=truth)
        for truth, count in truths.items()
        for n in range(count)
    ]
    rows.append(row(photo(tmp_path / "in/unsure.jpg"), label=None, scores=[{"label": "cat", "score": 0.1}]))
    results, out = save(tmp_path / "r.jsonl", rows), tmp_path / "out"
    export(results, "folders", out)
    assert "Skipped 1 because the row has no label" in export(results, "folders", out, val_fraction=0.2)
    counts = {str(path.relative_to(out)): len(files_in(path)) for path in out.glob("*/*")}
    assert counts.pop("train/Cat") + (held_out := counts.pop("val/Cat")) == 13 and 1 <= held_out <= 5
    assert counts == {"train/dog": 1, "val/dog": 1, "train/fox": 1, "val/fox": 0}
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert export(results, "folders", out, val_fraction=0.2).startswith("The export is up to date")
    export(results, "folders", out)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["_unlabelled", "cat"]


def test_copies_when_told(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), data={"blurry": False})])
    export(results, "folders", tmp_path / "out", copy=True, column="data.blurry")
    copy = tmp_path / "out/false/a.jpg"
    assert not copy.is_symlink() and copy.read_bytes() == (tmp_path / "a.jpg").read_bytes()


@pytest.mark.parametrize("format", ["folders", "imagefolder", "coco", "yolo", "sidecar"])
def test_ids_and_labels_neither_escape_nor_collide(tmp_path, format):
    rows = [
        row(photo(tmp_path / f"in/{n}.jpg"), text, label=text, boxes=[box(text)], **SIZE)
        for n, text in enumerate(AWKWARD)
    ]
    for n, each in enumerate(rows):
        Image.new("RGB", (160, 100), (10 * n, 0, 0)).save(each["source"])
    results, out = save(tmp_path / "r.jsonl", rows), tmp_path / "deep/down/out"
    before = files_in(tmp_path)
    export(results, format, out)
    assert [name for name in files_in(tmp_path) if not name.startswith("deep/down/out/")] == before
    images = [path for path in out.rglob("*.jpg") if path.is_file()]
    originals = {path.read_bytes() for path in (tmp_path / "in").iterdir()}
    assert {path.read_bytes() for path in images} == originals and len(originals) == len(rows)
    names = {folded(str(path.parent if format == "folders" else path.with_suffix(""))) for path in images}
    assert len(names) == len(rows)


def test_a_second_export_replaces_only_what_the_first_wrote(tmp_path):
    a, out = photo(tmp_path / "a.jpg"), tmp_path / "out"
    export(save(tmp_path / "r.jsonl", [row(a, label="cat"), row(a, "b", label="bird")]), "folders", out)
    (out / "cat/mine.txt").write_text("mine")
    photo(out / "dog/a.jpg")
    results = save(tmp_path / "r.jsonl", [row(a, label="dog")])
    export(results, "folders", out, overwrite=True)
    assert files_in(out) == ["cat/mine.txt", "dog/a-2.jpg", "dog/a.jpg"]
    assert a.exists() and not (out / "bird").exists()


def test_links_in_the_folder_lead_nothing_out_of_it(tmp_path):
    out, elsewhere = tmp_path / "out", photo(tmp_path / "elsewhere/keep.jpg").parent
    out.mkdir()
    (out / "cat").symlink_to(elsewhere)
    (out / ".vlmbatch-export").write_text("../elsewhere/keep.jpg\ncat/keep.jpg\n..\n")
    export(
        save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), label="cat")]),
        "folders",
        out,
        overwrite=True,
    )
    assert files_in(elsewhere) == ["keep.jpg"] and (out / "cat-2/a.jpg").exists()


def test_overwrite_never_removes_the_files_that_the_results_are_about(tmp_path):
    out = tmp_path / "out"
    export(
        save(tmp_path / "r.jsonl", [row(photo(tmp_path / "a.jpg"), label="cat")]), "folders", out, copy=True
    )
    with pytest.raises(UsageError, match="earlier export"):
        export(
            save(tmp_path / "r.jsonl", [row(out / "cat/a.jpg", label="dog")]), "folders", out, overwrite=True
        )
    assert files_in(out) == ["cat/a.jpg"]


def test_exporting_into_the_photos_own_folder_adds_only_the_metadata(tmp_path):
    results = save(tmp_path / "r.jsonl", [row(photo(tmp_path / "in/sub/a.jpg"), "sub/a.jpg", caption="x")])
    for _ in range(2):
        export(results, "imagefolder", tmp_path / "in", overwrite=True)
        assert files_in(tmp_path / "in") == ["metadata.jsonl", "sub/a.jpg"]


def test_downloads_urls_unless_forbidden(tmp_path, site):
    folder, url, asked = site
    original = photo(folder / "pic", format="PNG")
    results = save(tmp_path / "r.jsonl", [row(f"{url}/pic?sig=1", f"{url}/pic?sig=1", label="cat")])
    assert "--no-remote" in export(results, "folders", tmp_path / "none", no_remote=True) and not asked
    export(results, "folders", tmp_path / "out")
    assert (tmp_path / "out/cat/pic.png").read_bytes() == original.read_bytes()


@pytest.fixture
def pictures(tmp_path):
    return [photo(tmp_path / f"{n}.png", n).read_bytes() for n in (1, 2, 3)]


def test_finds_inline_images_again_in_parquet_and_tar(tmp_path, pictures):
    table, shard = tmp_path / "data.parquet", tmp_path / "shard.tar"
    pq.write_table(pa.table({"image": pictures}), table)
    with tarfile.open(shard, "w") as tar:
        member = tarfile.TarInfo("k.png")
        member.size = len(pictures[1])
        tar.addfile(member, io.BytesIO(pictures[1]))
    rows = [row(table, "3", label="x"), row(table, "1", label="x"), row(f"{shard}#k.png", "k", label="x")]
    export(save(tmp_path / "r.jsonl", rows), "folders", tmp_path / "out")
    assert [(tmp_path / f"out/x/{id}.png").read_bytes() for id in "1k3"] == pictures


@pytest.mark.parametrize("doubt", ["changed since", "other ids", "equal ids"])
def test_takes_no_inline_image_that_may_be_another_rows(tmp_path, pictures, doubt):
    columns = {"other ids": {"rank": [3, 2, 1]}, "equal ids": {"id": ["1", "1", "2"]}}.get(doubt, {})
    pq.write_table(pa.table({"image": pictures, **columns}), tmp_path / "data.parquet")
    results = save(tmp_path / "r.jsonl", [row(tmp_path / "data.parquet", "1", label="x")])
    if doubt == "changed since":
        os.utime(results, (0, 0))
    assert "cannot be found again" in export(results, "folders", tmp_path / "out")
    assert files_in(tmp_path / "out") == []
