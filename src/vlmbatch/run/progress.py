"""How far a run has got, in counts and in words."""

import os
import shlex
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from vlmbatch.results.terminal import counted
from vlmbatch.rows import Outcome
from vlmbatch.store.publish import set_aside_path
from vlmbatch.store.reader import open_results
from vlmbatch.store.resume import Tally

_UNFINISHED = {"length": "cut off", "repetition": "looped"}


@dataclass(slots=True)
class Progress:
    """Counts of inputs. Those that were finished before leave the total, so that the rate is the model's."""

    done: int = 0  # in this run, the failed included
    failed: Counter[str] = field(default_factory=Counter)  # by error kind
    finished_before: int = 0
    failed_before: int = 0  # for a lasting cause, and not tried again
    still_missing: int = 0  # not found, as in the run before
    left_out: int = 0  # by `--where`
    unjudged: int = 0  # the rows that its condition failed on
    parts: Counter[str] = field(
        default_factory=Counter
    )  # the pages and segments that were saved, by that word
    pages_left_out: int = 0
    unfinished: Counter[str] = field(default_factory=Counter)  # "cut off" and "looped"
    tally: Tally | None = None  # of the output, once it is closed
    expected: int | None = None
    started: float | None = None  # when the model was ready
    _stopped: float | None = None

    def start(self, expected: int | None) -> None:
        self.started, self.expected = time.monotonic(), expected

    def stop(self) -> None:
        self._stopped = self._stopped or time.monotonic()

    def count(self, outcome: Outcome) -> None:
        self.done += 1
        self.pages_left_out += outcome.parts[0].place.get("pages_left_out", 0)
        if failure := outcome.failure:
            self.failed[failure["error_kind"]] += 1
        records = [one.record for part in outcome.parts for one in part.results.values() if one.record]
        for reason in {record.get("finish_reason", "") for record in records} & _UNFINISHED.keys():
            self.unfinished[_UNFINISHED[reason]] += 1

    def count_earlier(self, verdict: str) -> None:
        if verdict == "finished":
            self.finished_before += 1
        elif verdict == "failed":
            self.failed_before += 1
        else:
            self.still_missing += 1

    def take_unchanged(self, tally: Tally) -> None:
        """Counts the rows of a run that had nothing to look up."""
        self.tally, self.failed_before, self.still_missing = tally, tally.failed, tally.missing
        self.finished_before = tally.rows - tally.failed - tally.missing

    @property
    def failures(self) -> int:
        """The rows that failed in this run, which decide its exit code."""
        return self.failed.total() + self.still_missing

    @property
    def total(self) -> int | None:
        if self.expected is None:
            return None
        return max(
            1, self.done, self.expected - self.finished_before - self.failed_before - self.still_missing
        )

    def status_line(self) -> str:
        done, total = self.done, self.total
        parts = [counted(done, "row") if total is None else f"{done:,} of {counted(total, 'row')}"]
        parts += [counted(count, noun) for noun, count in list(self.parts.items())]
        if done:
            parts.append(self._rate())
            if total is not None:
                parts.append(f"{duration((total - done) * self._seconds() / done)} left")
        return ", ".join([*parts, f"{self.failures:,} failed"] if self.failures else parts)

    def summary(self, verb: str, output: Path | None, prunes: bool) -> list[str]:
        parts = []
        if self.done:
            # The output has a row for each page or segment, and the counts here are of inputs.
            within = " and ".join(counted(count, noun) for noun, count in self.parts.items())
            done = f"{counted(self.done, 'input')} ({within})" if within else counted(self.done, "row")
            parts.append(f"{done} {verb} in {duration(self._seconds())} ({self._rate()})")
        tally = self.tally or Tally(errors=self.failed + Counter(not_found=self.still_missing))
        if standing := sum(tally.errors.values()):
            named = ", ".join(f"{count:,} {kind}" for kind, count in Counter(tally.errors).most_common())
            if (earlier := standing - self.failures) > 0:
                named += f"; {earlier:,} from earlier runs, which --retry-errors tries again"
            parts.append(f"{standing:,} failed ({named})")
        parts += [f"{count:,} {words}" for words, count in sorted(self.unfinished.items())]
        if (waiting := self.still_missing - tally.errors.get("not_found", 0)) > 0:
            parts.append(f"{waiting:,} waiting for files that are out of reach")
        if self.finished_before:
            parts.append(f"{self.finished_before:,} already finished")
        if self.left_out:
            parts.append(f"{self.left_out:,} left out by --where")
        if self.unjudged:
            parts.append(f"{self.unjudged:,} that it could not judge")
        if tally.pruned:
            parts.append(f"{tally.pruned:,} pruned")
        if tally.absent:
            parts.append(
                f"{counted(tally.absent, 'absent row')} kept{'' if prunes else ' (--prune drops them)'}"
            )
        parts += correction_counts(tally.corrected, tally.set_aside, output)
        if self.pages_left_out:
            parts.append(f"{counted(self.pages_left_out, 'page')} left out (--pages takes them)")
        return parts

    def _seconds(self) -> float:
        return (self._stopped or time.monotonic()) - (self.started or 0)

    def _rate(self) -> str:
        rate = self.done / max(self._seconds(), 1e-6)
        return f"{rate:,.0f} rows/s" if rate >= 100 else f"{rate:#.3g} rows/s"


def correction_counts(holding: int, set_aside: int, output: Path | None) -> list[str]:
    counts = [f"{counted(holding, 'correction')} kept"] if holding else []
    if set_aside and output:
        counts.append(f"{counted(set_aside, 'correction')} set aside in {set_aside_path(output)}")
    return counts


def doubt_command(output: Path) -> str:
    """Gives the command that shows an output's doubtful rows."""
    name = os.path.join(".", output) if str(output).startswith("-") else str(output)
    return shlex.join(["vlmbatch", "report", name, "--where", open_results(output).doubt.name])


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
