"""How many requests to have at a server at once. Few servers say, so it is found from their replies."""

import math
from dataclasses import dataclass
from typing import Literal

MOST_AT_ONCE = 256
_FIRST = 4
_STEP = 1.5  # the factor by which a trial changes the limit
_NEEDED = {"doubling": 1.25, "more": 1.06, "fewer": 0.97}  # times the rate before, for a trial to stand
_REST = 5  # rounds between trials


@dataclass(frozen=True, slots=True)
class Ticket:
    """How things stood when a request was sent."""

    round: int
    at_once: int  # itself included


class Pace:
    """The limit doubles while the rate grows, and settles where the server has a short queue.

    From then on it tries more and fewer by turns, as the server's load and the rows change. A refusal sets a
    ceiling, which lifts slowly at first.
    """

    def __init__(self, fixed: int | None) -> None:
        self._is_fixed, self._limit = fixed is not None, fixed or _FIRST
        self._trial: Literal["doubling", "more", "fewer"] = "doubling"
        self._before = 0, 0.0  # the limit that a trial is compared with, and its rate
        self._rest = 0  # rounds until the next trial
        self._round = self._replies = self._at_once = 0
        self._seconds = 0.0
        self._ceiling, self._rounds_since_refusal = math.inf, 0.0

    @property
    def limit(self) -> int:
        return int(min(self._limit, self._ceiling + (self._rounds_since_refusal / 4) ** 2))

    def ticket(self, at_once: int) -> Ticket:
        return Ticket(self._round, at_once)

    def refused(self, ticket: Ticket) -> None:
        """The server had no room for this request, but perhaps for those before it."""
        self._ceiling, self._rounds_since_refusal = max(1, min(self.limit, ticket.at_once - 1)), 0.0

    def answered(self, ticket: Ticket, seconds: float) -> None:
        self._rounds_since_refusal += 1 / self.limit
        if self._is_fixed or ticket.round != self._round or self.limit < self._limit:
            return
        self._replies, self._at_once = self._replies + 1, self._at_once + ticket.at_once
        self._seconds += seconds
        if self._replies >= (self._limit if self._trial == "doubling" else max(32, 2 * self._limit)):
            self._end_round(self._at_once / max(self._seconds, 1e-9))  # Little's law
            self._round, self._replies, self._at_once, self._seconds = self._round + 1, 0, 0, 0.0

    def _end_round(self, rate: float) -> None:
        limit, rate_before = self._before
        if self._rest:
            self._rest -= 1
            if not self._rest:
                self._try(rate)
        elif rate >= _NEEDED[self._trial] * rate_before and self._limit != limit:
            self._try(max(rate, rate_before))  # so that small losses do not add up
        else:
            self._limit = min(MOST_AT_ONCE, limit + limit // 4 + 1) if self._trial == "doubling" else limit
            self._trial, self._rest = "more" if self._trial == "fewer" else "fewer", _REST

    def _try(self, rate: float) -> None:
        self._before = self._limit, rate
        factor = {"doubling": 2, "more": _STEP, "fewer": 1 / _STEP}[self._trial]
        self._limit = max(2, min(MOST_AT_ONCE, round(self._limit * factor)))
