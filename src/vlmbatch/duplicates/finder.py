"""`duplicates`, as both fronts use it."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa

from vlmbatch import machine
from vlmbatch.cache import CacheTable
from vlmbatch.duplicates.candidates import SIDE
from vlmbatch.duplicates.comparison import Comparer
from vlmbatch.duplicates.groups import Group, find_groups
from vlmbatch.duplicates.pairs import Pairs
from vlmbatch.duplicates.reading import Entry, FilePart, FileReader, InputFile, Unreadable, local_path
from vlmbatch.duplicates.threads import Threads
from vlmbatch.errors import RowError
from vlmbatch.inputs.names import shown
from vlmbatch.inputs.redaction import redacted
from vlmbatch.media import is_remote
from vlmbatch.options import InputOptions, MediaOptions, ModelOptions
from vlmbatch.options.duplicates import DuplicatesOptions
from vlmbatch.results.terminal import counted
from vlmbatch.rows import Record, Row

if TYPE_CHECKING:
    from vlmbatch.run.pipeline import Pipeline
    from vlmbatch.run.session import Sessions

log = logging.getLogger("vlmbatch")

_VERSION = 1  # of the thumbnails and of every judgement; a change to either needs a new one
_SCORE_AT_LIMIT = DuplicatesOptions().min_score  # of a copy that differs as much as one may by default
_COLUMNS = {
    "id": pa.string(),
    "source": pa.string(),
    "group": pa.int64(),
    "score": pa.float64(),
    "keep": pa.bool_(),
    "width": pa.int64(),
    "height": pa.int64(),
    "bytes": pa.int64(),
    "start": pa.float64(),
    "end": pa.float64(),
    "page": pa.int64(),
}


@dataclass(slots=True)
class Headway:
    """How far it has got. Another thread may read it."""

    stage: Literal["reading", "pairing", "comparing"] = "reading"
    total: int | None = None  # of the inputs
    done: int = 0
    repeated: int = 0  # names of files that had been read under another
    compared: int = 0
    failed: set[object] = field(default_factory=set)

    def status_line(self) -> str:
        if self.stage == "reading":
            return (
                f"Read {self.done:,} of {counted(self.total, 'row')}"
                if self.total
                else f"Read {counted(self.done, 'row')}"
            )
        return (
            "Looking for pairs" if self.stage == "pairing" else f"Compared {counted(self.compared, 'pair')}"
        )


@dataclass(frozen=True)
class CopyFinder:
    """With `sessions`, the model's vectors propose pairs too."""

    options: DuplicatesOptions
    input: InputOptions
    media: MediaOptions
    model: ModelOptions
    sessions: "Sessions | None"
    headway: Headway = field(default_factory=Headway)
    on_progress: Callable[[], object] = lambda: None

    def find(self, rows: Iterable[Row], has_video: bool = False) -> pa.Table:
        with ExitStack() as stack:
            kept = stack.enter_context(closing(CacheTable("duplicates", _VERSION, delay=2)))
            threads = Threads(self.media)
            memory = (self.model.max_memory or machine.memory_limit()) // 4
            reader = FileReader(self.media, self.input, memory, threads, kept)
            stack.callback(threads.close)
            stack.callback(reader.close)
            pipeline = self._load_model()
            spool = stack.enter_context(tempfile.TemporaryFile())  # a million thumbnails take 4 GB
            entries, groups = self._read(rows, reader, threads, spool), []
            if entries:
                self.headway.stage = "pairing"
                spool.flush()
                thumbnails = np.asarray(np.memmap(spool, np.uint8, "r")).reshape(-1, SIDE, SIDE)
                limit = abs(math.log(self.options.min_score, _SCORE_AT_LIMIT)) ** 0.5
                pairs = Pairs(entries, thumbnails, Comparer(reader, limit), threads, kept, self._count_pair)
                pairs.propose()
                if pipeline:
                    from vlmbatch.duplicates.encoder import EncoderPairs

                    EncoderPairs(pairs, reader, threads, kept, self._fail).propose(pipeline)
                self.headway.stage = "comparing"
                groups = find_groups(pairs)
        has_video = has_video or any(entry.part.span for entry in entries)
        absent = (() if has_video else ("start", "end")) + (() if self.input.pages else ("page",))
        schema = pa.schema({name: kind for name, kind in _COLUMNS.items() if name not in absent})
        return pa.Table.from_pylist(list(self._records(entries, groups)), schema)

    def _load_model(self) -> "Pipeline | None":
        if self.sessions is None:
            return None
        from vlmbatch.run.job import Job, Step
        from vlmbatch.run.plan import Plan
        from vlmbatch.tasks.embed import Embed

        job = Job((Step(Embed(), self.model),), MediaOptions(workers=self.media.workers), model=self.model)
        return self.sessions.pipeline(Plan(job))

    def _read(
        self, rows: Iterable[Row], reader: FileReader, threads: Threads, spool: IO[bytes]
    ) -> list[Entry]:
        files: dict[object, InputFile] = {}
        entries: dict[tuple[object, FilePart], Entry] = {}
        for row, found in threads.map(reader.read, rows, lambda row: any(map(is_remote, row.media))):
            self.headway.done += 1
            self.on_progress()
            if isinstance(found, RowError):
                self.headway.failed.add(self.headway.done)
                log.warning(redacted(f"{row.id} is left out: {row.status(found)['error']}"))
                continue
            file, parts, thumbnails = found
            file.number = self.headway.done
            if (known := files.setdefault(file.identity, file)) is not file:
                self.headway.repeated += 1
                if (file.is_link, file.is_indirect) < (known.is_link, known.is_indirect):
                    known.take_name(file)
                continue
            for part, thumbnail in zip(parts, thumbnails, strict=True):
                if (file.contents, part) not in entries:
                    entries[file.contents, part] = Entry(part)
                    spool.write(thumbnail.tobytes())
                entries[file.contents, part].files.append(file)
        for entry in entries.values():
            entry.files.sort(key=lambda file: file.precedence)
        return list(entries.values())

    def _count_pair(self, error: RowError | None) -> None:
        self.headway.compared += 1
        self.on_progress()
        if error:
            self._fail(error)

    def _fail(self, error: RowError) -> None:
        assert isinstance(error, Unreadable)
        if error.file.number not in self.headway.failed:
            self.headway.failed.add(error.file.number)
            log.warning(redacted(f"{error.file.id} is left out: {error}"))

    def _records(self, entries: list[Entry], groups: list[Group]) -> Iterator[Record]:
        """Groups are in the order of their first inputs, and copies in input order after their keeper."""
        found = []
        for group in groups:
            members = [
                (file, entries[number].part, _SCORE_AT_LIMIT ** (difference**2))
                for number, difference in ({group.keeper: 0.0} | group.copies).items()
                for file in entries[number].files
            ]
            copies = [one for one in members[1:] if one[0].number not in self.headway.failed]
            if copies and members[0][0].number not in self.headway.failed:
                keeper = *members[0][:2], max(score for *_, score in copies)
                found.append([keeper, *sorted(copies, key=_place)])
            elif self.options.include_unique:
                found += [[one] for one in members if one[0].number not in self.headway.failed]
        for number, members in enumerate(sorted(found, key=lambda members: min(map(_place, members))), 1):
            for at, (file, part, score) in enumerate(members):
                values = (
                    *_names(file, is_kept=not at),
                    number,
                    round(score, 4) if len(members) > 1 else None,
                    not at,
                    *part.size,
                    file.size,
                )
                yield dict(zip(_COLUMNS, (*values, *(part.span or (None, None)), part.page), strict=True))


def _place(member: tuple[InputFile, FilePart, float]) -> tuple[int, object]:
    return member[0].number, member[1].page or member[1].span or 0


def _names(file: InputFile, is_kept: bool) -> tuple[str, str | None]:
    """Keeping a link would keep nothing, so a keeper that only a link leads to is named by its own path."""
    if not (is_kept and file.is_link):
        return file.id, file.source
    target = shown(os.path.realpath(local_path(file.media[0])))
    return target if (file.source or "").endswith(os.path.basename(file.id)) else file.id, target
