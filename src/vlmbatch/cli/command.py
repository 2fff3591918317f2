"""Makes a Typer command of a function whose parameters are options, or whole groups of them."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin, get_type_hints

import typer

from vlmbatch.cli import config
from vlmbatch.options.declare import Declared, Option, Options

ConfigFile = Annotated[Path | None, Option("Defaults for these flags, in TOML.", "FILE")]
AsJson = Annotated[bool, Option("Print JSON.", flags=("--json",))]
_DEBUG = Declared.of("debug", Annotated[bool, Option("Show tracebacks, and log more.")], False)


def command(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every command also gets --debug. One with a `config` parameter reads that file, and the variables."""
    hints = get_type_hints(function, include_extras=True)
    groups: dict[str, type[Options]] = {}
    declared: dict[str, Declared] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if get_origin(hints[name]) is Annotated:
            default = dataclasses.MISSING if parameter.default is parameter.empty else parameter.default
            own = [Declared.of(name, hints[name], default)]
        else:
            groups[name] = hints[name]
            own = groups[name].declared()
        declared |= {one.key: one for one in own if one.option.only != "python"}

    declared["debug"] = _DEBUG

    def call(context: typer.Context, **given: Any) -> Any:
        values = config.resolve(context, declared, given)
        parameters = inspect.signature(function).parameters
        return function(
            **{name: groups[name].pick(values) if name in groups else values[name] for name in parameters}
        )

    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *map(_parameter, declared.values())]
    call.__name__, call.__doc__ = function.__name__, function.__doc__
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    config.COMMAND_OPTIONS[function.__name__] = declared
    return call


def _parameter(one: Declared) -> inspect.Parameter:
    """Typer checks the type and the choices. The declaration checks the rest."""
    option, is_choice = one.option, get_origin(one.kind) is Literal
    kind = one.kind if is_choice or one.kind is Path or not (option.parse or one.kind is Any) else str
    help = option.help + (" Repeatable." if one.is_repeatable and not option.is_positional else "")
    if type(one.default) in (int, float, str) and one.default != "":
        help += f" Default: {one.default}."
    shared: dict[str, Any] = {
        "help": help,
        "metavar": option.metavar,
        "show_default": False,
        "readable": False,
    }
    # A file of defaults is read first, so that it sets them before the other flags are read.
    shared["is_eager"] = one.name in ("config", "job")
    shared["callback"] = config.apply_config if shared["is_eager"] else _set_debug if one is _DEBUG else None
    if option.is_positional:
        info = typer.Argument(**shared)
    else:
        info = typer.Option(*one.flags, case_sensitive=False, **shared)
    annotation = Annotated[(list[kind] if one.is_repeatable else kind) | None, info]  # type: ignore[valid-type]
    default = inspect.Parameter.empty if one.is_required else None
    return inspect.Parameter(one.key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def set_quiet(is_quiet: bool) -> None:
    if is_quiet and not (log := logging.getLogger("vlmbatch")).isEnabledFor(logging.DEBUG):
        log.setLevel(logging.WARNING)


def _set_debug(asked: bool) -> bool:
    if asked or os.environ.get("VLMBATCH_DEBUG", "").lower() in ("1", "true", "yes", "on"):
        logging.getLogger("vlmbatch").setLevel(logging.DEBUG)
    return asked
