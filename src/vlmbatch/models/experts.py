"""Mixtures of experts: each token passes through the few gated perceptrons that a router picks for it."""

import copy
import functools
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Tensor
from vlmbatch.models.decoder import ForwardPass, Layer, Mixer
from vlmbatch.models.ops import NormSpec, Ops, softmax

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_PLAIN_EXPERTS = ("SwitchGLU", "SwitchLinear", "QuantizedSwitchLinear")


class Experts:
    def __init__(
        self, module: nn.Module, ops: Ops, chosen: int, activation: str, scales: Tensor | None = None
    ) -> None:
        """`module` is mlx-vlm's SwitchGLU. Each token has `chosen` experts, whose results have `scales`."""
        self._ops, self._chosen, self._scales = ops, chosen, scales
        # MLX gathers the experts' matrices on the device, so the host never waits for the router.
        self._run = module if ops.is_lazy else _expert_by_expert(module, ops, activation)
        if ops.is_lazy and mx.default_device() == mx.cpu:
            module.set_dtype(mx.float32)  # the only type that MLX's CPU backend gathers

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        """`scores` are the router's logits: [token, expert]."""
        xp = self._ops.xp
        chosen = xp.argpartition(scores, -self._chosen, axis=1)[:, -self._chosen :]
        weights = softmax(xp, xp.take_along_axis(scores, chosen, axis=1).astype(xp.float32))
        if self._scales is not None:
            weights = weights * self._scales[chosen]
        return (weights.astype(x.dtype)[:, None] @ self._run(x, chosen))[:, 0].astype(x.dtype)


class ExpertLayer(Layer):
    """Qwen's layer of experts. In Qwen3.5, every token passes through one shared expert too."""

    def __init__(self, module: nn.Module, ops: Ops, mixer: Mixer) -> None:
        mlp, self.mixer = module.mlp, mixer
        self._norm = ops.norm(NormSpec.of(module.post_attention_layernorm))
        self._router, self._experts = ops.linear(mlp.gate), Experts(mlp.switch_mlp, ops, mlp.top_k, "silu")
        self._shared = _shared_expert(mlp, ops) if "shared_expert" in mlp else None

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        x = self.mixer(x, step, x)
        normed = self._norm(x)
        x = x + self._experts(normed, self._router(normed))
        return self._shared(normed, x) if self._shared else x


def has_plain_experts(model: nn.Module) -> bool:
    """Tells whether all experts are in memory as matrices, plain or in one of MLX's quantised forms."""
    kinds = {type(module).__name__ for module in model.modules()}
    return all(kind in _PLAIN_EXPERTS for kind in kinds if "Switch" in kind)


def part_of(module: nn.Module, index: int | slice | Tensor) -> nn.Module:
    """Gives a layer whose arrays are cut along their first axis: one expert, or some of the outputs."""
    part = copy.copy(module)
    part.update({name: array[index] for name, array in module.parameters().items()})
    vars(part).pop("cache_key", None)  # which stands for the whole matrix
    return part


def _expert_by_expert(
    module: nn.Module, ops: Ops, activation: str
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Gives a function from tokens and their experts' numbers to the results [token, choice, width]."""
    perceptrons = []
    for number in range(module.down_proj.weight.shape[0]):
        gate, up, down = (part_of(module[name], number) for name in _PROJECTIONS)
        perceptrons.append((ops.linear(gate, up, activation=activation, gated=True), ops.linear(down)))

    def run(x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        results = np.empty((*chosen.shape, x.shape[1]), x.dtype)
        for number in np.unique(chosen):
            (up, down), (tokens, choices) = perceptrons[number], np.nonzero(chosen == number)
            results[tokens, choices] = down(up(x[tokens]))
        return results

    return run


def _shared_expert(mlp: nn.Module, ops: Ops) -> Callable[[Tensor, Tensor], Tensor]:
    own, gate = mlp.shared_expert, ops.linear(mlp.shared_expert_gate)
    up = ops.linear(own.gate_proj, own.up_proj, activation="silu", gated=True)
    down = ops.linear(own.down_proj)
    add = ops.fuse(functools.partial(_add_gated, ops))
    return lambda x, residual: add(residual, down(up(x)), gate(x))


def _add_gated(ops: Ops, residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    return residual + x * (0.5 + 0.5 * ops.xp.tanh(0.5 * gate))  # a sigmoid that cannot overflow
