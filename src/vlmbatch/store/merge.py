"""The outputs of `--shard K/N`, joined into the one that a single run would have written."""

import heapq
import logging
import resource
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.files import file_id
from vlmbatch.inputs.values import merge_fields
from vlmbatch.store import corrections, journal
from vlmbatch.store.contents import JournalContents, read_journal
from vlmbatch.store.index import RowKey, StoredRow
from vlmbatch.store.matching import Match, drop_replaced
from vlmbatch.store.settings import Settings
from vlmbatch.store.store import Store

log = logging.getLogger("vlmbatch")


class _ShardOutput(NamedTuple):
    path: Path
    contents: JournalContents
    settings: Settings
    number: int
    of: int


def merge_shards(
    paths: Sequence[Path], output: Path, overwrite: bool = False, force: bool = False
) -> tuple[int, int]:
    """Returns how many inputs the parts held, and how many others the output had and kept."""
    # A shell's `part-*` also matches the journals.
    named = (path.with_suffix("") if path.name.endswith(journal.SUFFIX) else path for path in paths)
    distinct = {file_id(journal.path_for(path)): path for path in named}
    if file_id(journal.path_for(output)) in distinct:
        raise UsageError(f"The output {output} is also one of the parts; name another file.")
    _allow_open_files(3 * len(distinct) + 64)
    with ExitStack() as stack:
        parts = [_part(path, stack.enter_context(read_journal(path))) for path in distinct.values()]
        # An empty shard never loaded the model, so it does not know what `auto` came to.
        parts.sort(key=lambda part: (not part.contents.notes.lines, part.number))
        _check_set(parts)
        if problems := list(_problems(parts)):
            if not force:
                raise VlmbatchError(f"Cannot merge: {'; '.join(problems)}. --force merges what there is.")
            log.warning(f"Merging although {'; '.join(problems)}.")
        store = stack.enter_context(closing(Store(output, lambda _: parts[0].settings, overwrite)))
        store.declare(parts[0].settings, merge_fields(*(part.contents.notes.fields for part in parts)))
        count, scopes = 0, set()
        for _, _, stored, contents in heapq.merge(*map(_by_position, parts)):
            _copy_row(store, count, stored, contents)
            scopes.add(stored.head.scope)
            count += 1
        with store.lock, store.writing():
            deque(() if problems else drop_replaced(store, scopes), maxlen=0)
        kept = store.contents.index.unclaimed
        store.finish(count, {"count": count}, [])
        return count, kept


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))


def _part(path: Path, contents: JournalContents) -> _ShardOutput:
    settings = contents.notes.settings
    if settings is None:
        raise VlmbatchError(f"{path} has no rows yet; let its run finish.")
    if "shard" not in settings.values:
        raise VlmbatchError(f"{path} was not made with --shard.")
    contents.index.shrink_cache()
    number, of = map(int, settings.values["shard"].split("/"))
    return _ShardOutput(path, contents, settings.without_shard(), number, of)


def _check_set(parts: list[_ShardOutput]) -> None:
    first, seen = parts[0], dict[int, _ShardOutput]()
    for part in parts:
        if part.of != first.of:
            raise VlmbatchError(
                f"{first.path} is one of {first.of} shards, but {part.path} is one of {part.of}."
            )
        if part.settings.values["task"] != first.settings.values["task"]:
            raise VlmbatchError(f"{first.path} and {part.path} come from different tasks.")
        if (other := seen.setdefault(part.number, part)) is not part:
            raise VlmbatchError(f"{other.path} and {part.path} are both shard {part.number}.")


def _problems(parts: list[_ShardOutput]) -> Iterator[str]:
    first = parts[0]
    if missing := sorted(set(range(first.of)) - {part.number for part in parts}):
        yield f"{_shards(missing)} of {first.of} {'is' if len(missing) == 1 else 'are'} missing"
    finished = [part for part in parts if _is_finished(part)]
    if unfinished := sorted({part.number for part in parts} - {part.number for part in finished}):
        yield f"{_shards(unfinished)} did not finish"
    seen = {part.number: part.contents.notes.inputs for part in finished}
    if odd := [number for number in seen if seen[number] != seen[finished[0].number]]:
        yield f"{_shards(odd)} saw other inputs than shard {finished[0].number}"
    for part in parts[1:]:
        if differences := first.settings.differences(part.settings):
            yield f"from shard {first.number} to shard {part.number}, {', '.join(differences)}"
            break


def _is_finished(part: _ShardOutput) -> bool:
    notes = part.contents.notes
    is_running = journal.is_running(journal.path_for(part.path))
    return notes.closed and bool(notes.inputs) and not notes.damaged and not is_running


def _shards(numbers: list[int]) -> str:
    return f"shard{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _by_position(part: _ShardOutput) -> Iterator[tuple[int, int, StoredRow, JournalContents]]:
    """A shard's slots are positions in the whole input."""
    for _, stored in part.contents.index.in_order():
        yield stored.head.slot, part.number, stored, part.contents


def _copy_row(store: Store, position: int, stored: StoredRow, part: JournalContents) -> None:
    head, index = stored.head, store.contents.index
    key = RowKey(*head[1:6])
    with store.lock, store.writing():
        earlier, is_same, may_replace = index.claim_next(key), True, False
        if earlier is None:
            match = Match(store, key, (), head.content)
            earlier, is_same, may_replace = match.stored, match.is_same, match.may_replace
        slot = index.new_slot(position) if earlier is None else earlier.head.slot
        index.place(position, slot)
        store.declare_columns(head.columns, *part.notes.columns[head.columns])
        head = head._replace(slot=slot, may_replace=int(may_replace))
        if earlier is not None and is_same and store.contents.has_corrections:
            body, before = part.packed_body(stored), store.contents.packed_body(earlier)
            records = corrections.carried_over(before.records, body.records, part.notes.recorded)
            store.put(head._replace(errors=journal.errors_of(records)), body._replace(records=records))
        else:
            store.put(head, journal.raw_body(part.file, stored.at, stored.length))
