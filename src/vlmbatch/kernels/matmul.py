"""A linear layer in one pass: norm, matmul, bias, activation, gate and residual."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from vlmbatch.kernels.arithmetic import arithmetic_for
from vlmbatch.kernels.buffers import address, empty
from vlmbatch.kernels.elementwise import Norm
from vlmbatch.kernels.kernel import Kernel, rows_of, stride
from vlmbatch.kernels.matmul_code import STRIP, LinearSpec, linear_kernel
from vlmbatch.kernels.target import Target, host
from vlmbatch.kernels.threads import SCRATCH_BYTES, pool
from vlmbatch.kernels.weights import PackedWeights, Weights

_MOST_ROWS = 132  # in a task
_MOST_SUMS = 3072  # under int8, which adds to them so often that they must stay in the first-level cache
_TASKS_PER_THREAD = 128
_launches = itertools.count(1 << 24, 1 << 24)  # plus a block's number, it names the rows that are packed
_Rows = tuple[np.ndarray, int]  # memory and its stride: between rows, or for packed rows, between blocks


class Linear:
    """Computes `activation(norm(x) @ weights.T + bias)`. If gated, its first half gates its second."""

    def __init__(
        self,
        weights: Weights | PackedWeights,
        bias: np.ndarray | None = None,
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
        arithmetic: str = "float32",
        target: Target | None = None,
    ) -> None:
        target = target or host()
        if isinstance(weights, Weights):
            weights = pack(weights, arithmetic, gated, target)
        self.inputs, self.outputs = weights.inputs, weights.outputs
        self._panels = len(weights.words)
        order, per_panel = _output_order(self.outputs, gated, target), target.panel // (1 + gated)
        bias = np.zeros(len(order), np.float32) if bias is None else bias.astype(np.float32)[order]
        affine = (norm.weight, norm.bias) if norm else (None, None)
        self._arrays = *affine, weights.words, weights.scales, weights.factors, bias
        self._addresses = [0 if array is None else address(array) for array in self._arrays]
        # An odd number of cache lines in a row spreads a column over all the cache's sets.
        self._stride = (-(-self._panels * per_panel // 16) | 1) * 16
        self._most_rows = min(_MOST_ROWS, SCRATCH_BYTES // (5 * self.inputs + 1024) - STRIP)
        if weights.arithmetic == "int8":
            self._most_rows = min(self._most_rows, _MOST_SUMS // target.panel)
        settings = (norm.centred, norm.eps) if norm else None
        self._target = target
        self._spec = LinearSpec(
            weights.arithmetic, weights.form, weights.group, self.inputs, settings, activation, gated
        )
        self.kernel, self._adding_kernel = self._kernels()

    def __call__(self, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
        rows = self._checked(x)
        return self._apply((self.kernel, self._adding_kernel), rows, len(x), residual)

    def then(self, after: "Linear") -> Callable[..., np.ndarray]:
        """Gives `after(self(x), residual)`, bit for bit.

        Under int8 this layer rounds and packs its outputs for the next while they are in the processor's
        cache, so that only a quarter of the bytes go to memory and back.
        """
        block = arithmetic_for("int8", self._target, self.outputs).block
        is_int8 = self._spec.arithmetic == after._spec.arithmetic == "int8"
        if not is_int8 or after._spec.norm or self.outputs != after.inputs or self.outputs % block:
            return lambda x, residual=None: after(self(x), residual)
        packing, kernels = self._kernels(packed_outputs=self.outputs)[0], after._kernels(takes_packed=True)
        together = block * self._panels // self.outputs  # panels that make a block

        def apply(x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
            height = len(x) + -len(x) % STRIP
            packed = empty(height * (self.outputs // 4 + self.outputs // block))
            packed[height * self.outputs // 4 :] = 0  # a short strip reads the scales of rows past the end
            self._launch(packing, self._checked(x), len(x), None, (packed, height), together)
            return after._apply(kernels, (packed, height), len(x), residual)

        return apply

    def _kernels(self, **changes: Any) -> tuple[Kernel, Kernel]:
        """Gives the kernel without a residual, and the one with."""
        spec = replace(self._spec, **changes)
        return linear_kernel(self._target, spec, False), linear_kernel(self._target, spec, True)

    def _checked(self, x: np.ndarray) -> _Rows:
        if x.shape[1] != self.inputs:
            raise ValueError(f"a layer from {self.inputs} to {self.outputs} values was given {x.shape}")
        x = rows_of(x)
        return x, stride(x)

    def _apply(
        self, kernels: tuple[Kernel, Kernel], x: _Rows, rows: int, residual: np.ndarray | None
    ) -> np.ndarray:
        if residual is not None and residual.shape != (rows, self.outputs):
            raise ValueError(f"a residual of {residual.shape} does not fit {rows} rows of {self.outputs}")
        out = empty(rows, self._stride)[:, : self.outputs]
        self._launch(kernels[residual is not None], x, rows, residual, (out, self._stride))
        return out

    def _launch(
        self, run: Kernel, x: _Rows, rows: int, residual: np.ndarray | None, out: _Rows, together: int = 1
    ) -> None:
        """A task takes a multiple of `together` panels."""
        if rows:
            tasks, shape = _tasks(rows, self._most_rows, self._panels, together)
            residual = None if residual is None else rows_of(residual)
            outputs = residual, 0 if residual is None else stride(residual), *out, self.outputs
            run(tasks, *x, rows, *shape, *self._addresses, *outputs, next(_launches))


@functools.lru_cache(maxsize=256)
def _tasks(rows: int, most_rows: int, panels: int, together: int) -> tuple[int, tuple[int, ...]]:
    """Gives the number of tasks, and the kernel's arguments that say what each one takes."""
    blocks = -(-rows // most_rows)
    height = -(-rows // (blocks * STRIP)) * STRIP
    blocks = -(-rows // height)
    # Small tasks let the threads end together. A block's mostly go to one thread, which packs it once.
    width = -(-panels // (together * -(-_TASKS_PER_THREAD * pool().size // blocks))) * together
    return blocks * -(-panels // width), (height, panels, width)


def pack(weights: Weights, arithmetic: str, gated: bool, target: Target) -> PackedWeights:
    precision = arithmetic_for(arithmetic, target, weights.inputs)
    weights = precision.prepare(weights, target)
    outputs = len(weights.words) // (1 + gated)
    order = _output_order(outputs, gated, target)
    words, scales = weights.panels(order, target.panel, precision.block)
    factors = np.ones(len(order), np.float32) if weights.factors is None else weights.factors[order]
    return PackedWeights(
        arithmetic, weights.form, weights.group, weights.inputs, outputs, words, scales, factors
    )


def _output_order(outputs: int, gated: bool, target: Target) -> np.ndarray:
    """Lists the matrix's row for each column of each panel. A gate shares a panel with what it gates."""
    per_panel = target.panel // (1 + gated)
    order = np.arange(-(-outputs // per_panel) * per_panel).clip(max=outputs - 1).reshape(-1, per_panel)
    return (np.hstack([order, order + outputs]) if gated else order).ravel()


@functools.cache
def is_fast(arithmetic: str) -> bool:
    """Says whether the processor has instructions for a precision, and they give the right sums."""
    if arithmetic == "float32":
        return True
    if not getattr(host(), arithmetic, None):
        return False
    x, weights = np.random.default_rng(0).standard_normal((2, 7, 128), np.float32)
    found = Linear(Weights.of("float32", weights), arithmetic=arithmetic)(x)
    return bool(np.abs(found - np.einsum("ik,jk->ij", x, weights)).max() < 1.0)


def precise_arithmetic(arithmetic: str, weights: Weights) -> str:
    """Chooses the precision of a layer that int8 would harm. Quantised weights keep their size."""
    if arithmetic != "int8":
        return arithmetic
    return "int16" if weights.scales is None and is_fast("int16") else "float32"
