"""The base classes of tasks. A task asks a model for capabilities, never for its type, and imports no MLX."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
import pyarrow as pa

from vlmbatch.engine.requests import Branch, Completion, Generate, Prompt, Request, ResultT, Text
from vlmbatch.errors import RowError, UsageError, option_name
from vlmbatch.media.decoded import Clip, Picture, Size, Sound
from vlmbatch.media.source import MediaSource
from vlmbatch.models.encoders import TwoTowers
from vlmbatch.models.prompter import PreparedMedia, Preprocessor, Prompter, visuals_of
from vlmbatch.options.declare import Options
from vlmbatch.options.run import Purpose
from vlmbatch.options.tasks import GenerationOptions
from vlmbatch.results.kinds import Kind
from vlmbatch.rows import Record, Row
from vlmbatch.tasks.templates import check_names, named_cells

ModelT = TypeVar("ModelT", bound=Preprocessor)
MediaT = TypeVar("MediaT")
PreparedT = TypeVar("PreparedT")
Note = tuple[int, str]  # a logging level and a message
# Work that needs the engine: it yields a request, and is sent its completion or thrown its RowError.
Work = Generator[Request, Completion, ResultT]

_LOGPROBS = pa.list_(pa.struct([("token", pa.string()), ("logprob", pa.float64())]))


@dataclass(slots=True)
class Sample(Generic[MediaT, PreparedT]):
    """One row, or one segment of its video, ready for the model."""

    row: Row
    media: list[MediaT]  # what `Task.preprocess` made of each of the row's media
    prepared: PreparedT  # what `Task.prepare` returned
    record: Record = field(default_factory=dict)  # the columns so far; they are kept if the row then fails
    on_text: Callable[[int, str], None] | None = None  # is given a branch's number and its text so far
    pooled: list[np.ndarray] = field(default_factory=list)  # the features that its embedding is the mean of
    prompt_tokens: int = 0  # of all that `Task.run` has run for it
    sources: list[MediaSource] = field(default_factory=list)  # the row's media, as they are stored


class Task(Options, ABC, Generic[ModelT, MediaT, PreparedT]):
    """A task derives from its group of options too, so its fields and its settings are those options."""

    name: ClassVar[str]
    takes_pages: ClassVar[bool] = False  # whether --pages is its default
    embeddings: bool = False
    text_column: str | None = None
    truth_column: str | None = None
    folders_written: tuple[Path, ...] = ()

    @property
    def uses_model(self) -> bool:
        """If not, its `model` is None, it makes no request, and it reads `Sample.sources` itself."""
        return True

    @property
    def why_local(self) -> str | None:
        """Names what keeps it from running on a server, which only writes text."""
        return option_name("embeddings") if self.embeddings else None

    @property
    def capabilities(self) -> tuple[type[Preprocessor], ...]:
        """The kinds of model that can run the task with its options."""
        return (Prompter,)

    @property
    def needs_little_detail(self) -> bool:
        """Tells whether `low` is its default detail on a GPU too."""
        return False

    @property
    def reads_sources(self) -> bool:
        """Tells whether it may read a file again, so that a download must be kept."""
        return False

    @property
    def needs_all_detail(self) -> bool:
        """Tells whether `high` is its default detail."""
        return False

    def sees_one_tile(self, model: ModelT) -> bool:
        """Tells whether the model is shown the same pixels at every detail."""
        return isinstance(model, TwoTowers)

    def default_model(self, on_gpu: bool) -> Purpose:
        """Says which kind of model does the task best with its options, for a run that names none."""
        return "generative"

    @property
    def template(self) -> str:
        """All its texts in which `{name}` stands for a column."""
        return getattr(self, "prompt", None) or ""

    @abstractmethod
    def kind(self, is_named: bool) -> Kind:
        """Gives its kind of result, as a job's step if `is_named`, and else as a plain command."""

    @abstractmethod
    def columns(self, model: ModelT | None) -> list[pa.Field]:
        """Without a model, it gives those that it has with any."""

    @abstractmethod
    def work(self, sample: Sample[MediaT, PreparedT], model: ModelT) -> Work[None]:
        """Fills in `sample.record`, or raises a RowError. It runs on worker threads."""

    def used_cells(self, row: Row) -> dict[str, Any]:
        """Gives the cells that a row's result depends on."""
        text = {self.text_column: row.cell(self.text_column)} if self.text_column else {}
        return named_cells(self.template, row) | text

    @property
    def depends_on_id(self) -> bool:
        """Whether a renamed file must run again, as its id seeds the sampling or names a file to write."""
        return bool(self.folders_written or self.settings().get("temperature"))

    def with_columns(self, names: Collection[str]) -> Task:
        """Gives the task as an output records it for inputs with these columns."""
        return self

    def check_columns(self, names: Collection[str]) -> None:
        """Raises a UsageError if a column that was asked for is not among `names`."""
        check_names(self.template, self.text_column, names)

    def prepare(self, model: ModelT) -> Work[PreparedT]:
        """Does the work that is needed once for a model, before any row."""
        yield from ()
        return cast(PreparedT, None)

    def notes(self, prepared: PreparedT) -> list[Note]:
        """Gives what the user should be told of the preparation."""
        return []

    def min_size(self, model: ModelT, width: int, height: int) -> Size:
        return model.min_size(width, height)

    def preprocess(self, model: ModelT, media: Picture | Clip | Sound) -> MediaT:
        """The decoded pixels are dropped afterwards, unless the result keeps them."""
        return cast(MediaT, model.preprocess(media))

    def fields(self, model: ModelT | None) -> list[pa.Field]:
        """Gives all of the task's columns, or raises a UsageError if the model cannot run it."""
        if model is None:
            return [*self.columns(None), *([embedding_field(-1)] if self.embeddings else [])]
        name = f"This model ({model.model_type})"
        if not isinstance(model, self.capabilities):
            needed = " or ".join(one.kind for one in self.capabilities)
            raise UsageError(f"{name} is {model.kind}, and {self.name} with these options needs {needed}.")
        if not self.embeddings:
            return self.columns(model)
        if model.vision_width is None:
            raise UsageError(f"{name} gives no embeddings.")
        return [*self.columns(model), embedding_field(model.vision_width)]

    def run(self, sample: Sample, media: Iterable[PreparedMedia], work: Work[ResultT]) -> Work[ResultT]:
        """Runs work about `media`, which count towards the row's embedding if one is wanted."""
        visuals, completion = visuals_of(media), None
        while True:
            try:
                request = work.send(completion)  # type: ignore[arg-type]
            except StopIteration as end:
                return end.value
            if self.embeddings and set(request.visuals) == set(visuals):
                completion = yield Request(request.branches, visuals, (*request.features, "pooled"))
                sample.pooled += _features(completion, "pooled")
                if sample.pooled:
                    sample.record["embedding"] = unit_vector(np.mean(sample.pooled, axis=0))
            else:
                completion = yield request
            sample.prompt_tokens += sum(completion.prompt_tokens)


