"""The outputs of `--shard K/N`, joined into the one that a single run would have written."""

import heapq
import logging
import resource
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.files import file_id
from vlmbatch.rows import Part
from vlmbatch.store import corrections, journal
from vlmbatch.store.contents import Contents, Standing
from vlmbatch.store.index import RowKey
from vlmbatch.store.journal import UNFINISHED, Journal, StoredInput
from vlmbatch.store.lock import is_running
from vlmbatch.store.matching import Match, drop_replaced
from vlmbatch.store.migrate import read_journal
from vlmbatch.store.publish import SET_ASIDE_SUFFIX
from vlmbatch.store.settings import Settings
from vlmbatch.store.store import Store

log = logging.getLogger("vlmbatch")

_PAGE = 32  # inputs that are read at a time, from each of what may be hundreds of shards


class _ShardOutput(NamedTuple):
    path: Path
    journal: Journal
    settings: Settings
    number: int
    of: int


def merge_shards(
    paths: Sequence[Path], output: Path, overwrite: bool = False, force: bool = False
) -> tuple[int, int, Standing]:
    """Returns how many inputs the parts held, how many others the output had and kept, and how it stands."""
    distinct = {file_id(journal.path_for(path)): path for path in map(_output_of, paths)}
    if file_id(journal.path_for(output)) in distinct:
        raise UsageError(f"The output {output} is also one of the parts; name another file.")
    _allow_open_files(3 * len(distinct) + 64)
    with ExitStack() as stack:
        parts = [_part(path, stack.enter_context(read_journal(path))) for path in distinct.values()]
        parts.sort(key=lambda part: part.number)
        _check_set(parts)
        settings = _common_settings(parts)
        if problems := list(_problems(parts, settings)):
            if not force:
                raise VlmbatchError(f"Cannot merge: {'; '.join(problems)}. --force merges what there is.")
            log.warning(f"Merging although {'; '.join(problems)}.")
        store = stack.enter_context(closing(Store(output, settings, overwrite)))
        count = _copy(parts, store, is_whole=not problems)
        return count, store.index.unclaimed, Contents(store.journal).standing()


def _output_of(path: Path) -> Path:
    """A shell's `part-*` also matches the files beside the outputs."""
    for suffix in (f"{journal.SUFFIX}-journal", journal.SUFFIX, SET_ASIDE_SUFFIX):
        if path.name.endswith(suffix):
            return path.with_name(path.name.removesuffix(suffix))
    return path


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))


def _part(path: Path, shard: Journal) -> _ShardOutput:
    if (settings := shard.notes.settings) is None:
        raise VlmbatchError(f"{path} has no rows yet; let its run finish.")
    if "shard" not in settings.shared:
        raise VlmbatchError(f"{path} was not made with --shard.")
    shard.query("PRAGMA cache_size = -200")
    shared = dict(settings.shared)
    number, of = map(int, shared.pop("shard").split("/"))
    return _ShardOutput(path, shard, replace(settings, shared=shared), number, of)


def _common_settings(parts: list[_ShardOutput]) -> Settings:
    """A shard that never loaded a step's model does not know what `auto` came to."""
    steps = dict(parts[0].settings.steps)
    for part in reversed(parts):
        steps |= {
            name: step for name, step in part.settings.steps.items() if step.is_resolved or name not in steps
        }
    return replace(parts[0].settings, steps=steps)


def _check_set(parts: list[_ShardOutput]) -> None:
    first, seen = parts[0], dict[int, _ShardOutput]()
    for part in parts:
        if part.of != first.of:
            raise VlmbatchError(
                f"{first.path} is one of {first.of} shards, but {part.path} is one of {part.of}."
            )
        if part.settings.published["task"] != first.settings.published["task"]:
            raise VlmbatchError(f"{first.path} and {part.path} come from different tasks.")
        if (other := seen.setdefault(part.number, part)) is not part:
            raise VlmbatchError(f"{other.path} and {part.path} are both shard {part.number}.")


