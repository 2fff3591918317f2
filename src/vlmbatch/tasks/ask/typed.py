"""Fills in one field of a schema, as a question of its own.

Writing a whole object, a small model copies from field to field and never uses null. So booleans and enums
are scored, and a value that may be missing must be confirmed.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vlmbatch.engine.requests import Text
from vlmbatch.errors import RowError
from vlmbatch.models.prompter import Message
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.confidence import FieldName, confidences
from vlmbatch.tasks.ask.fields import Field
from vlmbatch.tasks.ask.questions import count_question, form_of
from vlmbatch.tasks.ask.value_types import ValueType
from vlmbatch.tasks.base import Steps
from vlmbatch.tasks.labels import OTHER_LABEL
from vlmbatch.tasks.scoring import Choices, spoken
from vlmbatch.tasks.yes_no import YES_AND_NO, Check, presence_question, probability

LEFT_OUT = object()  # the value of an optional field that the row has nothing for
_NOTHING = re.compile(r"none|nothing|null|absent|neither|n/?a|not (?:applicable|present|visible)")
_UNSURE = re.compile(r"unclear|unsure|uncertain|not sure|can(?:no|')t tell|indeterminate|undetermined|maybe")
_SHORTLIST, _LEAST_SHARE = 3, 0.1  # of an enum's choices, those that are checked
_MOST_CLAIMS = 40  # the choices of a list that are worth a question each
_UNCONFIRMED = -1.0  # the mean log-odds that a value holds and that its subject is there


class FieldAnswer(NamedTuple):
    value: Any
    confidence: dict[FieldName, float | None]  # under None, or for each key of a whole object
    text: Text


class CutOff(RowError):
    def __init__(self, field: Field, text: Text) -> None:
        answer = f"The answer for {'.'.join(field.path)}" if field.path else "The answer"
        causes = {
            "repetition": "fell into a loop before its JSON ended; `raw` has its text",
            "length": f"was cut off at {len(text.tokens)} tokens; raise --max-tokens, or see `raw`",
            "stop": "is not complete JSON; `raw` has its text",
        }
        super().__init__("parse", f"{answer} {causes[text.finish_reason]}.")
        self.text = text


class FieldAsker:
    def __init__(self, asker: Asker, field: Field, fields: Sequence[Field], questions: Sequence[str]) -> None:
        self._asker, self._field, self._type = asker, field, field.value_type
        self._own = _own_question(field, fields, questions)
        # Another field's question of yes or no would be answered in this one's place.
        others = {_own_question(one, fields, questions) for one in fields}
        self._context = self._own or "\n".join(one for one in questions if one not in others)

    def value(self) -> Steps[FieldAnswer]:
        asker, field, kind = self._asker, self._field, self._type
        choices = sorted(one for one in kind.choices if field.accepts(one))
        if asker.checks and kind.kind == "boolean" and field.accepts(True) and field.accepts(False):
            return (yield from self._yes_or_no(True, False))
        answers = {one.lower(): one for one in choices if not self._is_fallback(one)}
        if asker.checks and set(answers) in map(set, YES_AND_NO):
            return (yield from self._yes_or_no(*(answers[one] for one in sorted(answers, reverse=True))))
        if choices and all(choices) and not asker.task.temperature and len(choices) + self._may_lack > 1:
            return (yield from self._choose(choices))
        listed = kind.item.choices if asker.checks and kind.item else ()
        if 0 < len(listed) <= _MOST_CLAIMS and (chosen := (yield from self._choose_several(listed))):
            return chosen
        if asker.checks and asker.sees and kind.kind == "integer" and (counted := (yield from self._count())):
            return counted
        return (yield from self._write_and_confirm())

    def _yes_or_no(self, yes: Any, no: Any) -> Steps[FieldAnswer]:
        asker, name, description = self._asker, self._field.name, self._type.description
        if self._own or not (name or description):
            check = asker.yes_no.question(asker.message(form_of(self._context).question or self._context))
        elif (form := form_of(description or name)).kind == "closed" and "?" in (description or name):
            check = asker.yes_no.question(asker.message(self._context, form.question))
        else:
            is_named = name.rpartition(" ")[2][:4] in description.lower()
            check = self._claim(description if is_named else ": ".join(filter(None, [name, description])))
        _, (odds,) = yield from asker.run([], [check])
        return self._scored(yes if odds > 0 else no, probability(abs(odds)))

    def _choose(self, choices: list[str]) -> Steps[FieldAnswer]:
        """Likelihoods only rank the choices, so the model is then asked whether the best ones hold."""
        asker = self._asker
        fallbacks = [one for one in choices if asker.checks and self._is_fallback(one)]
        if len(fallbacks) == len(choices):
            fallbacks = []
        choices = [one for one in choices if one not in fallbacks]
        key = self._field.path[-1] if self._field.path else "answer"
        lead = json.dumps({key: ""}, ensure_ascii=False)[:-2]
        # Written token by token, a choice would be settled by its first token.
        scored = Choices(asker.model, [_spellings(one, choices) for one in choices], [('"', "")])
        prompt = asker.model.prompt(self._message(key), asker.task.system, lead)
        (result,), _ = yield from asker.run([scored.branch(prompt)])
        logs = scored.logprobs(result)
        logs -= np.logaddexp.reduce(logs)
        order = np.argsort(-logs, kind="stable")[:_SHORTLIST]
        best = [index for index in order if logs[index] - logs[order[0]] >= math.log(_LEAST_SHARE)]
        if not (asker.checks and (fallbacks or self._may_lack)):
            return self._scored(choices[best[0]], math.exp(logs[best[0]]))
        checks = [self._claim(self._stated(choices[index])) for index in best]
        _, odds = yield from asker.run([], checks + [self._presence()] * (len(fallbacks) > 1))
        weights = [
            logs[index] + math.log(probability(one) or 1e-300) for index, one in zip(best, odds, strict=False)
        ]
        place = int(np.argmax(weights))
        if odds[place] > 0:
            share = math.exp(weights[place] - np.logaddexp.reduce(weights))
            return self._scored(choices[best[place]], share * probability(odds[place]))
        # With `other` and `none`, it matters whether there is any such thing.
        fallbacks.sort(key=lambda one: bool(_NOTHING.fullmatch(_words(one))) == (odds[-1] > 0))
        return self._scored(fallbacks[0] if fallbacks else self._lack, probability(-odds[place]))

    def _choose_several(self, listed: tuple[str, ...]) -> Steps[FieldAnswer | None]:
        """Gives the choices that hold, the likeliest first; or None if the schema takes no such list."""
        choices = sorted(one for one in listed if not self._is_fallback(one))
        _, odds = yield from self._asker.run([], [self._claim(self._stated(one)) for one in choices])
        ranked = sorted(zip(odds, choices, strict=True), reverse=True)
        holding = sum(one > 0 for one in odds)
        confidence = math.prod(probability(abs(one)) for one in odds)
        lists = [] if holding else [[], *([one] for one in listed if one not in choices)]
        for length in sorted(range(len(ranked) + 1), key=lambda length: abs(length - holding)):
            lists.append([choice for _, choice in ranked[:length]])
        return next((self._scored(one, confidence) for one in lists if self._field.accepts(one)), None)

    def _count(self) -> Steps[FieldAnswer | None]:
        """Gives None for a number that counts nothing."""
        asker = self._asker
        question = "" if self._own else count_question(self._field.own_name, self._type.description)
        if (form := form_of(self._own or question)).kind != "count":
            return None

        def message(text: str) -> Message:
            return asker.message(text) if self._own else asker.message(self._context, text)

        premises = [asker.yes_no.question(message(form.premise))] * bool(
            form.premise and self._field.accepts(0)
        )
        prompt = asker.model.prompt(message(f"{form.question} Answer with a number."), asker.task.system)
        branch = asker.task.branch(
            asker.sample.streaming(None), asker.model, prompt, min(asker.token_limit, 8)
        )
        branch = replace(branch, goal=replace(branch.goal, logprobs=True))  # type: ignore[type-var]
        (text,), odds = yield from asker.run([branch], premises)
        if odds and odds[0] < 0:
            return self._scored(0, probability(-odds[0]))
        number = re.fullmatch(r"(\d{1,6})\.?", text.text)
        if not (number and self._field.accepts(int(number[1]))):
            return None
        digits = len(asker.model.vocabulary.continuation("\n", number[1]))
        return self._scored(int(number[1]), math.exp(sum(text.logprobs[:digits])))

    def _write_and_confirm(self) -> Steps[FieldAnswer]:
        asker, field, kind = self._asker, self._field, self._type
        # A small model leaves every list empty that may be, so it must name an item, which is then checked.
        may_be_empty = (
            kind.kind == "array" and field.accepts([]) and bool(kind.item and kind.item.kind != "null")
        )
        confirms = asker.checks and bool(field.path) and (self._may_lack or may_be_empty)
        written = yield from self._write(is_filled=confirms and may_be_empty)
        value = written.value[0] if isinstance(written.value, list) and written.value else written.value
        if not confirms or value is None or self._is_given(words := _as_words(value)):
            return written
        _, odds = yield from asker.run([], [self._claim(self._stated(words)), self._presence()])
        if odds[0] < 0 and np.mean(odds) < _UNCONFIRMED:
            return self._scored([] if may_be_empty else self._lack, probability(-float(np.mean(odds))))
        return written

    def _write(self, is_filled: bool, overruns: bool = True) -> Steps[FieldAnswer]:
        asker, field = self._asker, self._field
        key = field.path[-1] if field.path else None
        prompt = asker.model.prompt(self._message(key), asker.task.system)
        grammar = asker.model.vocabulary.grammar(field.written(overruns, is_filled))
        branch = asker.task.branch(
            asker.sample.streaming(None), asker.model, prompt, asker.token_limit, grammar=grammar
        )
        (text,), _ = yield from asker.run([branch])
        try:
            if text.finish_reason != "stop":
                raise CutOff(field, text)
            whole = json.loads(text.text)
            value = self._type.shortened(whole if key is None else whole[key])
        except (ValueError, RecursionError) as error:
            raise CutOff(field, text) from error
        if (
            overruns
            and field.written(True, False) != field.written(False, False)
            and not field.accepts(value)
        ):
            return (yield from self._write(is_filled, overruns=False))
        kind = self._type if key is None else ValueType("object", {key: self._type})
        found = confidences(kind, text, asker.model.vocabulary)
        return FieldAnswer(value, found if key is None else {None: found[key]}, text)

    def _message(self, key: str | None) -> Message:
        """Asks for the value in words, which small models follow, and then as JSON."""
        kind, name = self._type, self._field.name
        question = kind.description if kind.description.endswith("?") else ""
        if question:
            kind = replace(kind, description="")
        elif name and not self._own and kind.kind != "boolean":
            question = f"What {'are' if kind.kind == 'array' else 'is'} the {name}?"
        outline = (kind if key is None else ValueType("object", {key: kind})).outline()
        return self._asker.message(self._context, f"{question}\nAnswer in JSON: {outline}".lstrip("\n"))

    def _claim(self, text: str) -> Check:
        context = "" if self._own and self._asker.sees else self._context
        return self._asker.yes_no.claim(self._asker.message(context), text)

    def _presence(self) -> Check:
        name = self._field.name or "answer"
        if not self._asker.sees:
            return self._claim(f"mentions the {name}")
        text = presence_question(name, is_plural=self._type.kind == "array" or None)
        return self._asker.yes_no.question(self._asker.message("", text))

    def _stated(self, value: str) -> str:
        return ": ".join(filter(None, [self._field.name, spoken(value)]))

    def _is_given(self, words: str) -> bool:
        """Tells whether a value stands in the row's own text, so that the picture need not show it."""
        cells = self._asker.cells
        text = self._context if cells is None else " ".join(map(str, cells.values()))
        return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE))

    def _is_fallback(self, choice: str) -> bool:
        """Tells whether a choice, such as `none`, `other` or `no animal`, means that no other one fits."""
        words = _words(choice)
        denied = re.fullmatch(r"(?:no|not|non)[ -](?:an? )?(\w+?)s?(?: visible| present)?", words)
        others = " ".join([self._field.name, *(_words(one) for one in self._type.choices if one != choice)])
        if denied and (denied[1] in others or not self._field.name):
            return True
        return any(pattern.fullmatch(words) for pattern in (_NOTHING, _UNSURE, OTHER_LABEL))

    @property
    def _may_lack(self) -> bool:
        return not self._field.is_required or self._field.accepts(None)

    @property
    def _lack(self) -> Any:
        return None if self._field.accepts(None) else LEFT_OUT

    def _scored(self, value: Any, confidence: float) -> FieldAnswer:
        text = self._asker.scored(
            json.dumps(None if value is LEFT_OUT else value, ensure_ascii=False), confidence
        )
        return FieldAnswer(value, {None: confidence}, text)


def _own_question(field: Field, fields: Sequence[Field], questions: Sequence[str]) -> str:
    """Finds the user's question that asks for just this field: by name, or as the only one of its kind."""
    if not field.path:
        return "\n".join(questions)
    kind = {"boolean": "closed", "integer": "count"}.get(field.value_type.kind)
    if field.value_type.description or not kind:
        return ""
    fitting = [one for one in questions if form_of(one).kind == kind]
    if sum(one.value_type.kind == field.value_type.kind for one in fields) > 1 or len(fitting) > 1:
        words = set(field.name.split()) - {"is", "has", "count", "num", "number", "of", "a", "in"}
        fitting = [one for one in fitting if words and all(word in one.lower() for word in words)]
    return fitting[0] if len(fitting) == 1 else ""


def _words(choice: str) -> str:
    return spoken(choice).lower()


def _as_words(value: Any) -> str:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return ", ".join(_as_words(one) for one in parts if one is not None)
    return str(value)


def _spellings(choice: str, choices: Sequence[str]) -> list[str]:
    """The model is not shown the choices, so it may write one in another case."""
    words = spoken(choice)
    return [choice, *({words, words.lower(), words[0].upper() + words[1:]} - set(choices))]
