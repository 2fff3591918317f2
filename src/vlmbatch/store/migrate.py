"""Opens a journal of any format. Only this module knows formats 1 and 2.

Those are text. A line is a CRC-32 in hex, a tab, and then a note, which is a JSON object, or an input: two
JSON arrays with a tab between them, its header and its flat records. A later line for the same slot replaces
the earlier one. A correction was part of its record.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vlmbatch import files
from vlmbatch.errors import VlmbatchError
from vlmbatch.inputs.text import unreadable
from vlmbatch.results.steps import PLACE, PLACE_COLUMNS, STATUS, JobColumns
from vlmbatch.rows import Part, Record, StepResult
from vlmbatch.store import corrections, journal, lock
from vlmbatch.store.journal import DamagedJournal, Journal, NotADatabase, StoredInput
from vlmbatch.store.settings import Settings, StepSettings

_SHARED = ("frames", "fps", "segment", "pages", "shard")
_RETIRED = ("scores_enums", "style_version", "files")
_DEFAULT_TOKENS = {"short": (64,), "detailed": (384,), "alt-text": (96,), "tags": (64, 96)}
_NO_CELLS = hashlib.blake2b(b"{}", digest_size=8).hexdigest()
_MAIN_COLUMNS = {"caption": "caption", "localize": "boxes", "embed": "embedding"}


@contextmanager
def read_journal(output: Path) -> Iterator[Journal]:
    """Opens the journal without the output's lock, so a run may be going. An old one is left as it is."""
    path = journal.path_for(output)
    if not path.exists():
        cause = f"has no {path.name} beside it; copy that too" if output.exists() else "does not exist"
        raise VlmbatchError(f"{output} {cause}.")
    try:
        opened = Journal(output, path)
    except NotADatabase:
        opened = Journal(output, None)
        try:
            with open(path, "rb") as file:
                _convert(file, opened)
        except OSError as error:
            raise unreadable(str(path), error) from error
    if not opened.format:  # a run has only just made the file
        opened.close()
        (opened := Journal(output, None)).create()
    with closing(opened):
        yield opened


def open_journal(output: Path) -> Journal:
    """Opens or makes the journal for the holder of the lock. An old one gives way to a whole new one."""
    path = journal.path_for(output)
    try:
        opened = Journal(output, path)
    except NotADatabase:
        with open(path, "r+b") as file:
            try:
                lock.take(file.fileno())  # as a run of an older release holds it
            except BlockingIOError:
                raise lock.OutputBusy(output) from None
            with files.replacing(path), closing(Journal(output, files.draft_path(path))) as draft:
                draft.query("PRAGMA journal_mode = MEMORY")
                _convert(file, draft)
                Path(f"{path}-journal").unlink(missing_ok=True)  # of a database that was here before
        opened = Journal(output, path)
    if not opened.format:
        opened.create()
    return opened


def result_of(values: Record, is_named: bool) -> str:
    """Names the kind of result of a step that did not record it."""
    if values["task"] == "ask":
        is_lone = is_named and len(values.get("questions") or ()) == 1
        return "data" if values.get("schema") else "answer" if is_lone else "answers"
    if values["task"] == "classify":
        return "labels" if values.get("multi_label") else "label"
    return _MAIN_COLUMNS[values["task"]]


def _convert(file: BinaryIO, new: Journal) -> None:
    new.create()
    places, schemas, notes = _scan(file, new)
    assert notes.settings is not None
    columns, slots = notes.settings.columns, sorted(places)
    with new.transaction():
        for key, slot in enumerate(slots, 1):
            offset, length = places[slot]
            head, (records, cells, extra) = map(
                json.loads, os.pread(file.fileno(), length, offset).split(b"\t")[1:]
            )
            _, id, source, scope, stamp, prompt, _, schema, errors, may_replace, content = [*head, ""][:11]
            parts = [_part(columns, record, number, prompt) for number, record in enumerate(records)]
            is_finished = all(len(part.results) == len(columns.steps) for part in parts)
            errors = columns.error_kinds(parts)
            cells, version = journal.cells_text(cells, extra), 0 if is_finished else None
            own: tuple[Any, ...] = cells, schemas.index(schema), version, errors, content, may_replace
            stored = StoredInput(key, id, source, scope, stamp, prompt, *own)
            new.put([stored], [], [(key, *row) for part in parts for row in journal.result_rows(part, {})])
            for part, record in zip(parts, records, strict=True):
                _copy_corrections(new, stored, part, record.get("corrected:at"))
        count = notes.inputs["count"] if notes.inputs else np.inf
        notes.present, notes.next_key = sum(slot < count for slot in slots), len(slots) + 1
        positions = np.array([*enumerate(slots[: notes.present], 1)])
        new.write_order(
            np.arange(1, len(slots) + 1), positions if "shard" in notes.settings.shared else positions[:0]
        )
        notes.last_correction = new.last_correction()
        new.write_notes()


