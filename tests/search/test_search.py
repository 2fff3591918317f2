"""`search`, on a tiny dual encoder."""

import functools
import json
import os
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
from PIL import Image

import vlmbatch
from vlmbatch.run.pipeline import Pipeline
from vlmbatch.store import open_results


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(tiny.build("siglip", tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="module")
def model(checkpoint):
    with vlmbatch.Model(checkpoint, dtype="float32") as model:
        yield model


@pytest.fixture
def encoded(monkeypatch):
    """The ids of the rows that reach the model."""
    ids = []

    def submit(self, row, *arguments, submit=Pipeline.submit):
        ids.append(row.id)
        return submit(self, row, *arguments)

    monkeypatch.setattr(Pipeline, "submit", submit)
    return ids


@pytest.fixture
def find(command, checkpoint, pictures, tmp_path, monkeypatch):
    """A random model's scores mean nothing, so by default this takes the nearest rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLMBATCH_MIN_SCORE", "0")
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(pictures[0].parent, "photos")

    def run(*arguments, code=0, model=("-m", checkpoint, "--dtype", "float32")):
        found, out, err = command(*arguments, *model)
        assert found == code, err
        return [json.loads(line) for line in out.splitlines()] if code in (0, 3) else err

    return run


def test_each_query_gets_its_best_rows_best_first(find, model):
    hits = find("search", "photos", "-q", "a cat", "-q", "a dog", "--top-k", 3)
    photos = list(model.embed("photos"))
    assert list(hits[0]) == ["query", "id", "source", "score"]
    for query, own in (("a cat", hits[:3]), ("a dog", hits[3:])):
        vector = next(model.embed({"text": query})).embedding
        best = sorted(photos, key=lambda one: -one.embedding @ vector)[:3]
        assert [(hit["query"], hit["id"]) for hit in own] == [(query, one.id) for one in best]
        assert [hit["score"] for hit in own] == pytest.approx(
            [one.embedding @ vector for one in best], abs=1e-5
        )


def test_a_second_search_encodes_only_the_query_and_what_is_new(find, encoded):
    find("search", "photos", "-q", "a cat")
    os.rename("photos/03.png", "example.png")
    Image.new("RGB", (30, 30), "red").save("photos/new.png")
    encoded.clear()
    hits = find("search", "photos", "--like", "photos/new.png", "--like", "example.png", "--top-k", 99)
    assert encoded == ["photos/new.png", "example.png", "new.png"]
    assert (hits[0]["id"], hits[0]["score"]) == ("new.png", pytest.approx(1))
    assert len(hits) == 24 and "03.png" not in {hit["id"] for hit in hits}


def test_a_result_of_embed_is_searched_with_its_own_model(find, encoded, out):
    expected = find("search", "photos", "-q", "a cat")
    find("embed", "photos", "-o", out)
    encoded.clear()
    assert find("search", out, "-q", "a cat", model=()) == expected
    assert encoded == ["a cat"]
    assert "a query must be too" in find("search", out, "-q", "a cat", model=("-m", "other/model"), code=2)


def test_a_bad_file_is_reported_and_the_others_are_searched(find):
    Path("photos/bad.jpg").write_text("no photo")
    assert len(find("search", "photos", "-q", "a cat", "--top-k", 99, code=3)) == 12
    assert "Cannot search for photos/bad.jpg" in find("search", "photos", "--like", "photos/bad.jpg", code=1)
    assert "Say what to search for" in find("search", "photos", code=2)


def test_words_need_a_dual_encoder(find, tiny_model, encoded):
    assert "dual encoder" in find("search", "photos", "-q", "a cat", model=("-m", tiny_model), code=2)
    assert encoded == []


def test_without_a_usable_cache_it_still_searches(find):
    Path("cache").write_text("a file")
    assert len(find("search", "photos", "-q", "a cat")) == 10


def test_only_an_earlier_result_is_replaced(find, out):
    for _ in range(2):
        find("search", "photos", "-q", "a cat", "-o", out)
    assert list(open_results(out).rows()) == find("search", "photos", "-q", "a cat")
    Path("other.jsonl").write_text('{"mine": 1}\n')
    assert "--overwrite" in find("search", "photos", "-q", "a cat", "-o", "other.jsonl", code=1)
    assert find("report", out, model=()) == []
    assert "a cat" in Path("out.html").read_text()


def test_a_video_scores_as_its_best_frame(find, model):
    frames = [
        Image.open(path).convert("RGB").resize((32, 32)) for path in sorted(Path("photos").iterdir())[:4]
    ]
    frames[0].save("clip.mp4", "PNG", save_all=True, append_images=frames[1:], duration=2000)
    frames[3].save("last.png")
    first, second = find("search", "clip.mp4", "--segment", 4, "--frames", 2, "--like", "last.png")
    assert (first["start"], first["end"], second["start"], second["end"]) == (4, 8, 0, 4)
    assert first["score"] == pytest.approx(1, abs=1e-3) and second["score"] < first["score"]
    mean = list(model.embed("clip.mp4", segment=4, frames=2))[1].embedding
    assert mean @ next(model.embed("last.png")).embedding < first["score"] - 1e-3
    frames[0].save("quick.mp4", "PNG", save_all=True, append_images=frames[1:], duration=500)
    steadied, _ = find("search", "quick.mp4", "--segment", 1, "--frames", 2, "--like", "last.png")
    assert steadied["score"] == pytest.approx(mean @ next(model.embed("last.png")).embedding, abs=1e-3)


def test_min_score_is_a_plain_threshold(find):
    example = "search", "photos", "--like", "photos/03.png", "--top-k", 99
    hits = find(*example)
    assert (
        len(hits) == 12
        and find(*example, "--min-score", (hits[3]["score"] + hits[4]["score"]) / 2) == hits[:4]
    )


def test_a_vision_tower_says_that_it_cannot_tell_what_fits(command, tiny_model, pictures):
    code, out, err = command("search", pictures[0].parent, "--like", pictures[0], "-m", tiny_model)
    assert (code, len(out.splitlines())) == (0, 10) and "cannot tell what fits" in err


@pytest.mark.parametrize("flags", ["--segment 2", "--pages", "--frames 2", "--id-column n", "--dtype int8"])
def test_flags_cannot_change_vectors_that_are_made(find, out, flags):
    find("embed", "photos", "-o", out)
    err = find("search", out, "-q", "a cat", *flags.split(), model=(), code=2)
    assert flags.split()[0].lstrip("-") in err and str(out) in err


def test_an_examples_secrets_are_not_shown(find, command, checkpoint):
    handler = functools.partial(SimpleHTTPRequestHandler, directory="photos")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://bob:HUNTER2@127.0.0.1:{server.server_port}/{{}}.png?X-Amz-Signature=HUNTER2"
        runs = [
            command("search", "photos", "--like", url.format(name), "-m", checkpoint) for name in ("03", "no")
        ]
        server.shutdown()
    assert [code for code, _, _ in runs] == [0, 1] and "/03.png" in runs[0][1] and "/no.png" in runs[1][2]
    assert "HUNTER2" not in runs[0][1] and not re.search(r"^(?!127).*HUNTER2", runs[0][2] + runs[1][2], re.M)


def flip(path, share):
    data, before = bytearray(path.read_bytes()), path.stat()
    data[int(share * (len(data) - 1))] ^= 0x10
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "replaced": lambda path: path.write_text("something else\n"),
    **{f"flipped at {share}": functools.partial(flip, share=share) for share in (0.002, 0.5, 0.99)},
}


@pytest.mark.parametrize("name", ["*.parquet", "*.journal"])
def test_damaged_kept_vectors_are_made_again(find, model, encoded, caplog, name):
    def search():
        return [(hit.id, hit.score) for hit in model.search("photos", "a cat", top_k=99, min_score=0)]

    expected = search()
    for damage, apply in DAMAGE.items():
        apply(*Path("cache/vectors").glob(name))
        encoded.clear()
        assert search() == expected, damage
        assert name == "*.journal" or encoded == ["a cat"], damage
    assert "overwrite" not in caplog.text


def test_python_finds_the_same(find, model, pictures, encoded):
    expected = find("search", "photos", "-q", "a cat")
    encoded.clear()
    assert [(hit.query, hit.id, hit.score) for hit in model.search("photos", "a cat", min_score=0)] == [
        (hit["query"], hit["id"], hit["score"]) for hit in expected
    ]
    assert encoded == ["a cat"]
    images = [Image.open(path) for path in (*pictures[:3], pictures[1])]
    assert [hit.id for hit in model.search(images, like=images[2], top_k=1)] == ["3"]
    assert model.search([], "a cat") == []


@pytest.mark.parametrize(
    "form", [iter, list, vlmbatch.to_arrow, vlmbatch.to_pandas, lambda one: one.to_pandas()[2:]]
)
def test_python_searches_the_vectors_that_embed_gave_with_their_model(find, model, encoded, form):
    expected = [hit.id for hit in model.search("photos", "a cat", top_k=99, min_score=0)]
    vectors = form(model.embed("photos"))
    if isinstance(vectors, vlmbatch.Results):
        vectors.to_arrow()
    encoded.clear()
    with vlmbatch.Model() as other:
        hits = other.search(vectors, "a cat", top_k=99, min_score=0).to_pandas()
    assert (encoded, list(hits.columns)) == (["a cat"], ["query", "id", "source", "score"])
    assert len(hits) >= 10 and list(hits["id"]) == [id for id in expected if id in set(hits["id"])]
