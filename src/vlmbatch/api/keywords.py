"""The keyword arguments that several methods share, and their checks."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from vlmbatch.errors import UsageError, VlmbatchError, keyword_names
from vlmbatch.options import GenerationOptions, InputOptions, MediaOptions, ModelOptions
from vlmbatch.tasks.schema import read_schema

StrPath = str | os.PathLike[str]
Kinds = Literal["image", "video", "all"]


class Reading(TypedDict, total=False):
    """Keywords of every task."""

    root: StrPath | None
    image_column: str | None
    id_column: str | None
    media: Kinds
    frames: int | None
    fps: float | None
    segment: float | None
    progress: bool | None


class Writing(Reading, total=False):
    """Keywords of the tasks in which the model writes text."""

    max_tokens: int | None
    temperature: float
    top_p: float
    seed: int
    system: str | None
    stop: str | Sequence[str]
    repetition_penalty: float
    logprobs: bool


_OPTIONS = (GenerationOptions, InputOptions, MediaOptions, ModelOptions)
_KEYWORDS = {field.name for options in _OPTIONS for field in fields(options)}
_KEYWORDS |= {"text_column", "multi_label", "top_k", "min_score", "pool", "method", "schema", "labels"}
_SCALARS: dict[str, tuple[type, type, str]] = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), (Real, float, "a number")),
    "seed": (Integral, int, "a whole number"),
    "system": (str, str, "a string"),
}
_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z-]*)(?: ('[^']*'|(?:video|mean|last)\b))?")


def in_python_terms(message: str) -> str:
    """The stages' messages name flags. Here, `--image-column 'x'` is `image_column='x'`."""

    def keyword(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        if name not in _KEYWORDS:
            return flag[0]
        return f"{name}={flag[2].strip(chr(39))!r}" if flag[2] else name

    return _FLAG.sub(keyword, message)


@contextmanager
def python_terms() -> Iterator[None]:
    try:
        with keyword_names():
            yield
    except VlmbatchError as error:
        error.args = (in_python_terms(str(error)),)
        raise


def tell(notes: Iterable[str]) -> None:
    for note in notes:
        logging.getLogger("vlmbatch").warning(in_python_terms(note))


def check_known(method: str, given: Mapping[str, Any], allowed: type) -> None:
    for name in given:
        if name not in allowed.__annotations__:
            raise TypeError(f"Model.{method}() got an unexpected keyword argument {name!r}")


def choice(name: str, value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}.")
    return value


def whole(name: str, value: Any, least: int = 1) -> int | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least
    ):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return None if value is None else int(value)


def _positive(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")
    return None if value is None else float(value)


def probability(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise UsageError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return None if value is None else float(value)


def texts(name: str, value: Any) -> tuple[str, ...]:
    """One string, or several."""
    several = tuple(value) if hasattr(value, "__iter__") and not isinstance(value, str) else (value,)
    if not all(isinstance(one, str) for one in several):
        raise UsageError(f"{name} must be a string or a list of strings, not {value!r:.60}.")
    return tuple(map(str, several))


def path(value: StrPath | None) -> Path | None:
    return None if value is None else Path(value).expanduser().absolute()


def paths(value: StrPath | Iterable[StrPath]) -> tuple[Path, ...]:
    several = [value] if isinstance(value, str | os.PathLike) else value
    return tuple(Path(one).expanduser().absolute() for one in several)


def json_schema(value: Any) -> dict[str, Any] | None:
    if isinstance(value, str | os.PathLike):
        return read_schema(os.path.expanduser(value))
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"schema must be a dict, a file or a pydantic model, not {value!r:.60}.")
    return None if value is None else dict(value)


def input_options(given: Reading) -> InputOptions:
    media = choice("media", given.get("media", "image"), Kinds)
    return InputOptions(path(given.get("root")), given.get("image_column"), given.get("id_column"), media)


def video_options(given: Reading) -> dict[str, Any]:
    if given.get("frames") is not None and given.get("fps") is not None:
        raise UsageError("Give frames or fps, not both.")
    rates = {name: _positive(name, given.get(name)) for name in ("fps", "segment")}
    return {"frames": whole("frames", given.get("frames")), **rates}


def generation_options(given: Writing) -> GenerationOptions:
    """The task checks their ranges."""
    chosen: dict[str, Any] = {f.name: given.get(f.name) for f in fields(GenerationOptions)}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    chosen["stop"] = texts("stop", chosen.get("stop", ()))
    chosen["max_tokens"] = whole("max_tokens", chosen.get("max_tokens"))
    for name, (kind, plain, noun) in _SCALARS.items():
        if name in chosen:
            if not isinstance(chosen[name], kind):
                raise UsageError(f"{name} must be {noun}, not {chosen[name]!r:.60}.")
            chosen[name] = plain(chosen[name])  # numpy's numbers, too
    return GenerationOptions(**chosen)