def _scan(file: BinaryIO, new: Journal) -> tuple[dict[int, tuple[int, int]], list[str], journal.Notes]:
    """Takes the notes, and finds the offset and length of each slot's last line."""
    places, schemas, notes, end = {}, list[str](), new.notes, 0
    fields, is_damaged = "", False
    for line in file:
        content, end = line[9:-1], end + len(line)
        value: Any = None
        if line[:9] == b"%08x\t" % zlib.crc32(content) and line.endswith(b"\n") and content:
            value = json.loads(content.partition(b"\t")[0])
        is_damaged |= value is None
        note = value if isinstance(value, dict) else {}
        notes.is_stale, notes.inputs = not note.get("closed"), note.get("inputs")
        if isinstance(value, list) and value[7] in schemas:
            places[value[0]] = end - len(line), len(line)
        if "settings" in note:
            journal.check_format(note["vlmbatch"], journal.path_for(new.output))
            notes.settings = _settings(note["settings"], note["asked"])
        if "moved" in note:
            notes.moves.setdefault(note["moved"][0], {})[note["moved"][1]] = note["rows"]
        if "columns" in note and note["columns"] not in schemas:
            schemas.append(note["columns"])
            notes.columns.append([note["schema"], note["extra"]])
        if "output" in note:
            notes.outputs.append(note["output"])
        fields = note.get("fields", fields)
        if notes.settings is None:
            break
    if notes.settings is None:
        raise DamagedJournal(new.output)
    if is_damaged:
        notes.is_stale, notes.inputs = True, None
    flat = {field.name: field for field in journal.read_schema(fields)} if fields else {}
    notes.fields[PLACE] = journal.schema_text(field for name, field in flat.items() if name in PLACE_COLUMNS)
    for step in notes.settings.columns.steps:
        own = step.own(flat).items()
        notes.fields[step.name] = journal.schema_text(
            f.with_name(name) for name, f in own if name not in STATUS
        )
    return places, schemas, notes


def _settings(values: Record, asked: Record) -> Settings:
    steps = {}
    for name, own in values.get("steps", {"": values}).items():
        kept = {key: value for key, value in own.items() if key not in (*_SHARED, *_RETIRED)}
        given = asked["steps"][name] if name else {key: asked[key] for key in asked if key != "stamps"}
        if own.get("row_prompts") or own.get("max_tokens") in _DEFAULT_TOKENS.get(own.get("style"), ()):
            given = given | (
                {"max_tokens": None} if not own.get("row_prompts") or own["max_tokens"] == 256 else {}
            )
        places = own.get("model"), own.get("adapter")
        hashes = {
            path: [known, asked.get("stamps", {}).get(path, "")]
            for path, known in values.get("files", {}).items()
            if path in places or os.path.dirname(path) in places
        }
        kept["result"] = result_of(own, bool(name))
        steps[name] = StepSettings(kept, given, own.get("dtype") != "auto", hashes)
    return Settings({key: values[key] for key in _SHARED if key in values}, steps)


def _part(columns: JobColumns, record: Record, number: int, prompt: str) -> Part:
    part = columns.part(record, number)
    for step in columns.steps:
        if step.kind.main == "embedding":  # which a sheet that nobody had changed could "correct"
            part.corrections.pop(step.name, None)
    for name, result in part.results.items():
        digest = record.get(f"{name}:cells", "") if name else prompt
        part.results[name] = StepResult(result.record, "" if digest == _NO_CELLS else digest)
    return part


def _copy_corrections(new: Journal, stored: StoredInput, part: Part, time: float | None) -> None:
    """A time without a value was a withdrawal, which must still beat an older correction in a shard."""
    assert new.notes.settings is not None
    withdrawn = dict.fromkeys(new.notes.settings.steps) if time and not part.corrections else {}
    for step, value in (part.corrections or withdrawn).items():
        correction = corrections.made_on(new.notes.settings, stored, part, step, value, time or 0)
        corrections.insert(new, correction)
