"""A row is known by its content where its time or place changed, and a local model by its files."""

import json
import os
import shutil
from pathlib import Path

import echo_model
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vlmbatch
from vlmbatch.errors import UsageError
from vlmbatch.media import MediaLoader
from vlmbatch.results import formats
from vlmbatch.store import identity, matching, open_results

OUT = "out.jsonl"


def captions(desk, out=OUT):
    return [(row["id"], row["caption"]) for row in desk.rows(out)]


def through_tar(old, new):
    os.rename(old, new)
    for path in Path(new).iterdir():
        os.utime(path, (int(path.stat().st_mtime),) * 2)


def copy_plainly(old, new):
    shutil.copytree(old, new, copy_function=shutil.copyfile)


@pytest.mark.parametrize("transfer", [through_tar, shutil.copytree, copy_plainly])
def test_a_moved_or_copied_folder_keeps_one_row_for_each_id(desk, transfer):
    ids = desk.photos(4)
    desk("caption", "photos", "-o", OUT)
    transfer("photos", "copy")
    assert desk("caption", "copy", "-o", OUT).loads == []
    assert desk.column(OUT, "source") == [str(desk.folder / "copy" / id) for id in ids]
    transfer("copy", "third")
    desk.write("third/01.jpg", "photo X")
    assert desk("caption", "third", "-o", OUT).ran == ["01.jpg"]
    assert desk.column(OUT, "caption") == ["photo 0", "photo X", "photo 2", "photo 3"]


def test_two_folders_that_share_one_file_both_keep_their_rows(desk):
    for folder in "ab":
        for name, text in (("1.jpg", f"one {folder}"), ("2.jpg", f"two {folder}"), ("logo.jpg", "logo")):
            desk.write(f"{folder}/{name}", text)
        desk("caption", folder, "-o", OUT)
    assert desk.column(OUT, "caption") == ["one b", "two b", "logo", "one a", "two a"]


def test_only_a_file_whose_time_changed_is_read_and_only_once(desk, monkeypatch):
    desk.photos(3)
    desk("caption", "photos", "-o", OUT)
    read = []
    monkeypatch.setattr(
        identity, "file_hash", lambda path, real=identity.file_hash: read.append(path) or real(path)
    )
    os.utime("photos/01.jpg", (5, 5))
    assert [desk("caption", "photos", "-o", OUT, *more).loads for more in ([], ["--prune"])] == [[], []]
    assert read == [str(desk.folder / "photos/01.jpg")]


def test_a_renamed_folder_is_read_only_until_the_move_is_proved(desk, monkeypatch):
    desk.photos(5)
    desk("caption", "photos", "-o", OUT)
    os.rename("photos", "moved")
    read = []
    monkeypatch.setattr(matching, "_PROOF_OF_MOVE", 2)
    monkeypatch.setattr(
        identity, "file_hash", lambda path, real=identity.file_hash: read.append(path) or real(path)
    )
    assert (desk("caption", "moved", "-o", OUT).loads, len(read), len(desk.rows(OUT))) == ([], 2, 5)


def test_a_reader_can_ask_whether_a_file_has_changed_since_the_run(desk):
    ids = desk.photos(4)
    desk("caption", "photos", "-o", OUT)
    os.rename("photos", "moved")
    os.utime("moved/01.jpg", (5, 5))
    os.utime(desk.write("moved/02.jpg", "photo X"), (5, 5))
    os.remove("moved/03.jpg")
    results = open_results(OUT)
    changed = [results.changed_since_run(id, f"{desk.folder}/photos/{id}", f"moved/{id}") for id in ids]
    assert changed == [False, False, True, None]


