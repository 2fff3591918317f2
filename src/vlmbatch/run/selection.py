"""The rows that a run takes from its inputs."""

import hashlib
import heapq
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

from vlmbatch.options import RunOptions
from vlmbatch.rows import Record, Row


def shard_of(id: str, shards: int) -> int:
    """Goes by the id alone, so a row stays in its shard as others come and go. Never change this rule."""
    return int.from_bytes(hashlib.sha256(id.encode("utf-8", "surrogatepass")).digest()[:8]) % shards


class Selection:
    """Applies `--sample`, then `--limit`, then `--shard`."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._ids = hashlib.sha256()
        self._is_sampled = False
        self.seen = 0  # rows of all shards

    @property
    def is_whole(self) -> bool:
        """Whether no row was left out by `--sample` or `--limit`."""
        return not self._is_sampled and self.seen != self._options.limit

    def limited(self, rows: Iterable[Row]) -> Iterator[Row]:
        sample, limit = self._options.sample, self._options.limit
        return islice(
            rows if sample is None else self._sample(rows, sample), limit and min(limit, sys.maxsize)
        )

    def place(self, row: Row) -> int | None:
        """Gives the next row its position among the rows of all shards, or None if it is another shard's."""
        self.seen += 1
        if (shard := self._options.shard) is not None:
            self._ids.update(row.id.encode("utf-8", "surrogatepass") + b"\0")
            if shard_of(row.id, shard.of) != shard.number:
                return None
        return self.seen - 1

    def most(self, count: int | None) -> int | None:
        """How many of `count` inputs all shards take together."""
        bounds = (count, self._options.sample, self._options.limit)
        return min((bound for bound in bounds if bound is not None), default=None)

    def expected(self, count: int | None) -> int | None:
        """How many rows it gives from `count` inputs. A shard's share is an estimate."""
        most, shard = self.most(count), self._options.shard
        return most and -(-most // (shard.of if shard else 1))

    def described(self) -> Record:
        """By this, `merge` tells that all shards saw the same inputs."""
        return {"count": self.seen} | ({"ids": self._ids.hexdigest()} if self._options.shard else {})

    def _sample(self, rows: Iterable[Row], size: int) -> Iterator[Row]:
        """Keeps input order. It draws one row more than `size`, to know whether any was left out."""
        rng = random.Random(self._options.seed)
        drawn = heapq.nsmallest(size + 1, enumerate(rows), key=lambda _: rng.random())
        self._is_sampled = len(drawn) > size
        yield from (row for _, row in sorted(drawn[:size], key=lambda pair: pair[0]))
