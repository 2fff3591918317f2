"""Hooks into a model that we did not write: its modules' state, its hidden states and its towers."""

import copy
import operator
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from vlmbatch.models.patches import override

Changes = dict[int, tuple[dict[str, Any], dict[str, Any]]]  # by module: its items and its attributes
_TOWER = re.compile(r"(vision|visual|audio)(_(tower|model|encoder))?")
_LAST_NORM = re.compile(r"(model\.|transformer\.)?(norm|ln_f|final_layernorm|embedding_norm)")


class ModuleState:
    """Records a model's modules, so that what a sequence writes on them can be undone and redone."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = model.modules()
        self._first = [(dict(module), dict(vars(module))) for module in self._modules]

    def changed(self) -> list[int]:
        pairs = enumerate(zip(self._modules, self._first, strict=True))
        return [at for at, (now, first) in pairs if not all(map(_is_same, (now, vars(now)), first))]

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


def _fill(module: nn.Module, items: dict[str, Any], attributes: dict[str, Any]) -> None:
    for holder, contents in ((module, items), (vars(module), attributes)):
        dict.clear(holder)
        dict.update(holder, contents)  # a module's own `update` means something else


class HiddenStates:
    """The output of the language model's last norm."""

    def __init__(self, norm: Any) -> None:
        self._last: Any = None
        override(norm, "__call__", self._note)

    @classmethod
    def of(cls, language_model: nn.Module) -> "HiddenStates | None":
        norms = [module for name, module in language_model.named_modules() if _LAST_NORM.fullmatch(name)]
        return cls(norms[0]) if len(norms) == 1 else None

    def take(self) -> Any:
        """Gives the states [token, width], which are empty if the model did not call its norm."""
        last, self._last = self._last, None
        return last.reshape(-1, last.shape[-1]) if isinstance(last, mx.array) else mx.zeros((0, 0))

    def _note(self, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._last = call(*arguments, **keywords)
        return self._last


def memoize_towers(model: nn.Module) -> list["LastCall"]:
    """A tower that is given the same input again gives its last output, so a row's questions share it."""
    calls = []
    for name, tower in model.children().items():
        if _TOWER.fullmatch(name) and isinstance(tower, nn.Module) and callable(tower):
            calls.append(LastCall())
            override(tower, "__call__", calls[-1])
    return calls


class LastCall:
    def __init__(self) -> None:
        self._given: list[tuple[str, Any]] | None = None
        self._output: Any = None

    def __call__(self, call: Callable[..., Any], tower: Any, /, *arguments: Any, **keywords: Any) -> Any:
        given = tree_flatten(_copied([arguments, keywords]))
        if self._given is not None and _are_equal(given, self._given):
            return _copied(self._output)
        self.forget()
        before = ModuleState(tower)
        output = call(tower, *arguments, **keywords)
        # A call that leaves something on the tower, or in an object that we cannot copy, must be made anew.
        if not before.changed() and all(_is_plain(value) for _, value in [*given, *tree_flatten(output)]):
            self._given, self._output = given, _copied(output)
        return output

    def forget(self) -> None:
        self._given = self._output = None


def _copied(tree: Any) -> Any:
    return tree_map(copy.copy, tree)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, mx.array | bool | int | float | str)


def _are_equal(these: list[tuple[str, Any]], those: list[tuple[str, Any]]) -> bool:
    return [name for name, _ in these] == [name for name, _ in those] and all(
        type(this) is type(that)
        and bool(mx.array_equal(this, that) if isinstance(this, mx.array) else this == that)
        for (_, this), (_, that) in zip(these, those, strict=True)
    )
