"""The general path: any model that mlx-vlm loads, through its own code, one sequence at a time."""

from contextlib import nullcontext

import mlx.core as mx

from vlmbatch.engine.runner import Runner
from vlmbatch.errors import VlmbatchError
from vlmbatch.models.checkpoint import Checkpoint
from vlmbatch.models.general.network import Network
from vlmbatch.models.general.prompter import GeneralPrompter
from vlmbatch.models.general.runner import GeneralRunner
from vlmbatch.models.prompter import Prompter
from vlmbatch.options import ModelOptions


def open_general(
    checkpoint: Checkpoint, options: ModelOptions, arithmetic: str | None
) -> tuple[Prompter, Runner]:
    """`arithmetic` is that of the tuned CPU kernels; with None, MLX's own run."""
    from mlx_vlm.generate.diffusion import is_diffusion_model

    if is_diffusion_model(checkpoint.model):
        raise VlmbatchError(f"The model {options.model} writes by diffusion, which vlmbatch cannot run.")
    if arithmetic:
        from vlmbatch.models.general.routing import route

        network = Network(checkpoint.model, route(checkpoint, arithmetic))
    else:
        mx.eval(checkpoint.model.parameters())
        network = Network(checkpoint.model, nullcontext)
    prompter = GeneralPrompter(checkpoint, options.detail, network.width, network.hidden_width)
    is_wide = arithmetic is not None or options.dtype == "float32"
    return prompter, GeneralRunner(network, prompter, itemsize=4 if is_wide else 2)
