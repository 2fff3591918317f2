import os
import shutil
import signal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlmbatch.run.selection import Selection
from vlmbatch.store.resume import Output


def test_a_rerun_does_nothing_and_writes_nothing(desk, out):
    ids = desk.photos(5)
    assert desk("caption", "photos", "-o", out).ran == ids
    files = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path().glob("out*")}
    again = desk("caption", "photos", "-o", out)
    assert (again.code, again.loads, again.out) == (0, [], "")
    assert again.err == f"Nothing to do: 5 already finished. Results are in {out}.\n"
    assert files == {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path().glob("out*")}
    assert desk.column(out, "caption") == [f"photo {number}" for number in range(5)]


def test_killed_at_row_7_only_the_rest_runs_and_another_prompt_is_refused(desk, out):
    ids = desk.photos(20)
    one_by_one = "--batch-size", 1, "--workers", 0
    killed = desk.start("caption", "photos", "-o", out, *one_by_one, env={"ECHO_DIE_AT": "photo 7"})
    assert killed.wait() == -signal.SIGKILL
    assert desk("caption", "photos", "-o", out, "--prompt", "Why?").code == 1
    assert desk("caption", "photos", "-o", out).ran == ids[7:]
    other = desk("caption", "photos", "-o", out, "--prompt", "Why?")
    assert (other.code, other.loads) == (1, [])
    assert 'prompt was not set and is now "Why?"' in other.err
    assert desk.column(out) == ids
    assert desk("caption", "photos", "-o", out, "--prompt", "Why?", "--overwrite").ran == ids


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["caption", "-m", "other/model"], 'model was "scripted/v1" and is now "other/model"'),
        (["caption", "--dtype", "int8"], 'dtype was "float32" and is now "int8"'),
        (["caption", "--detail", "high"], "detail"),
        (["caption", "--revision", "v2"], "revision"),
        (["caption", "--max-tokens", "3"], "max_tokens"),
        (["caption", "--shard", "0/2"], "shard"),
        (["caption", "--fps", "2"], "fps"),
        (["embed"], 'task was "caption" and is now "embed"'),
    ],
)
def test_other_settings_are_refused_by_name(desk, arguments, named):
    desk.photos(2)
    desk("caption", "photos", "-o", "out.jsonl")
    refused = desk(*arguments, "photos", "-o", "out.jsonl")
    assert refused.code == 1
    assert named in refused.err


def test_settings_that_only_change_speed_or_spell_out_the_recorded_ones_are_accepted(desk):
    desk.photos(3)
    desk("caption", "photos", "-o", "out.jsonl", "--limit", 2, "--revision", "main")
    flags = [
        "--batch-size",
        2,
        "--workers",
        0,
        "--dtype",
        "float32",
        "-m",
        "scripted/v1",
        "--revision",
        "main",
    ]
    assert desk("caption", "photos", "-o", "out.jsonl", *flags).ran == ["02.jpg"]


def test_recorded_choices_outlive_an_upgrade(desk, out, monkeypatch):
    desk.photos(3)
    desk("caption", "photos", "-o", out, "--limit", 1)
    monkeypatch.setenv("ECHO_RELEASE", "2")
    (load,) = desk("caption", "photos", "-o", out).loads
    assert (load["model"], load["revision"], load["dtype"]) == ("scripted/v1", "1" * 40, "float32")
    assert "scripted/v2" in desk("caption", "photos", "-o", out, "--overwrite").err


def test_new_changed_absent_and_reordered_inputs(desk, out):
    desk.photos(5)
    desk.write("list.txt", "".join(f"photos/0{number}.jpg\n" for number in (0, 1, 2, 3)))
    desk("caption", "list.txt", "-o", out)
    desk.write("photos/00.jpg", "changed")
    os.utime("photos/00.jpg", ns=(1, 1))
    desk.write("list.txt", "".join(f"photos/0{number}.jpg\n" for number in (3, 4, 0)))
    second = desk("caption", "list.txt", "-o", out)
    assert second.ran == ["photos/04.jpg", "photos/00.jpg"]
    assert "2 absent rows kept" in second.err
    assert desk.column(out, "caption") == ["photo 3", "photo 4", "changed", "photo 1", "photo 2"]
    assert desk("caption", "list.txt", "-o", out, "--prune").loads == []
    assert desk.column(out, "caption") == ["photo 3", "photo 4", "changed"]


