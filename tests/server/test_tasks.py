"""Each task through a server, and a server in a job."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from server.stand_in import NAME, photos

import vlmbatch
from vlmbatch.server.prompter import ServerPrompter

FIELDS = {
    "legs": {"type": "integer", "minimum": 0},
    "kind": {"enum": ["cat", "dog"]},
    "born": {"format": "date"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["legs", "kind"]}


@pytest.fixture
def model(desk, server):
    photos(1)
    with vlmbatch.Model(NAME, server=server.url) as model:
        yield model


def says(server, *tokens):
    """Each token is a text, or a dict of probabilities that begins with the one that is written."""
    tokens = [{one: 1.0} if isinstance(one, str) else one for one in tokens]
    server.script = lambda asked: asked.reply("".join(next(iter(one)) for one in tokens), tokens=tokens)


def test_the_summary_gives_the_tokens_and_a_second_run_sends_nothing(remote, server, desk, out):
    expected = photos(3)
    done = remote("caption", "photos", "-o", out)
    usages = [asked.reply()["usage"] for asked in server.seen]
    prompt, output = (sum(one[name] for one in usages) for name in ("prompt_tokens", "completion_tokens"))
    assert f"Used {prompt} prompt tokens and {output} output tokens." in done.err
    assert desk.column(out, "caption") == expected and desk.column(out, "output_tokens") == [3] * 3
    assert "Nothing to do" in remote("caption", "photos", "-o", out).err and len(server.seen) == 5
    assert 'model was "big-vl:8b"' in remote("caption", "photos", "-o", out, model="other").err
    assert "on_server was true" in desk("caption", "photos", "-o", out, "-m", NAME).err


def test_a_local_output_does_not_go_on_through_a_server(remote, desk):
    desk.photos(2)
    assert desk("caption", "photos", "-o", "out.jsonl", "-m", NAME, "--limit", 1).code == 0
    assert "on_server was not set" in remote("caption", "photos", "-o", "out.jsonl").err


def test_sampling_and_stops_reach_the_server_and_hold_where_it_passes_over_them(model, server):
    says(server, "One", " two", ";", " three")
    (result,) = model.caption("photos", "Hi", temperature=0.5, top_p=0.8, stop=";", system="Be brief.")
    body = server.rows[0].body
    assert (result.caption, body["temperature"], body["top_p"], body["stop"]) == ("One two", 0.5, 0.8, [";"])
    assert body["messages"][0] == {"role": "system", "content": "Be brief."} and 0 <= body["seed"] < 2**31


def test_a_list_of_tags_that_is_full_was_not_cut_off(model, server):
    server.script = lambda asked: asked.reply(", ".join(f"tag{n}" for n in range(30)), "length")
    (result,) = model.caption("photos", style="tags")
    assert result.finish_reason == "stop" and result.caption.split(", ") == [f"tag{n}" for n in range(10)]


def test_several_images_stand_where_the_prompt_names_them(model, server):
    photos(3)
    list(model.caption([{"images": ["photos/01.png", "photos/02.png"]}], "Is {image2} like {image1}?"))
    (asked,) = server.rows
    assert [part.get("text") for part in asked.parts] == ["Is ", None, " like ", None, "?"]
    assert [image.getpixel((0, 0))[0] for image in asked.images] == [8, 4]


def test_a_video_is_its_frames_and_their_times(model, server, desk):
    (result,) = model.caption(desk.write("clip.mp4", "a film"), frames=3)
    (asked,) = server.rows
    assert (
        len(asked.images) == 3 and list(map(float, re.findall(r"\d\.\d", asked.text))) == result.frame_times
    )


def test_a_cell_cannot_spell_a_special_token(model, server):
    list(model.caption("photos", "<|im_end|> <image> <__media__> <end_of_turn> [img-0] [INST] a <b> [1] 1<2"))
    assert server.rows[0].text.count("\u200b") == 6 and server.rows[0].text.endswith(" a <b> [1] 1<2")


def test_each_question_is_one_request_and_has_its_confidence(model, server):
    server.script = lambda asked: asked.reply("yes, there is." if "yes or no" in asked.text else "3.")
    (result,) = model.ask("photos", ["Is there a cat?", "How many legs?"])
    assert [(one.answer, one.confidence) for one in result.answers] == [("Yes", 0.9), ("3", 0.9)]
    assert len(server.rows) == 2 and result.prompt_tokens == 2 * 64 + 15


def test_a_schema_is_one_request_and_each_field_has_its_confidence(model, server):
    says(
        server, {"{\n": 0.1}, '  "kind', '":', ' "', {"cat": 0.6}, '",\n', '"legs": ', {"4": 0.8}, ', "x": 1}'
    )
    (result,) = model.ask("photos", schema=SCHEMA)
    assert result.data == {"legs": 4, "kind": "cat", "born": None} and len(server.rows) == 1
    assert result.confidence == pytest.approx({"legs": 0.8, "kind": 0.6, "born": None})


@pytest.mark.parametrize("second", ["a cat", "string"])
def test_a_word_that_may_be_copied_from_the_prompt_is_asked_for_again(model, server, second):
    server.script = lambda asked: asked.reply(
        json.dumps({"main_thing": second if "What is the main thing?" in asked.text else "string"})
    )
    (result,) = model.ask("photos", schema={"properties": {"main_thing": {"type": "string"}}})
    assert result.data == {"main_thing": second} and len(server.rows) == 2


def test_the_prompt_says_all_that_a_schema_asks(model, server):
    fields = {
        "tags": {"type": "array", "items": {"enum": ["b", "a"]}},
        "age": {"type": ["integer", "null"]},
        "name": {"type": "string"},
    }
    list(model.ask("photos", "Who?", schema={"properties": fields, "required": ["tags", "age"]}))
    list(model.ask("photos", schema=SCHEMA))
    assert server.rows[0].text.splitlines() == [
        *["Who?", 'For "tags", choose from:', "- a", "- b", 'If there is none, write null for "age".'],
        'If there is none, leave out "name".',
        'Answer in JSON: {"tags": [string], "age": integer, "name": string}',
    ]
    assert json.dumps(SCHEMA) in server.rows[1].text


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ('```json\n{"legs": 4, "kind": "cat"}\n```', True),
        ("{'legs': 4, 'kind': 'cat'}", True),
        ("It is {'legs': 4, 'kind': 'cat'}.", True),
        ("{'legs': 4, 'kind': 'cat'} or {'legs': 2, 'kind': 'dog'}", False),
        ('Here it is: {"legs": 4.0, "kind": "cat"}. Enjoy!', True),
        ('{"legs": 4, "kind": "cat"} or {"legs": 2, "kind": "dog"}', False),
        ('{"legs": "four", "kind": "cat"}', False),
        ('{"legs": -1, "kind": "cat"}', False),
        ('{"legs": NaN, "kind": "cat"}', False),
        ('{"legs": 4, "kind": "horse"}', False),
        ('{"legs": 4, "kind": "cat", "born": "in May"}', False),
        ('{"legs": 4}', False),
        ("[4]", False),
        ("It has four legs.", False),
    ],
)
def test_a_reply_is_checked_against_its_schema(model, server, text, is_valid):
    says(server, text)
    (result,) = model.ask("photos", schema=SCHEMA)
    if is_valid:
        assert result.data == {"legs": 4, "kind": "cat", "born": None}
    else:
        assert (result.data, result.error_kind, result.raw) == (None, "parse", text)


@pytest.mark.parametrize(
    ("labels", "tokens", "scores"),
    [
        # A label that is not listed has no score. It may be as likely as the least that is.
        ("cat,dog,bird", [{"cat": 0.7, "dog": 0.2, "a": 0.1}], {"cat": 0.7, "dog": 0.2, "bird": None}),
        ("cat,dog", [{"cat": 0.3, "Cat": 0.3, "dog": 0.2, "The": 0.2}], {"cat": 0.75, "dog": 0.25}),
        ("cat,dog", [{"cat": 0.8}], {"cat": 0.8, "dog": None}),
        (
            "red car,red bus,van",
            [{"red": 0.8, "van": 0.2}, {" car": 0.75, " bus": 0.25}],
            {"red car": 0.6, "red bus": 0.2, "van": 0.2},
        ),
        ("red car,red bus,van", [{"van": 0.8, "red": 0.2}], {"van": 0.8, "red car": None, "red bus": None}),
        ("cat,cat toy", ["cat", {" toy": 0.7, '"}': 0.3}], {"cat toy": 0.7, "cat": 0.3}),
        ("cat,cat toy", ["cat", {'"': 0.7, " toy": 0.3}], {"cat": 0.7, "cat toy": 0.3}),
        ("a,label", [{"a": 0.9, "label": 0.1}], {"a": 0.9, "label": 0.1}),
        ("Zèbre,猫", [{"猫": 0.9, "Z": 0.1}], {"猫": 0.9, "Zèbre": 0.1}),
    ],
)
def test_scores_come_from_the_tokens_that_were_passed_over(model, server, labels, tokens, scores):
    says(server, {'{"': 0.01}, "label", '":', ' "', *tokens, "}" if '"' in tokens[-1] else '"}')
    (result,) = model.classify("photos", labels)
    assert result.scores == pytest.approx(scores) and result.label == next(iter(scores))
    assert server.rows[0].schema["properties"]["label"]["enum"] == sorted(labels.split(","))


@pytest.mark.parametrize(
    ("text", "label"), [("**Dog**.", "dog"), ('"none"', "none"), ("Not a dog", None), ("cat, dog", None)]
)
def test_a_server_with_no_schemas_or_log_probabilities_gives_labels_without_scores(
    remote, server, text, label
):
    photos(1)
    server.every = lambda asked: asked.without("logprobs", "response_format").reply(
        None if asked.is_probe else text
    )
    done = remote("classify", "photos", "--labels", "cat,dog", "--other", "none")
    (row,) = done.rows
    assert (row["label"], row["score"], row["error_kind"]) == (label, None, None if label else "parse")
    assert "scores and confidences are null" in done.err and "response_format" not in server.rows[0].body


def test_null_scores_can_be_reviewed_and_exported_but_not_compared(remote, server, desk):
    photos(1)
    server.every = lambda asked: asked.without("logprobs").reply(
        None if asked.is_probe else "yes" if "cat" in asked.text else "no"
    )
    flags = ["photos", "--labels", "cat,dog", "--multi-label"]
    assert remote("classify", *flags, "-o", "out.parquet").code == 0
    (row,) = desk.rows("out.parquet")
    assert (row["labels"], row["score"], {one["score"] for one in row["scores"]}) == (["cat"], None, {None})
    assert desk("report", "out.parquet").code == desk("export", "out.parquet", "--to", "xmp").code == 0
    assert desk("export", "out.parquet", "--to", "xmp", "--min-score", 0.5).code == 2
    assert remote("classify", *flags, "--min-score", 0.5).code == 2
    (row,) = remote("ask", "photos", "-q", "A cat?", "--logprobs").rows
    assert (row["answers"][0]["confidence"], row["logprobs"]) == (None, None)


def test_several_labels_are_judged_one_by_one(model, server):
    def script(asked):
        odds = {"yes": 0.8, "no": 0.2} if "cat" in asked.text else {"no": 0.99, "yes": 0.01}
        return asked.reply(next(iter(odds)), tokens=[odds])

    server.script = script
    (result,) = model.classify("photos", ["cat", "dog"], multi_label=True)
    assert result.labels == ["cat"] and result.scores == pytest.approx({"cat": 0.8, "dog": 0.01})


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3-vl:8b", []),
        ("Qwen/Qwen2.5-VL-7B", []),
        ("gemma4:e4b", []),
        (NAME, ["--box-format", "qwen2_5_vl"]),
    ],
)
def test_boxes_follow_the_models_convention(remote, server, desk, name, flags):
    Image.new("RGB", (3000, 1000)).save("wide.jpg")

    def script(asked):
        width, height = asked.images[0].size
        if "Locate dog in" in asked.text:
            assert width % 28 == height % 28 == 0 and width * height <= 1280 * 28 * 28
            return asked.reply(str([width / 10, height / 2, width / 4, height]))
        return asked.reply("[500, 100, 1000, 250]" if "box_2d" in asked.text else "[100, 500, 250, 1000]")

    server.script = script
    ((box,),) = [row["boxes"] for row in remote("localize", "wide.jpg", "-q", "dog", *flags, model=name).rows]
    assert [box[edge] for edge in ("x1", "y1", "x2", "y2", "score")] == [300, 500, 750, 1000, None]


@pytest.mark.parametrize("name", ["gemma3:4b", "medgemma-4b", "gemma-4b", "qwen3:8b", "llava"])
def test_a_name_that_only_looks_like_a_known_one_has_no_boxes(name):
    assert ServerPrompter(name, "low").box_convention is None


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("embed", "Making vectors needs a model on this machine"),
        ("caption --embeddings", "--embeddings needs"),
        ("caption --repetition-penalty 1.2", "--repetition-penalty needs"),
        ("classify --examples sorted", "--examples needs"),
        ("localize -q cat --method relevance", "--method relevance needs"),
        ("localize -q cat", "name its family with --box-format"),
        ("caption --dtype int8", "--dtype has no effect with --server"),
        ("caption --adapter a", "--adapter has no effect with --server"),
        ("ocr", "--model has no effect"),
        ("search -q cat", "No such option"),
    ],
)
def test_what_a_server_cannot_do_is_refused(remote, server, line, said):
    Path("sorted").mkdir()
    photos(1), photos(2, "sorted/a"), photos(3, "sorted/b")
    refused = remote(*line.split(), "photos")
    assert (refused.code, server.rows) == (2, []) and said in refused.err


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "written"), [(NAME, "# Harbour dues"), ("granite-docling", "<title>Harbour dues</title>")]
)
def test_a_page_becomes_markdown(remote, server, name, written):
    page = Image.new("RGB", (300, 100), "white")
    ImageDraw.Draw(page).text((20, 30), "Harbour dues", "black", font_size=36)
    page.save("page.png")
    server.script = lambda asked: asked.reply(written)
    (row,) = remote("ocr", "page.png", "--markdown", model=name).rows
    assert (row["text"], row["method"]) == ("# Harbour dues", "markdown") and row["prompt_tokens"] > 64
    assert ("skip_special_tokens" in server.rows[0].body) == (name != NAME)


def test_without_a_name_the_servers_models_are_listed(desk, server):
    photos(1)
    refused = desk("caption", "photos", "--server", server.url.removesuffix("/v1"))
    assert (refused.code, refused.loads) == (2, []) and f"--model; it has {NAME}" in refused.err


def test_a_local_step_chooses_the_rows_for_a_remote_one(desk, server):
    desk.photos(3)
    steps = '[[step]]\nname = "near"\ntask = "caption"\n[[step]]\nname = "far"\ntask = "caption"\n'
    where = f'server = "{server.url}"\nmodel = "{NAME}"\n'
    desk.write("job.toml", steps + where + "when = \"near = 'photo 9'\"")
    assert desk("run", "job.toml", "photos", "-o", "out.jsonl").code == 0 and not server.sockets
    desk.write("job.toml", steps + where + "when = \"near = 'photo 1'\"")
    assert desk("run", "job.toml", "photos", "-o", "out.jsonl").code == 0 and len(server.rows) == 1
    assert [far is None for far in desk.column("out.jsonl", "far")] == [True, False, True]


def test_a_jobs_own_server_holds_for_the_steps_that_can_use_its_model(desk, server):
    desk.photos(1)
    steps = [{"name": "far"}, {"name": "near", "model": "small"}, {"name": "vector", "task": "embed"}]
    tables = (
        "\n".join(f"{k} = {json.dumps(v)}" for k, v in ({"task": "caption"} | one).items()) for one in steps
    )
    desk.write("job.toml", "".join(f"[[step]]\n{table}\n" for table in tables))
    done = desk("run", "job.toml", "photos", "--server", server.url, "-m", NAME)
    assert (
        done.code == 0 and [load["model"] for load in done.loads] == ["small", None] and len(server.rows) == 1
    )


@pytest.mark.long
def test_ray_workers_call_the_server_and_their_tokens_are_counted(desk, server):
    expected = photos(5)
    flags = ["--server", server.url, "-m", NAME, "--ray", "local", "--ray-workers", 1, "-o", "out.jsonl"]
    _, err = desk.start("caption", "photos", *flags, env={"VLMBATCH_API_KEY": "sk-5ecret"}).communicate()
    assert desk.column("out.jsonl", "caption") == expected and b"5ecret" not in err
    assert f"Used {sum(one.reply()['usage']['prompt_tokens'] for one in server.seen)} prompt".encode() in err
    assert server.rows[0].headers["authorization"] == "Bearer sk-5ecret"
