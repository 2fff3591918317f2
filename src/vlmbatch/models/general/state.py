"""What a model writes on its own modules while it runs, such as a prompt's rotary offsets."""

import copy
import operator
from typing import Any

import mlx.core as mx

Changes = dict[int, tuple[dict[str, Any], dict[str, Any]]]  # by module: its items and its attributes


class Baseline:
    """The modules as they were when it was made."""

    def __init__(self, model: Any) -> None:
        self._modules = model.modules()
        self._first = [(dict(module), dict(vars(module))) for module in self._modules]

    def changed(self) -> list[int]:
        return [
            index
            for index, (module, (items, attributes)) in enumerate(
                zip(self._modules, self._first, strict=True)
            )
            if not (_is_same(module, items) and _is_same(vars(module), attributes))
        ]

    def take(self) -> Changes:
        """Gives what has been written since, and undoes it."""
        changes = {at: (dict(self._modules[at]), dict(vars(self._modules[at]))) for at in self.changed()}
        for at in changes:
            _fill(self._modules[at], *self._first[at])
        return changes

    def put(self, changes: Changes) -> None:
        for at, (items, attributes) in changes.items():
            first = self._first[at][0]
            # `+=` changes an array in place, and forks of a sequence start from the same changes.
            own = {
                name: copy.copy(value)
                if isinstance(value, mx.array) and value is not first.get(name)
                else value
                for name, value in items.items()
            }
            _fill(self._modules[at], own, attributes)


def _is_same(now: dict[str, Any], before: dict[str, Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, dict.values(now), before.values()))


def _fill(module: Any, items: dict[str, Any], attributes: dict[str, Any]) -> None:
    for holder, contents in ((module, items), (vars(module), attributes)):
        dict.clear(holder)
        dict.update(holder, contents)  # a module's own `update` means something else
