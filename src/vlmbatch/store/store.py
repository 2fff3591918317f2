"""An output and its journal, open for one run. Rows go to the journal at once, and to the file in time."""

import logging
import os
import shlex
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, describe, option_name
from vlmbatch.inputs.names import stamp_of
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results import formats
from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.contents import JournalContents
from vlmbatch.store.journal import JournalFile, RowBody, RowHeader
from vlmbatch.store.publish import write_results
from vlmbatch.store.settings import Settings, Wanted

log = logging.getLogger("vlmbatch")

SYNC_SECONDS = 0.1
PUBLISH_SECONDS = 10.0
_PUBLISH_SHARE = 0.02  # of the run's time, as the file grows
_FEW_ROWS = 500


class Store:
    """Nothing is written before the first row, or `finish`. Hold `lock` to use `contents`, or to `put`."""

    def __init__(self, path: Path, wanted: Wanted, overwrite: bool = False, is_edited: bool = False) -> None:
        """`is_edited` says that the file may have been edited, and is then to be kept under another name."""
        formats.check_name(path)
        self.path = path
        self.lock = threading.RLock()
        self._target = Path(os.path.realpath(path))
        self._started = self._needs_compacting = False
        self._stop = threading.Event()
        self._publisher = threading.Thread(target=self._publish_regularly, name="journal", daemon=True)
        self._failure: Exception | None = None
        self._fields: list[pa.Field] = []
        with self.writing():
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self._journal = JournalFile(path)
            try:
                self.contents = JournalContents(self._journal.file, None if overwrite else self._journal.path)
                self._known_stamp = None if is_edited else stamp_of(str(self._target))
                is_current = not (overwrite or is_edited) and self.contents.matches_file(path)
                self._stale = not is_current
                self.wanted = wanted(self.contents.notes.settings)
                self.recorded = self._check_settings(self.wanted)
                if self.recorded is None:
                    self.wanted = wanted(None)
            except BaseException:
                self._journal.close()
                raise
        self._settings = self.recorded or self.wanted
        # While this is above zero, the file can be published from its last version and the rows put since.
        self._puts_left = _FEW_ROWS if is_current and self.contents.index.has_row_numbers else 0

    def _check_settings(self, wanted: Settings) -> Settings | None:
        """The settings to go on with; None to start afresh."""
        notes = self.contents.notes
        differences = notes.settings.differences(wanted) if notes.settings else []
        removed = notes.closed and not self.path.exists()
        if not notes.lines or (differences and removed):
            if notes.settings is not None and (differences or not notes.closed):
                self.contents.index.close()
                self.contents, self._stale = JournalContents(self._journal.file), True
            return None
        if differences:
            raise VlmbatchError(
                f"{self.path} was made with other settings: {'; '.join(differences)}. "
                f"Name another output, or start afresh with {option_name('overwrite')}."
            )
        if removed:
            advice = f"{option_name('overwrite')} starts afresh"
            log.info(f"{self.path} is missing, so it is rebuilt from its journal; {advice}.")
        assert notes.settings is not None
        settings = notes.settings.with_remarks(wanted.values).with_stamps()
        self._stale |= settings != notes.settings
        return settings

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise self.cannot_write(error) from error

    def cannot_write(self, error: Exception) -> VlmbatchError:
        cause = getattr(error, "strerror", None) or describe(error)
        if isinstance(error, sqlite3.Error):
            return VlmbatchError(f"Cannot keep the index of {self.path} in the folder of $TMPDIR: {cause}.")
        return VlmbatchError(f"Cannot write {self.path}: {cause}.")

    def declare(self, settings: Settings, fields: list[pa.Field], is_loaded: bool = False) -> None:
        """Takes the task's settings and columns. `is_loaded` says that its models have just been read."""
        settings = self.recorded.with_steps_of(settings) if self.recorded else settings
        with self.lock, self.writing():
            self._settings, self._fields = settings.with_files() if is_loaded else settings, fields
            if self._started:
                self._note_declared()

    def declare_columns(self, name: str, schema: pa.Schema, extra: bool) -> None:
        if name not in self.contents.notes.columns:
            self._start()
            self._note(journal.columns_note(name, schema, extra))

    def put(self, head: RowHeader, body: RowBody | bytes) -> None:
        if self._failure is not None:
            raise self.cannot_write(self._failure) from self._failure
        self._start()
        # Counted first: if an interruption keeps the row from the index, `finish` sees that they differ.
        self._stale = True
        self._puts_left -= 1
        self.contents.notes.lines += 1
        line = journal.row_line(head, body)
        self.contents.index.store(head, self._journal.append(line), len(line))

    def count_move(self, old: str, new: str) -> None:
        """Counts a row that was found under another input. The count must outlast a crash."""
        if old != new:
            moves = self.contents.notes.moves
            moves[old, new] += 1
            if (rows := moves[old, new]) <= 100 or rows % 100 == 0:
                self._start()
                self._note(journal.move_note((old, new), rows))

    def forget_moves(self) -> None:
        self._needs_compacting |= bool(self.contents.notes.moves)
        self.contents.notes.moves.clear()

    def finish(self, seen: int, inputs: Record | None, last_run: list[Any]) -> None:
        """Bring the file up to date after `seen` inputs. `inputs` describes them, if that was all."""
        self._stop_publisher()
        notes, index = self.contents.notes, self.contents.index
        with self.lock, self.writing():
            in_place = index.is_in_place(seen) and not index.is_amended and not self._needs_compacting
            if not (total := index.total()) and inputs is None:
                return
            if self._stale or not in_place:
                self._publish()
            elif notes.closed and (inputs is None or notes.says_the_same(inputs, last_run)):
                return
            self._start()
            if not in_place or notes.damaged or notes.lines != total:
                self._journal.rewrite(self.contents.compacted(seen))
            self._note({"closed": True, "inputs": inputs, "receipt": last_run})
            self._journal.sync()

    def close(self) -> None:
        self._stop_publisher()
        with self.lock:
            self.contents.index.close()
            self._journal.close()

    def _start(self) -> None:
        if self._started:
            return
        notes = self.contents.notes
        if notes.settings is None:
            opening = [journal.header_note(self._settings)]
            if self._target.exists():
                opening.append({"output": files.signature(self._target)})
            self._journal.rewrite(map(journal.note_line, opening))
            self.contents.file, notes.end = self._journal.file, self._journal.end
            for note in opening:
                notes.take(note)
        self._journal.continue_at(notes.end)
        self._note_declared()
        self._started = True
        if not self._stop.is_set():
            self._publisher.start()

    def _note_declared(self) -> None:
        notes = self.contents.notes
        if self._settings != notes.settings or notes.format != journal.FORMAT:
            self._note(journal.header_note(self._settings))
        if (fields := merge_fields(notes.fields, self._fields)) != notes.fields:
            self._note(journal.fields_note(fields))

    def _note(self, note: Record) -> None:
        self._journal.append(journal.note_line(note))
        self.contents.notes.take(note)

    def _publish(self) -> None:
        self._start()
        with files.replacing(self._target) as draft:
            schema = self._write(draft)
            draft.flush()
            # Before the rename, so that the journal knows whichever file a crash leaves.
            signature = files.signature(files.draft_path(self._target))
            self._note({"output": signature | {"schema": journal.schema_text(schema)}})
            self._journal.sync()
            self._keep_edits()
        self._stale, self._known_stamp = False, f"{signature['size']}:{signature['mtime_ns']}"

    def _write(self, draft: BinaryIO) -> pa.Schema:
        parquet, is_few, self._puts_left = formats.is_parquet(self.path), self._puts_left > 0, 0
        if is_few and self._is_untouched():
            schema = write_results(self.contents, draft, parquet, self._target)
            if self._is_untouched():
                return schema
            draft.seek(0)
            draft.truncate()
        return write_results(self.contents, draft, parquet, None)

    def _is_untouched(self) -> bool:
        return stamp_of(str(self._target)) == self._known_stamp

    def _keep_edits(self) -> None:
        """Copies the file aside if someone has changed it since it was opened or last published."""
        target = self._target
        stamp = stamp_of(str(target))
        if stamp in ("", self._known_stamp) or files.find_signature(target, self.contents.notes.outputs):
            return
        names = (f"{target.stem}.edited{f'-{number}' if number > 1 else ''}" for number in count(1))
        kept = next(path for path in map(target.with_stem, names) if not os.path.lexists(path))
        shutil.copy2(target, kept)
        command = shlex.join(["vlmbatch", "correct", str(self.path), str(kept)])
        advice = f"; `{command}` applies its edits" if self._known_stamp is not None else ""
        log.warning(f"{self.path} was edited, and that version is kept as {kept}{advice}.")

    def _publish_regularly(self) -> None:
        """Syncs and publishes on a thread of its own, as the next row may be hours away."""
        due = time.monotonic() + PUBLISH_SECONDS
        try:
            while not self._stop.wait(SYNC_SECONDS):
                self._journal.sync()
                if self._stale and (started := time.monotonic()) >= due:
                    with self.lock:
                        self._publish()
                    ended = time.monotonic()
                    due = ended + max(PUBLISH_SECONDS, (ended - started) / _PUBLISH_SHARE)
        except Exception as error:
            self._failure = error

    def _stop_publisher(self) -> None:
        self._stop.set()
        if self._publisher.is_alive() and self._publisher is not threading.current_thread():
            self._publisher.join()
