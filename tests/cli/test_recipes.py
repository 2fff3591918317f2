"""Runs each recipe and preset as it is written, and checks what it makes.

A toy photo spells a text. The toy model reads it back, and the toy encoders match its words to a text's.
"""

import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import duckdb
import echo_model
import numpy as np
import openpyxl
import pytest
from cli import toys
from PIL import Image

ROOT = Path(__file__).parents[2]
RECIPES = dict(
    re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text(), re.M | re.S)
)
PHOTOS = {"cat.jpg": "An animal, a cat.", "coffee.jpg": "Food, a cup.", "sky.jpg": "Stars."}


@pytest.fixture(autouse=True)
def photos(desk, monkeypatch):
    toys.install(monkeypatch)
    monkeypatch.setenv("VLMBATCH_CACHE_HOME", "cache")
    shutil.copytree(ROOT / "configs", "configs")
    for name, text in PHOTOS.items():
        desk.write(f"photos/{name}", text)


@pytest.fixture
def follow(desk):
    def run(text):
        """Runs the commands of a recipe, or of a preset's first lines."""
        runs = [desk(*shlex.split(line)) for line in re.findall(r"^(?:#   )?vlmbatch (.*)", text, re.M)]
        assert runs and [one.code for one in runs] == [0] * len(runs), [one.err for one in runs]
        return runs

    return run


def by_id(desk, name, column):
    return {row["id"]: row[column] for row in desk.rows(name)}


def is_silent(run):
    return not (run.out + run.err).replace("a library's chatter\n", "")  # which the toy model prints


def preset(name):
    text = Path("configs", name).read_text()
    assert f" configs/{name} " in text
    return text


def test_every_recipe_and_preset_has_a_test():
    tests = Path(__file__).read_text()
    for name in [*RECIPES, *(file.name for file in Path("configs").glob("*.toml"))]:
        assert f'"{name}"' in tests


def test_lora_captions_are_whole_sentences_beside_every_photo(desk, follow):
    sentences = [f"It has {number} spots." for number in range(20)]
    desk.write("photos/cat.jpg", " ".join(["The image depicts a cat.", *sentences]))
    follow(RECIPES["Captions for LoRA training"])
    assert {file.stem: file.read_text().strip() for file in Path("photos").glob("*.txt")} == {
        "cat": " ".join(["sks, A cat.", sentences[0]]),
        "coffee": "sks, Food, a cup.",
        "sky": "sks, Stars.",
    }
    follow(preset("lora-captions.toml"))
    assert desk.rows("captions.jsonl") == desk.rows("lora.jsonl")


def test_the_shop_sheet_keeps_the_users_columns_and_gains_three(desk, follow):
    book = openpyxl.Workbook()
    for row in [("sku", "image"), ("00101", "photos/coffee.jpg"), ("00102", "photos/sky.jpg")]:
        book.active.append(row)
    book.save("products.xlsx")
    follow(RECIPES["A shop sheet"])
    header, *lines = openpyxl.load_workbook("products-filled.xlsx").active.values
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    assert [(row["sku"], row["category"], row["alt"]) for row in rows] == [
        ("00101", "cup", "Food, a cup."),
        ("00102", "other", "Stars."),
    ]
    assert header[0] == "sku" and rows[1]["colour"].startswith("Stars. What colour")
    assert follow(preset("shop-sheet.toml"))[0].ran == []


def test_the_photo_archive_gets_a_caption_and_keywords_in_each_sidecar(desk, follow):
    follow(RECIPES["A photo archive"])
    for name, keywords in {"cat.jpg": ["animal", "cat"], "coffee.jpg": ["food", "cup"]}.items():
        sidecar = ElementTree.parse(f"photos/{name}.xmp")
        assert [one.text for one in sidecar.iterfind(".//{*}description//{*}li")] == [PHOTOS[name]]
        assert [one.text for one in sidecar.iterfind(".//{*}subject//{*}li")] == keywords
    assert follow(preset("photo-archive.toml"))[0].ran == []


