"""The toy model reads its photo's text back, so a photo here is what a model wrote."""

import json
import shutil
from pathlib import Path

import echo_model
import pytest

import vlmbatch
from vlmbatch.tasks.styles import STYLE_VERSIONS, STYLES

KEPT = Path(__file__).parents[1] / "fixtures" / "format-1-tasks"
RAMBLING = "The image depicts a cat on a sofa. It has green eyes. The sofa is red and"


def settings(desk, name):
    return json.loads(desk("status", name, "--json").out)["settings"]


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
    assert "style_version" not in settings(desk, "out.jsonl")


def test_a_last_sentence_gets_its_full_stop_unless_a_stop_string_ended_it(desk, monkeypatch):
    monkeypatch.setattr(echo_model.EchoPrompter, "caption_prompts", {})
    monkeypatch.setattr(echo_model, "READY_PROMPT", STYLES["short"].prompt.format("this image"))
    desk.write("photos/cat.jpg", "A cat, asleep")
    assert json.loads(desk("caption", "photos").out)["caption"] == "A cat, asleep."
    assert json.loads(desk("caption", "photos", "--stop", ",").out)["caption"] == "A cat"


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


def test_an_output_goes_on_in_the_version_of_the_style_that_it_began_with(desk):
    for file in KEPT.glob("caption.parquet*"):
        shutil.copy(file, ".")
    desk.write("photos/new.jpg", "The image shows a cat.")
    for output, caption, version in [
        ("caption.parquet", "The image shows a cat.", None),
        ("new.parquet", "A cat.", 2),
    ]:
        assert desk("caption", "photos", "-o", output).ran == ["new.jpg"]
        assert {row["id"]: row["caption"] for row in desk.rows(output)}["new.jpg"] == caption
        assert settings(desk, output).get("style_version") == version
        assert desk("caption", "photos", "-o", output).ran == []
    desk("caption", "photos", "-o", "caption.parquet", "--overwrite")
    assert desk.column("caption.parquet", "caption") == ["A cat."]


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


def test_the_first_version_of_tags_keeps_its_shape():
    assert (
        STYLE_VERSIONS[1]["tags"].tidy('1. Cat\n2. "Red sofa"; cat, and #window.', False)
        == "cat, red sofa, window"
    )


def test_tags_end_where_they_begin_to_repeat_and_count_as_finished(desk):
    desk.write("photos/cat.jpg", "Cat, sofa, " + "red rug, " * 20)
    row = json.loads(desk("caption", "photos", "--style", "tags").out)
    assert (row["caption"], row["finish_reason"]) == ("cat, sofa, red rug", "stop")
