"""Whole tasks on the general path."""

import mlx.core as mx
import mlx_vlm
import numpy as np
import pytest
from models.general.driving import noise, open_session

from vlmbatch.errors import UsageError
from vlmbatch.options import MediaOptions
from vlmbatch.rows import Media, Row
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.embed import Embed

BRIEF = {"max_tokens": 3, "logprobs": True}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("photos") / "photo.png" for _ in range(2)]
    for seed, path in enumerate(paths):
        noise(seed).save(path)
    return [Row(str(path), str(path), (Media("image", str(path)),)) for path in paths]


def run(session, task, rows):
    records = [outcome.records[0] for outcome in session.run(task, rows, MediaOptions())]
    assert [record["error"] for record in records] == [None] * len(rows)
    return records


@pytest.mark.parametrize("name", ["florence2", "qwen3_vl_moe"])
def test_captions_do_not_depend_on_the_order_of_the_rows(general, rows, name):
    session, task = general(name), Caption(**BRIEF, embeddings=True)
    first, second = run(session, task, rows)
    assert [second, first] == run(session, task, rows[::-1])
    assert first["logprobs"] != second["logprobs"] and first["embedding"] != second["embedding"]
    assert "not batched" in session.notes[0]


@pytest.mark.parametrize("name", ["florence2", "paligemma"])
def test_a_model_of_fixed_tasks_refuses_a_style_that_it_has_no_task_for(general, rows, name):
    with pytest.raises(UsageError, match=r"has none for .*tags.*Its styles are short, detailed"):
        run(general(name), Caption(style="tags"), rows)


@pytest.mark.parametrize("name", ["florence2", "mllama"])
def test_classify(general, rows, name):
    labels = ["cat", "cat toy", "dog"]
    (forward,), (backward,) = (run(general(name), Classify(one), rows[:1]) for one in (labels, labels[::-1]))
    assert forward["label"] == backward["label"] and forward["label"] in labels
    assert sum(one["score"] for one in forward["scores"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["florence2", pytest.param("mllama", marks=pytest.mark.long)])
def test_a_schema_holds(general, rows, name):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (record,) = run(general(name), Ask(["Is it?"], schema | {"additionalProperties": False}), rows[:1])
    assert record["data"] in ({"ok": True}, {"ok": False})


def test_a_rows_questions_and_embedding_share_one_look(checkpoint, rows, monkeypatch):
    from mlx_vlm.models.florence2.vision import VisionModel

    looks, look, questions = [], VisionModel.__call__, ["One?", "Two?", "Three?"]
    monkeypatch.setattr(VisionModel, "__call__", lambda *given: looks.append(1) or look(*given))
    with open_session(checkpoint("florence2"), batch_size=1) as session:
        together = run(session, Ask(questions, **BRIEF, embeddings=True), rows)
        assert len(looks) == len(rows)
        (alone,) = run(session, Ask(questions[2:], **BRIEF), rows[:1])
    assert together[0]["logprobs"][-3:] == alone["logprobs"]


def unit(vector):
    return np.array(vector / mx.linalg.norm(vector))


@pytest.mark.usefixtures("uncompiled")
def test_the_embedding_is_the_mean_of_the_images_tokens(general, checkpoint, rows):
    model, processor = mlx_vlm.load(str(checkpoint("florence2")))
    pixels = mx.array(processor.image_processor(noise(0), return_tensors="np")["pixel_values"])
    (record,) = run(general("florence2"), Embed(), rows[:1])
    np.testing.assert_allclose(
        record["embedding"], unit(model._encode_image(pixels)[0].mean(axis=0)), atol=1e-5
    )


@pytest.mark.usefixtures("uncompiled")
def test_embeddings_of_the_language_model(general, checkpoint):
    model, _ = mlx_vlm.load(str(checkpoint("mllama")))
    session, row = general("mllama"), Row("text", "", (), cells={"text": "Some words"})
    states = model.language_model.model(mx.array(session.prompter.prompt(["Some words"]).tokens)[None])[0]
    for pool, wanted in (("mean", states.mean(axis=0)), ("last", states[-1])):
        (record,) = run(session, Embed(pool, prompt=""), [row])
        np.testing.assert_allclose(record["embedding"], unit(wanted), atol=1e-5)
