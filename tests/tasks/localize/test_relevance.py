import numpy as np
import pytest
from PIL import Image
from tasks.localize.doubles import POINTING_HEADS, Eye, finish, photo, row_of, run, shares

from vlmbatch.options import MediaOptions
from vlmbatch.tasks.localize import Localize
from vlmbatch.tasks.localize.heatmaps import PatchGraph, as_heat, boxes_in
from vlmbatch.tasks.localize.pointing import find_heads
from vlmbatch.tasks.scoring import fill_phrase

THING = (0.52, 0.2, 0.78, 0.45)  # not on the tokens' grid, and within a centre crop


@pytest.fixture(scope="module")
def eye():
    return Eye()


def test_the_heads_that_point_are_found_without_labels(eye):
    pointers = finish(find_heads(eye), eye.complete)
    assert [sorted(heads) for heads in pointers.values()] == [list(POINTING_HEADS)] * 3


def test_heads_are_found_once_for_a_model():
    model = Eye()
    run(Localize(["red"]), model, row_of(photo()))
    before = model.requests
    run(Localize(["blue", "red"]), model, row_of(photo()))
    assert model.requests == before + 1


@pytest.mark.parametrize("size", [(600, 360), (360, 600)])
@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_the_box_follows_the_thing_however_the_image_was_fitted(fit, size):
    thing = (0.52, 0.22, 0.78, 0.47)
    record = run(Localize(["red"]), Eye(fit=fit), row_of(photo(size, red=thing)))
    assert len(record["boxes"]) == 1
    assert shares(record) == pytest.approx(thing, abs=0.06)


def test_several_instances_give_several_boxes_best_first(eye):
    small, large, other = (0.05, 0.1, 0.25, 0.35), (0.6, 0.5, 0.95, 0.9), (0.1, 0.6, 0.35, 0.9)
    record = run(Localize(["blue", "red", "lime"]), eye, row_of(photo(red=[small, large], blue=other)))
    assert [box["label"] for box in record["boxes"]] == ["red", "blue", "red"]
    for index, expected in enumerate([large, other, small]):
        assert shares(record, index) == pytest.approx(expected, abs=0.05)
    scores = [box["score"] for box in record["boxes"]]
    assert 1 >= scores[0] > scores[1] > scores[2] > 0


def test_a_phrase_is_not_changed_by_the_others(eye):
    image = photo(red=THING, blue=(0.1, 0.6, 0.35, 0.9))
    alone, together = (
        run(Localize(asked), eye, row_of(image)) for asked in (["red"], ["lime", "blue", "red"])
    )
    assert alone["boxes"] == [box for box in together["boxes"] if box["label"] == "red"]


@pytest.mark.parametrize("gives_attention", [True, False])
@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (64, 64)])
def test_a_picture_of_one_colour_is_one_large_box(size, gives_attention):
    model = Eye(gives_attention=gives_attention)
    record = run(Localize(["red"]), model, row_of(Image.new("RGB", size, "red")))
    assert shares(record) == pytest.approx([0, 0, 1, 1], abs=0.03)


def test_a_model_without_attention_is_asked_about_crops_only_where_the_thing_is_there():
    model, corner = Eye(gives_attention=False), (0.6, 0.05, 0.95, 0.4)
    assert run(Localize(["blue"]), model, row_of(photo(red=corner)))["boxes"] == []
    assert model.requests == 1
    record = run(Localize(["blue", "red"]), model, row_of(photo(red=corner)))
    assert [box["label"] for box in record["boxes"]] == ["red"]
    assert shares(record) == pytest.approx(corner, abs=0.17)


def test_a_glance_at_part_of_a_thing_spreads_to_all_of_it():
    image = photo((64, 64), red=(0.25, 0.25, 0.75, 0.5))
    patches = np.asarray(image) + np.random.default_rng(0).normal(0, 5, (64, 64, 3))
    seed = np.zeros((8, 8))
    seed[2, 3:5] = 1
    heat = as_heat(PatchGraph(patches, image).spread(seed))
    assert heat.shape == (32, 32)
    assert boxes_in(heat)[0][0] == pytest.approx((0.25, 0.25, 0.75, 0.5), abs=0.07)


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 5, 4), (2, 2, 300)])
def test_spreading_takes_any_grid(shape):
    patches = np.random.default_rng(0).normal(size=shape)
    assert PatchGraph(patches, photo()).spread(np.ones((1, 1))) == pytest.approx(np.ones(shape[:2]))


@pytest.mark.parametrize(
    ("phrase", "text"),
    [("cat", "a cat, cat"), ("The old car", "an old car, old car"), ("a", "an a, a"), ("{x}", "a {x}, {x}")],
)
def test_a_phrase_gets_one_article(phrase, text):
    assert fill_phrase("{a_thing}, {thing}", phrase) == text


@pytest.mark.long
@pytest.mark.real_model
def test_a_real_model_finds_two_things_in_a_collage(smolvlm, pytestconfig):
    places = {"cat": (0.55, 0.08, 0.95, 0.5), "cup": (0.05, 0.52, 0.45, 0.94)}
    collage = Image.new("RGB", (800, 500), "white")
    for file, box in zip(["cat.jpg", "coffee.jpg"], places.values(), strict=True):
        with Image.open(pytestconfig.rootpath / "sample_data" / file) as image:
            collage.paste(image.resize((320, 210)), (round(box[0] * 800), round(box[1] * 500)))
    (outcome,) = smolvlm.run(Localize([*places, "airplane"]), [row_of(collage)], MediaOptions())
    (record,) = outcome.records
    labels = [box["label"] for box in record["boxes"]]
    assert set(labels) == set(places)
    for label, box in places.items():
        assert shares(record, labels.index(label)) == pytest.approx(box, abs=0.15)
