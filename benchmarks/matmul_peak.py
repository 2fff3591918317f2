"""How close the vision tower's kernels come to this processor's integer peak.

The peak is the rate of the int8 kernel's multiply and add instructions alone, on numbers in the first-level
cache. The tower's layers also normalise, round, rescale and activate. `workloads` uses the float32 peak.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.common import print_table
from benchmarks.timing import Timing, in_turns, seconds_of
from vlmbatch import machine
from vlmbatch.models import devices

_TOKENS, _WIDTH, _HEADS = 1024, 768, 12  # of SmolVLM's tower, for one tile
_ROWS, _DEPTH, _REPEATS = 6, 64, 4000  # of the peak's tile, which takes half of the first-level cache
_ROUNDS = 300
Work = tuple[Callable[[], object], int]  # a call, and the operations in it


def integer_peak() -> Work:
    from vlmbatch.kernels.arithmetic import arithmetic_for
    from vlmbatch.kernels.buffers import empty
    from vlmbatch.kernels.functions import tile_product
    from vlmbatch.kernels.kernel import KernelCode, kernel
    from vlmbatch.kernels.language import I32, Value
    from vlmbatch.kernels.target import host

    @kernel
    def multiply(code: KernelCode) -> None:
        arithmetic, words, out = (
            arithmetic_for("int8", code.target, 0),
            code.pointer(I32),
            code.scratch.of(I32),
        )

        def multiply_add(word: Value, vector: Value, total: Value) -> Value:
            return arithmetic.multiply_add(code, total, word, vector)

        def column(step: Value) -> list[Value]:
            return [words[step + row * _DEPTH] for row in range(_ROWS)]

        with code.loop(0, _REPEATS):
            starts = [[arithmetic.start(code, words)] * code.target.vectors] * _ROWS
            totals = tile_product(starts, _DEPTH, column, words, multiply_add)
            for index, total in enumerate(total for row in totals for total in row):
                out.store((index + 4) * code.lanes, total)  # past what the matmul keeps there

    tasks, words = 8 * machine.cores(), empty(_DEPTH, host().panel, dtype=np.int32)
    words[:] = np.random.default_rng(0).integers(2**31, size=words.shape)
    return partial(multiply(host()), tasks, words), tasks * _REPEATS * _ROWS * _DEPTH * host().panel * 8


def tower_layer() -> dict[str, Work]:
    """Builds the steps of one layer, on random numbers."""
    from vlmbatch.kernels.attention import attend_within
    from vlmbatch.kernels.elementwise import Norm
    from vlmbatch.kernels.matmul import Linear
    from vlmbatch.kernels.weights import Weights

    def numbers(*shape: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def layer(inputs: int, outputs: int, **fused: Any) -> Linear:
        return Linear(Weights.of("float32", numbers(outputs, inputs)), arithmetic="int8", **fused)

    x, norm = numbers(_TOKENS, _WIDTH), Norm(numbers(_WIDTH), numbers(_WIDTH), 1e-6, True)
    qkv, out = layer(_WIDTH, 3 * _WIDTH, norm=norm), layer(_WIDTH, _WIDTH)
    up, down = layer(_WIDTH, 4 * _WIDTH, norm=norm, activation="gelu_tanh"), layer(4 * _WIDTH, _WIDTH)
    heads, mlp = qkv(x).reshape(_TOKENS, 3 * _HEADS, -1), up.then(down)
    return {
        "The tower's matmuls": (lambda: (qkv(x), mlp(out(x, x), x)), 24 * _TOKENS * _WIDTH**2),
        "Its attention": (partial(attend_within, heads, 1, 1e-4, "int8"), 4 * _TOKENS**2 * _WIDTH),
    }


def matmul_peak() -> float:
    """Measures the best float32 rate of any library here, on the tower's shapes and a large square."""
    import mlx.core as mx
    import torch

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
            rates.append(2 * height * inner * width / min(seconds_of(way) for _ in range(12)))
    return max(rates)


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


def main() -> None:
    if not devices.is_tuned("auto") or devices.arithmetic("int8", "auto") != "int8":
        print("The int8 kernels do not run on this device.")
        return
    work = {"Integer peak": integer_peak(), **tower_layer()}
    seconds = in_turns({name: partial(seconds_of, call) for name, (call, _) in work.items()}, _ROUNDS)
    rates = {name: count / np.array(seconds[name]) / 1e9 for name, (_, count) in work.items()}
    peak = rates["Integer peak"]
    print_table(
        [f"Threads: {machine.cores()}", "Best GOPS", "Of the best peak", "Of each round's peak, median"],
        [
            (name, f"{own.max():.0f}", f"{own.max() / peak.max():.1%}", f"{np.median(own / peak):.1%}")
            for name, own in rates.items()
        ],
    )


if __name__ == "__main__":
    main()
