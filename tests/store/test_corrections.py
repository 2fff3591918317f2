"""A correction holds while its picture looks the same and its value fits. Otherwise it is set aside."""

import functools
import http.server
import json
import os
import shutil
import subprocess
import threading
from pathlib import Path
from unittest import mock

import echo_model
import pytest
from PIL import Image

import vlmbatch
from vlmbatch.store import identity, store
from vlmbatch.store.corrections import Correction

OUT, ASIDE = "out.jsonl", Path("out.jsonl.set-aside.jsonl")


@pytest.fixture
def night(desk):
    """Three photos, of which 01.jpg has a correction."""

    def night(*flags, inputs="photos"):
        done = desk("caption", inputs, "-o", OUT, *flags)
        assert done.code in (0, 3), done.err
        return done

    desk.photos(3)
    night()
    desk.correct(OUT, {"id": "01.jpg", "caption": "mine"})
    return night


def corrected(desk, column="caption", output=OUT):
    return {row["id"]: row[column] for row in desk.rows(output) if row["corrected"]}


def set_aside(desk, column="caption"):
    return [(line["id"], line[column]) for line in desk.rows(ASIDE)] if ASIDE.exists() else []


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--overwrite", "--max-tokens", 5, "-m", "other"]])
def test_it_outlasts_a_star(desk, night, flags):
    desk.star("photos/01.jpg")
    assert "1 correction kept" in night(*flags).err
    assert (corrected(desk), set_aside(desk)) == ({"01.jpg": "mine"}, [])


def test_it_outlasts_a_star_that_came_before_it(desk, night):
    desk.star("photos/02.jpg")
    desk.correct(OUT, {"id": "02.jpg", "caption": "too"})
    night()
    assert corrected(desk) == {"01.jpg": "mine", "02.jpg": "too"}


def test_it_outlasts_a_star_and_a_model_that_decodes_at_another_size(desk, monkeypatch):
    Path("photos").mkdir()
    photo = Image.effect_mandelbrot((800, 600), (-2, -1, 1, 1), 50)
    photo.save("photos/a.jpg")
    monkeypatch.setattr(echo_model.EchoPrompter, "min_size", lambda *_: (90, 70))
    desk("caption", "photos", "-o", OUT)
    desk.correct(OUT, {"id": "a.jpg", "caption": "mine"})
    photo.save("photos/a.jpg", comment="five stars")
    monkeypatch.setattr(echo_model.EchoPrompter, "min_size", lambda *_: (400, 300))
    desk("caption", "photos", "-o", OUT, "--overwrite")
    assert corrected(desk) == {"a.jpg": "mine"}
    turned = Image.Exif()
    turned[0x0112] = 3
    photo.save("photos/a.jpg", exif=turned)
    desk("caption", "photos", "-o", OUT)
    assert (corrected(desk), set_aside(desk)) == ({}, [("a.jpg", "mine")])


@pytest.mark.parametrize("meanwhile", [b"", echo_model.photo("another")])
def test_it_is_set_aside_while_the_file_is_another_and_comes_back_with_it(desk, night, meanwhile):
    original = Path("photos/01.jpg").read_bytes()
    Path("photos/01.jpg").write_bytes(meanwhile)
    assert f"1 correction set aside in {ASIDE}" in night("--quiet").err
    assert (corrected(desk), set_aside(desk)) == ({}, [("01.jpg", "mine")])
    status = json.loads(desk("status", OUT, "--json").out)
    assert (status["corrected"], status["set_aside"], night("--quiet").err) == (0, 1, "")
    Path("photos/01.jpg").write_bytes(original)
    desk.star("photos/01.jpg")
    night()
    assert (corrected(desk), ASIDE.exists()) == ({"01.jpg": "mine"}, False)


@pytest.mark.parametrize("is_starred", [False, True])
@pytest.mark.parametrize("flag", ["--prune", "--overwrite"])
def test_it_follows_a_renamed_file(desk, night, flag, is_starred):
    os.rename("photos/01.jpg", "photos/z.jpg")
    if is_starred:
        desk.star("photos/z.jpg")
    night(flag)
    assert (corrected(desk), set_aside(desk)) == ({"z.jpg": "mine"}, [])


