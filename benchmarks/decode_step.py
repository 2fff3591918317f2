"""How close a decode step comes to the limits of the memory's bandwidth and of the processor's peak.

The matmuls' limit is the longer of the time to read their weights, and the time to multiply at the integer
peak, where 16 bits count twice. Attention's limit, which comes on top, is the time to read the cache.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.common import CAPTION_MODEL, print_table
from benchmarks.matmul_peak import Work, integer_peak
from benchmarks.timing import in_turns, seconds_of
from vlmbatch.engine.runner import Chunk
from vlmbatch.models import devices
from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session

_ROWS, _CONTEXT, _ROUNDS = (1, 8, 64), 256, 40
_READ, _PIECE, _STREAMS = 1 << 30, 1 << 21, 4  # bytes in all and in a task, and places that it reads at once


def reading() -> Work:
    from vlmbatch.kernels.kernel import KernelCode, kernel
    from vlmbatch.kernels.language import I32, Variable
    from vlmbatch.kernels.target import host

    @kernel
    def read(code: KernelCode) -> None:
        words, length = code.pointer(I32) + code.task * (_PIECE // 4), _PIECE // 4 // _STREAMS
        total = Variable(code.vector(0, I32))
        with code.loop(0, length, code.lanes) as at:
            for stream in range(_STREAMS):
                total.set(total.get() + words.load(at + stream * length))
        code.scratch.of(I32).store(4 * code.lanes, total.get())  # past what the matmul keeps there

    return partial(read(host()), _READ // _PIECE, np.ones(_READ, np.uint8)), _READ


def step_of(session: Any, rows: int) -> Callable[[], None]:
    """Gives a step of so many answers, with its logits. It takes its tokens back, so each call is alike."""
    runner, prompt = session.service.engine.runner, session.prompter.prompt(["word " * _CONTEXT])
    contexts, tokens = [runner.fork(None) for _ in range(rows)], prompt.tokens[:_CONTEXT]
    for context in contexts:
        runner.forward([Chunk(context, prompt, 0, _CONTEXT, tokens, 0, None)], None)

    def step() -> None:
        chunks = [Chunk(context, prompt, _CONTEXT, 1, None, 1, None) for context in contexts]
        runner.logits(runner.forward(chunks, np.array(tokens[-rows:])))
        for context in contexts:
            runner.rewind(context, 1)

    return step


def weight_bytes(runner: Any) -> int:
    decoder = runner._decoder
    heads, width = decoder.layers[0].mixer.heads, decoder.width
    layers = len(decoder.layers) * width * (2 * (heads.queries + heads.keys) * heads.dim + 3 * decoder.widest)
    return int(layers * (1 if decoder.rounds_answers else 2) + 2 * width * decoder.vocabulary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=CAPTION_MODEL, help="a SmolVLM of 256M or 500M")
    model = parser.parse_args().model
    if not devices.is_tuned("auto") or devices.arithmetic("int8", "auto") != "int8":
        print("The int8 kernels do not run on this device.")
        return
    (read, size), (multiply, count), lines = reading(), integer_peak(), []
    with Session(ModelOptions(model, dtype="int8")) as session:
        runner = session.service.engine.runner
        calls = {"read": read, "multiply": multiply} | {rows: step_of(session, rows) for rows in _ROWS}
        seconds = in_turns({name: partial(seconds_of, call) for name, call in calls.items()}, _ROUNDS)
        weights = weight_bytes(runner)
    bandwidth, peak = size / np.median(seconds["read"]), count / np.median(seconds["multiply"])
    for rows in _ROWS:
        step = np.median(seconds[rows])
        matmuls = weights / bandwidth, rows * 2 * weights / peak
        attention = rows * _CONTEXT * runner.costs.cached_token / bandwidth
        times = (f"{1e3 * one:.1f}" for one in (step, *matmuls, attention))
        lines.append([rows, *times, f"{(max(matmuls) + attention) / step:.0%}"])
    print(f"The memory gives {bandwidth / 1e9:.1f} GB/s, and the integer peak is {peak / 1e9:.0f} GOPS.")
    print_table(
        ["Rows", "A step, ms", "Reading weights", "Multiplying", "Reading the cache", "Share of the limit"],
        lines,
    )


if __name__ == "__main__":
    main()
