"""Runs a checkpoint under our engine, and under mlx-vlm alone."""

import gc
import itertools

import mlx.core as mx
import numpy as np
import pytest
from PIL import Image

from vlmbatch.engine.requests import Branch, Generate, Request
from vlmbatch.media.decoded import Picture
from vlmbatch.models import devices, loading
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session


def open_session(folder, kernels="tuned", batched=False, loaded=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLMBATCH_KERNELS", kernels)
        if not batched:
            patch.setattr(loading, "family_of", lambda _: None)
        patch.setattr(gc, "collect", lambda: 0)  # it takes longer than loading a tiny model
        device = "gpu" if kernels == "mlx" and devices.has_gpu() else "cpu"
        settings = {"dtype": "float32", "detail": "high", "device": device} | options
        return Session(ModelOptions(folder and str(folder), **settings), loaded)


def noise(seed, size=(96, 64)):
    """Blotches, which still differ from each other when they are scaled down."""
    colours = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def show(session, image, **settings):
    return session.prompter.preprocess(Picture.of(image, image.size), **settings)


def complete(session, *branches):
    visuals = tuple(dict.fromkeys(visual for branch in branches for visual in branch.prompt.visuals))
    return session.service.submit(Request(list(branches), visuals)).result(60).results


def write(session, message, tokens=4):
    """The answer's tokens, and their log-probabilities."""
    (text,) = complete(session, Branch(session.prompter.prompt(message), Generate(tokens, logprobs=True)))
    return text.tokens, text.logprobs


def stock(loaded, text, images=(), audio=(), forced=(), tokens=4, **more):
    """mlx-vlm's log-probabilities, [step, vocabulary]. It is greedy, once it has been fed `forced`."""
    from mlx_vlm import apply_chat_template, prepare_inputs
    from mlx_vlm.generate import generate_step
    from mlx_vlm.utils import should_add_special_tokens

    model, processor = loaded
    content = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
    counts = {"num_images": len(images), "num_audios": len(audio), "video": ["v"] if more else None}
    inputs = prepare_inputs(
        processor,
        images=list(images) or None,
        audio=list(audio) or None,
        prompts=apply_chat_template(
            processor, model.config, [{"role": "user", "content": content}], **counts
        ),
        image_token_index=getattr(model.config, "image_token_index", None),
        add_special_tokens=should_add_special_tokens(model.config.model_type, processor),
        **more,
    )
    ids, pixels, mask = (inputs.pop(name, None) for name in ("input_ids", "pixel_values", "attention_mask"))
    waiting = list(forced)

    def sampler(logprobs):
        return mx.array([waiting.pop(0)]) if waiting else logprobs.argmax(axis=-1)

    steps = generate_step(ids, model, pixels, mask, sampler=sampler, prefill_step_size=None, **inputs)
    return np.array([np.array(logprobs) for _, logprobs in itertools.islice(steps, len(forced) + tokens)])


def assert_greedy(written, logprobs):
    tokens, found = written
    assert tokens and tokens == logprobs.argmax(axis=1)[: len(tokens)].tolist()
    np.testing.assert_allclose(found, logprobs.max(axis=1)[: len(tokens)], atol=2e-4)
