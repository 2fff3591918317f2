"""Sends the hot operations of any MLX model to the tuned CPU kernels. Activations are float32."""

import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from vlmbatch.kernels.matmul import Linear
from vlmbatch.models.adapters import is_adapted
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.experts import part_of
from vlmbatch.models.general.routing.functions import routes
from vlmbatch.models.general.routing.host import floats, or_mlx, values
from vlmbatch.models.ops.tuned import host_array, packed_weights
from vlmbatch.models.patches import Patch, override, patched, unpatched
from vlmbatch.models.tied import is_untied

_MATRIX = ("weight", "scales", "biases")
_TOWER_BLOCK = re.compile(r"^(vision|visual).*\.\d+\.")  # the only layers that int8 is safe for
_Pack = Callable[[Any], Linear]
_COMPILED = type(mx.compile(lambda: None))


def route(checkpoint: Checkpoint, arithmetic: str) -> Callable[[], AbstractContextManager[None]]:
    """Changes the checkpoint's own layers, and gives the context that its model is to run in."""
    _route_layers(checkpoint.model, arithmetic, checkpoint.unread_modules())
    patches = [*uncompiled(), *routes(arithmetic)]  # the later one wins
    return lambda: patched(patches)


def _route_layers(model: nn.Module, arithmetic: str, unread: dict[str, Any]) -> None:
    """Packs the large layers. `unread` are copies of the modules whose weights are still on disk.

    Models look at their layers' weights, mostly for the type or shape. A packed layer is left its copy's,
    which take no memory unless their values are wanted too.
    """
    packed = []
    for name, module in model.named_modules():
        for attribute, value in list(vars(module).items()):
            if source := source_of(value):
                vars(module)[attribute] = _by_name(value, source)
        if type(module) is nn.SiLU:
            override(module, "__call__", lambda _, __, x: nn.silu(x))
        elif route := _ROUTES.get(type(module).__call__):
            allows_int8 = _TOWER_BLOCK.search(name)
            route(module, functools.partial(_pack, arithmetic=arithmetic, is_precise=not allows_int8))
            if name in unread and not is_adapted(module):
                dict.update(
                    module, {key: unread[name][key] for key in _MATRIX if module.get(key) is not None}
                )
            packed.append(module)
    model.set_dtype(mx.float32)  # lazily, so the weights that the kernels hold are never widened
    for module in packed:
        vars(module)["packed_weight"] = module.weight


def _by_name(compiled: Any, source: Callable[..., Any]) -> Callable[..., Any]:
    """A module that holds `nn.gelu`, say, must look it up anew to find the route."""
    name = source.__name__ if inspect.isfunction(source) else ""
    return (lambda *x: getattr(nn, name)(*x)) if unpatched(getattr(nn, name, None)) is compiled else source


def _reroute(module: nn.Module, method: str, route: Callable[..., Any]) -> None:
    def call(original: Callable[..., Any], self: Any, *arguments: Any, **keywords: Any) -> Any:
        unrouted = functools.partial(original, self)
        # Some models swap weights as they run, to suit the row's media.
        is_packed = self["weight"] is self.packed_weight
        return route(unrouted, *arguments, **keywords) if is_packed else unrouted(*arguments, **keywords)

    override(module, method, call)


def _pack(module: nn.Module, arithmetic: str, is_precise: bool) -> Linear:
    bias = host_array(module["bias"]) if module.get("bias") is not None else None
    return Linear(packed_weights([module], arithmetic, is_precise), bias)


def _project(linear: Linear, x: Any) -> np.ndarray:
    return linear(floats(x).reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def _route_linear(module: nn.Module, pack: _Pack) -> None:
    _reroute(module, "__call__", or_mlx(functools.partial(_project, pack(module))))


def _route_embedding(module: nn.Module, pack: _Pack) -> None:
    table = part_of(module, slice(None))  # in the checkpoint's own type, as it is large
    head = functools.cache(lambda: pack(table))  # only a tied table is ever used as one
    _reroute(module, "__call__", lambda _, ids: table(ids).astype(mx.float32))
    if not is_untied(module):
        _reroute(module, "as_linear", or_mlx(lambda x: _project(head(), x)))


def _route_experts(module: nn.Module, pack: _Pack) -> None:
    experts = [pack(part_of(module, at)) for at in range(len(module.weight))]

    def route(x: Any, indices: Any, sorted_indices: bool = False) -> np.ndarray:
        shape = np.broadcast_shapes(x.shape[:-2], indices.shape)
        rows = np.broadcast_to(floats(x), (*shape, *x.shape[-2:]))
        chosen = np.broadcast_to(values(indices), shape)
        out = np.empty((*rows.shape[:-1], experts[0].outputs), np.float32)
        for expert in np.unique(chosen):
            own = chosen == expert
            out[own] = experts[expert](rows[own].reshape(-1, x.shape[-1])).reshape(-1, *out.shape[-2:])
        return out

    _reroute(module, "__call__", or_mlx(route))


# By `__call__`, so that a subclass that computes something else is left to the functions' routes.
_ROUTES = {
    layer.__call__: route
    for route, layers in [
        (_route_linear, (nn.Linear, nn.QuantizedLinear)),
        (_route_embedding, (nn.Embedding, nn.QuantizedEmbedding)),
        (_route_experts, (SwitchLinear, QuantizedSwitchLinear)),
    ]
    for layer in layers
}


def uncompiled() -> Iterator[Patch]:
    """Patches that run them as plain Python. `mx.disable_compile` would do so for every thread."""
    for package, module in list(sys.modules.items()):
        if package.startswith(("mlx.nn", "mlx_vlm.models")):
            for name, value in list(vars(module).items()):
                if source := source_of(unpatched(value) if inspect.isfunction(value) else value):
                    yield module, name, functools.partial(_call, source)


def source_of(function: Any) -> Callable[..., Any] | None:
    """MLX shows a compiled function's source only to the garbage collector, after its inputs and outputs."""
    if type(function) is _COMPILED:
        match gc.get_referents(function):
            case [_, None, None, source] if callable(source):
                return source
    return None


def _call(source: Callable[..., Any], _: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return source(*arguments, **keywords)