def _problems(parts: list[_ShardOutput], common: Settings) -> Iterator[str]:
    first = parts[0]
    if missing := sorted(set(range(first.of)) - {part.number for part in parts}):
        yield f"{_shards(missing)} of {first.of} {'is' if len(missing) == 1 else 'are'} missing"
    finished = [part for part in parts if _is_finished(part)]
    if unfinished := sorted({part.number for part in parts} - {part.number for part in finished}):
        yield f"{_shards(unfinished)} did not finish"
    seen = {part.number: part.journal.notes.inputs for part in finished}
    if odd := [number for number in seen if seen[number] != seen[finished[0].number]]:
        yield f"{_shards(odd)} saw other inputs than shard {finished[0].number}"
    for part in parts:
        if differences := [line for _, line in common.differences(part.settings)]:
            yield f"from shard {first.number} to shard {part.number}, {', '.join(differences)}"
            break
        if [one[:-1] for one in part.settings.outline] != [one[:-1] for one in common.outline]:
            yield f"shards {first.number} and {part.number} differ in their steps or conditions"
            break


def _is_finished(part: _ShardOutput) -> bool:
    return bool(part.journal.notes.inputs) and not is_running(part.path)


def _shards(numbers: list[int]) -> str:
    return f"shard{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _copy(parts: list[_ShardOutput], store: Store, is_whole: bool) -> int:
    """Returns how many inputs it copied."""
    own = {part.number: corrections.read(part.journal) for part in parts}
    keys = {(number, key): 0 for number in own for one in own[number] for key in (one.input, one.former)}
    scopes, count, present = set(), 0, 0
    for part in parts:
        for step, fields in part.journal.notes.own_fields().items():
            is_loaded = step in part.settings.steps and part.settings.steps[step].is_resolved
            if is_loaded or not (step in store.notes.fields and step in part.settings.steps):
                with store.lock:
                    store.declare(step, fields, part.settings.steps[step] if is_loaded else None)
    for is_absent, _, _, shard, stored, results in heapq.merge(
        *map(_by_position, parts), key=lambda one: one[:3]
    ):
        notes = shard.journal.notes
        with store.lock:
            slot = Match(store, RowKey(*stored[1:6]), stored.cells, (), stored.content).slot(count)
            version = store.notes.version if stored.version == notes.version else None
            stored = stored._replace(
                columns=store.columns_number(*notes.columns[stored.columns]),
                version=UNFINISHED if stored.version == UNFINISHED else version,
            )
            copy = store.put(
                slot, stored[1:11], [row for one in results for row in journal.result_rows(one, {})]
            )
        if (shard.number, stored.key) in keys:
            keys[shard.number, stored.key] = copy.key
        scopes.add(stored.scope)
        count, present = count + 1, present + (not is_absent)
    store.most_present = present
    with store.finishing({"count": count}, is_whole):
        if is_whole:
            drop_replaced(store, scopes)
        for part in parts:
            for one in own[part.number]:
                moved = replace(
                    one, input=keys[part.number, one.input], former=keys[part.number, one.former] or None
                )
                corrections.insert(store.journal, moved)
            for one in corrections.read(part.journal, are_replaced=True):
                corrections.mark_replaced(store.journal, one.key)
    return count


def _by_position(
    part: _ShardOutput,
) -> Iterator[tuple[bool, int, int, _ShardOutput, StoredInput, list[Part]]]:
    """Gives whether each input is absent, and its position in the whole input or else in the shard."""
    shard, order = part.journal, part.journal.order()
    positions = shard.positions()
    for start in range(0, len(order), _PAGE):
        keys = order[start : start + _PAGE].tolist()
        known, results = dict(positions[start : start + _PAGE].tolist()), shard.parts(keys)
        for number, stored in enumerate(shard.inputs(keys), start):
            position = known.get(stored.key, number)
            yield stored.key not in known, position, part.number, part, stored, results.get(stored.key, [])
