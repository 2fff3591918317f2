"""How servers differ: in what they take, where they put thinking, and what they leave unsaid."""

import json

import pytest
from server.stand_in import NAME, error, long, photos

SCHEMA = {"type": "object", "properties": {"legs": {"type": "integer"}}, "required": ["legs"]}


@pytest.fixture
def one(remote, desk):
    """Runs a task on one photo, and gives its row."""
    photos(1)
    desk.write("schema.json", json.dumps(SCHEMA))

    def run(*arguments):
        done = remote(*arguments, "photos")
        assert done.rows, done.err
        return done.rows[0]

    return run


def test_a_request_has_what_every_server_takes(one, server):
    one("ask", "--schema", "schema.json")
    (asked,) = server.rows
    assert asked.urls[0].startswith("data:image/jpeg;base64,") and asked.schema == SCHEMA
    assert (asked.body["temperature"], asked.body["max_tokens"], asked.body["stream"]) == (0, 512, False)
    assert asked.body["response_format"]["type"] == "json_schema"
    assert asked.body["reasoning_effort"] == "none"
    assert asked.body["chat_template_kwargs"] == {"enable_thinking": False}
    assert len(server.seen) == 3


@pytest.mark.parametrize("status", [400, *long(422, 500)])
@pytest.mark.parametrize(
    "field",
    ["reasoning_effort", "chat_template_kwargs", "logprobs", "top_logprobs", "response_format", "max_tokens"],
)
def test_a_field_that_is_refused_is_left_out_and_the_others_stay(one, server, field, status):
    server.every = lambda asked: field in asked.body and error(status)
    server.script = lambda asked: asked.reply('{"legs": 4}')
    assert one("ask", "--schema", "schema.json")["data"] == {"legs": 4}
    usual = {"reasoning_effort", "chat_template_kwargs", "logprobs", "response_format"} - {field}
    assert (
        usual | {"max_completion_tokens" if field == "max_tokens" else "max_tokens"}
        <= server.rows[0].body.keys()
    )


def test_fewer_alternatives_are_asked_for_where_twenty_are_too_many(one, server):
    server.every = lambda asked: asked.body.get("top_logprobs", 0) > 5 and error(400)
    server.script = lambda asked: asked.reply("cat", tokens=[{"cat": 0.75, "dog": 0.25}])
    assert one("classify", "--labels", "cat,dog")["score"] == pytest.approx(0.75)


THINKING = {
    "reasoning_content": lambda asked, text: asked.reply(text, reasoning_content="Hmm, a dog?"),
    "reasoning": lambda asked, text: asked.reply(text, reasoning="Hmm, a dog?"),
    "both": lambda asked, text: asked.reply(text, reasoning="Hmm", reasoning_content="Hmm"),
    "tags": lambda asked, text: asked.reply(f"<think>Hmm, a dog?</think>\n\n{text}"),
    "only the closing tag": lambda asked, text: asked.reply(f'Hmm, {{"legs": 2}}?\n</think>\n{text}'),
    "a channel": lambda asked, text: asked.reply(f"<|channel>thought\nHmm<channel|>{text}"),
}


@pytest.mark.parametrize("form", THINKING)
def test_thinking_reaches_no_result(one, server, form):
    server.every = lambda asked: THINKING[form](asked, asked.usual if asked.is_probe else '{"legs": 4}')
    row = one("ask", "--schema", "schema.json", "--logprobs")
    assert row["data"] == {"legs": 4} and row["confidence"] == {"legs": pytest.approx(0.81)}
    assert "".join(token["token"] for token in row["logprobs"]) == row["raw"] == '{"legs": 4}'
    assert "Hmm" not in json.dumps(row) and server.rows[0].body["max_tokens"] > 2000


def test_a_model_that_thinks_only_about_real_photos_gets_room_for_it(one, server):
    server.script = lambda asked: (
        asked.body["max_tokens"] < 500 and asked.reply("", "length", reasoning="Hmm")
    )
    assert one("caption")["caption"] == "Photo 0."


@pytest.mark.parametrize("cut", ["<think>Hmm, a", "Hmm, a"])
def test_thinking_that_is_cut_off_is_no_answer(one, server, cut):
    def every(asked):
        has_room = asked.is_probe and asked.body["max_tokens"] > 500
        return asked.reply(f"{cut} dog</think>{asked.usual}") if has_room else asked.reply(cut, "length")

    server.every = every
    row = one("caption")
    assert (row["caption"], row["error_kind"]) == (None, "parse") and "Hmm" not in json.dumps(row)


