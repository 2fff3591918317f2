"""Guesses an answer's next tokens from a text that it is likely to repeat, and from its own markup so far.

Each answer learns how often each kind of guess is right, so a text that does not help is soon given up.
"""

import functools
import re
from collections import Counter, deque
from collections.abc import Hashable

from vlmbatch.models.vocabulary import Vocabulary

_Guess = tuple[int, Hashable]  # a token, and the kind of guess that it is
_ORDERS = (1, 2, 4, 8, 16)  # lengths of the runs of tokens whose followers are remembered
_SIGN = re.compile(r"[^\s#*|\\$`{}^_]")  # the text and the answer are compared without spaces and marks
_TAG, _OPEN_TAG = re.compile(r"<[^<>\s]*>"), re.compile(r"<[^<>\s]+\Z")
_GAP = re.compile(r"\w( +)\w+\W*\Z")
_TAIL_TOKENS, _TAIL_SIGNS = 32, 16  # of the answer, by which its place in the text is found
_FAR_SIGNS = 4  # a shorter match is looked for only after the last place
_AHEAD = 200  # characters that are tokenised at a time


class TextDrafter:
    def __init__(self, vocabulary: Vocabulary, text: str) -> None:
        self._copy = _Copy(vocabulary, text)
        self._key = functools.cache(lambda token: -1 if vocabulary.decode([token]).isdigit() else token)
        self._recent: tuple[int, ...] = ()  # all numbers count as one token, as they vary in like markup
        self._followers: dict[tuple[int, ...], tuple[int, int]] = {}  # each with the times in a row
        self._right, self._tried = Counter[Hashable](), Counter[Hashable]()

    def add(self, token: int) -> None:
        for guessed, kind in self._guesses(self._recent, self._copy.guesses):
            self._tried[kind] += 1
            self._right[kind] += guessed == token
        for run in {self._recent[-order:] for order in _ORDERS}:
            follower, times = self._followers.get(run, (token, 0))
            self._followers[run] = token, times + 1 if follower == token else 1
        self._recent = self._after(self._recent, token)
        self._copy.add(token)

    def guess(self, most: int, least_chance: float) -> list[int]:
        draft: list[int] = []
        recent, copied, chance = self._recent, self._copy.guesses, 1.0
        while len(draft) < most and (guesses := self._guesses(recent, copied)):
            own, token = max((self._chance(kind), token) for token, kind in guesses)
            if (chance := chance * own) < least_chance:
                break
            draft.append(token)
            recent = self._after(recent, token)
            copied = copied[1:] if copied and copied[0][0] == token else []
        return draft

    def _guesses(self, recent: tuple[int, ...], copied: list[_Guess]) -> list[_Guess]:
        """Gives the text's next token, and those that followed like runs of the answer."""
        found = ((order, self._followers.get(recent[-order:])) for order in _ORDERS)
        return copied[:1] + [(one[0], (order, min(one[1], 3))) for order, one in found if one]

    def _after(self, recent: tuple[int, ...], token: int) -> tuple[int, ...]:
        return (*recent, self._key(token))[-_ORDERS[-1] :]

    def _chance(self, kind: Hashable) -> float:
        return (self._right[kind] + 0.5) / (self._tried[kind] + 1)


class _Copy:
    """Follows the answer's place in the text, whatever markup and spacing it adds."""

    def __init__(self, vocabulary: Vocabulary, text: str) -> None:
        self._vocabulary, self._text = vocabulary, text
        self._ends = [0, *(sign.end() for sign in _SIGN.finditer(text))]
        self._signs, self._place = "".join(_SIGN.findall(text)), 0
        self._tail: deque[int] = deque(maxlen=_TAIL_TOKENS)
        self.guesses: list[_Guess] = []  # the tokens that the text goes on with

    def add(self, token: int) -> None:
        self._tail.append(token)
        if len(self.guesses) > _TAIL_TOKENS // 2 and self.guesses[0][0] == token:
            self.guesses = self.guesses[1:]
        else:
            self.guesses = self._look_up(self._vocabulary.decode(self._tail, True))

    def _look_up(self, written: str) -> list[_Guess]:
        if _OPEN_TAG.search(written):
            return []
        place, length = self._find("".join(_SIGN.findall(_TAG.sub("", written)))[-_TAIL_SIGNS:])
        if length >= _FAR_SIGNS:
            self._place = place
        rest = self._text[self._ends[place] : self._ends[place] + _AHEAD]
        is_new = written[-1:] in ">\n"  # a block or a cell begins
        gap = found[1] if (found := _GAP.search(written)) else " "  # a model may write two in justified print
        if is_new or written.endswith(gap):
            rest = rest.lstrip()
        guesses: list[_Guess] = []
        for number, line in enumerate(rest.split("\n")):
            line = ((" " if number else "") + line).replace(" ", gap)
            if not number and written.endswith(" ") and line.startswith(" "):
                line = line[1:]
            for at, token in enumerate(self._vocabulary.continuation("\n", line) if line else ()):
                trust = min(length + 4 * len(guesses), _TAIL_SIGNS) // _FAR_SIGNS
                guesses.append((token, ("text", trust, bool(number) and not at, is_new and not guesses)))
        return guesses

    def _find(self, tail: str) -> tuple[int, int]:
        """Gives the end and the length of the longest end of `tail` that the text has."""
        for length in range(len(tail), 0, -1):
            start = self._signs.find(tail[-length:], max(0, self._place - length))
            if start < 0 and length >= _FAR_SIGNS:
                start = self._signs.find(tail[-length:])
            if start >= 0:
                return start + length, length
        return self._place, 0
