"""The operations on the tuned CPU kernels. Tensors are numpy arrays of float32.

A layer with a `cache_key`, which `hub.set_cache_keys` gives it, is rounded and packed only once: later
runs map the result from the cache folder, and never read the layer's own matrix.
"""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from vlmbatch.cache import Fields, cached
from vlmbatch.engine.runner import CacheHandle, Chunk, Footprint
from vlmbatch.kernels.attention import AttentionPlan, attend, attend_within
from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.elementwise import Norm, activate, delta_rule, normalise_pixels, rotate_and_store
from vlmbatch.kernels.kernel import rows_of
from vlmbatch.kernels.matmul import Linear, pack, precise_arithmetic
from vlmbatch.kernels.target import host
from vlmbatch.kernels.weights import PackedWeights, Weights, stacked
from vlmbatch.models.ops import DeltaRule, Dense, HeadNorms, Heads, NormSpec

_RUN = 32  # slots, which fill a page with one head's keys


class TunedOps:
    xp: Any = np
    is_lazy, itemsize = False, 4
    footprint: Footprint | None = None

    def __init__(self, arithmetic: str) -> None:
        self._arithmetic, self.is_int8 = arithmetic, arithmetic == "int8"
        self.has_fine_bytes = self.is_int8 and host().int8 != "vpmaddubsw"
        self.cache_itemsize = 2 if self.is_int8 and host().converts_halves else 4

    def linear(
        self,
        *modules: Any,
        norm: NormSpec | None = None,
        activation: str | None = None,
        gated: bool = False,
        precise: bool = True,
    ) -> Linear:
        biases = [
            host_array(module.bias) if "bias" in module else np.zeros(module.weight.shape[0], np.float32)
            for module in modules
        ]
        return Linear(
            packed_weights(modules, self._arithmetic, precise, gated),
            np.concatenate(biases),
            norm=self.norm(norm) if norm else None,
            activation=activation,
            gated=gated,
        )

    def chain(self, first: Any, second: Any) -> Dense:
        return Linear.then(first, second)

    def norm(self, spec: NormSpec) -> Norm:
        weight = host_array(spec.weight).copy()
        bias = np.zeros_like(weight) if spec.bias is None else host_array(spec.bias).copy()
        return Norm(weight, bias, spec.eps, spec.centred)

    def head_norms(self, queries: NormSpec, keys: NormSpec, heads: Heads) -> tuple[Norm, Norm]:
        return self.norm(queries), self.norm(keys)

    def normalise_pixels(self, patches: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        return normalise_pixels(patches, mean, deviation)

    def fuse(self, function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        return function

    def embedding(self, module: Any) -> Callable[[np.ndarray], np.ndarray]:
        table = Weights(**_converted([module], "table", lambda: vars(weights_of(module))))

        def look_up(tokens: np.ndarray) -> np.ndarray:
            scales = None if table.scales is None else table.scales[tokens]
            return replace(table, words=table.words[tokens], scales=scales).floats()

        return look_up

    def activate(self, name: str, x: np.ndarray) -> np.ndarray:
        return activate(name, x)

    def rotate(self, qkv: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        qkv, nowhere = rows_of(qkv), np.empty((0, 0, 0), np.float32)
        rotate_and_store(qkv[:, : qkv.shape[1] // 3 * 2], cos, sin, nowhere, nowhere, np.empty(0, int))
        return qkv

    def delta_rule(self, log_rates: Any, bias: Any) -> DeltaRule:
        rates, bias = np.exp(host_array(log_rates)), host_array(bias).copy()

        def apply(queries: Any, keys: Any, values: Any, forget: Any, write: Any, memory: Any) -> Any:
            sequences, length, heads, dim = values.shape
            kept = np.exp(-rates * np.logaddexp(0, forget + bias))
            given = queries, keys, values, kept, 1 / (1 + np.exp(-write)), memory
            inputs = [np.ascontiguousarray(one, np.float32) for one in given]
            out, after = empty(*values.shape), empty(*memory.shape)
            delta_rule(host(), *keys.shape[2:], heads, dim)(sequences * heads, length, *inputs, out, after)
            return out, after

        return apply

    def attend_within(self, qkv: np.ndarray, sequences: int, heads: Heads) -> np.ndarray:
        return attend_within(qkv, sequences, heads.scale, self._arithmetic)

    def cache(self, layers: Sequence[Heads], slots: int) -> "TunedCache":
        return TunedCache(layers, slots, self.cache_itemsize)

    def tensor(self, array: Any) -> np.ndarray:
        return host_array(array)

    def copy(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.copy()

    def to_host(self, tensor: np.ndarray) -> np.ndarray:
        return tensor

    def launch(self, *tensors: np.ndarray) -> None:
        """Everything is computed already."""


class SlotPool:
    """Hands out used slots before fresh ones, so that only as much memory is touched as was ever needed.

    A sequence that generates takes a run of slots at a time, or each of its keys would be on another page.
    """

    def __init__(self, size: int) -> None:
        self._size, self._fresh = size, 0
        self._free: list[int] = []
        self._ahead: dict[CacheHandle, list[int]] = {}

    def extend(self, context: CacheHandle, count: int, run: int = 0) -> None:
        if len(ahead := self._ahead.pop(context, [])) < count:
            if self._left() < count - len(ahead):
                self._free += [slot for own in self._ahead.values() for slot in own]
                self._ahead.clear()
            if self._left() < count - len(ahead):
                self._free += ahead
                raise MemoryError("the cache of keys and values is full")
            ahead += self._take(min(max(count - len(ahead), run), self._left()))
        context.slots, self._ahead[context] = np.concatenate([context.slots, ahead[:count]]), ahead[count:]

    def rewind(self, context: CacheHandle, count: int) -> None:
        self._ahead.setdefault(context, [])[:0] = context.slots[-count:].tolist()

    def release(self, context: CacheHandle) -> None:
        self._free += context.slots[context.inherited :].tolist() + self._ahead.pop(context, [])

    def _left(self) -> int:
        return len(self._free) + self._size - self._fresh

    def _take(self, count: int) -> list[int]:
        kept = max(0, len(self._free) - count)
        taken, self._free[kept:] = sorted(self._free[kept:]), []
        fresh = range(self._fresh, self._fresh + count - len(taken))
        self._fresh = fresh.stop
        return [*taken, *fresh]


class TunedCache:
    def __init__(self, layers: Sequence[Heads], slots: int, itemsize: int) -> None:
        shapes = [(2, heads.keys, slots | 1, heads.dim) for heads in layers]
        ends = np.cumsum(np.prod(shapes, axis=1))
        # Pages of a private mapping take memory only once they are written.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        memory = mmap.mmap(-1, itemsize * int(ends[-1]), flags)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._memory = list(
            map(np.reshape, np.split(np.frombuffer(memory, f"f{itemsize}"), ends[:-1]), shapes)
        )
        self._pool = SlotPool(slots)

    def begin(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._pool.extend(chunk.context, chunk.length, _RUN if chunk.tokens is None else 0)
        self._chunks = chunks
        self._new = np.concatenate([chunk.context.slots[chunk.start :] for chunk in chunks])
        self._plans: dict[int | None, AttentionPlan] = {}

    def narrow(self, chunks: Sequence[Chunk]) -> None:
        self._chunks, self._plans = chunks, {}

    def attend(
        self, layer: int, heads: Heads, qkv: np.ndarray, cos: np.ndarray, sin: np.ndarray, norms: HeadNorms
    ) -> np.ndarray:
        qkv, (keys, values) = rows_of(qkv), self._memory[layer]
        if norms:
            for norm, part in zip(norms, np.split(qkv, [heads.queries, -heads.keys], axis=1), strict=False):
                part[:] = norm(part)
        stored = heads.keys if qkv.shape[1] > heads.queries else 0
        rotate_and_store(qkv, cos, sin, keys[:stored], values[:stored], self._new)
        self._queries = qkv[:, : heads.queries]
        return attend(self._queries, keys, values, self._plan(heads), heads.scale, heads.softcap)

    def probe(self, layer: int, token: int, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._queries[token], self._memory[layer][0][:, slots].astype(np.float32, copy=False)

    def read(self, context: CacheHandle, slots: np.ndarray) -> list[np.ndarray]:
        return [memory[:, :, slots] for memory in self._memory]

    def write(self, entries: list[np.ndarray]) -> None:
        for memory, own in zip(self._memory, entries, strict=True):
            memory[:, :, self._new] = own

    def release(self, context: CacheHandle) -> None:
        self._pool.release(context)

    def rewind(self, context: CacheHandle, count: int) -> None:
        self._pool.rewind(context, count)

    def state(self) -> list[np.ndarray]:
        return []

    def _plan(self, heads: Heads) -> AttentionPlan:
        if heads.window not in self._plans:
            chunks = self._chunks
            visible = [chunk.prompt.visible_keys(chunk.start, chunk.length, heads.window) for chunk in chunks]
            first, stop = map(np.concatenate, zip(*visible, strict=True))
            counts, slots = [chunk.length for chunk in chunks], [chunk.context.slots for chunk in chunks]
            group = heads.queries // heads.keys
            generating = sum(chunk.length for chunk in chunks if chunk.tokens is None)
            self._plans[heads.window] = AttentionPlan(
                counts, slots, first, stop, group, generating=generating
            )
        return self._plans[heads.window]


def packed_weights(
    modules: Sequence[Any], arithmetic: str, precise: bool, gated: bool = False
) -> PackedWeights:
    """Packs the matrices of linear layers side by side. `precise` ones keep 16 bits under int8."""

    def make() -> Fields:
        weights = stacked([weights_of(module) for module in modules])
        chosen = precise_arithmetic(arithmetic, weights) if precise else arithmetic
        return vars(pack(weights, chosen, gated, host()))

    return PackedWeights(**_converted(modules, (arithmetic, precise, gated, host().identity), make))


def _converted(modules: Sequence[Any], settings: object, make: Callable[[], Fields]) -> Fields:
    keys = [vars(module).get("cache_key") for module in modules]
    if not all(keys):
        return make()
    return cached("weights", (keys, settings), make)


def host_array(array: Any) -> np.ndarray:
    """Converts to numpy, with floats as float32. It shares memory where it can."""
    if isinstance(array, mx.array) and array.dtype == mx.bfloat16:
        return (np.asarray(array.view(mx.uint16)).astype(np.uint32) << 16).view(np.float32)
    array = np.asarray(array)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def weights_of(module: Any) -> Weights:
    """Returns the matrix of a linear layer or an embedding, quantised or not."""
    weight = module.weight
    if "scales" in module:
        if module.mode == "affine":
            scales, biases = host_array(module.scales), host_array(module.biases)
            return Weights.affine(np.asarray(weight), module.bits, module.group_size, scales, biases)
        # Four- and eight-bit floats, with their scales, fit in bfloat16.
        settings = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
        weight = mx.dequantize(weight, module.scales, **settings).astype(mx.bfloat16)
    weight = weight.reshape(weight.shape[0], -1)
    if weight.dtype == mx.bfloat16:
        return Weights.of("bfloat16", np.asarray(weight.view(mx.uint16)))
    if weight.dtype == mx.float16:
        return Weights.of("float16", np.asarray(weight))
    values = np.ascontiguousarray(host_array(weight))
    halves = values.view(np.uint16)
    # Many float32 checkpoints were trained in bfloat16, and lose nothing at half the size.
    return Weights.of("float32", values) if halves[:, ::2].any() else Weights.of("bfloat16", halves[:, 1::2])
