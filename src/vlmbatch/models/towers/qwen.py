"""The vision tower of Qwen2-VL and its successors: images of any size, with rotary rows and columns."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Tensor, Visual
from vlmbatch.models.decoder import consumed
from vlmbatch.models.groups import Groups, end_to_end
from vlmbatch.models.ops import Dense, Heads, NormSpec, Ops
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.towers.siglip import Normaliser, as_linear, features_of


class QwenTower:
    """Patches lie token by token, so that those of one token are neighbours."""

    def __init__(
        self, module: nn.Module, ops: Ops, processor: Any, has_windows: bool, pools_tokens: bool = False
    ) -> None:
        self._pools_tokens = pools_tokens
        config, convolution = module.config, module.patch_embed.proj
        self._ops, self._patch, self._merge = ops, config.patch_size, config.spatial_merge_size
        self._depth, dim = config.temporal_patch_size, convolution.weight.shape[0] // config.num_heads
        self._heads = Heads(config.num_heads, config.num_heads, dim, dim**-0.5)
        self._rotary = Rotary.of_patches(dim, {"rope_theta": 10_000}, (0, 1))
        self._normalise = Normaliser(ops, processor, self._depth * self._patch**2)
        self._embed, self._places = ops.linear(as_linear(convolution.weight, convolution.get("bias"))), None
        if "pos_embed" in module:
            side = math.isqrt(module.pos_embed.weight.shape[0])
            self._places = ops.embedding(module.pos_embed)(ops.xp.arange(side**2)).reshape(side, side, -1)
        self._window = config.window_size // self._patch // self._merge if has_windows else 0
        self._windowed = set(range(config.depth)) - set(config.fullatt_block_indexes) if has_windows else ()
        self._blocks = [_block(block, ops) for block in consumed(module.blocks)]
        self._norm = ops.norm(NormSpec.of(module.merger.get("ln_q") or module.merger.norm))
        self._merger = _merger(module.merger, ops)
        # Qwen3-VL feeds some of the tower's layers to the language model's first ones.
        self._deep = {
            config.deepstack_visual_indexes[number]: (number, _merger(own, ops, NormSpec.of(own.norm)))
            for number, own in enumerate(module.get("deepstack_merger_list", ()))
        }

    def __call__(self, visuals: Sequence[Visual]) -> list[Features]:
        ops, xp, unit = self._ops, self._ops.xp, self._merge**2
        grids = [(visual.grid[0], visual.grid[1]) for visual in visuals]
        patches = np.concatenate([self._cut(visual.pixels["frames"]) for visual in visuals if visual.pixels])
        fitted = functools.cache(self._fitted_places)
        places = None if self._places is None else xp.concatenate([fitted(*grid) for grid in grids])
        x, deep = self._embed(self._normalise(patches), places), {}
        turns = self._rotary.turns(np.hstack([self._coordinates(*grid) for grid in grids]), ops)
        images = end_to_end([visual.tokens * unit for visual in visuals])
        whole = Groups(xp, images)
        windows = Groups(xp, self._windows(images, grids)) if self._window else whole
        for number, (qkv, out, mlp) in enumerate(self._blocks):
            groups = windows if number in self._windowed else whole
            x = out(groups.attend(ops, self._heads, turns, qkv(x).reshape(len(x), -1, self._heads.dim)), x)
            x = mlp(x, x)
            if number in self._deep:
                layer, merger = self._deep[number]
                deep[f"after {layer}"] = merger(x.reshape(x.shape[0] // unit, -1))
        x = self._norm(x)
        merged, results = {"tokens": self._merger(x.reshape(x.shape[0] // unit, -1)), **deep}, []
        for visual, rows, (height, width) in zip(visuals, images, grids, strict=True):
            start, stop = int(rows[0]), int(rows[-1]) + 1
            own = x[start:stop].reshape(height, width, self._merge, self._merge, -1).swapaxes(1, 2)
            tokens = {name: tensor[start // unit : stop // unit] for name, tensor in merged.items()}
            seen = own.reshape(height * self._merge, -1, x.shape[1])
            results.append(features_of(visual, seen, tokens, ops, self._pools_tokens))
        return results

    def _cut(self, frames: np.ndarray) -> np.ndarray:
        """Maps bytes [frame, height, width, 3] to patches. A still stands for each frame of a patch."""
        _, height, width, _ = frames.shape
        merge, patch = self._merge, self._patch
        frames = np.broadcast_to(frames, (self._depth, height, width, 3))
        shape = self._depth, height // merge // patch, merge, patch, width // merge // patch, merge, 3 * patch
        return frames.reshape(shape).transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, self._depth * 3 * patch**2)

    def _coordinates(self, height: int, width: int) -> np.ndarray:
        """Gives each patch's row and column, in an image of so many tokens."""
        places = np.indices((height, width, self._merge, self._merge)).reshape(4, -1)
        return places[:2] * self._merge + places[2:]

    def _fitted_places(self, height: int, width: int) -> Tensor:
        """Gives the learnt square of positions, stretched over the image from corner to corner."""
        ops, table = self._ops, self._places
        assert table is not None
        last = table.shape[0] - 1
        for count in (height, width):
            at = np.linspace(0, last, count * self._merge, dtype=np.float32)
            low, share = at.astype(int), ops.tensor((at % 1)[:, None, None])
            below, above = table[ops.xp.array(low)], table[ops.xp.array(np.minimum(low + 1, last))]
            table = (below * (1 - share) + above * share).swapaxes(0, 1)
        return table[tuple(ops.xp.array(axis) for axis in self._coordinates(height, width))]

    def _windows(self, images: list[np.ndarray], grids: list[tuple[int, int]]) -> list[np.ndarray]:
        return [
            rows.reshape(height, width, -1)[top : top + self._window, left : left + self._window].ravel()
            for rows, (height, width) in zip(images, grids, strict=True)
            for top in range(0, height, self._window)
            for left in range(0, width, self._window)
        ]


def _block(module: nn.Module, ops: Ops) -> tuple[Dense, Dense, Dense]:
    mlp, linear = module.mlp, functools.partial(ops.linear, precise=False)
    if "gate_proj" in mlp:  # Qwen2.5-VL
        ups, down, activation = [mlp.gate_proj, mlp.up_proj], mlp.down_proj, "silu"
    elif "fc1" in mlp:  # Qwen2-VL
        ups, down, activation = [mlp.fc1], mlp.fc2, "gelu_quick"
    else:
        ups, down, activation = [mlp.linear_fc1], mlp.linear_fc2, "gelu_tanh"
    up = linear(*ups, norm=NormSpec.of(module.norm2), activation=activation, gated=len(ups) > 1)
    return (
        linear(module.attn.qkv, norm=NormSpec.of(module.norm1)),
        linear(module.attn.proj),
        ops.chain(up, linear(down)),
    )


def _merger(module: nn.Module, ops: Ops, norm: NormSpec | None = None) -> Callable[[Tensor], Tensor]:
    first, second = module.mlp[::2] if "mlp" in module else (module.linear_fc1, module.linear_fc2)
    up, down = ops.linear(first, norm=norm, activation="gelu"), ops.linear(second)
    return lambda x: down(up(x))
