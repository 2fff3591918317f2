"""Whether the file at the output's path is one that we wrote, and so may replace."""

from pathlib import Path

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.results import formats
from vlmbatch.results.values import json_line
from vlmbatch.store.ledger import Ledger
from vlmbatch.store.reader import open_results


def is_current(path: Path, ledger: Ledger) -> bool:
    """Whether the file has just what the journal has. Raises if replacing it could lose someone's work."""
    notes = ledger.notes
    if not path.exists():
        return False
    if written := files.find_signature(path, notes.outputs):
        return notes.closed and written is notes.outputs[-1]
    if path.stat().st_size == 0:  # as `mktemp` or `touch` leaves it
        return False
    if notes.settings is None:
        raise VlmbatchError(
            f"{path} already exists, and has no journal beside it to resume from; "
            f"name another output, or replace it with {option_name('overwrite')}."
        )
    if _is_torn_parquet(path, ledger) if formats.is_parquet(path) else _is_torn_jsonl(path, ledger):
        return False
    raise VlmbatchError(
        f"{path} has been changed since vlmbatch wrote it; move it away to go on from the journal, "
        f"or start afresh with {option_name('overwrite')}."
    )


def _is_torn_jsonl(path: Path, ledger: Ledger) -> bool:
    """Whether its whole lines are the journal's own, until one of the two is cut off."""
    expected = (json_line(row) for row, _ in ledger.rows())
    with open(path, "rb") as file:
        for number, line in enumerate(file):
            wanted = next(expected, None)
            if not line.endswith(b"\n"):
                return number > 0 or (wanted or b"").startswith(line)
            if wanted is None:
                return number > 0 and _has_lost_its_end(ledger)
            if line != wanted:
                return False
    return True


def _is_torn_parquet(path: Path, ledger: Ledger) -> bool:
    notes = ledger.notes
    try:
        settings = open_results(path).settings
    except VlmbatchError:
        with open(path, "rb") as file:
            return file.read(4) == b"PAR1" and bool(notes.outputs)
    return _has_lost_its_end(ledger) and notes.settings is not None and settings == notes.settings.values


def _has_lost_its_end(ledger: Ledger) -> bool:
    """A journal that was cut short no longer has the output's signature."""
    notes = ledger.notes
    return not notes.closed and not any("schema" in output for output in notes.outputs)