def test_renamed_and_swapped_files_keep_their_results_unless_the_id_seeds_them(desk, out):
    desk.photos(3)
    desk("caption", "photos", "-o", out)
    desk("caption", "photos", "-o", "sampled.jsonl", "--temperature", 0.01)
    for old, new in (("00", "x"), ("01", "00"), ("x", "01"), ("02", "03")):
        os.rename(f"photos/{old}.jpg", f"photos/{new}.jpg")
    os.utime("photos/00.jpg", (5, 5))
    os.utime("photos/01.jpg", (6, 6))
    assert desk("caption", "photos", "-o", out, "--prune").loads == []
    assert captions(desk, out) == [("00.jpg", "photo 1"), ("01.jpg", "photo 0"), ("03.jpg", "photo 2")]
    assert len(desk("caption", "photos", "-o", "sampled.jsonl", "--temperature", 0.01).ran) == 3


def test_an_image_in_memory_is_known_at_another_position(desk):
    cat, dog, owl = map(echo_model.photo, ["cat", "dog", "owl"])
    with vlmbatch.Model() as model:
        list(model.caption([cat, dog], output=OUT))
        desk.log.write_text("")
        assert [one.caption for one in model.caption([owl, dog, cat], output=OUT)] == ["owl", "dog", "cat"]
    assert desk.events("row") == ["1"]
    assert captions(desk) == [("1", "owl"), ("2", "dog"), ("3", "cat")]


@pytest.mark.parametrize(("transfer", "runs"), [(os.rename, 0), (copy_plainly, 0), (through_tar, 3)])
def test_rows_without_a_hash_are_never_doubled_and_trusted_only_on_evidence(
    desk, monkeypatch, transfer, runs
):
    ids = desk.photos(3)
    with monkeypatch.context() as patch:
        patch.setattr(identity, "LARGEST_HASHED", 0)
        desk("caption", "photos", "-o", OUT)
    transfer("photos", "copy")
    assert len(desk("caption", "copy", "-o", OUT).ran) == runs
    assert desk.column(OUT) == ids


@pytest.mark.parametrize(("changes", "result"), [(1, ("new 0", None)), (2, (None, "fetch"))])
def test_a_file_that_changes_after_it_was_listed_is_recorded_as_it_ran(desk, monkeypatch, changes, result):
    path, left = desk.write("a.jpg", "old"), iter(range(changes))
    os.utime(path, (5, 5))

    def load(*arguments, load=MediaLoader.load, **more):
        if (number := next(left, None)) is not None:
            os.utime(desk.write("a.jpg", f"new {number}"), (number, number))
        return load(*arguments, **more)

    monkeypatch.setattr(MediaLoader, "load", load)
    desk("caption", "a.jpg", "-o", OUT)
    assert [(row["caption"], row["error_kind"]) for row in desk.rows(OUT)] == [result]
    os.utime(desk.write("a.jpg", "old"), (5, 5))
    desk("caption", "a.jpg", "-o", OUT)
    assert desk.column(OUT, "caption") == ["old"]


@pytest.mark.parametrize("flag", ["-m", "--adapter"])
def test_a_retrained_local_model_is_refused_and_a_touched_one_is_not(desk, flag):
    desk.photos(2)
    weights = desk.write("tuned/model.safetensors", "first")
    command = "caption", "photos", "-o", OUT, flag, "tuned"
    desk(*command, "--limit", 1)
    os.utime(weights, (5, 5))
    desk.write("tuned/trainer_state.json", "{}")
    assert desk(*command).ran == ["01.jpg"]
    desk.write("tuned/model.safetensors", "other")
    for again in (command, command[:4]):
        refused = desk(*again)
        assert (refused.code, refused.loads) == (1, [])
        assert f"the model's file {weights} has changed" in refused.err


def test_a_setting_of_zero_differs_from_none(desk):
    desk.photos(1)
    command = "classify", "photos", "--labels", "a,b", "--multi-label", "-o", OUT
    desk(*command)
    assert "min_score was" in desk(*command, "--min-score", 0).err


def test_the_token_limit_of_rows_with_their_own_prompts_is_the_one_recorded(desk):
    desk.photos(2)
    command = "caption", desk.write("m.csv", "image,prompt\nphotos/00.jpg,Why?\n"), "-o", OUT
    desk(*command)
    assert "max_tokens was 256 and is now 64" in desk(*command, "--max-tokens", 64).err
    assert desk(*command, "--max-tokens", 256).err.startswith("Nothing to do")
    assert desk("caption", "photos", "-o", OUT).code == 0


