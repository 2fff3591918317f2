"""The public face of the library."""

import logging
import os
import threading
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

from vlmbatch.api.arrow import ResultList
from vlmbatch.api.call import Call, progress_bar
from vlmbatch.api.inputs import Inputs, PerInput
from vlmbatch.api.items import is_media
from vlmbatch.api.keywords import takes
from vlmbatch.api.results import Results
from vlmbatch.api.tables import gathered, given_result
from vlmbatch.errors import UsageError, VlmbatchError
from vlmbatch.options import (
    FetchOptions,
    InputOptions,
    ModelOptions,
    OutputOptions,
    RunOptions,
    VideoOptions,
)
from vlmbatch.options.duplicates import DuplicatesOptions
from vlmbatch.options.run import RedoOptions, WhereOptions
from vlmbatch.options.search import SearchOptions
from vlmbatch.options.servers import shown
from vlmbatch.run.executors import Executor
from vlmbatch.run.job import Job, Step
from vlmbatch.run.job_file import JobFile, read_toml
from vlmbatch.run.plan import Plan
from vlmbatch.run.session import Session, Sessions
from vlmbatch.search.finder import Finder
from vlmbatch.search.words import is_for_words, search_words
from vlmbatch.tasks.ask import Ask
from vlmbatch.tasks.base import Task
from vlmbatch.tasks.caption import Caption
from vlmbatch.tasks.classify import Classify
from vlmbatch.tasks.embed import Embed
from vlmbatch.tasks.localize import Localize
from vlmbatch.tasks.ocr import Ocr

StrPath = str | os.PathLike[str]
PerInputTexts = Iterable[str | Sequence[str] | None]
_EVERY_TASK = (InputOptions, VideoOptions, OutputOptions, WhereOptions)


