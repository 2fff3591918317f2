"""Chat templates that take strings or open some thinking, on the batched path and the general one."""

import numpy as np
import pytest
import tiny
from models.families.driving import driving, picture
from num2words import num2words
from tiny.parts import VOCABULARY

from vlmbatch.models import loading
from vlmbatch.models.families.smolvlm import in_words
from vlmbatch.models.vocabulary import without_thinking

IMAGE = picture(1, 16, 16)


@pytest.fixture(params=["batched", "general"])
def path(request, monkeypatch):
    if request.param == "general":
        monkeypatch.setattr(loading, "family_of", lambda _: None)


def text_of(driver, *message, **more):
    return driver.model.vocabulary.decode(driver.prompt(message, **more).tokens, keep_special=True)


def answer_when_it_writes(driver, text):
    script = [*driver.model.vocabulary.encode(text), *driver.runner.stop_tokens]
    logits = iter(np.eye(VOCABULARY, dtype=np.float32)[script])
    driver.runner.logits = lambda _: next(logits)[None]
    return driver.write(["What?"], len(script)).text


def test_the_system_text_is_not_written_as_a_list(checkpoint, path):
    with driving(checkpoint("gemma4_moe")) as driver:
        assert "<|turn>system\nBe brief.<turn|>" in text_of(driver, IMAGE, "Hi", system="Be brief.")


def test_a_template_that_writes_its_own_placeholder_has_one_for_each_image(checkpoint, path):
    with driving(checkpoint("joycaption")) as driver:
        for images in (0, 1, 2):
            wanted = f"<s>system: Be brief.</s>user: {'<|reserved|>' * 16 * images}Hi</s>assistant:"
            assert text_of(driver, *[IMAGE] * images, "Hi", system="Be brief.") == wanted


def test_a_template_for_strings_is_given_the_placeholders_in_them(tmp_path):
    template = "{% for turn in messages %}{{ turn.content }}{% endfor %}:"
    folder = tiny.build("llava", tmp_path, edit=lambda files: files.update({"chat_template.jinja": template}))
    with driving(folder) as driver:
        assert text_of(driver, "Is ", IMAGE, " red?") == f"<s>Is {'<image>' * 16} red?:"


def test_thinking_that_a_template_opens_is_closed_and_never_reaches_a_result(tmp_path, path):
    def edit(files):
        files["chat_template.jinja"] += "{{ '<think>\\n' }}"

    with driving(tiny.build("qwen3_vl", tmp_path, edit=edit)) as driver:
        assert text_of(driver, IMAGE, "Hi").endswith("assistant\n<think>\n\n</think>\n\n")
        assert text_of(driver, "Hi", system="Be brief.", answer="It").endswith("</think>\n\nIt")
        assert answer_when_it_writes(driver, "Hmm wait</think>\n\nA cat") == "A cat"
        assert answer_when_it_writes(driver, '{"text": "</think>"}') == '{"text": "</think>"}'


def test_a_model_that_opens_its_own_thinking_has_it_cut_and_others_may_quote_the_marks(checkpoint, path):
    with driving(checkpoint("qwen3_vl")) as driver:
        assert answer_when_it_writes(driver, "<think>Hmm</think> A cat") == "A cat"
        assert answer_when_it_writes(driver, "<think>Hmm, and") == ""
        assert answer_when_it_writes(driver, "It reads </think> here") == "It reads </think> here"


@pytest.mark.parametrize(
    ("text", "added"),
    [
        ("a<think>", "</think>"),
        ("a<|channel>thought\n", "\n<channel|>\n\n"),
        ("<think></think>", ""),
        ("<think>a", ""),
    ],
)
def test_only_thinking_that_is_open_at_the_end_is_closed(text, added):
    assert without_thinking(text) == text + added


def test_a_count_of_frames_is_spelt_as_in_training():
    counts = [*range(2200), 12_005, 99_999, 340_100]
    assert list(map(in_words, counts)) == list(map(num2words, counts))