class GeneratingTask(GenerationOptions, Task[ModelT, MediaT, PreparedT]):
    """A task in which the model writes text."""

    @property
    def why_local(self) -> str | None:
        is_penalised = self.given("repetition_penalty")  # the API has none, and servers ignore others' names
        return option_name("repetition_penalty") if is_penalised else super().why_local

    def generation_columns(self) -> list[pa.Field]:
        counts = [pa.field(name, pa.int64()) for name in ("prompt_tokens", "output_tokens")]
        logprobs = [pa.field("logprobs", _LOGPROBS)] if self.logprobs else []
        return [*logprobs, pa.field("finish_reason", pa.string()), *counts]

    def write(
        self,
        sample: Sample,
        model: Prompter,
        prompt: Prompt,
        max_tokens: int,
        settled: Callable[[str], str] | None = None,
        number: int = 0,
        **goal: Any,
    ) -> Work[Text]:
        """Generates a text, whose random numbers follow from the seed, the row's id and the prompt alone.

        As it grows, its `settled` part is streamed as the row's answer with that `number`.
        """
        seed = hashlib.sha256(ascii((self.seed, sample.row.id, sample.record.get("start"))).encode())
        seed.update(prompt.key)
        listener = sample.on_text
        generate = Generate(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=int.from_bytes(seed.digest()[:8]),
            stop=self.stop,
            repetition_penalty=self.repetition_penalty,
            logprobs=self.logprobs,
            on_text=listener and settled and (lambda text: listener(number, settled(text))),
        )
        return result_of(Branch(prompt, model.fitted(prompt, replace(generate, **goal))))

    def generation_record(self, sample: Sample, model: Prompter, texts: list[Text]) -> Record:
        """Fills the generation columns. A row's finish reason is that of its worst answer."""
        reasons = {text.finish_reason for text in texts}
        record: Record = {
            "finish_reason": next((one for one in ("repetition", "length") if one in reasons), "stop"),
            "prompt_tokens": sample.prompt_tokens,
            "output_tokens": sum(text.output_tokens for text in texts),
        }
        if self.logprobs:
            record["logprobs"] = (
                [
                    {"token": piece, "logprob": logprob}
                    for text in texts
                    for piece, logprob in zip(text.pieces, text.logprobs, strict=True)
                ]
                if model.gives_logprobs
                else None
            )
        return record


def result_of(branch: Branch[ResultT]) -> Work[ResultT]:
    return (yield Request([branch], tuple(dict.fromkeys(branch.prompt.visuals)))).results[0]


def features_of(media: Iterable[PreparedMedia], name: str) -> Work[list[np.ndarray]]:
    """Gives a feature of each image or frame, such as its "pooled" vector."""
    return _features((yield Request([], visuals_of(media), (name,))), name)


def _features(completion: Completion, name: str) -> list[np.ndarray]:
    return [features[name] for features in completion.features if name in features]


def embedding_field(width: int) -> pa.Field:
    """A width of -1 is one that is not known yet."""
    return pa.field("embedding", pa.list_(pa.float32(), width))


def unit_vector(vector: np.ndarray) -> list[float]:
    length = np.linalg.norm(vector.astype(np.float64))
    if not 0 < length < np.inf:
        raise RowError("model", "The model's numbers turned to NaN on this row; another --dtype may help.")
    return list((vector / length).astype(np.float32).tolist())