def test_json_is_whole_although_the_white_space_after_it_was_cut_off(one, server):
    server.script = lambda asked: asked.reply('{"legs": 4}\n\n\n', "length")
    assert one("ask", "--schema", "schema.json")["data"] == {"legs": 4}


def test_json_that_is_taken_for_thinking_is_the_answer(one, server):
    server.script = lambda asked: asked.reply("", reasoning_content='{"legs": 4}')
    assert one("ask", "--schema", "schema.json")["data"] == {"legs": 4}
    assert one("caption")["error"] == "The model's answer is empty."
    server.script = lambda asked: asked.reply("", reasoning_content='Perhaps {"legs": 4}, or not.')
    assert one("ask", "--schema", "schema.json")["error"] == "The model's answer is empty."


@pytest.mark.parametrize(
    "message", [{"content": None}, {"content": " \n"}, {"refusal": "No."}, {"content": []}]
)
def test_an_empty_answer_is_an_error(one, server, message):
    server.script = lambda asked: {"choices": [{"message": message, "finish_reason": "stop"}]}
    assert one("caption")["error_kind"] == "parse"


@pytest.mark.parametrize("reason", ["length", "repetition"])
def test_an_unfinished_answer_is_marked(one, server, reason):
    server.script = lambda asked: asked.reply("A cat on a", reason)
    assert one("caption")["finish_reason"] == reason


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "the request exceeds the available context size"),
        error(400, "This model's maximum context length is 4096 tokens."),
        {"error": "Trying to keep the first 9000 tokens when the context length is 4096"},
        (413, b"<html>Too much</html>", {}),
    ],
)
def test_a_prompt_that_is_too_long_fails_its_row(one, server, reply):
    server.script = lambda asked: reply
    assert one("caption")["error_kind"] == "too_large"


@pytest.mark.parametrize(
    ("words", "read", "kind"), [(9000, 4000, "too_large"), (3500, 4096, "too_large"), (3500, 4300, None)]
)
def test_a_text_that_is_cut_in_silence_fails_its_row(one, server, words, read, kind):
    server.script = lambda asked: asked.reply(usage=read)
    assert one("caption", "--prompt", "word " * words)["error_kind"] == kind


BLIND = {
    "refuses": lambda asked: asked.images and error(400, "This is not a multimodal model"),
    "fails": lambda asked: asked.images and error(500, "image input is not supported"),
    "drops them": lambda asked: asked.reply("A fine day.", usage=len(asked.text.split())),
    "guesses": lambda asked: asked.reply("Green"),
    "says so": lambda asked: asked.reply("I cannot see any image.", usage=0),
}


@pytest.mark.parametrize("way", BLIND)
def test_a_model_that_does_not_see_stops_the_run(remote, server, way):
    photos(2)
    server.every = BLIND[way]
    stopped = remote("caption", "photos")
    assert (stopped.code, server.rows) == (1, []) and "does not see pictures" in stopped.err


def test_a_model_with_no_word_for_a_colour_may_still_see(one, server):
    server.every = lambda asked: asked.is_probe and asked.reply("")
    assert one("caption")["caption"] == "Photo 0."


@pytest.mark.parametrize("status", [400, 404])
def test_an_unknown_model_stops_the_run_and_names_those_there_are(remote, server, status):
    photos(2)
    server.every = lambda asked: error(status, "model not found")
    stopped = remote("caption", "photos", model="bigvl")
    assert (stopped.code, server.rows) == (1, []) and f"lists no model bigvl, but {NAME}" in stopped.err


def test_a_server_that_answers_to_any_name_is_held_to_its_model(remote, server):
    photos(3)
    server.every = lambda asked: asked.reply(model=server.models[0])
    for models, limit, code in [
        (["/a/x.gguf"], 1, 0),
        (["/b/x.gguf"], 2, 0),
        (["y.gguf"], 3, 1),
        (["x.gguf", "z"], 3, 1),
    ]:
        server.models = models
        done = remote("caption", "photos", "-o", "out.jsonl", "--limit", limit)
        assert done.code == code and "x.gguf" in done.err, done.err
    assert len(server.rows) == 2


def test_doctor_says_what_a_server_can_do(desk, server):
    server.every = lambda asked: asked.without("logprobs").reply()
    found = json.loads(desk("doctor", "--server", server.url, "-m", NAME, "--json").out)
    assert [found[name] for name in ("pictures", "schemas", "log_probabilities")] == ["yes", "yes", "no"]
    assert NAME in desk("doctor", "--server", server.url).out
    server.stop()
    down = desk("doctor", "--server", server.url)
    assert down.code == 1 and "cannot be reached" in down.out
