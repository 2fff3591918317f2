"""Times a few short captions on our engine and on mlx-vlm, for `doctor --check`."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar, cast

import mlx.core as mx
from PIL import Image

from vlmbatch.engine.requests import Branch, Generate, Request
from vlmbatch.engine.scheduler import SequenceGroup
from vlmbatch.errors import describe
from vlmbatch.media.decoded import Picture
from vlmbatch.models import devices, hub, loading
from vlmbatch.models.patches import quiet
from vlmbatch.models.prompter import Prompter
from vlmbatch.models.selfcheck import QUESTIONS, probe_pictures
from vlmbatch.options import ModelOptions

_MAX_TOKENS = 16
Returned = TypeVar("Returned")


def comparison(options: ModelOptions) -> str:
    """On a Linux CPU, mlx-vlm's own kernels would take minutes for each row, so it is given ours."""
    rows, is_tuned = 16 if devices.pick(options.device) == "gpu" else 4, devices.is_tuned(options.device)
    options = replace(options, detail="low" if is_tuned else "high")  # mlx-vlm has no lower detail
    ours = on_own_thread(lambda: _engine_rate(options, rows, is_batched=True))
    found = f"{ours:.2f} rows/s on {rows} captions of up to {_MAX_TOKENS} tokens"
    peer = "mlx-vlm's model code on our CPU kernels" if is_tuned else "mlx-vlm's batch_generate"
    try:
        theirs = on_own_thread(
            lambda: _engine_rate(options, rows, False) if is_tuned else _mlx_vlm_rate(options, rows)
        )
    except Exception as error:
        return f"{found}; {peer} failed: {describe(error)}"
    return f"{found}, {ours / theirs:.2f} times the rate of {peer}"


def on_own_thread(work: Callable[[], Returned]) -> Returned:
    """Closing a model ends its thread's use of MLX."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _engine_rate(options: ModelOptions, rows: int, is_batched: bool) -> float:
    def caption(images: list[Image.Image]) -> None:
        groups = []
        for image in images:
            prompt = prompter.prompt([prompter.preprocess(Picture.of(image, image.size)), QUESTIONS[1]])
            groups.append(SequenceGroup(Request([Branch(prompt, Generate(_MAX_TOKENS))], prompt.visuals)))
            engine.add(groups[-1])
        while engine.is_busy:
            engine.step()
        for group in groups:
            group.future.result()

    with loading.load(options, is_batched=is_batched) as loaded:
        engine, prompter = loaded.engine, cast(Prompter, loaded.prompter)
        return _rate(caption, rows)


def _mlx_vlm_rate(options: ModelOptions, rows: int) -> float:
    """Runs mlx-vlm's own `batch_generate`, with all rows in one batch."""
    from mlx_vlm import batch_generate, load

    def caption(images: list[Image.Image]) -> None:
        batch_generate(
            model, processor, images=images, prompts=[QUESTIONS[1]] * len(images), max_tokens=_MAX_TOKENS
        )

    gc.collect()  # our own copy of the model
    with ExitStack() as stack:
        stack.callback(mx.clear_streams)
        stack.enter_context(devices.using(options.device))
        stack.enter_context(quiet())
        model, processor = load(str(hub.folder_of(options)), trust_remote_code=False)
        model.set_dtype(getattr(mx, devices.arithmetic(options.dtype, options.device)))
        return _rate(caption, rows)


def _rate(caption: Callable[[list[Image.Image]], None], rows: int) -> float:
    """Gives rows a second, after two rows that are not timed. No two pictures are the same."""
    images = [probe_pictures()[0].image.rotate(number) for number in range(rows + 2)]
    caption(images[:2])
    start = time.perf_counter()
    caption(images[2:])
    return rows / (time.perf_counter() - start)
