"""Answers a question in words, and checks what small models get wrong: a yes, and a premise."""

import re
from dataclasses import replace

import numpy as np

from vlmbatch.engine.requests import Text
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.questions import Form, form_of
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.sentences import bare
from vlmbatch.tasks.yes_no import probability

_VERDICT = re.compile(r"(yes|no)(?=\s*(?:[.,!:;]|\Z))", re.IGNORECASE)
# The log-odds below which a premise is false. A count is 0 as soon as that is the likelier.
_ABSENT = {"count": 0.0, "open": -2.2}


def answer_in_words(asker: Asker, question: str, number: int) -> Work[Text]:
    form = form_of(question) if asker.checks else Form("open")
    if form.kind == "closed" and form.is_plain and asker.task.system is None:
        return asker.scored(*(yield from _verdict(asker, form)))
    if form.options and asker.task.system is None:  # asked for one of several, a small model takes the first
        each = yield from together(asker.log_odds(one) for _, one in form.options)
        shares = np.exp(each - np.logaddexp.reduce(each))
        return asker.scored(form.options[shares.argmax()][0], shares.max())
    if form.kind == "count" and form.is_plain:
        question = f"{form.question} Answer with a number."  # in a sentence, a small model says two
    premises: list[Work] = [asker.log_odds(form.premise)] if form.premise and asker.sees else []

    def settled(text: str) -> str:
        """Streams nothing that may be taken back."""
        return "" if asker.checks and _VERDICT.match(text) else text.removesuffix(".")

    writing = asker.write(asker.prompt(question), settled=None if premises else settled, number=number)
    text, *odds = yield from together([writing, *premises])
    if odds and odds[0] < _ABSENT[form.kind]:
        return asker.scored(str(asker.message(form.denial)[-1]), probability(-odds[0]))
    if form.question and (written := _VERDICT.match(text.text)):
        verdict, _ = yield from _verdict(asker, form)
        if verdict.lower() != written[1].lower():
            text = yield from asker.write(asker.prompt(question, lead=verdict))
            text = replace(text, text=verdict + " " * text.text[:1].isalnum() + text.text)
    return replace(text, text=bare(text.text))


def _verdict(asker: Asker, form: Form) -> Work[tuple[str, float]]:
    odds = yield from asker.log_odds(form.question)
    return "Yes" if odds > 0 else "No", probability(abs(odds))
