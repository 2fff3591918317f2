"""Emits the kernel of a linear layer.

A task takes a block of rows and some panels of outputs. It packs its rows, unless its thread's last task or
the layer before did, then for each panel and block of inputs sums strips of rows in registers.
"""

from collections.abc import Iterator
from contextlib import nullcontext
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


@dataclass(frozen=True)
class _PanelBlock:
    """One block of a panel's weights. The next block comes from memory while this one is in use."""

    number: Value
    weights: Pointer
    scales: Pointer
    next_weights: Cursor
    next_scales: Cursor
    inputs: Cursor  # these three move from strip to strip
    input_scales: Cursor
    sums: Cursor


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
        rows, self.height, self.panels, width = (code.integer() for _ in range(4))
        self.norm_weight, self.norm_bias = code.pointer(), code.pointer()
        self.words, self.scales = code.pointer(I32), code.pointer()
        self.factors, self.bias = code.pointer(), code.pointer()
        residual, self.residual_stride = code.pointer(), code.integer()
        out, self.out_stride, self.outputs = code.pointer(), code.integer(), code.integer()
        across = (self.panels + width - 1) // width
        row_block, self.first_panel = code.task // across, code.task % across * width
        self.last_panel = code.minimum(self.first_panel + width, self.panels)
        first_row = row_block * self.height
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
        if spec.takes_packed:
            self.packed = _PackedRows(x, self.x_stride, first_row, self.blocks, self.depth)
        else:
            self.packed = _PackedRows(free, self.height, 0, self.blocks, self.depth)
        self.block_words = self.arithmetic.block // inputs_per_word(spec.form) * self.panel  # of weights
        self.strips = (self.rows + (STRIP - 1)) // STRIP
        # The strips share the prefetching of weights. In decoding they are so few that a step prefetches
        # several cache lines.
        steps = self.depth // _STEP
        self.pace = self.block_words // (self.strips * steps) + 1  # words in a step
        self.step_lines = -(-self.block_words // (16 * steps))

    def write(self) -> None:
        code = self.code
        if not self.spec.takes_packed:
            with code.when(self.last_name[0].differs(self.name)), code.loop(0, self.strips * STRIP) as row:
                self.pack(row)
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
        scales, next_scales = (self.group_scales(panel, (block + n) * self.arithmetic.block) for n in (0, 1))
        inputs, input_scales = map(Cursor, self.packed.places(block, code.value(0)))
        ahead = Cursor(words + size), Cursor(next_scales)
        state = _PanelBlock(block, weights, scales, *ahead, inputs, input_scales, Cursor(self.sums))
        later = self.panels - panel  # only the last panels prefetch inputs, and the last blocks outputs
        later = later if self.spec.packed_outputs else code.minimum(later, self.blocks - block)
        whole = (self.rows + 2) // STRIP * STRIP  # a last strip of up to three rows has its own code
        with code.loop(0, whole, STRIP) as first:
            with code.when(later <= STRIP):
                self.prefetch_inputs(panel, block, first)
                if not self.spec.packed_outputs:
                    self.prefetch_outputs(panel, block, first)
            self.sum_strip(state, STRIP)
        left = self.rows - whole
        for height, fits in ((3, left > 1), (1, (left > 0) & (left < 2))):
            with code.when(fits):
                self.sum_strip(state, height)

    def prefetch_inputs(self, panel: Value, block: Value, first: Value) -> None:
        """Each of the last panels prefetches a row of each strip that the thread's next task will take."""
        later, size = self.panels - 1 - panel, self.arithmetic.block
        with self.code.when(later < STRIP):
            row = self.height + first + later
            if self.spec.takes_packed:
                inputs, size = self.packed.places(block, row)[0], self.depth
            else:
                inputs = self.x + (row * self.x_stride + block * size)
            for line in range(0, size, 16):
                inputs.prefetch(line)

    def prefetch_outputs(self, panel: Value, block: Value, first: Value) -> None:
        """Each of the last blocks prefetches some rows of a strip, so that `finish` waits for no memory."""
        code, each = self.code, -(-STRIP // self.blocks)
        later = self.blocks - 1 - block
        with code.when(later * each < STRIP):
            for row in (first + later * each + offset for offset in range(each)):
                for column in (panel * self.width + line for line in range(0, self.width, 16)):
                    self.out.prefetch(row * self.out_stride + column, to_write=True)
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

    def sum_strip(self, block: _PanelBlock, height: int) -> None:
        """Adds one block's products to a strip's sums. Its parts are added up first, to be scaled once."""
        code, arithmetic, last = self.code, self.arithmetic, self.arithmetic.parts - 1
        words, row_scales = block.inputs.take(STRIP * self.depth), block.input_scales.take(STRIP)
        sums = block.sums.take(STRIP * self.panel)
        cursors = Cursor(words.of(I32)), Cursor(block.weights)
        all_scales, earlier = Cursor(block.scales), code.stack(I32, height * self.panel)

        def end(
            totals: list[list[Value]], scales: Pointer, is_first: bool, is_last: bool, adds: bool
        ) -> None:
            steps = [scales.load(column) for column in self.columns]
            for row, vectors in enumerate(totals):
                scale = row_scales[row]
                for column, total, step in zip(self.columns, vectors, steps, strict=True):
                    at, value = row * self.panel + column, arithmetic.end_part(code, total, step)
                    value = value if is_first else value + earlier.load(at)
                    if is_last:
                        before = sums.load(at) if adds else code.vector(0.0)
                        sums.store(at, arithmetic.finish(code, value, before, scale, step))
                    else:
                        earlier.store(at, value)

        # The few passes that we run would not remove a loop of one turn.
        with code.loop(0, arithmetic.parts) if last else nullcontext(code.value(0)) as part:
            scales = all_scales.take(2 * self.panel)
            totals = self.sum_part(block, height, scales, *cursors)
            for is_first, fits in ((True, part < 1), (False, (part > 0) & (part < last)))[: min(last, 2)]:
                with code.when(fits):
                    end(totals, scales, is_first, False, False)
            for adds, fits in ((False, block.number < 1), (True, block.number > 0)):
                with code.when(fits & (part >= last)):
                    end(totals, scales, not last, True, adds)

    def sum_part(
        self, block: _PanelBlock, height: int, scales: Pointer, inputs: Cursor, weights: Cursor
    ) -> list[list[Value]]:
        code, arithmetic = self.code, self.arithmetic
        block.next_scales.take(16).prefetch(0)
        starts = [arithmetic.start(code, scales + column) for column in self.columns]
        totals = [[Variable(start) for start in starts] for _ in range(height)]
        with code.loop(0, self.depth // arithmetic.parts, _STEP):
            lines, count = block.next_weights.take(self.pace), self.step_lines
            lines.prefetch(0)
            with code.when(self.strips < count):
                for line in range(1, count):
                    lines.prefetch(self.pace * line // count)
            words, panel = inputs.take(_STEP), weights.take(_STEP * self.panel)
            for word in range(_STEP):
                vectors = [panel.load(word * self.panel + column) for column in self.columns]
                for row in range(height):
                    repeated = words[word + row * self.depth].broadcast(code.lanes)
                    before = [total.get() for total in totals[row]]
                    sums = arithmetic.multiply_row(code, before, repeated, vectors)
                    for total, value in zip(totals[row], sums, strict=True):
                        total.set(value)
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
        """Turns a panel's sums into outputs."""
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
            for index, (value, column, mask) in enumerate(zip(values, columns, masks, strict=False)):
                if self.spec.activation:
                    value = activation(code, self.spec.activation, value, self.spec.arithmetic == "int8")
                value = value * values[count + index] if self.spec.gated else value
                out.store(column, value + residual.load(column, mask) if self.has_residual else value)


@kernel
def linear_kernel(code: KernelCode, spec: LinearSpec, has_residual: bool) -> None:
    _Matmul(code, spec, has_residual).write()
