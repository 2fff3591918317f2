"""Every task, and every kind of row, on every family."""

import io
import math
import wave

import numpy as np
import pytest
from models.families.driving import clip, driving, picture, tone

import vlmbatch
from vlmbatch.errors import RowError
from vlmbatch.models import loading

NAMES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "paligemma2", "llava", "llava_next")
NAMES += ("gemma4_moe",)
SLIVERS = ((1, 1), (1, 10_000), (332, 27))


def silence():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))
    return file.getvalue()


@pytest.mark.parametrize("name", NAMES)
def test_every_task_runs(checkpoint, name):
    images = [picture(1, 60, 40).image, *(picture(2, *size).image for size in SLIVERS)]
    with vlmbatch.Model(checkpoint(name), dtype="float32", detail="high", device="cpu", workers=0) as model:
        rows = [*images, {"images": images[:2]}, {"image": images[0], "audio": silence()}]
        *captions, heard = model.caption(rows, max_tokens=3)
        (label,) = model.classify(images[:1], ["cat", "dog"])
        (vector,) = model.embed(images[:1])
        (boxes,) = model.localize(images[:1], ["cat"], method="relevance")
    assert [row.error for row in (*captions, label, vector, boxes)] == [None] * 8
    assert heard.error_kind == "unsupported" and "does not accept audio" in heard.error
    assert sum(label.scores.values()) == pytest.approx(1, abs=1e-4)
    assert len(vector.embedding) == (64 if name == "gemma4_moe" else 32) and (boxes.width, boxes.height) == (
        60,
        40,
    )


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4_moe", "paligemma", "llava", "joycaption"])
def test_text_that_spells_a_placeholder_stays_text(checkpoint, name):
    with driving(checkpoint(name)) as driver:
        family = driver.model
        text = f"Is {family.placeholder} or {family.fillers[-1]} a tag?"
        prompt = driver.prompt([picture(1, 40, 30), text])
        assert text in driver.model.vocabulary.decode(prompt.tokens.tolist())


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma4_small"])
def test_embeddings_compare_with_those_that_the_general_path_has_stored(checkpoint, monkeypatch, name):
    rows = [picture(1, 64, 40).image, *[{"audio": silence()}] * (name == "gemma4_small")]

    def vectors():
        with vlmbatch.Model(checkpoint(name), dtype="float32", device="cpu", workers=0) as model:
            return [row.embedding for row in model.embed(rows)]

    batched = vectors()
    monkeypatch.setattr(loading, "family_of", lambda _: None)
    np.testing.assert_allclose(batched, vectors(), atol=1e-3)


@pytest.mark.parametrize("is_batched", [True, False])
def test_a_sound_that_would_be_cut_is_refused(checkpoint, monkeypatch, is_batched):
    if not is_batched:
        monkeypatch.setattr(loading, "family_of", lambda _: None)
    with driving(checkpoint("gemma4_small")) as driver:
        assert len(driver.prompt([tone(440, 30 * 16_000), "What?"]).tokens) > 750
        with pytest.raises(RowError, match=r"The sound lasts 30\.5 s") as caught:
            driver.prompt([tone(440, 488_000), "What?"])
    assert caught.value.kind == "too_large"


def test_a_sound_of_one_sample_has_a_token(checkpoint):
    with driving(checkpoint("gemma4_small")) as driver:
        driver.write_plainly()
        assert len(driver.prompt([tone(440, 1), "What?"]).places[0]) == 1
        assert len(driver.write([tone(440, 1), "What?"]).tokens) == 4


def test_layers_that_share_keys_run_only_on_the_tokens_that_are_read(checkpoint):
    with driving(checkpoint("gemma4_small")) as driver:
        counts, layers = [], driver.runner._decoder.layers
        layers[:] = [lambda x, step, own=own: (counts.append(len(x)), own(x, step))[1] for own in layers]
        length = len(driver.prompt(["What?"]).tokens)
        driver.write(["What?"], 1)
    assert counts == [length] * 3 + [1] * 2


def test_detail_bounds_the_pixels_of_qwen(checkpoint):
    with driving(checkpoint("qwen3_vl"), detail="low") as driver:
        model = driver.model
        model.processor.image_processor.max_pixels = model.processor.video_processor.max_pixels = 4096**2
        for detail, most in (("low", 512**2), ("medium", 1024**2), ("high", 3000 * 2000)):
            width, height = model.min_size(3000, 2000, detail)
            assert 0.95 * most < width * height <= most and width / height == pytest.approx(1.5, 0.02)
        assert model.min_size(320, 240, "medium") == (320, 240)
        assert math.prod(model.min_size(1, 100_000, "low")) <= 512**2
        assert math.prod(model.preprocess(clip([0.0, 1.0], 0, 2, (1280, 720))).seen_size) <= 512**2


def test_repeated_frames_are_encoded_once(checkpoint):
    still = clip([0.0, 1.0, 2.0, 3.0, 4.0, 5.0], 0, 6)
    still.frames[:] = still.frames[:1] * 6
    with driving(checkpoint("qwen2_5_vl")) as driver:
        driver.write([still, "What?"])
        assert driver.engine.encoder.tiles == driver.model.preprocess(still).visuals[0].tiles


@pytest.mark.parametrize(
    ("name", "content"), [("llava", (-0.5, 0, 1.5, 1)), ("llava_padded", (0, 0.25, 1, 0.75))]
)
def test_a_cropped_or_padded_tile_says_where_the_image_lies(checkpoint, name, content):
    with driving(checkpoint(name)) as driver:
        assert driver.model.preprocess(picture(1, 80, 40)).content == content
