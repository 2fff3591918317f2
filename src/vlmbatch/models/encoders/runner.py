"""Runs the two towers and their heads on the engine's operations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from PIL import Image

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.engine.runner import Costs
from vlmbatch.models.encoders.files import EncoderFiles
from vlmbatch.models.encoders.preprocessing import CLASSES, TILE_TOKENS, Detector
from vlmbatch.models.ops import Heads, NormSpec, Ops, softmax
from vlmbatch.models.towers.siglip import ACTIVATIONS, Siglip, as_linear, encoder_layers

ReadModule = Callable[[str], nn.Module]
Head = Callable[[Tensor], Features]  # from [image, token, width] to features that are [image, ...]


class EncoderRunner:
    """A runner that only encodes. Texts come to it as visuals, so they are batched and cached like images."""

    stop_tokens: frozenset[int] = frozenset()
    can_rewind = False

    def __init__(self, files: EncoderFiles, ops: Ops, dtype: mx.Dtype | None) -> None:
        """The weights are cast to `dtype`, unless it is None."""
        self._files, self._ops, self.xp, self.is_lazy = files, ops, ops.xp, ops.is_lazy
        self.launch, self.to_host, self.from_host = ops.launch, ops.to_host, ops.xp.array
        self._read, config = functools.partial(files.module, dtype=dtype), files.vision
        colours = SimpleNamespace(**files.image_processor)
        self._vision = Siglip(
            self._read("vision_model"), ops, config, colours, ACTIVATIONS[config.hidden_act]
        )
        if CLASSES[files.model_type] is Detector:
            self._head = _detection_head(self._read, ops, config.image_size // config.patch_size)
        elif files.is_siglip:
            self._head = _attention_head(self._read("vision_model.head"), ops, files)
        else:
            project = ops.linear(self._read("visual_projection"))
            self._head = lambda tokens: {"pooled": _unit(project(tokens[:, 0]), ops)}
        tokens = max(TILE_TOKENS, (config.image_size // config.patch_size) ** 2)
        tile_bytes = tokens * (8 * config.hidden_size + config.intermediate_size) * ops.itemsize
        self.costs = Costs(cached_token=1, step_token=1, tile=tile_bytes, logits_row=1)
        self._positions = functools.lru_cache(maxsize=32)(self._resized_positions)

    def encode(self, visuals: Sequence[Visual]) -> list[Features]:
        """Inputs of one shape go through their tower together, so nothing is padded."""
        groups: dict[tuple[int, ...], dict[Visual, np.ndarray]] = {}
        for visual in visuals:
            (array,) = (visual.pixels or {}).values()
            groups.setdefault(array.shape, {})[visual] = array
        found: dict[Visual, Features] = {}
        for shape, group in groups.items():
            arrays = list(group.values())
            if len(shape) == 1:
                features = {"pooled": self._text_tower(np.stack(arrays))}
            else:
                is_resizable = self._files.model_type == "siglip2"
                positions = self._positions(*next(iter(group)).grid) if is_resizable else None
                features = self._head(self._vision.tokens(arrays, positions))
            for index, visual in enumerate(group):
                found[visual] = {name: self._ops.copy(batch[index]) for name, batch in features.items()}
        self.launch(*itertools.chain.from_iterable(features.values() for features in found.values()))
        return [found[visual] for visual in visuals]

    def reset(self, cached_tokens: int) -> None:
        """Drops what was built during a step, as a fault of the device may have spoilt it."""
        vars(self).pop("_text_tower", None)
        self._positions.cache_clear()

    def _no_decoder(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("it has no decoder")

    text = fork = release = rewind = copy = restore = forward = logits = _no_decoder

    @functools.cached_property
    def _text_tower(self) -> _TextTower:
        """It is built for the first text, as many runs have none, or find theirs in the cache."""
        return _TextTower(self._files, self._read, self._ops)

    def _resized_positions(self, rows: int, columns: int) -> Tensor:
        """NaFlex stretches its square table of positions over each image's own grid."""
        table = self._files.rows("vision_model.embeddings.position_embedding.weight")
        side = math.isqrt(len(table))
        down, across = (
            np.asarray(
                Image.fromarray(np.eye(side, dtype="f")).resize((side, count), Image.Resampling.BILINEAR)
            )
            for count in (rows, columns)
        )
        resized = np.einsum("ry,cx,yxd->rcd", down, across, table.reshape(side, side, -1), optimize=True)
        return self._ops.tensor(resized.reshape(rows * columns, -1))


class _TextTower:
    """Gives the vector of each of some equally long texts, from the state of its last token."""

    def __init__(self, files: EncoderFiles, read: ReadModule, ops: Ops) -> None:
        self._files, self._ops, config = files, ops, files.text
        count, dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        self._heads = Heads(count, count, dim, dim**-0.5)
        self._positions = files.rows("text_model.embeddings.position_embedding.weight")
        self._layers = encoder_layers(read("text_model.encoder"), ops, ACTIVATIONS[config.hidden_act])
        last = read("text_model.head" if files.is_siglip else "text_projection")
        self._project = ops.linear(last, norm=NormSpec.of(read("text_model.final_layer_norm")))

    def __call__(self, tokens: np.ndarray) -> Tensor:
        ops, (count, length) = self._ops, tokens.shape
        embeddings = self._files.rows("text_model.embeddings.token_embedding.weight", tokens)
        x = ops.tensor((embeddings + self._positions[:length]).reshape(count * length, -1))
        for qkv, out, mlp in self._layers:
            projected = qkv(x).reshape(count * length, -1, self._heads.dim)
            if self._files.is_siglip:
                attended = ops.attend_within(projected, count, self._heads)
            else:
                parts = ops.xp.split(projected.reshape(count, length, -1, self._heads.dim), 3, axis=2)
                attended = _attend_causally(ops, *parts)
            x = out(attended, x)
            x = mlp(x, x)
        return _unit(self._project(x[length - 1 :: length]), ops)