def test_a_limit_or_an_empty_input_drops_nothing(desk, out):
    ids = desk.photos(4)
    desk("caption", "photos", "-o", out)
    desk("caption", "photos", "-o", out, "--limit", 1)
    assert "nothing is pruned" in desk("caption", desk.write("none.txt", ""), "-o", out, "--prune").err
    assert desk.column(out) == ids


def test_files_on_an_unmounted_disk_keep_their_results(desk, out):
    desk.photos(2)
    desk.write("list.txt", "photos/00.jpg\nphotos/01.jpg\n")
    desk("caption", "list.txt", "-o", out)
    os.rename("photos", "away")
    assert desk("caption", "list.txt", "-o", out).code == 0
    assert desk.column(out, "caption") == ["photo 0", "photo 1"]
    os.rename("away", "photos")
    assert desk("caption", "list.txt", "-o", out).loads == []


def test_a_moved_folder_is_finished_and_its_sources_follow(desk, out):
    ids = desk.photos(3)
    desk("caption", "photos", "-o", out)
    os.rename("photos", "moved")
    assert desk("caption", "moved", "-o", out).loads == []
    assert desk.column(out, "source") == [str(desk.folder / "moved" / name) for name in ids]


def test_only_the_cells_that_the_prompt_uses_redo_a_row(desk, out):
    desk.photos(2)
    command = "caption", "m.csv", "-o", out, "--prompt", "Is it {colour}?"
    desk.write("m.csv", "id,image,colour,note\na,photos/00.jpg,red,x\nb,photos/01.jpg,red,y\n")
    desk(*command)
    desk.write("m.csv", "id,image,colour,note\na,photos/00.jpg,blue,x\nb,photos/01.jpg,red,007\n")
    assert desk(*command).ran == ["a"]
    assert [(row["caption"], row["note"]) for row in desk.rows(out)] == [
        ("photo 0 Is it blue?", "x"),
        ("photo 1 Is it red?", "007"),
    ]


def test_errors_that_can_pass_are_retried_and_the_rest_on_request(desk, out):
    for kind in ("decode", "fetch", "out_of_memory", "good"):
        desk.write(f"{kind}.jpg", kind)
    desk.write("list.txt", "decode.jpg\nfetch.jpg\nout_of_memory.jpg\ngood.jpg\nlate.jpg\n")
    assert desk("caption", "list.txt", "-o", out).code == 3
    desk.write("late.jpg", "here")
    assert desk("caption", "list.txt", "-o", out).ran == ["late.jpg", "fetch.jpg", "out_of_memory.jpg"]
    retried = desk("caption", "list.txt", "-o", out, "--retry-errors")
    assert retried.ran == ["decode.jpg", "fetch.jpg", "out_of_memory.jpg"]
    assert desk.column(out, "error_kind") == ["decode", "fetch", "out_of_memory", None, None]


def test_an_old_lasting_error_is_no_failure_of_this_run_but_a_missing_file_is(desk):
    desk.write("bad.jpg", "decode")
    desk.write("list.txt", "bad.jpg\n")
    assert [desk("caption", "list.txt", "-o", "out.jsonl").code for _ in range(2)] == [3, 0]
    desk.write("list.txt", "bad.jpg\ngone.jpg\n")
    desk("caption", "list.txt", "-o", "out.jsonl")
    again = desk("caption", "list.txt", "-o", "out.jsonl")
    assert (again.code, again.loads) == (3, [])
    assert "2 failed (1 decode, 1 not_found; 1 from earlier runs" in again.err


