"""From logits to tokens and log-probabilities, in numpy or MLX. All state belongs to the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlmbatch.engine.generation import Generation
from vlmbatch.engine.requests import Tensor


def log_normalisers(xp: Any, logits: Tensor) -> Tensor:
    """What to subtract from each row to get log-probabilities; NaN where the row holds one."""
    peak = logits.max(axis=1, keepdims=True)
    return peak[:, 0] + xp.log(xp.exp(logits - peak).sum(axis=1))


def choose(xp: Any, logits: Tensor, generations: Sequence[Generation]) -> tuple[Tensor, Tensor]:
    """Each row's next token and the model's own log-probability of it, which is NaN for broken logits."""
    rows = xp.arange(len(generations))
    adjusted = logits
    if any(generation.needs_history for generation in generations):
        adjusted = xp.stack([_adjust(xp, logits[row], one) for row, one in enumerate(generations)])
    tokens = xp.argmax(adjusted, axis=1)
    if drawn := [row for row, generation in enumerate(generations) if generation.goal.temperature > 0]:
        which = xp.array(drawn)
        tokens[which] = _draw(xp, adjusted[which], [generations[row] for row in drawn]).astype(tokens.dtype)
    if any(generation.goal.logprobs for generation in generations):
        return tokens, logits[rows, tokens] - log_normalisers(xp, logits)
    # Nobody reads these, so only their soundness is worked out: an infinite peak times 0 is NaN too.
    return tokens, xp.where(xp.isnan(logits.sum(axis=1)), float("nan"), logits.max(axis=1) * 0)


def _adjust(xp: Any, logits: Tensor, generation: Generation) -> Tensor:
    penalty = generation.goal.repetition_penalty
    if penalty != 1 and generation.tokens:
        used = np.zeros(logits.shape[0], bool)
        used[generation.tokens] = True
        logits = xp.where(xp.array(used), xp.where(logits > 0, logits / penalty, logits * penalty), logits)
    if generation.grammar:
        logits = xp.where(xp.array(generation.grammar.allowed(logits.shape[0])), logits, -float("inf"))
    return logits


def _draw(xp: Any, logits: Tensor, generations: Sequence[Generation]) -> Tensor:
    settings = [(one.goal.temperature, one.goal.top_p, one.random.random()) for one in generations]
    temperature, top_p, dice = (xp.array(column[:, None]) for column in np.array(settings, np.float32).T)
    weights = xp.exp((logits - logits.max(axis=1, keepdims=True)) / temperature)
    if any(one.goal.top_p < 1 for one in generations):
        ranked = -xp.sort(-weights, axis=1)
        sums = xp.cumsum(ranked, axis=1)
        kept = (sums < top_p * sums[:, -1:]).sum(axis=1, keepdims=True)
        weights = xp.where((weights >= xp.take_along_axis(ranked, kept, axis=1)) | (top_p >= 1), weights, 0.0)
    sums = xp.cumsum(weights, axis=1)
    return xp.argmax((sums >= dice * sums[:, -1:]) & (weights > 0), axis=1)
