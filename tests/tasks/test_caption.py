"""The toy model reads its photo's text back, so a photo here is what a model wrote."""

import json
import shutil
from pathlib import Path

import echo_model
import pytest

import vlmbatch
from vlmbatch.tasks.styles import STYLES

FIXTURES = Path(__file__).parents[1] / "fixtures"
RAMBLING = "The image depicts a cat on a sofa. It has green eyes. The sofa is red and"


@pytest.mark.parametrize("style", ["short", "detailed", "alt-text"])
def test_a_style_opens_without_filler_and_ends_on_a_whole_sentence(desk, style):
    desk.write("photos/cat.jpg", RAMBLING)
    desk("caption", "photos", "--style", style, "--max-tokens", 60, "-o", "out.jsonl")
    (row,) = desk.rows("out.jsonl")
    assert (row["caption"], row["finish_reason"]) == ("A cat on a sofa. It has green eyes.", "length")


def test_the_answer_to_a_prompt_of_the_users_own_is_left_as_written(desk):
    desk.write("photos/cat.jpg", RAMBLING)
    desk("caption", "photos", "--prompt", "soft", "-o", "out.jsonl")
    assert desk.column("out.jsonl", "caption") == [f"{RAMBLING} soft"]


def test_a_last_sentence_gets_its_full_stop_unless_a_stop_string_ended_it(desk, monkeypatch):
    monkeypatch.setattr(echo_model.EchoPrompter, "caption_prompts", {})
    monkeypatch.setattr(echo_model, "READY_PROMPT", STYLES["short"].prompt.format("this image"))
    desk.write("photos/cat.jpg", "A cat, asleep")
    assert json.loads(desk("caption", "photos").out)["caption"] == "A cat, asleep."
    assert json.loads(desk("caption", "photos", "--stop", ",").out)["caption"] == "A cat"


def test_a_style_keeps_its_question_and_its_tidying_when_a_prompt_adds_to_it(desk, monkeypatch):
    monkeypatch.setattr(echo_model.EchoPrompter, "caption_prompts", {})
    desk.write("cup.jpg", "The image shows a cup.")
    desk.write("m.csv", "id,image,name\na,cup.jpg,{image2} Rossa\nb,cup.jpg,\n")
    flags = "--style", "detailed", "--prompt", "It is {name}.", "-o", "out.jsonl"
    assert desk("caption", "m.csv", *flags).code == 0
    question = STYLES["detailed"].prompt.format("this image")
    expected = [f"A cup. It is {{image2}} Rossa.\n{question}", f"A cup. {question}"]
    assert desk.column("out.jsonl", "caption") == expected
    assert 'style was "detailed"' in desk("caption", "m.csv", *flags[2:]).err
    with vlmbatch.Model() as model:
        results = model.caption(["cup.jpg"] * 2, ["It is {image2} Rossa.", None], style="detailed")
        assert [one.caption for one in results] == expected


def test_deltas_add_up_to_the_tidied_caption_and_come_before_its_end(desk):
    photo = desk.write("cat.jpg", RAMBLING)
    with vlmbatch.Model() as model:
        *deltas, last = model.caption(photo, max_tokens=60).deltas()
    assert (
        "".join(delta.text for delta in deltas)
        == last.result.caption
        == "A cat on a sofa. It has green eyes."
    )
    assert len(deltas) > 2


@pytest.mark.parametrize(
    ("kept", "flags"), [("format-1-tasks/caption.parquet", []), ("format-2/out.jsonl", ["--max-tokens", 32])]
)
def test_an_output_of_an_earlier_style_keeps_its_rows_and_goes_on(desk, kept, flags):
    name = Path(kept).name
    for file in (FIXTURES / kept).parent.glob(f"{name}*"):
        shutil.copy(file, ".")
    before = desk.column(name, "caption")
    desk.write("more/new.jpg", "The image shows a cat.")
    assert desk("caption", "more", *flags, "-o", name).ran == ["new.jpg"]
    assert desk.column(name, "caption") == ["A cat.", *before]


def test_a_one_word_answer_has_no_full_stop(desk):
    desk.write("cat.jpg", "Light")
    desk.write("m.csv", "prompt\nBlue.\n")
    assert json.loads(desk("caption", "m.csv").out)["caption"] == "Blue"
    assert json.loads(desk("ask", "cat.jpg", "-q", "blue.").out)["answers"][0]["answer"] == "Light blue"


def test_a_lora_caption_ends_by_itself_after_two_sentences(desk):
    for name, text in {
        "long": "A cat. It naps. It is grey. " * 9,
        "rambling": "A cat. It is " + ", ".join(map(str, range(50))),
    }.items():
        desk.write(f"photos/{name}.jpg", text)
    rows = map(json.loads, desk("caption", "photos", "--style", "lora", "--max-tokens", 300).out.splitlines())
    assert [(one["caption"], one["finish_reason"]) for one in rows] == [
        ("A cat. It naps.", "stop"),
        ("A cat.", "stop"),
    ]


def test_the_summary_counts_cut_off_and_looped_rows_and_export_takes_those_that_end_whole(desk):
    texts = {"whole": "A cat.", "trimmed": RAMBLING, "half": RAMBLING.replace(".", ","), "loop": "ha " * 30}
    for name, text in texts.items():
        desk.write(f"photos/{name}.jpg", text)
    done = desk("caption", "photos", "--max-tokens", 60, "-o", "out.jsonl")
    assert "2 cut off" in done.err and "1 looped" in done.err
    desk("export", "out.jsonl", "--to", "sidecar")
    assert {file.stem: file.read_text().strip() for file in Path("photos").glob("*.txt")} == {
        "whole": "A cat.",
        "trimmed": "A cat on a sofa. It has green eyes.",
    }


def test_tags_end_where_they_begin_to_repeat_and_count_as_finished(desk):
    desk.write("photos/cat.jpg", "Cat, sofa, " + "red rug, " * 20)
    row = json.loads(desk("caption", "photos", "--style", "tags").out)
    assert (row["caption"], row["finish_reason"]) == ("cat, sofa, red rug", "stop")
