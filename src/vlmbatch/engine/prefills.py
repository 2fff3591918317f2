"""Keeps the cache of a prompt up to the end of its media, for a row that will ask about them again."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from vlmbatch.engine.requests import Pool, Visual
from vlmbatch.engine.runner import Chunk, Runner
from vlmbatch.engine.scheduler import Node, SequenceGroup


@dataclass(frozen=True, slots=True)
class _Prefill:
    key: Hashable
    cache: Any  # as the runner has copied it
    bytes: int


class Prefills:
    """A copy lasts as long as its row has its media. Without room for it, the row prefills again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._kept: WeakKeyDictionary[Visual, _Prefill] = WeakKeyDictionary()

    def prepare(self, group: SequenceGroup) -> None:
        """Marks the nodes that will start from a copy, or that must stop for one to be made."""
        for node in group.nodes:
            if end := _media_end(node):
                kept = self._kept.get(node.prompt.visuals[-1])
                if kept and kept.key == _key(node, end):
                    node.skipped = end - node.start
                elif (
                    not kept and self._runner.costs.sequence
                ):  # a recurrent state is known only between steps
                    node.pause = end - node.start

    def restore(self, node: Node, chunk: Chunk) -> None:
        """`chunk` is the node's first, which starts after the skipped tokens."""
        before = replace(chunk, start=node.start, length=node.skipped, tokens=node.tokens[: node.skipped])
        self._runner.restore(before, self._kept[node.prompt.visuals[-1]].cache)

    def keep(self, node: Node, chunk: Chunk, most_bytes: int) -> None:
        """Is called once the chunk has been computed."""
        end, costs = _media_end(node), self._runner.costs
        if chunk.start < end <= chunk.start + chunk.length and node.prompt.visuals[-1] not in self._kept:
            size = (end - node.start) * costs.cached_token + costs.sequence // 2
            if size + sum(one.bytes for one in self._kept.values()) <= most_bytes:
                cache = self._runner.copy(node.context, node.start, end)
                self._kept[node.prompt.visuals[-1]] = _Prefill(_key(node, end), cache, size)

    def forget(self) -> None:
        self._kept.clear()


def _media_end(node: Node) -> int:
    """Gives the end of media that will be asked about again, if it is within the node's tokens; else 0."""
    prompt, group = node.prompt, node.group
    if not (group and prompt.places and prompt.visuals[-1].is_asked_again):
        return 0
    if any(branch.goal == Pool("mean") for branch in group.request.branches):  # it needs every token's state
        return 0
    # Questions may part right after the media, so their last token is left for the node to compute.
    end = prompt.cut_after(int(prompt.places[-1][-1]))
    return end if node.start < end < node.start + len(node.tokens) else 0


def _key(node: Node, end: int) -> Hashable:
    return node.start, node.prompt.tokens[:end].tobytes(), *(visual.key for visual in node.prompt.visuals)
