"""A linear layer in one pass: norm, matmul, bias, activation, gate and residual.

A task takes a block of rows and some panels of outputs. It packs its rows, unless its thread's last
task did, then for each panel and block of inputs sums strips of rows in registers.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vlmbatch.kernels.arithmetic import arithmetic_for, widen
from vlmbatch.kernels.buffers import empty
from vlmbatch.kernels.elementwise import Norm
from vlmbatch.kernels.functions import activation, normaliser
from vlmbatch.kernels.kernel import KernelCode, kernel, rows_of, stride
from vlmbatch.kernels.language import F32, I32, I64, Cursor, Pointer, Value, Variable
from vlmbatch.kernels.target import Target, host
from vlmbatch.kernels.threads import SCRATCH_BYTES, pool
from vlmbatch.kernels.weights import PackedWeights, Weights, inputs_per_word

_STRIP = 6  # rows summed in registers at once
_STEP = 2  # words in a turn of the innermost loop; more overflow the cache of decoded instructions
_MOST_ROWS = 132  # in a task
_MOST_SUMS = 3072  # under int8, which adds to them so often that they must stay in the first-level cache
_TASKS_PER_THREAD = 8
_launches = itertools.count(1 << 24, 1 << 24)  # plus a block's number, it names the rows that are packed


@dataclass(frozen=True)
class _LinearSpec:
    """Holds everything that is compiled into the kernel."""

    arithmetic: str
    form: str
    group: int
    inputs: int
    norm: tuple[bool, float] | None
    activation: str | None
    gated: bool


class Linear:
    """Computes `activation(norm(x) @ weights.T + bias)`. If gated, its first half gates its second."""

    def __init__(
        self,
        weights: Weights | PackedWeights,
        bias: np.ndarray | None = None,
        *,
        norm: Norm | None = None,
        activation: str | None = None,
        gated: bool = False,
        arithmetic: str = "float32",
        target: Target | None = None,
    ) -> None:
        target = target or host()
        if isinstance(weights, Weights):
            weights = pack(weights, arithmetic, gated, target)
        self.inputs, self.outputs = weights.inputs, weights.outputs
        self._words, self._scales, self._factors = weights.words, weights.scales, weights.factors
        order, per_panel = _output_order(self.outputs, gated, target), target.panel // (1 + gated)
        self._bias = np.zeros(len(order), np.float32) if bias is None else bias.astype(np.float32)[order]
        self._norm = (norm.weight, norm.bias) if norm else (None, None)
        # An odd number of cache lines in a row spreads a column over all the cache's sets.
        self._stride = (-(-len(self._words) * per_panel // 16) | 1) * 16
        self._most_rows = min(_MOST_ROWS, SCRATCH_BYTES // (5 * self.inputs + 1024) - _STRIP)
        if weights.arithmetic == "int8":
            self._most_rows = min(self._most_rows, _MOST_SUMS // target.panel)
        settings = (norm.centred, norm.eps) if norm else None
        spec = _LinearSpec(
            weights.arithmetic, weights.form, weights.group, self.inputs, settings, activation, gated
        )
        self.kernel, self._adding_kernel = _linear(target, spec, False), _linear(target, spec, True)

    def __call__(self, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
        x = rows_of(x)
        rows, panels = len(x), len(self._words)
        if x.shape[1] != self.inputs or (residual is not None and residual.shape != (rows, self.outputs)):
            raise ValueError(f"a layer from {self.inputs} to {self.outputs} values was given {x.shape}")
        out = empty(rows, self._stride)[:, : self.outputs]
        if rows:
            blocks = -(-rows // self._most_rows)
            height = -(-rows // (blocks * _STRIP)) * _STRIP
            blocks = -(-rows // height)
            # Only the last blocks are split among tasks, so that the threads end together.
            split = min(blocks, pool().size)
            width = -(-panels // -(-_TASKS_PER_THREAD * pool().size // split))
            residual = None if residual is None else rows_of(residual)
            inputs = x, stride(x), rows, height, blocks - split, panels, width
            weights = *self._norm, self._words, self._scales, self._factors, self._bias
            outputs = residual, 0 if residual is None else stride(residual), out, self._stride, self.outputs
            run = self.kernel if residual is None else self._adding_kernel
            run(blocks - split + split * -(-panels // width), *inputs, *weights, *outputs, next(_launches))
        return out


def pack(weights: Weights, arithmetic: str, gated: bool, target: Target) -> PackedWeights:
    precision = arithmetic_for(arithmetic, target, weights.inputs)
    weights = precision.prepare(weights, target)
    outputs = len(weights.words) // (1 + gated)
    order = _output_order(outputs, gated, target)
    words, scales = weights.panels(order, target.panel, precision.block)
    factors = np.ones(len(order), np.float32) if weights.factors is None else weights.factors[order]
    return PackedWeights(
        arithmetic, weights.form, weights.group, weights.inputs, outputs, words, scales, factors
    )


def _output_order(outputs: int, gated: bool, target: Target) -> np.ndarray:
    """Lists the matrix's row for each column of each panel. A gate shares a panel with what it gates."""
    per_panel = target.panel // (1 + gated)
    order = np.arange(-(-outputs // per_panel) * per_panel).clip(max=outputs - 1).reshape(-1, per_panel)
    return (np.hstack([order, order + outputs]) if gated else order).ravel()


@functools.cache
def is_fast(arithmetic: str) -> bool:
    """Says whether the processor has instructions for a precision, and they give the right sums."""
    if arithmetic == "float32":
        return True
    if not getattr(host(), arithmetic, None):
        return False
    x, weights = np.random.default_rng(0).standard_normal((2, 7, 128), np.float32)
    found = Linear(Weights.of("float32", weights), arithmetic=arithmetic)(x)
    return bool(np.abs(found - np.einsum("ik,jk->ij", x, weights)).max() < 1.0)


def precise_arithmetic(arithmetic: str, weights: Weights) -> str:
    """Chooses the precision of a layer that int8 would harm. Quantised weights keep their size."""
    if arithmetic != "int8":
        return arithmetic
    return "int16" if weights.scales is None and is_fast("int16") else "float32"


class _Matmul:
    """Emits the kernel, and unpacks the launch arguments of `Linear`."""

    def __init__(self, code: KernelCode, spec: _LinearSpec, has_residual: bool) -> None:
        self.code, self.spec, self.has_residual = code, spec, has_residual
        self.arithmetic = arithmetic_for(spec.arithmetic, code.target, spec.inputs)
        self.panel, self.columns = code.target.panel, range(0, code.target.panel, code.lanes)
        self.blocks = -(-spec.inputs // self.arithmetic.block)
        self.depth = self.arithmetic.block // self.arithmetic.per_word  # words of inputs in a block
        x, self.x_stride = code.pointer(), code.integer()
        rows, self.height, unsplit, panels, width = (code.integer() for _ in range(5))
        self.norm_weight, self.norm_bias = code.pointer(), code.pointer()
        self.words, self.scales = code.pointer(I32), code.pointer()
        self.factors, self.bias = code.pointer(), code.pointer()
        residual, self.residual_stride = code.pointer(), code.integer()
        out, self.out_stride, self.outputs = code.pointer(), code.integer(), code.integer()
        across, part = (panels + width - 1) // width, code.maximum(code.task - unsplit, 0)
        row_block = code.minimum(code.task, unsplit) + part // across
        first_row, self.first_panel = row_block * self.height, part % across * width
        self.last_panel = code.minimum(
            self.first_panel + code.select(code.task < unsplit, panels, width), panels
        )
        self.rows = code.minimum(rows - first_row, self.height)
        self.x, self.out = x + first_row * self.x_stride, out + first_row * self.out_stride
        self.residual = residual + first_row * self.residual_stride
        self.name, self.last_name = code.integer() + row_block, code.scratch.of(I64)
        self.sums = code.scratch + 16  # [row, panel]
        self.packed = self.sums + self.height * self.panel  # [block, row, word]
        self.row_scales = self.packed + self.height * (self.blocks * self.depth)  # [block, row]
        self.block_words = self.arithmetic.block // inputs_per_word(spec.form) * self.panel  # of weights
        self.strips = (self.rows + (_STRIP - 1)) // _STRIP
        self.pace = self.block_words // (self.strips * (self.depth // _STEP)) + 1  # words prefetched in a step

    def write(self) -> None:
        code = self.code
        with code.when(self.last_name[0].differs(self.name)), code.loop(0, self.strips * _STRIP) as row:
            self.pack(row)
            for column in self.columns:
                self.sums.store(row * self.panel + column, code.vector(0.0))
        self.last_name[0] = self.name
        with code.loop(self.first_panel, self.last_panel) as panel:
            with code.loop(0, self.blocks) as block:
                self.sum_block(panel, block)
            self.finish(panel)

    def pack(self, index: Value) -> None:
        """Packs one row. Rows past the end repeat the last, so that a short strip reads valid numbers."""
        code, size, inputs = self.code, self.arithmetic.block, self.spec.inputs
        row = self.x + code.minimum(index, self.rows - 1) * self.x_stride
        ahead = row + self.x_stride
        normalise = normaliser(code, row, inputs, *self.spec.norm) if self.spec.norm else None

        def read(at: Value | int, count: int) -> Value:
            mask = None if count >= code.lanes else code.first_lanes(count)
            value = row.load(at, mask)
            if not normalise:
                return value
            return code.fma(normalise(value), self.norm_weight.load(at, mask), self.norm_bias.load(at, mask))

        def blocks() -> Iterator[tuple[Value, list[Value]]]:
            for first, count in code.strips(inputs, size):
                for line in range(0, count, 16):
                    ahead.prefetch(first + line)
                values = [read(first + at, count - at) for at in range(0, size, code.lanes)]
                yield code.value(first // size), values

        def places(block: Value) -> tuple[Pointer, Pointer]:
            place = self.height * block + index
            return self.packed + place * self.depth, self.row_scales + place

        self.arithmetic.pack(code, self.blocks, blocks(), places)

    def sum_block(self, panel: Value, block: Value) -> None:
        code = self.code
        per_word, size = inputs_per_word(self.spec.form), self.block_words
        words = self.words + (panel * self.blocks + block) * size
        weights = words if per_word == self.arithmetic.per_word else self.widened(words, panel, block)
        # The next block's weights come from memory while this one's are in use.
        ahead, scales = Cursor(words + size), self.group_scales(panel, block * self.arithmetic.block)
        sums = Cursor(self.sums)
        self.scales_ahead = Cursor(self.group_scales(panel, (block + 1) * self.arithmetic.block))
        with code.loop(0, self.rows, _STRIP) as first:
            left, strip_sums = self.rows - first, sums.take(_STRIP * self.panel)
            self.prefetch_outputs(panel, block, first)
            for height, fits in ((_STRIP, left > 3), (3, (left > 1) & (left <= 3)), (1, left <= 1)):
                with code.when(fits):
                    self.sum_strip(height, block * self.height + first, weights, scales, ahead, strip_sums)

    def prefetch_outputs(self, panel: Value, block: Value, first: Value) -> None:
        """Each of the last blocks prefetches some rows of a strip, so that `finish` waits for no memory."""
        code, each = self.code, -(-_STRIP // self.blocks)
        width = self.panel // (1 + self.spec.gated)
        later = self.blocks - 1 - block
        with code.when(later * each < _STRIP):
            for row in (first + later * each + offset for offset in range(each)):
                for column in (panel * width + line for line in range(0, width, 16)):
                    self.out.prefetch(row * self.out_stride + column)
                    if self.has_residual:
                        self.residual.prefetch(row * self.residual_stride + column)

    def group_scales(self, panel: Value, first_input: Value) -> Pointer:
        group = self.spec.group or 1
        groups = -(-self.blocks * self.arithmetic.block // group)
        return self.scales + (panel * groups + first_input // group) * (2 * self.panel)

    def widened(self, words: Pointer, panel: Value, block: Value) -> Pointer:
        code, per_word = self.code, inputs_per_word(self.spec.form)
        floats = code.stack(F32, self.depth * self.panel)
        with code.loop(0, self.depth // per_word) as word:
            scales = self.group_scales(panel, block * self.depth + word * per_word)
            for column in self.columns:
                affine = (scales.load(column), scales.load(column + self.panel)) if self.spec.group else ()
                values = widen(code, self.spec.form, words.load(word * self.panel + column), *affine)
                for index, value in enumerate(values):
                    floats.store((word * per_word + index) * self.panel + column, value)
        return floats.of(I32)

    def sum_strip(
        self, height: int, place: Value, weights: Pointer, scales: Pointer, ahead: Cursor, sums: Pointer
    ) -> None:
        """Adds one block's products to a strip's sums. Its parts are added up first, to be scaled once."""
        code, arithmetic, last = self.code, self.arithmetic, self.arithmetic.parts - 1
        cursors = Cursor((self.packed + place * self.depth).of(I32)), Cursor(weights), ahead
        all_scales, earlier = Cursor(scales), code.stack(I32, height * self.panel)

        def end(totals: list[list[Value]], scales: Pointer, is_first: bool, is_last: bool) -> None:
            steps = [scales.load(column) for column in self.columns]
            for row, vectors in enumerate(totals):
                scale = self.row_scales[place + row]
                for column, total, step in zip(self.columns, vectors, steps, strict=True):
                    at, value = row * self.panel + column, arithmetic.end_part(code, total, step)
                    value = value if is_first else value + earlier.load(at)
                    if is_last:
                        sums.store(at, arithmetic.finish(code, value, sums.load(at), scale, step))
                    else:
                        earlier.store(at, value)

        if not last:
            return end(self.sum_part(height, scales, *cursors), scales, True, True)
        with code.loop(0, arithmetic.parts) as part:
            scales = all_scales.take(2 * self.panel)
            totals = self.sum_part(height, scales, *cursors)
            for index, fits in enumerate((part < 1, (part > 0) & (part < last), part >= last)):
                with code.when(fits):
                    end(totals, scales, index == 0, index == 2)

    def sum_part(
        self, height: int, scales: Pointer, inputs: Cursor, weights: Cursor, ahead: Cursor
    ) -> list[list[Value]]:
        code, arithmetic = self.code, self.arithmetic
        self.scales_ahead.take(16).prefetch(0)
        starts = [arithmetic.start(code, scales + column) for column in self.columns]
        totals = [[Variable(start) for start in starts] for _ in range(height)]
        with code.loop(0, self.depth // arithmetic.parts, _STEP):
            ahead.take(self.pace).prefetch(0)
            words, panel = inputs.take(_STEP), weights.take(_STEP * self.panel)
            for word in range(_STEP):
                vectors = [panel.load(word * self.panel + column) for column in self.columns]
                for row in range(height):
                    repeated = words[word + row * self.depth].broadcast(code.lanes)
                    for total, vector in zip(totals[row], vectors, strict=True):
                        total.set(arithmetic.multiply_add(code, total.get(), repeated, vector))
        return [[total.get() for total in row] for row in totals]

    def finish(self, panel: Value) -> None:
        """Turns a panel's sums into outputs, and clears them."""
        code, columns = self.code, self.columns
        factors, biases = (
            [one.load(panel * self.panel + column) for column in columns] for one in (self.factors, self.bias)
        )
        count = len(columns) // (1 + self.spec.gated)
        first = panel * (count * code.lanes)
        masks = [code.first_lanes(self.outputs - first - column) for column in columns[:count]]
        all_sums, outs, residuals = map(Cursor, (self.sums, self.out + first, self.residual + first))
        with code.loop(0, self.rows):
            sums, out = all_sums.take(self.panel), outs.take(self.out_stride)
            residual = residuals.take(self.residual_stride)
            values = list(map(code.fma, map(sums.load, columns), factors, biases))
            for column in columns:
                sums.store(column, code.vector(0.0))
            for index, (value, column, mask) in enumerate(zip(values, columns, masks, strict=False)):
                if self.spec.activation:
                    value = activation(code, self.spec.activation, value, self.spec.arithmetic == "int8")
                value = value * values[count + index] if self.spec.gated else value
                out.store(column, value + residual.load(column, mask) if self.has_residual else value)


@kernel
def _linear(code: KernelCode, spec: _LinearSpec, has_residual: bool) -> None:
    _Matmul(code, spec, has_residual).write()
