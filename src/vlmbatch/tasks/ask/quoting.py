"""Asks for a value that stands on a page, and takes it from there.

Small models find it far more often in a brief answer than in JSON. The answer only points at the value: its
spelling, and what its digits mean as a number or a date, come from the page.
"""

import datetime
import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from vlmbatch.engine.requests import Text
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.fields import Field
from vlmbatch.tasks.ask.page import UNFOUNDED, PageText, PageValue
from vlmbatch.tasks.ask.printed import dates_in
from vlmbatch.tasks.ask.reading import may_need_print, needs_print
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.lockstep import together

BRIEFLY = "Give a very brief answer."
_VALUE_TOKENS = 64
_SETTLED = 0.9  # the probability from which a value stands although other lines are labelled so
_RAMBLING = 0.2  # the probability below which an answer of several lines has run on past its value
_ONLY_DATE, _SECOND = 0.9, 0.7  # the confidence in a page's only date; the most for a second attempt
# What the model is to judge or to put in its own words, so that the page need not have it.
_JUDGED = re.compile(
    r"\b(?:summar\w+|descri\w+|caption|explain\w*|why|reason\w*|about|purpose|topic|themes?|subject|categor\w+"
    r"|kind|type|language|translat\w+|sentiment|tone|mood|colou?rs?|material|style|quality|condition|rating"
    r"|tags|keywords|currency|country|happening|doing|shown?|alt)\b",
    re.IGNORECASE,
)
_WHOLE_TEXT = re.compile(
    r"\b(?:text|transcri\w+|says?|written|contents?|body|message|notes?)\b", re.IGNORECASE
)
_TRANSCRIBE = re.compile(
    r"(?:please )?(?:(?:transcribe|ocr)(?: all)?(?: (?:it|this|(?:the |this )?\w+))?"
    r"|(?:read|extract|write out|what is)(?: all)?(?: of)? (?:the )?text|what does the text say)"
    r"(?: (?:in|on|of|from) (?:the|this) \w+)?(?: exactly| verbatim)?[.?]?",
    re.IGNORECASE,
)
_ASKS_A_VALUE = re.compile(
    r"(?:what(?:'s| is| was| \w+ (?:is|was)) the|who|whom|when|which|how much)\b[^?]*\?\s*", re.IGNORECASE
)
# What a value must look like, by its name. For one that is absent, a small model gives the nearest line.
_SHAPES = {
    re.compile(name, re.IGNORECASE): re.compile(shape)
    for name, shape in {
        r"\be-?mail(?: address)?\W*\Z": r"\S@\S",
        r"\b(?:phone|telephone|tel|fax|mobile) (?:number|no)\W*\Z|\A(?:phone|telephone|tel|fax)\Z": (
            r"\A\W*(?:\d[\s()./-]{0,3}){6,}"
        ),
        r"\b(?:url|website)\W*\Z": r"\w\.[A-Za-z]{2}",
        r"\biban\W*\Z": r"\b[A-Z]{2} ?\d\d(?: ?[A-Z\d]){11,30}\b",
        r"\b(?:date|total|number)\W*\Z": r"\d",
    }.items()
}
_AMOUNT = re.compile(r"(?:[$€£¥₹]|[A-Z]{2,3} )?\d{1,6}(?:,\d{3}|\.\d{3})*(?:[.,]\d\d?)?(?: ?€| [A-Z]{3})?")
_SENTENCE_END = re.compile(r"(?:(?<=\d)|(?<=\w{5}))\.\Z")  # and not that of "Inc."
_RATE = re.compile(r"%|percent|\b(?:rate|pct|share|discount|battery|level)\b", re.IGNORECASE)
_DATE_FORM = re.compile(r"\b(?:YYYY|YY|MM|DD)([-/. ]?)(?:MM|DD)\1(?:YYYY|YY|MM|DD)\b", re.IGNORECASE)
_DATE_CODES = {"YYYY": "%Y", "YY": "%y", "MM": "%m", "DD": "%d"}
_ORDER = re.compile(r"\b(day|month)[ -](?:comes )?first\b", re.IGNORECASE)


class Quote(NamedTuple):
    """What came of asking a page for a field."""

    value: Any  # None where the page lacks it
    confidence: float  # of the value, or of there being none
    text: Text


def asks_for_a_value(question: str) -> bool:
    return bool(_ASKS_A_VALUE.fullmatch(question)) and is_quoted(question)


def asks_for_the_text(question: str) -> bool:
    return bool(_TRANSCRIBE.fullmatch(question.strip()))


def is_quoted(topic: str) -> bool:
    """Tells whether the answer is likely to be a few words from the page."""
    return not (_JUDGED.search(topic) or _WHOLE_TEXT.search(topic))


def is_unfounded(page: PageText, answer: str, topic: str) -> bool:
    """Tells whether an answer should come from the page, and does not."""
    if page.lacks_numbers_of(answer, topic):
        return True
    is_from_print = not _JUDGED.search(topic) and (
        needs_print(topic) or (page.is_document and is_quoted(topic))
    )
    return is_from_print and page.lacks_words_of(answer, topic)


