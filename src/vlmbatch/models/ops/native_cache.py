"""Attention over a cache of keys and values, in MLX arrays.

Each row has one lane, which holds every token of its branches once. Prefill writes into the lane and
generation goes on in it. Lanes lie side by side in a block, so that one call attends for all that generate.
Lengths are rounded up to a few sizes, as CUDA builds a plan for each shape of attention that it meets.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from vlmbatch.engine.runner import CacheHandle, Chunk
from vlmbatch.models.groups import as_index, end_to_end
from vlmbatch.models.ops import Heads

_COMMON_LANE = 2048  # rows up to this length share a block, and longer ones those within a factor of two
_HEADROOM = 128  # tokens that a block grows by, beyond what is needed now


def bucket(size: int, least_step: int = 64, per_octave: int = 8) -> int:
    """Rounds up to one of `per_octave` sizes between two powers of two."""
    step = max(least_step, (1 << int(size).bit_length()) // 2 // per_octave)
    return size + -size % step


def footprint(capacities: Iterable[int]) -> int:
    """Gives the cached tokens that lanes of these lengths take, as a block is as wide as its longest."""
    blocks: dict[int, list[int]] = {}
    for capacity in capacities:
        blocks.setdefault(_length_class(capacity), []).append(capacity)
    return sum(len(lanes) * bucket(max(lanes)) for lanes in blocks.values())


def _length_class(capacity: int) -> int:
    return int(max(0, capacity - 1) // _COMMON_LANE).bit_length()


@dataclass(eq=False)
class _Lane:
    block: "_Block"
    taken: np.ndarray  # a flag for each slot that the row may use
    extent: int  # the end of the slots that it has used, or that its prompt will
    contexts: set[CacheHandle] = field(default_factory=set)
    index: int = -1  # in the block, once it has a place


class _Block:
    """Holds the keys and the values of each layer as [lane, head, slot, dim]."""

    def __init__(self, layers: Sequence[Heads], dtype: mx.Dtype) -> None:
        self._layers, self._dtype = layers, dtype
        self.arrays: list[list[mx.array]] = []
        self.lanes: list[_Lane] = []
        self.count = self.width = self._dirty = 0  # lanes from `_dirty` on hold only zeros

    def tight_shape(self) -> tuple[int, int]:
        widest = max(min(len(lane.taken), lane.extent + _HEADROOM) for lane in self.lanes)
        return len(self.lanes), bucket(widest)

    def roomy_shape(self) -> tuple[int, int]:
        """Gives the present shape while it suits, or else one with room to grow."""
        count, width = self.tight_shape()
        if count <= self.count < 4 * count and max(lane.extent for lane in self.lanes) <= self.width:
            return self.count, self.width
        return bucket(count, 1, 1), width

    def arrange(self, count: int, width: int) -> None:
        """Takes on a shape, and gives each new lane a place that holds zeros."""
        placed = [lane for lane in self.lanes if lane.index >= 0]
        if (count, width) != (self.count, self.width):
            self._resize(count, width, sorted(placed, key=lambda lane: lane.index))
        free = sorted(set(range(count)) - {lane.index for lane in placed})[: len(self.lanes) - len(placed)]
        for lane, index in zip([lane for lane in self.lanes if lane.index < 0], free, strict=True):
            lane.index = index
        # A NaN that another row has left would pass through any mask.
        if dirty := [index for index in free if index < self._dirty]:
            reused = mx.array(dirty)
            for array in self.state():
                array[reused] = 0
        self._dirty = max([self._dirty, *(index + 1 for index in free)])

    def state(self) -> list[mx.array]:
        return [array for pair in self.arrays for array in pair]

    def _resize(self, count: int, width: int, placed: list[_Lane]) -> None:
        """Copies the lanes that are in use to the front of new arrays."""
        if placed:
            kept = as_index(mx, np.array([lane.index for lane in placed]))
            more = [(0, count - len(placed)), (0, 0), (0, max(0, width - self.width)), (0, 0)]
            self.arrays = [[mx.pad(one[:, :, :width][kept], more) for one in pair] for pair in self.arrays]
        else:
            shapes = [(count, heads.keys, width, heads.dim) for heads in self._layers]
            self.arrays = [[mx.zeros(shape, self._dtype) for _ in "kv"] for shape in shapes]
        self.count, self.width, self._dirty = count, width, len(placed)
        for index, lane in enumerate(placed):
            lane.index = index


@dataclass(frozen=True)
class _Piece:
    """A chunk, with its lane and the indices of its tokens in the step."""

    chunk: Chunk
    lane: _Lane
    tokens: np.ndarray


@dataclass(frozen=True)
class _AttentionCall:
    """One call of MLX's attention. Some of its queries and keys are padding."""

    block: _Block
    lanes: slice
    keys: int
    queries: mx.array | slice  # the step's tokens, as many for each lane
    mask: mx.array | str
    results: mx.array | slice  # which of the queries are real
    tokens: np.ndarray  # and which of the step's tokens those are


