"""Defaults for flags, from VLMBATCH_* variables and, below those, from a TOML file."""

import difflib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.options.declare import Declared

PREFIX = "VLMBATCH_"
COMMAND_OPTIONS: dict[str, dict[str, Declared]] = {}  # by command and key; `command` fills it in

Layer = dict[str, tuple[Any, str]]  # a value, and where it was found


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config. It runs whether or not that is given."""
    if context.resilient_parsing:  # shell completion
        return path
    declared = COMMAND_OPTIONS[context.command.name or ""]
    parameters = {each.name: each for each in context.command.params}
    if path is None and os.environ.get(f"{PREFIX}CONFIG"):
        path = Path(os.environ[f"{PREFIX}CONFIG"])
    merged: Layer = {}
    for layer in [*(_file_layers(path.expanduser(), context) if path else ()), _environment(declared)]:
        own = {key: found for key, found in layer.items() if key in declared}
        beaten = {declared[key].option.group for key in own} - {None}
        merged = {
            key: found for key, found in merged.items() if declared[key].option.group not in beaten
        } | own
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
    return values | {"columns_win": not any(option.has_column for option in flags.values())}


def _environment(declared: dict[str, Declared]) -> Layer:
    layer: Layer = {}
    for key, one in declared.items():
        variable = PREFIX + key.upper()
        if (text := os.environ.get(variable)) and key != "config":
            layer[key] = text.split(os.pathsep) if one.is_repeatable and one.kind is Path else text, variable
    return layer


def _file_layers(path: Path, context: typer.Context) -> Iterator[Layer]:
    """The keys at the top, then those of this command's own table."""
    known = {task: options for task, options in COMMAND_OPTIONS.items() if "config" in options}
    document = _read(path)
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    top = {key: value for key, value in document.items() if key not in tables}
    yield _layer(top, {key: one for options in known.values() for key, one in options.items()}, path, "")
    for key, table in tables.items():
        if (task := key.strip().lower()) not in known:
            raise UsageError(f"{path}: [{key}] is not a task; the tables may be {', '.join(known)}.")
        layer = _layer(table, known[task], path, f" in [{key}]")
        if task == context.command.name:
            yield layer


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    from vlmbatch.inputs.text import read_text

    try:
        return tomllib.loads(read_text(path).removesuffix("\x1a"))
    except VlmbatchError as error:
        raise UsageError(str(error)) from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error


def _layer(table: dict[str, Any], known: dict[str, Declared], path: Path, within: str) -> Layer:
    layer: Layer = {}
    for key, value in table.items():
        name = key.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")
        name = {"input": "inputs", "queries": "query"}.get(name, name)
        if name == "questions" and isinstance(value, list):  # the questions themselves, not their file
            name = "question"
        if name not in known or name == "config":
            near = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {near[0].replace('_', '-')}?" if near else "."
            raise UsageError(f"{path}: there is no setting {key!r}{within}{hint}")
        if name in layer:
            raise UsageError(f"{path}: {key}{within} is set twice.")
        layer[name] = _anchored(known[name], value, path.absolute().parent), f"{path}: {key}{within}"
    return layer


def _anchored(declared: Declared, value: Any, folder: Path) -> Any:
    """A relative path starts at the config file, so the file works from any folder."""
    if isinstance(value, list) and declared.is_repeatable:
        return [_anchored(declared, item, folder) for item in value]
    if not isinstance(value, str) or value in ("", "-") or not declared.is_path:
        return value
    beside = os.path.join(folder, os.path.expanduser(value))
    is_input = declared.option.is_positional and ":" not in value
    return beside if declared.kind is Path or is_input or os.path.exists(beside) else value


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
