"""What decides an output's results, and whether another run may add to it."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vlmbatch.inputs.names import stamp_of
from vlmbatch.options import ModelOptions
from vlmbatch.options.declare import Options, Setting
from vlmbatch.rows import Record
from vlmbatch.store.identity import file_hash

_REMARKS = ("truth_column",)  # kept for the report; they change no result
_RETIRED = ("scores_enums", "style_version")  # older outputs recorded them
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
class Settings:
    values: Record  # with `auto` and the default model resolved, once a model has run
    asked: Record  # the model's options as they were given, such as the branch behind a commit
    defaults: Record = field(default_factory=dict, compare=False)  # for outputs older than a setting

    @classmethod
    def of(cls, task: str, model: ModelOptions, *others: Options) -> "Settings":
        values: Record = {"task": task}
        defaults: Record = {}
        for group in (model, *others):
            values |= group.settings()
            defaults |= group.default_settings()
        values, asked = json.loads(json.dumps(values, default=str)), model.settings()
        if "steps" in values:
            steps = values["steps"].items()
            asked["steps"] = {name: {key: step.get(key) for key in _LEFT_OPEN} for name, step in steps}
        return cls(values, asked, defaults)

    def resolved(self, ran: "Settings") -> "Settings":
        """Takes the values of `ran`, in which the model has settled what was left open."""
        return replace(self, values=ran.values)

    def new_steps(self, wanted: "Settings") -> list[str]:
        return [name for name in wanted.values.get("steps", ()) if name not in self.values.get("steps", ())]

    def with_steps_of(self, wanted: "Settings") -> "Settings":
        if not (names := self.new_steps(wanted)):
            return self
        steps = self.values["steps"] | {name: wanted.values["steps"][name] for name in names}
        asked = self.asked["steps"] | {name: wanted.asked["steps"][name] for name in names}
        return replace(self, values=self.values | {"steps": steps}, asked=self.asked | {"steps": asked})

    def with_files(self) -> "Settings":
        """Records the files of each local model and adapter that has none recorded."""
        known = self.values.get("files", {})
        groups = [self.values, *self.values.get("steps", {}).values()]
        places = {group.get(key) or "" for group in groups for key in ("model", "adapter")}
        new = places - {*known, *map(os.path.dirname, known)}
        paths = [path for place in sorted(new) for path in _files_of(place)]
        if not paths:
            return self
        hashes = {path: _hash(path, stamp_of(path)) for path in paths}
        return replace(self, values=self.values | {"files": known | hashes}).with_stamps()

    def with_stamps(self) -> "Settings":
        """Notes the sizes and times under which the recorded files need not be read again."""
        if "files" not in self.values:
            return self
        return replace(
            self, asked=self.asked | {"stamps": {path: stamp_of(path) for path in self.values["files"]}}
        )

    def with_files_of(self, recorded: "Settings | None") -> "Settings":
        """Adds the hashes that the recorded files have now. A folder that is out of reach has not changed."""
        if recorded is None or "files" not in recorded.values:
            return self
        hashes = dict(recorded.values["files"])
        for path in hashes:
            stamp = stamp_of(path)
            if stamp != recorded.asked.get("stamps", {}).get(path) and os.path.isdir(os.path.dirname(path)):
                hashes[path] = _hash(path, stamp)
        return replace(self, values=self.values | {"files": hashes})

    def with_remarks(self, values: Record) -> "Settings":
        return replace(self, values=self.values | {key: values[key] for key in _REMARKS if values.get(key)})

    def without_shard(self) -> "Settings":
        return replace(self, values={key: value for key, value in self.values.items() if key != "shard"})

    def differences(self, wanted: "Settings") -> list[str]:
        """Where a run that wants `wanted` would not give the results that these settings gave."""
        if self.values["task"] != wanted.values["task"]:
            return _differences("task", self.values["task"], wanted.values["task"])
        found: list[str] = []
        for key in self.values | wanted.values:
            value = wanted.values.get(key)
            if key == "steps":
                found += self._step_differences(value or {})
            elif key == "files":
                hashes = self.values.get(key, {})
                changed = [path for path, now in (value or {}).items() if hashes.get(path, now) != now]
                found += [f"the model's file {path} has changed" for path in changed[:3]]
            elif not self._allows(key, value):
                found += _differences(key, self.values.get(key, wanted.defaults.get(key)), value)
        return found

    def _step_differences(self, wanted: dict[str, Record]) -> Iterator[str]:
        """Steps may be added, but not changed or left out."""
        for name, values in self.values["steps"].items():
            if name not in wanted:
                yield f"the step {name} is now left out"
                continue
            step = Settings(values, self.asked["steps"][name])
            yield from (f"in the step {name}, {one}" for one in step.differences(Settings(wanted[name], {})))

    def _allows(self, key: str, value: Any) -> bool:
        if key in (*_REMARKS, *_RETIRED) or (key in _LEFT_OPEN and value == _LEFT_OPEN[key]):
            return True
        if key == "top_p" and not self.values.get("temperature"):  # nothing was sampled
            return True
        if key == "revision" and len(value or "") >= 7 and (self.values.get(key) or "").startswith(value):
            return True
        return key in self.asked and value == self.asked[key]


# Gives a run's settings from those that its output recorded, which are None for a new output.
Wanted = Callable[[Settings | None], Settings]


def _files_of(place: str) -> list[str]:
    if not os.path.isabs(place) or not os.path.exists(place):
        return []
    if os.path.isfile(place):
        return [place]
    return [os.path.join(place, name) for name in sorted(os.listdir(place)) if _MODEL_FILE.fullmatch(name)]


@functools.lru_cache(maxsize=256)
def _hash(path: str, stamp: str) -> str:
    return file_hash(path)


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
