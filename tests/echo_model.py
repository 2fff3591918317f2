"""A toy model under the real loop, pipeline, tasks and engine. `python tests/echo_model.py ARGS` is the
command line with it.

A toy photo is a PNG whose pixels spell a text. The model reads that text back, followed by the prompt if
the user wrote one and asks for no JSON. A photo that spells an error kind fails in that way. Variables steer
the model, so that they reach other processes:

    ECHO_LOG        a file that gets a JSON line for each load, row and step
    ECHO_SECONDS    the time that each photo takes
    ECHO_HOLD_AT    the text of a photo that waits until the file ECHO_LOG.released is there
    ECHO_DIE_AT     the text of a photo that kills the process, once
    ECHO_DIES_WHEN_FULL  lets the signal of a limit on files' sizes kill the process
    ECHO_RELEASE    changes what the default model and `auto` resolve to
"""

import io
import json
import os
import signal
import sys
import time
import types
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import get_args

import numpy as np
from PIL import Image

from vlmbatch.engine.engine import Engine
from vlmbatch.engine.plan import BatchPlan
from vlmbatch.engine.requests import Prompt, Visual
from vlmbatch.engine.runner import Costs
from vlmbatch.errors import ErrorKind, RowError, VlmbatchError
from vlmbatch.media.decoded import Clip
from vlmbatch.models.prompter import PreparedMedia, Prompter
from vlmbatch.run.pipeline import Pipeline

STOP, ANSWER, IMAGE, VOCABULARY = 256, 257, 258, 259
READY_PROMPT = "<caption>"


def photo(text, seconds=0):
    """The bytes of a toy photo, or of a film of it. The text `decode` gives a damaged file."""
    if text == "decode":
        return b"decode"
    spelled = list(text.encode())
    frames = [
        Image.fromarray(np.array([spelled, [number] * len(spelled)], np.uint8))
        for number in range(seconds or 1)
    ]
    file = io.BytesIO()
    frames[0].save(
        file, "PNG", save_all=bool(seconds), append_images=frames[1:], duration=1000, compress_level=0
    )
    return file.getvalue()


def log(**event):
    if path := os.environ.get("ECHO_LOG"):
        with open(path, "a") as file:
            file.write(json.dumps(event | {"pid": os.getpid()}, default=str) + "\n")


def spell(tokens, keep_special=False):
    return bytes(token for token in tokens if token < STOP).decode(errors="replace")


class EchoPrompter(Prompter):
    model_type, context, vision_width, language_width, gives_attention = "echo", 4096, 2, VOCABULARY, False
    caption_prompts = dict.fromkeys(["brief", "long", "tags"], READY_PROMPT)
    vocabulary = types.SimpleNamespace(
        has_token=lambda spelling: False,
        decode=spell,
        continuation=lambda before, text: tuple(text.encode()),
        grammar=lambda schema: None,
    )

    def min_size(self, width, height, detail=None):
        return width, height

    def preprocess(self, media, detail=None, patches=False):
        picture = media.frames[0] if isinstance(media, Clip) else media
        pixels = np.asarray(picture.image)
        text = spell(pixels[0, :, 0].tolist()) if len(pixels) == 2 else "?"
        if text in get_args(ErrorKind):
            raise RowError(text, "It failed.")
        visual = Visual(text, len(text.encode()), 1.0, {"text": np.array(list(text.encode()))})
        return PreparedMedia("video" if isinstance(media, Clip) else "image", (visual,))

    def prompt(self, message, system=None, answer="", markup=""):
        tokens, visuals, places = [], [], []
        for part in (
            part for part in message if part not in ("", READY_PROMPT) and "in JSON" not in str(part)
        ):
            tokens += b" " * bool(tokens)
            if isinstance(part, str):
                tokens += part.encode()
            else:
                visuals += part.visuals
                places.append(len(tokens) + np.arange(visuals[-1].tokens))
                tokens += [IMAGE] * visuals[-1].tokens
        return Prompt(np.array([*tokens, ANSWER]), tuple(visuals), tuple(places))


