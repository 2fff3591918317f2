"""The towers of Gemma 4: images of any shape, pooled in squares of patches, and sound."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import consumed
from vlmbatch.models.experts import part_of
from vlmbatch.models.groups import Groups, end_to_end
from vlmbatch.models.ops import Heads, NormSpec, Ops
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.towers.siglip import Normaliser, features_of

_CENTRED = SimpleNamespace(image_mean=[0.5] * 3, image_std=[0.5] * 3)
_Transform = Callable[[Tensor], Tensor]


class Gemma4Tower:
    def __init__(self, model: nn.Module, ops: Ops) -> None:
        module = model.vision_tower
        config, embedder = module.config, module.patch_embedder
        self._ops, self._patch, self._pool = ops, config.patch_size, config.pooling_kernel_size
        self._heads = Heads(config.num_attention_heads, config.num_attention_heads, config.head_dim, 1.0)
        self._rotary = Rotary.of_patches(config.head_dim, config.rope_parameters, (1, 0))
        self._normalise = Normaliser(ops, _CENTRED, self._patch**2)
        self._embed = ops.linear(embedder.input_proj)
        self._columns, self._rows = ops.tensor(embedder.position_embedding_table)
        self._layers = [_TowerLayer(layer, ops, self._heads) for layer in consumed(module.encoder.layers)]
        self._standard = [ops.tensor(module[name]) for name in ("std_bias", "std_scale") if name in module]
        self._eps, self._project = config.rms_norm_eps, ops.linear(model.embed_vision.embedding_projection)

    def __call__(self, visuals: Sequence[Visual]) -> list[Features]:
        ops, xp = self._ops, self._ops.xp
        grids = [(visual.grid[0] * self._pool, visual.grid[1] * self._pool) for visual in visuals]
        patches = np.concatenate([self._cut(visual.pixels["image"]) for visual in visuals if visual.pixels])
        places = np.concatenate([np.indices(grid).reshape(2, -1) for grid in grids], axis=1)
        rows, columns = xp.array(places)
        x = self._embed(self._normalise(patches), self._rows[rows] + self._columns[columns])
        images = end_to_end([height * width for height, width in grids])
        turns = self._rotary.turns(places, ops)
        attend = functools.partial(Groups(xp, images).attend, ops, self._heads, turns)
        for layer in self._layers:
            x = layer(x, attend)
        seen = [
            x[int(own[0]) : int(own[-1]) + 1].reshape(*grid, -1)
            for own, grid in zip(images, grids, strict=True)
        ]
        return [
            features_of(visual, own, {"tokens": self._tokens(own)}, ops, pools_tokens=True)
            for visual, own in zip(visuals, seen, strict=True)
        ]

    def _cut(self, image: np.ndarray) -> np.ndarray:
        patches = image.reshape(len(image) // self._patch, self._patch, -1, 3 * self._patch).swapaxes(1, 2)
        return patches.reshape(-1, 3 * self._patch**2)

    def _tokens(self, patches: Tensor) -> Tensor:
        """Pools and normalises in float32, as the values between the two would overflow float16."""
        xp, pool, (_, columns, width) = self._ops.xp, self._pool, patches.shape
        squares = patches.astype(xp.float32).reshape(-1, pool, columns // pool, pool, width)
        x = squares.mean(axis=(1, 3)).reshape(-1, width) * width**0.5
        if self._standard:
            x = (x - self._standard[0]) * self._standard[1]
        return self._project(self._ops.tensor(x / xp.sqrt((x * x).mean(axis=1, keepdims=True) + self._eps)))


class _TowerLayer:
    def __init__(self, module: nn.Module, ops: Ops, heads: Heads) -> None:
        own, mlp, self._dim = module.self_attn, module.mlp, heads.dim
        # Each half of a head turns by halves of its own. Swapping the middle quarters makes it one rotation.
        order = (
            mx.arange(heads.queries * heads.dim).reshape(-1, 2, 2, heads.dim // 4).swapaxes(1, 2).flatten()
        )
        for layer, norm in ((own.q_proj, own.q_norm), (own.k_proj, own.k_norm)):
            layer.linear, norm.weight = part_of(layer.linear, order), norm.weight[order[: heads.dim]]
        self._qkv = _clipped(
            ops, own.q_proj, own.k_proj, own.v_proj, norm=NormSpec.of(module.input_layernorm)
        )
        self._head_norms, self._out = head_norms(own, ops, heads), _clipped(ops, own.o_proj)
        self._up = _gated(ops, mlp.gate_proj, mlp.up_proj, NormSpec.of(module.pre_feedforward_layernorm))
        self._down = _clipped(ops, mlp.down_proj)
        self._after_attention = ops.norm(NormSpec.of(module.post_attention_layernorm))
        self._after_perceptron = ops.norm(NormSpec.of(module.post_feedforward_layernorm))

    def __call__(self, x: Tensor, attend: _Transform) -> Tensor:
        qkv = self._head_norms(self._qkv(x).reshape(x.shape[0], -1, self._dim))
        x = x + self._after_attention(self._out(attend(qkv)))
        return x + self._after_perceptron(self._down(self._up(x)))


def head_norms(attention: nn.Module, ops: Ops, heads: Heads) -> _Transform:
    """Gives the norms of all heads of [token, head, dim]. Those of the values have no weights."""
    ones = mx.ones(heads.dim)
    normalise = ops.norm(NormSpec(ones, None, attention.q_norm.eps, False))
    rows = [attention.q_norm.weight] * heads.queries + [attention.k_norm.weight] * heads.keys
    weights = ops.tensor(mx.stack(rows + [ones] * heads.keys))
    return lambda qkv: normalise(qkv) * weights


def _clipped(ops: Ops, *modules: nn.Module, norm: NormSpec | None = None) -> _Transform:
    """Joins linear layers that, in the smaller models, hold their inputs and outputs within bounds."""
    if "input_min" not in modules[0]:
        return ops.linear(*(module.linear for module in modules), norm=norm, precise=False)
    xp, normalise, parts = ops.xp, ops.norm(norm) if norm else None, []
    for bounds, alike in itertools.groupby(modules, lambda one: (one.input_min.item(), one.input_max.item())):
        layer = ops.linear(*(module.linear for module in alike), precise=False)
        parts.append((layer, [ops.tensor(mx.array([bound])) for bound in bounds]))
    least, most = (
        ops.tensor(mx.concatenate([mx.full(len(one.linear.weight), one[name]) for one in modules]))
        for name in ("output_min", "output_max")
    )
    clip = ops.fuse(xp.clip)

    def apply(x: Tensor) -> Tensor:
        x = normalise(x) if normalise else x
        results = [layer(clip(x, *bounds)) for layer, bounds in parts]
        return clip(xp.concatenate(results, axis=1) if len(results) > 1 else results[0], least, most)

    return apply


def _gated(ops: Ops, gate: nn.Module, up: nn.Module, norm: NormSpec) -> _Transform:
    if "input_min" not in gate:
        return ops.linear(
            gate.linear, up.linear, norm=norm, activation="gelu_tanh", gated=True, precise=False
        )
    both, combine = _clipped(ops, gate, up, norm=norm), ops.fuse(functools.partial(_gelu_gated, ops))
    return lambda x: combine(*ops.xp.split(both(x), 2, axis=1))


def _gelu_gated(ops: Ops, gate: Tensor, x: Tensor) -> Tensor:
    return ops.activate("gelu_tanh", gate) * x


class AudioTower:
    """Runs mlx-vlm's own audio encoder, on one sound at a time."""

    def __init__(self, model: nn.Module, ops: Ops, folder: Path | None) -> None:
        self._ops, self._parts = ops, nn.Module()
        self._parts.audio_tower, self._parts.embed_audio = model.audio_tower, model.embed_audio
        self._kernels: Callable[[], AbstractContextManager[None]] = nullcontext
        if not ops.is_lazy:
            from vlmbatch.models.general.routing import route

            self._kernels = route(Checkpoint(self._parts, None, folder), "float32")

    def __call__(self, visual: Visual) -> Features:
        assert visual.pixels is not None
        frames, is_padding = (mx.array(visual.pixels[name][None]) for name in ("frames", "is_padding"))
        with self._kernels():
            encoded, _ = self._parts.audio_tower(frames, is_padding)
            tokens = self._ops.tensor(self._parts.embed_audio(encoded)[0, : visual.tokens])
        return features_of(visual, tokens, {"tokens": tokens}, self._ops, pools_tokens=True)
