import copy
import random

import pytest
from scripted import Script

from vlmbatch.tasks import yes_no
from vlmbatch.tasks.classify import Classify


class Leaning(Script):
    """Knows what the probes show, by a margin, and adds a lean that depends on the wording."""

    def __init__(self, model, margin, plain, instructed, margin_instructed=None):
        super().__init__(model)
        self.margins = margin, margin if margin_instructed is None else margin_instructed
        self.leans, self.dice = (plain, instructed), random.Random(0)

    def belief(self, prompt, branch):
        is_instructed = "yes or no" in prompt
        is_present = yes_no._IS_PRESENT[(len(self.prompts) - 1) % len(yes_no._IS_PRESENT)]
        sign = 1 if is_present else -1
        return sign * self.margins[is_instructed] + self.leans[is_instructed] + self.dice.uniform(-1, 1)


@pytest.fixture
def model(noise):
    model = copy.copy(noise.prompter)
    model.identity = None
    return model


def lean_of(script):
    return script.drive(yes_no.yes_no_scorer(script.model, None))._lean


@pytest.mark.parametrize("lean", [3, -3])
def test_a_lean_either_way_is_measured(model, lean):
    found = lean_of(Leaning(model, 2.5, 0, lean))
    assert found.can_judge and [found.of_questions, found.of_claims] == pytest.approx([lean, lean], abs=0.3)


def test_a_model_that_is_right_as_it_is_gets_no_correction(model):
    assert lean_of(Leaning(model, 8, 0, 2)) == yes_no.Lean(" Answer yes or no.", 0, 0, can_judge=True)


def test_the_instruction_is_left_out_where_it_confuses_the_model(model):
    found = lean_of(Leaning(model, 3, 3, -2, margin_instructed=0.2))
    assert (found.instruction, found.of_questions) == ("", pytest.approx(3, abs=0.3))


def test_a_model_that_cannot_tell_is_not_asked(model):
    assert lean_of(Leaning(model, 0, 2, 2)) == yes_no.Lean()


def test_a_lean_is_measured_once_for_some_weights(model):
    model.identity = "some weights"
    first, again, other = Leaning(model, 2.5, 0, 3), Leaning(model, 2.5, 0, 0), Leaning(model, 2.5, 0, 0)
    assert lean_of(first) == lean_of(again) and first.requests and not again.requests
    model.identity = "other weights"
    assert lean_of(other).of_questions == 0


@pytest.mark.parametrize("labels", [["yes", "no"], ["False", "True"]])
def test_classify_takes_the_lean_from_a_question_of_yes_or_no(noise, run, row, monkeypatch, labels):
    def odds(lean):
        def scorer(model, system):
            yield from ()
            return yes_no.YesNoScorer(model, yes_no.Lean("", lean, 0, True), system)

        monkeypatch.setattr("vlmbatch.tasks.classify.likelihood.yes_no_scorer", scorer)
        noise._prepared.clear()
        (record,) = run(noise, Classify(labels, prompt="Is there a dog?"), [row("cat")])
        scores = {one["label"].lower() in ("yes", "true"): one["score"] for one in record["scores"]}
        return scores[True] / scores[False]

    assert odds(0) / odds(2) == pytest.approx(7.389, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("Look closely. Are there no animals?", "Look closely. Are there animals?"),
        ("Is there nobody in the room?", "Is there somebody in the room?"),
        ("Is the door not closed?", "Is the door closed?"),
        ("no people", '"people"'),
        ("there are no people in the photo", '"there are people in the photo"'),
        ("the image has no text", '"the image has text"'),
        ("Is there a no parking sign?", None),
        ("Are there any people not wearing hats?", None),
        ("real dogs, not toys", None),
        ("no people and no cars", None),
    ],
)
def test_a_denial_is_asked_the_other_way_round(model, text, asked):
    script, scorer = Script(model, {"": 2}), yes_no.YesNoScorer(model, yes_no.Lean(), None)
    check = scorer.question([text]) if text.endswith("?") else scorer.claim([""], text)
    assert check.log_odds(script.reply(check.branch)) == pytest.approx(-2 if asked else 2)
    assert (asked or text) in script.prompts[0]
