"""An output and its journal, open for one run. Rows go to the journal at once, and to the file in time."""

import logging
import os
import threading
import time
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from vlmbatch.errors import UsageError, VlmbatchError, describe, option_name
from vlmbatch.inputs.values import merge_fields
from vlmbatch.results import formats
from vlmbatch.rows import Record
from vlmbatch.store.index import Index
from vlmbatch.store.journal import (
    DamagedJournal,
    Journal,
    Notes,
    ResultRow,
    StoredInput,
    path_for,
    read_schema,
    record_encoder,
    schema_text,
)
from vlmbatch.store.lock import OutputLock
from vlmbatch.store.migrate import open_journal, read_journal
from vlmbatch.store.publish import Publisher, free_name
from vlmbatch.store.reader import open_results
from vlmbatch.store.settings import Settings, StepSettings
from vlmbatch.store.uncommitted import Uncommitted

log = logging.getLogger("vlmbatch")

COMMIT_SECONDS = 0.1
PUBLISH_SECONDS = 10.0
_COMMIT_SHARE, _PUBLISH_SHARE = 0.2, 0.02  # of the run's time, on a slow disk and as the file grows


@dataclass(slots=True)
class Slot:
    """An input's place in the output."""

    number: int  # among this run's inputs
    key: int | None  # of its stored input; None until it has one with the media that it has now
    outdated: StoredInput | None  # stands there until then
    may_replace: bool


def settings_to_continue(journal: Journal, wanted: Settings, redo: Collection[str]) -> Settings | None:
    """Raises if the output's rows are not what `wanted` would give. Returns None where it starts afresh."""
    recorded, path = journal.notes.settings, journal.output
    for name in sorted({*redo} - {*wanted.steps, *(recorded.steps if recorded else ())}):
        raise UsageError(
            f"{option_name('redo')} names no step {name!r}; the job has {', '.join(wanted.steps)}."
        )
    if recorded is None or not journal.has_rows():
        return None
    wanted = wanted.with_files_of(recorded)
    differences = list(recorded.differences(wanted, redo))
    is_removed = not (journal.notes.is_stale or path.exists())
    if differences and is_removed:
        return None
    if differences:
        advice = f"Name another output, or start afresh with {option_name('overwrite')}"
        if all(names := list(dict.fromkeys(name for name, _ in differences))):
            flags = " ".join(option_name("redo", name) for name in [*redo, *names])
            advice += f"; a run with `{flags}` drops just those results, and keeps the other steps'"
        said = "; ".join(line for _, line in differences)
        raise VlmbatchError(f"{path} was made with other settings: {said}. {advice}.")
    if is_removed:
        log.info(
            f"{path} is missing, so it is rebuilt from its journal; {option_name('overwrite')} starts afresh."
        )
    return recorded.continued(wanted, redo)


def check_output(path: Path, wanted: Settings, overwrite: bool, redo: Collection[str]) -> None:
    """Raises what opening it would, and changes nothing."""
    formats.check_name(path)
    if not overwrite:
        with read_journal(path) if path_for(path).exists() else closing(Journal(path, None)) as journal:
            Publisher(journal).is_current()
            settings_to_continue(journal, wanted, redo)


