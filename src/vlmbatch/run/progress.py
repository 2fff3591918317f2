"""How far a run has got, in counts and in words."""

import time
from collections import Counter
from dataclasses import dataclass, field

from vlmbatch.results.terminal import counted
from vlmbatch.rows import Record


@dataclass(slots=True)
class Progress:
    """Counts of inputs. Those that were finished before leave the total, so that the rate is the model's."""

    done: int = 0  # in this run, the failed included
    failed: Counter[str] = field(default_factory=Counter)  # by error kind
    finished_before: int = 0
    still_missing: int = 0  # not found, as in the run before
    absent: int = 0  # rows of the output that no input had
    pruned: int = 0
    expected: int | None = None
    started: float | None = None  # when the model was ready
    _stopped: float | None = None

    def start(self, expected: int | None) -> None:
        self.started, self.expected = time.monotonic(), expected

    def stop(self) -> None:
        self._stopped = self._stopped or time.monotonic()

    def count(self, failure: Record | None) -> None:
        self.done += 1
        if failure:
            self.failed[failure["error_kind"]] += 1

    def count_earlier(self, is_missing: bool) -> None:
        self.still_missing += is_missing
        self.finished_before += not is_missing

    @property
    def failures(self) -> int:
        return self.failed.total() + self.still_missing

    @property
    def total(self) -> int | None:
        if self.expected is None:
            return None
        return max(1, self.done, self.expected - self.finished_before - self.still_missing)

    def status_line(self) -> str:
        done, total = self.done, self.total
        parts = [counted(done, "row") if total is None else f"{done:,} of {counted(total, 'row')}"]
        if done:
            parts.append(self._rate())
            if total is not None:
                parts.append(f"{duration((total - done) * self._seconds() / done)} left")
        return ", ".join([*parts, f"{self.failures:,} failed"] if self.failures else parts)

    def summary(self, verb: str) -> list[str]:
        parts = []
        if self.done:
            parts.append(
                f"{counted(self.done, 'row')} {verb} in {duration(self._seconds())} ({self._rate()})"
            )
        if kinds := self.failed + Counter(not_found=self.still_missing):
            named = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
            parts.append(f"{self.failures:,} failed ({named})")
        if self.finished_before:
            parts.append(f"{self.finished_before:,} already finished")
        if self.pruned:
            parts.append(f"{self.pruned:,} pruned")
        if self.absent:
            parts.append(f"{counted(self.absent, 'absent row')} kept (--prune drops them)")
        return parts

    def _seconds(self) -> float:
        return (self._stopped or time.monotonic()) - (self.started or 0)

    def _rate(self) -> str:
        rate = self.done / max(self._seconds(), 1e-6)
        return f"{rate:,.0f} rows/s" if rate >= 100 else f"{rate:#.3g} rows/s"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
