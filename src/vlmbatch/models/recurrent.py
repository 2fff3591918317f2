"""The gated delta network: a mixer whose memory of a sequence is a state of fixed size."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Tensor
from vlmbatch.engine.runner import Chunk
from vlmbatch.models.decoder import ForwardPass
from vlmbatch.models.ops import Heads, NormSpec, Ops


@dataclass(frozen=True, eq=False)
class _States:
    """Those of some sequences, which each know their row. Branches share them, so they never change."""

    recent: Tensor  # the convolution's last inputs: [sequence, token, channel]
    memory: Tensor  # float32: [sequence, head, key dim * value dim]


class DeltaNet:
    heads: Heads | None = None

    def __init__(self, layer: nn.Module, ops: Ops) -> None:
        own, xp = layer.linear_attn, ops.xp
        self._ops, self._key_heads, self._value_heads = ops, own.num_k_heads, own.num_v_heads
        self._key_width, self._channels, dim = own.key_dim, own.conv_dim, own.head_k_dim
        parts = own.in_proj_qkv, own.in_proj_z, own.in_proj_a, own.in_proj_b
        self._in = ops.linear(*parts, norm=NormSpec.of(layer.input_layernorm))
        self._taps = [xp.array(tap) for tap in ops.tensor(own.conv1d.weight)[:, :, 0].T]
        # Keys have length one, and queries the scale of attention: RMS norms with even weights do that.
        self._query_norm, self._key_norm = (
            ops.norm(NormSpec(np.full(dim, weight, np.float32), None, 1e-6 / dim, False))
            for weight in (1 / dim, dim**-0.5)
        )
        self._convolve = ops.fuse(functools.partial(_convolved, ops))
        self._gate = ops.fuse(lambda x, gate: x * ops.activate("silu", gate))
        self._rule = ops.delta_rule(own.A_log, own.dt_bias)
        self._norm, self._out = ops.norm(NormSpec.of(own.norm)), ops.linear(own.out_proj)
        self._blank = _States(
            ops.tensor(np.zeros((1, len(self._taps) - 1, self._channels), np.float32)),
            xp.zeros((1, own.num_v_heads, dim * own.head_v_dim), xp.float32),
        )
        self.state_bytes: int = self._blank.recent.nbytes + self._blank.memory.nbytes

    def __call__(self, x: Tensor, step: ForwardPass, residual: Tensor | None) -> Tensor:
        projected = self._in(x)
        mixed = step.groups.map(
            lambda rows, own: self._advance(rows, [step.chunks[n] for n in own], step), projected
        )
        gate = projected[:, self._channels : -2 * self._value_heads]
        return self._out(self._gate(self._norm(mixed).reshape(gate.shape), gate), residual)

    def _advance(self, rows: Tensor, chunks: list[Chunk], step: ForwardPass) -> Tensor:
        """Maps the projections of equally long chunks to [token, head, dim]."""
        rows, before = rows.reshape(len(chunks), chunks[0].length, -1), self._recall(chunks)
        for own, chunk in enumerate(chunks):
            if chunk.tokens is None and chunk.length > 1:
                states = chunk.context.states
                chunk.context.rewinds.append(functools.partial(self._rewind, states, states[self], rows, own))
        mixed, after = self._mix(rows, before)
        self._keep(after, chunks, step)
        return mixed.reshape(len(chunks) * chunks[0].length, self._value_heads, -1)

    def _rewind(
        self, states: dict[object, Any], before: tuple[_States, int], rows: Tensor, row: int, count: int
    ) -> None:
        """A state cannot forget, so the one from before the draft takes in the right tokens again."""
        states[self] = self._mix(rows[row : row + 1, :-count], self._copy(before[0], [before[1]]))[1], 0

    def _mix(self, rows: Tensor, before: _States) -> tuple[Tensor, _States]:
        xp, (count, length, _), heads, width = self._ops.xp, rows.shape, self._value_heads, self._key_width
        inputs = xp.concatenate([before.recent, rows[..., : self._channels]], axis=1)
        qkv = self._convolve([inputs[:, at : at + length] for at in range(len(self._taps))], self._taps)
        mixed, memory = self._rule(
            self._query_norm(qkv[..., :width].reshape(count, length, self._key_heads, -1)),
            self._key_norm(qkv[..., width : 2 * width].reshape(count, length, self._key_heads, -1)),
            qkv[..., 2 * width :].reshape(count, length, heads, -1),
            rows[..., -2 * heads : -heads],
            rows[..., -heads:],
            before.memory,
        )
        return mixed, _States(inputs[:, length:], memory)

    def _recall(self, chunks: list[Chunk]) -> _States:
        """While the same sequences go on generating, this copies nothing."""
        xp, parts = self._ops.xp, []
        places = (chunk.context.states.get(self, (self._blank, 0)) for chunk in chunks)
        for states, run in itertools.groupby(places, key=lambda place: place[0]):
            rows = [row for _, row in run]
            parts.append(states if rows == list(range(len(states.memory))) else self._copy(states, rows))
        if len(parts) == 1:
            return parts[0]
        return _States(
            xp.concatenate([one.recent for one in parts]), xp.concatenate([one.memory for one in parts])
        )

    def _keep(self, states: _States, chunks: list[Chunk], step: ForwardPass) -> None:
        if chunks[0].tokens is None:
            step.states += [states.recent, states.memory]
            for row, chunk in enumerate(chunks):
                chunk.context.states[self] = states, row
        elif chunks[0].start < len(chunks[0].prompt.tokens):  # nothing follows a scored answer
            # A prefix may outlive its neighbours by far, and must not hold on to their states.
            for row, chunk in enumerate(chunks):
                own = self._copy(states, [row])
                step.states += [own.recent, own.memory]
                chunk.context.states[self] = own, 0

    def _copy(self, states: _States, rows: list[int]) -> _States:
        index = self._ops.xp.array(rows)
        return _States(states.recent[index], states.memory[index])


def _convolved(ops: Ops, inputs: list[Tensor], taps: list[Tensor]) -> Tensor:
    terms = [one * tap for one, tap in zip(inputs, taps, strict=True)]
    return ops.activate("silu", sum(terms[1:], terms[0]))
