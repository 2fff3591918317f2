"""The runner for batched families: all of a step's prefill and decode tokens go through in one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.engine.runner import Chunk, Costs
from vlmbatch.models.decoder import ForwardPass, last_tokens
from vlmbatch.models.family import Family
from vlmbatch.models.groups import as_index
from vlmbatch.models.ops import Ops


@dataclass(eq=False, slots=True)
class Slots:
    """Where a sequence's tokens are in the cache. A branch shares the slots of its prefix."""

    parent: "Slots | None"
    slots: np.ndarray
    inherited: int
    states: dict[object, Any]  # of recurrent layers, never changed in place
    # After a draft, each sets a recurrent layer's state back by so many tokens.
    rewinds: list[Callable[[int], None]] = field(default_factory=list)


class PackedRunner:
    can_rewind = True

    def __init__(self, family: Family, model: nn.Module, ops: Ops) -> None:
        self._ops, self.xp, self.is_lazy = ops, ops.xp, ops.is_lazy
        self._tower, self._decoder = family.tower(model, ops), family.decoder(model, ops)
        self.text, self.stop_tokens = family.vocabulary.answer, family.vocabulary.stop_tokens
        self.launch, self.to_host, self.from_host = ops.launch, ops.to_host, ops.tensor
        decoder = self._decoder
        self._attending = [layer.mixer.heads for layer in decoder.layers if layer.mixer.heads]
        cached = sum(2 * heads.keys * heads.dim for heads in self._attending) * ops.cache_itemsize
        self.costs = Costs(
            cached_token=cached,
            # A GPU keeps a layer's activations until the commands that follow it have finished.
            step_token=(8 * decoder.width + 3 * decoder.widest) * ops.itemsize * (2 if ops.is_lazy else 1),
            tile=family.tile_bytes * ops.itemsize // 4,
            logits_row=16 * decoder.vocabulary,
            # A step makes the new states before the old ones go.
            sequence=2 * sum(layer.mixer.state_bytes for layer in decoder.layers),
            footprint=ops.footprint,
        )

    def encode(self, visuals: Sequence[Visual]) -> list[Features]:
        features = self._tower(visuals)
        self._ops.launch(*(tensor for one in features for tensor in one.values()))
        return features

    def fork(self, parent: Slots | None) -> Slots:
        if parent is None:
            return Slots(None, np.zeros(0, int), 0, {})
        return Slots(parent, parent.slots, len(parent.slots), dict(parent.states))

    def release(self, context: Slots) -> None:
        self._cache.release(context)

    def rewind(self, context: Slots, count: int) -> None:
        rewinds, context.rewinds = context.rewinds, []
        if count:
            self._cache.rewind(context, count)
            context.slots = context.slots[:-count]
            while rewinds:
                rewinds.pop()(count)

    def copy(self, context: Slots, start: int, stop: int) -> tuple[list[Tensor], dict[object, Any]]:
        self._ops.launch(*(entries := self._cache.read(context, context.slots[start:stop])))
        return entries, dict(context.states)

    def restore(self, chunk: Chunk, copied: tuple[list[Tensor], dict[object, Any]]) -> None:
        self._cache.begin([chunk])
        self._cache.write(copied[0])
        chunk.context.states = dict(copied[1])

    def reset(self, cached_tokens: int) -> None:
        self._cache = self._ops.cache(self._attending, cached_tokens)

    def forward(self, chunks: Sequence[Chunk], generated: Tensor | None) -> Tensor:
        ops, xp = self._ops, self.xp
        self._cache.begin(chunks)
        given = [xp.array(chunk.tokens) for chunk in chunks if chunk.tokens is not None]
        tokens = xp.concatenate(given if generated is None else [generated, *given])
        x = self._decoder.embed(tokens)
        rows, pieces = _media_tokens(chunks)
        places = as_index(xp, rows) if pieces else None
        if pieces:
            x[places] = xp.concatenate([features["tokens"][part] for features, part in pieces])
        step = ForwardPass(ops, self._cache, chunks, _positions(chunks))
        answers = len(generated) if generated is not None and self._decoder.rounds_answers else 0
        step.rounded = np.concatenate([np.arange(answers), rows])
        step.layer_inputs = self._decoder.layer_inputs(tokens, x)
        for number, layer in enumerate(self._decoder.layers):
            if number == self._decoder.first_shared and not len(x := step.narrow(x)):
                break
            x = layer(x, step)
            # Some towers feed the first few layers too.
            if pieces and (name := f"after {number}") in pieces[0][0]:
                x[places] += xp.concatenate([features[name][part] for features, part in pieces])
        wanted = last_tokens(step.chunks, [chunk.outputs for chunk in step.chunks])
        hidden = self._decoder.norm(x[xp.array(wanted)]) if len(wanted) else x[:0]
        ops.launch(hidden, *self._cache.state(), *step.states)
        step.finish()
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden)


def _media_tokens(chunks: Sequence[Chunk]) -> tuple[np.ndarray, list[tuple[Features, slice]]]:
    """Gives the step's tokens that stand for media, and the parts of the visuals' features that fill them."""
    rows, pieces, first = [np.zeros(0, int)], [], 0
    for chunk in chunks:
        if chunk.tokens is not None:
            for visual, places in zip(chunk.prompt.visuals, chunk.prompt.places, strict=True):
                start, stop = np.searchsorted(places, [chunk.start, chunk.start + chunk.length]).tolist()
                if start < stop and visual.features:
                    rows.append(places[start:stop] + (first - chunk.start))
                    pieces.append((visual.features, slice(start, stop)))
        first += chunk.length
    return np.concatenate(rows), pieces


def _positions(chunks: Sequence[Chunk]) -> np.ndarray:
    """Gives positions [axis, token]. After its prompt, a sequence counts on from its largest."""
    parts = []
    for chunk in chunks:
        given, indices = chunk.prompt.positions, np.arange(chunk.start, chunk.start + chunk.length)[None]
        if given is None:
            parts.append(indices)
        elif chunk.start < given.shape[1]:
            parts.append(given[:, indices[0]])
        else:
            parts.append(indices + (given.max() + 1 - given.shape[1]))
    axes = max(len(part) for part in parts)
    return np.concatenate([part if len(part) == axes else part.repeat(axes, 0) for part in parts], axis=1)
