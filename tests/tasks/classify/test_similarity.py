import logging

import numpy as np
import pytest
import tiny
from PIL import Image

from vlmbatch.errors import UsageError
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.embed import Embed


def scores(record):
    return {one["label"]: one["score"] for one in record["scores"]}


@pytest.fixture
def fits(dual, monkeypatch):
    """Sets the logits of the labels, in their alphabetical order."""
    return lambda *logits: monkeypatch.setattr(
        dual.prompter, "match_logits", lambda _: np.array(logits, float)
    )


def test_scores_are_the_softmax_of_the_models_logits(dual, run, row):
    texts = [row(text=text) for name in ("cat", "power tool") for text in (name, f"a photo of a {name}")]
    image, *vectors = (np.array(one["embedding"]) for one in run(dual, Embed(), [row("cat"), *texts]))
    means = np.reshape(vectors, (2, 2, -1)).mean(axis=1)
    weights = np.exp(np.exp(3) * means @ image / np.linalg.norm(means, axis=1))
    (record,) = run(dual, Classify(["Power_tool", "A cat"]), [row("cat")])
    expected = dict(zip(["A cat", "Power_tool"], weights / weights.sum(), strict=True))
    assert scores(record) == pytest.approx(expected, rel=1e-4)
    assert record["label"] == max(expected, key=expected.get)


def test_a_label_scores_as_the_better_of_its_name_and_its_description(dual, run, row):
    (apart,) = run(dual, Classify(["k1", "a pet"], multi_label=True), [row("cat")])
    (joined,) = run(dual, Classify(["k1: a pet"], multi_label=True), [row("cat")])
    assert scores(joined) == {"k1": max(scores(apart).values())}


def test_texts_are_encoded_once_and_no_score_depends_on_other_labels(dual, run, row):
    labels, encoder = [f"thing {number}" for number in range(300)], dual.service.engine.encoder
    task = Classify(labels, multi_label=True)
    (many,) = run(dual, task, [row("cat")])
    before = encoder.tiles
    run(dual, task, [row(Image.effect_noise((40, 40), 60).convert("RGB"))])
    assert encoder.tiles - before == 64 / 1024  # the image's patches, and no token of text
    (one,) = run(dual, Classify(labels[7:8], multi_label=True), [row("cat")])
    assert len(many["scores"]) == 300 and scores(one) == {"thing 7": scores(many)["thing 7"]}


def test_a_later_run_finds_the_labels_vectors_unless_the_model_differs(run, row, tmp_path):
    def classified(dtype="float32"):
        with Session(ModelOptions(str(tmp_path), dtype=dtype, device="cpu")) as session:
            (record,) = run(session, Classify(["cat", "dog"]), [row("cat")])
            return record["score"], session.service.engine.encoder.tiles * 1024 > 64

    tiny.build("siglip", tmp_path)
    score, encodes_text = classified()
    assert encodes_text and classified() == (score, False) and classified("int8")[1]
    tiny.build("siglip", tmp_path, seed=1)
    assert classified()[1]


@pytest.mark.parametrize(("logits", "label"), [((-0.1, -3), "rest"), ((0.1, -3), "cat"), ((4, 9), "dog")])
def test_other_is_the_label_where_none_fits(dual, run, row, fits, logits, label):
    fits(*logits)
    (record,) = run(dual, Classify(["cat", "dog", "Rest"], other="rest"), [row("cat")])
    assert record["label"] == label and scores(record).keys() == {"cat", "dog", "rest"}
    assert sum(scores(record).values()) == pytest.approx(1)


@pytest.mark.parametrize("name", ["other", "None of these", "something_else"])
def test_a_label_that_means_other_is_treated_so_with_a_note(dual, run, row, fits, caplog, name):
    fits(-2)
    with caplog.at_level(logging.INFO, "vlmbatch"):
        (record,) = run(dual, Classify(["cat", name]), [row("cat")])
    assert record["label"] == name and f"{name!r} goes to the rows that no other label fits" in caplog.text


@pytest.mark.parametrize(("logits", "labels"), [((-4, -4), ["rest"]), ((8, 9), ["dog", "cat"])])
def test_other_with_several_labels(dual, run, row, fits, logits, labels):
    fits(*logits)
    (record,) = run(dual, Classify(["cat", "dog"], other="rest", multi_label=True), [row("cat")])
    assert record["labels"] == labels and record["label"] == labels[0] and record["score"] > 0.9


def test_a_generative_model_is_asked_whether_the_best_label_is_there(noise, run, row):
    (plain,), (present,), (record,) = (
        run(noise, Classify(["cat", "dog"], **options), [row("cat")])
        for options in ({}, {"multi_label": True}, {"other": "rest"})
    )
    fits = scores(present)[plain["label"]]
    expected = {name: score * fits for name, score in scores(plain).items()} | {"rest": 1 - fits}
    assert scores(record) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("option", ["prompt", "system", "text_column"])
def test_options_that_need_a_decoder_get_one_or_are_refused(dual, option):
    task = Classify(["a", "b"], **{option: "x"})
    assert task.default_model(on_gpu=False) == "answering"
    with pytest.raises(UsageError, match=r"is a dual encoder, and classify .* needs a vision-language model"):
        task.fields(dual.prompter)


def test_the_default_is_a_dual_encoder():
    assert Classify(["a", "b"], multi_label=True).default_model(on_gpu=True) == "dual_encoder"
    assert Classify(["a", "b"], embeddings=True).default_model(on_gpu=False) == "dual_encoder"


@pytest.fixture(scope="module")
def siglip():
    with Session(ModelOptions("google/siglip2-base-patch16-224", device="cpu")) as session:
        yield session


@pytest.mark.real_model
def test_the_default_model_is_right_on_the_samples_and_refuses_what_fits_no_label(siglip, run, row):
    truth = {"astronaut": "person", "photographer": "person", "brick_wall": "wall", "galaxies": "galaxy"}
    truth |= {name: name for name in ("cat", "coffee", "horse", "rocket")}
    rows = list(map(row, truth))
    assert [one["label"] for one in run(siglip, Classify(set(truth.values())), rows)] == [*truth.values()]
    found = run(siglip, Classify(["Katze", "Kaffee"], other="rest"), rows)
    assert [one["label"] for one in found] == [*["rest"] * 4, "Katze", "Kaffee", "rest", "rest"]


@pytest.mark.real_model
@pytest.mark.parametrize(
    "labels", ["animal,vehicle,drink", "Tiere,Fahrzeuge,Getränke", "mammal,transportation,beverage"]
)
def test_broad_labels_take_their_photos_and_no_others(siglip, run, row, labels):
    animal, _, drink = labels.split(",")
    truth = {"cat": animal, "horse": animal, "coffee": drink, "brick_wall": "none", "galaxies": "none"}
    found = run(siglip, Classify(labels, other="none"), list(map(row, truth)))
    assert [one["label"] for one in found] == list(truth.values())
