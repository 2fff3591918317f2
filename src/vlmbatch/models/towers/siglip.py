"""The plain vision transformer of SigLIP, over square tiles."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.models.decoder import consumed
from vlmbatch.models.ops import Dense, Heads, NormSpec, Ops


class Siglip:
    def __init__(
        self, module: Any, ops: Ops, config: Any, processor: Any, activation: str = "gelu_tanh"
    ) -> None:
        """`processor` is the image processor, which says how pixels are normalised."""
        width, count = config.hidden_size, config.num_attention_heads
        self._ops, self._patch = ops, config.patch_size
        self._heads = Heads(count, count, width // count, (width // count) ** -0.5)
        self._mean, self._deviation = (
            ops.tensor(np.tile(np.float32(values), self._patch**2))
            for values in (processor.image_mean, processor.image_std)
        )
        self._embed = ops.linear(flattened(module.embeddings.patch_embedding))
        table = module.embeddings.position_embedding
        self._places = ops.embedding(table)(ops.xp.arange(table.weight.shape[0]))
        self._layers = [_layer(layer, ops, activation) for layer in consumed(module.encoder.layers)]
        self._norm = ops.norm(NormSpec.of(module.post_layernorm, eps=config.layer_norm_eps))

    def __call__(self, tiles: Sequence[np.ndarray]) -> Tensor:
        """From bytes [height, width, 3] to [tile, row, column, width]."""
        ops, side = self._ops, len(tiles[0]) // self._patch
        pixels = np.stack(tiles)[:, : side * self._patch, : side * self._patch]
        patches = pixels.reshape(-1, side, self._patch, side, 3 * self._patch).swapaxes(2, 3)
        x = ops.tensor(ops.xp.array(patches.reshape(len(tiles) * side**2, -1)).astype(ops.xp.float32) / 255)
        x = self._embed((x - self._mean) / self._deviation, ops.xp.tile(self._places, (len(tiles), 1)))
        for qkv, out, up, down in self._layers:
            x = out(
                ops.attend_within(qkv(x).reshape(x.shape[0], -1, self._heads.dim), len(tiles), self._heads), x
            )
            x = down(up(x), x)
        return self._norm(x).reshape(len(tiles), side, side, -1)


def features_of(visuals: Sequence[Visual], patches: Tensor, tokens: Tensor, ops: Ops) -> list[Features]:
    """Each visual's share of a batch's results, copied so that keeping one does not keep the batch."""
    results = []
    for index, visual in enumerate(visuals):
        own = {"tokens": tokens[index], "pooled": patches[index].astype(ops.xp.float32).mean(axis=(0, 1))}
        own |= {"patches": patches[index]} if visual.keeps_patches else {}
        results.append({name: ops.xp.array(tensor) for name, tensor in own.items()})
    return results


def flattened(convolution: Any) -> Any:
    """A convolution whose windows do not overlap, as a linear layer on the windows."""
    layer = nn.Linear(1, 1, bias="bias" in convolution)
    layer.update({**convolution.parameters(), "weight": mx.flatten(convolution.weight, 1)})
    return layer


def _layer(module: Any, ops: Ops, activation: str) -> tuple[Dense, Dense, Dense, Dense]:
    attention, before, between = (
        module.self_attn,
        NormSpec.of(module.layer_norm1),
        NormSpec.of(module.layer_norm2),
    )
    return (
        ops.linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=before, precise=False),
        ops.linear(attention.out_proj, precise=False),
        ops.linear(module.mlp.fc1, norm=between, activation=activation, precise=False),
        ops.linear(module.mlp.fc2, precise=False),
    )
