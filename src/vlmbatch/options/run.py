"""The options that every task has, grouped by the stage that reads them."""

import codecs
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from vlmbatch.errors import UsageError, option_name
from vlmbatch.options.declare import Declared, Option, Options, Setting, absolute_path, path
from vlmbatch.options.servers import KEY_VARIABLE, check_url

Device = Literal["auto", "cpu", "gpu"]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Purpose = Literal["generative", "answering", "document", "dual_encoder", "detector"]
Detail = Literal["auto", "low", "medium", "high"]

DEFAULT_FRAMES = 8
MAX_FRAMES = 10_000
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


class Shard(NamedTuple):
    number: int
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


def _header_value(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError("one line of text")
    return value.strip()


def _shard(value: Any) -> Shard:
    match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", str(value))
    if match is None or not int(match[1]) < int(match[2]):
        raise ValueError("K/N with K from 0 to N-1, such as 0/4")
    return Shard(int(match[1]), int(match[2]))


def _size(value: Any) -> int:
    """`2GB` is 2 * 1000**3 bytes, and `2GiB` 2 * 1024**3."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        power = " kmgt".index((match[2] or " ").lower())
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
        if size >= (1 if power else 1000):  # a small bare number has lost its unit
            return round(size)
    raise ValueError("a size with a unit, such as 500MB or 2GB")


def parse_batch_size(value: Any) -> int | None:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|0*[1-9][0-9]*", text):
        raise ValueError("auto or a whole number of at least 1")
    return None if text == "auto" else int(text)


def _name(value: Any) -> str | None:
    path(value)
    return os.fspath(value) or None


def _path_or_name(value: Any) -> str | None:
    place = path(value)
    return os.path.abspath(place) if value and os.path.exists(place) else os.fspath(value) or None


def _encoding(value: Any) -> str:
    try:
        "".encode(value)
        return codecs.lookup(value).name
    except (LookupError, TypeError, ValueError):
        raise ValueError("the name of a text encoding, such as utf-8, cp1252 or shift_jis") from None


Encoding = Annotated[
    str | None, Option("The encoding of manifests and lists. Default: detected.", "NAME", parse=_encoding)
]
Seed = Annotated[int, Setting("For --sample and --temperature.", "N")]
NoRemote = Annotated[bool, Option("Download nothing, and refuse rows that name a URL.")]
AllowPaths = Annotated[
    tuple[Path, ...],
    Option("Refuse files outside this folder.", "DIR", ("--allow-path",), parse=absolute_path),
]
Quiet = Annotated[bool, Option("Say nothing unless something fails.")]
Where = Annotated[str | None, Option("Take only the rows of which this SQL condition is true.", "CONDITION")]
Overwrite = Annotated[bool, Option("Start the output afresh. Its corrections are kept.")]


@dataclass(frozen=True)
class InputOptions(Options):
    root: Annotated[
        Path | None, Option("Where a manifest's relative paths start. Default: its folder.", "DIR")
    ] = None
    image_column: Annotated[str | None, Option("The manifest's media column.", "NAME")] = None
    id_column: Annotated[str | None, Option("The manifest's id column.", "NAME")] = None
    media: Annotated[Literal["image", "video", "all"], Option("What to take from folders.")] = "image"
    pages: Annotated[
        bool, Setting("A row for each page of a PDF or TIFF. Folders then give their PDFs too.")
    ] = False
    encoding: Encoding = None


@dataclass(frozen=True)
class FetchOptions(Options):
    workers: Annotated[
        int | None, Option("Threads that fetch and decode; 0 does it inline.", "N", least=0)
    ] = None
    timeout: Annotated[
        float | None,
        Option("Give up on a file after so long. Default: 120, or 3600 for video.", "SECONDS", above=0),
    ] = None
    no_remote: NoRemote = False
    allow_paths: AllowPaths = ()
    user_agent: Annotated[
        str | None,
        Option("The User-Agent header of downloads. Default: vlmbatch/VERSION.", "TEXT", parse=_header_value),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers == 0:
            self.refuse_unused("timeout", why=f"when {option_name('workers')} is 0")
        if self.no_remote and "no_remote" not in self.inherited:
            self.refuse_unused("user_agent", why=f"with {option_name('no_remote')}")


@dataclass(frozen=True)
class VideoOptions(Options):
    frames: Annotated[
        int | None,
        Setting(
            f"Frames to take from each video. Default: {DEFAULT_FRAMES}.",
            "N",
            least=1,
            most=MAX_FRAMES,
            group="frames",
        ),
    ] = None
    fps: Annotated[
        float | None, Setting("Frames to take from each second of video.", "RATE", above=0, group="frames")
    ] = None
    segment: Annotated[
        float | None, Setting("Give a row for each segment of video of this length.", "SECONDS", above=0)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_both("frames", "fps")

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self.frames or self.fps else {"frames": DEFAULT_FRAMES})


@dataclass(frozen=True)
class MediaOptions(VideoOptions, FetchOptions):
    """How media is fetched, and how video is sampled."""


@dataclass(frozen=True)
class ModelOptions(Options):
    model: Annotated[
        str | None,
        Setting(
            "A Hugging Face id, a folder, or a name that --server knows. The default suits the task.",
            "ID|DIR",
            ("-m", "--model"),
            parse=_name,
            may_be_path=True,
            is_pinned=True,
        ),
    ] = None
    revision: Annotated[str | None, Setting("The model's branch, tag or commit.", "NAME", is_pinned=True)] = (
        None
    )
    adapter: Annotated[
        str | None, Setting("LoRA weights to apply.", "PATH", parse=_path_or_name, may_be_path=True)
    ] = None
    dtype: Annotated[Dtype, Setting("Precision of the arithmetic.", is_pinned=True)] = "auto"
    detail: Annotated[
        Detail,
        Setting("low: about 512x512 pixels. medium: a megapixel. high: the model's own.", is_pinned=True),
    ] = "auto"
    device: Annotated[Device, Option("Where the model runs.")] = "auto"
    batch_size: Annotated[
        int | None,
        Option(
            "Most rows in the engine, or requests at a server, at once. Default: auto.",
            "N|auto",
            parse=parse_batch_size,
        ),
    ] = None
    max_memory: Annotated[int | None, Option("Memory to stay within, such as 8GB.", "SIZE", parse=_size)] = (
        None
    )
    cache: Annotated[
        Path | None,
        Option("Keep vision features here, for later runs on the same images.", "DIR", parse=absolute_path),
    ] = None
    cache_size: Annotated[
        int | None, Option("Most that --cache may hold. Default: 10GB.", "SIZE", parse=_size)
    ] = None
    trust_remote_code: Annotated[bool, Option("Run code that comes with the model.")] = False
    purpose: Purpose = "generative"  # picks the model where none is named
    server: Annotated[
        str | None,
        Option(f"Send the pictures to this OpenAI-style API. Its key is {KEY_VARIABLE}.", "URL"),
    ] = field(default=None, repr=False)
    server_timeout: Annotated[
        float | None,
        Option(
            "Longest wait for a server or its answer. Default: from its other answers.", "SECONDS", above=0
        ),
    ] = None
    key_variable: str = KEY_VARIABLE  # the one that holds the key for this server

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_without("cache", "cache_size")
        object.__setattr__(self, "server", (self.server or "").strip() or None)
        if self.server:
            check_url(self.server)
        elif self.model:
            object.__setattr__(self, "model", _path_or_name(self.model))

    def for_task(self, why_local: str | None) -> Self:
        """Settles whether a step runs on the server. `why_local` names what keeps its task from that."""
        is_own = bool(self.given("server"))
        if self.server and why_local and is_own:
            raise UsageError(f"{why_local} needs a model on this machine, and not {option_name('server')}.")
        if not self.server or not (is_own or (self.model and not why_local)):
            self.refuse_unused("server_timeout", why=f"without {option_name('server')}")
            is_servers = self.server and "model" in self.inherited
            return self.inheriting(server=None, server_timeout=None, **{"model": None} if is_servers else {})
        own = "revision", "adapter", "dtype", "device", "cache", "cache_size", "trust_remote_code"
        self.refuse_unused(*own, why=f"with {option_name('server')}")
        return self.inheriting(**{name: getattr(ModelOptions, name) for name in own})

    def pinned(self, recorded: Mapping[str, Any]) -> Self:
        """Takes the choices that an output recorded, so that a new default cannot change a job."""
        names = self.settings().keys() & self.default_settings()
        return self.inheriting(**{name: recorded[name] for name in names if name in recorded})

    def refuse_all(self, why: str) -> None:
        self.refuse_unused(*(one.name for one in ModelOptions.declared()), why=why)

    @property
    def cache_bytes(self) -> int:
        return self.cache_size or _size("10GB")

    def settings(self) -> dict[str, Any]:
        if self.server:  # but not its address, which may change
            return super().settings() | {"on_server": True}
        places = {"model": self.model, "adapter": self.adapter}
        local = {name: os.path.realpath(at) for name, at in places.items() if at and os.path.exists(at)}
        return super().settings() | local


@dataclass(frozen=True)
class LocalModelOptions(ModelOptions):
    """For the commands that no server can do."""

    @classmethod
    def declared(cls) -> list[Declared]:  # type: ignore[override]
        return [one for one in super().declared() if not one.name.startswith("server")]


@dataclass(frozen=True)
class NoModel(ModelOptions):
    """The model of a step whose task uses none."""

    def settings(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class OutputOptions(Options):
    output: Annotated[
        Path | None,
        Option(
            "A .jsonl or .parquet file, which a rerun continues. Default, or -: stdout.",
            "FILE",
            ("-o", "--output"),
        ),
    ] = None
    overwrite: Overwrite = False
    retry_errors: Annotated[bool, Option("Redo every row that failed.")] = False
    prune: Annotated[bool, Option("Drop the output's rows that this run's input lacks.")] = False
    progress: Annotated[bool | None, Option("Show a bar. Default: in notebooks.", only="python")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_without("output", "overwrite", "retry_errors", "prune")


@dataclass(frozen=True)
class RedoOptions(Options):
    redo: Annotated[
        tuple[str, ...], Option("Drop this step's results, and make them as the job now says.", "STEP")
    ] = ()


@dataclass(frozen=True)
class WhereOptions(Options):
    where: Where = field(default=None, kw_only=True)


@dataclass(frozen=True)
class RunOptions(WhereOptions):
    """Which rows a command takes, and where it runs them."""

    inputs: Annotated[
        tuple[str, ...],
        Option(
            "Folders, media files, globs, URLs, manifests, earlier results, or - for stdin. "
            "Default: stdin if it is a pipe, else .",
            "INPUT",
            may_be_path=True,
            is_positional=True,
        ),
    ] = ()
    limit: Annotated[int | None, Option("Take only the first N inputs.", "N", least=0)] = None
    sample: Annotated[int | None, Option("Take N inputs at random, as a preview.", "N", least=0)] = None
    seed: Seed = 0
    shard: Annotated[
        Shard | None,
        Setting("Take share K of N, with K from 0. `merge` joins the outputs.", "K/N", parse=_shard),
    ] = None
    ray: Annotated[
        str | None, Option("Run the model on a Ray cluster, or start one here.", "ADDRESS|local")
    ] = None
    ray_workers: Annotated[
        int | None, Option("Copies of the model on Ray. Default: one for each GPU, or node.", "N", least=1)
    ] = None
    max_errors: Annotated[int | None, Option("Stop once more than N rows have failed.", "N", least=0)] = None
    dry_run: Annotated[bool, Option("Check every input, without the model.")] = False
    quiet: Quiet = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_without("ray", "ray_workers")

    def settings(self) -> dict[str, Any]:
        # The seed decides results only where a task samples, and the task then records it.
        settings = super().settings() | {"seed": None, "shard": self.shard and str(self.shard)}
        return {name: value for name, value in settings.items() if value is not None}
