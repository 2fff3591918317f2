"""Options in TOML: config files, and the job files that add steps to them."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.inputs.text import read_text
from vlmbatch.options import InputOptions, MediaOptions, ModelOptions, OutputOptions, RunOptions
from vlmbatch.options.declare import Declared, Option, Options
from vlmbatch.options.tasks import TASK_OPTIONS
from vlmbatch.run.job import Step
from vlmbatch.tasks import task_class

Layer = dict[str, tuple[Any, str]]  # a value, and where it was found


@dataclass(frozen=True)
class _ChoiceOptions(Options):
    """The keys that only a step has."""

    when: Annotated[str | None, Option("The condition under which it runs.")] = None
    otherwise: Annotated[str | None, Option("The step whose result it takes elsewhere.")] = None
    crops: Annotated[str | None, Option("The `localize` step on each of whose boxes it runs.")] = None


class JobFile:
    """The keys at the top hold for every step that has them, and a task's table for that task's steps."""

    def __init__(self, path: Path, document: Mapping[str, Any]) -> None:
        self._path = path
        self._tables: dict[str, Any] = {}
        top = {}
        for key, value in document.items():
            if (name := key.strip().lower()) in ("step", "steps") or isinstance(value, dict):
                self._tables["step" if name == "steps" else name] = value
            else:
                top[key] = value
        groups = (InputOptions, MediaOptions, ModelOptions, OutputOptions, RunOptions, *TASK_OPTIONS.values())
        self._top = read_table(top, _by_key(groups), path, "")
        self.values = self._converted(self._top, groups[:5])
        self.values["inherited"] = tuple(self.values)

    def steps(self, given: Mapping[str, Any]) -> list[Step]:
        """`given` are the run's own values, by name. A step's model and seed beat them."""
        tables = self._tables.get("step")
        if not tables or not isinstance(tables, list) or not all(isinstance(one, Mapping) for one in tables):
            raise UsageError(f"{self._path} has no steps; give each a [[step]] table with a name and a task.")
        return [self._step(number, table, given) for number, table in enumerate(tables, 1)]

    def _step(self, number: int, table: Mapping[str, Any], given: Mapping[str, Any]) -> Step:
        rest = {key.strip().lower(): value for key, value in table.items()}
        task = str(rest.pop("task", "")).strip().lower()
        name = str(rest.pop("name", task)).strip()
        if task not in TASK_OPTIONS or not name:
            raise UsageError(
                f"{self._path}: step {number} needs a name, and a task: {', '.join(TASK_OPTIONS)}."
            )
        groups = TASK_OPTIONS[task], ModelOptions, _ChoiceOptions
        known = _by_key(groups)
        shared = {
            key: found for key, found in self._top.items() if key in known and known[key].name not in given
        }
        layers = (
            shared,
            read_table(self._tables.get(task, {}), known, self._path, f" in [{task}]"),
            read_table(rest, known, self._path, f" in step {name}"),
        )
        own = self._converted(merge_layers(layers, known), groups)
        # A revision, an adapter or a server belongs to the model beside which it was given.
        beside = ["revision", "adapter", *["server"] * bool(given.get("model"))] if "model" in own else []
        values = {**given, **dict.fromkeys(beside), **own}
        named = {known[key].name for layer in layers[1:] for key in layer}
        values["inherited"] = tuple(one.name for one in known.values() if one.name not in named)
        try:
            missing = [one.key for one in known.values() if one.is_required and one.name not in values]
            if missing:
                raise UsageError(f"It needs {missing[0]}.")
            made = task_class(task).pick(values | {"columns_win": False})
            if "seed" in named:
                made.refuse_without("temperature", "seed")
            if task == "classify":
                made.refuse_without("examples", "no_remote", "allow_paths")  # the rows' are set at the top
            choice, model = _ChoiceOptions.pick(own), ModelOptions.pick(values)
            if choice.crops is not None and (made.folders_written or made.truth_column):
                raise UsageError("A step with `crops` can have no draw, heatmaps or truth-column.")
            if not made.uses_model:
                model.refuse_all("here, as the step uses no model")
            return Step(made, model, name, choice.when, choice.otherwise, choice.crops)
        except UsageError as error:
            raise UsageError(f"{self._path}, step {name}: {error}") from error

    @staticmethod
    def _converted(layer: Layer, groups: Iterable[type[Options]]) -> dict[str, Any]:
        known = _by_key(groups)
        return {known[key].name: known[key].convert(*found) for key, found in layer.items() if key in known}


def _by_key(groups: Iterable[type[Options]]) -> dict[str, Declared]:
    return {one.key: one for group in groups for one in group.declared() if one.option.only != "python"}


def merge_layers(layers: Iterable[Layer], known: Mapping[str, Declared]) -> Layer:
    """A later layer beats an earlier one, also in the other options of a group."""
    merged: Layer = {}
    for layer in layers:
        own = {key: found for key, found in layer.items() if key in known}
        beaten = {known[key].option.group for key in own} - {None}
        merged = {key: found for key, found in merged.items() if known[key].option.group not in beaten} | own
    return merged


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path).removesuffix("\x1a"))
    except VlmbatchError as error:
        raise UsageError(str(error)) from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error


def read_table(table: Mapping[str, Any], known: Mapping[str, Declared], path: Path, within: str) -> Layer:
    """Gives a table's values by their options' keys, which may be spelled as flags or in any case."""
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
        if not (name == "model" and table.get("server")):  # to which a name is no path
            value = _anchored(known[name], value, path.absolute().parent)
        layer[name] = value, f"{path}: {key}{within}"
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
