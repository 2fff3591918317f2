"""The settings of a run, grouped by the stage that reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Device = Literal["auto", "cpu", "gpu"]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Detail = Literal["auto", "low", "medium", "high"]


@dataclass(frozen=True, slots=True)
class InputOptions:
    root: Path | None = None
    image_column: str | None = None
    id_column: str | None = None
    media: Literal["image", "video", "all"] = "image"
    encoding: str | None = None


@dataclass(frozen=True, slots=True)
class MediaOptions:
    workers: int | None = None  # None picks by the machine; 0 works inline
    no_remote: bool = False
    allow_paths: tuple[Path, ...] = ()  # empty allows every path
    frames: int | None = None  # 8, unless `fps` is given
    fps: float | None = None
    segment: float | None = None


@dataclass(frozen=True, slots=True)
class ModelOptions:
    model: str | None = None
    revision: str | None = None
    adapter: str | None = None
    dtype: Dtype = "auto"
    detail: Detail = "auto"
    # The rest change how fast results come, and not what they are.
    device: Device = "auto"
    batch_size: int | None = None  # None is auto
    max_memory: int | None = None  # bytes
    cache: Path | None = None
    cache_size: int = 10 * 10**9  # bytes
    trust_remote_code: bool = False


@dataclass(frozen=True, slots=True)
class GenerationOptions:
    max_tokens: int | None = None  # None is the task's own default
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    system: str | None = None
    stop: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    logprobs: bool = False
