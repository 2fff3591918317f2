"""What decides an output's results, and whether another run may add to it."""

import functools
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vlmbatch.inputs.names import stamp_of
from vlmbatch.options import ModelOptions
from vlmbatch.options.declare import Options, Setting
from vlmbatch.results.steps import JobColumns
from vlmbatch.rows import Record
from vlmbatch.store.identity import file_hash

_CHOICE = ("when", "otherwise", "needs")  # they choose a step's rows, and change no result
_REMARKS = ("result", "truth_column", "row_prompts", *_CHOICE)  # recorded, but never a reason to refuse
# The files of a local model that decide its results, which its training's state and checkpoints do not.
_MODEL_FILE = re.compile(
    r"(?!\.|\d+_adapters|optimizer|scheduler|train|\w*_results\.)"
    r".*\.(safetensors|npz|bin|json|jinja|model|tiktoken|py)|(merges|vocab)\.txt"
)
_LEFT_OPEN = {
    one.name: one.default
    for one in ModelOptions.declared()
    if isinstance(one.option, Setting) and one.option.is_pinned
}


@dataclass(frozen=True, slots=True)
class StepSettings:
    values: Record
    asked: (
        Record  # what a default or the model may settle, as it was given, such as the branch behind a commit
    )
    is_resolved: bool = False  # its model has been loaded, so `values` has no `auto` and no default model
    files: dict[str, list[str]] = field(default_factory=dict)  # the hash and stamp of a local model's files

    @classmethod
    def of(cls, model: ModelOptions, task: Options, name: str, **remarks: Any) -> "StepSettings":
        given = {key: value for key, value in remarks.items() if value is not None}
        values = json.loads(
            json.dumps({"task": name} | model.settings() | task.settings() | given, default=str)
        )
        return cls(values, model.settings() | {"max_tokens": getattr(task, "max_tokens", None)})

    def resolved(self, model: ModelOptions) -> "StepSettings":
        """Takes the choices of the loaded model, and reads its files if they are local."""
        values = self.values | model.settings()
        paths = [path for key in ("model", "adapter") for path in _files_of(values.get(key) or "")]
        return StepSettings(values, self.asked, True, {path: _hashed(path, stamp_of(path)) for path in paths})

    def files_now(self) -> dict[str, list[str]]:
        """Reads those that were touched. A folder that is out of reach has not changed."""
        return {
            path: _hashed(path, stamp)
            if (stamp := stamp_of(path)) != known[1] and os.path.isdir(os.path.dirname(path))
            else known
            for path, known in self.files.items()
        }

    def differences(self, wanted: "StepSettings", defaults: Record) -> list[str]:
        """`defaults` stand in for the settings that came after these were recorded."""
        if self.values["task"] != wanted.values["task"]:
            return _differences("task", self.values["task"], wanted.values["task"])
        keys = (key for key in self.values | wanted.values if not self._allows(key, wanted))
        old = defaults | self.values
        found = [line for key in keys for line in _differences(key, old.get(key), wanted.values.get(key))]
        changed = [path for path, now in wanted.files.items() if self.files.get(path, now)[0] != now[0]]
        return [*found, *(f"the model's file {path} has changed" for path in changed[:3])]

    def _allows(self, key: str, wanted: "StepSettings") -> bool:
        value = wanted.values.get(key)
        if key in _REMARKS or (key in _LEFT_OPEN and value == _LEFT_OPEN[key]):
            return True
        if key == "max_tokens":  # its default depends on the release, and on the manifest's columns
            return self.asked.get(key, 0) is None and wanted.asked.get(key) is None
        if key == "top_p" and not self.values.get("temperature"):  # nothing was sampled
            return True
        if key == "revision" and value and len(value) >= 7 and (self.values.get(key) or "").startswith(value):
            return True
        return key in self.asked and value == self.asked[key]


