"""Saves corrections to an output, also while a run is writing it."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from vlmbatch.errors import VlmbatchError
from vlmbatch.store.journal import Journal, NotADatabase, is_behind, path_for
from vlmbatch.store.lock import OutputBusy, OutputLock
from vlmbatch.store.migrate import open_journal
from vlmbatch.store.publish import Publisher
from vlmbatch.store.store import writing

log = logging.getLogger("vlmbatch")


class _NothingToSave(Exception):
    pass


def save_corrections(output: Path, correct: Callable[[Journal], bool], is_edited: bool = False) -> None:
    """Saves all that `correct` writes, or nothing. It says whether it wrote, and has the journal to itself.

    `is_edited` says that the output itself may hold edits, and is then to be kept under another name.
    """

    def change(journal: Journal, is_needed: bool = is_edited) -> None:
        if not journal.format or journal.notes.settings is None or not journal.has_rows():
            raise VlmbatchError(f"{output} has no rows to correct.")
        if not correct(journal) and not is_needed:
            raise _NothingToSave

    with writing(output), suppress(_NothingToSave):
        if _publish(output, change, is_edited):
            return
        try:
            journal = Journal(output, path_for(output))
        except NotADatabase:  # an older release is running
            raise OutputBusy(output) from None
        with closing(journal), journal.transaction():
            journal.read_notes()
            change(journal)
        if not _publish(output, lambda *_: None, is_edited):  # in case the run has ended meanwhile
            log.info(f"A run is writing {output}, and will publish the corrections there.")


def convert_journal(output: Path) -> None:
    """Brings a journal of an older format up to date, so that it can take corrections."""
    with writing(output), ExitStack() as stack:
        stack.callback(OutputLock(output).release)
        open_journal(output).close()


def publish_corrections(output: Path, pause: Callable[[], object] = lambda: None) -> None:
    """Writes the file again if its journal has corrections that it lacks. A run that is going does so itself.

    `pause` is called between rows, and may raise to leave the file as it is.
    """
    if is_behind(output):
        with writing(output):
            _publish(output, lambda *_: None, False, pause)


def publish_inputs(names: Iterable[str]) -> None:
    """Results that are inputs are read as files, and so must have their corrections first."""
    for name in names:
        try:
            if name.lower().endswith((".jsonl", ".parquet")) and os.path.isfile(name):
                publish_corrections(Path(name))
        except VlmbatchError as error:
            log.warning(f"{name} may lack its latest corrections. {error}")


def _publish(
    output: Path,
    change: Callable[[Journal, bool], None],
    is_edited: bool,
    pause: Callable[[], object] = lambda: None,
) -> bool:
    """Returns False if another process holds the output's lock."""
    with ExitStack() as stack:
        try:
            stack.callback((lock := OutputLock(output)).release)
            journal = stack.enter_context(closing(open_journal(output)))
        except OutputBusy:
            return False
        publisher = Publisher(journal, is_edited)
        publisher.pause = pause
        # A kill may have left corrections in the journal that the file lacks.
        is_needed = is_edited or not publisher.is_current() or journal.has_new_corrections()
        publisher.publish(lambda: change(journal, is_needed))
        publisher.release(lock)
    return True
