"""The language model's forward pass over tokens that are packed end to end, with no padding."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import mlx.nn as nn
import numpy as np

from vlmbatch.engine.requests import Tensor
from vlmbatch.engine.runner import Chunk
from vlmbatch.models.groups import Groups, end_to_end
from vlmbatch.models.ops import Cache, Dense, HeadNorms, Heads, NormSpec, Ops, softmax
from vlmbatch.models.rotary import Rotary
from vlmbatch.models.tied import is_untied

_MOST_PREFILLED = 64  # sequences whose recurrent states are worked on at once


class ForwardPass:
    """What the layers of one forward pass share."""

    def __init__(self, ops: Ops, cache: Cache, chunks: Sequence[Chunk], positions: np.ndarray) -> None:
        self.chunks = chunks
        self.states: list[Tensor] = []  # what recurrent layers keep for later steps
        self._ops, self._cache, self._positions, self._layer = ops, cache, positions, 0
        self._turns: dict[Rotary, tuple[Tensor, Tensor]] = {}
        self.layer_inputs: Tensor | None = None  # [token, layer, width], if each layer has its own embeddings
        self.rounded: np.ndarray = np.zeros(0, int)  # the rows of the tokens that bytes do not harm
        self._probed = _probed(chunks)

    def attend(
        self,
        heads: Heads,
        rotary: Rotary,
        qkv: Tensor,
        norms: HeadNorms | None = None,
        source: int | None = None,
    ) -> Tensor:
        """Each call uses the cache's next layer, unless it brings only queries for the layer `source`."""
        layer = self._layer if source is None else source
        if rotary not in self._turns:
            self._turns[rotary] = rotary.turns(self._positions, self._ops)
        attended = self._cache.attend(layer, heads, qkv, *self._turns[rotary], norms)
        for chunk, token in self._probed:
            assert chunk.attention is not None
            query, keys = self._cache.probe(layer, token, chunk.context.slots)
            first = int(chunk.prompt.visible_keys(chunk.start, chunk.length, heads.window)[0][-1])
            chunk.attention.append(_weights(self._ops.xp, query, keys, heads, first))
        self._layer += source is None
        return attended

    def narrow(self, x: Tensor) -> Tensor:
        """Drops the tokens whose results are not wanted, once no later layer caches anything of them."""
        counts = [max(chunk.outputs, chunk.attention is not None) for chunk in self.chunks]
        kept = last_tokens(self.chunks, counts)
        if len(kept) in (0, len(x)):
            return x[: len(kept)]
        self.chunks = [
            replace(chunk, start=chunk.start + chunk.length - count, length=count)
            for chunk, count in zip(self.chunks, counts, strict=True)
            if count
        ]
        self._cache.narrow(self.chunks)
        self._positions, self._turns, self._probed = self._positions[:, kept], {}, _probed(self.chunks)
        rows = self._ops.xp.array(kept)
        self.layer_inputs = None if self.layer_inputs is None else self.layer_inputs[rows]
        return x[rows]

    @functools.cached_property
    def text(self) -> np.ndarray:
        """Gives the rows that are not `rounded`."""
        return np.delete(np.arange(self._positions.shape[1]), self.rounded)

    def finish(self) -> None:
        """Brings the attention that was asked for to the host, which waits for the device only once."""
        for chunk, _ in self._probed:
            assert chunk.attention is not None
            chunk.attention[:] = self._ops.to_host(self._ops.xp.stack(chunk.attention))

    @functools.cached_property
    def groups(self) -> Groups:
        """Gives the chunks that a recurrent layer can take together. Drafts of one length make a group."""
        kinds = [
            None
            if chunk.tokens is None
            else (chunk.start < len(chunk.prompt.tokens), number // _MOST_PREFILLED)
            for number, chunk in enumerate(self.chunks)
        ]
        return Groups(self._ops.xp, end_to_end([chunk.length for chunk in self.chunks]), kinds)


class ByToken:
    """A layer that may have a second copy in int8, for a step's `rounded` tokens."""

    def __init__(self, make: Callable[[bool], Dense], is_copied: bool) -> None:
        self._precise, self._rounded = make(True), make(False) if is_copied else None

    def __call__(self, x: Tensor, step: ForwardPass, residual: Tensor | None = None) -> Tensor:
        if not (self._rounded and len(step.rounded)):
            return self._precise(x, residual)
        if len(step.rounded) == len(x):
            return self._rounded(x, residual)
        parts = [
            layer(x[rows], None if residual is None else residual[rows])
            for layer, rows in ((self._rounded, step.rounded), (self._precise, step.text))
        ]
        out = np.empty((len(x), parts[0].shape[1]), np.float32)
        out[step.rounded], out[step.text] = parts
        return out


class Mixer(Protocol):
    """The half of a layer in which tokens see each other. It applies the layer's first norm."""

    heads: Heads | None  # None if it caches no keys and values
    state_bytes: int  # that each sequence holds, whatever its length

    def __call__(self, x: Tensor, step: ForwardPass, residual: Tensor | None) -> Tensor: ...


class Attention:
    state_bytes = 0

    def __init__(
        self,
        layer: nn.Module,
        ops: Ops,
        heads: Heads,
        rotary: Rotary,
        plus_one: bool = False,
        gated: bool = False,
        is_copied: bool = False,
    ) -> None:
        """With `gated`, each query head is followed by the gate of its result. See `ByToken` for the copy."""
        module, norm = layer.self_attn, functools.partial(NormSpec.of, plus_one=plus_one)
        self.heads: Heads | None = heads
        self._xp, self._heads, self._rotary = ops.xp, heads, rotary
        projections, before = (module.q_proj, module.k_proj, module.v_proj), norm(layer.input_layernorm)
        self._qkv = ByToken(lambda precise: ops.linear(*projections, norm=before, precise=precise), is_copied)
        self._norms = None
        if "q_norm" in module:
            self._norms = ops.head_norms(norm(module.q_norm), norm(module.k_norm), heads)
        self._gate = ops.fuse(lambda x, gate: x / (1 + ops.xp.exp(-gate))) if gated else None
        self._out = ByToken(lambda precise: ops.linear(module.o_proj, precise=precise), is_copied)

    def __call__(self, x: Tensor, step: ForwardPass, residual: Tensor | None) -> Tensor:
        keys = self._heads.keys
        qkv = projected = self._qkv(x, step).reshape(x.shape[0], -1, self._heads.dim)
        if self._gate:
            qkv = self._xp.concatenate([qkv[:, : -2 * keys : 2], qkv[:, -2 * keys :]], axis=1)
        attended = step.attend(self._heads, self._rotary, qkv, self._norms)
        if self._gate:
            gates = projected[:, 1 : -2 * keys : 2]
            attended = self._gate(attended.reshape(gates.shape), gates).reshape(attended.shape)
        return self._out(attended, step, residual)


class Layer:
    """A mixer and a gated perceptron. From Gemma 2 on, the result of each has a norm of its own."""

    def __init__(
        self,
        module: nn.Module,
        ops: Ops,
        mixer: Mixer,
        activation: str = "silu",
        plus_one: bool = False,
        is_copied: bool = False,
    ) -> None:
        def norm(name: str) -> NormSpec:
            return NormSpec.of(module[f"{name}_layernorm"], plus_one=plus_one)

        is_wrapped, mlp = "pre_feedforward_layernorm" in module, module.mlp
        between = norm("pre_feedforward" if is_wrapped else "post_attention")
        self.mixer = mixer
        self._after = [ops.norm(norm(name)) for name in ("post_attention", "post_feedforward") if is_wrapped]

        def perceptron(precise: bool) -> Dense:
            linear = functools.partial(ops.linear, precise=precise)
            up = linear(mlp.gate_proj, mlp.up_proj, norm=between, activation=activation, gated=True)
            return ops.chain(up, linear(mlp.down_proj))

        self._mlp = ByToken(perceptron, is_copied)

    def __call__(self, x: Tensor, step: ForwardPass) -> Tensor:
        if self._after:
            x = x + self._after[0](self.mixer(x, step, None))
            return x + self._after[1](self._mlp(x, step))
        x = self.mixer(x, step, x)
        return self._mlp(x, step, x)


class Decoder:
    first_shared: int | None = None  # from this layer on, all read the keys and values of earlier ones
    rounds_answers = False  # whether generated tokens take the layers' copies in int8, as the media's do

    def __init__(
        self,
        language: nn.Module,
        ops: Ops,
        config: Any,
        layer: Callable[[int, Any], Layer],
        *,
        like_gemma: bool = False,
        softcap: float | None = None,
    ) -> None:
        """`layer` makes each of mlx-vlm's layers into ours, given its number.

        Gemma scales its embeddings, and stores its norms' weights less one.
        """
        body = language.get("model", language)
        self.width, self.widest = config.hidden_size, config.intermediate_size
        self.vocabulary = body.embed_tokens.weight.shape[0]
        # The largest matrices come first, or their copies would set the peak memory on top of all the layers.
        self._table, self._scale = ops.embedding(body.embed_tokens), self.width**0.5 if like_gemma else None
        # mlx-vlm gives Gemma 3 a copy of its embeddings as a head.
        is_tied = "lm_head" not in language or (like_gemma and not is_untied(body.embed_tokens))
        self._head = ops.linear(body.embed_tokens if is_tied else language.pop("lm_head"))
        del body["embed_tokens"]
        self.layers = [layer(number, module) for number, module in enumerate(consumed(body.layers))]
        self.norm = ops.norm(NormSpec.of(body.norm, plus_one=like_gemma))
        self._ops, self._softcap = ops, softcap

    def embed(self, tokens: Tensor) -> Tensor:
        return self._table(tokens) * self._scale if self._scale else self._table(tokens)

    def layer_inputs(self, tokens: Tensor, x: Tensor) -> Tensor | None:
        """Gives each layer's own embeddings of the tokens, if the model has any. `x` has its media."""
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        xp, logits = self._ops.xp, self._head(hidden)
        logits = logits if logits.dtype == xp.float32 else logits.astype(xp.float32)
        return xp.tanh(logits / self._softcap) * self._softcap if self._softcap else logits


def llama(
    language: nn.Module,
    ops: Ops,
    config: Any,
    rotary: Rotary,
    window: int | None = None,
    rounds_media: bool = False,
    rounds_answers: bool = False,
) -> Decoder:
    """Gives the decoder of Llama, and of Mistral and Qwen, which differ only in what their modules hold.

    With `rounds_media`, the perceptrons have a copy in int8. With `rounds_answers` too, all matrices do.
    """
    heads = heads_of(config, window=window)

    def layer(_: int, module: nn.Module) -> Layer:
        attention = Attention(module, ops, heads, rotary, is_copied=rounds_answers)
        return Layer(module, ops, attention, is_copied=rounds_media)

    decoder = Decoder(language, ops, config, layer)
    decoder.rounds_answers = rounds_answers
    return decoder


def heads_of(config: Any, **more: Any) -> Heads:
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_attention_heads, config.num_key_value_heads, dim, **({"scale": dim**-0.5} | more))


