"""Fills in one field of a schema, as a question of its own.

Writing a whole object, a small model copies from field to field and never uses null. So booleans and enums
are scored, and a value that may be missing must be confirmed.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vlmbatch.engine.requests import Prompt, Text
from vlmbatch.errors import RowError
from vlmbatch.results.checks import misfit
from vlmbatch.tasks import tags
from vlmbatch.tasks.ask.asker import Asker
from vlmbatch.tasks.ask.confidence import FieldName, confidences
from vlmbatch.tasks.ask.fields import Field
from vlmbatch.tasks.ask.page import UNFOUNDED, PageText
from vlmbatch.tasks.ask.questions import count_question, form_of
from vlmbatch.tasks.ask.quoting import has_shape, is_quoted, is_unfounded, quote
from vlmbatch.tasks.ask.reading import may_need_print
from vlmbatch.tasks.ask.value_types import ValueType
from vlmbatch.tasks.base import Work
from vlmbatch.tasks.labels import OTHER_LABEL
from vlmbatch.tasks.lockstep import together
from vlmbatch.tasks.scoring import Choices, spoken
from vlmbatch.tasks.styles import STYLES
from vlmbatch.tasks.yes_no import YES_AND_NO, presence_question, probability

LEFT_OUT = object()  # the value of an optional field that the row has nothing for
_NOTHING = re.compile(r"none|nothing|null|absent|neither|n/?a|not (?:applicable|present|visible)")
_UNSURE = re.compile(r"unclear|unsure|uncertain|not sure|can(?:no|')t tell|indeterminate|undetermined|maybe")
_SHORTLIST, _LEAST_SHARE = 3, 0.1  # of an enum's choices, those that are checked
_MOST_CLAIMS = 40  # the choices of a list that are worth a question each
_NO_LIST = re.compile(r"""\A[^\[]*\[(?:\]|"[\],'"])""")  # a list that is empty, or begins with punctuation
_LEAD_IN = re.compile(
    r"\A(?:(?:set to )?true (?:if|when)|(?:indicates )?whether(?: or not)?) ", re.IGNORECASE
)
_COUNT_TOKENS, _LIST_TOKENS = 8, 64
_REFUTED, _BARELY = -3.0, 1.0  # log-odds
_UNCONFIRMED = -1.0  # the mean log-odds that a value holds and that its subject is there


class FieldAnswer(NamedTuple):
    value: Any
    confidence: dict[FieldName, float | None]  # under None, or for each key of a whole object
    text: Text


class CutOff(RowError):
    def __init__(self, field: Field, text: Text, fault: str | None = None) -> None:
        answer = f"The answer for {'.'.join(field.path)}" if field.path else "The answer"
        wrong = f"does not fit the schema: {fault}" if fault else "is not complete JSON"
        causes = {
            "repetition": "fell into a loop before its JSON ended; `raw` has its text",
            "length": f"was cut off at {text.output_tokens} tokens; raise --max-tokens, or see `raw`",
            "stop": f"{wrong}; `raw` has its text",
        }
        super().__init__("parse", f"{answer} {causes[text.finish_reason]}.")
        self.text = text


def field_values(asker: Asker, fields: Sequence[Field], questions: Sequence[str]) -> Work[list[FieldAnswer]]:
    owned = [_own_question(field, fields, questions) for field in fields]
    # Another field's question of yes or no would be answered in a scored field's place.
    unowned = [one for one in questions if one not in owned]
    return together(
        FieldAsker(asker, field, own, "\n".join(unowned if _kind_asked(field) else questions)).value()
        for field, own in zip(fields, owned, strict=True)
    )


class FieldAsker:
    def __init__(self, asker: Asker, field: Field, own_question: str, context: str) -> None:
        self._field, self._type = field, field.value_type
        self._own, self._context = own_question, own_question or context
        self._asker = asker.about(f"{field.topic}\n{self._context}".strip())

    def value(self) -> Work[FieldAnswer]:
        asker, field, kind = self._asker, self._field, self._type
        if not asker.model.can_score:
            return self._vetted((yield from self._write_whole()))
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
        if (page := asker.page) and page.has_print and (quoted := (yield from self._quote(page))):
            return quoted
        if asker.checks and asker.sees and kind.kind == "integer" and (counted := (yield from self._count())):
            return self._vetted(counted) if page and page.is_document else counted
        return self._vetted((yield from self._write_and_confirm()))

    def _quote(self, page: PageText) -> Work[FieldAnswer | None]:
        """Gives None for a field that is not taken from the page."""
        asker, field, kind = self._asker, self._field, self._type
        topic = field.topic or self._context
        is_simple = kind.kind in ("string", "number", "integer") and not (
            kind.choices or asker.task.temperature
        )
        if not (is_simple and topic and is_quoted(field.name or topic)):
            return None
        if kind.kind == "integer" and form_of(self._count_question).kind == "count" and not page.names(topic):
            return None
        if self._own or "?" in kind.description:
            question = kind.description
        else:
            remark = f" ({kind.description.rstrip('.')})" if kind.description else ""
            question = f"What is the {field.name or 'answer'}{remark}?"
        if not (quoted := (yield from quote(asker, page, field, self._context, question, self._may_lack))):
            return None
        value = self._lack if quoted.value is None else quoted.value
        return FieldAnswer(value, {None: quoted.confidence}, quoted.text)

    def _vetted(self, answer: FieldAnswer) -> FieldAnswer:
        """A value that should be in the picture's text, and is not, loses most of its confidence."""
        page, field = self._asker.page, self._field
        if page is None or (self._type.bounds and not page.is_document):
            return answer
        confidence = dict(answer.confidence)
        for key, own in answer.confidence.items():
            value = answer.value if key is None else answer.value.get(key)
            if own is None or value is None or value is LEFT_OUT or isinstance(value, bool) or value == []:
                continue
            name, words = spoken(key) if key else field.name or self._context, _as_words(value)
            is_misshapen = not has_shape(name, words)
            if self._is_given(words) or not (is_misshapen or is_unfounded(page, words, name)):
                continue
            # A model that is sure may have read handwriting that the reader missed.
            is_made_up = own < 0.5 and (may_need_print(name) or page.lacks_numbers_of(words))
            if key is None and self._may_lack and is_quoted(name) and (is_misshapen or is_made_up):
                return self._scored(self._lack, max(1 - own, 0.5))
            confidence[key] = own * UNFOUNDED
        return answer._replace(confidence=confidence)

    def _yes_or_no(self, yes: Any, no: Any) -> Work[FieldAnswer]:
        asker, name, description = self._asker, self._field.name, self._type.description
        if self._own or not (name or description):
            odds = yield from asker.log_odds(form_of(self._context).question or self._context)
        elif (form := form_of(description or name)).kind == "closed" and "?" in (description or name):
            odds = yield from asker.log_odds(self._context, form.question)
        else:
            description = _LEAD_IN.sub("", description)
            is_named = name.rpartition(" ")[2][:4] in description.lower()
            claim = description if is_named else ": ".join(filter(None, [name, description]))
            odds = yield from self._claim(claim)
        return self._scored(yes if odds > 0 else no, asker.chance(abs(odds)))

    def _choose(self, choices: list[str]) -> Work[FieldAnswer]:
        """Likelihoods only rank the choices, so the model is then asked whether the best ones hold."""
        asker = self._asker
        fallbacks = [one for one in choices if asker.checks and self._is_fallback(one)]
        if len(fallbacks) == len(choices):
            fallbacks = []
        choices = [one for one in choices if one not in fallbacks]
        key = self._field.path[-1] if self._field.path else "answer"
        lead = json.dumps({key: ""}, ensure_ascii=False)[:-2]
        if is_checked := asker.checks and (fallbacks or self._may_lack):
            asker.expect_another_round()
        # Written token by token, a choice would be settled by its first token.
        scored = Choices(asker.model, [_spellings(one, choices) for one in choices], [('"', "")])
        logs = scored.logprobs((yield from scored.score(self._prompt(key, lead))))
        logs -= np.logaddexp.reduce(logs)
        order = np.argsort(-logs, kind="stable")[:_SHORTLIST]
        best = [index for index in order if logs[index] - logs[order[0]] >= math.log(_LEAST_SHARE)]
        if not is_checked:
            return self._scored(choices[best[0]], math.exp(logs[best[0]]))
        checks = [self._has_value(choices[index]) for index in best]
        odds = yield from together(checks + [self._presence()] * (len(fallbacks) > 1))
        weights = [
            logs[index] + math.log(probability(one) or 1e-300) for index, one in zip(best, odds, strict=False)
        ]
        place = int(np.argmax(weights))
        if 0 < odds[place] < _BARELY and any(_NOTHING.fullmatch(_words(one)) for one in fallbacks):
            # The best of several checks may pass by chance, so ask whether there is any such thing.
            is_there = odds[-1] if len(fallbacks) > 1 else (yield from self._presence())
            odds[place] = (odds[place] + is_there) / 2
        # People often leave out `required` by oversight, so a field that is only optional is seldom dropped.
        if odds[place] > (0 if fallbacks or self._field.accepts(None) else _REFUTED):
            share = math.exp(weights[place] - np.logaddexp.reduce(weights))
            return self._scored(choices[best[place]], share * asker.chance(odds[place]))
        # With `other` and `none`, it matters whether there is any such thing.
        fallbacks.sort(key=lambda one: bool(_NOTHING.fullmatch(_words(one))) == (odds[-1] > 0))
        return self._scored(fallbacks[0] if fallbacks else self._lack, asker.chance(-odds[place]))

    def _choose_several(self, listed: tuple[str, ...]) -> Work[FieldAnswer | None]:
        """Gives the choices that hold, the likeliest first; or None if the schema takes no such list."""
        choices = sorted(one for one in listed if not self._is_fallback(one))
        odds = yield from together(map(self._has_value, choices))
        ranked = sorted(zip(odds, choices, strict=True), reverse=True)
        holding = sum(one > 0 for one in odds)
        lists = [] if holding else [[], *([one] for one in listed if one not in choices)]
        for length in sorted(range(len(ranked) + 1), key=lambda length: abs(length - holding)):
            lists.append([choice for _, choice in ranked[:length]])
        return self._first_valid(lists, odds)

    def _count(self) -> Work[FieldAnswer | None]:
        """Gives None for a number that counts nothing."""
        asker = self._asker
        if (form := form_of(self._count_question)).kind != "count":
            return None

        def put(text: str) -> tuple[str, str]:
            """The user's own question may name columns, so it is the template."""
            return (text, "") if self._own else (self._context, text)

        premises = [asker.log_odds(*put(form.premise))] if form.premise and self._field.accepts(0) else []
        prompt = asker.prompt(*put(f"{form.question} Answer with a number."))
        works: list[Work] = [asker.write(prompt, _COUNT_TOKENS, logprobs=True), *premises]
        text, *odds = yield from together(works)
        if odds and odds[0] < 0:
            return self._scored(0, asker.chance(-odds[0]))
        number = re.fullmatch(r"(\d{1,6})\.?", text.text)
        if not (number and self._field.accepts(int(number[1]))):
            return None
        digits = asker.scored(number[1], 1).output_tokens
        is_there = math.prod(map(asker.chance, odds))
        return self._scored(int(number[1]), is_there * math.exp(sum(text.logprobs[:digits])))

    def _write_whole(self) -> Work[FieldAnswer]:
        """A small model may copy "string" from the outline, which a question for each text prevents.

        Those questions also tempt it to answer in prose, so they are kept for a second request.
        """
        written = yield from self._write(overruns=False)
        texts = [key for key, one in self._type.fields.items() if one.kind == "string" and not one.choices]
        if not (isinstance(written.value, dict) and "string" in map(written.value.get, texts)):
            return written
        questions = " ".join(f"What is the {spoken(key)}?" for key in texts)
        self._field = replace(self._field, request=f"{questions}\n{self._field.request}")
        return (yield from self._write(overruns=False))

    def _write_and_confirm(self) -> Work[FieldAnswer]:
        asker, kind = self._asker, self._type
        checks = asker.checks and bool(self._field.path)
        is_list = checks and kind.item is not None and kind.item.kind == "string"
        if is_list or (checks and self._may_lack):
            asker.expect_another_round()
        try:
            written = yield from self._write(gives_up=_NO_LIST.search if is_list else None)
        except CutOff as error:
            if not (is_list and _NO_LIST.search(error.text.text)):
                raise
            return (yield from self._name_and_confirm()) or (yield from self._write())
        if not checks:
            return written
        is_fact = written.value not in (None, []) and not kind.bounds  # a rating is there for any picture
        if not (is_fact and self._may_lack) or self._is_given(words := _as_words(written.value)):
            return written
        if asker.page and asker.page.is_document and is_quoted(self._field.name) and kind.kind != "string":
            return written  # a number is looked for in the text, and not in the picture
        odds = yield from together([self._has_value(words), self._presence()])
        if odds[0] < 0 and np.mean(odds) < _UNCONFIRMED:
            return self._scored(self._lack, asker.chance(-float(np.mean(odds))))
        return written

    def _name_and_confirm(self) -> Work[FieldAnswer | None]:
        """Asks for a list in words, as a small model cannot begin one in JSON, and checks each item."""
        asker, name = self._asker, self._field.name
        remark = f" ({self._type.description})" if self._type.description else ""
        question, lead = f"Which {name}{remark} can be seen? Give a very brief answer.", ""
        if name.endswith(("tags", "keywords")):  # which are not themselves seen
            question, lead = STYLES["tags"].prompt.format("this") + remark, STYLES["tags"].lead
        prompt = asker.prompt(self._context, question, lead)
        text = yield from asker.write(prompt, _LIST_TOKENS, is_complete=tags.is_complete)
        named = tags.tidy(text.text.replace(" and ", ", "), text.finish_reason != "stop").split(", ")
        named = [one for one in named if one and not self._is_fallback(one)]
        odds = yield from together(map(self._has_value, named))
        kept = [one for one, own in zip(named, odds, strict=True) if own > 0]
        return self._first_valid((kept[:length] for length in range(len(kept), -1, -1)), odds)

    def _first_valid(self, lists: Iterable[list[str]], odds: list[float]) -> FieldAnswer | None:
        confidence = math.prod(self._asker.chance(abs(one)) for one in odds)
        return next((self._scored(one, confidence) for one in lists if self._field.accepts(one)), None)

    def _write(
        self, overruns: bool = True, gives_up: Callable[[str], Any] | None = None
    ) -> Work[FieldAnswer]:
        asker, field = self._asker, self._field
        key = field.path[-1] if field.path else None
        schema = field.overrunning_answer if overruns else field.exact_answer
        text = yield from asker.write(self._prompt(key), schema=schema, is_complete=gives_up)
        try:
            if text.finish_reason != "stop" or (gives_up and gives_up(text.text)):
                raise CutOff(field, text)
            whole = json.loads(text.text)
            value = self._type.shortened(whole if key is None else whole[key])
        except (ValueError, RecursionError) as error:
            raise CutOff(field, text) from error
        if not (asker.model.can_score or field.accepts(value)) and (fault := misfit(value, schema)):
            raise CutOff(field, text, fault)  # servers enforce only a part of a schema, or none of it
        if schema != field.exact_answer and not field.accepts(value):
            return (yield from self._write(overruns=False))
        kind = self._type if key is None else ValueType("object", {key: self._type})
        found = confidences(kind, text)
        return FieldAnswer(value, found if key is None else {None: found[key]}, text)

    def _prompt(self, key: str | None, lead: str = "") -> Prompt:
        """Asks for the value in words, which small models follow, and then as JSON."""
        kind, name = self._type, self._field.name
        if self._field.request:
            return self._asker.prompt(self._context, self._field.request)
        question = kind.description if kind.description.endswith("?") else ""
        if question:
            kind = replace(kind, description="")
        elif name and not self._own and kind.kind != "boolean":
            question = f"What {'are' if kind.kind == 'array' else 'is'} the {name}?"
        outline = (kind if key is None else ValueType("object", {key: kind})).outline()
        return self._asker.prompt(self._context, f"{question}\nAnswer in JSON: {outline}".lstrip("\n"), lead)

    def _claim(self, text: str) -> Work[float]:
        context = "" if self._own and self._asker.sees else self._context
        return self._asker.sample.prepared.claim(self._asker.message(context), text)

    def _presence(self) -> Work[float]:
        name = self._field.name or "answer"
        if not self._asker.sees:
            return self._claim(f"mentions the {name}")
        text = presence_question(name, is_plural=self._type.kind == "array" or None)
        return self._asker.log_odds("", text)

    def _has_value(self, value: str) -> Work[float]:
        return self._claim(": ".join(filter(None, [self._field.name, spoken(value)])))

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
        if denied and denied[1] in f"{others} {self._own.lower()}":
            return True
        return any(pattern.fullmatch(words) for pattern in (_NOTHING, _UNSURE, OTHER_LABEL))

    @property
    def _count_question(self) -> str:
        return self._own or count_question(self._field.own_name, self._type.description)

    @property
    def _may_lack(self) -> bool:
        return not self._field.is_required or self._field.accepts(None)

    @property
    def _lack(self) -> Any:
        return None if self._field.accepts(None) else LEFT_OUT

    def _scored(self, value: Any, confidence: float) -> FieldAnswer:
        text = json.dumps(None if value is LEFT_OUT else value, ensure_ascii=False)
        return FieldAnswer(value, {None: confidence}, self._asker.scored(text, confidence))


def _own_question(field: Field, fields: Sequence[Field], questions: Sequence[str]) -> str:
    """Finds the user's question that asks for just this field: by name, or as the only one of its kind."""
    if not field.path:
        return "\n".join(questions)
    kind = _kind_asked(field)
    if field.value_type.description or not kind:
        return ""
    fitting = [one for one in questions if form_of(one).kind == kind]
    if sum(_kind_asked(one) == kind for one in fields) > 1 or len(fitting) > 1:
        words = set(field.name.split()) - {"is", "has", "count", "num", "number", "of", "a", "in"}
        fitting = [one for one in fitting if words and all(word in one.lower() for word in words)]
    return fitting[0] if len(fitting) == 1 else ""


def _kind_asked(field: Field) -> str | None:
    """Gives the kind of question that a field's value can answer by itself."""
    choices = {one.lower() for one in field.value_type.choices}
    if field.value_type.kind == "boolean" or any(choices >= set(pair) for pair in YES_AND_NO):
        return "closed"
    return "count" if field.value_type.kind == "integer" else None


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
