"""What shows a tower nothing new is not encoded, and all else is."""

from pathlib import Path

import numpy as np
import pytest
from models.families.driving import driving, picture, plain
from PIL import Image, ImageDraw

from vlmbatch.media.decoded import Clip, Picture
from vlmbatch.models.sameness import first_like_frames, with_blanks_alike

PHOTO = Path(__file__).parents[3] / "sample_data" / "coffee.jpg"


def grainy(pixels, seed, deviation=3):
    noise = np.random.default_rng(seed).normal(0, deviation, (*pixels.shape[:2], 1))
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def paper(seed, size=(128, 128), colour=(240, 236, 226)):
    return Image.fromarray(grainy(np.full((*size[::-1], 3), colour), seed))


def scene(brightness=1.0):
    with Image.open(PHOTO) as image:
        return np.asarray(image.convert("RGB").resize((224, 224))) * brightness


@pytest.mark.parametrize(
    "mark",
    [
        lambda pen: pen.point((70, 9), (120, 120, 120)),
        lambda pen: pen.line((0, 60, 127, 60), (200, 196, 186)),
        lambda pen: pen.text((9, 9), "draft", (222, 218, 208), font_size=40),
        lambda pen: pen.rectangle((0, 0, 127, 127), (250, 240, 170)),
    ],
    ids=["a dot", "a faint hairline", "a watermark", "a coloured field"],
)
def test_only_a_tile_without_any_mark_is_blank(mark):
    mark(ImageDraw.Draw(marked := paper(0)))
    tiles = with_blanks_alike([paper(1), marked, paper(2), paper(3)])
    assert tiles[1] is marked and tiles[0] is tiles[2] is tiles[3]
    assert np.abs(np.asarray(tiles[0], int) - (240, 236, 226)).max() <= 1


def test_a_dark_or_blue_expanse_is_no_paper():
    tiles = [paper(1, colour=(20, 20, 20)), paper(2, colour=(110, 160, 230))]
    assert all(one is other for one, other in zip(with_blanks_alike(tiles), tiles, strict=True))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_the_margins_of_a_scan_take_one_tile_unless_it_is_to_be_exact(checkpoint, dtype):
    with driving(checkpoint("smolvlm"), dtype=dtype) as driver:
        size = driver.model.min_size(1000, 1000)
        ImageDraw.Draw(scan := paper(0, size)).rectangle((4, 4, 12, 12), "black")
        tiles = len(driver.model.preprocess(Picture.of(scan, size)).visuals)
        driver.write([Picture.of(scan, size), "?"])
        assert tiles > 4 and driver.engine.encoder.tiles == (3 if dtype == "int8" else tiles)


def test_equal_tiles_are_encoded_once_also_in_float32(checkpoint):
    with driving(checkpoint("smolvlm")) as driver:
        driver.write([plain("green", (200, 200)), "?"])
        assert driver.engine.encoder.tiles == 2


def test_equal_tiles_of_a_mosaic_are_encoded_once_and_keep_their_places(checkpoint, monkeypatch):
    from vlmbatch.models.towers.siglip import Siglip

    counts, see = [], Siglip.__call__
    monkeypatch.setattr(
        Siglip, "__call__", lambda self, tiles: (counts.append(len(tiles)), see(self, tiles))[1]
    )
    with driving(checkpoint("llava_next")) as driver:
        mosaic = driver.model.preprocess(picture(1, 200, 200)).visuals[1]
        tiles = mosaic.pixels["tiles"] = mosaic.pixels["tiles"].copy()
        (distinct,) = driver.runner.encode([mosaic])
        tiles[1] = tiles[0]
        (found,) = driver.runner.encode([mosaic])
    assert counts == [len(tiles), len(tiles) - 1]
    np.testing.assert_allclose(found["tokens"][-3:], distinct["tokens"][-3:], atol=1e-5)


def test_noise_a_shake_and_the_cameras_exposure_are_no_event():
    still = scene(0.6) + 90
    shaken = (still + np.hstack([still[:, :1], still[:, :-1]])) / 2
    frames = [still, still, shaken, still * 0.93]
    assert first_like_frames([grainy(one, seed, 2) for seed, one in enumerate(frames)]) == [0] * 4


@pytest.mark.parametrize("brightness", [1, 0.15], ids=["day", "night"])
def test_a_small_thing_in_one_frame_is_an_event_wherever_it_is(brightness):
    still = scene(brightness)
    for top, left in np.random.default_rng(0).integers(0, 218, (60, 2)):
        seen = still.copy()
        spot = seen[top : top + 6, left : left + 6]
        spot[:] = brightness * (200 if spot.mean() < 128 * brightness else 50)
        assert first_like_frames([one.astype(np.uint8) for one in (still, seen, still)]) == [0, 1, 2]


def test_a_slow_change_adds_up():
    firsts = first_like_frames([scene(0.96**step).astype(np.uint8) for step in range(16)])
    assert firsts[1] == 0 and len(set(firsts)) >= 3


@pytest.mark.parametrize(("dtype", "encoded"), [("int8", 2), ("float32", 4)])
def test_a_dual_encoder_keeps_a_vector_for_each_frame_and_encodes_those_that_differ(
    checkpoint, dtype, encoded
):
    images = [Image.fromarray(grainy(one, seed)) for seed, one in enumerate([scene()] * 3 + [scene()[::-1]])]
    clip = Clip([Picture.of(one, one.size) for one in images], [0, 1, 2, 3], 0, 4, 4, 1)
    with driving(checkpoint("siglip"), dtype=dtype) as driver:
        keys = [visual.key for visual in driver.model.preprocess(clip).visuals]
    assert len(keys) == 4 and len(set(keys)) == encoded and keys[-1] == clip.frames[-1].digest