def test_two_manifests_with_overlapping_ids(desk, out):
    desk.photos(4)
    desk.write("a.csv", "id,image\n1,photos/00.jpg\n2,photos/01.jpg\n")
    desk.write("b.csv", "id,image\n1,photos/02.jpg\n2,photos/03.jpg\n")
    desk("caption", "a.csv", "-o", out)
    assert desk("caption", "b.csv", "a.csv", "-o", out).ran == ["1", "2"]
    assert desk.column(out, "caption") == ["photo 2", "photo 3", "photo 0", "photo 1"]
    assert desk("caption", "a.csv", "b.csv", "-o", out).loads == []


def test_twin_folders_are_not_mistaken_for_each_other(desk):
    for folder, text in (("a", "cat"), ("b", "dog")):
        os.utime(desk.write(f"{folder}/1.jpg", text), ns=(5, 5))
        desk("caption", folder, "-o", "out.jsonl")
    assert desk.column("out.jsonl", "caption") == ["dog", "cat"]


def test_rows_with_one_id_each_keep_a_row(desk, out):
    desk.photos(1)
    rows = [{"image": "photos/00.jpg", "prompt": prompt} for prompt in "abb"]
    desk("caption", desk.manifest("m.jsonl", rows), "-o", out)
    desk.manifest("m.jsonl", [{"image": "photos/00.jpg", "prompt": "c"}, *rows])
    assert len(desk("caption", "m.jsonl", "-o", out, "--limit", 1).ran) == 1
    assert desk("caption", "m.jsonl", "-o", out).ran == []
    assert desk.column(out, "caption") == [f"photo 0 {prompt}" for prompt in "cabb"]


def test_odd_names_stay_distinct_through_output_and_resume(desk, out):
    names = ["猫.jpg", "🙂.jpg", "[a].jpg", "a\nb.jpg", "a\u2028b.jpg", "a\tb.jpg", "\xe9.jpg", "e\u0301.jpg"]
    for name in [*names, os.fsdecode(b"\xff.jpg"), os.fsdecode(b"\xfe.jpg"), "\\xff.jpg"]:
        try:
            desk.write(f"photos/{name}", "x")
        except OSError:  # macOS takes only UTF-8
            continue
    desk("caption", "photos", "-o", out)
    assert len(set(desk.column(out))) == len(os.listdir("photos"))
    assert desk("caption", "photos", "-o", out).loads == []


def test_the_first_error_after_thousands_of_clean_rows_leaves_the_schema(desk):
    desk.photos(1)
    rows = [{"id": number, "image": "photos/00.jpg"} for number in range(2500)]
    desk("caption", desk.manifest("m.jsonl", rows), "-o", "out.parquet")
    clean = pq.read_schema("out.parquet")
    desk("caption", desk.manifest("m.jsonl", [*rows, {"id": -1, "image": "gone.jpg"}]), "-o", "out.parquet")
    assert pq.read_schema("out.parquet") == clean
    assert clean.field("error").type == pa.string()
    assert desk.column("out.parquet", "error_kind")[-2:] == [None, "not_found"]


def test_a_later_manifest_may_bring_other_columns_and_videos(desk, out):
    desk.photos(1)
    desk.write("clip.mp4", "film")
    desk("caption", desk.manifest("a.jsonl", [{"image": "photos/00.jpg", "n": 1, "label": "x"}]), "-o", out)
    desk("caption", desk.manifest("b.jsonl", [{"video": "clip.mp4", "n": 0.5}]), "-o", out)
    assert [(row["n"], row["input_label"], row["frame_times"]) for row in desk.rows(out)] == [
        (0.5, None, [0, 1, 2, 3]),
        (1, "x", None),
    ]


def test_the_segments_of_a_video_are_replaced_together(desk, out):
    desk.write("clip.mp4", "film")
    desk("caption", "clip.mp4", "--segment", 2, "-o", out)
    desk.write("clip.mp4", "other film")
    desk("caption", "clip.mp4", "--segment", 2, "-o", out)
    assert [(row["caption"], row["start"]) for row in desk.rows(out)] == [
        ("other film", 0),
        ("other film", 2),
    ]