def test_the_nightly_job_is_silent_and_does_only_what_is_new(desk, follow):
    first, _ = follow(RECIPES["A nightly cron job"])
    assert is_silent(first) and by_id(desk, "nightly.parquet", "caption") == PHOTOS
    desk.write("photos/new.jpg", "A dog.")
    (line,) = re.findall(r"bin/(vlmbatch .*)", RECIPES["A nightly cron job"])
    assert [follow(line)[0].ran for _ in range(2)] == [["new.jpg"], []]
    assert is_silent(follow(preset("nightly.toml"))[0]) and len(desk.rows("captions.parquet")) == 4


def test_sorting_links_each_photo_under_its_label_or_under_other(desk, follow):
    follow(RECIPES["Sorting photos"])
    linked = {file.name: file.parent.name for file in Path("sorted").glob("*/*.jpg")}
    assert linked == {"cat.jpg": "animal", "coffee.jpg": "food", "sky.jpg": "other"}
    assert desk.column("pets.parquet", "label") == ["cat", "cup", "unsorted"]
    assert follow(preset("sort-photos.toml"))[0].ran == []


def test_photos_are_found_by_words_by_example_and_as_copies(desk, follow):
    shutil.copy("photos/coffee.jpg", "photos/copy.jpg")
    follow(RECIPES["Finding photos and their copies"])
    assert desk.column("hits.jsonl")[0] == desk.column("alike.jsonl")[0] == "cat.jpg"
    assert by_id(desk, "copies.jsonl", "group") == {"coffee.jpg": 1, "copy.jpg": 1}


def test_an_event_becomes_a_subtitle_at_its_time(follow):
    texts = ["an empty road"] * 4 + ["one white car"] * 6 + ["an empty road"] * 4
    first, *rest = (
        Image.fromarray(np.uint8([list(text.encode()), [n] * 13])) for n, text in enumerate(texts)
    )
    first.save("clip.mp4", "PNG", save_all=True, append_images=rest, duration=1000)
    follow(RECIPES["Finding an event in video"])
    assert Path("clip.srt").read_text("utf-8-sig").strip() == "1\n00:00:04,000 --> 00:00:10,000\na white car"


def test_boxes_become_a_yolo_set(follow):
    follow(RECIPES["Boxes for training a detector"])
    labels = {
        file.stem: list(map(float, file.read_text().split())) for file in Path("yolo").glob("labels/*/*")
    }
    assert labels == {"cat": [0, 0.25, 0.5, 0.5, 1], "coffee": [1, 0.25, 0.5, 0.5, 1], "sky": []}
    assert len(list(Path("drawn").iterdir())) == 3


def test_the_duckdb_query_ranks_the_other_photos(follow):
    follow(recipe := RECIPES["Similarity search with DuckDB"])
    (query,) = re.findall(r"```sql\n(.*?)```", recipe, re.S)
    assert [name for name, _ in duckdb.sql(query).fetchall()] == ["coffee.jpg", "sky.jpg"]


def test_the_catalogue_has_typed_fields_and_their_confidence(desk, follow):
    data = {"subject": "a cat", "setting": "indoors", "has_people": False}
    shutil.rmtree("photos")
    desk.write("photos/cat.jpg", json.dumps(data))
    follow(preset("describe.toml"))
    (row,) = desk.rows("catalogue.parquet")
    assert row["data"] == data and row["confidence"].keys() == data.keys()


def test_videos_are_captioned_every_ten_seconds_beside_the_photos(desk, follow):
    Path("photos/walk.mp4").write_bytes(echo_model.photo("A walk.", seconds=25))
    follow(preset("video.toml"))
    found = [(row["caption"], row["start"]) for row in desk.rows("scenes.jsonl")]
    assert found == [
        *((text, None) for text in PHOTOS.values()),
        *(("A walk.", start) for start in (0, 10, 20)),
    ]
