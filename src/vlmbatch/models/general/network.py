"""Any mlx-vlm model, driven as its `generate_step` drives it, with each sequence's state kept apart."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.models.cache import make_prompt_cache

from vlmbatch.models.general.hooks import Changes, HiddenStates, ModuleState, memoize_towers
from vlmbatch.models.general.processing import unpacked

_PLACEHOLDER_IDS = [f"{kind}_token_{id_}" for kind in ("image", "video", "audio") for id_ in ("id", "index")]


@dataclass(eq=False)
class SequenceState:
    cache: list[Any]
    length: int = 0  # of the prompt's embeddings, which may be more than its ids
    carried: dict[str, Any] = field(default_factory=dict)  # from each step to the next
    changes: Changes = field(default_factory=dict)

    def fork(self) -> "SequenceState":
        """Arrays share their memory until one of them is written."""
        return SequenceState(copy.deepcopy(self.cache), self.length, dict(self.carried), self.changes)


@dataclass(frozen=True)
class NetworkOutput:
    logits: np.ndarray  # of the last token
    hidden: np.ndarray  # [token, width]; empty if the model's cannot be read


class Network:
    def __init__(self, model: nn.Module, kernels: Callable[[], AbstractContextManager[Any]]) -> None:
        """The model runs only inside `kernels()`."""
        self.config, self._model, self._kernels = model.config, model, kernels
        self.tower_calls = memoize_towers(model)
        self._hidden = HiddenStates.of(model.language_model)
        self._state = ModuleState(model)
        self.width = self._find_width()
        self.hidden_width = self.width if self._hidden else None

    def new(self) -> SequenceState:
        return SequenceState(make_prompt_cache(self._model.language_model))

    def prefill(
        self, sequence: SequenceState, inputs: dict[str, Any], all_states: bool = False
    ) -> NetworkOutput:
        """Runs the whole prompt at once, as a model may attend both ways within it."""
        language_model = self._model.language_model
        with self._running(sequence):
            ids, mask, embeddings, extras = self._embed(inputs, sequence.cache)
            sequence.length = embeddings.shape[1]
            if isinstance(token := getattr(language_model, "bidirectional_image_token_id", None), int):
                extras["has_image_tokens"] = bool((ids == token).any())
            if mask is not None and getattr(language_model, "uses_token_padding_mask", False):
                mask = mask[:, -sequence.length :]
                extras.update({} if mask.all() else {"mask": mask})
            # Some models skip the last layers for tokens whose logits are not kept.
            extras["logits_to_keep"] = 0 if all_states else 1
            if "decoder_input_ids" in extras:
                return self._read(sequence, language_model(cache=sequence.cache, **extras), all_states)
            output = language_model(ids, inputs_embeds=embeddings, cache=sequence.cache, **extras)
            return self._read(sequence, output, all_states)

    def feed(self, sequence: SequenceState, tokens: list[int]) -> list[NetworkOutput]:
        """Feeds tokens one by one: given several, some models drop all but one or attend both ways."""
        outputs = []
        with self._running(sequence):
            for token in tokens:
                output = self._model.language_model(
                    mx.array([[token]]),
                    inputs_embeds=None,
                    cache=sequence.cache,
                    logits_to_keep=1,
                    **sequence.carried,
                )
                outputs.append(self._read(sequence, output, False))
        return outputs

    def pooled(self, inputs: dict[str, Any]) -> np.ndarray:
        """Gives the mean of the embeddings that the prompt's media became."""
        sequence = self.new()
        with self._running(sequence):
            ids, _, embeddings, extras = self._embed(inputs, sequence.cache)
            if "cross_attention_states" in extras:
                return _host(extras["cross_attention_states"]).reshape(-1, embeddings.shape[-1]).mean(axis=0)
            rows = _host(embeddings[0])
            placeholders = [getattr(self.config, name, None) for name in _PLACEHOLDER_IDS]
            is_media = np.isin(np.asarray(ids[0]), [one for one in placeholders if isinstance(one, int)])
            if len(rows) != len(is_media) or not is_media.any():
                # The model has put them in by itself: they are the rows that the text alone does not give.
                text = self._model.get_input_embeddings(mx.maximum(ids, 0), None).inputs_embeds
                known = {row.tobytes() for row in _host(text[0])}
                is_media = np.array([row.tobytes() not in known for row in rows])
            return np.asarray(rows[is_media].mean(axis=0))

    def _embed(self, inputs: dict[str, Any], cache: list[Any]) -> tuple[Any, Any, Any, dict[str, Any]]:
        """Gives the ids, their mask, their embeddings, and the language model's other inputs."""
        model, extras = self._model, unpacked(inputs)
        ids, pixels, mask = (
            extras.pop(name, None) for name in ("input_ids", "pixel_values", "attention_mask")
        )
        if pixels is not None and hasattr(model, "resolve_generation_inputs"):
            ids, mask = model.resolve_generation_inputs(ids, pixels, mask, extras)
        wanted = {"prompt_cache": cache} if getattr(model, "uses_prompt_cache_for_embeddings", False) else {}
        found = model.get_input_embeddings(ids, pixels, mask=mask, **wanted, **extras).to_dict()
        embeddings = found.pop("inputs_embeds")
        given = {
            name: extras[name] for name in ("position_ids", "rope_deltas") if extras.get(name) is not None
        }
        extras.update({name: value for name, value in found.items() if value is not None}, **given)
        return ids, mask, embeddings, extras

    def _read(self, sequence: SequenceState, output: Any, all_states: bool) -> NetworkOutput:
        carried = {
            name: getattr(output, name, None) for name in ("cross_attention_states", "encoder_outputs")
        }
        sequence.carried = dict([(name, value) for name, value in carried.items() if value is not None][:1])
        logits = output.logits[0, -1].astype(mx.float32)
        # A part of the cache that no logit depends on would otherwise grow a graph without end.
        mx.eval(logits, [layer.state for layer in sequence.cache if _is_filled(layer)])
        states = self._hidden.take() if self._hidden else mx.zeros((0, 0))
        return NetworkOutput(np.array(logits), _host(states if all_states else states[-1:]))

    @contextmanager
    def _running(self, sequence: SequenceState) -> Iterator[None]:
        self._state.put(sequence.changes)
        try:
            with self._kernels():
                yield
        finally:
            sequence.changes = self._state.take()

    def _find_width(self) -> int | None:
        try:
            with self._running(self.new()):
                return int(self._model.get_input_embeddings(mx.array([[0]]), None).inputs_embeds.shape[-1])
        except Exception:  # it must have an image, so its embeddings cannot be told from the text's
            return None


def _is_filled(cache: Any) -> bool:
    return cache is not None and getattr(cache, "keys", True) is not None


def _host(array: Any) -> np.ndarray:
    return np.array(array.astype(mx.float32))
