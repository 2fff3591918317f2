"""How an option is declared. Its flag, keyword, config key, variable, check and record follow from that."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from vlmbatch.errors import UsageError, option_name


@dataclass(frozen=True)
class Option:
    """The annotation of a field that users can set, and that does not decide results."""

    help: str
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # where they are not just the field's name
    least: float | None = None
    above: float | None = None
    most: float | None = None
    # Converts a value in place of its type. Its ValueError says what the value must be.
    parse: Callable[[Any], Any] | None = None
    group: str | None = None  # of one group, only the options from the highest-ranking source count
    has_column: bool = False  # a manifest's column beats it, unless it is on the command line
    may_be_path: bool = False  # it is a name or a path, which in a config file starts at that file
    is_positional: bool = False
    only: Literal["cli", "python"] | None = None


@dataclass(frozen=True)
class Setting(Option):
    """An option that decides results. An output records it, and refuses a run with another value."""

    is_pinned: bool = False  # left at its default, it takes the value that the output recorded


@dataclass(frozen=True)
class Declared:
    """An option, with what its field says of it."""

    name: str
    option: Option
    default: Any  # dataclasses.MISSING if the option is required
    kind: Any  # the type of one value
    is_repeatable: bool

    @classmethod
    def of(cls, name: str, hint: Any, default: Any) -> Self:
        kind, option = get_args(hint)
        if get_origin(kind) in (Union, UnionType):
            kind = next(one for one in get_args(kind) if one is not NoneType)
        is_repeatable = get_origin(kind) is tuple
        return cls(name, option, default, get_args(kind)[0] if is_repeatable else kind, is_repeatable)

    @property
    def flags(self) -> tuple[str, ...]:
        return self.option.flags or ("--" + self.name.replace("_", "-"),)

    @property
    def key(self) -> str:
        """Its name in a config file and, in capitals, in a variable."""
        return self.flags[-1].lstrip("-").replace("-", "_")

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_path(self) -> bool:
        return self.kind is Path or self.option.may_be_path

    def convert(self, value: Any, place: str | None = None) -> Any:
        """The value in its declared type, once it is known to be in range. None means the default."""
        if value is None:
            return None if self.is_required else self.default
        try:
            if not self.is_repeatable:
                return self._convert_one(value)
            is_single = isinstance(value, str | os.PathLike) or not hasattr(value, "__iter__")
            return tuple(map(self._convert_one, [value] if is_single else value))
        except ValueError as error:
            raise UsageError(
                f"{place or option_name(self.name)} must be {error}, not {value!r:.60}."
            ) from None

    def _convert_one(self, value: Any) -> Any:
        kind = self.kind
        if self.option.parse:
            return self.option.parse(value)
        if kind in (int, float):
            return self._convert_number(value)
        if kind is Path:
            return path(value)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise ValueError(f"one of {', '.join(map(repr, get_args(kind)))}")
        if kind is str and not isinstance(value, str):
            raise ValueError("a string or a list of strings" if self.is_repeatable else "a string")
        return kind(value) if kind in (bool, str) else value

    def _convert_number(self, value: Any) -> Any:
        least, above, most = self.option.least, self.option.above, self.option.most
        is_whole = self.kind is int
        if isinstance(value, Integral if is_whole else Real) and not (is_whole and isinstance(value, bool)):
            number = self.kind(value)  # numpy's numbers, too
            is_low = (least is not None and number < least) or (above is not None and number <= above)
            if (is_whole or math.isfinite(number)) and not is_low and (most is None or number <= most):
                return number
        bounds = [("of at least" if most is None else "from", least), ("above", above)]
        bounds.append(("and at most" if least is None else "to", most))
        words = [f"{words} {bound}" for words, bound in bounds if bound is not None]
        raise ValueError(" ".join(["a whole number" if is_whole else "a number", *words]))


@dataclass(frozen=True)
class Options:
    """A group of options, which are converted and checked as it is made."""

    # The options whose values are meant for several tasks, as a variable's is. Each holds where it can.
    inherited: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        for one in self.declared():
            object.__setattr__(self, one.name, one.convert(getattr(self, one.name)))

    @classmethod
    @functools.cache
    def declared(cls) -> list[Declared]:
        hints = get_type_hints(cls, include_extras=True)
        fields = sorted(dataclasses.fields(cls), key=lambda field: bool(field.kw_only))
        return [
            Declared.of(field.name, hints[field.name], field.default)
            for field in fields
            if hasattr(hints[field.name], "__metadata__")
        ]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Makes the group from those of `values` that belong to it."""
        return cls(**{one.name: values[one.name] for one in dataclasses.fields(cls) if one.name in values})

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        return {one.name: one.default for one in cls.declared() if isinstance(one.option, Setting)}

    def settings(self) -> dict[str, Any]:
        """The values that decide results, as an output records them."""
        return {name: getattr(self, name) for name in self.default_settings()}

    def inheriting(self, **values: Any) -> Self:
        """Sets values that the user did not ask for."""
        return dataclasses.replace(self, **values, inherited=(*self.inherited, *values))

    def given(self, *names: str) -> list[str]:
        """Those of `names` that were set for this task itself, to another value than the default."""
        defaults = {one.name: one.default for one in self.declared()}
        return [
            name for name in names if name not in self.inherited and getattr(self, name) != defaults[name]
        ]

    def refuse_unused(self, *names: str, why: str) -> None:
        """Refuses options that would have no effect. `why` ends the sentence that says so."""
        for name in self.given(*names):
            raise UsageError(f"{option_name(name)} has no effect {why}.")

    def refuse_without(self, needed: str, *names: str) -> None:
        if not getattr(self, needed):
            self.refuse_unused(*names, why=f"without {option_name(needed)}")

    def refuse_both(self, first: str, second: str) -> None:
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise UsageError(f"Give {option_name(first)} or {option_name(second)}, not both.")


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return Path(value).expanduser()


def absolute_path(value: Any) -> Path:
    return path(value).absolute()
