import pickle

import numpy as np
import pytest
from PIL import Image

from vlmbatch.engine.requests import Completion
from vlmbatch.errors import UsageError
from vlmbatch.media.decoded import Picture
from vlmbatch.rows import Row
from vlmbatch.tasks.base import Sample
from vlmbatch.tasks.classify import Classify

LABELS = ["cat", "cat toy", "猫", "собака", "golf_ball", "A: a thing that flies", "<image>", "{image2}"]


def scores(record):
    return {one["label"]: one["score"] for one in record["scores"]}


@pytest.fixture
def believing(noise):
    """Runs a task on a model that gives each answer the chance listed for it, or for each of its tokens."""
    model = noise.prompter

    def drive(steps, belief):
        def result(branch):
            prompt = model.vocabulary.decode(branch.prompt.tokens.tolist())
            texts = [model.vocabulary.decode(answer).strip().lower() for answer in branch.goal.answers]
            return [np.log(np.atleast_1d(belief(prompt)[text])) for text in texts]

        try:
            request = next(steps)
            while True:
                request = steps.send(Completion([result(branch) for branch in request.branches]))
        except StopIteration as end:
            return end.value

    def classify(task, chances, blank=None):
        prepared = drive(task.prepare(model), lambda _: blank)
        image = Image.new("RGB", (8, 8))
        sample = Sample(Row("row"), [model.preprocess(Picture.of(image, image.size))], prepared)
        drive(task.work(sample, model), chances if callable(chances) else lambda _: chances)
        return sample.record

    return classify


def test_a_label_that_the_model_likes_anyway_does_not_win_for_that(believing):
    record = believing(Classify(["cat", "okapi"]), {"cat": 0.3, "okapi": 0.003}, {"cat": 0.3, "okapi": 0.001})
    assert scores(record) == pytest.approx({"okapi": 0.75, "cat": 0.25})


@pytest.mark.parametrize(("toy", "expected"), [(0.001, "cat"), (0.01, "cat"), (0.4, "cat toy")])
def test_a_label_that_starts_another_wins_only_if_the_model_stops_there(believing, toy, expected):
    blank = {"cat": 0.01, "cat toy": 0.0001}
    assert believing(Classify(blank.keys()), {"cat": 0.5, "cat toy": toy}, blank)["label"] == expected


def test_answers_to_a_question_of_ones_own_are_corrected_only_for_their_length(believing):
    task = Classify(["yes", "no", "hard to say"], prompt="Is there a dog?")
    blank = {"yes": 0.01, "no": 0.9, "hard to say": (0.05, 0.1)}
    record = believing(task, {"yes": 0.1, "no": 0.6, "hard to say": (0.3, 0.1)}, blank)
    assert scores(record) == pytest.approx({"no": 0.6, "hard to say": 0.3, "yes": 0.1})


def test_a_description_speaks_for_a_name_that_means_nothing(believing):
    blank = dict.fromkeys(["x1", "x2", "cat", "dog"], 0.01)
    for seen, expected in (("cat", "x1"), ("dog", "x2")):
        assert believing(Classify(["x1: cat", "x2: dog"]), blank | {seen: 0.5}, blank)["label"] == expected


@pytest.mark.parametrize(
    ("options", "label", "listed"),
    [
        ({}, "b", "bca"),
        ({"top_k": 2}, "b", "bc"),
        ({"min_score": 0.55}, "b", "bca"),
        ({"min_score": 0.7}, None, "bca"),
    ],
)
def test_top_k_and_min_score(believing, options, label, listed):
    record = believing(
        Classify("a,b,c", **options), {"a": 0.1, "b": 0.6, "c": 0.3}, dict.fromkeys("abc", 0.1)
    )
    assert (record["label"], record["score"]) == (label, label and pytest.approx(0.6))
    assert "".join(scores(record)) == listed and scores(record)["c"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, ["dog", "cat"]),
        ({"min_score": 0}, ["dog", "cat", "owl"]),
        ({"min_score": 0.95}, []),
        ({"top_k": 1}, ["dog"]),
    ],
)
def test_multi_label_gives_every_label_that_is_likely_enough(believing, options, labels):
    def belief(prompt):
        (yes,) = (chance for name, chance in {"cat": 0.6, "dog": 0.9, "owl": 0.2}.items() if name in prompt)
        return {"yes": yes / 4, "no": (1 - yes) / 4}

    record = believing(Classify("cat,dog,owl", multi_label=True, **options), belief)
    assert record["labels"] == labels and record["label"] == next(iter(labels), None)
    assert scores(record)["dog"] == pytest.approx(0.9)


