import math

import pytest
from scripted import Script

from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.ask.questions import count_question, form_of


@pytest.mark.parametrize(
    ("text", "kind", "is_plain"),
    [
        ("Is there a dog in the image?", "closed", True),
        ("is it indoors", "closed", True),
        ("Look closely. Does {name} wear a hat? Please answer yes or no.", "closed", True),
        ("In this photo, can you see a boat?", "closed", True),
        ("Is there a cat or a dog? Answer yes or no.", "closed", True),
        ("Is it indoors or outdoors?", "choice", True),
        ("Is there a cat or a dog?", "closed", False),
        ("Is it wet or not?", "closed", False),
        ("Is it damaged? Say where.", "closed", False),
        ("Is there text, and what does it say?", "closed", False),
        ("Can you describe it?", "open", False),
        ("Do a caption for this.", "open", False),
        ("Is it red? Is it round?", "open", False),
        ("Gibt es einen Hund?", "open", False),
        ("How many people are there? Answer with a number.", "count", True),
        ("How many birds? Name them.", "count", False),
        ("How many cars are there and what colour are they?", "open", False),
    ],
)
def test_the_form_of_a_question(text, kind, is_plain):
    assert (form_of(text).kind, form_of(text).is_plain) == (kind, is_plain)


@pytest.mark.parametrize(
    ("text", "premise"),
    [
        ("How many people are there?", "Are there any people in the image?"),
        ("how many red cars can you see in this photo", "Are there any red cars in the image?"),
        ("How many dogs are visible in the picture?", "Are there any dogs in the image?"),
        ("How many people are wearing hats?", "Are there any people wearing hats in the image?"),
        ("How many {things} are on the table?", "Are there any {things} on the table in the image?"),
        ("How many doors does the car have?", "Does the car have any doors?"),
        ("What colour is the dog?", "Is there a dog in the image?"),
        ("What is the old man holding?", "Is there an old man in the image?"),
        ("Where are the keys?", "Are there any keys in the image?"),
        ("What is the colour of the bus in this photo?", "Is there a bus in the image?"),
        ("What is the woman's hair colour?", "Is there a woman in the image?"),
        ("What does the sign say?", "Is there a sign in the image?"),
        ("What breed of cat is this?", "Is there a cat in the image?"),
        ("How many calories are in this meal?", ""),
        ("What colour is the product? Answer in one word.", ""),
        ("What is the main colour?", ""),
        ("What is the total?", ""),
        ("What is the tallest building?", ""),
        ("What is the overall feeling?", ""),
        ("How is the weather?", ""),
        ("Where was this taken?", ""),
    ],
)
def test_what_a_question_takes_for_granted(text, premise):
    assert form_of(text).premise == premise


@pytest.mark.parametrize(
    ("name", "description", "things"),
    [
        ("num people", "", "people"),
        ("person count", "", "people"),
        ("bus count", "", "buses"),
        ("cars", "", "cars"),
        ("legs", "how many are seen", "legs"),
        ("n", "The number of dogs visible in the photo.", "dogs"),
        ("x", "How many cats are there?", "cats"),
        ("house number", "", None),
        ("year", "", None),
        ("calories", "", None),
        ("stars", "The rating, from 1 to 5", None),
    ],
)
def test_a_field_that_counts_is_known_by_its_name_or_description(name, description, things):
    assert count_question(name, description) == (f"How many {things} are there?" if things else "")


def answers(script, *questions, **options):
    return [one["answer"] for one in script.record(Ask(list(questions), **options))["answers"]]


def test_plain_questions_are_scored_and_checked_in_one_request(noise):
    believes = {"dog": -0.3, "people": 0.3, "horse": -6, "cat": 4, "bird": -1}
    script = Script(noise.prompter, believes, {"with a number": "2.", "colour": "Brown."})
    questions = ["Is there a dog?", "Are there people?", "How many dogs?", "How many people?"]
    questions += [f"What colour is the {one}?" for one in ("horse", "cat", "bird")]
    assert answers(script, *questions) == ["No", "Yes", "0", "2", "There is no horse.", "Brown", "Brown"]
    assert script.requests == 1


def test_a_written_yes_is_checked_and_never_streamed_before(noise):
    writes = {": No": ", it is whole.", "dented": "Yes, at the rim.", "indoors": "Indoors, at home."}
    script, heard = Script(noise.prompter, {"dented": -2}, writes), []
    task = Ask(["Is it dented? Say where.", "Is it indoors, and where?"])
    record = script.record(task, lambda part, text: heard.append((part, text)))
    assert [one["answer"] for one in record["answers"]] == ["No, it is whole.", "Indoors, at home."]
    assert {part for part, text in heard if text} == {1}
    script.believes["dented"] = 2
    assert answers(script, "Is it dented? Say where.") == ["Yes, at the rim."]


def test_a_cell_is_text_in_a_check_too(noise):
    script = Script(noise.prompter, {r"Is there a \{image3\} in": -9}, {"colour": "Red."})
    record = script.record(Ask(["What colour is the {pet}?"]), pet="{image3}")
    assert record["answers"][0]["answer"] == "There is no {image3}."


def test_a_scored_answer_has_its_log_probability(noise):
    record = Script(noise.prompter, {"dog": math.log(3)}).record(Ask(["Is it a dog?"], logprobs=True))
    assert math.exp(sum(one["logprob"] for one in record["logprobs"])) == pytest.approx(0.75)


def test_under_sampling_the_question_is_put_as_it_is(noise):
    assert answers(
        Script(noise.prompter, writes={r"dog\?\s": "Yes, two."}), "Is it a dog?", temperature=1
    ) == ["Yes, two."]


def test_each_alternative_is_asked_alone(noise):
    script = Script(noise.prompter, {r"Is this animal a dog\?": 1, "": -1})
    assert answers(script, "Is this animal a cat, a dog or a bird?") == ["A dog"]


def test_every_answer_has_a_confidence(noise):
    odds = {"dog": -math.log(3), "people": math.log(4), "horse": -math.log(19), "dented": math.log(9)}
    odds |= {r"indoors\?": math.log(3), r"outdoors\?": 0}
    writes = {"with a number": "2.", "colour": "Brown.", "dented": "Yes, at the rim."}
    expected = {
        "Is there a dog?": 0.75,
        "Is it dented? Say where.": 0.9,
        "Is it indoors or outdoors?": 0.75,
        "How many dogs?": 0.75,
        "How many people?": 0.8,
        "What colour is the horse?": 0.95,
        "What colour is the dog?": 0.25,  # it is answered, although there may well be none
    }
    record = Script(noise.prompter, odds, writes).record(Ask(list(expected)))
    found = {one["question"]: one["confidence"] for one in record["answers"]}
    assert found == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("gap", "expected"), [(2, 16 / 17), (4.7 * 4 / 3, 8 / 9), (30, 0.8)])
def test_a_model_that_is_too_sure_of_the_probes_is_believed_less(noise, gap, expected):
    script = Script(noise.prompter, {"dog": math.log(16)})
    script.lean = script.lean._replace(gap=gap)
    assert script.record(Ask(["Is it a dog?"]))["answers"][0]["confidence"] == pytest.approx(
        expected, abs=1e-4
    )
    assert script.record(Ask(["Is it a dog?"], {"type": "boolean"}))["confidence"] == pytest.approx(expected)
