"""What is a copy, what is not, and which of a group is kept."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from duplicates import drawn
from duplicates.drawn import COPIES, cropped, form, grainy, jpeg, opened, png, scaled, scene
from media.dng import dng
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from vlmbatch.duplicates.geometry import Placement, turned

SAMPLES = Path(__file__).parents[2] / "sample_data"


def shot(time, fraction=""):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0x9003: time, 0x9291: fraction})
    return exif


@pytest.mark.parametrize("name", ["cat.jpg", "rocket.jpg"])
def test_every_kind_of_copy_is_found_and_the_original_is_kept(folder, name):
    original, rng = jpeg(scaled(Image.open(SAMPLES / name), 0.9), 88), random.Random(0)
    folder.put({f"{kind}.jpg": make(opened(original), rng) for kind, make in COPIES.items()})
    folder.put({"written last, with the longest name of them all, in the end.jpg": original})
    (group,) = folder.groups()
    assert group[0].startswith("written last") and len(group) == len(COPIES) + 1


@pytest.mark.parametrize("kind", COPIES)
def test_a_lone_copy_of_a_photo_or_a_page_is_found(folder, kind):
    originals = {"photo": jpeg(scene(1), 80), "page": png(form(size=(620, 877), points=14))}
    for name, original in originals.items():
        if (copy := COPIES[kind](opened(original), random.Random(1))) != original:
            folder.put({f"{name}/a.jpg": copy, f"{name}/original.jpg": original})
            assert folder.groups(name) == [["original.jpg", "a.jpg"]]


def test_the_best_stands_first_with_its_size(folder):
    photo = scene(0)
    files = {"a.jpg": jpeg(photo, 25), "b.jpg": jpeg(photo.reduce(2)), "c.jpg": jpeg(photo, 92)}
    folder.put(files)
    rows = folder.rows()
    assert list(rows[0]) == ["id", "source", "group", "score", "keep", "width", "height", "bytes"]
    assert [(row["id"], row["keep"], row["width"], row["height"], row["bytes"]) for row in rows] == [
        ("c.jpg", True, 480, 360, len(files["c.jpg"])),
        ("a.jpg", False, 480, 360, len(files["a.jpg"])),
        ("b.jpg", False, 240, 180, len(files["b.jpg"])),
    ]
    assert all(row["group"] == 1 and 0.8 <= row["score"] < 1 for row in rows)


def test_twelve_megapixels_and_their_small_copies(folder):
    photo = scene(3, (1000, 750)).resize((4000, 3000))
    files = {
        "small.jpg": jpeg(scaled(photo, 0.2)),
        "crop.jpg": jpeg(cropped(photo, 0.1, 0, 0, 0.05).reduce(4)),
    }
    folder.put(files | {"coarse.jpg": jpeg(photo, 60), "whole.jpg": jpeg(photo, 92)})
    assert folder.groups() == [["whole.jpg", "coarse.jpg", "crop.jpg", "small.jpg"]]


@pytest.mark.parametrize("turn", range(8))
def test_a_placement_and_its_inverse_agree_with_the_pixels(turn):
    whole = np.arange(200, dtype=np.uint8).reshape(10, 20)
    placement = Placement(turn, (0.1, 0.2, 0.9, 0.7))
    part = turned(whole[2:7, 2:18], placement.inverse().turn)
    assert np.array_equal(turned(part, turn), whole[2:7, 2:18])
    assert placement.of(placement.inverse().edges) == pytest.approx((0, 0, 1, 1))
    left, top, right, bottom = np.round(
        np.multiply(placement.of((0, 0, 1 / part.shape[1], 1 / len(part))), (20, 10) * 2)
    )
    assert whole[int(top) : int(bottom), int(left) : int(right)].tolist() == [[part[0, 0]]]


def test_screens_and_pages_of_one_layout_are_no_copies(folder):
    for seed in range(4):
        made = {"chat": drawn.chat(seed=seed), "page": drawn.page(seed), "slide": drawn.slide(seed=seed)}
        folder.put({f"{name}{seed}.png": image for name, image in made.items()})
    folder.put({f"built up {count}.png": drawn.slide(count, seed=9) for count in (1, 2, 3)})
    assert folder.groups() == []


def test_small_things_on_a_plain_ground_are_no_copies(folder):
    folder.put({f"sky{seed}.jpg": jpeg(drawn.stars(seed), 92) for seed in range(4)})
    folder.put({f"{text}.png": drawn.sign(text) for text in ("river", "rider", "8", "6", ".")})
    folder.put({f"faint {text}.jpg": jpeg(drawn.sign(text, "white", "#eee")) for text in ("3", "8")})
    for colour in ("black", "white", "grey", "#fefefe"):
        folder.put({f"{colour}{side}.png": Image.new("RGB", (side, side), colour) for side in (1, 300)})
    folder.put(
        {f"cap{seed}.jpg": jpeg(grainy(Image.new("RGB", (320, 240), "#111"), seed, 3)) for seed in (0, 1)}
    )
    for colour in ("#c00000", "#006200"):  # of one brightness
        shirt = Image.new("RGB", (90, 90), "white")
        shirt.paste(colour, (30, 30, 60, 60))
        folder.put({f"shirt{colour}.png": shirt})
    assert folder.groups() == []


def test_masks_and_depth_maps_that_look_the_same_are_no_copies(folder):
    levels = np.asarray(scene(2).convert("L"))
    for number in (0, 1):
        mask = levels // 64
        mask[:2, :2] = number
        depths = levels.astype(np.uint16) * 256 + number
        folder.put(
            {f"mask{number}.png": Image.fromarray(mask), f"depth{number}.png": Image.fromarray(depths)}
        )
    assert folder.groups() == []


SAVED = {
    "png": png,
    "jpeg": jpeg,
    "coarse": lambda image: jpeg(image, 30),
    "half": lambda image: jpeg(scaled(image, 0.5)),
    "cropped": lambda image: jpeg(cropped(image, 0.03, 0.02, 0, 0.08).transpose(Image.Transpose.ROTATE_90)),
}


@pytest.mark.parametrize("saved", SAVED)
def test_one_word_or_one_digit_makes_another_document(folder, saved):
    others = [form(name="Meadow"), form(amount="1880.50"), form(amount="1380.60"), drawn.chat("see you at 6")]
    folder.put({"form.png": form(), "chat.png": drawn.chat()})
    folder.put({f"{number}.jpg": SAVED[saved](image) for number, image in enumerate(others)})
    assert folder.groups() == []


def test_a_thumbnail_goes_to_its_own_form_or_to_none(folder):
    forms = {name: form(name=name, size=(620, 877), points=14) for name in ("Walnut", "Meadow", "Walnuts")}
    folder.put({f"{name}.png": image for name, image in forms.items()})
    folder.put({f"{name}.jpg": jpeg(scaled(image, 0.2), 90) for name, image in forms.items()})
    groups = folder.groups()
    assert ["Meadow.png", "Meadow.jpg"] in groups
    assert all(len({Path(id).stem for id in group}) == 1 for group in groups)


def test_the_shots_of_a_burst_are_no_copies(folder):
    view = scene(5, (500, 380))
    still = view.crop((10, 10, 490, 370))
    blink = still.copy()
    ImageDraw.Draw(blink).ellipse((200, 150, 208, 154), "black")
    shots = {
        "still": still,
        "shaken": view.crop((11, 10, 491, 370)),
        "panned": view.crop((16, 4, 496, 364)),
        "tilted": view.rotate(0.5, Image.Resampling.BICUBIC).crop((10, 10, 490, 370)),
        "blink": blink,
        "brighter": ImageEnhance.Brightness(still).enhance(1.1),
        "grey": still.convert("L").convert("RGB"),
        "unfocused": still.filter(ImageFilter.GaussianBlur(3)),
        "tripod": still,
    }
    folder.put({f"{name}.jpg": jpeg(grainy(shots[name], at, 3), 90) for at, name in enumerate(shots)})
    assert folder.groups() == []


def test_the_time_of_a_shot_tells_what_its_pixels_cannot(folder):
    photo, noon = scene(6), "2024:05:01 12:00:00"
    folder.put(
        {"a.jpg": jpeg(photo, 92, exif=shot(noon, "10")), "b.jpg": jpeg(photo, 85, exif=shot(noon, "20"))}
    )
    folder.put({"clock set right.jpg": jpeg(photo, 92, exif=shot("2024:05:01 13:00:00", "10"))})
    assert folder.groups() == [["a.jpg", "clock set right.jpg"]]


def test_a_copy_of_a_copy_is_in_a_group_only_if_it_is_one_of_the_keeper(folder):
    view = scene(7)
    for step in range(10):  # a time lapse, in which each frame would pass for a copy of the next
        dot = view.copy()
        dot.paste(
            view.crop((200, 200, 230, 230)).point(lambda level, step=step: level + 2 * step), (200, 200)
        )
        folder.put({f"{step}.jpg": jpeg(dot, 95 - step)})
    groups = folder.groups()
    assert len(groups) > 1 and all(
        abs(int(id[0]) - int(group[0][0])) <= 3 for group in groups for id in group
    )


def test_nothing_is_lost_with_a_copy(folder):
    photo = scene(8)
    folder.put({"left.png": cropped(photo, 0, 0, 0.05, 0), "right.png": cropped(photo, 0.05, 0, 0, 0)})
    folder.put({"all of it, but small.png": photo.reduce(3)})
    assert folder.groups() == []
    folder.put({"whole.png": photo})
    assert folder.groups() == [["whole.png", "all of it, but small.png", "left.png", "right.png"]]


def test_a_raw_file_and_a_file_with_its_metadata_are_kept(folder):
    preview, other = jpeg(scene(9), 90), scene(10)
    folder.put(
        {"a.jpg": preview, "b.jpg": jpeg(other), "c.jpg": jpeg(other, exif=shot("2024:05:01 12:00:00"))}
    )
    folder.put({"raw.dng": dng(scene(9), preview)})
    assert folder.groups() == [["raw.dng", "a.jpg"], ["c.jpg", "b.jpg"]]


def test_of_identical_files_the_oldest_is_kept(folder):
    folder.put(dict.fromkeys(["a copy.png", "a.png", "b.png"], Image.new("RGB", (9, 9), "white")))
    for name, time in (("a copy.png", 1), ("a.png", 1), ("b.png", 2)):
        os.utime(name, (time, time))
    assert folder.groups() == [["a.png", "a copy.png", "b.png"]]


def test_min_score_is_the_least_score(folder):
    photo = jpeg(scene(11), 90)
    marked = opened(photo)
    ImageDraw.Draw(marked).rectangle((200, 200, 201, 201), "white")
    folder.put({"a.jpg": photo, "coarse.jpg": jpeg(opened(photo), 25), "marked.jpg": jpeg(marked, 80)})
    folder.put({"same.png": opened(photo)})
    assert folder.groups(".", "--min-score", 1) == [["a.jpg", "same.png"]]
    assert folder.groups() == [["a.jpg", "coarse.jpg", "same.png"]]
    loose = {row["id"]: row["score"] for row in folder.rows(".", "--min-score", 0.0001)}
    assert loose["marked.jpg"] < 0.8 < loose["coarse.jpg"] < loose["same.png"] == 1


def test_real_receipts_photos_and_pages_are_no_copies(folder, shared_data):
    places = [shared_data / name / "images" for name in ("receipts", "coco", "classes")]
    pages = [path for path in (shared_data / "pages").glob("*.pdf") if "rotated" not in path.name]
    assert folder.groups(*places, *pages, "--pages") == []
    assert "among 272 inputs" in folder.err


def test_copies_of_real_receipts_and_photos_are_found(folder, shared_data):
    paths = [
        path for name in ("receipts", "coco") for path in sorted((shared_data / name / "images").iterdir())
    ]
    rng, expected = random.Random(0), []
    for path, make in zip(paths[3::8], COPIES.values(), strict=True):
        folder.put({f"{path.stem}.jpg": path.read_bytes()})
        folder.put({f"{path.stem}-.jpg": make(opened(path.read_bytes()), rng)})
        expected.append([f"{path.stem}.jpg", f"{path.stem}-.jpg"])
    assert sorted(folder.groups()) == sorted(expected)


def test_pictures_of_any_shape_never_stop_the_run_or_mix(folder):
    rng, sides = random.Random(0), (1, 2, 3, 7, 15, 16, 17, 22, 40, 700)
    for number in range(16):
        image = scene(number, (64, 48)).resize((rng.choice(sides), rng.choice(sides)))
        other = image.resize([max(1, round(side * rng.uniform(0.5, 2))) for side in image.size])
        folder.put({f"{number} a.png": image, f"{number} b.jpg": jpeg(image), f"{number} c.jpg": jpeg(other)})
        folder.put({f"{number} d.png": image.crop((0, 0, max(1, image.width - 1), image.height))})
    groups = folder.groups(".", "--min-score", 0.7)
    assert groups and all(len({id.split()[0] for id in group}) == 1 for group in groups)
