import json
import pickle
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from PIL import Image

from vlmbatch.errors import UsageError
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.yes_no import Lean, YesNoScorer

SHORT = {"max_tokens": 16, "temperature": 1}
QUESTIONS = ["What is it?", "What is its colour?", "Who?"]


def answers(record):
    return [one["answer"] for one in record["answers"]]


@pytest.mark.parametrize("temperature", [0, 1])
def test_each_answer_equals_that_of_its_question_alone(noise, run, row, temperature):
    options = {"max_tokens": 8, "temperature": temperature, "logprobs": True}
    (together,) = run(noise, Ask(QUESTIONS, **options), [row("cat")])
    alone = [run(noise, Ask([one], **options), [row("cat")])[0] for one in QUESTIONS]
    assert together["answers"] == [record["answers"][0] for record in alone]
    assert [one["question"] for one in together["answers"]] == QUESTIONS
    expected = [one["logprob"] for record in alone for one in record["logprobs"]]
    assert [one["logprob"] for one in together["logprobs"]] == pytest.approx(expected, abs=1e-4)


def test_checking_an_enums_choice_does_not_prefill_the_image_again(noise, run, row, monkeypatch):
    def trusted(model, system):
        yield from ()
        return YesNoScorer(model, Lean(can_judge=True), system)

    def ask():
        before, schema = engine.tokens["prefill"], {"properties": {"pet": {"enum": ["cat", "dog", "none"]}}}
        records = run(noise, Ask(schema={"type": "object"} | schema), [row("cat")])
        return records, engine.tokens["prefill"] - before

    monkeypatch.setattr("vlmbatch.tasks.ask.task.yes_no_scorer", trusted)
    engine = noise.service.engine
    records, tokens = ask()
    monkeypatch.setattr(engine.scheduler, "plan", replace(engine.scheduler.plan, prefill_bytes=0))
    again, more_tokens = ask()
    assert again == records and not records[0]["error"] and tokens < more_tokens


def test_rows_with_the_same_pixels_share_one_encoding(noise, run, row):
    image = Image.effect_noise((40, 40), 60).convert("RGB")
    encoder = noise.service.engine.encoder
    before = encoder.tiles
    records = run(noise, Ask(**SHORT), [row(image.copy(), question=one) for one in QUESTIONS])
    assert encoder.tiles - before == 1 and not any(record["error"] for record in records)


@pytest.mark.parametrize(
    "cells",
    [
        {"questions": QUESTIONS},
        {"Questions": json.dumps(QUESTIONS)},
        {"questions": repr(QUESTIONS)},
        {"question": QUESTIONS[0], "questions": [QUESTIONS[1], None, " ", QUESTIONS[2]]},
    ],
)
def test_a_row_brings_its_own_questions(noise, run, row, cells):
    (expected,) = run(noise, Ask(QUESTIONS, **SHORT), [row("cat")])
    assert run(noise, Ask(**SHORT), [row("cat", **cells)])[0]["answers"] == expected["answers"]
    assert Ask().used_cells(row(**cells)) == {"questions": QUESTIONS}


@pytest.mark.parametrize(("columns_win", "asked"), [(False, "Flag?"), (True, "[a] Cell?")])
def test_a_flag_beats_a_column_which_beats_the_config(noise, run, row, columns_win, asked):
    task = Ask(["Flag?"], **SHORT, columns_win=columns_win)
    records = run(noise, task, [row("cat", question="[a] Cell?"), row("cat", question="")])
    assert [record["answers"][0]["question"] for record in records] == [asked, "Flag?"]


def test_a_row_without_a_question_fails_alone(noise, run, row):
    records = run(noise, Ask(**SHORT), [row("cat", question=float("nan")), row(question="Why?")])
    assert [record["error_kind"] for record in records] == ["manifest", None]


def test_cells_and_images_are_put_where_the_question_names_them(noise, run, row):
    def ask(question, *media, **cells):
        return run(noise, Ask([question], **SHORT), [row(*media, **cells)])[0]

    assert answers(ask("Is it {Thing}?", "cat", thing="red")) == answers(ask("Is it red?", "cat"))
    swapped = ask("{image2} or {image1}?", "horse", "cat")
    assert answers(swapped) == answers(ask("{image1} or {image2}?", "cat", "horse"))
    assert answers(swapped) != answers(ask("{image1} or {image2}?", "horse", "cat"))
    assert ask("{image2}?", "cat")["error_kind"] == "manifest"
    assert ask("{a}", "cat", a="{image2}")["error"] is None
    assert Ask(["Is it {Thing}?"]).used_cells(row(thing="red", other=1)) == {"Thing": "red"}


