"""Defaults for flags, from VLMBATCH_* variables and, below those, from a TOML file."""

import difflib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from vlmbatch.errors import UsageError, VlmbatchError

PREFIX = "VLMBATCH_"
# Of each set, only what the highest layer gives counts: --style beats a config file's prompt.
_RIVALS = ({"prompt", "style"}, {"frames", "fps"}, {"question", "questions"})
_PATHS = {"output", "root", "cache", "allow_path", "questions", "schema", "draw", "heatmaps"}
_PATHS_OR_NAMES = {"inputs", "model", "adapter", "labels"}

Layer = dict[str, tuple[Any, str]]  # a value, and where it was found


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    """The callback of --config. It runs whether or not that is given."""
    if context.resilient_parsing:  # shell completion
        return path
    parameters = {each.name: each for each in context.command.params if each.name not in ("config", "help")}
    if path is None and os.environ.get(f"{PREFIX}CONFIG"):
        path = Path(os.environ[f"{PREFIX}CONFIG"])
    layers = [*(_file_layers(path.expanduser(), context) if path else ()), _environment(parameters)]
    merged: Layer = {}
    for layer in layers:
        beaten = {name for rivals in _RIVALS if rivals & layer.keys() for name in rivals}
        merged = {name: found for name, found in merged.items() if name not in beaten} | layer
    context.default_map = {
        name: _checked(value, place, parameters[name], context)
        for name, (value, place) in merged.items()
        if name in parameters
    }
    return path


def is_flag(context: typer.Context, name: str) -> bool:
    """Whether a value comes from the command line itself, and so beats a manifest's column."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def unless_beaten(context: typer.Context, name: str, value: Any) -> Any:
    """None for a default whose rival is on the command line."""
    rivals = (rival for rivals in _RIVALS if name in rivals for rival in rivals)
    return None if not is_flag(context, name) and any(is_flag(context, rival) for rival in rivals) else value


def _environment(parameters: dict[Any, Any]) -> Layer:
    layer: Layer = {}
    for name in parameters:
        variable = PREFIX + name.upper()
        if text := os.environ.get(variable):
            several = name == "allow_path"
            layer[name] = text.split(os.pathsep) if several else text, variable
    return layer


def _file_layers(path: Path, context: typer.Context) -> Iterator[Layer]:
    """The keys at the top, then those of this command's own table."""
    commands = getattr(context.find_root().command, "commands", {})
    names = {task: {each.name for each in command.params} for task, command in commands.items()}
    known = {task: flags - {"config"} for task, flags in names.items() if "config" in flags}
    document = _read(path)
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    top = {key: value for key, value in document.items() if key not in tables}
    yield _layer(top, set().union(*known.values()), path, "")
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


def _layer(table: dict[str, Any], known: set[str], path: Path, within: str) -> Layer:
    layer: Layer = {}
    for key, value in table.items():
        name = key.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")
        name = {"input": "inputs", "queries": "query"}.get(name, name)
        if name == "questions" and isinstance(value, list):  # the questions themselves, not their file
            name = "question"
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {near[0].replace('_', '-')}?" if near else "."
            raise UsageError(f"{path}: there is no setting {key!r}{within}{hint}")
        if name in layer:
            raise UsageError(f"{path}: {key}{within} is set twice.")
        layer[name] = _anchored(name, value, path.absolute().parent), f"{path}: {key}{within}"
    return layer


def _anchored(name: str, value: Any, folder: Path) -> Any:
    """A relative path starts at the config file, so the file works from any folder."""
    if isinstance(value, list) and name != "labels":
        return [_anchored(name, item, folder) for item in value]
    if not isinstance(value, str) or value in ("", "-") or name not in _PATHS | _PATHS_OR_NAMES:
        return value
    beside = os.path.join(folder, os.path.expanduser(value))
    is_path = name in _PATHS or os.path.exists(beside) or (name == "inputs" and ":" not in value)
    return beside if is_path else value


def _checked(value: Any, place: str, parameter: Any, context: typer.Context) -> Any:
    """The value as the command line would have spelled it."""
    several = parameter.multiple or parameter.nargs == -1
    items = value if isinstance(value, list) else [value]
    if parameter.name == "labels" and isinstance(value, list):
        items = ["\n".join(map(str, value)) + "\n"]
    is_switch = getattr(parameter, "is_flag", False)
    if (len(items) != 1 and not several) or any(isinstance(item, dict | list) for item in items):
        raise UsageError(f"{place} must be a single value{', or a list of them' if several else ''}.")
    if not is_switch and any(isinstance(item, bool) for item in items):
        raise UsageError(f"{place} needs a value, not true or false.")
    spelled = [str(item) for item in items] if several else str(items[0])
    try:
        parameter.process_value(context, spelled)
    except typer.BadParameter as error:
        raise UsageError(f"{place}: {error.message.rstrip('.')}.") from error
    return spelled