@dataclass(frozen=True, slots=True)
class Settings:
    shared: Record  # how inputs are cut into parts, and which shard of them is taken
    steps: dict[str, StepSettings]
    defaults: dict[str, Record] = field(default_factory=dict, compare=False)  # of each step's options
    implied: tuple[str, ...] = field(default=(), compare=False)  # of `shared`, those that nobody asked for

    @property
    def columns(self) -> JobColumns:
        return JobColumns.of({name: step.values for name, step in self.steps.items()})

    @property
    def published(self) -> Record:
        """The form that `status` and a Parquet file give. A plain command's step stands at the top."""
        steps = {name: step.values for name, step in self.steps.items()}
        hashes = {path: known[0] for step in self.steps.values() for path, known in step.files.items()}
        top = steps.get("", {"task": "run", "steps": steps})
        return top | self.shared | ({"files": hashes} if hashes else {})

    @property
    def outline(self) -> list[Any]:
        """While this stays the same, so do the steps that a finished row needs."""
        return [
            (name, *map(step.values.get, _CHOICE), step.is_resolved or step.values)
            for name, step in self.steps.items()
        ]

    def differences(self, wanted: "Settings", redo: Collection[str] = ()) -> Iterator[tuple[str, str]]:
        """Says where `wanted` would not give the results that these gave, each time with the step's name."""
        tasks = self.published["task"], wanted.published["task"]
        if tasks[0] != tasks[1]:
            yield "", _differences("task", *tasks)[0]
            return
        for name, step in self.steps.items():
            if name in redo or not (step.is_resolved or name not in wanted.steps):
                continue
            if name not in wanted.steps:
                yield name, f"the step {name} is now left out"
                continue
            for line in step.differences(wanted.steps[name], wanted.defaults.get(name, {})):
                yield name, f"in the step {name}, {line}" if name else line
        shared = wanted.shared | {key: self.shared.get(key) for key in wanted.implied}
        yield from (("", line) for line in _differences("", self.shared, shared))

    def with_files_of(self, recorded: "Settings") -> "Settings":
        """Adds the hashes that the recorded files have now."""
        known = {name: step.files_now() for name, step in recorded.steps.items()}
        return replace(self, steps={n: replace(s, files=known.get(n, {})) for n, s in self.steps.items()})

    def continued(self, wanted: "Settings", redo: Collection[str] = ()) -> "Settings":
        """Gives the wanted steps, with what was recorded of those that keep their results."""
        steps = dict(wanted.steps)
        for name, new in wanted.steps.items():
            if (old := self.steps.get(name)) and old.is_resolved and name not in redo:
                values = {
                    key: value for key, value in old.values.items() if key not in _CHOICE or key in new.values
                }
                remarks = {key: new.values[key] for key in ("truth_column", *_CHOICE) if key in new.values}
                steps[name] = replace(old, values=values | remarks, files=new.files)
        return Settings(self.shared, steps)


def _files_of(place: str) -> list[str]:
    if not os.path.isabs(place) or not os.path.exists(place):
        return []
    if os.path.isfile(place):
        return [place]
    return [os.path.join(place, name) for name in sorted(os.listdir(place)) if _MODEL_FILE.fullmatch(name)]


@functools.lru_cache(maxsize=256)
def _hashed(path: str, stamp: str) -> list[str]:
    return [file_hash(path), stamp]


def _differences(key: str, old: Any, new: Any) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict) and key != "schema":
        return [line for k in old | new for line in _differences(k, old.get(k), new.get(k))]
    if old == new or (old is None and (new is False or new in ("", [], {}))):
        return []
    before, after = _as_text(old), _as_text(new)
    shared = next((at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), 0)
    start = max(0, shared - 40)
    return [f"{key} was {_excerpt(before, start)} and is now {_excerpt(after, start)}"]


def _as_text(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _excerpt(text: str, start: int, length: int = 120) -> str:
    if len(text) <= length:
        return text
    return ("..." if start else "") + text[start : start + length] + ("..." if text[start + length :] else "")
