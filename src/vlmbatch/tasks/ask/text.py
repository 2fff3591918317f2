"""Answers a question in words, and checks what small models get wrong: a yes, and a premise."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlmbatch.engine.requests import Text
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.confidence import logprob_up_to, of_words
from vlmbatch.tasks.ask.page import UNFOUNDED, PageText
from vlmbatch.tasks.ask.questions import Form, form_of
from vlmbatch.tasks.ask.quoting import BRIEFLY, asks_for_a_value, asks_for_the_text, in_words, is_unfounded
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.sentences import bare
from vlmbatch.tasks.templates import message

_VERDICT = re.compile(r"(yes|no)(?=\s*(?:[.,!:;]|\Z))", re.IGNORECASE)
# The log-odds below which a premise is false. A count is 0 as soon as that is the likelier.
_ABSENT = {"count": 0.0, "open": -2.2}
_BARELY = {
    "closed": "Answer yes or no.",
    "count": "Answer with a number.",
    "choice": "Answer with one of these, and nothing more.",
}


class WordedAnswer(NamedTuple):
    text: Text
    confidence: float | None


def answer_in_words(asker: Asker, question: str, number: int) -> Work[WordedAnswer]:
    def scored(text: str, confidence: float) -> WordedAnswer:
        return WordedAnswer(asker.scored(text, confidence), confidence)

    if not asker.model.can_score:
        return (yield from _as_the_model_says(asker, question, number))
    form, page = form_of(question) if asker.checks else Form("open"), asker.page
    if form.kind == "closed" and form.is_plain and asker.task.system is None:
        return scored(*(yield from _verdict(asker, form)))
    if form.options and asker.task.system is None:  # asked for one of several, a small model takes the first
        each = yield from together(asker.log_odds(one) for _, one in form.options)
        logs = np.multiply(each, asker.sample.prepared.scale)
        shares = np.exp(logs - np.logaddexp.reduce(logs))
        return scored(form.options[shares.argmax()][0], float(shares.max()))
    task = asker.task
    is_steered = task.max_tokens or task.stop or task.temperature or task.system is not None
    if page and page.has_print and asks_for_the_text(question) and not is_steered:
        return scored(*page.transcript())  # the model could only miscopy it
    if page and page.has_print and (asked := _for_a_page(asker, page, form, question)):
        text = yield from asker.write(asker.prompt(asked), logprobs=True)
        words, confidence = in_words(page, text, question)
        return WordedAnswer(replace(text, text=bare(words)), confidence)
    if form.kind == "count" and form.is_plain:
        question = f"{form.question} Answer with a number."  # in a sentence, a small model says two
    premises: list[Work] = [asker.log_odds(form.premise)] if form.premise and asker.sees else []

    def settled(text: str) -> str:
        """Streams nothing that may be taken back."""
        return "" if asker.checks and _VERDICT.match(text) else text.removesuffix(".")

    streams = None if premises else settled
    writing = asker.write(asker.prompt(question), settled=streams, number=number, logprobs=True)
    text, *odds = yield from together([writing, *premises])
    if odds and odds[0] < _ABSENT[form.kind]:
        return scored(str(message(form.denial, asker.sample.media, asker.cells)[-1]), asker.chance(-odds[0]))
    if form.question and (written := _VERDICT.match(text.text)):
        verdict, confidence = yield from _verdict(asker, form)
        if verdict.lower() != written[1].lower():
            text = yield from asker.write(asker.prompt(question, lead=verdict), logprobs=True)
            text = replace(text, text=verdict + " " * text.text[:1].isalnum() + text.text)
        return WordedAnswer(replace(text, text=bare(text.text)), confidence)
    return _vetted(asker, question, text, of_words(text, question) * math.prod(map(asker.chance, odds)))


def _as_the_model_says(asker: Asker, question: str, number: int) -> Work[WordedAnswer]:
    """Nothing is checked, but a plain question still gets a bare answer, which a condition can test."""
    form = form_of(question)
    is_plain = form.is_plain and asker.task.system is None
    asked = f"{form.question} {_BARELY[form.kind]}" if is_plain else question
    text = yield from asker.write(asker.prompt(asked), number=number, logprobs=True)
    if is_plain and form.kind == "closed" and (verdict := _VERDICT.match(text.text.strip("*"))):
        confidence = math.exp(logprob_up_to(text, text.text.index(verdict[1]) + len(verdict[1])))
        text = replace(text, text=verdict[1].capitalize(), finish_reason="stop")
    else:
        confidence = of_words(text, question)
    return _vetted(asker, question, text, confidence if text.pieces else None)


def _vetted(asker: Asker, question: str, text: Text, confidence: float | None) -> WordedAnswer:
    """What is counted in a photo need not be printed in it."""
    page = asker.page
    is_checked = page and (page.is_document or form_of(question).kind != "count")
    if page and confidence and is_checked and is_unfounded(page, text.text, question):
        confidence *= UNFOUNDED
    return WordedAnswer(replace(text, text=bare(text.text)), confidence)


def _for_a_page(asker: Asker, page: PageText, form: Form, question: str) -> str:
    """Words a question for a value in the text. It has no premise, as no customer is seen on an invoice."""
    if asker.task.temperature or asker.task.system is not None:
        return ""
    if form.kind == "count":
        is_stated = form.is_plain and page.is_for_all and page.names(question)
        return f"{form.question} Answer with a number." if is_stated else ""
    is_in_text = page.is_document or page.names(question) or not form.premise
    return f"{question} {BRIEFLY}" if is_in_text and asks_for_a_value(question) else ""


def _verdict(asker: Asker, form: Form) -> Work[tuple[str, float]]:
    odds = yield from asker.log_odds(form.question)
    return "Yes" if odds > 0 else "No", asker.chance(abs(odds))
