"""`search` and `duplicates`, on a tiny dual encoder."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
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
    monkeypatch.chdir(tmp_path)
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
    assert "--overwrite" in find("duplicates", "photos", "-o", out, code=1)
    assert find("report", out, model=()) == []
    assert "a cat" in Path("out.html").read_text()


def test_copies_are_grouped_and_a_videos_own_segments_are_not(find):
    for copy, original in (("x.png", "02.png"), ("y.png", "07.png"), ("z.png", "02.png")):
        shutil.copy(f"photos/{original}", f"photos/{copy}")
    still = np.zeros((8, 8), np.uint8)
    frames = [Image.fromarray(still + np.eye(8, dtype=np.uint8) * (number % 2)) for number in range(4)]
    frames[0].save("clip.mp4", "PNG", save_all=True, append_images=frames[1:], duration=1000)
    find("duplicates", "photos", "clip.mp4", "--segment", 2, "-o", "twins.parquet")
    rows = pq.read_table("twins.parquet").to_pylist()
    assert [(Path(row["id"]).name, row["group"]) for row in rows] == [
        ("02.png", 1), ("x.png", 1), ("z.png", 1), ("07.png", 2), ("y.png", 2),
    ]  # fmt: skip
    assert list(rows[0])[:4] == ["id", "source", "group", "score"]
    hits = find("search", "clip.mp4", "--segment", 2, "-q", "night")
    assert sorted((hit["start"], hit["end"]) for hit in hits) == [(0, 2), (2, 4)]


def test_python_finds_the_same(find, model, pictures, encoded):
    expected = find("search", "photos", "-q", "a cat")
    encoded.clear()
    assert [(hit.query, hit.id, hit.score) for hit in model.search("photos", "a cat")] == [
        (hit["query"], hit["id"], hit["score"]) for hit in expected
    ]
    assert encoded == ["a cat"]
    images = [Image.open(path) for path in (*pictures[:3], pictures[1])]
    assert [hit.id for hit in model.search(images, like=images[2], top_k=1)] == ["3"]
    twins = model.duplicates(images)
    assert vlmbatch.to_arrow(twins).select(["id", "group"]).to_pydict() == {"id": ["2", "4"], "group": [1, 1]}
    assert model.search([], "a cat") == model.duplicates([]) == []
