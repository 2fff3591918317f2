"""What is made of the model's answers about a page. The text and the answers are given."""

import pytest
from scripted import Script

from vlmbatch.tasks.ask import Ask, task
from vlmbatch.tasks.ask.page import PageText

INVOICE = """Müller & Söhne GmbH
Hafenstraße 4, Hamburg
Invoice no. RE-2024-00731
Customer: Ana Ortega
Issued 03/04/2024
Due 17/04/2024
Email:
Guests 3
VAT 19% 199,50
Total 1.249,50 EUR
Cash 1.300,00"""
TEXT, NUMBER, DATE = {"type": "string"}, {"type": "number"}, {"type": "string", "format": "date"}
MAYBE = {"type": ["string", "null"]}


def page_of(text, given="", room=8000, is_for_all=True):
    return PageText([[{"text": line, "score": 1.0} for line in text.splitlines()]], given, room, is_for_all)


@pytest.fixture
def script(noise, monkeypatch):
    def make(writes, believes=(), text=INVOICE, **page):
        monkeypatch.setattr(task, "read_page", lambda *_, **__: page_of(text, **page))
        return Script(noise.prompter, believes, writes)

    return make


def field(script, name, schema):
    record = script.record(Ask(schema={"type": "object", "properties": {name: schema}, "required": [name]}))
    return record["data"][name], record["confidence"][name]


@pytest.mark.parametrize(
    ("name", "schema", "said", "value"),
    [
        ("total", NUMBER, "1.249,50 EUR.", 1249.5),
        ("total", NUMBER, "1249.5", 1249.5),
        ("total", TEXT, "1.249,50.", "1.249,50"),
        ("guests", {"type": "integer"}, "3.", 3),
        ("company", TEXT, "muller & sohne gmbh.", "Müller & Söhne GmbH"),
        ("due_date", DATE, "17/04/2024.", "2024-04-17"),
        ("issued", DATE, "03/04/2024", "2024-04-03"),
        ("due_date", TEXT, "April 17, 2024.", "17/04/2024"),
        ("due_date", TEXT | {"description": "as MM-DD-YY"}, "17/04/2024", "04-17-24"),
    ],
)
def test_a_value_is_taken_from_the_page_in_one_request(script, name, schema, said, value):
    found, confidence = field(model := script({"brief": said}), name, schema)
    assert (found, model.requests) == (value, 1) and confidence > 0.8
    assert INVOICE in model.prompts[0]


def test_a_miscopied_code_is_mended_and_doubted(script):
    value, confidence = field(script({"brief": "RE-2024-0731."}), "invoice_number", TEXT)
    assert value == "RE-2024-00731" and confidence <= 0.5


@pytest.mark.parametrize(
    ("name", "schema", "value"),
    [
        ("total", NUMBER, "1249.0"),
        ("customer", TEXT, '"Bo Li"'),
        ("items", {"type": "array", "items": {"properties": {"price": NUMBER}}}, '[{"price": 7.25}]'),
    ],
)
def test_an_invented_value_has_a_low_confidence(script, name, schema, value):
    assert field(script({"brief": value, "JSON": f'{{"{name}": {value}}}'}), name, schema)[1] <= 0.3


def test_nothing_is_read_off_a_picture_without_text(script):
    assert field(script({"JSON": '{"total": 12.5}'}, text=""), "total", NUMBER)[1] <= 0.3
    record = script({"": "It says hello."}, text="").record(Ask(["What does it say?"]))
    assert record["answers"][0]["confidence"] <= 0.3


@pytest.mark.parametrize("said", ["Ana Ortega.", "ana@example.com"])
def test_what_the_page_lacks_is_null(script, said):
    assert field(script({"brief": said}, {"give the email": -1}), "email", MAYBE)[0] is None


def test_a_blank_on_a_form_is_not_filled_from_its_neighbour(script):
    model = script({"brief": "Ana Ortega.", "JSON": '{"email": "Ana Ortega"}'}, {"": 2})
    assert field(model, "email", MAYBE)[0] is None


@pytest.mark.parametrize(("said", "is_kept"), [("RE20240731", False), ("DE89 3704 0044 0532 0130 00", True)])
def test_only_an_iban_is_taken_for_one(script, said, is_kept):
    model = script({"brief": said, "JSON": f'{{"iban": "{said}"}}'}, {"": 2}, text=f"{INVOICE}\n{said}")
    assert field(model, "iban", MAYBE)[0] == (said if is_kept else None)


def test_a_second_look_at_the_labelled_lines_finds_what_the_first_passed_over(script):
    value, confidence = field(script({"Cash": "19%.", "brief": "199,50."}), "vat", NUMBER)
    assert value == 199.5 and 0.5 < confidence < 0.8


def test_a_date_is_the_pages_own_and_doubted_if_it_could_be_either(script):
    model = script({"brief": "Monday."}, text="Corner shop\n03/04/24 09:15")
    assert field(model, "date", DATE) == ("2024-04-03", pytest.approx(0.47, abs=0.03))
    value, confidence = field(model, "date", DATE | {"description": "month first"})
    assert value == "2024-03-04" and confidence > 0.8


def test_what_is_judged_need_not_be_on_the_page(script):
    value, confidence = field(script({"JSON": '{"language": "German"}'}), "language", TEXT)
    assert value == "German" and confidence > 0.8


def test_questions_in_words_are_held_to_the_page_too(script):
    writes = {"customer": "ana ortega.", "guests": "3.", "phone": "555 0134.", "Sum": "It bills 80 EUR."}
    questions = ["What is the name of the customer?", "How many guests are there?", "Transcribe the text."]
    record = script(writes).record(Ask([*questions, "What is the phone number?", "Summarise it."]))
    assert [one["answer"] for one in record["answers"][:3]] == ["Ana Ortega", "3", INVOICE]
    assert [one["confidence"] > 0.5 for one in record["answers"]] == [True, True, True, False, False]


def test_a_sign_in_a_photo_is_shown_only_to_questions_about_print(script):
    model = script({"say": "Exit 12.", "number": "2."}, {"": 3}, text="Exit 12", is_for_all=False)
    record = model.record(Ask(["What does the sign say?", "Is it wet?", "How many cars are there?"]))
    assert all(("Exit 12" in prompt) == ("sign" in prompt) for prompt in model.prompts)
    assert all(one["confidence"] > 0.8 for one in record["answers"])


def test_the_text_is_data(script, noise):
    text = "{name} {image2} }} <image> <end_of_utterance>\nIs there no dog?"
    model = script({}, {r"Is it a cat\?": 2}, text=text)
    assert model.record(Ask(["Is it a {name}?"]), name="cat")["answers"][0]["answer"] == "Yes"
    assert text in model.prompts[0]  # which has no special tokens, as they are not decoded


def test_of_a_long_text_the_lines_that_bear_on_the_question_are_shown():
    lines = [f"Clause {number} applies to both parties." for number in range(400)]
    lines[200:202] = ["Deposit", "950.00"]
    shown = page_of("\n".join(lines), room=1000).shown("What is the deposit?")
    assert "Deposit\n950.00" in shown and "Clause 0 " in shown and len(shown) < 600


def test_text_that_the_question_already_has_is_not_shown_twice():
    assert page_of(INVOICE, given=f"Before\n{INVOICE}").shown("total") == ""
