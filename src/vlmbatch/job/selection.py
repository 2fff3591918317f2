"""The rows that a run takes from its inputs: `--sample`, then `--limit`, then `--shard`."""

import hashlib
import heapq
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import islice

from vlmbatch.job.spec import Job
from vlmbatch.rows import Record, Row


def shard_of(id: str, shards: int) -> int:
    """By the id alone, so a row stays in its shard as others come and go. Never change this rule."""
    return int.from_bytes(hashlib.sha256(id.encode("utf-8", "surrogatepass")).digest()[:8]) % shards


class Selection:
    """Gives each row with its position among the rows of all shards."""

    def __init__(self, rows: Iterable[Row], job: Job) -> None:
        self._rows, self._job = rows, job
        self._ids = hashlib.sha256()
        self.seen = 0
        self.whole = True  # no row was left out by `--sample` or `--limit`

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        job = self._job
        rows = self._rows if job.sample is None else self._sample(job.sample)
        for position, row in enumerate(islice(rows, job.limit and min(job.limit, sys.maxsize))):
            self.seen = position + 1
            if job.shard is not None:
                self._ids.update(row.id.encode("utf-8", "surrogatepass") + b"\0")
                if shard_of(row.id, job.shard.of) != job.shard.number:
                    continue
            yield position, row
        if self.seen == job.limit:
            self.whole = False

    def _sample(self, size: int) -> Iterator[Row]:
        """In input order. It holds one row more than `size`, to know whether any was left out."""
        dice = random.Random(self._job.seed)
        drawn = heapq.nsmallest(size + 1, enumerate(self._rows), key=lambda _: dice.random())
        self.whole = len(drawn) <= size
        return (row for _, row in sorted(drawn[:size], key=lambda pair: pair[0]))

    def most(self, count: int | None) -> int | None:
        """How many of `count` inputs all shards take together."""
        bounds = (count, self._job.sample, self._job.limit)
        return min((bound for bound in bounds if bound is not None), default=None)

    def expected(self, count: int | None) -> int | None:
        """How many rows it gives from `count` inputs. A shard's share is an estimate."""
        most = self.most(count)
        return most and -(-most // (self._job.shard.of if self._job.shard else 1))

    def described(self) -> Record:
        """By this, `merge` tells that all shards saw the same inputs."""
        return {"count": self.seen} | ({"ids": self._ids.hexdigest()} if self._job.shard else {})
