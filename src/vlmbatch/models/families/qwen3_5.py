"""Qwen3.5: it sees as Qwen3-VL does, and most of its layers are recurrent."""

from typing import Any, ClassVar

from vlmbatch.models.decoder import Attention, Decoder, Layer, heads_of
from vlmbatch.models.families.qwen3_vl import Qwen3Vl
from vlmbatch.models.ops import Ops
from vlmbatch.models.recurrent import DeltaNet


class Qwen35(Qwen3Vl):
    title, model_types = "Qwen3.5", ("qwen3_5",)
    # Tasks read and score the answer from its first token, so no thinking may come before it.
    template_variables: ClassVar[dict[str, Any]] = {"enable_thinking": False}

    def decoder(self, model: Any, ops: Ops) -> Decoder:
        heads = heads_of(self.config.text_config)
        rotary = self.rotary(int(heads.dim * self.rope.get("partial_rotary_factor", 0.25)))

        def layer(_: int, module: Any) -> Layer:
            if module.is_linear:
                return Layer(module, ops, DeltaNet(module, ops))
            return Layer(module, ops, Attention(module, ops, heads, rotary, gated=True))

        return Decoder(model.language_model, ops, self.config.text_config, layer)
