"""Defaults for flags, from VLMBATCH_* variables and, below those, from a TOML file."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from vlmbatch.errors import UsageError
from vlmbatch.options.declare import Declared

if TYPE_CHECKING:
    from vlmbatch.run.job_file import Layer

PREFIX = "VLMBATCH_"
_OWN_KEYS = "vlmbatch.own_keys"  # those whose values come from the command's own table
COMMAND_OPTIONS: dict[str, dict[str, Declared]] = {}  # by command and key; `command` fills it in


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config, which runs whether or not that is given, and of a job file."""
    if context.resilient_parsing:  # shell completion
        return path
    declared = COMMAND_OPTIONS[context.command.name or ""]
    parameters = {each.name: each for each in context.command.params}
    if path is None and os.environ.get(f"{PREFIX}CONFIG"):
        path = Path(os.environ[f"{PREFIX}CONFIG"])
    top, *own = _file_layers(path.expanduser(), context) if path else [{}]
    layers = [top, *own, _environment(declared)]
    if not any(layers):
        return path
    from vlmbatch.run.job_file import merge_layers

    merged = merge_layers(layers, declared)
    context.meta[_OWN_KEYS] = {key for layer in own for key in layer if merged.get(key) == layer[key]}
    context.default_map = {
        key: _checked(value, place, declared[key], parameters[key], context)
        for key, (value, place) in merged.items()
    }
    return path


def resolve(context: typer.Context, declared: dict[str, Declared], given: dict[str, Any]) -> dict[str, Any]:
    """Every option's value, by its name. A flag beats the defaults of its group, and a manifest's column."""
    sources = {key: context.get_parameter_source(key) for key in declared}
    flags = {
        key: declared[key].option
        for key, source in sources.items()
        if source and source.name == "COMMANDLINE"
    }
    beaten = {option.group for option in flags.values()} - {None}
    values = {
        one.name: one.convert(
            None if key not in flags and one.option.group in beaten else given[key], one.flags[-1]
        )
        for key, one in declared.items()
    }
    own = {*flags, *context.meta.get(_OWN_KEYS, set()) - {"quiet"}}  # only the flag hides a server
    return values | {
        "columns_win": not any(option.has_column for option in flags.values()),
        "inherited": tuple(declared[key].name for key in context.default_map or () if key not in own),
    }


def _environment(declared: dict[str, Declared]) -> "Layer":
    layer: Layer = {}
    for key, one in declared.items():
        variable = PREFIX + key.upper()
        if (text := os.environ.get(variable)) and key not in ("config", "job"):
            layer[key] = text.split(os.pathsep) if one.is_repeatable and one.kind is Path else text, variable
    return layer


def _file_layers(path: Path, context: typer.Context) -> Iterator["Layer"]:
    """The keys at the top, then those of this command's own table."""
    from vlmbatch.run.job_file import read_table, read_toml

    known = {task: options for task, options in COMMAND_OPTIONS.items() if "config" in options}
    document = read_toml(path)
    if context.command.name == "run":
        document = {key: value for key, value in document.items() if key.lower() not in ("step", "steps")}
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    top = {key: value for key, value in document.items() if key not in tables}
    yield read_table(top, {key: one for options in known.values() for key, one in options.items()}, path, "")
    for key, table in tables.items():
        if (task := key.strip().lower()) not in known:
            raise UsageError(f"{path}: [{key}] is not a task; the tables may be {', '.join(known)}.")
        layer = read_table(table, known[task], path, f" in [{key}]")
        if task == context.command.name:
            yield layer


def _checked(value: Any, place: str, declared: Declared, parameter: Any, context: typer.Context) -> Any:
    """The value as the command line would have spelled it."""
    several = declared.is_repeatable
    items = value if isinstance(value, list) else [value]
    if declared.name == "labels" and isinstance(value, list):
        items = ["\n".join(map(str, value)) + "\n"]
    if (len(items) != 1 and not several) or any(isinstance(item, dict | list) for item in items):
        raise UsageError(f"{place} must be a single value{', or a list of them' if several else ''}.")
    if declared.kind is not bool and any(isinstance(item, bool) for item in items):
        raise UsageError(f"{place} needs a value, not true or false.")
    spelled = [str(item) for item in items] if several else str(items[0])
    try:
        declared.convert(parameter.process_value(context, spelled), place)
    except typer.BadParameter as error:
        raise UsageError(f"{place}: {error.message.rstrip('.')}.") from error
    return spelled