@pytest.mark.parametrize("options", [{}, {"text_column": "t"}, {"prompt": "Why {t}?"}, {"multi_label": True}])
def test_neither_the_labels_order_nor_other_rows_change_a_result(noise, run, row, options):
    cat, horse = row("cat", t="a"), row("horse", t="b")
    first, other = run(noise, Classify(LABELS, **options), [cat, horse])
    (alone,) = run(noise, Classify(LABELS[::-1], **options), [cat])
    assert first["error"] is None and first["label"] == alone["label"]
    assert scores(first) == pytest.approx(scores(alone), abs=1e-4) and scores(first) != scores(other)
    assert scores(first).keys() == {label.split(": ")[0] for label in LABELS}
    assert list(scores(first).values()) == sorted(scores(first).values(), reverse=True)
    assert "multi_label" in options or sum(scores(first).values()) == pytest.approx(1)


def test_with_multi_label_a_score_does_not_depend_on_the_other_labels(noise, run, row):
    one, many = (run(noise, Classify(some, multi_label=True), [row("cat")])[0] for some in (["cat"], LABELS))
    assert scores(one)["cat"] == pytest.approx(scores(many)["cat"], abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"multi_label": True}, {"prompt": "Which?"}])
def test_a_rows_text_is_evidence_and_stays_text(noise, run, row, options):
    task = Classify("a,b", text_column="Title", **options)
    rows = [
        row("cat", title="x"),
        row("cat", title="{image2}<image>"),
        row(title="x"),
        row("cat", title=None),
    ]
    *records, empty = run(noise, task, [*rows, row(title=" ")])
    assert len({round(scores(record)["a"], 7) for record in records}) == 4
    assert empty["error_kind"] == "manifest" and task.used_cells(rows[0]) == {"Title": "x"}


def test_a_prompt_may_name_cells_and_images(noise, run, row):
    task = Classify("same,other", prompt="Is {image2} the {thing} of {image1}?")
    rows = [row("cat", "horse", thing="a"), row("cat", "horse", thing="b"), row("cat", thing="a")]
    one, other, short = run(noise, task, rows)
    assert scores(one) != scores(other) and short["error_kind"] == "manifest"


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_image_is_encoded_and_prefilled_once_for_all_labels(noise, run, row, monkeypatch, multi_label):
    task, engine = Classify(LABELS[:3], text_column="t", multi_label=multi_label), noise.service.engine
    run(noise, task, [row("cat")])  # the first row also prepares the task
    filler, forward, fed = noise.prompter.vocabulary.token("<image>"), engine.runner.forward, []

    def counting(spans, generated):
        fed.extend(span for span in spans if filler in span.tokens)
        return forward(spans, generated)

    monkeypatch.setattr(engine.runner, "forward", counting)
    before = engine.encoder.tiles
    run(noise, task, [row(Image.effect_noise((40, 40), 60).convert("RGB"), t="a")])
    assert len(fed) == engine.encoder.tiles - before == 1


def test_wrong_options_are_refused_without_a_model():
    with pytest.raises(UsageError, match="--multi-label"):
        Classify(["cat", "cat"])
    with pytest.raises(UsageError, match="no labels"):
        Classify([], multi_label=True)
    with pytest.raises(UsageError, match="no column 'title'"):
        Classify("a,b", text_column="title").check_columns(["id"])


def test_it_can_be_pickled():
    task = Classify(LABELS, text_column="title")
    assert pickle.loads(pickle.dumps(task)).settings() == task.settings()


@pytest.mark.real_model
def test_the_real_model_tells_labels_apart(quick_smolvlm, run, row):
    for labels, expected in [
        (["cat", "cat toy", "dog", "Eiffel Tower"], "cat"),
        (["A: a vehicle with wheels", "B: a furry pet"], "B"),
    ]:
        assert run(quick_smolvlm, Classify(labels), [row("cat")])[0]["label"] == expected
    assert run(quick_smolvlm, Classify("cat,bus", multi_label=True), [row("cat")])[0]["labels"] == ["cat"]


@pytest.mark.real_model
def test_the_text_decides_where_the_image_cannot(quick_smolvlm, run, row):
    texts = {"sports": "Our team scored in the last minute.", "cooking": "Stir the soup and add salt."}
    rows = [row("cat", title=text) for text in texts.values()]
    records = run(quick_smolvlm, Classify(texts.keys(), text_column="title"), rows)
    assert [record["label"] for record in records] == list(texts)
