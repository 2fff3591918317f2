"""Checks our forward pass against a reference, on two probe rows of different sizes in one batch."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from vlmbatch.engine.faults import is_device_fault, is_out_of_memory
from vlmbatch.engine.runner import Chunk, Runner
from vlmbatch.errors import RowError, describe
from vlmbatch.media.decoded import Picture
from vlmbatch.models import devices
from vlmbatch.models.encoders import TwoTowers
from vlmbatch.models.family import Family
from vlmbatch.models.prompter import Preprocessor, Prompter

Reference = Literal["mlx-vlm", "the CPU"]
# Loads the model our way, or else a reference's. It gives None where that would be no other way.
Open = Callable[[Reference | None], AbstractContextManager[tuple[Preprocessor, Runner] | None]]

QUESTIONS = ("What is in this picture, and where?", "Read the text in this picture.")
_TEXTS, _ANSWER_TOKENS = ("Gate 47\nopens at\nsix", "Fresh figs\n3 for 95"), 3
# benchmarks/self_check.py measures rounding and faults against these.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE, _MOST_TOLERANCE = 0.02, 0.08, 0.2
Outputs = list[np.ndarray]
_log = logging.getLogger("vlmbatch")


@dataclass(frozen=True)
class Verdict:
    reference: Reference | None  # None if there was nothing to compare with
    agrees: bool
    finding: str  # completes "The self-check ..."
    is_lasting: bool = True  # another try would find the same


def verify(open_model: Open, arithmetic: str) -> Verdict:
    """Loads one model at a time, as a small GPU has no room for two."""
    ours, tolerance, references = _run_ours(open_model, arithmetic)
    if isinstance(ours, str) and not references:
        return Verdict(None, True, f"could not run: {ours}", is_lasting=False)
    verdict = Verdict(None, True, "has no other way to run this model, so it compared nothing")
    for reference in references:
        try:
            wanted = _run_reference(open_model, reference)
        except Exception as error:
            _log.debug("The self-check's reference failed.", exc_info=error)
            finding = f"could not run on {reference}: {describe(error)}"
            verdict = Verdict(None, True, finding, is_lasting=not _is_passing(error))
            continue
        if wanted is None:
            continue
        if not all(np.isfinite(one).all() for one in wanted):
            finding = f"got results that are not numbers from {reference}, so it compared nothing"
            verdict = Verdict(None, True, finding, is_lasting=False)
            continue
        if isinstance(ours, str):
            return Verdict(reference, False, f"ran on {reference}, but our batched pass failed: {ours}")
        apart = difference(ours, wanted)
        finding = f"found our results {apart:.2%} from those of {reference}; {tolerance:.0%} is allowed"
        return Verdict(reference, apart <= tolerance, finding)
    return verdict


def probe_pictures() -> list[Picture]:
    """Draws two pictures, with sides that no model needs to round.

    No turn or mirror leaves them alike, so misplaced tokens show. They have a photo's grain, as flat
    colour makes a tower's results hang on its rounding.
    """
    random, pictures = np.random.default_rng(0), []
    for size, words in zip([(448, 448), (448, 224)], _TEXTS, strict=True):
        image = Image.new("RGB", size, "skyblue")
        (width, height), draw = size, ImageDraw.Draw(image)
        draw.rectangle((0, 0.7 * height, width, height), fill="forestgreen")
        draw.ellipse((0.7 * width, 0.05 * height, 0.95 * width, 0.05 * height + 0.25 * width), fill="red")
        draw.polygon([(20, height - 10), (0.2 * width, 0.6 * height), (0.45 * width, height - 10)], "yellow")
        draw.text((15, 10), words, "black", font_size=52)
        pixels = np.asarray(image, np.float32)
        for cells in (7, 28, 112, 448):
            grain = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
            pixels += (np.asarray(grain.resize(size, Image.Resampling.BICUBIC)) - 127.5) / 8
        pictures.append(Picture.of(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), size))
    return pictures


def _run_ours(open_model: Open, arithmetic: str) -> tuple[Outputs | str, float, list[Reference]]:
    """Gives our outputs or why there are none, their tolerance, and the references to try, best first."""
    with open_model(None) as opened:
        assert opened
        model, runner = opened
        if isinstance(model, Prompter) and not isinstance(model, Family):
            return [], 0, []  # the general path is mlx-vlm's own code
        references: list[Reference] = ["the CPU"]
        if isinstance(model, Family) and model.is_like_mlx_vlm:
            references.insert(0, "mlx-vlm")
        try:
            outputs = probe(model, runner, probe_pictures())
            is_exact = arithmetic == "float32"
            return outputs, _EXACT_TOLERANCE if is_exact else tolerance_of(model, runner, outputs), references
        except Exception as error:
            _log.debug("The self-check failed.", exc_info=error)
            is_no_verdict = _is_passing(error) or isinstance(error, RowError)
            return describe(error), 0, [] if is_no_verdict else references


def _run_reference(open_model: Open, reference: Reference) -> Outputs | None:
    with open_model(reference) as opened:
        return probe(*opened, probe_pictures()) if opened else None


def tolerance_of(model: Preprocessor, runner: Runner, outputs: Outputs) -> float:
    """Allows more for a model that rounding moves more, which a change too faint to see brings out."""
    twins = []
    for picture in probe_pictures():
        pixels = np.array(picture.image)
        pixels[::3, ::3] ^= 1
        twins.append(Picture.of(Image.fromarray(pixels), picture.image.size))
    noise = difference(probe(model, runner, twins), outputs)
    return min(max(_ROUNDED_TOLERANCE, 2 * noise), _MOST_TOLERANCE)


def probe(model: Preprocessor, runner: Runner, pictures: list[Picture]) -> Outputs:
    try:
        if isinstance(model, Prompter):
            return _logits(model, runner, pictures)
        return _features(model, runner, pictures)
    finally:
        devices.sync()


def _logits(prompter: Prompter, runner: Runner, pictures: list[Picture]) -> Outputs:
    """Gives each row's centred logits after its prompt, and after the first tokens of its picture's text."""
    prompts = [
        prompter.prompt([prompter.preprocess(picture, "low"), question])
        for picture, question in zip(pictures, QUESTIONS, strict=True)
    ]
    room = max(len(prompt.tokens) for prompt in prompts) + _ANSWER_TOKENS
    runner.reset(4 * room)
    visuals = [visual for prompt in prompts for visual in prompt.visuals]
    for visual, features in zip(visuals, runner.encode(visuals), strict=True):
        visual.features = features
    chunks = [Chunk(runner.fork(None), one, 0, len(one.tokens), one.tokens, 1, one, room) for one in prompts]
    steps = [runner.to_host(runner.logits(runner.forward(chunks, None))).copy()]
    answers = [prompter.vocabulary.encode(text.replace("\n", " "))[:_ANSWER_TOKENS] for text in _TEXTS]
    for tokens in np.transpose(answers).tolist():
        chunks = [replace(one, start=one.start + one.length, length=1, tokens=None) for one in chunks]
        hidden = runner.forward(chunks, runner.xp.array(tokens))
        steps.append(runner.to_host(runner.logits(hidden)).copy())
    logits = np.stack(steps, axis=1)
    return list(logits - logits.mean(axis=2, keepdims=True))


def _features(model: Preprocessor, runner: Runner, pictures: list[Picture]) -> Outputs:
    visuals = [one for picture in pictures for one in model.preprocess(picture).visuals]
    visuals += [model.text(text) for text in QUESTIONS] if isinstance(model, TwoTowers) else []
    return [
        runner.to_host(tensor).copy() for features in runner.encode(visuals) for tensor in features.values()
    ]


def difference(found: Outputs, wanted: Outputs) -> float:
    """Gives the largest distance between two like outputs, as a share of the wanted one's norm."""
    pairs = list(zip(found, wanted, strict=True))
    if not all(one.shape == other.shape and np.isfinite([one, other]).all() for one, other in pairs):
        return float("inf")
    return max(float(np.linalg.norm(one - other) / np.linalg.norm(other)) for one, other in pairs)


def _is_passing(error: Exception) -> bool:
    return is_device_fault(error) or is_out_of_memory(error)