def consumed(modules: list[Any]) -> Iterator[Any]:
    """Gives up each module once it has been used, so that weights are never held twice."""
    while modules:
        yield modules.pop(0)


def last_tokens(chunks: Sequence[Chunk], counts: Sequence[int]) -> np.ndarray:
    """Gives the indices in a step of the last so many tokens of each chunk."""
    ends = np.cumsum([chunk.length for chunk in chunks])
    return np.concatenate([np.arange(end - count, end) for count, end in zip(counts, ends, strict=True)])


def _probed(chunks: Sequence[Chunk]) -> list[tuple[Chunk, int]]:
    """Gives the chunks whose attention is asked for, each with the index of its last token in the step."""
    lasts = last_tokens(chunks, [1] * len(chunks)).tolist()
    return [(chunk, last) for chunk, last in zip(chunks, lasts, strict=True) if chunk.attention is not None]


def _weights(xp: Any, query: Tensor, keys: Tensor, heads: Heads, first: int) -> Tensor:
    """One token's attention, which starts at the `first` key: [head, key]."""
    queries = query.reshape(heads.keys, -1, heads.dim)
    scores = xp.einsum("kgd,ksd->kgs", queries, keys[:, first:]) * heads.scale
    scores = xp.tanh(scores / heads.softcap) * heads.softcap if heads.softcap else scores
    return xp.pad(softmax(xp, scores.reshape(heads.queries, -1)), [(0, 0), (first, 0)])