class EchoRunner:
    xp, is_lazy, costs, stop_tokens = np, False, Costs(1, 1, 1, 1), frozenset([STOP])
    text, can_rewind = staticmethod(spell), True

    def encode(self, visuals):
        for visual in visuals:
            self.look_at(visual.key)
        return [{"tokens": one.pixels["text"], "pooled": np.array([one.tokens, 0.5])} for one in visuals]

    def look_at(self, text):
        if (
            text == os.environ.get("ECHO_DIE_AT")
            and not (died := Path(os.environ["ECHO_LOG"] + ".died")).exists()
        ):
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while (
            text == os.environ.get("ECHO_HOLD_AT") and not Path(os.environ["ECHO_LOG"] + ".released").exists()
        ):
            time.sleep(0.02)
        time.sleep(float(os.environ.get("ECHO_SECONDS", 0)))

    def fork(self, parent):
        return list(parent or [])

    def rewind(self, context, count):
        del context[len(context) - count :]

    def copy(self, context, start, stop):
        return context[start:stop]

    def restore(self, chunk, copied):
        chunk.context.extend(copied)

    def forward(self, chunks, generated):
        generated, following = iter([] if generated is None else generated), []
        for chunk in chunks:
            seen = chunk.context
            seen += map(int, islice(generated, chunk.length)) if chunk.tokens is None else self._embed(chunk)
            for end in range(len(seen) - chunk.outputs + 1, len(seen) + 1):
                place = end - 1 - seen.index(ANSWER) if ANSWER in seen[:end] else 0
                following.append(seen[place] if ANSWER not in seen[: place + 1] else STOP)
        return _ONE_HOT[following]

    def logits(self, hidden):
        return 10 * hidden

    def to_host(self, tensor):
        return tensor

    def release(self, *_):
        pass

    from_host, reset, launch = to_host, release, release

    def _embed(self, chunk):
        tokens = chunk.prompt.tokens.copy()
        for visual, places in zip(chunk.prompt.visuals, chunk.prompt.places, strict=True):
            tokens[places] = visual.features["tokens"]
        prompted = tokens[chunk.start : chunk.start + chunk.length].tolist()
        return prompted + chunk.tokens[len(prompted) :].tolist()


_ONE_HOT = np.eye(VOCABULARY, dtype=np.float32)


def resolve(options):
    release = os.environ.get("ECHO_RELEASE", "1")
    return replace(
        options,
        model=options.model or f"scripted/v{release}",
        revision=options.revision if len(options.revision or "") == 40 else release * 40,
        dtype={"1": "float32", "2": "int8"}[release] if options.dtype == "auto" else options.dtype,
        detail="low" if options.detail == "auto" else options.detail,
    )


@contextmanager
def load(options, borrowed=None):
    if options.model == "no/such":
        raise VlmbatchError("There is no model no/such.")
    log(load=asdict(options))
    print("a library's chatter")
    plan = BatchPlan(rows=options.batch_size or 4, step_tokens=1000, step_tiles=1, cached_tokens=100_000)
    engine, model = Engine(EchoRunner(), plan, None), EchoPrompter()
    yield types.SimpleNamespace(
        options=resolve(options), engine=engine, prompter=model, notes=[], auto_detail="low"
    )


def install(patch=setattr):
    """Puts the toy in the place of `models.loading`, and logs each row and step that the pipeline runs."""
    import vlmbatch.models

    def submit(self, row, *arguments, submit=Pipeline.submit):
        log(row=row.id)
        return submit(self, row, *arguments)

    def work(self, active, step, due, *arguments, work=Pipeline._work):
        log(step=f"{due.row.id} {due.step.name}".strip())
        return work(self, active, step, due, *arguments)

    patch(Pipeline, "_work", work)
    patch(vlmbatch.models, "loading", sys.modules[__name__])
    patch(Pipeline, "submit", submit)


def install_on_ray():
    from vlmbatch.run import ray

    class Worker(ray.Worker):
        def __init__(self, *arguments):
            install()
            super().__init__(*arguments)

    ray.Worker = Worker


if __name__ == "__main__":
    import echo_model  # by name, so that Ray's workers can find it

    from vlmbatch.cli import main

    echo_model.install()
    if os.environ.get("ECHO_DIES_WHEN_FULL"):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if "--ray" in sys.argv:
        echo_model.install_on_ray()
    main()