class Model:
    """A model, loaded once. Calls from any thread or asyncio task share its batches.

    `model` is a Hugging Face id or a folder; or a model from `mlx_vlm.load`, with its `processor`.
    With `server`, the base URL of an OpenAI-style API, it is a name that the server knows.
    Without one, each task loads its own default when it is first needed.
    The keywords, here and on each task, are the command line's flags. With `output`, a task resumes.

    The `inputs` of a task are a folder, glob or manifest; an Arrow table or a DataFrame; any iterable of
    paths, URLs, bytes, PIL images, arrays or dicts; or one such item. A row's failure is its result.
    """

    @takes(ModelOptions, FetchOptions)
    def __init__(
        self, model: StrPath | Any | None = None, processor: Any | None = None, **options: Any
    ) -> None:
        is_named = model is None or isinstance(model, str | os.PathLike)
        if is_named != (processor is None):
            raise UsageError(
                "Give an id or a folder, or a model and its processor: Model(*mlx_vlm.load(id))."
            )
        if options.get("server") and not is_named:
            raise UsageError("With server, give the name of the server's model.")
        self._asked = ModelOptions.pick(
            options | {"model": model if is_named else None, "inherited": ("detail",)}  # tasks share it
        )
        if self._asked.server:
            self._asked = self._asked.for_task(None)
        self._keywords = vars(FetchOptions.pick(options)) | vars(self._asked)
        self._is_borrowed = not is_named
        self._sessions = Sessions(_log_notes, None if is_named else (model, processor))
        self._writing: weakref.WeakSet[Call] = weakref.WeakSet()  # the calls that hold an output open
        weakref.finalize(self, _abandon, self._sessions)
        self._options = None if model is None else self._sessions.get(self._asked).options

    def __repr__(self) -> str:
        options, state = self._options, ", closed" if self._sessions.is_closed else ""
        if options is None:
            return f"<Model with each task's default{state}>"
        if options.server:
            return f"<Model {options.model} on {shown(options.server)}, detail {options.detail}{state}>"
        return f"<Model {options.model or 'from mlx_vlm'}, {options.dtype}, detail {options.detail}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model. Calls that are unfinished raise `VlmbatchError`."""
        for call in list(self._writing):
            call.close(VlmbatchError("The model is closed."))
        self._sessions.close()

    @takes(Caption, *_EVERY_TASK)
    def caption(
        self, inputs: Any, prompt: str | Iterable[str | None] | None = None, **options: Any
    ) -> Results:
        """Write a `caption` for each input. `prompt` is one for all, or one for each."""
        each = _own_prompts(prompt)
        shared = prompt if not each else "{prompt}" if options.get("style") else None
        task = Caption.pick(options | {"prompt": shared, "columns_win": bool(each) and not shared})
        return self._call(task, inputs, options, each, is_live=True)

    @takes(Classify, *_EVERY_TASK)
    def classify(
        self, inputs: Any, labels: Iterable[str] | Mapping[str, str] | StrPath | None = None, **options: Any
    ) -> Results:
        """Give each input a `label` and `scores`. `labels` are names, names with descriptions, or a file."""
        each = _own_prompts(options.get("prompt"))
        own = {"labels": labels} | ({"prompt": "{prompt}"} if each else {})
        task = Classify.pick(self._keywords | options | own)
        return self._call(task, inputs, options, each)

    @takes(Ask, *_EVERY_TASK)
    def ask(
        self,
        inputs: Any,
        questions: str | Sequence[str] = (),
        *,
        per_input: PerInputTexts | None = None,
        **options: Any,
    ) -> Results:
        """Put all `questions` to every input, or to each its own from `per_input`, and give `answers`.

        With `schema` (a JSON Schema, its file, or a pydantic model), `data` holds a value that fits it.
        """
        each = None if per_input is None else PerInput("per_input", per_input, "question", ["questions"])
        task = Ask.pick(options | {"questions": questions, "columns_win": bool(each)})
        return self._call(task, inputs, options, each, is_live=True)

    @takes(Embed, *_EVERY_TASK)
    def embed(self, inputs: Any, **options: Any) -> Results:
        """Give each input an `embedding` of length 1, from the vision tower or the language model."""
        each = _own_prompts(options.get("prompt"))
        task = Embed.pick(options | ({"prompt": "{prompt}"} if each else {}))
        if task.reads_text and self._options:  # only some models can, so it is refused at the call
            task.fields(self._sessions.get(self._asked).prompter)
        return self._call(task, inputs, options, each)

    @takes(Localize, *_EVERY_TASK)
    def localize(
        self,
        inputs: Any,
        queries: str | Sequence[str] = (),
        *,
        per_input: PerInputTexts | None = None,
        **options: Any,
    ) -> Results:
        """Find `boxes` for all `queries` in every input, or in each for its own from `per_input`."""
        each = None if per_input is None else PerInput("per_input", per_input, "query", ["queries"])
        task = Localize.pick(options | {"queries": queries, "columns_win": bool(each)})
        return self._call(task, inputs, options, each)

    @takes(*_EVERY_TASK)
    def inspect(self, inputs: Any, **options: Any) -> Results:
        """Give each file's size, date, camera, position, `place`, `sharpness` and `brightness`.

        No model is loaded for it.
        """
        from vlmbatch.tasks.inspect import Inspect

        return self._call(Inspect(), inputs, options, None)

    @takes(Ocr, *_EVERY_TASK)
    def ocr(self, inputs: Any, **options: Any) -> Results:
        """Read the `text` and `lines` of each picture or PDF page. Only `markdown=True` uses this model."""
        return self._call(Ocr.pick(options), inputs, options, None)

    @takes(*_EVERY_TASK, RedoOptions)
    def run(self, job: StrPath | Iterable[Mapping[str, Any]], inputs: Any = None, **options: Any) -> Results:
        """Run several tasks over each input in one pass. A result's `steps` has each one's own result.

        `job` is a TOML file, as for `vlmbatch run`, or a list of its steps as dicts.
        """
        if isinstance(job, str | os.PathLike):
            file = JobFile(place := Path(job).expanduser(), read_toml(place))
        else:
            file = JobFile(Path("job"), {"step": list(job)})
        for name in sorted(file.values.keys() & {"limit", "sample", "shard", "ray", "dry_run"}):
            raise UsageError(f"{job}: {name} is for the command line only.")
        if inputs is None:
            if len(file.values.get("inputs", ())) != 1:
                raise UsageError("Give inputs, or a job file that names just one.")
            (inputs,) = file.values["inputs"]
        defaults = vars(ModelOptions()) | vars(FetchOptions())
        chosen = {name: value for name, value in self._keywords.items() if value != defaults[name]}
        values = file.values | chosen | options | {"inputs": ()}
        return self._call(file.steps(values), inputs, values, None)

    @takes(SearchOptions, InputOptions, VideoOptions)
    def search(
        self,
        inputs: Any,
        queries: str | Sequence[str] = (),
        *,
        like: Any = (),
        progress: bool | None = None,
        **options: Any,
    ) -> ResultList:
        """Find the inputs that fit each of `queries`, or look `like` each of some images, best first.

        `inputs` may be results, as a file or a table. Those of `ocr` and `caption` are searched for the
        words, and those of `embed` by their vectors. Other inputs' vectors are kept for the next search.
        """
        examples = Inputs([like] if is_media(like) else like, InputOptions())
        rows = [
            examples.row_of(item, index) for index, item in enumerate(cast(Iterable[Any], examples.items))
        ]
        asked = SearchOptions.pick(options | {"queries": queries})
        given = given_result(inputs := gathered(inputs))
        if is_for_words([given], asked, bool(rows)) and given:
            for group in (InputOptions.pick(options), VideoOptions.pick(options)):
                group.refuse_unused(*(one.name for one in group.declared()), why="on a search of text")
            return ResultList(search_words([given], asked))
        return ResultList(self._finder(inputs, options | {"progress": progress}).search(asked, rows, [given]))

    @takes(DuplicatesOptions, InputOptions, VideoOptions)
    def duplicates(self, inputs: Any, *, progress: bool | None = None, **options: Any) -> ResultList:
        """Give each `group` of copies, with the one to `keep` first. No model is loaded for it.

        A model that was named proposes further pairs, such as deep crops.
        """
        from vlmbatch.duplicates.finder import CopyFinder, Headway

        if self._sessions.is_closed:
            raise VlmbatchError("The model is closed.")
        job, headway = Job.of(Embed(), self._keywords | options), Headway()
        with closing(Inputs(inputs, job.input, no_remote=job.media.no_remote)) as given, ExitStack() as stack:
            given.open()
            for note in given.notes:
                logging.getLogger("vlmbatch").warning(note)
            bar = progress_bar("duplicates", given, progress)
            stack.callback(lambda: bar is None or bar.close())
            finder = CopyFinder(
                DuplicatesOptions.pick(options),
                job.input,
                job.media,
                job.model,
                self._sessions if self._options else None,
                headway,
                lambda: bar is None or bar.update(headway.done - bar.n),
            )
            rows = (given.row_of(item, at) for at, item in enumerate(cast(Iterable[Any], given.items)))
            return ResultList(finder.find(rows, given.dataset is not None and given.dataset.has_video))

    def _finder(self, inputs: Any, options: dict[str, Any]) -> Finder:
        if self._is_borrowed:
            raise UsageError("Keeping vectors needs a model that is given by name or folder.")
        # Python objects have no name to be found by again, so they all share one file of vectors.
        place = os.fspath(inputs) if isinstance(inputs, str | os.PathLike) else "python://objects"

        def embed(job: Job) -> None:
            rows = Inputs(inputs, job.input, fingerprint=True, no_remote=job.media.no_remote)
            call = Call(replace(job, run=RunOptions()), rows, self._pipeline, False, gives_finished=False)
            for result in Results(call):
                if result.error:
                    logging.getLogger("vlmbatch").warning(f"{result.id} is left out: {result.error}")

        return Finder(Job.of(Embed(), self._keywords | options | {"inputs": place}), self._sessions, embed)

    def _call(
        self,
        task: Task | list[Step],
        inputs: Any,
        options: dict[str, Any],
        each: PerInput | None,
        is_live: bool = False,
    ) -> Results:
        if self._sessions.is_closed:
            raise VlmbatchError("The model is closed.")
        job = Job.of(task, self._keywords | options)
        has_output = job.output.output is not None
        if has_output and self._is_borrowed:
            raise UsageError("output needs a model that is given by name or folder, to record what it ran.")

        # The segments of a video are written at once, and the engine does not say whose text is whose.
        is_live = is_live and not job.media.segment
        rows = Inputs(inputs, job.input, each, fingerprint=has_output, no_remote=job.media.no_remote)
        call = Call(job, rows, self._pipeline, is_live)
        if has_output:
            self._writing.add(call)
        return Results(call)

    def _pipeline(self, plan: Plan, needed: Collection[str]) -> Executor:
        """A call holds this method, and so keeps the model from being freed."""
        return self._sessions.pipeline(plan, needed)


def _log_notes(session: Session) -> None:
    for note in session.notes:
        logging.getLogger("vlmbatch").warning(note)


def _own_prompts(prompt: Any) -> PerInput | None:
    return None if prompt is None or isinstance(prompt, str) else PerInput("prompt", prompt, "prompt")


def _abandon(sessions: Sessions) -> None:
    """The collector may call this on one of the model's own threads, which cannot wait for the others."""
    if threading.current_thread() is threading.main_thread():
        sessions.close()
    elif not sessions.is_closed:
        threading.Thread(target=sessions.close, name="close", daemon=True).start()
