import copy
import random

import pytest
from scripted import Script

from vlmbatch.tasks import yes_no
from vlmbatch.tasks.classify import Classify

INSTRUCTION = " Answer yes or no."


class Leaning(Script):
    """Knows what the probes show, by a margin, and adds the lean of the prompt's first pattern."""

    def __init__(self, model, leans, margin=2.5):
        super().__init__(model, leans | {"": 0} if "" not in leans else leans)
        self.margin = margin
        self.dice = random.Random(0)

    def belief(self, prompt, branch):
        present = list(yes_no._PROBES.values())[(self.requests - 1) % 5][0].split(",")
        sign = 1 if any(f" {thing}" in prompt for thing in present) else -1
        noise = self.dice.uniform(-1, 1)
        return sign * self.margin + super().belief(prompt, branch) + noise


@pytest.fixture
def model(noise):
    model = copy.copy(noise.prompter)
    model.identity = None
    return model


def measured(script):
    return script.drive(yes_no.yes_no_scorer(script.model, None))._lean


@pytest.mark.parametrize(("lean", "endings"), [(3, (INSTRUCTION,)), (-3, ("", INSTRUCTION))])
def test_a_lean_either_way_is_measured(model, lean, endings):
    near = pytest.approx(lean, abs=0.7)
    assert measured(Leaning(model, {"": lean}))[:4] == (endings, near, near, True)


def test_a_model_that_is_right_as_it_is_gets_neither_a_correction_nor_an_instruction(model):
    assert measured(Leaning(model, {"": 2}, margin=8))[:4] == (("",), 0, 0, True)


def test_a_lean_for_some_wordings_gets_the_instruction_once(model):
    found = measured(Leaning(model, {"yes or no": 0, "Are there": 4}))
    assert found[:4] == ((INSTRUCTION,), pytest.approx(0, abs=0.7), 0, True)
    for text in ("Is there a cow? Answer yes or no.", "Is it raining?"):
        prompt = next(yes_no.YesNoScorer(model, found, None).question([text])).branches[0].prompt
        assert model.vocabulary.decode(prompt.tokens.tolist()).count(INSTRUCTION) == 1


def test_a_model_that_the_instruction_turns_to_no_is_asked_both_ways(model):
    found = measured(Leaning(model, {"yes or no": -3, "": 3}))
    assert found[:2] == (("", INSTRUCTION), pytest.approx(0, abs=0.3))
    check = yes_no.YesNoScorer(model, found, None).question(["Is it?"])
    script = Script(model, {"yes or no": -1, "": 5})
    assert script.drive(check) == pytest.approx(2)


def test_a_model_that_cannot_tell_is_not_asked(model):
    assert measured(Leaning(model, {"": 2}, margin=0)) == yes_no.Lean()


def test_a_lean_is_measured_once_for_some_weights(model):
    model.identity = "some weights"
    first, again, other = Leaning(model, {"": 3}), Leaning(model, {}), Leaning(model, {})
    assert measured(first) == measured(again) and first.requests and not again.requests
    model.identity = "other weights"
    assert measured(other).of_questions == 0


@pytest.mark.parametrize("labels", [["yes", "no"], ["False", "True"]])
def test_classify_takes_the_lean_from_a_question_of_yes_or_no(noise, run, row, monkeypatch, labels):
    def odds(lean):
        def scorer(model, system):
            yield from ()
            return yes_no.YesNoScorer(model, yes_no.Lean(("",), lean), system)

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
    assert script.drive(check) == pytest.approx(-2 if asked else 2)
    assert (asked or text) in script.prompts[0]