class Store:
    """Nothing is changed before the first row is put, or `finishing`. Threads take turns by `lock`."""

    def __init__(
        self, path: Path, wanted: Settings, overwrite: bool = False, redo: Collection[str] = ()
    ) -> None:
        formats.check_name(path)
        self.path, self.redo, self.lock = path, frozenset(redo), threading.RLock()
        with writing(path), ExitStack() as stack:
            Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
            self._output_lock = OutputLock.for_run(path)
            stack.callback(self._output_lock.release)
            self.journal = _open_or_replace(path) if overwrite else open_journal(path)
            stack.callback(_close, self.journal)
            self._uncommitted = Uncommitted(self.journal, self._output_lock.file)
            self.publisher = Publisher(self.journal, overwrite and _has_only_copy(self.journal))
            self.is_current = not overwrite and self.publisher.is_current()
            continued = None if overwrite else settings_to_continue(self.journal, wanted, redo)
            self._is_afresh = continued is None
            self.notes = self._new_notes(continued or wanted)
            self.index = Index(self.journal, self._is_afresh)
            self._stack = stack.pop_all()
        self.corrections_at_start = self.journal.last_correction()
        self.most_present: int | None = None  # where the last inputs that were placed count as absent
        self.encoders: dict[str, Callable[[Record], Record]] = {}  # for the steps' new records
        self._is_shard, self._positions = "shard" in wanted.shared, array("I")
        self._has_new_notes = True  # which rows must not get ahead of
        self._failure: Exception | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._save_regularly, name="journal", daemon=True)
        self._thread.start()

    @property
    def settings(self) -> Settings:
        assert self.notes.settings is not None
        return self.notes.settings

    @property
    def is_started(self) -> bool:
        return self.journal.notes is self.notes

    @property
    def has_same_steps(self) -> bool:
        """Whether the journal has nothing to learn from this run's settings."""
        return not (self._is_afresh or self.redo) and self.notes.settings == self.journal.notes.settings

    def declare(self, step: str, fields: Iterable[pa.Field], resolved: StepSettings | None = None) -> None:
        """Takes a step's columns, and its settings once its model is loaded."""
        is_new = step in self.settings.steps and not self.settings.steps[step].is_resolved
        known = () if is_new or step not in self.notes.fields else read_schema(self.notes.fields[step])
        self.notes.fields[step] = schema_text(merged := merge_fields(known, fields))
        self.encoders[step], self._has_new_notes = record_encoder(merged), True
        if is_new and resolved:
            self.notes.settings = replace(self.settings, steps=self.settings.steps | {step: resolved})

    def columns_number(self, schema: str, has_extra: bool) -> int:
        if (columns := [schema, has_extra]) not in self.notes.columns:
            self.notes.columns.append(columns)
            self._has_new_notes = True
        return self.notes.columns.index(columns)

    def place(self, position: int, stored: StoredInput | None, is_same: bool, may_replace: bool) -> Slot:
        self.keep(position, stored.key if stored else 0)
        key, outdated = (stored.key, None) if stored and is_same else (None, stored)
        return Slot(len(self.index.keys) - 1, key, outdated, may_replace)

    def keep(self, position: int, key: int) -> None:
        """Gives a stored input the next place, as it is."""
        self.index.keys.append(key)
        if self._is_shard:
            self._positions.append(position)

    def put(
        self, slot: Slot, fields: Sequence[object], results: list[ResultRow] | None, is_all: bool = True
    ) -> StoredInput:
        """`fields` are an input's, from `id` to `content`. `results` None leaves its own as they are."""
        if self._failure is not None:
            raise self._failure
        is_new, inputs = slot.key is None, []
        if is_new:
            self.index.keys[slot.number] = slot.key = self.notes.next_key
            self.notes.next_key += 1
            inputs = [slot.outdated._replace(is_retired=True)] if slot.outdated else []
        inputs.append(StoredInput._make((slot.key, *fields, slot.may_replace, False)))
        try:
            if self._has_new_notes:
                self._commit()
            self._uncommitted.add(inputs, results or [], is_all and results is not None and not is_new)
        except OSError as error:
            raise _cannot_write(self.path, error) from error
        return inputs[-1]

    def amend(self, stored: StoredInput) -> None:
        """Like `drop`, it is for the block of `finishing`."""
        self.journal.put([stored], [], [])

    def drop(self, key: int) -> None:
        """Removes an unclaimed input."""
        self.journal.drop("key = ?", [key])
        self.index.release(key)
        self.notes.is_stale = True

    @contextmanager
    def finishing(self, inputs: Record, is_whole: bool) -> Iterator[None]:
        """Brings the file up to date after all `inputs`. Within the block, absent ones may be dropped."""
        self._stop_thread()
        with self.lock, writing(self.path):
            self._commit_rows()
            is_changed = not (self.is_current and (self.has_same_steps or self._stays_empty()))
            is_changed |= not self.is_started and self.notes.fields != self.journal.notes.fields
            with self._changing():
                is_changed |= self.notes.is_whole != is_whole and bool(self.corrections_at_start)
                self.notes.inputs, self.notes.is_whole = inputs, is_whole
                yield
                self.notes.is_stale |= self._write_order() or is_changed
            self._publish_if_stale()

    def suspend(self) -> None:
        """Publishes the file for a run that stops early."""
        self._stop_thread()
        with self.lock, writing(self.path):
            self._commit_rows()
            if self.is_started:
                self._publish_if_stale()

    def note_last_run(self, last_run: Record | None) -> None:
        with self.lock, self._changing():
            self.notes.last_run = last_run

    def close(self) -> None:
        self._stop_thread()
        with self.lock, self._stack, suppress(VlmbatchError), writing(self.path):
            if self.is_started or self.is_current:
                self.publisher.release(self._output_lock)

    def _commit(self) -> None:
        with self._changing():
            self._uncommitted.write()
        self._uncommitted.clear()
        self._has_new_notes = False

    def _commit_rows(self) -> None:
        if self._uncommitted:
            self._commit()

    def _new_notes(self, settings: Settings) -> Notes:
        """Gives the notes that take the journal's place at the first change."""
        old = self.journal.notes
        if self._is_afresh or old.settings is None:
            kept = {"next_key": old.next_key, "outputs": old.outputs, "last_correction": old.last_correction}
            return Notes(settings, is_stale=old.is_stale, **kept)  # type: ignore[arg-type]
        gone = {*self.redo, *old.settings.steps.keys() - settings.steps.keys()}
        fields = {name: text for name, text in old.fields.items() if name not in gone}
        version = old.version + bool(self.redo or old.settings.outline != settings.outline)
        return replace(old, settings=settings, version=version, fields=fields, columns=list(old.columns))

    def _stays_empty(self) -> bool:
        return self.notes.settings == self.journal.notes.settings and not self.journal.has_rows()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A transaction that ends with the notes. The first one drops what `--overwrite` or `--redo` does."""
        journal, before = self.journal, self.journal.notes
        try:
            with journal.transaction():
                if not self.is_started:
                    if self._is_afresh:
                        journal.drop("TRUE")
                    for step in self.redo:
                        journal.forget(step)
                    self.notes.outputs, self.notes.last_correction = before.outputs, before.last_correction
                    journal.notes = self.notes
                yield
                journal.write_notes()
        except BaseException:
            journal.notes = before
            raise

    def _write_order(self) -> bool:
        """Returns whether it has changed."""
        keys, positions = np.array(self.index.keys, np.uint32), np.array(self._positions, np.uint32)
        order = np.concatenate([keys[keys > 0], self.index.absent()])
        pairs = np.stack([keys, positions], 1)[keys > 0] if len(positions) else positions
        present, self.notes.present = self.notes.present, int(np.count_nonzero(keys[: self.most_present]))
        is_moved = not np.array_equal(order, self.index.old_order)
        self.journal.write_order(order, pairs)
        return is_moved or (present != self.notes.present and bool(self.corrections_at_start))

    def _publish_if_stale(self) -> None:
        if self.is_started and self.notes.is_stale:
            self.publisher.publish(self._write_order)
        elif (self.is_started or self.is_current) and self.journal.has_new_corrections():
            self.publisher.publish()

    def _save_regularly(self) -> None:
        """Commits and publishes on a thread of its own, as the next row may be hours away."""
        due, pause = time.monotonic() + PUBLISH_SECONDS, COMMIT_SECONDS
        try:
            while not self._stop.wait(pause):
                with self.lock, writing(self.path):
                    started = time.monotonic()
                    self._commit_rows()
                    pause = max(COMMIT_SECONDS, (time.monotonic() - started) / _COMMIT_SHARE)
                    if started >= due:
                        self._publish_if_stale()
                        ended = time.monotonic()
                        due = ended + max(PUBLISH_SECONDS, (ended - started) / _PUBLISH_SHARE)
        except Exception as error:
            self._failure = error

    def _stop_thread(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> VlmbatchError:
    return VlmbatchError(f"Cannot write {path}: {error.strerror or describe(error)}.")


def _open_or_replace(path: Path) -> Journal:
    """A damaged journal, and its output, may hold corrections that nothing else has."""
    with suppress(DamagedJournal), ExitStack() as stack:
        stack.callback((journal := open_journal(path)).close)
        if journal.query("PRAGMA quick_check(1)") == [("ok",)]:
            stack.pop_all()
            return journal
    kept = free_name(Path(os.path.realpath(path)), "damaged")
    path_for(path).rename(path_for(kept))
    if path.exists():
        Path(os.path.realpath(path)).rename(kept)
    log.warning(f"The journal of {path} is damaged. It is kept as {path_for(kept)}, beside the old output.")
    return open_journal(path)


def _has_only_copy(journal: Journal) -> bool:
    """Tells whether the output has corrections and came without its journal, as one that was renamed does."""
    with suppress(VlmbatchError):
        return journal.notes.settings is None and open_results(journal.output).has_corrections
    return False


def _close(journal: Journal) -> None:
    journal.close()
    if journal.notes.settings is None:
        path_for(journal.output).unlink(missing_ok=True)