def test_a_file_that_is_renamed_back_has_the_newest_correction(desk, night):
    os.rename("photos/01.jpg", "photos/z.jpg")
    night()
    assert corrected(desk) == {"01.jpg": "mine", "z.jpg": "mine"}
    desk.correct(OUT, {"id": "z.jpg", "caption": "newer"})
    os.rename("photos/z.jpg", "photos/01.jpg")
    night("--prune")
    assert (corrected(desk), set_aside(desk)) == ({"01.jpg": "newer"}, [])


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_names_that_shift_under_a_limit_take_it_along(desk, night, limit):
    for number in (2, 1, 0):
        os.rename(f"photos/{number:02}.jpg", f"photos/{number + 1:02}.jpg")
    desk.write("photos/00.jpg", "new")
    night("--limit", limit)
    assert (corrected(desk), set_aside(desk)) == [
        ({"01.jpg": "mine"}, []),
        ({}, [("01.jpg", "mine")]),
        ({"02.jpg": "mine"}, []),
    ][limit - 1]
    night()
    assert (corrected(desk), set_aside(desk)) == ({"02.jpg": "mine"}, [])


@pytest.mark.parametrize("flag", ["--prune", "--overwrite"])
def test_identical_files_each_keep_their_own(desk, night, flag):
    for twin in ("a", "b", "c"):
        desk.write(f"photos/{twin}.jpg", "twin")
        os.utime(f"photos/{twin}.jpg", (ord(twin),) * 2)
    night()
    desk.correct(OUT, {"id": "b.jpg", "caption": "B"}, {"id": "c.jpg", "caption": "C"})
    os.rename("photos/b.jpg", "photos/y.jpg")
    os.rename("photos/c.jpg", "photos/x.jpg")
    night(flag)
    assert corrected(desk) == {"01.jpg": "mine", "y.jpg": "B", "x.jpg": "C"}
    os.remove("photos/y.jpg")
    night(flag)
    assert (corrected(desk), set_aside(desk)) == ({"01.jpg": "mine", "x.jpg": "C"}, [("y.jpg", "B")])


def test_a_copy_does_not_take_it(desk, night):
    shutil.copy("photos/01.jpg", "photos/-copy.jpg")
    night("--overwrite")
    assert corrected(desk) == {"01.jpg": "mine"}


def test_a_freshly_signed_url_keeps_it(desk):
    desk.photos(1)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="photos")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def night(signature):
            url = f"http://127.0.0.1:{server.server_port}/00.jpg?X-Amz-Signature={signature}"
            desk("caption", desk.write("urls.txt", url), "-o", OUT, "--prune")
            return url

        desk.correct(OUT, {"id": night("monday"), "caption": "mine"})
        assert (night("tuesday"), "mine") in corrected(desk).items()
        desk.write("photos/00.jpg", "another")
        night("wednesday")
        server.shutdown()
    assert (corrected(desk), len(set_aside(desk))) == ({}, 1)
    assert "tuesday" not in ASIDE.read_text()


def test_it_outlasts_a_deleted_output_and_another_setting(desk, night):
    os.remove(OUT)
    assert len(night("--max-tokens", 5).ran) == 3
    assert corrected(desk) == {"01.jpg": "mine"}


def test_it_is_set_aside_where_the_step_asks_something_else_or_cannot_give_it(desk, night):
    night("--overwrite", "--prompt", "Which brand?")
    assert (corrected(desk), set_aside(desk)) == ({}, [("01.jpg", "mine")])
    labels = "classify", "photos", "-o", OUT, "--overwrite", "--labels"
    desk(*labels, "cat,dog")
    desk.correct(OUT, {"id": "00.jpg", "label": "dog"}, {"id": "02.jpg", "label": "cat"})
    desk(*labels, "cat,owl")
    assert corrected(desk, "label") == {"02.jpg": "cat"}
    assert [line.get("label") for line in desk.rows(ASIDE)] == [None, "dog"]
    night("--overwrite")
    assert (corrected(desk), len(desk.rows(ASIDE))) == ({"01.jpg": "mine"}, 2)


