"""PaliGemma 1 and 2: no chat template, and all tokens of the prompt see each other."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Features, Prompt, Visual
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.decoder import Attention, Decoder, Layer, heads_of
from vlmbatch.models.families.square import SquareFamily
from vlmbatch.models.family import Tower
from vlmbatch.models.ops import Ops
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.towers.siglip import tile_features, tiles_of


class PaliGemma(SquareFamily):
    title, model_types = "PaliGemma 1 and 2", ("paligemma",)
    placeholder, fillers = "<image>", ("<image>",)
    has_template = False
    default_context = 8192

    @classmethod
    def matches_mlx_vlm(cls, checkpoint: Checkpoint) -> bool:
        """mlx-vlm leaves out the sliding windows of Gemma 2, and soft caps that the config does not name."""
        return bool(checkpoint.model.config.text_config.model_type != "gemma2")

    def tokenize(self, parts: list[tuple[bool, str]], system: str | None, answer: str) -> np.ndarray:
        images, words = ("".join(text for kind, text in parts if kind == media) for media in (True, False))
        words = f"{system} {words}" if system else words
        prefix = self.vocabulary.encode(f"{images}{self.bos}{words}\n")
        return np.concatenate([prefix, self.vocabulary.encode(answer)])

    def arrange(self, prompt: Prompt, answer_tokens: int) -> Prompt:
        length = len(prompt.tokens)
        return replace(prompt, sees=np.maximum(np.arange(1, length + 1), length - answer_tokens))

    def tower(self, model: nn.Module, ops: Ops) -> Tower:
        siglip, project = self.siglip(model, ops), ops.linear(model.multi_modal_projector.linear)

        def encode(visuals: Sequence[Visual]) -> list[Features]:
            patches = siglip(tiles_of(visuals))
            return tile_features(visuals, patches, project(patches.reshape(-1, patches.shape[3])), ops)

        return encode

    def decoder(self, model: nn.Module, ops: Ops) -> Decoder:
        text, softcap = self.config.text_config, None
        heads = heads_of(text)
        if text.model_type == "gemma2":
            softcap, inner = self.settings.get("final_logit_softcapping", 30.0), "attn_logit_softcapping"
            scale = text.query_pre_attn_scalar**-0.5
            heads = replace(heads, scale=scale, softcap=self.settings.get(inner, 50.0) or 0.0)
        rotary = Rotary.of(heads.dim, self.rope)

        def layer(number: int, module: nn.Module) -> Layer:
            slides = text.layer_types and text.layer_types[number] == "sliding_attention"
            own = replace(heads, window=text.sliding_window) if slides else heads
            attention = Attention(module, ops, own, rotary, plus_one=True)
            return Layer(module, ops, attention, "gelu_tanh", plus_one=True)

        return Decoder(model.language_model, ops, text, layer, like_gemma=True, softcap=softcap)
