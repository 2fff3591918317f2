"""Runs each recipe and preset as it is written, and checks what it makes.

A toy photo spells a text. The toy model reads it back, and the toy encoders match its words to a text's.
"""

import csv
import importlib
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
from PIL import ExifTags, Image, ImageEnhance, ImageFilter
from spoiled import spoil

from vlmbatch.media.decoded import Picture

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


def test_the_shop_sheet_keeps_the_users_columns_and_asks_a_follow_up_of_some(desk, follow):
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
    assert [row["handle"] is not None for row in rows] == [True, False]
    assert 0 < desk.column("products.parquet", "handle_confidence")[0] <= 1
    assert header[0] == "sku" and rows[1]["colour"].startswith("Stars. What colour")
    assert follow(preset("shop-sheet.toml"))[0].ran == []


def test_the_photo_archive_gets_a_caption_and_keywords_in_each_sidecar(desk, follow):
    follow(RECIPES["A photo archive"])
    for name, keywords in {"cat.jpg": ["animal", "cat"], "coffee.jpg": ["food", "cup"]}.items():
        sidecar = ElementTree.parse(f"photos/{name}.xmp")
        assert [one.text for one in sidecar.iterfind(".//{*}description//{*}li")] == [PHOTOS[name]]
        assert [one.text for one in sidecar.iterfind(".//{*}subject//{*}li")] == keywords
    assert follow(preset("photo-archive.toml"))[0].ran == []


def test_a_caption_gets_the_date_and_place_that_its_photo_has(desk, follow):
    (exif := Image.Exif())[ExifTags.IFD.Exif] = {36867: "2019:07:14 12:30:05"}
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (38, 43, 0), 3: "W", 4: (9, 8, 0)}
    Image.open("photos/cat.jpg").copy().save("photos/cat.jpg", "PNG", exif=exif)
    follow(RECIPES["Captions with date and place"])
    sidecars = (ElementTree.parse(f"photos/{name}.jpg.xmp") for name in ("cat", "sky"))
    assert [one.findtext(".//{*}description//{*}li") for one in sidecars] == [
        "An animal, a cat. (Lisbon, Portugal, 2019)",
        "Stars.",
    ]
    assert follow(preset("dated-captions.toml"))[0].ran == []


@pytest.fixture
def real_photo(monkeypatch):
    """Saves a sample photo whose top row spells a text for the toy models. Only encoders read past a `|`."""

    def preprocess(self, media, *arguments, preprocess=echo_model.EchoPrompter.preprocess):
        text = bytes(np.asarray(media.image)[0, :, 0]).partition(b"\0")[0].partition(b"|")[0]
        return preprocess(self, Picture.of(media.image.crop((0, 0, len(text), 2)), (len(text), 2)))

    def save(name, text, sample, change=lambda image: image):
        pixels = np.array(
            change(Image.open(ROOT / f"sample_data/{sample}.jpg").convert("RGB").resize((320, 240)))
        )
        pixels[0] = np.frombuffer(text.encode().ljust(pixels.shape[1], b"\0"), np.uint8)[:, None]
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name, compress_level=1)

    monkeypatch.setattr(echo_model.EchoPrompter, "preprocess", preprocess)
    return save


def blurred(image):
    return image.filter(ImageFilter.GaussianBlur(5))


def test_the_lora_set_has_the_large_sharp_crops_with_their_captions(follow, real_photo):
    real_photo("photos/rex.png", "A dog.", "astronaut")
    real_photo("photos/soft.png", "A dog.", "astronaut", blurred)
    real_photo("photos/far.png", "A dog.", "astronaut", lambda image: image.resize((160, 120)))
    follow(RECIPES["A LoRA set of crops"])
    assert sorted(map(str, Path("lora").glob("*/*"))) == ["lora/dog/rex_0_0.png", "lora/dog/rex_0_0.txt"]
    assert Path("lora/dog/rex_0_0.txt").read_text() == "sks, A dog.\n"
    half = Image.open("photos/rex.png").crop((0, 0, 160, 240))
    assert np.array_equal(Image.open("lora/dog/rex_0_0.png"), half)
    assert follow(preset("lora-crops.toml"))[0].ran == []


