"""The language model of Gemma 4.

The smaller models give each layer an embedding of its own, and their later layers attend to the keys and
values of earlier ones. One of the larger has experts beside each perceptron.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from vlmbatch.engine.requests import Tensor
from vlmbatch.models.decoder import Decoder, ForwardPass, Layer, Mixer
from vlmbatch.models.experts import Experts
from vlmbatch.models.ops import Heads, NormSpec, Ops
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.towers.gemma4 import head_norms


class Gemma4Decoder(Decoder):
    def __init__(self, language: nn.Module, ops: Ops, fillers: Sequence[int]) -> None:
        """`fillers` are the tokens that stand for media."""
        config, body = language.config, language.model
        rotary = functools.cache(lambda kind, dim: Rotary.of(dim, config.rope_parameters[kind]))

        def layer(number: int, module: nn.Module) -> Layer:
            own, source = module.self_attn, body.previous_kvs[number]
            window = config.sliding_window if own.is_sliding else None
            heads = Heads(own.n_heads, own.n_kv_heads, own.head_dim, 1.0, window)
            turns = rotary(own.layer_type, own.head_dim)
            return _Gemma4Layer(
                module, ops, _Gemma4Attention(module, ops, heads, turns, None if source == number else source)
            )

        super().__init__(language, ops, config, layer, softcap=config.final_logit_softcapping)
        self._scale, self.first_shared = self.width**0.5, body.first_kv_shared_layer_idx
        self._layer_inputs = _layer_inputs(body, ops, fillers) if config.hidden_size_per_layer_input else None
        self.widest += len(self.layers) * (config.hidden_size_per_layer_input or 0)
        if config.enable_moe_block:
            self.widest += config.top_k_experts * (config.moe_intermediate_size + self.width)

    def layer_inputs(self, tokens: Tensor, x: Tensor) -> Tensor | None:
        return self._layer_inputs(tokens, x) if self._layer_inputs else None


class _Gemma4Attention:
    state_bytes = 0

    def __init__(self, layer: nn.Module, ops: Ops, heads: Heads, rotary: Rotary, source: int | None) -> None:
        """With `source`, it has only queries, and reads the keys and values of that layer."""
        own, norm = layer.self_attn, NormSpec.of(layer.input_layernorm)
        self.heads = heads if source is None else None
        self._heads, self._rotary, self._source, self._out = heads, rotary, source, ops.linear(own.o_proj)
        if source is None:
            self._project = ops.linear(own.q_proj, own.k_proj, own.get("v_proj", own.k_proj), norm=norm)
            self._norms = head_norms(own, ops, heads)
        else:
            self._project, self._norms = ops.linear(own.q_proj, norm=norm), ops.norm(NormSpec.of(own.q_norm))

    def __call__(self, x: Tensor, step: ForwardPass, residual: Tensor | None) -> Tensor:
        projected = self._norms(self._project(x).reshape(x.shape[0], -1, self._heads.dim))
        return self._out(step.attend(self._heads, self._rotary, projected, source=self._source), residual)


class _Gemma4Layer(Layer):
    def __init__(self, module: nn.Module, ops: Ops, mixer: Mixer) -> None:
        super().__init__(module, ops, mixer, "gelu_tanh")
        self._number, self._scale = module.layer_idx, ops.tensor(module.layer_scalar)
        self._add_experts = _experts(module, ops) if module.enable_moe else None
        self._own_input = _own_input(module, ops) if module.hidden_size_per_layer_input else None
        self._finish = ops.fuse(lambda x, last, scale: (x + last) * scale)

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        x = x + self._after[0](self.mixer(x, step, None))
        last = self._mlp(x, step)
        last = self._after[1](self._add_experts(x, last) if self._add_experts else last)
        if self._own_input and step.layer_inputs is not None:
            x = x + last
            last = self._own_input(x, step.layer_inputs[:, self._number])
        return self._finish(x, last, self._scale)


def _experts(module: nn.Module, ops: Ops) -> Callable[[Tensor, Tensor], Tensor]:
    """Gives a function of a layer's state and its perceptron's result, which adds the experts' result."""
    router = module.router
    names = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    before, after_perceptron, after_experts = (ops.norm(NormSpec.of(module[name])) for name in names)
    weight = router.scale.astype(mx.float32) * len(router.scale) ** -0.5
    route = ops.linear(router.proj, norm=NormSpec(weight, None, router.eps, False))
    chosen, scales = module.config.top_k_experts, ops.tensor(router.per_expert_scale)
    experts = Experts(module.experts.switch_glu, ops, chosen, "gelu_tanh", scales)
    return lambda x, dense: after_perceptron(dense) + after_experts(experts(before(x), route(x)))


def _own_input(module: nn.Module, ops: Ops) -> Callable[[Tensor, Tensor], Tensor]:
    gate = ops.linear(module.per_layer_input_gate, activation="gelu_tanh")
    out = ops.linear(module.per_layer_projection)
    norm = ops.norm(NormSpec.of(module.post_per_layer_input_norm))
    return lambda x, embedding: norm(out(gate(x) * embedding))


def _layer_inputs(body: nn.Module, ops: Ops, fillers: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor]:
    """Gives a function from tokens and their embeddings to each layer's own: [token, layer, width]."""
    config, table = body.config, ops.embedding(body.embed_tokens_per_layer)
    width, project = config.hidden_size_per_layer_input, ops.linear(body.per_layer_model_projection)
    norm = ops.norm(NormSpec.of(body.per_layer_projection_norm))

    def embed(tokens: Tensor, x: Tensor) -> Tensor:
        is_media = functools.reduce(operator.or_, (tokens == filler for filler in fillers))
        looked_up = table(ops.xp.where(is_media, config.pad_token_id, tokens)).reshape(len(x), -1, width)
        projected = norm(project(x * config.hidden_size**-0.5).reshape(looked_up.shape))
        return (projected + looked_up * width**0.5) * 0.5**0.5

    return embed
