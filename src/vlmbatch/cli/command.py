"""Lets commands share flags: a parameter whose type is a dataclass stands for that class's fields."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def _set_debug(asked: bool) -> bool:
    if asked or os.environ.get("VLMBATCH_DEBUG", "").lower() in ("1", "true", "yes", "on"):
        logging.getLogger("vlmbatch").setLevel(logging.DEBUG)
    return asked


_Debug = Annotated[bool, typer.Option("--debug", callback=_set_debug, help="Show tracebacks, and log more.")]


def command(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as Typer needs it: with each group spread out, and with --debug."""
    parameters = _spread(function)
    parameters.setdefault("debug", inspect.Parameter("debug", _KEYWORD, default=False, annotation=_Debug))

    def call(**values: Any) -> Any:
        return _gather(function, values)

    call.__name__, call.__doc__ = function.__name__, function.__doc__
    call.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    call.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return call


def _declared(target: Callable[..., Any]) -> list[inspect.Parameter]:
    hints = get_type_hints(target, include_extras=True)
    parameters = inspect.signature(target).parameters.values()
    return [parameter.replace(kind=_KEYWORD, annotation=hints[parameter.name]) for parameter in parameters]


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)


def _spread(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    spread: dict[str, inspect.Parameter] = {}
    for parameter in _declared(target):
        spread |= (
            _spread(parameter.annotation) if _is_group(parameter.annotation) else {parameter.name: parameter}
        )
    return spread


def _gather(target: Callable[..., Any], values: dict[str, Any]) -> Any:
    return target(
        **{
            each.name: _gather(each.annotation, values) if _is_group(each.annotation) else values[each.name]
            for each in _declared(target)
        }
    )
