"""Answers a question in words, and checks what small models get wrong: a yes, and a premise."""

import re
from dataclasses import replace

import numpy as np

from vlmbatch.engine.requests import Branch, Text
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.questions import Form, form_of
from vlmbatch.tasks.base import Work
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
        _, odds = yield from asker.run(
            [], [asker.yes_no.question(asker.message(one)) for _, one in form.options]
        )
        shares = np.exp(odds - np.logaddexp.reduce(odds))
        return asker.scored(form.options[shares.argmax()][0], shares.max())
    if form.kind == "count" and form.is_plain:
        question = f"{form.question} Answer with a number."  # in a sentence, a small model says two
    premises = [asker.yes_no.question(asker.message(form.premise))] if form.premise and asker.sees else []
    branch = _branch(asker, question, None if premises else number)
    (text,), odds = yield from asker.run([branch], premises)
    if odds and odds[0] < _ABSENT[form.kind]:
        return asker.scored(str(asker.message(form.denial)[-1]), probability(-odds[0]))
    if form.question and (written := _VERDICT.match(text.text)):
        verdict, _ = yield from _verdict(asker, form)
        if verdict.lower() != written[1].lower():
            (text,), _ = yield from asker.run([_branch(asker, question, None, verdict)])
            text = replace(text, text=verdict + " " * text.text[:1].isalnum() + text.text)
    return replace(text, text=bare(text.text))


def _verdict(asker: Asker, form: Form) -> Work[tuple[str, float]]:
    _, (odds,) = yield from asker.run([], [asker.yes_no.question(asker.message(form.question))])
    return "Yes" if odds > 0 else "No", probability(abs(odds))


def _branch(asker: Asker, question: str, number: int | None, lead: str = "") -> Branch[Text]:
    """Streams as the answer with that `number`, but nothing that may be taken back."""

    def settled(text: str) -> str:
        return "" if asker.checks and _VERDICT.match(text) else text.removesuffix(".")

    sample = asker.sample.streaming(None if number is None else settled)
    prompt = asker.model.prompt(asker.message(question), asker.task.system, lead)
    return asker.task.branch(sample, asker.model, prompt, asker.token_limit, number or 0)
