"""The plain vision transformer of SigLIP and CLIP, and the parts of it that other towers reuse."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.models.decoder import consumed
from vlmbatch.models.ops import Dense, Heads, NormSpec, Ops

# From the names in a config to those of the operations.
ACTIVATIONS = {"quick_gelu": "gelu_quick", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}


class Siglip:
    def __init__(
        self,
        module: nn.Module,
        ops: Ops,
        config: Any,
        processor: Any,
        activation: str = "gelu_tanh",
        depth: int | None = None,
    ) -> None:
        """`processor` is the image processor. With `depth`, it stops after so many layers, with no norm."""
        width, count, embeddings = config.hidden_size, config.num_attention_heads, module.embeddings
        self._ops, self._patch = ops, config.patch_size
        self._heads = Heads(count, count, width // count, (width // count) ** -0.5)
        self._normalise = Normaliser(ops, processor, self._patch**2)
        convolution, table = embeddings.patch_embedding, embeddings.position_embedding
        self._embed = ops.linear(as_linear(convolution.weight, convolution.get("bias")))
        self._places, self._lead = ops.embedding(table)(ops.xp.arange(table.weight.shape[0])), None
        if "pre_layrnorm" in module:  # CLIP, whose tiles start with a token of their own
            self._lead = self._places[0] + ops.tensor(embeddings.class_embedding)
            self._places = self._places[1:]
            self._lead_norm = ops.norm(NormSpec.of(module.pre_layrnorm, eps=config.layer_norm_eps))
        if depth is not None:
            del module.encoder.layers[depth:]
        self._layers = encoder_layers(module.encoder, ops, activation)
        last = NormSpec.of(module.post_layernorm, eps=config.layer_norm_eps)
        self._norm = ops.norm(last) if depth is None else None

    def __call__(self, tiles: Sequence[np.ndarray]) -> Tensor:
        """Maps bytes [height, width, 3] to [tile, row, column, width]."""
        side = len(tiles[0]) // self._patch
        return self.tokens(tiles)[:, -(side**2) :].reshape(len(tiles), side, side, -1)

    def tokens(self, tiles: Sequence[np.ndarray], positions: Tensor | None = None) -> Tensor:
        """Gives [tile, token, width], with CLIP's class token first. `positions` replace the learnt ones."""
        ops, xp, count, size = self._ops, self._ops.xp, len(tiles), self._patch
        rows, columns = (edge // size for edge in tiles[0].shape[:2])
        pixels = np.stack(tiles)[:, : rows * size, : columns * size]
        patches = pixels.reshape(-1, rows, size, columns, 3 * size).swapaxes(2, 3)
        positions = xp.tile(self._places if positions is None else positions, (count, 1))
        x = self._embed(self._normalise(patches.reshape(count * rows * columns, -1)), positions)
        if self._lead is not None:
            x = xp.concatenate([xp.tile(self._lead, (count, 1, 1)), x.reshape(count, -1, x.shape[-1])], 1)
            x = self._lead_norm(x.reshape(-1, x.shape[-1]))
        for qkv, out, mlp in self._layers:
            x = out(ops.attend_within(qkv(x).reshape(x.shape[0], -1, self._heads.dim), count, self._heads), x)
            x = mlp(x, x)
        return (self._norm(x) if self._norm else x).reshape(count, -1, x.shape[-1])


def working_bytes(config: Any, edge: int) -> int:
    return int(4 * (edge // config.patch_size) ** 2 * (8 * config.hidden_size + config.intermediate_size))


def tiles_of(visuals: Sequence[Visual]) -> list[np.ndarray]:
    return [tile for visual in visuals if visual.pixels for tile in visual.pixels["tiles"]]


def tile_features(visuals: Sequence[Visual], patches: Tensor, tokens: Tensor, ops: Ops) -> list[Features]:
    """Splits results among visuals of one tile each. `tokens` are [token, width], tile after tile."""
    tokens = tokens.reshape(len(visuals), -1, tokens.shape[-1])
    return [features_of(one, patches[n], {"tokens": tokens[n]}, ops) for n, one in enumerate(visuals)]


def encoder_layers(encoder: nn.Module, ops: Ops, activation: str) -> list[tuple[Dense, Dense, Dense]]:
    """Gives each layer's projections into attention and out of it, and its MLP."""
    return [_layer(layer, ops, activation) for layer in consumed(encoder.layers)]


def _layer(module: nn.Module, ops: Ops, activation: str) -> tuple[Dense, Dense, Dense]:
    attention = module.self_attn
    before, between = NormSpec.of(module.layer_norm1), NormSpec.of(module.layer_norm2)
    return (
        ops.linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=before, precise=False),
        ops.linear(attention.out_proj, precise=False),
        ops.chain(
            ops.linear(module.mlp.fc1, norm=between, activation=activation, precise=False),
            ops.linear(module.mlp.fc2, precise=False),
        ),
    )


class Normaliser:
    """Turns patches of bytes into what a tower takes."""

    def __init__(self, ops: Ops, processor: Any, pixels: int) -> None:
        """`processor` is the image processor, and a patch has so many `pixels`."""
        self._ops = ops
        self._mean, self._deviation = (
            ops.xp.array(np.tile(np.float32(values), pixels))
            for values in (processor.image_mean, processor.image_std)
        )

    def __call__(self, patches: np.ndarray) -> Tensor:
        return self._ops.normalise_pixels(patches, self._mean, self._deviation)


def features_of(
    visual: Visual, patches: Tensor, tokens: Features, ops: Ops, pools_tokens: bool = False
) -> Features:
    """One visual's share of a batch's results. `patches` are [row, column, width].

    `pools_tokens` takes the embedding from the tokens, so that it compares with those of the general path.
    """
    pooled = tokens["tokens"][None] if pools_tokens else patches
    own = tokens | {"pooled": pooled.astype(ops.xp.float32).mean(axis=(0, 1))}
    own |= {"patches": patches} if visual.keeps_patches else {}
    return {name: ops.copy(tensor) for name, tensor in own.items()}


def as_linear(weight: Any, bias: Any | None = None) -> Any:
    """Gives a matrix, or the weight of a convolution whose windows do not overlap, as a linear layer."""
    layer = nn.Linear(1, 1, bias=bias is not None)
    layer.update({"weight": mx.flatten(weight, 1)} | ({} if bias is None else {"bias": bias}))
    return layer
