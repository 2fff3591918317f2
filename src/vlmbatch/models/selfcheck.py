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

QUESTIONS = ("What is in this picture?", "Describe the shapes in this picture, and name their colours.")
_ANSWER, _ANSWER_TOKENS = "It shows a red circle", 3
# The outputs for two different pictures differ by a third or more.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 0.02, 0.2
_log = logging.getLogger("vlmbatch")


@dataclass(frozen=True)
class Verdict:
    reference: Reference | None  # None if there was nothing to compare with
    agrees: bool
    finding: str  # completes "The self-check ..."
    is_lasting: bool = True  # another try would find the same


def verify(open_model: Open, arithmetic: str) -> Verdict:
    """Loads one model at a time, as a small GPU has no room for two."""
    ours, references = _run_ours(open_model)
    tolerance = _EXACT_TOLERANCE if arithmetic == "float32" else _ROUNDED_TOLERANCE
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
        if isinstance(ours, str):
            return Verdict(reference, False, f"ran on {reference}, but our batched pass failed: {ours}")
        difference = max(_difference(one, other) for one, other in zip(ours, wanted, strict=True))
        finding = f"found our results {difference:.2%} from those of {reference}; {tolerance:.0%} is allowed"
        return Verdict(reference, difference <= tolerance, finding)
    return verdict


def probe_pictures() -> list[Picture]:
    """Draws two pictures, with sides that no model needs to round."""
    circle, box = Image.new("RGB", (448, 448), "white"), Image.new("RGB", (448, 224), "navy")
    ImageDraw.Draw(circle).ellipse((60, 100, 300, 340), fill="red")
    ImageDraw.Draw(box).rectangle((200, 40, 400, 140), fill="yellow")
    return [Picture.of(image, image.size) for image in (circle, box)]


def _run_ours(open_model: Open) -> tuple[list[np.ndarray] | str, list[Reference]]:
    """Gives our outputs or why there are none, and the references to try, best first."""
    with open_model(None) as opened:
        assert opened
        model, runner = opened
        if isinstance(model, Prompter) and not isinstance(model, Family):
            return [], []  # the general path is mlx-vlm's own code
        references: list[Reference] = ["the CPU"]
        if isinstance(model, Family) and model.is_like_mlx_vlm:
            references.insert(0, "mlx-vlm")
        try:
            return _probe(model, runner), references
        except Exception as error:
            _log.debug("The self-check failed.", exc_info=error)
            return describe(error), [] if _is_passing(error) or isinstance(error, RowError) else references


def _run_reference(open_model: Open, reference: Reference) -> list[np.ndarray] | None:
    with open_model(reference) as opened:
        return _probe(*opened) if opened else None


def _probe(model: Preprocessor, runner: Runner) -> list[np.ndarray]:
    try:
        return _logits(model, runner) if isinstance(model, Prompter) else _features(model, runner)
    finally:
        devices.sync()


def _logits(prompter: Prompter, runner: Runner) -> list[np.ndarray]:
    """Gives each row's centred logits after its prompt, and after each token of a set answer."""
    prompts = [
        prompter.prompt([prompter.preprocess(picture, "low"), question])
        for picture, question in zip(probe_pictures(), QUESTIONS, strict=True)
    ]
    room = max(len(prompt.tokens) for prompt in prompts) + _ANSWER_TOKENS
    runner.reset(4 * room)
    visuals = [visual for prompt in prompts for visual in prompt.visuals]
    for visual, features in zip(visuals, runner.encode(visuals), strict=True):
        visual.features = features
    chunks = [Chunk(runner.fork(None), one, 0, len(one.tokens), one.tokens, 1, one, room) for one in prompts]
    steps = [runner.to_host(runner.logits(runner.forward(chunks, None))).copy()]
    for token in prompter.vocabulary.encode(_ANSWER)[:_ANSWER_TOKENS].tolist():
        chunks = [replace(one, start=one.start + one.length, length=1, tokens=None) for one in chunks]
        hidden = runner.forward(chunks, runner.xp.array([token] * len(chunks)))
        steps.append(runner.to_host(runner.logits(hidden)).copy())
    logits = np.stack(steps, axis=1)
    return list(logits - logits.mean(axis=2, keepdims=True))


def _features(model: Preprocessor, runner: Runner) -> list[np.ndarray]:
    visuals = [one for picture in probe_pictures() for one in model.preprocess(picture).visuals]
    visuals += [model.text(text) for text in QUESTIONS] if isinstance(model, TwoTowers) else []
    return [
        runner.to_host(tensor).copy() for features in runner.encode(visuals) for tensor in features.values()
    ]


def _difference(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape or not np.isfinite(found).all():
        return float("inf")
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def _is_passing(error: Exception) -> bool:
    return is_device_fault(error) or is_out_of_memory(error)
