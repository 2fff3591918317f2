import numpy as np
import pytest
from media.dng import dng
from PIL import Image, ImageOps

from vlmbatch.media import MediaLoader
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media


def scene(colour, size=(240, 160)):
    image = Image.new("RGB", size, "white")
    image.paste(colour, (0, 0, size[0] // 2, size[1] // 2))
    return image


def assert_shows(picture, expected):
    assert (picture.width, picture.height) == expected.size
    assert np.abs(np.asarray(picture.image, int) - np.asarray(expected.resize(picture.image.size))).mean() < 6


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("from_preview", [False, True])
def test_a_raw_file_has_its_real_size_and_is_upright(load, encode, tmp_path, orientation, from_preview):
    preview = encode(scene("blue", (120, 80)), "JPEG") if from_preview else None
    (tmp_path / "a.dng").write_bytes(dng(scene("red"), preview, orientation))
    expected = scene("blue" if from_preview else "red")
    expected.getexif()[0x0112] = orientation
    assert_shows(load(tmp_path / "a.dng", min_size=lambda w, h: (80, 80)), ImageOps.exif_transpose(expected))


@pytest.mark.parametrize(
    ("size", "min_size", "colour"),
    [
        ((120, 80), lambda w, h: (81, 81), "red"),
        ((120, 80), None, "red"),
        ((240, 120), lambda w, h: (40, 40), "red"),  # another shape, so boxes on it would be misplaced
        ((237, 158), None, "blue"),
    ],
)
def test_a_preview_is_used_only_where_it_serves(load, encode, size, min_size, colour):
    data = dng(scene("red"), encode(scene("blue", size), "JPEG"))
    assert_shows(load(data, min_size=min_size), scene(colour))


def test_a_preview_that_is_upright_already_is_not_turned(load, encode):
    upright = scene("blue").transpose(Image.Transpose.ROTATE_270)
    assert_shows(load(dng(scene("red"), encode(upright, "JPEG"), orientation=6)), upright)


def test_a_file_with_no_white_balance_keeps_its_colour(load):
    red, green, blue = load(dng(Image.new("RGB", (240, 160), (250, 150, 90)))).image.getpixel((99, 99))
    assert (red, green, blue) == pytest.approx((250, 150, 90), abs=12)


def test_a_damaged_preview_is_passed_over(load, encode):
    assert_shows(load(dng(scene("red"), encode(scene("blue"), "JPEG")[:-300])), scene("red"))


@pytest.mark.parametrize("min_size", [None, lambda w, h: (50, 50)])
def test_the_cameras_crop_is_applied(load, min_size):
    picture = load(dng(scene("red"), crop=(40, 20, 180, 120)), min_size=min_size)
    assert_shows(picture, scene("red").crop((40, 20, 220, 140)))


def test_a_raw_file_is_one_still_under_any_name(load, tmp_path):
    path = tmp_path / "bad\udcff.tif"
    path.write_bytes(dng(scene("red")))
    assert MediaLoader(MediaOptions()).page_count(Media("image", str(path))) is None
    assert_shows(load(path, "video").frames[0], scene("red"))


def test_a_bad_raw_file_is_never_read_as_its_thumbnail(failure):
    data = dng(scene("red"))
    assert [failure(data[:length]).kind for length in (1000, len(data) // 2)] == ["decode"] * 2
    assert failure(b"FUJIFILM" + bytes(5000)).kind in ("decode", "unsupported")
    assert failure(data, memory=10**5).kind == "out_of_memory"


def test_a_plain_tiff_from_a_camera_is_not_developed(load, encode):
    assert (
        load(encode(scene("red"), "TIFF", tiffinfo={271: "Canon"})).image.tobytes() == scene("red").tobytes()
    )