class LaneCache:
    def __init__(self, layers: Sequence[Heads], dtype: mx.Dtype, slots: int) -> None:
        self._layers, self._dtype, self._most_slots = layers, dtype, slots
        self._blocks: dict[object, _Block] = {}
        self._rows: dict[object, _Lane] = {}
        self._owners: dict[CacheHandle, object] = {}  # each sequence's row

    def begin(self, chunks: Sequence[Chunk]) -> None:
        known, self._pieces, self._length = set(self._rows.values()), [], 0
        for chunk in chunks:
            tokens = np.arange(self._length, self._length + chunk.length)
            self._pieces.append(_Piece(chunk, self._allot(chunk), tokens))
            self._length += chunk.length
        self._arrange()
        for lane, chunk in {one.lane: one.chunk for one in self._pieces if one.lane not in known}.items():
            if shared := chunk.context.inherited:
                source = self._rows[self._owners[chunk.context.parent]]
                for array, prefix in zip(lane.block.state(), source.block.state(), strict=True):
                    array[lane.index, :, :shared] = prefix[source.index, :, :shared]
        self._writes = list(self._plan_writes())
        self._calls: dict[int | None, tuple[list[_AttentionCall], mx.array | slice]] = {}
        self._head_numbers = {keys: mx.arange(keys) for keys in {heads.keys for heads in self._layers}}

    def narrow(self, chunks: Sequence[Chunk]) -> None:
        lanes = [self._rows[self._owners[chunk.context]] for chunk in chunks]
        self._pieces = list(map(_Piece, chunks, lanes, end_to_end([chunk.length for chunk in chunks])))
        self._length, self._calls = sum(chunk.length for chunk in chunks), {}

    def store_and_attend(
        self, layer: int, heads: Heads, queries: mx.array, keys: mx.array, values: mx.array
    ) -> mx.array:
        # The cache is written before it is read: with a read pending, MLX would write to a copy.
        for block, tokens, lanes, slots in self._writes if keys.size else ():
            for array, entries in zip(block.arrays[layer], (keys, values), strict=True):
                array[lanes, self._head_numbers[heads.keys], slots] = entries[tokens]
        if heads.window not in self._calls:
            planned = list(self._plan_calls(heads.window))
            order = np.concatenate([call.tokens for call in planned]).argsort()
            self._calls[heads.window] = planned, as_index(mx, order)
        (calls, back), parts, self._queries = self._calls[heads.window], [], queries
        for call in calls:
            cached = [array[call.lanes, :, : call.keys] for array in call.block.arrays[layer]]
            own = queries[call.queries].reshape(len(cached[0]), -1, heads.queries, heads.dim)
            attended = _attention(own.swapaxes(1, 2), cached[0], cached[1], heads, call.mask)
            parts.append(attended.swapaxes(1, 2).reshape(-1, heads.queries * heads.dim)[call.results])
        return (mx.concatenate(parts) if len(parts) > 1 else parts[0])[back]

    def probe(self, layer: int, token: int, slots: np.ndarray) -> tuple[mx.array, mx.array]:
        lane = next(one.lane for one in self._pieces if one.tokens[-1] >= token)
        keys = lane.block.arrays[layer][0][lane.index][:, mx.array(slots)]
        return self._queries[token].astype(mx.float32), keys.astype(mx.float32)

    def read(self, context: CacheHandle, slots: np.ndarray) -> list[mx.array]:
        lane, index = self._rows[self._owners[context]], mx.array(slots[:, None], mx.int32)
        lanes = mx.full(index.shape, lane.index, mx.int32)
        return [array[lanes, self._head_numbers[array.shape[1]], index] for array in lane.block.state()]

    def write(self, entries: list[mx.array]) -> None:
        ((block, _, lanes, slots),) = self._writes
        for array, own in zip(block.state(), entries, strict=True):
            array[lanes, self._head_numbers[array.shape[1]], slots] = own

    def release(self, context: CacheHandle) -> None:
        lane = self._rows[row := self._owners.pop(context)]
        lane.taken[context.slots[context.inherited :]] = False
        lane.contexts.remove(context)
        if not lane.contexts:
            del self._rows[row]
            lane.block.lanes.remove(lane)
        if not lane.block.lanes:
            lane.block.arrays = []  # the last step's plans still refer to the block
            self._blocks = {key: block for key, block in self._blocks.items() if block.lanes}

    def rewind(self, context: CacheHandle, count: int) -> None:
        self._rows[self._owners[context]].taken[context.slots[-count:]] = False

    def state(self) -> list[mx.array]:
        return [array for block in self._blocks.values() for array in block.state()]

    def _allot(self, chunk: Chunk) -> _Lane:
        """Gives a chunk's tokens the first free slots of their row's lane."""
        context = chunk.context
        row = self._owners[context] = chunk.row or context
        if row not in self._rows:
            # A prefix that rows share has a block of its own, as a copy within one would copy it all.
            key = _length_class(chunk.capacity) if chunk.row else context
            block = self._blocks[key] = self._blocks.get(key) or _Block(self._layers, self._dtype)
            taken = np.arange(chunk.capacity) < context.inherited
            self._rows[row] = _Lane(block, taken, min(len(chunk.prompt.tokens), chunk.capacity))
            block.lanes.append(self._rows[row])
        lane = self._rows[row]
        slots = np.flatnonzero(~lane.taken)[: chunk.length]
        if len(slots) < chunk.length:
            raise MemoryError("the cache of keys and values is full")
        lane.taken[slots], lane.extent = True, max(lane.extent, int(slots[-1]) + 1)
        lane.contexts.add(context)
        context.slots = np.concatenate([context.slots, slots])
        return lane

    def _arrange(self) -> None:
        """Blocks have room to grow only while the plan allows for it."""
        tight = {block: block.tight_shape() for block in self._blocks.values()}
        spare = self._most_slots - sum(count * width for count, width in tight.values())
        for block, (count, width) in tight.items():
            room, shape = spare + count * width, block.roomy_shape()
            if shape[0] * shape[1] > room:
                shape = max(count, min(shape[0], room // width)), width
            block.arrange(*shape)
            spare = room - shape[0] * shape[1]

    def _plan_writes(self) -> Iterator[tuple[_Block, mx.array | slice, mx.array, mx.array]]:
        """Yields each block with the tokens that go into it, and their lanes and slots."""
        for block in self._blocks.values():
            if own := [one for one in self._pieces if one.lane.block is block]:
                lanes = np.repeat([one.lane.index for one in own], [one.chunk.length for one in own])
                slots = np.concatenate([one.chunk.context.slots[one.chunk.start :] for one in own])
                tokens = as_index(mx, np.concatenate([one.tokens for one in own]))
                yield block, tokens, mx.array(lanes[:, None], mx.int32), mx.array(slots[:, None], mx.int32)

    def _plan_calls(self, window: int | None) -> Iterator[_AttentionCall]:
        """Yields one call for the generating sequences of each block, and one for each row that prefills."""
        generating: dict[_Block, list[_Piece]] = {}
        prefilling: dict[_Lane, list[_Piece]] = {}
        for piece in self._pieces:
            if piece.chunk.tokens is None:
                generating.setdefault(piece.lane.block, []).append(piece)
            else:
                prefilling.setdefault(piece.lane, []).append(piece)
        for block, pieces in generating.items():
            used = 1 + max(piece.lane.index for piece in pieces)
            yield _masked_call(pieces, range(min(block.count, bucket(used, 1, 2))), window)
        for lane, pieces in prefilling.items():
            if len(pieces) == 1 and _is_causal(pieces[0].chunk, window):
                yield _causal_call(pieces[0], self._length)
            else:
                yield _masked_call(pieces, range(lane.index, lane.index + 1), window)


def _is_causal(chunk: Chunk, window: int | None) -> bool:
    """Tells whether each token attends to exactly the slots up to its own."""
    first, stop = chunk.prompt.visible_keys(chunk.start, chunk.length, window)
    slots = np.arange(chunk.start + chunk.length)
    return (
        not first.any() and (stop - 1 == slots[chunk.start :]).all() and (chunk.context.slots == slots).all()
    )


def _causal_call(piece: _Piece, step_length: int) -> _AttentionCall:
    """MLX aligns the last query with the last key, so other tokens of the step pad the queries."""
    chunk, index = piece.chunk, piece.lane.index
    keys = bucket(chunk.start + chunk.length)
    count = bucket(keys - chunk.start)
    before = chunk.start - (keys - count)
    queries = as_index(mx, (np.arange(count) + piece.tokens[0] - before).clip(0, step_length - 1))
    results = slice(before, before + chunk.length)
    return _AttentionCall(
        piece.lane.block, slice(index, index + 1), keys, queries, "causal", results, piece.tokens
    )


def _masked_call(pieces: list[_Piece], lanes: range, window: int | None) -> _AttentionCall:
    counts, places = np.zeros(len(lanes), int), []
    for piece in pieces:
        lane = piece.lane.index - lanes.start
        places.append((lane, slice(counts[lane], counts[lane] + piece.chunk.length)))
        counts[lane] += piece.chunk.length
    block, is_generating = pieces[0].lane.block, pieces[0].chunk.tokens is None
    count = bucket(int(counts.max()), 1, 1) if is_generating else bucket(int(counts.max()), 64, 2)
    keys = min(block.width, bucket(max(piece.lane.extent for piece in pieces), 128))
    queries, mask = np.zeros((len(lanes), count), np.int32), np.zeros((len(lanes), count, keys), bool)
    mask[:, :, 0] = np.arange(count) >= counts[:, None]  # padding attends to one key, and is not read
    for piece, (lane, own) in zip(pieces, places, strict=True):
        chunk, slots, queries[lane, own] = piece.chunk, piece.chunk.context.slots, piece.tokens
        if is_generating and chunk.length == 1:
            mask[lane, own, slots[-window:] if window else slots] = True
        else:
            first, stop = chunk.prompt.visible_keys(chunk.start, chunk.length, window)
            numbers = np.arange(len(slots))
            mask[lane, own][:, slots] = (numbers >= first[:, None]) & (numbers < stop[:, None])
    results = np.concatenate([np.arange(own.start, own.stop) + lane * count for lane, own in places])
    tokens = np.concatenate([piece.tokens for piece in pieces])
    indices = as_index(mx, queries.ravel()), mx.array(mask[:, None]), as_index(mx, results)
    return _AttentionCall(block, slice(lanes.start, lanes.stop), keys, *indices, tokens)


def _attention(
    queries: mx.array, keys: mx.array, values: mx.array, heads: Heads, mask: mx.array | str
) -> mx.array:
    if not heads.softcap:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=heads.scale, mask=mask)
    # The queries of a key head are stacked, so that no keys are copied.
    stacked = queries.shape[0], heads.keys, -1
    scores = queries.reshape(*stacked, heads.dim) @ keys.swapaxes(2, 3) * (heads.scale / heads.softcap)
    scores = mx.tanh(scores.reshape(*queries.shape[:3], -1)) * heads.softcap
    if isinstance(mask, str):
        mask = mx.tri(*scores.shape[2:], scores.shape[3] - scores.shape[2], dtype=mx.bool_)
    weights = mx.softmax(mx.where(mask, scores, -mx.inf), axis=-1, precise=True)
    return (weights.reshape(*stacked, keys.shape[2]) @ values).reshape(queries.shape)
