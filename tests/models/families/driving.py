"""Steps an engine by hand, and keeps the logits that it chooses from."""

import gc
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

from vlmbatch.engine.requests import Branch, Generate, Request
from vlmbatch.engine.scheduler import SequenceGroup
from vlmbatch.media.decoded import Clip, Picture, Sound
from vlmbatch.models import devices
from vlmbatch.models.loading import load
from vlmbatch.options import ModelOptions

KERNELS = ("tuned", "mlx")
PLAIN_TOKENS = 256  # of the tiny tokenizers


def long_on_mlx(name, kernels="mlx"):
    """The marks of a case. MLX's CPU backend is slow, so `make test` gives it only the default families."""
    return [pytest.mark.long] if kernels == "mlx" and name not in ("smolvlm", "qwen3_vl") else []


class Driver:
    def __init__(self, loaded):
        self.engine, self.model, self.notes = loaded.engine, loaded.prompter, loaded.notes
        self.runner, self.options, self.verdict = self.engine.runner, loaded.options, loaded.verdict

    def plan(self, **settings):
        self.engine.scheduler.plan = replace(self.engine.scheduler.plan, **settings)

    def prompt(self, message, **more):
        shown = [part if isinstance(part, str) else self.model.preprocess(part) for part in message]
        return self.model.prompt(shown, **more)

    def add(self, *branches, features=()):
        visuals = tuple(dict.fromkeys(visual for branch in branches for visual in branch.prompt.visuals))
        self.engine.add(group := SequenceGroup(Request(list(branches), visuals, features)))
        return group.future

    def finish(self):
        while self.engine.is_busy:
            self.engine.step()

    def write(self, message, tokens=4):
        future = self.add(Branch(self.prompt(message), Generate(tokens, logprobs=True)))
        self.finish()
        return future.result(0).results[0]

    def record(self):
        """Gives {prompt: [logits of its last token, and of each generated one]}, which fills as it runs."""
        runner, seen = self.runner, defaultdict(list)
        forward, logits = runner.forward, runner.logits

        def recording(chunks, generated):
            hidden = forward(chunks, generated)
            rows = iter(runner.to_host(logits(hidden)) if any(chunk.outputs for chunk in chunks) else ())
            for chunk in chunks:
                seen[chunk.prompt] += [next(rows).copy() for _ in range(chunk.outputs)]
            return hidden

        runner.forward = recording
        return seen

    def write_plainly(self):
        """Random weights would otherwise end their answers early, or write placeholders."""
        logits = self.runner.logits
        self.runner.logits = lambda hidden: logits(hidden)[:, :PLAIN_TOKENS]


@contextmanager
def driving(folder, kernels="tuned", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLMBATCH_KERNELS", kernels)
        patch.setattr(mx, "clear_streams", lambda: None)  # an engine's thread ends with it, but not this one
        patch.setattr(gc, "collect", lambda: 0)  # it takes longer than loading a tiny model
        device = "gpu" if kernels == "mlx" and devices.has_gpu() else "cpu"
        settings = {"dtype": "float32", "detail": "high", "device": device} | options
        with load(ModelOptions(str(folder), **settings)) as loaded:
            yield Driver(loaded)


def picture(seed, width, height):
    """Blotches, which still differ from each other when they are scaled down."""
    colours = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Picture.of(Image.fromarray(colours).resize((width, height), Image.BILINEAR), (width, height))


def plain(colour, size=(48, 48)):
    return Picture.of(Image.new("RGB", size, colour), size)


def clip(times, start, end, size=(80, 48)):
    return Clip([picture(100 + n, *size) for n in range(len(times))], times, start, end, 100.0, 10.0)


def tone(pitch, samples):
    noise = np.random.default_rng(pitch).standard_normal(samples) / 10
    return Sound((np.sin(np.arange(samples) * pitch / 2500) + noise).astype(np.float32), 16_000, str(pitch))


def words(count):
    return " ".join(np.random.default_rng(count).choice(["the", "a", "in", "to", "I"], count))
