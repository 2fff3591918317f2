"""`duplicates` on each kind of input, from both fronts, and run after run."""

import base64
import functools
import io
import json
import os
import subprocess
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from duplicates import drawn
from duplicates.drawn import cropped, jpeg, scene
from PIL import Image

import vlmbatch
from vlmbatch.duplicates import comparison
from vlmbatch.media import MediaLoader
from vlmbatch.store import open_results

PHOTO = scene(0, (320, 240))
PAIR = {"a.jpg": jpeg(PHOTO.reduce(2)), "b.jpg": jpeg(PHOTO), "c.jpg": jpeg(scene(1, (320, 240)))}


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    names = []

    def load(self, media, *arguments, load=MediaLoader.load):
        names.append(os.path.basename(media.location or ""))
        return load(self, media, *arguments)

    monkeypatch.setattr(MediaLoader, "load", load)
    return names


def paged(images, kind):
    return drawn.encoded(images[0], kind, save_all=True, append_images=images[1:], duration=500)


def video(frames, size=(160, 120), tone=None):
    """Two frames a second. `tone` gives the loudness at each time."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 2, width=size[0], height=size[1], bit_rate=10**6)
        sound = tone and container.add_stream("aac", 8000, layout="mono")
        for frame in [*(av.VideoFrame.from_image(image.resize(size)) for image in frames), None]:
            container.mux(stream.encode(frame))
        if sound:
            times = np.arange(4000 * len(frames), dtype=np.float32) / 8000
            samples = (np.sin(2000 * times) * tone(times) / 2).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate = 8000
            container.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()


def test_one_file_counts_once_whatever_its_names(folder):
    folder.put({f"photos/{number}.jpg": jpeg(scene(number, (160, 120))) for number in range(3)})
    os.mkdir("best")
    os.symlink("../photos/0.jpg", "best/0.jpg")
    os.link("photos/1.jpg", "best/1.jpg")
    os.symlink("photos", "alias")
    assert folder.groups() == folder.groups("photos", "alias", "photos", "photos/2.jpg") == []
    folder.put({"small.jpg": jpeg(scene(0, (160, 120)), 40)})
    assert folder.groups() == [["photos/0.jpg", "small.jpg"]]


def test_a_link_to_a_file_outside_is_never_the_keeper(folder):
    folder.put({"outside/large.jpg": PAIR["b.jpg"], "outside/same.jpg": PAIR["c.jpg"]})
    folder.put({"in/small.jpg": PAIR["a.jpg"], "in/z.jpg": PAIR["c.jpg"]})
    for name in ("large.jpg", "same.jpg"):
        os.symlink(f"../outside/{name}", f"in/{name}")
    assert [(os.path.relpath(row["source"]), row["keep"]) for row in folder.rows("in")] == [
        ("outside/large.jpg", True), ("in/small.jpg", False), ("in/z.jpg", True), ("in/same.jpg", False),
    ]  # fmt: skip


def test_a_second_run_decodes_only_what_is_new_or_changed(folder, decoded):
    folder.put(PAIR)
    first = folder.rows()
    decoded.clear()
    assert folder.rows() == first and decoded == []
    os.rename("b.jpg", "moved.jpg")
    folder.put({"new.jpg": jpeg(scene(2, (320, 240)))})
    assert folder.groups() == [["moved.jpg", "a.jpg"]] and decoded == ["new.jpg"]


def test_a_file_that_changes_under_its_old_size_and_time_is_read_again(folder):
    one, other = (drawn.encoded(scene(seed, (64, 48)), "BMP") for seed in (0, 1))
    folder.put({"a.bmp": one, "b.bmp": one})
    assert folder.groups() == [["a.bmp", "b.bmp"]]
    before = os.stat("b.bmp")
    time.sleep(0.02)  # a tick of the file system's clock
    folder.put({"b.bmp": other})
    os.utime("b.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert folder.groups() == []


@pytest.mark.parametrize("change", [os.remove, lambda name: Path(name).write_bytes(jpeg(PHOTO, 50))])
def test_a_file_that_changes_during_the_run_is_left_out(folder, monkeypatch, change):
    def compare(*arguments, compare=comparison.Comparer.compare):
        change("b.jpg")
        return compare(*arguments)

    folder.put(PAIR)
    monkeypatch.setattr(comparison.Comparer, "compare", compare)
    assert folder.groups(code=3) == [] and "b.jpg is left out" in folder.err


@pytest.mark.parametrize("damage", ["all", "middle", "folder"])
def test_a_cache_that_cannot_be_used_changes_nothing(folder, damage, monkeypatch):
    folder.put(PAIR)
    first = folder.rows()
    (kept,) = Path("../cache/duplicates").iterdir()
    data = kept.read_bytes()
    kept.write_bytes(b"?" * 5000 if damage == "all" else data.replace(b"[[null", b"[[1234"))
    if damage == "folder":
        monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(kept))
    assert folder.rows() == first
    assert ("goes on without it" in folder.err) == (damage == "folder")


def test_a_bad_file_is_named_and_the_others_are_compared(folder):
    folder.put(PAIR | {"bad.jpg": b"no photo", "bad too.jpg": b"no photo", "empty.png": b""})
    assert folder.groups(code=3) == [["b.jpg", "a.jpg"]]
    assert "bad.jpg is left out" in folder.err and "3 failed" in folder.err


def test_the_flags_for_fetching_hold_for_what_is_kept_too(folder, monkeypatch):
    folder.put(PAIR | {"elsewhere/d.jpg": PAIR["c.jpg"]})
    assert len(folder.groups(".", "--workers", 0)) == 2
    assert folder.groups(".", "--allow-path", "elsewhere", code=3) == [] and "3 failed" in folder.err
    folder.put({"large.png": Image.new("RGB", (2000, 2000))})
    assert (
        folder.groups("large.png", "--max-memory", "8MB", code=3) == [] and "MB are available" in folder.err
    )
    monkeypatch.setattr(MediaLoader, "load", lambda *_: time.sleep(1))
    assert folder.groups("large.png", "--timeout", 0.1, code=3) == [] and "--timeout" in folder.err


def test_a_manifest_with_urls_and_inline_images(folder, monkeypatch):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    folder.put(PAIR)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=os.getcwd())) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/b.jpg"
        inline = "data:image/jpeg;base64," + base64.b64encode(jpeg(PHOTO, 40)).decode()
        images = {"file": "a.jpg", "url": url, "url again": url, "inline": inline, "other": "c.jpg"}
        Path("list.jsonl").write_text(
            "\n".join(json.dumps({"id": id, "image": at}) for id, at in images.items())
        )
        assert folder.groups("list.jsonl") == [["url", "file", "inline"]]
        assert folder.groups("list.jsonl", "--no-remote", code=3) == [["inline", "file"]]
        folder.put({"b.jpg": PAIR["c.jpg"]})
        assert folder.groups("list.jsonl") == [["inline", "file"], ["other", "url"]]
        server.shutdown()


def test_a_result_gives_its_pictures(folder):
    folder.put(PAIR)
    sources = [str(path.absolute()) for path in sorted(Path().rglob("*.jpg"))]
    empty = dict.fromkeys(("embedding", "error", "error_kind"), [None] * len(sources))
    pq.write_table(pa.table({"id": list("xyz"), "source": sources} | empty), "vectors.parquet")
    assert list(map(sorted, folder.groups("vectors.parquet"))) == [["x", "y"]]


@pytest.mark.parametrize("kind", ["pdf", "tiff", "gif"])
def test_files_that_only_begin_alike_are_no_copies(folder, kind):
    cover, one, other = (scene(seed, (160, 120)).quantize(64).convert("RGB") for seed in range(3))
    files = {"a": paged([cover, one], kind), "b": paged([cover, other], kind), "c": paged([cover], kind)}
    files["d"] = files["a"] + b"\n"
    folder.put({f"{name}.{kind}": data for name, data in files.items()})
    assert list(map(sorted, folder.groups(*os.listdir()))) == [[f"a.{kind}", f"d.{kind}"]]


def test_pages_are_copies_of_other_files_pages(folder):
    pages = [drawn.page(seed, (425, 550)) for seed in range(3)]
    blank = Image.new("RGB", (425, 550), "white")
    folder.put({"a.tiff": paged([pages[0], pages[1], pages[1], blank], "tiff")})
    folder.put({"b.tiff": paged([pages[2], blank, pages[0]], "tiff")})
    rows = folder.rows(".", "--pages")
    assert [(row["id"], row["page"], row["keep"]) for row in rows] == [
        ("a.tiff", 1, True),
        ("b.tiff", 3, False),
    ]


def test_videos_are_copies_if_all_their_seconds_are(folder):
    frames = [PHOTO.rotate(3 * number) for number in range(40)]
    visited = [*frames[:28], *[scene(1, (320, 240))] * 2, *frames[30:]]
    folder.put({"a.mp4": video(frames, (120, 90)), "b.mp4": video(frames), "cut.mp4": video(frames[:38])})
    folder.put({"visited.mp4": video(visited)})
    rows = folder.rows(".", "--media", "video")
    assert [(row["id"], row["start"], row["end"]) for row in rows] == [("b.mp4", 0, 20), ("a.mp4", 0, 20)]
    rows = folder.rows("b.mp4", "visited.mp4", "--segment", 10)
    assert sorted((row["id"], row["start"]) for row in rows) == [("b.mp4", 0), ("visited.mp4", 0)]


def test_a_videos_own_segments_are_no_copies(folder):
    folder.put({"still.mp4": video([PHOTO] * 8)})
    assert folder.groups("still.mp4", "--segment", 1) == []


def test_sound_counts(folder):
    frames = [PHOTO] * 4
    folder.put({"silent.mp4": video(frames), "loud.mp4": video(frames, tone=lambda times: times < 1)})
    folder.put({"dubbed.mp4": video(frames, tone=lambda times: times > 1)})
    assert folder.groups("silent.mp4", "loud.mp4") == [["loud.mp4", "silent.mp4"]]
    assert folder.groups("dubbed.mp4", "loud.mp4") == []


def test_no_model_is_loaded_or_imported(folder):
    folder.put(PAIR)
    script = (
        "import sys, vlmbatch; from vlmbatch.cli.app import run; run(['duplicates', '.', '--device', 'cpu']);"
        "print(len(vlmbatch.Model().duplicates('.')), {'mlx', 'mlx_vlm', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[2:] == ["2 set()"] and "Model:" not in done.stderr


def test_a_model_also_finds_deep_crops(folder, tmp_path):
    photo, checkpoint = scene(4), tiny.build("siglip", tmp_path / "siglip")
    deep = cropped(photo, 0.3, 0.05, 0.02, 0.3).transpose(Image.Transpose.TRANSVERSE)
    folder.put({"deep.jpg": jpeg(deep), "photo.jpg": jpeg(photo, 92), "other.jpg": jpeg(scene(5))})
    assert folder.groups() == []
    for _ in range(2):
        assert folder.groups(".", "-m", checkpoint, "--dtype", "float32") == [["photo.jpg", "deep.jpg"]]
        assert "Model:" in folder.err
    with vlmbatch.Model(checkpoint, dtype="float32") as model:
        assert [one.id for one in model.duplicates(".")] == ["photo.jpg", "deep.jpg"]


def test_python_finds_the_same(folder):
    folder.put(PAIR)
    with vlmbatch.Model() as model:
        found = model.duplicates(".", min_score=0.8)
        assert found.to_pandas().to_dict("records") == folder.rows()
        assert vlmbatch.to_arrow(found).drop_columns(["error", "error_kind"]).to_pylist() == folder.rows()
        assert (found[0].keep, found[0].width, found[0].bytes) == (True, 320, len(PAIR["b.jpg"]))
        items = (one for one in (PAIR["a.jpg"], np.asarray(PHOTO), scene(1), PHOTO))
        assert [(one.id, one.keep) for one in model.duplicates(items)] == [
            ("2", True),
            ("1", False),
            ("4", False),
        ]
        assert model.duplicates([]) == []
    with pytest.raises(vlmbatch.VlmbatchError, match="closed"):
        model.duplicates(".")


@pytest.mark.parametrize("name", ["old.jsonl", "new.jsonl", "new.parquet"])
def test_results_are_shown_exported_and_replaced(folder, name):
    folder.put({f"photos/{file}": data for file, data in PAIR.items()})
    if name == "old.jsonl":  # from before there was a keeper
        rows = (
            {"id": id, "source": os.path.abspath(f"photos/{id}"), "group": 1, "score": 0.9} for id in PAIR
        )
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in list(rows)[:2]))
    else:
        folder.rows("photos", "-o", name)
    assert folder.command("report", name, "-o", "page.html")[0] == 0
    assert "b.jpg" in Path("page.html").read_text()
    assert folder.command("export", name, "--to", "folders", "-o", "out")[0] == 0
    assert sorted(os.listdir("out/1")) == ["a.jpg", "b.jpg"]
    folder.rows("photos", "-o", name)
    Path("mine.jsonl").write_text('{"id": 1}\n')
    assert folder.rows("photos", "-o", "mine.jsonl", code=1) == [] and "--overwrite" in folder.err


@pytest.mark.parametrize("name", ["copies.jsonl", "copies.parquet"])
def test_a_chosen_keeper_stays_until_its_group_gains_a_file(folder, name):
    def files():
        return [(row["id"], row["keep"]) for row in open_results(name).rows()]

    def correct(**line):
        Path("line.jsonl").write_text(json.dumps(line))
        return folder.command("correct", name, "line.jsonl")

    folder.put({f"photos/{file}": data for file, data in PAIR.items()})
    folder.rows("photos", "-o", name)
    assert "needs one file to keep" in correct(id="b.jpg", keep=False)[2]
    assert correct(id="a.jpg", keep=True)[0] == 0
    chosen = list(open_results(name).rows())
    assert files() == [("a.jpg", True), ("b.jpg", False)]
    for more in ([], ["--overwrite"]):
        folder.rows("photos", "-o", name, *more)
        assert list(open_results(name).rows()) == chosen
    assert correct(id="a.jpg", corrected=False)[0] == 0 and files() == [("b.jpg", True), ("a.jpg", False)]
    correct(id="a.jpg", keep=True)
    folder.put({"photos/d.jpg": jpeg(PHOTO.resize((200, 150)))})
    folder.rows("photos", "-o", name)
    assert files()[0] == ("b.jpg", True) and "no longer holds in 1 group" in folder.err
    assert next(open_results(name.replace(".", ".edited.")).rows())["id"] == "a.jpg"
