"""Attention while generating. Its one query would fill few lanes, so they hold a head's dims."""

from vlmbatch.kernels.functions import HIDDEN, capped, exp
from vlmbatch.kernels.kernel import KernelCode, kernel
from vlmbatch.kernels.language import F32, I32, I64, Value, Variable

_AHEAD = 16  # keys: they and their values come from memory while earlier ones are in use


class _Task:
    """One key head of one sequence, in blocks of a key for each lane. The arguments are `attend`'s."""

    def __init__(self, code: KernelCode, dim: int, heads: int, group: int) -> None:
        self.code, self.dim, self.group, self.pieces = code, dim, group, code.pieces(dim)
        tasks, count, slots = code.pointer(I64), code.integer(), code.pointer(I64)
        head, task = code.task // count, tasks + code.task % count * 3
        token, self.slots = task[0] // group, slots + task[2]
        self.first, self.stop = (code.pointer(I32)[token].convert("sext", I64) for _ in range(2))
        queries, self.head_stride = code.pointer() + token * code.integer(), code.integer()
        self.queries = queries + head * group * self.head_stride
        self.keys, self.key_stride = code.pointer() + head * code.integer(), code.integer()
        self.values, self.value_stride = code.pointer() + head * code.integer(), code.integer()
        self.out = code.pointer() + (token * heads + head * group) * dim
        self.peaks, self.masses = (code.stack(F32, group * code.lanes) for _ in range(2))
        self.weights = code.stack(F32, code.lanes)

    def write(self, scale: float, softcap: float) -> None:
        code, lanes = self.code, self.code.lanes
        with code.loop(0, self.group) as query:
            self.peaks.store(query * lanes, code.vector(HIDDEN / 2))
            self.masses.store(query * lanes, code.vector(0.0))
            for at, mask in self.pieces:
                self.out.store(query * self.dim + at, code.vector(0.0), mask)
        with code.loop(self.first, self.stop, lanes) as block, code.loop(0, self.group) as query:
            scores = capped(code, self.score(block, query) * scale, softcap)
            seen = code.first_lanes(self.stop - block)
            self.gather(block, query, self.weigh(query, code.select(seen, scores, HIDDEN)))
        with code.loop(0, self.group) as query:
            out = self.out + query * self.dim
            inverse = 1.0 / code.reduce(self.masses.load(query * lanes), Value.__add__)
            for at, mask in self.pieces:
                out.store(at, out.load(at, mask) * inverse, mask)

    def slot(self, key: Value) -> Value:
        """Keys past the last repeat it."""
        return self.slots[self.code.minimum(key, self.stop - 1)]

    def score(self, block: Value, query: Value) -> Value:
        code, sums = self.code, []
        own = (self.queries + query * self.head_stride).load_pieces(self.pieces)
        for lane in range(code.lanes):
            key, total = self.keys + self.slot(block + lane) * self.key_stride, code.vector(0.0)
            for left, right in zip(own, key.load_pieces(self.pieces), strict=True):
                total = code.fma(left, right, total)
            sums.append(total)
        even, odd = (list(range(half, 2 * code.lanes, 2)) for half in range(2))
        while len(sums) > 1:  # in the end, lane n holds the sum of vector n
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [left.shuffle(even, right) + left.shuffle(odd, right) for left, right in pairs]
        return sums[0]

    def weigh(self, query: Value, scores: Value) -> Value:
        """Stores the block's weights, and gives how much the earlier blocks' fade."""
        code, place = self.code, query * self.code.lanes
        peak = code.maximum(code.reduce(scores, code.maximum), self.peaks.load(place))
        fade, weights = exp(code, self.peaks.load(place) - peak), exp(code, scores - peak)
        self.peaks.store(place, peak)
        self.masses.store(place, code.fma(self.masses.load(place), fade, weights))
        self.weights.store(0, weights)
        return fade

    def gather(self, block: Value, query: Value, fade: Value) -> None:
        code, out = self.code, self.out + query * self.dim
        totals = [Variable(total * fade) for total in out.load_pieces(self.pieces)]
        with code.loop(0, code.lanes) as lane:
            self.fetch(block + lane + _AHEAD, query)
            value = self.values + self.slot(block + lane) * self.value_stride
            for total, vector in zip(totals, value.load_pieces(self.pieces), strict=True):
                total.set(code.fma(vector, self.weights[lane], total.get()))
        for total, (at, mask) in zip(totals, self.pieces, strict=True):
            out.store(at, total.get(), mask)

    def fetch(self, key: Value, query: Value) -> None:
        """Each query asks for its share of the lines, so that memory is busy all the time."""
        lines, slot = -(-self.dim // 16), self.slot(key)
        for turn in range(0, lines, self.group):
            at = self.code.minimum(query + turn, lines - 1) * 16
            self.keys.prefetch(slot * self.key_stride + at)
            self.values.prefetch(slot * self.value_stride + at)


@kernel
def attend_to_generate(code: KernelCode, dim: int, heads: int, group: int, scale: float, cap: float) -> None:
    _Task(code, dim, heads, group).write(scale, cap)
