"""No trainer can reach an original through an export."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from review.samples import RED, SIZE, box, export, files_in, motion_photo, photo, red_patch, row, save

from vlmbatch.review.export import copies, log

FORMATS = {"sidecar": {}, "imagefolder": {}, "coco": {}, "yolo": {}, "folders": {"val_fraction": 0.5}}
LABEL_CHECK = """
import json, sys
from ultralytics.data import dataset, utils

utils.check_font = lambda name: None  # which would download one
data = utils.check_det_dataset(sys.argv[1], autodownload=False)
parts = [dataset.YOLODataset(data[part], data=data, augment=False) for part in ("train", "val")]
labels = [label for part in parts for label in part.labels]
names = data["names"]
found = {one["im_file"].rpartition("/")[2]: [names[int(n)] for n in one["cls"][:, 0]] for one in labels}
print("\\n" + json.dumps(found))
"""


def results_of(tmp_path, paths, label="cat"):
    columns = {"caption": "A cat.", "label": label, "boxes": [box(label)], **SIZE}
    return save(tmp_path / "r.jsonl", [row(path, **columns) for path in paths])


@pytest.fixture
def ultralytics(tmp_path_factory):
    """Runs the check that training starts with, and gives the classes in each image that passed."""
    readers = Path(sys.prefix, "readers")
    if not (readers / "ultralytics").is_dir():
        pytest.skip("Ultralytics is not installed")
    home = tmp_path_factory.mktemp("ultralytics")
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(home)}

    def check(folder):
        command = [sys.executable, "-c", LABEL_CHECK, folder / "data.yaml"]
        environment = os.environ | offline | {"PYTHONPATH": str(readers)}
        done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)
        assert done.returncode == 0 and "corrupt JPEG" not in done.stdout, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return check


@pytest.mark.long
def test_ultralytics_takes_every_image_changes_none_and_sees_a_later_correction(tmp_path, ultralytics):
    paths = [motion_photo(tmp_path / "in/moving.jpg"), photo(tmp_path / "in/turned.jpg", 6)]
    paths += [photo(tmp_path / "in/scan.tif"), unended := photo(tmp_path / "in/unended.jpg")]
    unended.write_bytes(unended.read_bytes()[:-2])
    before, out = [path.read_bytes() for path in paths], tmp_path / "out"
    for label in ("cat", "dog"):  # the files of labels keep their size, by which Ultralytics knows them
        assert "Kept" not in export(results_of(tmp_path, paths, label), "yolo", out)
        assert ultralytics(out) == {f"{path.stem}.jpg": [label] for path in paths}
    assert [path.read_bytes() for path in paths] == before
    (copy,) = out.rglob("moving.jpg")
    assert before[0].startswith(copy.read_bytes()) and red_patch(Image.open(copy)) == RED


def test_a_jpeg_is_cut_after_its_picture_and_not_after_its_thumbnail(tmp_path):
    picture, path = Image.open(photo(tmp_path / "p.png")), tmp_path / "a.jpg"
    picture.save(path, "MPO", save_all=True, append_images=[picture], progressive=True, comment=b"\xff\xd9")
    path.write_bytes(path.read_bytes() + b"SEFT")
    assert "Converted" not in export(results_of(tmp_path, [path]), "sidecar", tmp_path / "out")
    copy = tmp_path / "out/a.jpg"
    assert (
        copy.read_bytes().endswith(b"\xff\xd9") and Image.open(copy).tobytes() == Image.open(path).tobytes()
    )


def test_sorted_folders_that_are_named_as_part_of_a_training_set_hold_copies(tmp_path):
    export(results_of(tmp_path, [path := photo(tmp_path / "a.jpg")]), "folders", tmp_path / "set/train")
    assert not (tmp_path / "set/train/cat/a.jpg").samefile(path)


@pytest.mark.parametrize("format", FORMATS)
def test_writing_to_every_file_of_a_training_set_leaves_the_originals(tmp_path, format):
    paths = [motion_photo(tmp_path / "in/a.jpg"), photo(tmp_path / "in/b.jpg"), photo(tmp_path / "in/c.png")]
    before = [path.read_bytes() for path in paths]
    export(results_of(tmp_path, paths), format, tmp_path / "out", **FORMATS[format])
    images = [name for name in files_in(tmp_path / "out") if name.endswith(("jpg", "png"))]
    for name in images:
        (tmp_path / "out" / name).write_bytes(b"repaired")
    assert len(images) == 3 and [path.read_bytes() for path in paths] == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("log_kind", ["entries", "paths", "lost"])
def test_a_repeat_turns_the_links_of_an_earlier_release_into_copies(tmp_path, log_kind, overwrite):
    paths, out = [photo(tmp_path / f"in/{name}.jpg") for name in ("stays", "left", "moved")], tmp_path / "out"
    (out / "mine").mkdir(parents=True)
    lines = []
    for path in paths if log_kind == "entries" else paths[: 2 if log_kind == "paths" else 1]:
        (out / path.name).symlink_to(path)
        entry = {"path": path.name, "digest": f"link {path}", "key": f"{path.name}\0", "id": path.name}
        entry |= {"source": str(path), "origin": "imagefolder of r.jsonl", "companion": None}
        lines.append({"entries": json.dumps(entry), "paths": path.name, "lost": ""}[log_kind])
    (out / ".vlmbatch-export").write_text("\n".join(lines))
    if log_kind == "entries":
        (out / "moved.jpg").rename(out / "mine/moved.jpg")
    before = set(files_in(out)) - ({"left.jpg"} if overwrite else set())
    results = results_of(tmp_path, paths[:1])
    assert "Kept" not in export(results, "imagefolder", out, overwrite=overwrite)
    assert set(files_in(out)) == before | {"metadata.jsonl"}
    for path in out.rglob("*.jpg"):
        assert not path.is_symlink() and path.read_bytes() == paths[0].read_bytes()
    assert export(results, "imagefolder", out).startswith("The export is up to date")


def test_a_repeat_reads_no_copy_again_and_still_follows_both_files(tmp_path, monkeypatch):
    results, out = results_of(tmp_path, [path := photo(tmp_path / "a.jpg")]), tmp_path / "out"
    export(results, "sidecar", out)
    with monkeypatch.context() as patch:
        read, digest = [], log.hashlib.file_digest
        patch.setattr(
            log.hashlib, "file_digest", lambda file, name: read.append(file.name) or digest(file, name)
        )
        export(results, "sidecar", out)
    assert read == [str(out / "a.txt")]
    Image.new("RGB", (160, 100)).save(path)
    export(results, "sidecar", out)
    assert (out / "a.jpg").read_bytes() == path.read_bytes()
    (out / "a.jpg").write_bytes(b"retouched")
    assert "Kept 1 because the file was edited by hand" in export(results, "sidecar", out)


def test_a_copy_is_as_private_as_its_original_and_can_be_replaced(tmp_path):
    (path := photo(tmp_path / "a.jpg")).chmod(0o400)
    copies.copy_original(path, tmp_path / "b.jpg")
    assert (tmp_path / "b.jpg").stat().st_mode & 0o777 == 0o600