def test_nothing_is_pruned_on_a_partial_listing_and_a_folders_error_row_goes(desk, monkeypatch):
    desk.photos(1)
    desk.photos(2, "photos/sub")
    desk("caption", "photos", "-o", OUT)
    assert "nothing is pruned" in desk("caption", "photos", "-o", OUT, "--prune", "--sample", 1).err

    def scandir(path, real=os.scandir):
        if str(path).endswith("sub"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert "sub could not be read, so nothing" in desk("caption", "photos", "-o", OUT, "--prune").err
        assert sorted(desk.column(OUT)) == ["00.jpg", "sub/", "sub/00.jpg", "sub/01.jpg"]
        assert desk("caption", "photos", "-o", OUT).loads == []
    assert desk("caption", "photos", "-o", OUT).loads == []
    assert desk.column(OUT) == ["00.jpg", "sub/00.jpg", "sub/01.jpg"]


def test_pruning_spares_the_listed_files_of_a_disk_that_is_not_mounted(desk):
    desk.photos(1)
    desk("caption", desk.write("list.txt", "photos/00.jpg\n"), "-o", OUT)
    os.rename("photos", "away")
    desk("caption", "list.txt", "-o", OUT, "--prune")
    assert desk.column(OUT, "caption") == ["photo 0"]


def test_an_edit_during_a_run_is_kept_under_another_name(desk, monkeypatch):
    ids = desk.photos(2)
    desk("caption", "photos", "-o", OUT, "--limit", 1)
    edited = Path(OUT).read_text().replace("photo 0", "my words")
    desk.write("out.edited.jsonl", "older")
    monkeypatch.setattr(echo_model.EchoRunner, "look_at", lambda *_: desk.write(OUT, edited))
    assert "kept as " + str(desk.folder / "out.edited-2.jsonl") in desk("caption", "photos", "-o", OUT).err
    assert (Path("out.edited-2.jsonl").read_text(), desk.column(OUT)) == (edited, ids)


def test_categories_of_two_manifests_and_tensors_are_carried(desk, out):
    desk.photos(1)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(280, dtype="float32").reshape(70, 2, 2))
    for name in "ab":
        ids = [f"{name}{number}" for number in range(70)]
        kinds = pa.array(ids).cast(pa.dictionary(pa.int8(), pa.string()))
        table = pa.table({"id": ids, "image": ["photos/00.jpg"] * 70, "kind": kinds, "tensor": tensors})
        pq.write_table(table, f"{name}.parquet")
    assert desk("caption", "a.parquet", "b.parquet", "-o", out).code == 0
    assert desk.column(out, "kind") == desk.column(out)
    assert desk.column(out, "tensor")[71] == [4, 5, 6, 7]
    if out.endswith("parquet"):
        assert pq.read_schema(out).field("tensor").type == tensors.type


def test_a_column_that_parquet_cannot_hold_is_refused_before_the_work():
    with pytest.raises(UsageError, match="'span' has the type month_day_nano_interval"):
        formats.check_columns(pa.schema({"span": pa.month_day_nano_interval()}), parquet=True)


def test_an_output_that_is_a_url_is_refused(desk):
    desk.photos(1)
    refused = desk("caption", "photos", "-o", "s3://bucket/out.parquet")
    assert (refused.code, "must be a local file" in refused.err, os.path.exists("s3:")) == (2, True, False)


def test_vectors_are_packed_in_the_journal_and_come_back_exactly(desk, out):
    desk.photos(2)
    printed = [json.loads(line)["embedding"] for line in desk("embed", "photos").out.splitlines()]
    desk("embed", "photos", "-o", out)
    assert desk.column(out, "embedding") == printed
    assert b'"embedding":[' not in Path(f"{out}.journal").read_bytes()
