"""The flags that commands share. A command takes a group as one parameter: `model: ModelFlags`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vlmbatch.cli import values
from vlmbatch.cli.config import apply_config, unless_beaten
from vlmbatch.errors import UsageError
from vlmbatch.options import (
    Detail,
    Device,
    Dtype,
    GenerationOptions,
    InputOptions,
    MediaOptions,
    ModelOptions,
)


def flag(help: str, *names: str, value: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=value, show_default=False, **more)


def switch(name: str, help: str) -> Any:
    return flag(help, name)


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str | None,
        flag("A Hugging Face id or a folder. The default suits the device.", "-m", "--model", value="ID|DIR"),
    ] = None
    revision: Annotated[str | None, flag("The model's branch, tag or commit.", value="NAME")] = None
    adapter: Annotated[str | None, flag("LoRA weights to apply.", value="PATH")] = None
    trust_remote_code: Annotated[
        bool, switch("--trust-remote-code", "Run code that comes with the model.")
    ] = False
    detail: Annotated[
        Detail,
        flag(
            "low: about 512x512 pixels. medium: a megapixel. high: the model's own. Default: auto.",
            case_sensitive=False,
        ),
    ] = "auto"
    dtype: Annotated[Dtype, flag("Precision of the arithmetic. Default: auto.", case_sensitive=False)] = (
        "auto"
    )
    device: Annotated[Device, flag("Default: auto.", case_sensitive=False)] = "auto"
    batch_size: Annotated[
        str | None,
        flag(
            "Most rows in the engine at once. Default: auto.",
            value="N|auto",
            callback=values.checked(values.batch_size),
        ),
    ] = None
    max_memory: Annotated[
        str | None,
        flag("Memory to stay within, such as 8GB.", value="SIZE", callback=values.checked(values.size)),
    ] = None
    cache: Annotated[
        Path | None, flag("Keep vision features here, for later runs on the same images.", value="DIR")
    ] = None
    cache_size: Annotated[
        str | None,
        flag(
            "Most that --cache may hold. Default: 10GB.", value="SIZE", callback=values.checked(values.size)
        ),
    ] = None

    def options(self) -> ModelOptions:
        return ModelOptions(
            model=_local_or_named(self.model),
            revision=self.revision,
            adapter=_local_or_named(self.adapter),
            dtype=self.dtype,
            detail=self.detail,
            device=self.device,
            batch_size=values.batch_size(self.batch_size or "auto"),
            max_memory=values.size(self.max_memory) if self.max_memory else None,
            cache=absolute(self.cache),
            cache_size=values.size(self.cache_size) if self.cache_size else ModelOptions().cache_size,
            trust_remote_code=self.trust_remote_code,
        )


@dataclass(frozen=True)
class InputFlags:
    root: Annotated[
        Path | None, flag("Where a manifest's relative paths start. Default: its folder.", value="DIR")
    ] = None
    image_column: Annotated[str | None, flag("The manifest's media column.", value="NAME")] = None
    id_column: Annotated[str | None, flag("The manifest's id column.", value="NAME")] = None
    media: Annotated[
        Literal["image", "video", "all"],
        flag("What to take from folders. Default: image.", case_sensitive=False),
    ] = "image"

    def options(self) -> InputOptions:
        return InputOptions(
            self.root and self.root.expanduser(), self.image_column, self.id_column, self.media
        )


@dataclass(frozen=True)
class MediaFlags:
    context: typer.Context
    frames: Annotated[int | None, flag("Frames to take from each video. Default: 8.", value="N", min=1)] = (
        None
    )
    fps: Annotated[
        float | None,
        flag("Frames to take from each second of video.", value="RATE", callback=values.positive),
    ] = None
    segment: Annotated[
        float | None,
        flag(
            "Give a row for each stretch of video of this length.", value="SECONDS", callback=values.positive
        ),
    ] = None
    workers: Annotated[
        int | None, flag("Threads that fetch and decode; 0 does it inline.", value="N", min=0)
    ] = None
    no_remote: Annotated[bool, switch("--no-remote", "Refuse rows that name a URL.")] = False
    allow_path: Annotated[
        list[Path] | None, flag("Refuse files outside this folder. Repeatable.", value="DIR")
    ] = None

    def options(self) -> MediaOptions:
        frames = unless_beaten(self.context, "frames", self.frames)
        fps = unless_beaten(self.context, "fps", self.fps)
        if frames is not None and fps is not None:
            raise UsageError("Give --frames or --fps, not both.")
        allowed = tuple(folder.expanduser().absolute() for folder in self.allow_path or ())
        return MediaOptions(self.workers, self.no_remote, allowed, frames, fps, self.segment)


@dataclass(frozen=True)
class GenerationFlags:
    system: Annotated[str | None, flag("A system prompt.", value="TEXT")] = None
    max_tokens: Annotated[
        int | None, flag("Most tokens in an answer. The default suits the task.", value="N", min=1)
    ] = None
    temperature: Annotated[float, flag("Default: 0, which takes the likeliest token.", value="T", min=0)] = (
        0.0
    )
    top_p: Annotated[
        float,
        flag("Sample from the likeliest tokens that add up to this. Default: 1.", value="P", min=0, max=1),
    ] = 1.0
    stop: Annotated[list[str] | None, flag("End an answer at this text. Repeatable.", value="TEXT")] = None
    repetition_penalty: Annotated[
        float, flag("Above 1 discourages repeats. Default: 1.", value="X", callback=values.positive)
    ] = 1.0
    logprobs: Annotated[bool, switch("--logprobs", "Add each token's log-probability.")] = False

    def options(self, seed: int) -> GenerationOptions:
        return GenerationOptions(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=seed if self.temperature else 0,  # a preview's seed must not tie its output to it
            system=self.system,
            stop=tuple(self.stop or ()),
            repetition_penalty=self.repetition_penalty,
            logprobs=self.logprobs,
        )


Embeddings = Annotated[bool, switch("--embeddings", "Add an embedding column, at no second encoding.")]
TextColumn = Annotated[str | None, flag("The column with each row's accompanying text.", value="NAME")]
UnusedMaxTokens = Annotated[int | None, flag("No effect here, as no text is generated.", value="N", min=1)]
# Eager, so that it sets the other flags' defaults before they are read.
Config = Annotated[
    Path | None,
    flag("Defaults for these flags, in TOML.", value="FILE", is_eager=True, callback=apply_config),
]


def absolute(path: Path | None) -> Path | None:
    return path and path.expanduser().absolute()


def _local_or_named(name: str | None) -> str | None:
    if name and os.path.exists(path := os.path.expanduser(name)):
        return os.path.abspath(path)
    return name or None
