"""Writes the result file and the corrections that are set aside, and loses no edit to either."""

import json
import logging
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.inputs.names import stamp_of
from vlmbatch.inputs.redaction import without_secrets
from vlmbatch.results import formats
from vlmbatch.results.doubt import Doubt
from vlmbatch.results.kinds import KINDS
from vlmbatch.results.steps import StepColumns
from vlmbatch.results.values import json_line
from vlmbatch.rows import Record
from vlmbatch.store import corrections
from vlmbatch.store.contents import Contents
from vlmbatch.store.journal import FORMAT, Journal, schema_text
from vlmbatch.store.lock import OutputLock

log = logging.getLogger("vlmbatch")

SET_ASIDE_SUFFIX = ".set-aside.jsonl"


class Publisher:
    """For the holder of the output's lock. With `is_edited`, the file is first kept aside."""

    def __init__(self, journal: Journal, is_edited: bool = False) -> None:
        self._journal, self._path = journal, journal.output
        self._target = Path(os.path.realpath(self._path))
        self._known_stamp = None if is_edited else stamp_of(str(self._target))
        self.pause: Callable[[], object] = lambda: (
            None
        )  # called between rows; if it raises, nothing is written
        self.moved: dict[str, corrections.Correction] = {}  # those that it put on other rows, or set aside

    def is_current(self) -> bool:
        """Tells whether the file has just the journal's rows. Raises if it may hold someone's work."""
        path, notes = self._path, self._journal.notes
        if not path.exists() or not path.stat().st_size:  # as `mktemp` leaves it
            return False
        if written := files.find_signature(path, notes.outputs):
            return written is notes.outputs[-1] and not notes.is_stale
        if notes.settings is None:
            raise VlmbatchError(
                f"{path} already exists, and has no journal beside it to resume from; "
                f"name another output, or replace it with {option_name('overwrite')}."
            )
        if self._is_torn():
            return False
        name = shlex.quote(str(path))
        raise VlmbatchError(
            f"{path} has been changed since vlmbatch wrote it. `vlmbatch correct {name} {name}` keeps the "
            "edited results as corrections. Or move it away to go on from the journal, "
            f"or start afresh with {option_name('overwrite')}."
        )

    def publish(self, change: Callable[[], object] = lambda: None) -> None:
        """Makes a `change` to the journal and writes the file: both, or on a full disk neither."""
        try:
            self._publish(change)
        except BaseException:
            self._journal.notes.is_stale = True
            raise

    def release(self, lock: OutputLock) -> None:
        """Releases the lock. A correction that is saved while the lock is held is ours to publish."""
        while True:
            with self._journal.transaction():
                if not self._journal.has_new_corrections():
                    return lock.release()
            self.publish()

    def _publish(self, change: Callable[[], object]) -> None:
        journal, notes = self._journal, self._journal.notes
        with files.replacing(self._target) as draft, journal.transaction():
            change()
            self.moved |= {one.key: one for one in corrections.settle(journal)}
            contents = Contents(journal)
            schema = contents.schema()
            doubt, is_parquet = Doubt(contents.columns, schema.schema.names), formats.is_parquet(self._path)
            chunks = map(self._paused, doubt.counting(contents.chunks(schema, as_arrays=is_parquet)))
            if is_parquet:
                about = {"format": FORMAT, "settings": contents.settings.published}
                formats.write_parquet(draft, chunks, schema.schema, about)
            else:
                draft.writelines(map(json_line, chain.from_iterable(chunks)))
            draft.flush()
            files.sync(draft.fileno())
            self._write_set_aside()
            # The journal knows both files before the rename, and so whichever a crash leaves.
            new = files.signature(files.draft_path(self._target)) | {"schema": schema_text(schema.schema)}
            notes.outputs = [*self._keep_edits(), new | {"doubtful": doubt.count}]
            notes.is_stale, notes.last_correction = False, journal.last_correction()
            journal.write_notes()
        self._known_stamp = f"{new['size']}:{new['mtime_ns']}"

    def _paused(self, rows: list[Record]) -> list[Record]:
        self.pause()
        return rows

    def _is_torn(self) -> bool:
        """Tells whether the file is only the beginning of ours."""
        with open(self._path, "rb") as file:
            if not formats.is_parquet(self._path):
                contents = Contents(self._journal)
                lines = map(json_line, chain.from_iterable(contents.chunks(contents.schema())))
                return all(next(lines, b"").startswith(line) for line in file)
            with suppress(VlmbatchError):
                return not formats.read_footer(self._path)
            return file.read(4) == b"PAR1" and bool(self._journal.notes.outputs)

    def _keep_edits(self) -> list[Record]:
        """Copies the file aside if someone has changed it meanwhile. Returns its signature, if it exists."""
        target = self._target
        if not (stamp := stamp_of(str(target))):
            return []
        if ours := files.find_signature(target, self._journal.notes.outputs):
            return [ours]
        if stamp != self._known_stamp:
            shutil.copy2(target, kept := free_name(target, "edited"))
            command = shlex.join(["vlmbatch", "correct", str(self._path), str(kept)])
            advice = f"; `{command}` applies its edits" if self._known_stamp is not None else ""
            log.warning(f"{self._path} was edited, and that version is kept as {kept}{advice}.")
        return [files.signature(target)]

    def _write_set_aside(self) -> None:
        """A line leaves the file only when its correction holds again, or a person has replaced it."""
        journal, path = self._journal, set_aside_path(self._path)
        if not journal.last_correction():
            return
        aside = {one.key: one for one in corrections.read(journal) if one.reason and one.value is not None}
        settled = {key for (key,) in journal.query("SELECT key FROM corrections")} - aside.keys()
        before = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        keys = [_key_in(line) for line in before]
        lines = [
            line.rstrip(b"\n") + b"\n" for line, key in zip(before, keys, strict=True) if key not in settled
        ]
        listed = set(keys)
        lines += [json_line(_as_line(one)) for key, one in reversed(aside.items()) if key not in listed]
        if not lines:
            path.unlink(missing_ok=True)
        elif lines != before:
            with files.replacing(path) as draft:
                draft.writelines(lines)


def set_aside_path(output: Path) -> Path:
    return Path(f"{os.path.realpath(output) if output.is_symlink() else output}{SET_ASIDE_SUFFIX}")


def free_name(path: Path, word: str) -> Path:
    """Gives `NAME.word.ext`, or `NAME.word-2.ext` and so on."""
    stems: Iterator[str] = (f"{path.stem}.{word}{f'-{number}' if number > 1 else ''}" for number in count(1))
    return next(name for name in map(path.with_stem, stems) if not os.path.lexists(name))


def _as_line(correction: corrections.Correction) -> Record:
    """Gives it as `correct` reads it."""
    step = StepColumns(correction.step, KINDS[correction.kind])
    row = {
        "id": without_secrets(correction.id),
        "source": correction.source and without_secrets(correction.source),
    }
    why = {"set_aside": correction.reason, "correction": correction.key}
    return row | correction.where | step.flat(correction.value or {}) | why


def _key_in(line: bytes) -> object:
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(line)["correction"])
    return None