@pytest.mark.parametrize("cut", [1, 20, 0.5])
def test_an_output_that_is_cut_short_is_repaired(desk, out, cut):
    desk.photos(20)
    desk("caption", "photos", "-o", out)
    whole, data = desk.rows(out), Path(out).read_bytes()
    Path(out).write_bytes(data[: -cut if cut >= 1 else len(data) // 2])
    repaired = desk("caption", "photos", "-o", out)
    assert (repaired.code, repaired.ran, desk.rows(out)) == (0, [], whole)
    assert "finished" in desk("status", out).out


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"not a journal" + data]
)
def test_a_damaged_journal_is_named_and_overwrite_keeps_it_with_its_output(desk, out, damage):
    ids = desk.photos(20)
    desk("caption", "photos", "-o", out)
    journal, written = Path(f"{out}.journal"), Path(out).read_bytes()
    journal.write_bytes(damaged := damage(journal.read_bytes()))
    for command in (("caption", "photos", "-o", out), ("status", out)):
        refused = desk(*command)
        assert (refused.code, f"{out}.journal is damaged" in refused.err) == (1, True)
    assert desk("export", out, "--to", "csv").out.count(".jpg") == 40
    assert desk("caption", "photos", "-o", out, "--overwrite").ran == ids
    kept = out.replace("out", "out.damaged")
    assert (Path(kept).read_bytes(), Path(f"{kept}.journal").read_bytes()) == (written, damaged)


def test_someone_elses_file_is_kept_until_overwrite(desk, out):
    ids = desk.photos(1)
    desk.write(out, "precious\n")
    refused = desk("caption", "photos", "-o", out)
    assert (refused.code, refused.loads) == (1, [])
    assert desk("caption", "photos", "-o", out, "--overwrite", "-m", "no/such").code == 1
    assert Path(out).read_text() == "precious\n"
    assert not Path(f"{out}.journal").exists()
    assert desk("caption", "photos", "-o", out, "--overwrite").code == 0
    assert desk.column(out) == ids


@pytest.mark.parametrize("edit", [lambda text: text.replace("photo 1", "mine"), lambda text: text + "{}\n"])
def test_an_edited_output_is_kept_and_can_be_moved_away(desk, edit):
    desk.photos(3)
    desk("caption", "photos", "-o", "out.jsonl", "--limit", 2)
    edited = edit(Path("out.jsonl").read_text())
    desk.write("out.jsonl", edited)
    assert "has been changed" in desk("caption", "photos", "-o", "out.jsonl").err
    assert Path("out.jsonl").read_text() == edited
    os.rename("out.jsonl", "mine.jsonl")
    assert desk("caption", "photos", "-o", "out.jsonl").ran == ["02.jpg"]
    assert len(desk.rows("out.jsonl")) == 3


def test_an_edited_parquet_file_is_kept(desk):
    desk.photos(3)
    desk("caption", "photos", "-o", "out.parquet")
    pq.write_table(pq.read_table("out.parquet").slice(1), "out.parquet")
    assert "has been changed" in desk("caption", "photos", "-o", "out.parquet").err


def test_deleting_the_output_frees_its_name_for_other_settings(desk, out):
    ids = desk.photos(2)
    desk("caption", "photos", "-o", out)
    os.remove(out)
    assert desk("caption", "photos", "-o", out, "--style", "tags").ran == ids


def test_a_copy_with_its_journal_resumes(desk, out):
    desk.photos(2)
    desk("caption", "photos", "-o", out, "--limit", 1)
    os.mkdir("copy")
    for name in (out, f"{out}.journal"):
        shutil.copyfile(name, f"copy/{name}")
    assert desk("caption", "photos", "-o", f"copy/{out}").ran == ["01.jpg"]


def test_an_output_that_began_empty_records_the_model_of_its_first_row(desk, out):
    desk.photos(1)
    assert desk("caption", desk.write("none.txt", ""), "-o", out).code == 0
    assert desk.rows(out) == []
    desk("caption", "photos", "-o", out)
    assert "model: scripted/v1" in desk("status", out).out