def test_cleaning_drops_each_kind_of_bad_photo_and_splits_the_rest(desk, follow, real_photo, monkeypatch):
    prompt = echo_model.EchoPrompter.prompt  # without the question, the toy model says just yes or no
    monkeypatch.setattr(
        echo_model.EchoPrompter, "prompt", lambda self, parts, *_, **__: prompt(self, parts[:1])
    )
    good = {
        "cat/a": "cat",
        "cat/b": "coffee",
        "dog/c": "rocket",
        "dog/d": "astronaut",
        "fish/e": "brick_wall",
    }
    for name, sample in good.items():
        real_photo(f"dataset/{name}.png", f"No|{name.partition('/')[0].replace('fish', 'cat')}", sample)
    shutil.copy("dataset/cat/a.png", "dataset/cat/a copy.png")
    real_photo("dataset/cat/soft.png", "No|cat", "photographer", blurred)
    real_photo(
        "dataset/cat/dark.png", "No|cat", "coffee", lambda image: ImageEnhance.Brightness(image).enhance(0.2)
    )
    real_photo("dataset/cat/tiny.png", "No|cat", "galaxies", lambda image: image.resize((64, 48)))
    real_photo("dataset/cat/wrong.png", "No|dog", "photographer")
    real_photo("dataset/dog/toy.png", "Yes|dog", "horse")
    follow(recipe := RECIPES["Cleaning a dataset"])
    kept = [file.relative_to("clean").with_suffix("").parts for file in Path("clean").glob("*/*/*")]
    assert sorted(f"{folder}/{name[-1]}" for _, folder, name in kept) == [*good]
    assert {parts[:2] for parts in kept} >= {
        (part, name) for part in ("train", "val") for name in ("cat", "dog")
    }
    page = Path("dropped.html").read_text()
    assert "cat/wrong.png" in page and "cat/b.png" not in page
    reasons = []
    for condition in re.findall(r"\| `([^`]+)` \|$", recipe, re.M):
        lines = desk(
            "export", "checked.parquet", "--to", "csv", "--columns", "file_name", "--where", condition
        ).out
        reasons.append(sorted(name.removesuffix(".png") for name in lines.splitlines()[1:]))
    assert reasons == [["a copy"], ["dark", "soft", "tiny"], ["wrong"], ["toy"]]
    assert follow(preset("clean-dataset.toml"))[1].ran == []


@pytest.mark.long
@pytest.mark.real_model
def test_cleaning_drops_the_spoiled_photos_and_few_others(desk, follow, shared_data, monkeypatch):
    monkeypatch.setattr("vlmbatch.models.loading", importlib.import_module("vlmbatch.models.loading"))
    for row in csv.DictReader((shared_data / "classes/truth.csv").read_text().splitlines()):
        (folder := Path("dataset", row["label"])).mkdir(parents=True, exist_ok=True)
        shutil.copy(shared_data / "classes" / row["file"], folder)
    spoiled = {file.name for file in spoil(Path("dataset").glob("*/*"))}
    labels = json.dumps(sorted(folder.name for folder in Path("dataset").iterdir()))
    Path("configs/clean-dataset.toml").write_text(re.sub(r'\["cat.*?]', labels, preset("clean-dataset.toml")))
    follow(RECIPES["Cleaning a dataset"])
    kept = {file.name for file in Path("clean").glob("*/*/*")}
    assert not kept & spoiled and len(kept) >= 150 - 15 - 3


def test_each_bird_is_named_from_its_crop_and_not_from_its_photo(desk, follow):
    desk.write("photos/pond.jpg", "One duck".ljust(70) + "and a bird, a crow".ljust(70))
    desk.write("photos/roof.jpg", "An owl".ljust(70) + "is a bird".ljust(70))
    follow(RECIPES["Finding, cropping and naming"])
    assert desk.column("birds.parquet", "species") == [[], [], ["duck"], ["other"], []]
    assert sorted(map(str, Path("birds").glob("*/*"))) == [
        "birds/duck/pond_0_0.jpg",
        "birds/other/roof_0_0.jpg",
    ]
    assert follow(preset("find-and-name.toml"))[0].ran == []


def test_only_the_doubtful_rows_reach_the_larger_model(desk, follow):
    shutil.rmtree("photos")
    for name, text in {"a": "cat", "b": "horse, or else a dog", "c": "dog"}.items():
        desk.write(f"photos/{name}.jpg", text)
    run, _ = follow(RECIPES["A larger model for the doubtful rows"])
    assert [step for step in run.steps if step.endswith("kind")] == ["b.jpg kind"]
    rows = csv.DictReader(Path("kinds.csv").read_text("utf-8-sig").splitlines())
    assert [row["kind"] for row in rows] == ["cat", "horse", "dog"]
    assert follow(preset("second-opinion.toml"))[0].ran == []


def test_two_prompts_stand_side_by_side_and_one_is_changed_alone(desk, follow):
    follow(RECIPES["Comparing two prompts"])
    cat, *_ = rows = list(csv.DictReader(Path("prompts.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 3 and "Describe this" in cat["plain"] and "main subject" in cat["careful"]
    assert all(text in Path("prompts.html").read_text() for text in (cat["plain"], cat["careful"]))
    text = (
        preset("compare-prompts.toml")
        .replace("its colour", "its size")
        .replace("--sample", "--redo careful --sample")
    )
    Path("configs/compare-prompts.toml").write_text(text)
    assert sorted(follow(text)[0].steps) == [f"{name} careful" for name in PHOTOS]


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
