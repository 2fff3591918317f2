"""Sends the hot operations of any MLX model to the tuned CPU kernels. Activations are float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.general.routing.functions import routes
from vlmbatch.models.general.routing.layers import route_layers, uncompiled
from vlmbatch.models.patches import patched


def route(checkpoint: Checkpoint, arithmetic: str) -> Callable[[], AbstractContextManager[None]]:
    """Changes the checkpoint's own layers, and gives the context that its model is to run in."""
    route_layers(checkpoint.model, arithmetic, checkpoint.unread_modules())
    patches = [*uncompiled(), *routes(arithmetic)]  # the later one wins
    return lambda: patched(patches)
