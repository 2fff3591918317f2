import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from tasks.localize.doubles import RECTANGLE, Eye, corners, photo, row_of, run, shares

from vlmbatch.engine.requests import Text
from vlmbatch.errors import UsageError
from vlmbatch.tasks.localize import Localize


def scaled(box, scale, order=(0, 1, 2, 3)):
    return [min(round(box[index] * scale), 1023) for index in order]


def fenced(key, numbers):
    return f"```json\n{json.dumps([{key: numbers, 'label': 'red'}], indent=1)}\n```"


Y_FIRST = (1, 0, 3, 2)
QWEN3 = (
    'Locate every object that matches the description "red" in the image. '
    "Report bbox coordinates in JSON format.",
    lambda box, _: fenced("bbox_2d", scaled(box, 1000)),
)
# What each family is asked, and how it writes a box that it sees.
FAMILIES = {
    "qwen2_vl": (
        "Find <|object_ref_start|>red<|object_ref_end|>",
        lambda box, _: "<|box_start|>({},{}),({},{})<|box_end|>".format(*scaled(box, 1000)),
    ),
    "qwen2_5_vl": (
        "Locate red in this image and output the bbox coordinates in JSON format.",
        lambda box, size: fenced("bbox_2d", np.multiply(box, size * 2).round().astype(int).tolist()),
    ),
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3,
    "qwen3_5": QWEN3,
    "paligemma": (
        "detect red",
        lambda box, _: "".join(f"<loc{bin:04}>" for bin in scaled(box, 1024, Y_FIRST)) + " red",
    ),
    "florence2": (
        "<OPEN_VOCABULARY_DETECTION>red",
        lambda box, _: "<s>red" + "".join(f"<loc_{bin}>" for bin in scaled(box, 1000)),
    ),
    "internvl_chat": (
        "Please provide the bounding box coordinate of the region this sentence describes: <ref>red</ref>",
        lambda box, _: f"red[{scaled(box, 1000)}]",
    ),
    "glm4v_moe": (
        "Help me to locate red in the image and give me its bounding boxes.",
        lambda box, _: (
            f"<think>Is it [1, 2, 30, 40]?</think><|begin_of_box|>[{scaled(box, 1000)}]<|end_of_box|>"
        ),
    ),
    "deepseek_vl_v2": (
        "<|ref|>red<|/ref|>.",
        lambda box, _: f"<|ref|>red<|/ref|><|det|>[{scaled(box, 999)}]<|/det|>",
    ),
    "gemma4": (
        'Detect every "red" in the image. Give the bounding boxes as a JSON list with "box_2d" and "label".',
        lambda box, _: fenced("box_2d", scaled(box, 1000, Y_FIRST)),
    ),
}
SHAPES = {"wide": (1200, 500), "tall": (1080, 1920), "rotated": (600, 900)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, size in SHAPES.items():
        image, exif = photo(size), Image.Exif()
        if name == "rotated":
            image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(folder / f"{name}.jpg", quality=95, exif=exif)
    return {name: folder / f"{name}.jpg" for name in SHAPES}


def answered(text, model_type="qwen3_vl", phrases=("red",), reason="stop", **options):
    model = Eye(model_type, lambda *_: Text(text, reason, 1, ["A"], [-1.0]))
    return run(Localize(phrases, **options), model, row_of(photo((1000, 500))))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_known_box_survives_the_round_trip(family, shape, files):
    question, write = FAMILIES[family]
    model = Eye(family, write, fit="cap" if family.startswith("qwen") else "stretch")
    record = run(Localize(["red"]), model, row_of(files[shape]))
    assert model.asked == [question]
    assert (record["width"], record["height"]) == SHAPES[shape]
    assert [(box["label"], box["score"], box["time"]) for box in record["boxes"]] == [("red", None, None)]
    assert shares(record) == pytest.approx(RECTANGLE, abs=0.01)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "paligemma"])
def test_padding_is_undone(family, shape, files):
    record = run(Localize(["red"]), Eye(family, FAMILIES[family][1], fit="pad"), row_of(files[shape]))
    assert shares(record) == pytest.approx(RECTANGLE, abs=0.01)


@pytest.mark.parametrize(
    ("model_type", "text", "expected"),
    [
        ("qwen3_vl", "[[-20, 100, 1300, 2000]]", [[0, 50, 1000, 500]]),
        ("qwen3_vl", '{"bbox_2d": [300, 400, 100, 200]}', [[100, 100, 300, 200]]),
        ("qwen3_vl", '[{"bbox_2d": ["100", "200", "300.5", "400"]}]', [[100, 100, 300.5, 200]]),
        ("qwen3_vl", '[{"label": "[1, 2, 3, 4]", "bbox_2d": [0, 0, 10, 10]}]', [[0, 0, 10, 5]]),
        ("qwen3_vl", "[[5, 5, 5, 90], [1100, 0, 1200, 10]]", []),
        ("qwen3_vl", "[0, 0, 1, 1]", [[0, 0, 1, 0.5]]),
        ("qwen3_5", "Maybe [0, 0, 9, 9].\n</think>\n[0, 0, 10, 10]", [[0, 0, 10, 5]]),
        ("qwen2_vl", '[{"bbox_2d": [0, 0, 10, 10]}] (20,20),(40,40)', [[0, 0, 10, 5], [20, 10, 40, 20]]),
        ("internvl_chat", "<box>[[0.1, 0.2, 0.3, 0.4]]</box>", [[100, 100, 300, 200]]),
        ("glm4v", "<|begin_of_box|>(0,0,10,10)<|end_of_box|>, not <1,1,5,5>", [[0, 0, 10, 5]]),
        ("florence2", "red" + "<loc_0><loc_0><loc_10><loc_10>" + "<loc_20><loc_20><loc_40><loc_40>",
         [[0, 0, 10, 5], [20, 10, 40, 20]]),
        ("florence2", "red<poly><loc_50><loc_20><loc_90><loc_40><loc_10><loc_80></poly>", [[10, 10, 90, 40]]),
        ("paligemma", "<loc0000><loc0000><loc0512><loc0256> red ; <loc0512><loc0256><loc0768><loc0512> red",
         [[0, 0, 250, 250], [250, 250, 500, 375]]),
    ],
)  # fmt: skip
def test_answers_as_models_write_them(model_type, text, expected):
    record = answered(text, model_type)
    assert [corners(box) for box in record["boxes"]] == expected
    assert (record["error"], record["raw"]) == (None, text)


