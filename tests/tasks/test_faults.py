"""A model whose answers go wrong, as each task reports it."""

import numpy as np
import pytest

from vlmbatch.errors import UsageError
from vlmbatch.models.prompter import Preprocessor
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.embed import Embed

BRIEF = {"max_tokens": 4}


@pytest.mark.parametrize(
    ("task", "column"),
    [
        (Caption("{text}", **BRIEF), "caption"),
        (Ask(["{text}"], **BRIEF), "answers"),
        (Ask(["{text}"], {"type": "boolean"}), "data"),
        (Classify("a,b", text_column="text"), "label"),
        (Classify("a,b", text_column="text", multi_label=True), "scores"),
        (Embed("mean"), "embedding"),
    ],
)
def test_numbers_that_turn_to_nan_are_an_error_of_that_row_alone(noise, run, row, monkeypatch, task, column):
    runner, (poison,) = noise.service.engine.runner, noise.prompter.vocabulary.continuation("a", "~")
    forward = runner.forward

    def poisoned(spans, generated):
        is_bad = np.repeat([poison in span.prompt.tokens for span in spans], [span.outputs for span in spans])
        hidden = runner.to_host(forward(spans, generated))
        return runner.from_host(np.where(is_bad[:, None], np.float32("nan"), hidden))

    monkeypatch.setattr(runner, "forward", poisoned)
    bad, good = run(noise, task, [row("cat", text="a~b"), row("cat", text="ab")])
    assert (bad["error_kind"], bad[column]) == ("model", None) and "NaN" in bad["error"]
    assert good["error"] is None and good[column] is not None


@pytest.mark.parametrize(
    ("cycle", "copies", "reason"), [("on and ", 60, "repetition"), ("| yes | yes |\n", 12, "stop")]
)
def test_a_loop_is_stopped_and_flagged_but_a_table_is_not(
    noise, run, row, monkeypatch, cycle, copies, reason
):
    runner, vocabulary = noise.service.engine.runner, noise.prompter.vocabulary
    script = [*vocabulary.encode(cycle * copies), min(vocabulary.stop_tokens)]
    tokens, logits = iter(script), runner.logits

    def scripted(hidden):
        found = np.zeros_like(runner.to_host(logits(hidden)))
        found[:, next(tokens)] = 10
        return runner.from_host(found)

    monkeypatch.setattr(runner, "logits", scripted)
    (record,) = run(noise, Ask(["Go"], max_tokens=500), [row("cat")])
    (answer,) = record["answers"]
    assert record["finish_reason"] == answer["finish_reason"] == reason and record["error"] is None
    assert (answer["answer"] == (cycle * copies).strip()) == (reason == "stop")


def test_a_model_that_lacks_a_capability_is_refused_by_name():
    class OnlyPreprocesses(Preprocessor):
        model_type, vision_width, min_size, preprocess = "tower", 8, None, None

    with pytest.raises(UsageError, match=r"\(tower\).*caption .* needs a vision-language model"):
        Caption().fields(OnlyPreprocesses())
