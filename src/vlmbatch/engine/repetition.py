"""Notices an answer that has fallen into a loop."""

from collections.abc import Callable

import numpy as np

_LONGEST_CYCLE = 128
# (copies, tokens) that make a loop. Tables and data really do repeat, so they are given far longer.
_PROSE = (4, 48)
_DATA = (32, 384)


class LoopDetector:
    def __init__(self, text: Callable[[list[int]], str], is_data: bool = False) -> None:
        self._text, self._is_data = text, is_data
        self._periods = np.arange(1, _LONGEST_CYCLE + 1)
        self._recent = np.full(_LONGEST_CYCLE, -1)  # the newest token first
        self._matches = np.zeros(_LONGEST_CYCLE, int)  # for each period, the tokens in a row that kept to it

    def add(self, token: int) -> bool:
        self._matches = (self._matches + 1) * (self._recent == token)
        self._recent[1:], self._recent[0] = self._recent[:-1], token
        period = self._shortest(*_PROSE)
        if not period:
            return False
        is_data = self._is_data or _is_tabular(self._text(self._recent[:period][::-1].tolist()))
        return not is_data or bool(self._shortest(*_DATA))

    def _shortest(self, copies: int, tokens: int) -> int:
        looping = self._matches + self._periods >= np.maximum(copies * self._periods, tokens + 1)
        return int(looping.argmax()) + 1 if looping.any() else 0


def _is_tabular(cycle: str) -> bool:
    if any(mark in cycle for mark in ("|", "\t", "<td", "cel>", "&")):
        return True
    is_numbers = not any(map(str.isalpha, cycle)) and any(map(str.isdigit, cycle))
    is_delimited_line = "\n" in cycle and any(mark in cycle for mark in ",;") and " " not in cycle.strip()
    return is_numbers or is_delimited_line
