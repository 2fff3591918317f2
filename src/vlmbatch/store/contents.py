"""A journal that has been read: its notes, an index of its rows, and the output that they make."""

import base64
import shlex
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vlmbatch import files
from vlmbatch.errors import VlmbatchError, option_name
from vlmbatch.inputs.text import unreadable
from vlmbatch.results import formats
from vlmbatch.results.schema import ResultSchema
from vlmbatch.results.values import is_vector, json_line
from vlmbatch.rows import Record
from vlmbatch.store import journal
from vlmbatch.store.index import Index, StoredRow
from vlmbatch.store.journal import JournalNotes, RowBody

ROW_FIELDS = ("id", "source", "at", "length")


class JournalContents:
    def __init__(self, file: BinaryIO, path: Path | None = None) -> None:
        """Without `path`, it starts empty."""
        self.file = file
        self.notes = JournalNotes()
        self.index = Index(journal.scan(file, path, self.notes) if path else ())
        self.opened_at = self.notes.end  # the lines before it are of earlier runs

    @property
    def has_corrections(self) -> bool:
        return any(field.name == "corrected" for field in self.notes.fields)

    def body(self, stored: StoredRow) -> RowBody:
        body = self.packed_body(stored)
        for record in body.records:
            record.setdefault("error", None)
            record.setdefault("error_kind", None)
        _unpack(body.records, self._vectors(), as_arrays=False)
        return body

    def packed_body(self, stored: StoredRow) -> RowBody:
        return RowBody._make(journal.read_bodies(self.file, [(stored.at, stored.length)])[0])

    def chunks(self, found: Iterable[tuple[Any, ...]], as_arrays: bool = False) -> Iterator[list[Record]]:
        """Makes output rows from the index's `ROW_FIELDS`. `as_arrays` makes their vectors numpy's."""
        flatten, vectors = self.result_schema().flatten, self._vectors()
        for chunk in formats.in_chunks(found, itemgetter(4)):
            bodies = journal.read_bodies(self.file, [one[3:] for one in chunk])
            rows = []
            for one, (records, cells, extra) in zip(chunk, bodies, strict=True):
                rows += flatten(one[1], one[2], records, cells, extra)
            _unpack(rows, vectors, as_arrays)
            yield rows

    def compacted(self, inputs: int) -> Iterator[bytes]:
        """Gives the lines of a journal that has each row once, in the slot of its position."""
        notes, index = self.notes, self.index
        assert notes.settings is not None
        yield journal.note_line(journal.header_note(notes.settings))
        yield journal.note_line(journal.fields_note(notes.fields))
        for name in self._columns():
            yield journal.note_line(journal.columns_note(name, *notes.columns[name]))
        for places, rows in notes.moves.items():
            yield journal.note_line(journal.move_note(places, rows))
        if index.is_amended:
            for position, (head, at, length) in index.in_order(inputs):
                yield journal.row_line(head._replace(slot=position), journal.raw_body(self.file, at, length))
        else:
            lines = index.fields_in_order(("slot", "at", "length"), inputs)
            yield from journal.lines_in_slots(self.file, lines)
        yield journal.note_line({"output": notes.outputs[-1]})

    def matches_file(self, path: Path) -> bool:
        """Tells whether the file has just these rows. Raises if replacing it could lose someone's work."""
        notes = self.notes
        if not path.exists() or (path.stat().st_size == 0 and not notes.outputs):  # as `mktemp` leaves it
            return False
        if written := files.find_signature(path, notes.outputs):
            return notes.closed and written is notes.outputs[-1]
        if notes.settings is None:
            raise VlmbatchError(
                f"{path} already exists, and has no journal beside it to resume from; "
                f"name another output, or replace it with {option_name('overwrite')}."
            )
        is_torn = self._is_torn_parquet if formats.is_parquet(path) else self._is_torn_jsonl
        if path.stat().st_size == 0 or is_torn(path):
            return False
        name = shlex.quote(str(path))
        raise VlmbatchError(
            f"{path} has been changed since vlmbatch wrote it. `vlmbatch correct {name} {name}` keeps the "
            "edited results as corrections. Or move it away to go on from the journal, "
            f"or start afresh with {option_name('overwrite')}."
        )

    def result_schema(self) -> ResultSchema:
        return self.notes.result_schema(self._columns())

    def _columns(self) -> list[str]:
        return list(self.notes.columns) if len(self.notes.columns) < 2 else self.index.columns()

    def _vectors(self) -> list[str]:
        return [field.name for field in self.notes.fields if is_vector(field.type)]

    def _json_lines(self) -> Iterator[bytes]:
        return map(json_line, chain.from_iterable(self.chunks(self.index.fields_in_order(ROW_FIELDS))))

    def _is_torn_jsonl(self, path: Path) -> bool:
        """Tells whether its whole lines are the journal's own, but for an end that either has lost."""
        expected, is_cut_short = self._json_lines(), self.notes.is_cut_short
        wanted, matched = next(expected, None), 0
        with open(path, "rb") as file:
            for line in file:
                if line == wanted:
                    wanted, matched = next(expected, None), matched + 1
                elif not line.endswith(b"\n"):
                    return matched > 0 or (wanted or b"").startswith(line)
                elif not is_cut_short:  # the rows at a journal's end may be anywhere in the file
                    return False
        return not is_cut_short or (matched > 0 and wanted is None)

    def _is_torn_parquet(self, path: Path) -> bool:
        try:
            about = formats.read_footer(path)[1]
        except VlmbatchError:
            with open(path, "rb") as file:
                return file.read(4) == b"PAR1" and bool(self.notes.outputs)
        return self.notes.is_cut_short and about.get("settings") == self.notes.recorded


def _unpack(records: list[Record], vectors: list[str], as_arrays: bool) -> None:
    for name in vectors:
        for record in records:
            if isinstance(record.get(name), str):
                vector = np.frombuffer(base64.b64decode(record[name]), "<f4")
                record[name] = vector if as_arrays else vector.tolist()


@contextmanager
def read_journal(output: Path) -> Iterator[JournalContents]:
    """Opens the journal for reading only. It takes no lock, so a run may be going."""
    path = journal.path_for(output)
    try:
        file = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError as error:
        cause = f"has no {path.name} beside it; copy that too" if output.exists() else "does not exist"
        raise VlmbatchError(f"{output} {cause}.") from error
    except OSError as error:
        raise unreadable(str(path), error) from error
    with file, closing((contents := JournalContents(file, path)).index):
        yield contents
