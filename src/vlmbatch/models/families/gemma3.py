"""Gemma 3: a pooled SigLIP tile whose tokens all see each other, and layers with sliding windows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Prompt, Visual
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Attention, Decoder, Layer, heads_of
from vlmbatch.models.families.square import SquareFamily
from vlmbatch.models.family import Tower
from vlmbatch.models.ops import NormSpec, Ops
from vlmbatch.models.rotary import Rotary, rope_of
from vlmbatch.models.towers.siglip import as_linear, tile_features, tiles_of
from vlmbatch.options import ModelOptions


class Gemma3(SquareFamily):
    title, model_types = "Gemma 3", ("gemma3",)
    placeholder, fillers = "<start_of_image>", ("<image_soft_token>",)
    default_context = 131_072

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        super().__init__(checkpoint, options)
        self.side = math.isqrt(self.processor.image_seq_length)

    def markup(self) -> str:
        return f"\n\n{self.placeholder}{super().markup()}<end_of_image>\n\n"

    def arrange(self, prompt: Prompt, answer_tokens: int) -> Prompt:
        return with_two_way_images(prompt)

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        siglip, own, side = self.siglip(model, ops), model.multi_modal_projector, self.side
        norm = NormSpec.of(own.mm_soft_emb_norm, plus_one=True)
        project = ops.linear(as_linear(own.mm_input_projection_weight.T), norm=norm)

        def encode(visuals: Sequence[Visual]) -> list[Features]:
            patches = siglip(tiles_of(visuals))
            pool, width = patches.shape[1] // side, patches.shape[3]
            blocks = patches.reshape(-1, pool, side, pool, width).astype(ops.xp.float32)
            tokens = project(ops.tensor(blocks.mean(axis=(1, 3))).reshape(-1, width))
            return tile_features(visuals, patches, tokens, ops)

        return encode

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        text, rope = self.config.text_config, rope_of(self.settings, 1_000_000)
        heads = heads_of(text, scale=text.query_pre_attn_scalar**-0.5)
        near = {"rope_theta": text.rope_local_base_freq} | rope.get("sliding_attention", {})
        wide = heads, Rotary.of(heads.dim, rope | rope.get("full_attention", {}))
        sliding = replace(heads, window=text.sliding_window), Rotary.of(heads.dim, near)
        kinds = self.settings.get("layer_types")

        def layer(number: int, module: nn.Module) -> Layer:
            slides = kinds[number] == "sliding_attention" if kinds else module.self_attn.is_sliding
            attention = Attention(module, ops, *(sliding if slides else wide), plus_one=True)
            return Layer(module, ops, attention, "gelu_tanh", plus_one=True)

        return Decoder(model.language_model, ops, text, layer, like_gemma=True)


def with_two_way_images(prompt: Prompt) -> Prompt:
    """Lets the tokens of each image see each other. A sound has no grid, and stays causal."""
    sees = np.arange(1, len(prompt.tokens) + 1)
    for visual, places in zip(prompt.visuals, prompt.places, strict=True):
        if visual.grid:
            sees[places] = places[-1] + 1
    return replace(prompt, sees=sees) if prompt.visuals else prompt
