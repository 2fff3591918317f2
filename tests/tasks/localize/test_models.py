"""Localize with each family's real resizing and prompts, on tiny checkpoints."""

import functools
import json
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
from models.general.driving import noise, open_session
from PIL import Image
from tasks.localize.doubles import RECTANGLE, photo, row_of, run, shares

from vlmbatch.engine.requests import Completion, Text
from vlmbatch.options import MediaOptions
from vlmbatch.tasks.localize import Localize, relevance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: tiny.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def session(folder):
    with ExitStack() as stack:
        yield functools.cache(
            lambda name, batched: stack.enter_context(open_session(folder(name), batched=batched))
        )


@pytest.mark.parametrize("size", [(1080, 1920), (1200, 500), (30, 21)])
@pytest.mark.parametrize("batched", [True, False])
def test_a_box_in_pixels_of_the_processors_own_size_comes_back_in_the_sources(session, folder, batched, size):
    from mlx_vlm.models.qwen2_5_vl.processing_qwen2_5_vl import Qwen2_5_VLProcessor

    images = Qwen2_5_VLProcessor.from_pretrained(folder("qwen2_5_vl")).image_processor
    seen = np.array(images(images=[photo(size)])["image_grid_thw"])[0, :0:-1] * images.patch_size
    assert tuple(seen) != size
    answer = json.dumps([{"bbox_2d": (np.tile(seen, 2) * RECTANGLE).tolist(), "label": "red"}])
    model, completion = (
        session("qwen2_5_vl", batched).prompter,
        Completion([Text(answer, "stop", 1)], []),
    )
    record = run(Localize(["red"]), model, row_of(photo(size)), lambda _: completion)
    assert (record["width"], record["height"]) == size
    assert shares(record) == pytest.approx(RECTANGLE, abs=0.001)


@pytest.mark.parametrize(
    ("name", "batched"),
    [
        *((name, True) for name in ("qwen3_5", "gemma3", "paligemma", "llava_padded", "llava_next")),
        ("qwen2_5_vl", False),
    ],
)
def test_every_kind_of_model_gives_relevance_maps(session, name, batched, tmp_path, monkeypatch):
    monkeypatch.setattr(relevance, "_MIN_PRESENCE", -1)  # random weights see nothing
    task, image = Localize(["cat"], "relevance", heatmaps=tmp_path), noise(0, (160, 64))
    (outcome,) = session(name, batched).run(task, [row_of(image)], MediaOptions())
    (record,) = outcome.records
    assert record["error"] is None
    x1, y1, x2, y2 = shares(record)
    assert 0 <= x1 < x2 <= 1 and 0 <= y1 < y2 <= 1
    (file,) = tmp_path.iterdir()
    with Image.open(file) as heatmap:
        assert heatmap.size == image.size
