"""The gated delta rule as a CPU kernel. The columns of a head's memory are independent, so they are lanes."""

import numpy as np

from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.kernel import KernelCode, kernel
from vlmbatch.kernels.language import F32, Variable
from vlmbatch.kernels.target import host


class TunedDeltaRule:
    def __init__(self, log_rates: np.ndarray, bias: np.ndarray) -> None:
        self._rates, self._bias = np.exp(log_rates), bias.copy()

    def __call__(
        self,
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        forget: np.ndarray,
        write: np.ndarray,
        memory: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        sequences, length, heads, dim = values.shape
        kept = np.exp(-self._rates * np.logaddexp(0, forget + self._bias))
        inputs = queries, keys, values, kept, 1 / (1 + np.exp(-write)), memory
        out, after = empty(*values.shape), empty(*memory.shape)
        run = _delta_rule(host(), *keys.shape[2:], heads, dim)
        run(sequences * heads, length, *(np.ascontiguousarray(one, np.float32) for one in inputs), out, after)
        return out, after


@kernel
def _delta_rule(code: KernelCode, key_heads: int, key_dim: int, heads: int, dim: int) -> None:
    """A task is one head of one sequence, whose memory is [key dim, value dim]."""
    length = code.integer()
    queries, keys, values, kept, written, before, out, after = (code.pointer() for _ in range(8))
    first, head, start = code.task // heads * length, code.task % heads, code.task * (key_dim * dim)
    memory = code.stack(F32, key_dim * code.lanes)
    for column, mask in code.chunks(dim):
        with code.loop(0, key_dim) as row:
            memory.store(row * code.lanes, before.load(start + row * dim + column, mask))
        with code.loop(first, first + length) as token:
            at, key_at = token * heads + head, (token * key_heads + head // (heads // key_heads)) * key_dim
            recalled, answer, keep = Variable(code.vector(0.0)), Variable(code.vector(0.0)), kept[at]
            with code.loop(0, key_dim) as row:
                recalled.set(code.fma(memory.load(row * code.lanes), keys[key_at + row], recalled.get()))
            change = (values.load(at * dim + column, mask) - recalled.get() * keep) * written[at]
            with code.loop(0, key_dim) as row:
                cell = code.fma(change, keys[key_at + row], memory.load(row * code.lanes) * keep)
                memory.store(row * code.lanes, cell)
                answer.set(code.fma(cell, queries[key_at + row], answer.get()))
            out.store(at * dim + column, answer.get(), mask)
        with code.loop(0, key_dim) as row:
            after.store(start + row * dim + column, memory.load(row * code.lanes), mask)