def test_the_set_aside_file_outlasts_its_journal_and_correct_takes_it(desk, night):
    desk.write("photos/01.jpg", "retouched")
    night()
    os.remove(OUT)
    os.remove(f"{OUT}.journal")
    night()
    desk.correct(OUT, {"id": "00.jpg", "caption": "other"})
    assert set_aside(desk) == [("01.jpg", "mine")]
    assert desk("correct", OUT, ASIDE).code == 0
    assert corrected(desk) == {"00.jpg": "other", "01.jpg": "mine"}


@pytest.mark.parametrize("is_job", [False, True])
def test_it_is_set_aside_when_a_cell_of_its_prompt_changes(desk, is_job):
    desk.photos(1)
    desk.write("job.toml", '[[step]]\nname = "caption"\ntask = "caption"\nprompt = "Is it {hue}?"')
    command = ("run", "job.toml") if is_job else ("caption", "--prompt", "Is it {hue}?")

    def night(hue, note):
        desk(*command, desk.write("m.csv", f"id,image,hue,note\na,photos/00.jpg,{hue},{note}\n"), "-o", OUT)
        return desk.column(OUT, "caption")

    night("red", "x")
    desk.correct(OUT, {"id": "a", "caption": "Yes."})
    assert night("red", "y") == ["Yes."]
    assert (night("blue", "y"), set_aside(desk)) == (["photo 0 Is it blue?"], [("a", "Yes.")])
    assert night("red", "y") == ["Yes."]


def test_a_segments_correction_stays_on_its_times(desk):
    desk.write("clip.mp4", "film")
    desk("caption", "clip.mp4", "--segment", 2, "-o", OUT)
    desk.correct(OUT, {"id": "clip.mp4", "start": 2, "caption": "mine"})
    for seconds, captions in ((1, ["film"] * 4), (2, ["film", "mine"])):
        desk("caption", "clip.mp4", "--segment", seconds, "-o", OUT, "--overwrite")
        assert desk.column(OUT, "caption") == captions


def shards(desk, *flags):
    for number in range(2):
        desk("caption", "photos", "--shard", f"{number}/2", "-o", f"part-{number}.jsonl", "--prune")
    done = desk("merge", *sorted(Path().glob("part-*")), "-o", OUT, *flags)
    assert done.code == 0, done.err
    return done


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_merge_keeps_those_of_the_shards_and_of_the_merged_file(desk, flags):
    desk.photos(8)
    shards(desk)
    moved, both, *_ = desk.column("part-0.jsonl")
    starred, replaced, *_ = desk.column("part-1.jsonl")
    desk.correct("part-0.jsonl", {"id": moved, "caption": "moved"}, {"id": both, "caption": "older"})
    desk.correct(OUT, *({"id": id, "caption": id} for id in (both, starred, replaced)))
    os.rename(f"photos/{moved}", f"photos/{starred}".replace(".jpg", "-b.jpg"))
    desk.star(f"photos/{starred}")
    desk.write(f"photos/{replaced}", "another")
    for _ in range(2):
        assert "3 corrections kept, 2 corrections set aside" in shards(desk, *flags).err
        now = corrected(desk)
        now.pop(moved, None)
        assert now == {starred.replace(".jpg", "-b.jpg"): "moved", both: both, starred: starred}
        assert sorted(set_aside(desk)) == sorted([(both, "older"), (replaced, replaced)])


def test_python_gets_it_with_a_row_that_has_just_run(desk, night):
    desk.star("photos/01.jpg")
    with vlmbatch.Model() as model:
        for _ in range(2):
            results = list(model.caption("photos", output=OUT))
            assert (results[1].caption, results[1].original) == ("mine", {"caption": "photo 1"})
            assert vlmbatch.to_arrow(results).to_pylist() == desk.rows(OUT)