def _attention_head(module: nn.Module, ops: Ops, files: EncoderFiles) -> Head:
    """SigLIP pools an image by letting one learnt query attend to its patches.

    The query is folded into the keys' matrix, and patches are pooled before they are projected to values.
    """
    xp, attention = ops.xp, module.attention
    width, heads = files.vision.hidden_size, files.vision.num_attention_heads
    to_query, to_keys, to_values = mx.split(attention.in_proj_weight, 3)
    query_bias, _, value_bias = mx.split(attention.in_proj_bias, 3)
    query = (to_query * module.probe[0].astype(mx.float32)).sum(axis=1) + query_bias
    query *= (heads / width) ** 0.5
    folded = (query[:, None] * to_keys).reshape(heads, -1, width).sum(axis=1)
    score = ops.linear(as_linear(folded.astype(to_keys.dtype)))
    project, each = ops.linear(as_linear(to_values, value_bias)), xp.arange(heads)
    activation = ACTIVATIONS[files.vision.hidden_act]
    up = ops.linear(module.mlp.fc1, norm=NormSpec.of(module.layernorm), activation=activation)
    out, down = ops.linear(attention.out_proj), ops.linear(module.mlp.fc2)

    def pool(tokens: Tensor) -> Features:
        count = tokens.shape[0]
        scores = ops.copy(score(tokens.reshape(-1, width)).reshape(count, -1, heads).swapaxes(1, 2))
        weights = softmax(xp, scores.astype(xp.float32))
        # Not `@`, which would wake the threads of numpy's BLAS, and they would take the kernels' cores.
        pooled = ops.tensor(xp.einsum("iht,itw->ihw", weights, tokens.astype(xp.float32)))
        values = project(pooled.reshape(-1, width)).reshape(count, heads, heads, -1)
        x = out(values[:, each, each].reshape(count, width))
        return {"pooled": _unit(down(up(x), x), ops)}

    return pool


def _detection_head(read: ReadModule, ops: Ops, side: int) -> Head:
    """OWL predicts a box and a class vector at each of the `side` by `side` patches."""
    xp, norm = ops.xp, ops.norm(NormSpec.of(read("layer_norm")))
    box_head, class_head = read("box_head"), read("class_head")
    first, second = (ops.linear(box_head[name], activation="gelu") for name in ("dense0", "dense1"))
    third = ops.linear(box_head.dense2)
    classify = ops.linear(class_head.dense0, class_head.logit_shift, class_head.logit_scale)
    # A box is predicted relative to one of a patch's size, centred on that patch's far corner.
    rows, columns = np.indices((side, side)).reshape(2, -1) + 1
    anchors = np.stack([columns, rows, np.ones_like(rows), np.ones_like(rows)], axis=1) / side
    anchor_logits = xp.array(np.float32(np.log(anchors + 1e-4) - np.log1p(1e-4 - anchors)))

    def detect(tokens: Tensor) -> Features:
        shape = tokens.shape[0], side**2, -1
        patches = norm((tokens[:, 1:] * tokens[:, :1]).reshape(-1, tokens.shape[-1]))
        box_logits = third(second(first(patches))).reshape(shape).astype(xp.float32) + anchor_logits
        classes = classify(patches).reshape(shape).astype(xp.float32)
        shift, scale = classes[..., -2:-1], classes[..., -1:]
        scale = xp.where(scale > 0, scale + 1, xp.exp(xp.minimum(scale, 0)))
        return {
            "boxes": 0.5 + 0.5 * xp.tanh(box_logits / 2),
            # A logit is the product of these with a phrase's vector that has a 1 appended.
            "classes": xp.concatenate([_unit(classes[..., :-2], ops), shift], axis=-1) * scale,
            "pooled": patches.reshape(shape).astype(xp.float32).mean(axis=1),
        }

    return detect


def _attend_causally(ops: Ops, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Plain attention for short texts, from [sequence, token, head, dim] to [token, head * dim]."""
    xp, (_, length, heads, dim) = ops.xp, keys.shape
    queries, keys, values = (part.swapaxes(1, 2).astype(xp.float32) for part in (queries, keys, values))
    scores = xp.where(xp.tri(length) > 0, queries @ keys.swapaxes(2, 3) * dim**-0.5, -xp.inf)
    return ops.tensor((softmax(xp, scores) @ values).swapaxes(1, 2).reshape(-1, heads * dim))


def _unit(vectors: Tensor, ops: Ops) -> Tensor:
    vectors = vectors.astype(ops.xp.float32)
    return vectors / ops.xp.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
