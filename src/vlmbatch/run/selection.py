"""The rows that a run takes from its inputs."""

import hashlib
import heapq
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from vlmbatch.conditions import Condition, RowFilter
from vlmbatch.options import RunOptions
from vlmbatch.results.steps import JobColumns
from vlmbatch.rows import Record, Row
from vlmbatch.store.reader import open_results


def shard_of(id: str, shards: int) -> int:
    """Goes by the id alone, so a row stays in its shard as others come and go. Never change this rule."""
    return int.from_bytes(hashlib.sha256(id.encode("utf-8", "surrogatepass")).digest()[:8]) % shards


class Selection:
    """Applies `--where`, then `--sample`, then `--limit`, then `--shard`."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._ids = hashlib.sha256()
        self._is_sampled = False
        self._filter: RowFilter | None = None
        self._id_names = ["id"]
        self.seen = self.taken = 0  # rows of all shards, and those of them that meet the condition

    @property
    def unjudged(self) -> int:
        """How many rows the condition failed on."""
        return len(self._filter.failed) if self._filter else 0

    @property
    def needs_columns(self) -> bool:
        return self._options.where is not None and self._filter is None

    def take_columns(
        self, columns: Mapping[str, pa.DataType | None] | None, id_column: str | None, manifest: str | None
    ) -> None:
        """Refuses a condition that does not suit the input's columns. None means that they are unknown."""
        if columns is None:
            Condition(self._options.where or "")
        elif self._options.where is not None:
            self._id_names += filter(None, [id_column])
            own = dict.fromkeys([*self._id_names, "source"], pa.string())
            self._filter = RowFilter(
                self._options.where,
                own | dict(columns),
                "the input",
                **self._as_result(columns, manifest or ""),
            )

    def meets(self, row: Row) -> bool:
        """A line that could not be read has nothing to be judged by, and so is reported as ever."""
        if self._filter is None or (row.error and not row.cells):
            return True
        own = dict.fromkeys(self._id_names, row.id) | {"source": row.source}
        return self._filter.takes(
            lambda name: own[name] if name in own and name not in row.cells else row.cell(name),
            row.origin or row.id,
        )

    @property
    def is_whole(self) -> bool:
        """Whether no row was left out by `--sample` or `--limit`."""
        return not self._is_sampled and self.taken != self._options.limit

    def limited(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Rows that the condition leaves out still pass, so that they keep their places in the output."""
        sample, left = self._options.sample, self._options.limit
        for row in () if left == 0 else rows if sample is None else self._sample(rows, sample):
            is_counted = left is not None and self.meets(row)  # before the run takes the row over
            yield row
            if left is not None and not (left := left - is_counted):
                return

    def place(self, row: Row, is_taken: bool) -> int | None:
        """Gives the next row its position among the rows of all shards, or None if it is another shard's."""
        self.seen, self.taken = self.seen + 1, self.taken + is_taken
        if (shard := self._options.shard) is not None:
            self._ids.update(row.id.encode("utf-8", "surrogatepass") + (b"\0" if is_taken else b"\1"))
            if shard_of(row.id, shard.of) != shard.number:
                return None
        return self.seen - 1

    def most(self, count: int | None) -> int | None:
        """How many of `count` inputs all shards take together."""
        bounds = (count, self._options.sample, self._options.limit)
        return min((bound for bound in bounds if bound is not None), default=None)

    def expected(self, count: int | None) -> int | None:
        """How many rows it gives from `count` inputs. The shares of a shard and a condition are estimates."""
        if count and self.taken < self.seen:
            count = round(count * self.taken / self.seen)
        most, shard = self.most(count), self._options.shard
        return most and -(-most // (shard.of if shard else 1))

    def described(self) -> Record:
        """By this, `merge` tells that all shards saw the same inputs."""
        return {"count": self.seen} | ({"ids": self._ids.hexdigest()} if self._options.shard else {})

    def _as_result(self, columns: Mapping[str, pa.DataType | None], first: str) -> dict[str, Any]:
        """Where the inputs are results, the first tells their steps, and so what is doubtful."""
        is_job = any(name.endswith("_error_kind") and name != "input_error_kind" for name in columns)
        if not ("error_kind" in columns and (is_job or "doubtful" in str(self._options.where).lower())):
            return {}  # as to open a result can take a pass over it
        if not (first.endswith((".jsonl", ".parquet")) and os.path.isfile(first)):
            schema = pa.schema({name: pa.null() if kind is None else kind for name, kind in columns.items()})
            return {"boxes": JobColumns.guessed(schema).box_lists()}
        result = open_results(first)
        return {
            "derived": {result.doubt.name: result.doubt.holds_of_cells},
            "boxes": result.steps.box_lists(),
        }

    def _sample(self, rows: Iterable[Row], size: int) -> Iterator[Row]:
        """Keeps input order. It draws one row more than `size`, to know whether any was left out."""
        rng = random.Random(self._options.seed)
        drawn = heapq.nsmallest(size + 1, enumerate(filter(self.meets, rows)), key=lambda _: rng.random())
        self._is_sampled = len(drawn) > size or self._filter is not None
        yield from (row for _, row in sorted(drawn[:size], key=lambda pair: pair[0]))