@pytest.mark.parametrize("special", ["<image>", "<end_of_utterance>", "<fake_token_around_image>"])
def test_special_tokens_in_a_question_stay_text(noise, run, row, special):
    model = noise.prompter
    token, question = model.vocabulary.token(special), f"Does it say {special}?"
    plain, spelled = (model.prompt([text], system=text).tokens for text in ("Does it?", question))
    assert np.count_nonzero(spelled == token) == np.count_nonzero(plain == token)
    assert model.vocabulary.decode(spelled.tolist()).count(question) == 2
    assert run(noise, Ask([question], **SHORT), [row("cat")])[0]["error"] is None


def test_generation_controls_reach_the_answer(noise, run, row):
    def ask(**options):
        generation = dict(max_tokens=40, temperature=1, logprobs=True, **options)
        return run(noise, Ask(["What?"], **generation), [row("cat")])[0]

    plain = ask()
    (text,) = answers(plain)
    assert len(plain["logprobs"]) == plain["output_tokens"] and all(
        one["logprob"] < 0 for one in plain["logprobs"]
    )
    stop = next(char for char in text[3:] if char.isalnum() and char.isascii())
    stopped = ask(stop=(stop,))
    assert answers(stopped) == [text.split(stop)[0].strip()] and stopped["finish_reason"] == "stop"
    assert answers(ask(system="Be brief.")) != [text]
    assert answers(ask(repetition_penalty=50)) != [text]


def test_fifty_rows_under_one_schema_each_keep_their_own_place_in_it(noise, run, row):
    part = {
        "type": "object",
        "properties": {"n": {"enum": [1, 22, 333]}, "s": {"type": "string", "maxLength": 6}},
    }
    many = {"type": "array", "items": part | {"required": ["n", "s"]}, "maxItems": 6}
    schema = {"type": "object", "properties": {"parts": many}, "required": ["parts"]}
    task = Ask(schema=schema, temperature=3)
    records = run(noise, task, [row("cat", question=f"{number}?") for number in range(50)])
    for record in records:
        assert record["error"] is None and record["data"] == json.loads(record["raw"])
        jsonschema.validate(record["data"], schema)
    lengths = [record["output_tokens"] for record in records]
    assert len(records) == 50 and max(lengths) > 3 * min(lengths)


def test_an_answer_that_is_cut_off_is_an_error_that_keeps_its_text(noise, run, row):
    # Cut short, this is still JSON, but not the number that was asked for.
    task = Ask(schema={"type": "integer", "minimum": 10**9}, max_tokens=4)
    (record,) = run(noise, task, [row("cat")])
    assert (record["error_kind"], record["finish_reason"], record["data"]) == ("parse", "length", None)
    assert record["raw"].isdigit() and "--max-tokens" in record["error"]


def test_several_questions_under_a_schema_give_one_value(noise, run, row):
    (record,) = run(noise, Ask(["A?", "B?"], {"type": "boolean"}), [row("cat")])
    only = {"question": "A?\nB?", "answer": record["raw"], "finish_reason": "stop"}
    assert record["answers"] == [only | {"confidence": round(record["confidence"], 4)}]
    assert record["data"] is json.loads(record["raw"])


@pytest.mark.parametrize(
    "options",
    [
        {"questions": [" "]},
        {"schema": {"type": "text"}},
        {"schema": {"type": "string"}, "stop": "}"},
        {"max_tokens": 0},
    ],
)
def test_wrong_options_are_refused_without_a_model(options):
    with pytest.raises(UsageError):
        Ask(**options)


def test_it_can_be_pickled():
    task = Ask(QUESTIONS, {"type": "object", "properties": {"a": {"type": "string"}}})
    assert pickle.loads(pickle.dumps(task)).settings() == task.settings()


@pytest.mark.real_model
def test_the_real_model_answers_and_fills_a_schema(quick_smolvlm, run, row):
    (record,) = run(
        quick_smolvlm, Ask(["What animal is this?", "Say <end_of_utterance> or <image>."]), [row("cat")]
    )
    assert "cat" in answers(record)[0].lower() and record["error"] is None
    fields = {"animal": {"enum": ["dog", "cat", "bird"]}, "colour": {"type": "string", "maxLength": 30}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    (record,) = run(quick_smolvlm, Ask(schema=schema), [row("cat")])
    jsonschema.validate(record["data"], schema)
    assert record["data"]["animal"] == "cat"
