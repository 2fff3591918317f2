"""Times runs in turns. A machine's speed drifts, so a ratio compares runs of the same round."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.common import records
from vlmbatch.session import Session

_ENOUGH_SECONDS = 180  # after so long no round begins: long runs even out the drift themselves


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


def rounds(most: int) -> Iterator[int]:
    start = time.perf_counter()
    for number in range(most):
        yield number
        if time.perf_counter() - start > _ENOUGH_SECONDS:
            return


def in_turns(runs: dict[Any, Callable[[], Timing]], most_rounds: int) -> dict[Any, list[Timing]]:
    """Every other round goes backwards."""
    timings: dict[Any, list[Timing]] = {name: [] for name in runs}
    for number in rounds(most_rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            timings[name].append(runs[name]())
    return timings


def ratio(ones: list[Timing], others: list[Timing]) -> str:
    """Of the rates: the median over the rounds, and their range."""
    each = [one.rate / other.rate for one, other in zip(ones, others, strict=True)]
    spread = f"{min(each):.2f}-{max(each):.2f} in {len(each)} rounds" if each[1:] else "one round"
    return f"{statistics.median(each):.2f} ({spread})"
