import numpy as np
import pytest
import tiny
from PIL import Image
from tasks.localize.doubles import corners, photo

from vlmbatch.errors import UsageError
from vlmbatch.options import ModelOptions
from vlmbatch.rows import Media
from vlmbatch.run.session import Session
from vlmbatch.tasks.localize import Localize

# Each is a box's centre and sides, and its score.
PREDICTIONS = [
    ((0.25, 0.25, 0.3, 0.3), 0.5),
    ((0.26, 0.25, 0.3, 0.3), 0.6),
    ((0.9, 0.25, 0.4, 0.1), 0.3),
    ((0.5, 0.4, 0.1, 0.1), 0.1),
    ((0.5, 0.9, 0.1, 0.1), 0.01),
]


@pytest.fixture(scope="module", params=tiny.DETECTORS)
def detector(request, tmp_path_factory):
    folder = tiny.build(request.param, tmp_path_factory.mktemp("tiny"))
    with Session(ModelOptions(str(folder), dtype="float32", device="cpu")) as session:
        yield session


@pytest.fixture
def scripted(detector, monkeypatch):
    model, boxes = detector.prompter, detector.prompter.boxes
    predicted, scores = map(np.array, zip(*PREDICTIONS, strict=True))
    monkeypatch.setattr(model, "boxes", lambda _, size: boxes({"boxes": predicted}, size))
    monkeypatch.setattr(model, "scores", lambda *_: scores)
    return detector


def test_every_instance_gets_one_box_in_the_originals_pixels(scripted, run, row):
    (record,) = run(scripted, Localize(["cat"]), [row(photo((200, 100)))])
    height = 200 if scripted.prompter.model_type == "owlv2" else 100  # it pads the image to a square
    assert [box["score"] for box in record["boxes"]] == [0.6, 0.3]
    expected = [[22, 0.1 * height, 82, 0.4 * height], [140, 0.2 * height, 200, 0.3 * height]]
    np.testing.assert_allclose(list(map(corners, record["boxes"])), expected)
    assert "raw" not in record and (record["width"], record["height"]) == (200, 100)


@pytest.mark.parametrize(("min_score", "scores"), [(0.05, [0.6, 0.3, 0.1]), (0.4, [0.6]), (0.7, [])])
def test_min_score_is_a_plain_threshold(scripted, run, row, min_score, scores):
    (record,) = run(scripted, Localize(["cat"], min_score=min_score), [row(photo((200, 100)))])
    assert [box["score"] for box in record["boxes"]] == scores


def test_drawings_and_heatmaps_show_the_boxes(scripted, run, row, tmp_path):
    run(scripted, Localize(["cat"], draw=tmp_path, heatmaps=tmp_path), [row(Image.new("RGB", (400, 400)))])
    (boxes,), (heat,) = (
        [Image.open(one) for one in tmp_path.glob(f"*.{kind}.jpg")] for kind in ("boxes", "heat")
    )
    assert boxes.getpixel((44, 100))[0] > 150 > 30 > boxes.getpixel((100, 100))[0]
    assert heat.getpixel((100, 100))[1] > 100 > 30 > heat.getpixel((100, 300))[1]


def test_boxes_depend_on_their_phrase_alone_and_stay_inside(detector, run, row):
    rows = [row("cat", query=["cat"]), row("cat", query=["a dog", "cat"]), row(photo((30, 300)), query="cat")]
    alone, both, tall = run(detector, Localize(min_score=0), rows)
    assert alone["boxes"] and alone["boxes"] == [box for box in both["boxes"] if box["label"] == "cat"]
    assert all(0 <= x1 < x2 <= 30 and 0 <= y1 < y2 <= 300 for x1, y1, x2, y2 in map(corners, tall["boxes"]))


def test_phrases_are_encoded_once(detector, run, row):
    task, encoder = Localize(["cup", "the word"]), detector.service.engine.encoder
    run(detector, task, [row("cat")])
    encoder.forget()
    before = encoder.tiles
    run(detector, task, [row("cat")])
    assert encoder.tiles - before == 64 / 1024


def test_forgetting_old_phrases_changes_no_box(detector, run, row, monkeypatch):
    rows = [row("cat", query=["cat", f"word {number % 4}"]) for number in range(8)]
    before = run(detector, Localize(min_score=0), rows)
    monkeypatch.setattr("vlmbatch.tasks.localize.detector._REMEMBERED_PHRASES", 0)
    assert run(detector, Localize(min_score=0), rows) == before


def test_a_phrase_that_the_detector_would_cut_is_refused(detector, run, row):
    long = "the word " * 20
    with pytest.raises(UsageError, match="cannot read all of the phrase 'the word the"):
        run(detector, Localize(["cup", long]), [row("cat")])
    for task in (Localize(), Localize(["{query}"])):
        records = run(detector, task, [row("cat", query=long), row("cat", query="cup")])
        assert [record["error_kind"] for record in records] == ["too_large", None]


def test_a_video_gives_boxes_for_each_frame(scripted, run, row, tmp_path):
    photo((60, 40)).save(tmp_path / "a.gif", append_images=[photo((60, 40), blue=(0, 0, 1, 1))], duration=500)
    clip = row(Media("video", str(tmp_path / "a.gif")))
    (record,) = run(scripted, Localize(["cat"], min_score=0.4), [clip], frames=2)
    assert [box["time"] for box in record["boxes"]] == [0, 0.5]


@pytest.mark.parametrize(
    ("options", "on_cpu", "on_gpu"),
    [
        ({}, "detector", "generative"),
        ({"heatmaps": "maps"}, "detector", "generative"),
        ({"method": "detector"}, "detector", "detector"),
        ({"min_score": 0.2}, "detector", "detector"),
        *(({"method": method}, "generative", "generative") for method in ("native", "relevance")),
        ({"embeddings": True}, "detector", "generative"),
    ],
)
def test_the_default_model(options, on_cpu, on_gpu):
    task = Localize(["cat"], **options)
    assert (task.default_model(on_gpu=False), task.default_model(on_gpu=True)) == (on_cpu, on_gpu)


def test_a_model_that_cannot_follow_the_method_is_refused(detector, noise, dual):
    for session, method in [
        (detector, "native"),
        (detector, "relevance"),
        (noise, "detector"),
        (dual, "auto"),
    ]:
        with pytest.raises(UsageError, match="localize with these options needs a"):
            Localize(["cat"], method).fields(session.prompter)


@pytest.mark.real_model
def test_the_default_detector_boxes_what_is_there_and_nothing_else(run, row):
    with Session(ModelOptions("google/owlvit-base-patch32", device="cpu")) as session:
        (record,) = run(session, Localize(["cup", "spoon", "giraffe"]), [row("coffee")])
    first = {box["label"]: corners(box) for box in reversed(record["boxes"])}
    assert first.keys() == {"cup", "spoon"}
    found, cup = np.reshape(first["cup"], (2, 2)), np.array([[128, 14], [307, 231]])  # with its handle
    shared = np.prod(np.minimum(found[1], cup[1]) - np.maximum(found[0], cup[0]))
    assert shared / (np.prod(found[1] - found[0]) + np.prod(cup[1] - cup[0]) - shared) > 0.6
