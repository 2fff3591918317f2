"""What an export is asked to do, and its account of what became of each row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vlmbatch.results.terminal import printable
from vlmbatch.rows import Record

_EXAMPLES = 3


@dataclass(frozen=True, slots=True)
class ExportOptions:
    output: Path | None = None
    overwrite: bool = False
    copy: bool = False
    no_remote: bool = False
    column: str | None = None
    prefix: str = ""
    suffix: str = ""
    extension: str = "txt"
    include_unfinished: bool = False
    class_map: Path | None = None
    val_fraction: float = 0.2
    seed: int = 0


@dataclass(slots=True)
class _Tally:
    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Summary:
    headline: str = ""
    failures: int = 0  # what should have been exported, but could not be read or written
    _tallies: dict[tuple[str, str], _Tally] = field(default_factory=dict)

    def skip(self, reason: str, example: str, count: int = 1) -> None:
        self._add("Skipped", reason, example, count)

    def fail(self, row: Record, cause: object) -> None:
        self.failures += 1
        self._add("Could not export", "of errors", f"{row['id']} ({cause})", 1)

    def note(self, verb: str, reason: str, example: str) -> None:
        self._add(verb, reason, example, 1)

    def succeeded(self, rows: Iterable[Record]) -> Iterator[Record]:
        """The rows without an error. The others are counted."""
        for row in rows:
            if row.get("error") is None:
                yield row
            else:
                self.skip("the row failed in the run", row["id"])

    def lines(self) -> list[str]:
        lines = [self.headline]
        for (verb, reason), tally in self._tallies.items():
            more = "; ..." if len(tally.examples) > _EXAMPLES else ""
            examples = "; ".join(tally.examples[:_EXAMPLES])
            lines.append(f"{verb} {tally.count:,} because {reason}: {printable(examples)}{more}")
        return lines

    def _add(self, verb: str, reason: str, example: str, count: int) -> None:
        tally = self._tallies.setdefault((verb, reason), _Tally())
        tally.count += count
        if len(tally.examples) <= _EXAMPLES:
            tally.examples.append(str(example))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
