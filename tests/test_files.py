"""One file under several names, as links give it everywhere, and case and Unicode forms do on a Mac."""

import os
import unicodedata
from pathlib import Path

import pytest

from vlmbatch.files import file_id, path_below

NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.fixture
def apfs(monkeypatch, tmp_path):
    """Looks names up as APFS does, whatever their case and Unicode form."""

    def folded(name):
        return unicodedata.normalize("NFD", name).casefold()

    def stored(path):
        if isinstance(path, int) or not (full := Path(os.path.abspath(path))).is_relative_to(tmp_path):
            return path
        found = tmp_path
        for part in full.relative_to(tmp_path).parts:
            found /= next((name for name in os.listdir(found) if folded(name) == folded(part)), part)
        return found

    monkeypatch.setattr(os, "stat", lambda path, real=os.stat, **more: real(stored(path), **more))


def test_all_names_of_a_file_have_one_id_and_other_files_have_others(tmp_path):
    (file := tmp_path / "a").write_text("one")
    (tmp_path / "copy").write_text("one")
    (tmp_path / "soft").symlink_to("a")
    (tmp_path / "hard").hardlink_to(file)
    (tmp_path / "here").symlink_to(".")
    assert {file_id(tmp_path / name) for name in ("soft", "hard", "here/a", "none/../a")} == {file_id(file)}
    assert file_id(tmp_path / "here/new/b") == file_id(tmp_path / "new/b")
    assert len({file_id(tmp_path / name) for name in ("a", "copy", "b", "new/b", "a/b")}) == 5


def test_a_path_is_below_a_folder_by_any_of_its_names(tmp_path, apfs):
    (folder := tmp_path / NFC).mkdir()
    assert path_below(f"{tmp_path}/{NFD.upper()}/new/a.jpg", folder) == "new/a.jpg"
    assert path_below(str(folder), folder) == ""
    assert path_below(f"{folder}-2/a.jpg", folder) is None


@pytest.mark.parametrize(("name", "output"), [("Data", "data"), (NFC, NFD), ("sub/a", "SUB/a")])
def test_a_manifest_is_not_replaced_under_another_spelling(desk, apfs, name, output):
    desk.photos(1)
    manifest = desk.manifest(f"{name}.jsonl", [{"image": str(desk.folder / "photos/00.jpg")}])
    before = manifest.read_bytes()
    done = desk("caption", f"{name}.jsonl", "-o", f"{output}.jsonl", "--overwrite")
    assert done.code == 2 and "is also an input" in done.err and manifest.read_bytes() == before


def test_an_output_is_kept_from_a_glob_or_a_list_under_another_spelling(desk, apfs):
    desk.photos(1)
    desk.manifest("Lists/a.jsonl", [{"image": "../photos/00.jpg"}])
    assert "is also an input" in desk("caption", "Lists/*.jsonl", "-o", "lists/new.jsonl").err
    desk.manifest("Labels.jsonl", [{"label": "cat"}, {"label": "dog"}])
    done = desk("classify", "photos", "--labels", "Labels.jsonl", "-o", "labels.jsonl", "--overwrite")
    assert "is also an input" in done.err


def test_drawings_are_kept_out_of_the_inputs_under_another_spelling(desk, apfs):
    desk.photos(1)
    assert "would become inputs" in desk("localize", "photos", "-q", "cat", "--draw", "Photos/boxes").err


def test_a_merge_does_not_replace_a_part_under_another_spelling(desk, apfs):
    desk.photos(2)
    desk("caption", "photos", "--shard", "0/1", "-o", "part.jsonl")
    assert "also one of the parts" in desk("merge", "part.jsonl", "-o", "Part.jsonl", "--overwrite").err


def test_an_allowed_folder_is_known_under_another_spelling(desk, apfs):
    desk.photos(1)
    desk.photos(1, "others")
    desk.manifest("m.jsonl", [{"image": "photos/00.jpg"}, {"image": "others/00.jpg"}])
    desk("caption", "m.jsonl", "--allow-path", "Photos", "-o", "out.jsonl")
    assert desk.column("out.jsonl", "error_kind") == [None, "not_allowed"]
