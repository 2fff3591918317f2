"""Emits the kernel of a linear layer.

A task takes a block of rows and some panels of outputs. It packs its rows, unless its thread's last task or
the layer before did, then for each panel and block of inputs sums strips of rows in registers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmbatch.kernels.arithmetic import arithmetic_for, widen
from vlmbatch.kernels.functions import activation, normaliser
from vlmbatch.kernels.kernel import KernelCode, kernel
from vlmbatch.kernels.language import F32, I32, I64, Cursor, Pointer, Value, Variable
from vlmbatch.kernels.weights import inputs_per_word

STRIP = 6  # rows summed in registers at once
_STEP = 2  # words in a turn of the innermost loop; more overflow the cache of decoded instructions


@dataclass(frozen=True)
class LinearSpec:
    """Holds everything that is compiled into the kernel."""

    arithmetic: str
    form: str
    group: int
    inputs: int
    norm: tuple[bool, float] | None
    activation: str | None
    gated: bool
    takes_packed: bool = False  # the layer before has packed the rows
    packed_outputs: int = 0  # all the outputs, if this layer packs them for the next


class _PackedRows:
    """Rows of inputs as words [block, row, word], followed by their scales [block, row]."""

    def __init__(self, memory: Pointer, height: Value, first: Value | int, blocks: int, depth: int) -> None:
        self._height, self._depth = height, depth
        self._words, self._scales = memory + first * depth, memory + (height * (blocks * depth) + first)

    def places(self, block: Value, row: Value) -> tuple[Pointer, Pointer]:
        place = self._height * block + row
        return self._words + place * self._depth, self._scales + place


class _Matmul:
    """Emits the kernel, and unpacks the launch arguments of `Linear`."""

    def __init__(self, code: KernelCode, spec: LinearSpec, has_residual: bool) -> None:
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
        free = self.sums + self.height * self.panel
        self.width = self.panel // (1 + spec.gated)  # outputs of a panel
        if spec.packed_outputs:
            # The outputs wait in the scratch memory until they make a block of the next layer's inputs.
            self.next = arithmetic_for(spec.arithmetic, code.target, spec.packed_outputs)
            shape = spec.packed_outputs // self.next.block, self.next.block // self.next.per_word
            self.packed_out = _PackedRows(out, self.out_stride, first_row, *shape)
            self.out, self.out_stride = free, code.value(self.next.block)
            free += self.height * self.next.block
        source = (x, self.x_stride, first_row) if spec.takes_packed else (free, self.height, 0)
        self.packed = _PackedRows(*source, self.blocks, self.depth)
        self.block_words = self.arithmetic.block // inputs_per_word(spec.form) * self.panel  # of weights
        self.strips = (self.rows + (STRIP - 1)) // STRIP
        self.pace = (
            self.block_words // (self.strips * (self.depth // _STEP)) + 1
        )  # words prefetched in a step

    def write(self) -> None:
        code = self.code
        with code.when(self.last_name[0].differs(self.name)), code.loop(0, self.strips * STRIP) as row:
            if not self.spec.takes_packed:
                self.pack(row)
            for column in self.columns:
                self.sums.store(row * self.panel + column, code.vector(0.0))
        self.last_name[0] = self.name
        with code.loop(self.first_panel, self.last_panel) as panel:
            with code.loop(0, self.blocks) as block:
                self.sum_block(panel, block)
            if self.spec.packed_outputs:
                self.finish_packed(panel)
            else:
                self.finish(panel, self.out + panel * self.width)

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

        self.arithmetic.pack(code, self.blocks, blocks(), lambda block: self.packed.places(block, index))

    def sum_block(self, panel: Value, block: Value) -> None:
        code = self.code
        per_word, size = inputs_per_word(self.spec.form), self.block_words
        words = self.words + (panel * self.blocks + block) * size
        weights = words if per_word == self.arithmetic.per_word else self.widened(words, panel, block)
        # The next block's weights come from memory while this one's are in use.
        ahead, scales = Cursor(words + size), self.group_scales(panel, block * self.arithmetic.block)
        sums = Cursor(self.sums)
        self.scales_ahead = Cursor(self.group_scales(panel, (block + 1) * self.arithmetic.block))
        with code.loop(0, self.rows, STRIP) as first:
            left, strip_sums = self.rows - first, sums.take(STRIP * self.panel)
            if not self.spec.packed_outputs:
                self.prefetch_outputs(panel, block, first)
            for height, fits in ((STRIP, left > 3), (3, (left > 1) & (left <= 3)), (1, left <= 1)):
                with code.when(fits):
                    self.sum_strip(
                        height, *self.packed.places(block, first), weights, scales, ahead, strip_sums
                    )

    def prefetch_outputs(self, panel: Value, block: Value, first: Value) -> None:
        """Each of the last blocks prefetches some rows of a strip, so that `finish` waits for no memory."""
        code, each = self.code, -(-STRIP // self.blocks)
        later = self.blocks - 1 - block
        with code.when(later * each < STRIP):
            for row in (first + later * each + offset for offset in range(each)):
                for column in (panel * self.width + line for line in range(0, self.width, 16)):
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
        self,
        height: int,
        words: Pointer,
        row_scales: Pointer,
        weights: Pointer,
        scales: Pointer,
        ahead: Cursor,
        sums: Pointer,
    ) -> None:
        """Adds one block's products to a strip's sums. Its parts are added up first, to be scaled once."""
        code, arithmetic, last = self.code, self.arithmetic, self.arithmetic.parts - 1
        cursors = Cursor(words.of(I32)), Cursor(weights), ahead
        all_scales, earlier = Cursor(scales), code.stack(I32, height * self.panel)

        def end(totals: list[list[Value]], scales: Pointer, is_first: bool, is_last: bool) -> None:
            steps = [scales.load(column) for column in self.columns]
            for row, vectors in enumerate(totals):
                scale = row_scales[row]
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

    def finish_packed(self, panel: Value) -> None:
        """Finishes a panel, and after a block's last panel, packs the block for the next layer."""
        code, size = self.code, self.next.block
        block, column = panel * self.width // size, panel * self.width % size
        self.finish(panel, self.out + column)
        with code.when(column >= size - self.width), code.loop(0, self.rows, code.lanes) as first:

            def row(index: Value) -> Value:
                return code.minimum(first + index, self.rows - 1)

            def rows() -> Iterator[tuple[Value, list[Value]]]:
                with code.loop(0, code.lanes) as index:
                    yield index, (self.out + row(index) * size).load_pieces(code.pieces(size))

            self.next.pack(code, code.lanes, rows(), lambda index: self.packed_out.places(block, row(index)))

    def finish(self, panel: Value, out: Pointer) -> None:
        """Turns a panel's sums into outputs, and clears them."""
        code, columns = self.code, self.columns
        factors, biases = (
            [one.load(panel * self.panel + column) for column in columns] for one in (self.factors, self.bias)
        )
        count, first = self.width // code.lanes, panel * self.width
        masks = [code.first_lanes(self.outputs - first - column) for column in columns[:count]]
        all_sums, outs, residuals = map(Cursor, (self.sums, out, self.residual + first))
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
def linear_kernel(code: KernelCode, spec: LinearSpec, has_residual: bool) -> None:
    _Matmul(code, spec, has_residual).write()
