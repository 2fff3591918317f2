"""The text in a row's pictures: what the model is shown of it, and whether an answer stands in it."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from vlmbatch.rows import Record
from vlmbatch.tasks.ask.printed import Printed, dates_in, decimal_mark, numbers_in

UNFOUNDED = 0.3  # the share of its confidence that is left to a value which should be in the text, and is not
_MENDED = 0.5  # and to one that was copied slightly wrong
_NEAR = 0.7  # the likeness from which it counts as that
_LABEL_ODDS = 3.0  # by which a value is likelier if the words before it name what is asked for
_DOCUMENT_WORDS = 25
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")
_COMMON = re.compile(
    r"wh\w+|how|many|much|the|an?|is|are|was|does|do|there|this|it|its|of|in|on|at|to|by|for|as|or|and|if|with"
    r"|name|number|amount|date|value|image|photo|picture|page|document|receipt|invoice|letter|\d+"
)


class PageValue(NamedTuple):
    """A value as the page has it."""

    value: float | str
    text: str
    trust: float  # in how it was read and matched


class PageText:
    """`readings` has the lines of each picture. `given` is the row's own text, which may hold values too.

    Unless it `is_for_all`, the print is incidental, and only questions about print are shown it.
    """

    def __init__(self, readings: Sequence[list[Record]], given: str, room: int, is_for_all: bool) -> None:
        self._readings, self._given, self._room, self.is_for_all = readings, given, room, is_for_all
        self._lines = [line for lines in readings for line in lines]
        self.text = "\n".join([*(line["text"] for line in self._lines), given])
        self.has_print = bool(self._lines)
        self.is_document = sum(len(_WORD.findall(line["text"])) for line in self._lines) >= _DOCUMENT_WORDS

    def shown(self, topic: str, only_named: bool = False) -> str:
        """Gives what goes before a question. Of a text with more bytes than its room, it is a choice."""
        kept = self._lines if len(self.text.encode(errors="replace")) <= self._room else self._about(topic)
        kept = [line for line in kept if not only_named or _mentions(line["text"], topic)]
        chosen, parts = set(map(id, kept)), []
        for number, lines in enumerate(self._readings, 1):
            text = "\n".join(line["text"] for line in lines if id(line) in chosen)
            if text and text not in self._given:  # an earlier step may have put it into the question
                name = f"image {number}" if len(self._readings) > 1 else "the image"
                parts.append(f"Text in {name}:\n{text}\n")
        return "\n".join(parts)

    def transcript(self) -> tuple[str, float]:
        """Gives all that was read, and its mean score by characters."""
        texts = [line["text"] for line in self._lines]
        score = sum(line["score"] * len(line["text"]) for line in self._lines) / sum(map(len, texts))
        return "\n".join(texts), score

    def dates(self) -> list[str]:
        """Gives each once, as it is printed."""
        return list({one.value: one.text for one in dates_in(self.text)}.values())

    def find_number(self, answer: str) -> PageValue | None:
        """Finds the one number that an answer has."""
        said = {abs(float(one.value)) for one in numbers_in(answer, decimal_mark(answer, self.text))}
        return next((self._found(one) for one in self._numbers if {abs(float(one.value))} == said), None)

    def find_date(self, answer: str, is_month_first: bool | None = None) -> PageValue | None:
        """Finds the one date that an answer has, in whichever form."""
        said = {one.value for way in (False, True) for one in dates_in(answer, way)}
        dates = [one for one in dates_in(self.text, is_month_first) if one.value in said]
        dates.sort(key=lambda one: one.text not in answer)
        return self._found(dates[0]) if dates else None

    def find_text(self, answer: str, may_mend: bool = True) -> PageValue | None:
        """Finds a run of whole words with the answer's letters and digits, or else with nearly those."""
        if not (wanted := "".join(_words(answer))):
            return None
        matcher, (words, spans) = difflib.SequenceMatcher(None, "", wanted, autojunk=False), self._words
        best, least = None, _NEAR if may_mend and 5 <= len(wanted) <= 100 else 1.0
        for first in range(len(words)):
            run = ""
            for last in range(first, len(words)):
                if len(run := run + words[last]) * least > len(wanted):
                    break
                if run == wanted:
                    return self._span(spans[first][0], spans[last][1], answer)
                if least < 1 and len(run) >= least * len(wanted):
                    matcher.set_seq1(run)
                    if matcher.quick_ratio() > least and (likeness := matcher.ratio()) > least:
                        best, least = (spans[first][0], spans[last][1]), likeness
        return best and self._span(*best, trust=_MENDED)

    def lacks_numbers_of(self, answer: str, question: str = "") -> bool:
        """Tells whether an answer has a number or a date that neither the text nor the question has."""
        mark = decimal_mark(answer, self.text)
        known = self._digits | {abs(float(one.value)) for one in numbers_in(question, mark)}
        has_wrong_date = any(not self.find_date(one.text) for one in dates_in(answer))
        return has_wrong_date or any(abs(float(one.value)) not in known for one in numbers_in(answer, mark))

    def lacks_words_of(self, answer: str, question: str = "") -> bool:
        """Tells whether most of what an answer adds to its question is not in the text."""
        new = set(_telling(answer)) - {*_words(question), "says", "reads", "text", "written"}
        return 2 * len(new - set(self._words[0])) >= len(new) > 0

    def names(self, topic: str) -> bool:
        return _mentions(self.text, topic)

    def labels(self, found: PageValue, topic: str) -> bool:
        """Tells whether a word of the topic stands before the value, or alone in the line above, anywhere."""
        for match in re.finditer(rf"(?<![\d.,]){re.escape(found.text)}(?![.,]?\d)", self.text):
            *above, before = self.text[max(0, match.start() - 80) : match.start()].split("\n")
            if _mentions(before if _WORD.search(before) or not above else above[-1], topic):
                return True
        return False

    def confidence(self, found: PageValue, probability: float, topic: str) -> float:
        """The page's own labels are evidence beside the model's."""
        by = _LABEL_ODDS if self.labels(found, topic) else 1.0
        return found.trust * by * probability / (by * probability + 1 - probability)

    @cached_property
    def _numbers(self) -> list[Printed]:
        return numbers_in(self.text, decimal_mark(self.text))

    @cached_property
    def _digits(self) -> set[float]:
        """An answer may well give the year of a date."""
        parts = (part for one in dates_in(self.text) for part in str(one.value).split("-"))
        return {abs(float(one.value)) for one in self._numbers} | set(map(float, parts))

    @cached_property
    def _words(self) -> tuple[list[str], list[tuple[int, int]]]:
        found = list(_WORD.finditer(self.text))
        return [_folded(one[0]) for one in found], [one.span() for one in found]

    def _found(self, printed: Printed) -> PageValue:
        trust = self._score_at(printed.start) * (0.5 if printed.is_ambiguous else 1)
        return PageValue(printed.value, printed.text, trust)

    def _span(self, start: int, end: int, answer: str = "", trust: float = 1.0) -> PageValue:
        """The marks at its ends, such as a currency or a bracket, are those that the answer has too."""
        text = self.text
        before, after = re.findall(r"\A\W*", answer)[0], re.findall(r"\W*\Z", answer)[0]
        while before and text[start - 1 : start] == before[-1]:
            start, before = start - 1, before[:-1]
        while after and text[end : end + 1] == after[0]:
            end, after = end + 1, after[1:]
        return PageValue(" ".join(text[start:end].split()), text[start:end], trust * self._score_at(start))

    def _score_at(self, place: int) -> float:
        number = self.text.count("\n", 0, place)
        return float(self._lines[number]["score"]) if number < len(self._lines) else 1.0

    def _about(self, topic: str) -> list[Record]:
        """Takes the lines that name the topic, then their neighbours, then the beginning and the end."""
        hits, count = [_mentions(line["text"], topic) for line in self._lines], len(self._lines)

        def rank(number: int) -> tuple[bool, bool, int]:
            is_near = any(hits[max(0, number - 2) : number + 2])
            return not hits[number], not is_near, min(number, 3 * (count - number))

        kept, room = [], self._room // 2  # each question then has a text of its own
        for number in sorted(range(count), key=rank):
            if (size := len(self._lines[number]["text"].encode(errors="replace")) + 1) <= room:
                kept.append(self._lines[number])
                room -= size
        return kept


def _folded(word: str) -> str:
    if word.isascii():
        return word.lower()
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word.casefold())))


def _words(text: str) -> list[str]:
    return list(map(_folded, _WORD.findall(text)))


def _telling(text: str) -> list[str]:
    return [word for word in _words(text) if not _COMMON.fullmatch(word)]


def _mentions(text: str, topic: str) -> bool:
    """Words that begin alike count as one, as "depart" and "departure" do."""
    stems = {word[:5] for word in _telling(topic)} or {word for word in _words(topic) if word == "date"}
    return any(word[:5] in stems for word in _words(text))
