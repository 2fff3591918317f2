"""Which rows the default model gives as hits."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageOps

import vlmbatch

pytestmark = pytest.mark.real_model
SAMPLES = Path(__file__).parents[2] / "sample_data"
ROAD = Path(__file__).parents[3] / "shared" / "data" / "video" / "car-detection.mp4"


@pytest.fixture(scope="module")
def model():
    with vlmbatch.Model(device="cpu") as model:
        yield model


def found(hits):
    return sorted((hit.query, Path(hit.id).stem) for hit in hits)


def test_a_thing_that_no_picture_shows_gets_no_hit(command, tmp_path):
    rng, vectors, hits = random.Random(0), tmp_path / "vectors.parquet", tmp_path / "hits.jsonl"
    for number in range(6):
        pen = ImageDraw.Draw(image := Image.new("RGB", (320, 240), tuple(rng.randbytes(3))))
        for _ in range(20):
            pen.circle(
                (rng.randrange(320), rng.randrange(240)), rng.randrange(10, 60), tuple(rng.randbytes(3))
            )
        image.save(tmp_path / f"{number}.jpg")
    assert command("embed", tmp_path, SAMPLES / "cat.jpg", "-o", vectors)[0] == 0
    assert command("search", vectors, "-q", "a birthday cake", "--min-score", 0, "-o", hits)[0] == 0
    assert len(hits.read_text().splitlines()) == 7
    code, _, err = command("search", vectors, "-q", "a birthday cake", "-q", "a cat", "-o", hits)
    assert code == 0 and "Nothing fits 'a birthday cake'" in err and "Nothing fits 'a cat'" not in err
    assert Path(json.loads(hits.read_text())["id"]).name == "cat.jpg"


def test_short_long_and_broad_queries_get_what_fits_whatever_else_is_there(model):
    expected = [
        ("Kaffee", "coffee"),
        ("a cat", "cat"),
        ("a rocket on its launch pad at dusk", "rocket"),
        ("animals", "cat"),
        ("animals", "horse"),
    ]
    queries = [*dict(expected), "a dog", "a violin", "vehicles on a motorway", "furniture"]
    assert found(model.search(SAMPLES, queries)) == expected
    assert found(model.search(SAMPLES / "cat.jpg", queries)) == [one for one in expected if one[1] == "cat"]


def test_an_example_finds_only_its_like(model):
    mirrored = ImageOps.mirror(Image.open(SAMPLES / "coffee.jpg"))
    assert [hit.id for hit in model.search(SAMPLES, like=mirrored)] == ["coffee.jpg"]
    assert model.search(SAMPLES / "cat.jpg", like=mirrored) == []


def test_embedded_texts_do_not_fit_every_query(model, tmp_path):
    texts = {"cat": "A ginger cat asleep on a sofa.", "train": "A steam train crosses a bridge."}
    list(model.embed([{"id": id, "text": text} for id, text in texts.items()], output=tmp_path / "v.parquet"))
    hits = model.search(tmp_path / "v.parquet", ["a sleeping cat", "a pizza"])
    assert found(hits) == [("a sleeping cat", "cat")]


@pytest.mark.skipif(not ROAD.exists(), reason="needs the public test data")
def test_a_road_has_cars_and_no_pedestrian(model):
    hits = model.search(ROAD, ["a car", "a pedestrian", "a dog"], segment=5, frames=4)
    starts = {hit.start for hit in hits}
    assert {hit.query for hit in hits} == {"a car"} and {5, 15, 25} <= starts and 20 not in starts