def in_words(page: PageText, text: Text, question: str) -> tuple[str, float]:
    """Gives a brief answer as the page spells it, and its confidence."""
    probability = _probability(text)
    if (found := _as_text(page, text.text)) and has_shape(question, found.text):
        return str(found.value), page.confidence(found, probability, question)
    is_made_up = found is not None or is_unfounded(page, text.text, question)
    return text.text, probability * (UNFOUNDED if is_made_up else 1)


def quote(
    asker: Asker, page: PageText, field: Field, context: str, question: str, may_lack: bool
) -> Work[Quote | None]:
    """For a text or a number. It gives None if the page neither has a value that fits, nor surely lacks one.

    `context` is the user's own text, which may name columns.
    """
    name, topic = field.name or context, field.topic or context
    label = name if page.names(name) else topic  # a description also names other things, as in "with tax"

    def ask(shown: str) -> Work[Text]:
        # Told the form of a date, a small model converts it, and wrongly.
        prompt = replace(asker, shown=shown).prompt(
            context, f"{_DATE_FORM.sub('', question)} {BRIEFLY}".strip()
        )
        return asker.write(prompt, _VALUE_TOKENS, logprobs=True)

    def taken(text: Text, probability: float, answer: str) -> tuple[Quote, bool] | None:
        """Also tells whether the page labels it as what was asked for."""
        value, found = _as_field(page, field, answer, keeps_lines=probability > _RAMBLING)
        if found is None or not has_shape(name, found.text):
            return None
        return Quote(value, page.confidence(found, probability, label), text), page.labels(found, label)

    works: list[Work] = [ask(asker.shown)]
    if may_lack and asker.checks and field.name:
        works.append(asker.log_odds("", f"Does the text give the {field.name}?"))
    text, *odds = yield from together(works)
    probability, is_there = _probability(text), asker.chance(odds[0]) if odds else 1.0
    dates = page.dates() if _is_a_date(field) else []
    if len(dates) == 1 and name == "date":  # there is nothing to choose
        only = taken(text, max(probability, _ONLY_DATE), dates[0])
        return only and only[0]
    first, is_labelled = taken(text, probability, text.text) or (None, False)
    if first and (is_labelled or (probability >= _SETTLED and is_there >= 0.5)):
        return first
    # Among fewer lines, a small model finds what it passed over.
    if is_there >= 0.5 and (lines := page.shown(label, only_named=True)) not in ("", asker.shown):
        again = yield from ask(lines)
        second, is_labelled = taken(again, _probability(again), again.text) or (None, False)
        rival = first.confidence if first else 0.0
        if second and is_labelled and second.confidence > rival:
            return second._replace(confidence=_SECOND * second.confidence**2 / (second.confidence + rival))
    if first:
        yes, no = probability * is_there, (1 - probability) * (1 - is_there)
        return Quote(None, no / (yes + no), text) if no > yes else first
    if is_there < 0.5 and (dates or may_need_print(topic) or page.lacks_numbers_of(text.text)):
        return Quote(None, 1 - is_there * probability, text)
    # Held to the form of a date, the model would make one up.
    guess = taken(text, UNFOUNDED / len(dates), dates[0]) if dates else None
    return guess and guess[0]


def has_shape(name: str, value: str) -> bool:
    return all(shape.search(value) for called, shape in _SHAPES.items() if called.search(name))


def _probability(text: Text) -> float:
    return math.exp(sum(text.logprobs)) if text.finish_reason == "stop" else 0.0


def _is_a_date(field: Field) -> bool:
    takes_only_dates = field.accepts("2001-02-03") and not field.accepts("2001-92-03")
    return field.value_type.kind == "string" and (takes_only_dates or "date" in field.name.split())


def _as_field(page: PageText, field: Field, answer: str, keeps_lines: bool) -> tuple[Any, PageValue | None]:
    kind, said = field.value_type, field.topic
    forms: list[tuple[Any, PageValue]] = []
    if kind.kind != "string":
        if (found := page.find_number(answer)) and ("%" not in answer or _RATE.search(said)):
            number = float(found.value)
            forms = [(int(one) if one.is_integer() else one, found) for one in (number, abs(number))]
    else:
        order = _ORDER.search(said)
        if date := page.find_date(answer, order and order[1].lower() == "month"):
            forms = [(date.value, date)]
        if (form := _DATE_FORM.search(said)) and date:
            codes = re.sub("YYYY|YY|MM|DD", lambda part: _DATE_CODES[part[0]], form[0].upper())
            forms = [(datetime.date.fromisoformat(str(date.value)).strftime(codes), date), *forms]
        elif not (date and "8601" in said) and (found := _as_text(page, answer)):
            value = found.value if keeps_lines or "address" in said else found.text.partition("\n")[0]
            forms = [(kind.shortened(value), found), *forms]
    return next((form for form in forms if field.accepts(form[0])), (None, None))


def _as_text(page: PageText, answer: str) -> PageValue | None:
    """A date that the model has put in another form is still the page's. No date or amount is mended."""
    if _AMOUNT.fullmatch(amount := answer.removesuffix(".")):
        found = page.find_number(amount)
        return found and found._replace(value=amount if found.text in amount else found.text)
    if found := page.find_text(answer, may_mend=False):
        return found._replace(value=_SENTENCE_END.sub("", str(found.value)))
    if found := page.find_date(answer):
        return found._replace(value=found.text)
    return None if dates_in(answer) else page.find_text(answer)
