"""The best float32 matmul rate of this machine, and the matmuls that a run needed."""

import time
from typing import Any

import numpy as np

from benchmarks.timing import Timing
from vlmbatch.models import devices


def matmul_peak() -> float:
    """Measures the best float32 rate of any library here, on the tower's shapes and a large square."""
    import mlx.core as mx
    import torch

    from vlmbatch import machine

    torch.set_num_threads(machine.cores())
    rates = []
    for height, inner, width in [(1024, 768, 3072), (1024, 768, 768), (2048, 2048, 2048)]:
        x, w = (
            np.random.default_rng(0).standard_normal((size, inner), np.float32) for size in (height, width)
        )
        ways = [lambda x=x, w=w: x @ w.T, lambda x=x, w=w: torch.from_numpy(x) @ torch.from_numpy(w).T]
        if devices.is_tuned("auto"):
            from vlmbatch.kernels.matmul import Linear
            from vlmbatch.kernels.weights import Weights

            layer = Linear(Weights.of("float32", w))
            ways.append(lambda x=x, layer=layer: layer(x))
        else:
            on_device = mx.array(x), mx.array(w)
            ways.append(lambda pair=on_device: mx.eval(pair[0] @ pair[1].T))
        for way in ways:
            rates.append(2 * height * inner * width / min(_seconds(way) for _ in range(12)))
    return max(rates)


def _seconds(work: Any) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def operations(config: Any, timing: Timing) -> float:
    """Counts the operations of SmolVLM's matmuls, less the language model's attention."""
    vision, text = config.vision_config, config.text_config
    patches, width = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    layer = width * (4 * width + 2 * vision.intermediate_size + 2 * patches)
    tile = patches * (
        vision.num_hidden_layers * layer + width * (3 * vision.patch_size**2 + text.hidden_size)
    )
    shared = text.num_key_value_heads / text.num_attention_heads
    token = (
        text.num_hidden_layers
        * text.hidden_size
        * (text.hidden_size * (2 + 2 * shared) + 3 * text.intermediate_size)
    )
    head, decoded = text.hidden_size * text.vocab_size, timing.tokens["decode"]
    return float(2 * (timing.tiles * tile + (timing.tokens["prefill"] + decoded) * token + decoded * head))