def test_another_process_corrects_a_row_while_a_run_goes_on(desk):
    desk.photos(2)
    running = desk.start("caption", "-", "-o", OUT, stdin=subprocess.PIPE)
    running.stdin.write(b"photos/00.jpg\n")
    running.stdin.flush()
    desk.wait_until(lambda: "rows: 1" in desk("status", OUT).out)
    desk.correct(OUT, {"id": "photos/00.jpg", "caption": "mine"})
    running.communicate(b"photos/01.jpg\n")
    assert (running.returncode, desk.column(OUT, "caption")) == (0, ["mine", "photo 1"])


def test_a_run_publishes_a_correction_without_waiting_for_its_next_row(desk, night, monkeypatch):
    monkeypatch.setattr(store, "PUBLISH_SECONDS", 0)

    def inputs():
        desk.correct(OUT, {"id": "00.jpg", "caption": "meanwhile"})
        desk.wait_until(lambda: len(corrected(desk)) == 2, 20)
        yield from ()

    with vlmbatch.Model() as model:
        assert list(model.caption(inputs(), output=OUT)) == []


def test_the_work_grows_as_the_corrections_do(desk):
    """Files of one size, as from a scanner, and the pages of one file were each compared with all."""
    for number in range(10, 50):
        desk.write(f"scans/{number}.jpg", f"scan {number}")
    pages = [Image.new("L", (4, 4), shade) for shade in range(40)]
    pages[0].save("scans/book.tif", save_all=True, append_images=pages[1:])
    command = "caption", "scans", "--pages", "-o", "out.jsonl"
    desk(*command)
    lines = ({"id": row["id"], "page": row["page"], "caption": "Mine."} for row in desk.rows("out.jsonl"))
    desk.correct("out.jsonl", *lines)
    with (
        mock.patch.object(identity, "has_left", wraps=identity.has_left) as has_left,
        mock.patch.object(Correction, "is_at", autospec=True, side_effect=Correction.is_at) as is_at,
    ):
        assert "80 corrections kept" in desk(*command).err
    assert has_left.call_count + is_at.call_count <= 3 * 80


def test_a_linked_output_has_one_set_aside_file(desk):
    desk.photos(1)
    os.symlink("real.jsonl", "link.jsonl")
    desk("caption", "photos", "-o", "link.jsonl")
    desk.correct("link.jsonl", {"id": "00.jpg", "caption": "Mine."})
    desk.write("photos/00.jpg", "another")
    assert "real.jsonl.set-aside.jsonl" in desk("caption", "photos", "-o", "link.jsonl").err
    assert [path.name for path in desk.folder.glob("*aside*")] == ["real.jsonl.set-aside.jsonl"]


def test_overwrite_keeps_a_corrected_output_that_has_no_journal(desk, out):
    desk.photos(1)
    desk("caption", "photos", "-o", out)
    shutil.copy(out, f"plain-{out}")
    desk.correct(out, {"id": "00.jpg", "caption": "Mine."})
    os.rename(out, f"renamed-{out}")
    for name in ("plain", "renamed"):
        assert desk("caption", "photos", "-o", f"{name}-{out}", "--overwrite").code == 0
    assert [desk.column(path, "caption") for path in desk.folder.glob("*.edited.*")] == [["Mine."]]


def test_it_finds_its_prompt_among_very_many_of_one_photo(desk, monkeypatch):
    monkeypatch.setattr("vlmbatch.store.corrections._MOST_ROWS", 2)
    desk.write("a.jpg", "cat")
    desk.manifest("in.jsonl", [{"id": "a", "image": "a.jpg", "prompt": f"Q{n}"} for n in range(8)])
    desk("caption", "in.jsonl", "-o", OUT)
    desk.correct(OUT, *(row | {"caption": row["prompt"]} for row in desk.rows(OUT)))
    desk("caption", "in.jsonl", "-o", OUT, "--overwrite")
    assert desk.column(OUT, "caption") == desk.column(OUT, "prompt")