@pytest.mark.parametrize(
    "text",
    ["", "[]", "```json\n[]\n```", "None", "There are none.", "I don't see a red one.", "<s>red</s>",
     '[{"bbox_2d": [], "label": "red"}]', "<|ref|>red<|/ref|><|det|>[]<|/det|>"],
)  # fmt: skip
def test_an_absent_thing_is_an_empty_list(text):
    record = answered(text)
    assert (record["boxes"], record["error"]) == ([], None)


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("qwen3_vl", "It is on the left."),
        ("qwen3_vl", '[{"bbox_2d": [1, 2, 3], "note": "not sure"}]'),
        ("qwen3_vl", "[1, 2, 3, 4, 5]"),
        ("qwen3_vl", "[" * 5000),
        ("paligemma", "<loc0001><loc0002> red"),
    ],
)
def test_an_unreadable_answer_is_an_error_that_keeps_the_text(model_type, text):
    record = answered(text, model_type)
    assert (record["error_kind"], record["raw"]) == ("parse", text)
    assert '"red"' in record["error"]


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("qwen3_vl", '```json\n[{"bbox_2d": [0, 0, 250, 500], "label": "red"}, {"bbox_2d": [1, 2, 30, 4'),
        ("paligemma", "<loc0000><loc0000><loc0512><loc0256> red ; <loc0512><loc0256><loc0768>"),
    ],
)
def test_a_list_that_is_cut_off_keeps_its_complete_boxes_and_is_marked(model_type, text):
    record = answered(text, model_type, reason="length")
    assert [corners(box) for box in record["boxes"]] == [[0, 0, 250, 250]]
    assert (record["finish_reason"], record["error"]) == ("length", None)


@pytest.mark.parametrize("text", ['[{"bbox_2d": [1, 2', "```json", "<think>It is not [1, 2, 3, 4]"])
def test_an_answer_cut_off_before_any_box_does_not_pass_for_an_absent_thing(text):
    record = answered(text, reason="length")
    assert record["error_kind"] == "parse"
    assert "--max-tokens" in record["error"]


@pytest.mark.parametrize("reason", ["stop", "length", "repetition"])
def test_a_repeated_box_is_kept_once_and_the_row_is_marked(reason):
    record = answered("[0, 0, 10, 10], " + "[20, 20, 40, 40], " * 30, reason=reason)
    assert [corners(box) for box in record["boxes"]] == [[0, 0, 10, 5], [20, 10, 40, 20]]
    assert (record["finish_reason"], record["error"]) == ("repetition", None)


def test_one_unreadable_phrase_leaves_the_others_boxes():
    model = Eye("qwen3_vl", lambda box, _: str(scaled(box, 1000)) if box else "Hmm.")
    record = run(Localize(["blue", "red"]), model, row_of(photo()))
    assert model.requests == 1
    assert record["error_kind"] == "parse"
    assert [box["label"] for box in record["boxes"]] == ["red"]
    assert record["raw"] == '"blue": Hmm.\n"red": [550, 100, 900, 350]'


def test_generation_options_reach_the_model():
    model, goals = Eye("qwen3_vl", QWEN3[1]), []

    def complete(request):
        goals.extend(branch.goal for branch in request.branches)
        return model.complete(request)

    task = Localize(["red"], max_tokens=7, logprobs=True)
    assert run(task, model, row_of(photo()), complete)["logprobs"] == [{"token": "A", "logprob": -1.0}]
    assert [goal.max_tokens for goal in goals] == [7]


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("molmo2", "points"), ("moondream3", "without the weights"), ("gemma3", "no known way")],
)
def test_a_family_without_boxes_falls_to_relevance_unless_native_is_demanded(model_type, cause):
    assert run(Localize(["red"]), Eye(model_type), row_of(photo()))["boxes"][0]["score"] > 0.5
    with pytest.raises(UsageError, match=f"{model_type}.*{cause}.*--method relevance"):
        Localize(["red"], "native").fields(Eye(model_type))


def test_relevance_can_be_demanded_of_any_model_that_takes_questions():
    record = run(Localize(["red"], "relevance"), Eye("qwen3_vl"), row_of(photo()))
    assert record["boxes"][0]["score"] > 0.5
    assert "raw" not in record
    with pytest.raises(UsageError, match="--method native"):
        Localize(["red"], "relevance").fields(Eye("florence2"))