@pytest.mark.parametrize("name", ["m.jsonl", "link.jsonl", "./x/../m.jsonl"])
def test_an_output_that_is_an_input_is_refused(desk, name):
    desk.photos(1)
    text = desk.manifest("m.jsonl", [{"image": "photos/00.jpg"}]).read_text()
    os.mkdir("x")
    os.symlink("m.jsonl", "link.jsonl")
    refused = desk("caption", "m.jsonl", "-o", name, "--overwrite")
    assert refused.code == 2
    assert "also an input" in refused.err
    assert Path("m.jsonl").read_text() == text


def test_a_linked_output_stays_a_link_and_keeps_its_mode(desk):
    desk.photos(2)
    desk("caption", "photos", "-o", "new/folder/real.jsonl", "--limit", 1)
    os.chmod("new/folder/real.jsonl", 0o600)
    os.symlink("new/folder/real.jsonl", "out.jsonl")
    assert desk("caption", "photos", "-o", "out.jsonl").ran == ["01.jpg"]
    assert Path("out.jsonl").is_symlink()
    assert os.stat("out.jsonl").st_mode & 0o777 == 0o600


def test_a_rerun_on_the_very_same_manifest_looks_up_no_row_and_says_the_same(desk, out, monkeypatch):
    desk.photos(3)
    desk.write("photos/01.jpg", "decode")
    desk("caption", desk.write("list.txt", "photos/02.jpg\n"), "-o", out)
    desk("caption", desk.write("list.txt", "photos/00.jpg\nphotos/01.jpg\n"), "-o", out)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "unchanged", lambda _: None)
        looked_up = desk("caption", "list.txt", "-o", out)
    assert "1 failed (1 decode; 1 from earlier runs" in looked_up.err
    assert "1 already finished, 1 absent row kept" in looked_up.err
    monkeypatch.delattr(Output, "look_up")
    assert desk("caption", "list.txt", "-o", out) == looked_up


@pytest.mark.parametrize("cell", ["photos/01.jpg", ["photos/00.jpg", "photos/01.jpg"]])
def test_behind_an_unchanged_manifest_a_changed_file_is_noticed(desk, cell):
    desk.photos(2)
    desk.manifest("m.jsonl", [{"id": "a", "images": "photos/00.jpg"}, {"id": "b", "images": cell}])
    assert [desk("caption", "m.jsonl", "-o", "out.jsonl").ran for _ in range(2)] == [["a", "b"], []]
    desk.write("photos/01.jpg", "changed, and longer")
    assert desk("caption", "m.jsonl", "-o", "out.jsonl").ran == ["b"]


def test_an_unchanged_manifest_makes_no_rows_unless_it_is_read_another_way(desk, monkeypatch):
    desk.photos(1)
    desk.photos(1, "other/photos")
    desk.write("other/photos/00.jpg", "another photo")
    desk.write("m.csv", "image,prompt\nphotos/00.jpg,Own?\n")
    command = "caption", "m.csv", "-o", "out.jsonl"
    monkeypatch.setenv("VLMBATCH_PROMPT", "Why?")
    desk(*command)
    with monkeypatch.context() as patch:
        patch.delattr(Selection, "place")
        assert desk(*command).err.startswith("Nothing to do: 1 already finished.")
    for flags, caption in [
        ("--prompt Why?", "photo 0 Why?"),
        ("--prompt Why? --root other", "another photo Why?"),
    ]:
        desk(*command, *flags.split())
        assert desk.column("out.jsonl", "caption") == [caption]


def test_a_missing_file_that_comes_under_another_spelling_is_found(desk):
    desk.write("list.txt", "photos\\00.jpg\n")
    assert desk("caption", "list.txt", "-o", "out.jsonl").code == 3
    desk.photos(1)
    desk("caption", "list.txt", "-o", "out.jsonl")
    assert desk.column("out.jsonl", "caption") == ["photo 0"]


def test_prune_with_a_limit_drops_no_row_that_it_did_not_look_for(desk, out):
    desk.photos(4)
    desk("caption", "photos", "-o", out)
    done = desk("caption", "photos", "-o", out, "--prune", "--limit", 2)
    assert len(desk.rows(out)) == 4 and "--limit takes only some of the inputs" in done.err
