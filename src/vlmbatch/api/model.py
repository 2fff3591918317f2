"""The public face of a session."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, Unpack

from vlmbatch.api import keywords
from vlmbatch.api.host import Host
from vlmbatch.api.inputs import Inputs, PerInput
from vlmbatch.api.keywords import Reading, StrPath, Writing, python_terms
from vlmbatch.api.results import Results
from vlmbatch.api.run import Call, Run
from vlmbatch.errors import UsageError
from vlmbatch.options import Detail, Device, Dtype, MediaOptions, ModelOptions
from vlmbatch.session import Session
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.base import Task
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.embed import Embed
from vlmbatch.tasks.labels import as_labels
from vlmbatch.tasks.localize import Localize


class Model:
    """A vision-language model, loaded once. Calls from any thread or asyncio task share its batches.

    `model` is a Hugging Face id or a folder; or a model from `mlx_vlm.load`, with its `processor`.
    The keywords are the command line's flags. Sizes are in bytes.

    The `inputs` of a task are a folder, glob or manifest; an Arrow table or a DataFrame; any iterable of
    paths, URLs, bytes, PIL images, arrays or dicts; or one such item. A row's failure is its result.
    """

    def __init__(
        self,
        model: StrPath | Any | None = None,
        processor: Any | None = None,
        *,
        revision: str | None = None,
        adapter: StrPath | None = None,
        dtype: Dtype = "auto",
        detail: Detail = "auto",
        device: Device = "auto",
        batch_size: int | None = None,
        workers: int | None = None,
        max_memory: int | None = None,
        cache: StrPath | None = None,
        cache_size: int | None = None,
        no_remote: bool = False,
        allow_paths: StrPath | Iterable[StrPath] = (),
        trust_remote_code: bool = False,
    ) -> None:
        is_named = model is None or isinstance(model, str | os.PathLike)
        if is_named != (processor is None):
            raise UsageError(
                "Give an id or a folder, or a model and its processor: Model(*mlx_vlm.load(id))."
            )
        options = ModelOptions(
            model=os.fspath(model) if is_named and model is not None else None,
            revision=revision,
            adapter=None if adapter is None else os.fspath(adapter),
            dtype=keywords.choice("dtype", dtype, Dtype),
            detail=keywords.choice("detail", detail, Detail),
            device=keywords.choice("device", device, Device),
            batch_size=keywords.whole("batch_size", batch_size),
            max_memory=keywords.whole("max_memory", max_memory),
            cache=keywords.path(cache),
            cache_size=keywords.whole("cache_size", cache_size) or ModelOptions().cache_size,
            trust_remote_code=trust_remote_code,
        )
        self._media = MediaOptions(
            keywords.whole("workers", workers, 0), no_remote, keywords.paths(allow_paths)
        )
        with python_terms():
            session = Session(options, None if is_named else (model, processor))
        self._options, self._host = session.options, Host(session)
        weakref.finalize(self, self._host.abandon)
        keywords.tell(session.notes)

    def __repr__(self) -> str:
        options, state = self._options, ", closed" if self._host.is_closed else ""
        return f"<Model {options.model or 'from mlx_vlm'}, {options.dtype}, detail {options.detail}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model. Calls that are unfinished raise `VlmbatchError`."""
        self._host.close()

    def caption(
        self,
        inputs: Any,
        prompt: str | Iterable[str | None] | None = None,
        *,
        style: Literal["short", "detailed", "alt-text", "tags"] | None = None,
        embeddings: bool = False,
        **options: Unpack[Writing],
    ) -> Results:
        """Write a `caption` for each input. `prompt` is one for all, or one for each."""
        keywords.check_known("caption", options, Writing)
        each = _own_prompts(prompt)
        shared = prompt if isinstance(prompt, str) else None
        with python_terms():
            task = Caption(shared, style, keywords.generation_options(options), embeddings, each is not None)
        return self._start(task, inputs, options, each, is_live=style != "tags")  # tags are tidied at the end

    def classify(
        self,
        inputs: Any,
        labels: Iterable[str] | Mapping[str, str] | StrPath,
        *,
        prompt: str | Iterable[str] | None = None,
        text_column: str | None = None,
        multi_label: bool = False,
        top_k: int | None = None,
        min_score: float | None = None,
        system: str | None = None,
        embeddings: bool = False,
        **options: Unpack[Reading],
    ) -> Results:
        """Give each input a `label` and `scores`. `labels` are names, names with descriptions, or a file."""
        keywords.check_known("classify", options, Reading)
        with python_terms():
            task = Classify(
                as_labels(os.fspath(labels) if isinstance(labels, os.PathLike) else labels),
                prompt=_template(prompt),
                text_column=text_column,
                multi_label=multi_label,
                top_k=keywords.whole("top_k", top_k),
                min_score=keywords.probability("min_score", min_score),
                system=system,
                embeddings=embeddings,
            )
        return self._start(task, inputs, options, _own_prompts(prompt))

    def ask(
        self,
        inputs: Any,
        questions: str | Sequence[str] = (),
        *,
        per_input: Iterable[str | Sequence[str] | None] | None = None,
        schema: Mapping[str, Any] | StrPath | type | None = None,
        embeddings: bool = False,
        **options: Unpack[Writing],
    ) -> Results:
        """Put all `questions` to every input, or to each its own from `per_input`, and give `answers`.

        With `schema` (a JSON Schema, its file, or a pydantic model), `data` holds a value that fits it.
        """
        keywords.check_known("ask", options, Writing)
        each = None if per_input is None else PerInput("per_input", per_input, "question", ["questions"])
        asked, generation = keywords.texts("questions", questions), keywords.generation_options(options)
        with python_terms():
            task = Ask(asked, keywords.json_schema(schema), generation, embeddings, each is not None)
        return self._start(task, inputs, options, each, is_live=True)

    def embed(
        self,
        inputs: Any,
        *,
        pool: Literal["vision", "mean", "last"] = "vision",
        prompt: str | Iterable[str] | None = None,
        text_column: str | None = None,
        **options: Unpack[Reading],
    ) -> Results:
        """Give each input an `embedding` of length 1, from the vision tower or the language model."""
        keywords.check_known("embed", options, Reading)
        with python_terms():
            task = Embed(pool, _template(prompt), text_column)
        return self._start(task, inputs, options, _own_prompts(prompt))

    def localize(
        self,
        inputs: Any,
        queries: str | Sequence[str] = (),
        *,
        per_input: Iterable[str | Sequence[str] | None] | None = None,
        method: Literal["auto", "native", "relevance"] = "auto",
        draw: StrPath | None = None,
        heatmaps: StrPath | None = None,
        embeddings: bool = False,
        **options: Unpack[Writing],
    ) -> Results:
        """Find `boxes` for all `queries` in every input, or in each for its own from `per_input`."""
        keywords.check_known("localize", options, Writing)
        each = None if per_input is None else PerInput("per_input", per_input, "query", ["queries"])
        phrases, generation = keywords.texts("queries", queries), keywords.generation_options(options)
        folders = keywords.path(draw), keywords.path(heatmaps)
        with python_terms():
            task = Localize(phrases, method, *folders, generation, embeddings, each is not None)
        return self._start(task, inputs, options, each)

    def _start(
        self, task: Task, inputs: Any, options: Reading, each: PerInput | None, is_live: bool = False
    ) -> Results:
        self._host.require_open()
        media = replace(self._media, **keywords.video_options(options))
        with python_terms():
            items = Inputs(inputs, keywords.input_options(options), each)
        # The stretches of a video are written at once, and the engine does not say whose text is whose.
        call = Call(task, items, media, options.get("progress"), is_live and not media.segment)
        return Results(Run(self._host, call, self))


def _own_prompts(prompt: Any) -> PerInput | None:
    return None if prompt is None or isinstance(prompt, str) else PerInput("prompt", prompt, "prompt")


def _template(prompt: Any) -> str | None:
    return prompt if prompt is None or isinstance(prompt, str) else "{prompt}"
