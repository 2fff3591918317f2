"""Times runs in turns. A machine's speed drifts, so a ratio compares runs of the same round."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from benchmarks.common import records
from vlmbatch.run.session import Session

_ENOUGH_SECONDS = 180  # after so long no round begins: long runs even out the drift themselves
Name, Measured = TypeVar("Name"), TypeVar("Measured")


@dataclass
class Timing:
    records: list[dict[str, Any]]
    seconds: float
    stages: Counter[str]
    tiles: float
    tokens: Counter[str]

    @property
    def rate(self) -> float:
        return len(self.records) / self.seconds


def timed(session: Session, task: Any, inputs: list[Any], **media: Any) -> Timing:
    records(session, task, [], **media)  # the task's own start-up
    engine = session.service.engine
    stages, tiles, tokens = Counter(engine.seconds), engine.encoder.tiles, engine.tokens.copy()
    start = time.perf_counter()
    found = records(session, task, inputs, **media)
    seconds = time.perf_counter() - start
    return Timing(
        found, seconds, Counter(engine.seconds) - stages, engine.encoder.tiles - tiles, engine.tokens - tokens
    )


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rounds(most: int, enough_seconds: float = _ENOUGH_SECONDS) -> Iterator[int]:
    start = time.perf_counter()
    for number in range(most):
        yield number
        if time.perf_counter() - start > enough_seconds:
            return


def in_turns(
    runs: dict[Name, Callable[[], Measured]], most_rounds: int, enough_seconds: float = _ENOUGH_SECONDS
) -> dict[Name, list[Measured]]:
    """Makes every run once in each round. Every other round goes backwards."""
    timings: dict[Name, list[Measured]] = {name: [] for name in runs}
    for number in rounds(most_rounds, enough_seconds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            timings[name].append(runs[name]())
    return timings


def ratio(ones: list[Timing], others: list[Timing]) -> str:
    """Formats the median ratio of the rates over the rounds, with its range."""
    each = [one.rate / other.rate for one, other in zip(ones, others, strict=True)]
    spread = f"{min(each):.2f}-{max(each):.2f} in {len(each)} rounds" if each[1:] else "one round"
    return f"{statistics.median(each):.2f} ({spread})"
