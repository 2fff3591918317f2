"""Work that needs sequences of one length, on a packed tensor whose sequences have many."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from vlmbatch.engine.requests import Tensor
from vlmbatch.models.ops import Heads, Ops


class Groups:
    def __init__(self, xp: Any, sequences: Sequence[np.ndarray], kinds: Sequence[Hashable] = ()) -> None:
        """Each sequence is the indices of its rows. Those of one length and one kind make a group."""
        groups: dict[Hashable, list[int]] = {}
        for number, sequence in enumerate(sequences):
            groups.setdefault((len(sequence), kinds[number] if kinds else None), []).append(number)
        self._xp, self._members = xp, list(groups.values())
        rows = [np.concatenate([sequences[number] for number in members]) for members in self._members]
        self._rows = [as_index(xp, own) for own in rows]
        self._back = as_index(xp, np.concatenate(rows).argsort())

    def map(self, function: Callable[[Tensor, list[int]], Tensor], x: Tensor) -> Tensor:
        """`function` is given a group's rows and its sequences' numbers, and gives a row for each row."""
        parts = [function(x[rows], members) for rows, members in zip(self._rows, self._members, strict=True)]
        return (self._xp.concatenate(parts) if len(parts) > 1 else parts[0])[self._back]

    def attend(self, ops: Ops, heads: Heads, turns: tuple[Tensor, Tensor], qkv: Tensor) -> Tensor:
        """Rotates the queries and keys, and attends both ways within each sequence."""
        turned = ops.rotate(qkv, *turns)
        return self.map(lambda own, members: ops.attend_within(own, len(members), heads), turned)


def as_index(xp: Any, rows: np.ndarray) -> Any:
    """Gives a slice where the rows follow each other, as that copies nothing."""
    is_run = (np.diff(rows) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else xp.array(rows)


def end_to_end(lengths: Sequence[int]) -> list[np.ndarray]:
    """Gives the rows of sequences that follow each other."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
