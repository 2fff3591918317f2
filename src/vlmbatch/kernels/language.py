"""A small language for writing vector kernels in Python. Running such a function emits LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir


class _BFloat(ir.Type):
    intrinsic_name = "bf16"

    def _to_string(self) -> str:
        return "bfloat"


F16, F32, BF16, POINTER = ir.HalfType(), ir.FloatType(), _BFloat(), ir.PointerType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def _binary(on_integers: str, on_floats: str = "", *, swap: bool = False) -> Any:
    def apply(self: Value, other: Any) -> Value:
        left, right = self.code.alike(self, other)[:: -1 if swap else 1]
        instruction = getattr(self.code.ir, on_floats if self.is_float else on_integers)
        return Value(self.code, instruction(left, right))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: Value, other: Any) -> Value:
        compare = self.code.ir.fcmp_ordered if self.is_float else self.code.ir.icmp_signed
        return Value(self.code, compare(sign, *self.code.alike(self, other)))

    return apply


class Value:
    """A scalar or a vector. Operators take numbers too, and broadcast scalars to vectors."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element == F32

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _binary("udiv"), _binary("udiv", swap=True)
    __mod__, __and__, __lshift__, __rshift__ = map(_binary, ("urem", "and_", "shl", "lshr"))
    __lt__, __le__, __gt__, __ge__, differs = map(_comparison, ("<", "<=", ">", ">=", "!="))

    def convert(self, instruction: str, element: Any) -> Value:
        kind = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.ir, instruction)(self.raw, kind))

    def bits_as(self, element: Any, lanes: int | None = None) -> Value:
        if lanes is None:
            return self.convert("bitcast", element)
        return Value(self.code, self.code.ir.bitcast(self.raw, ir.VectorType(element, lanes)))

    def any(self) -> Value:
        """Tells whether any lane of a mask is set."""
        return Value(self.code, self.code.ir.bitcast(self.raw, ir.IntType(self.lanes))).differs(0)

    def shuffle(self, indices: list[int], more: Value | None = None) -> Value:
        """Indices past the last lane take from `more`."""
        order = ir.Constant(ir.VectorType(I32, len(indices)), indices)
        return Value(self.code, self.code.ir.shuffle_vector(self.raw, (more or self).raw, order))

    def exchanged(self, distance: int) -> Value:
        """Swaps the lanes that lie `distance` apart, which is a power of two."""
        return self.shuffle([lane ^ distance for lane in range(self.lanes)])

    def broadcast(self, lanes: int) -> Value:
        empty = ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        return Value(self.code, self.code.ir.insert_element(empty, self.raw, I32(0))).shuffle([0] * lanes)


class Pointer:
    """An address of typed elements. Indexing reads and writes scalars; `load` and `store`, vectors."""

    def __init__(self, code: Code, raw: Any, element: Any) -> None:
        self.code, self.raw, self.element = code, raw, element

    def __add__(self, offset: Any) -> Pointer:
        address = self.code.ir.gep(self.raw, [self.code.value(offset).raw], source_etype=self.element)
        return Pointer(self.code, address, self.element)

    def of(self, element: Any) -> Pointer:
        return Pointer(self.code, self.raw, element)

    def __getitem__(self, offset: Any) -> Value:
        return Value(self.code, self.code.ir.load((self + offset).raw, typ=self.element))

    def __setitem__(self, offset: Any, value: Any) -> None:
        self.code.ir.store(self.code.value(value, self.element).raw, (self + offset).raw)

    def load(self, offset: Any = 0, mask: Value | None = None) -> Value:
        kind, address = ir.VectorType(self.element, self.code.lanes), (self + offset).raw
        if mask is None:
            return Value(self.code, self.code.ir.load(address, typ=kind, align=1))
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return self.code.call(name, kind, address, I32(1), mask, ir.Constant(kind, None))

    def load_floats(self, offset: Any = 0, mask: Value | None = None) -> Value:
        """Widens halves."""
        vector = self.load(offset, mask)
        return vector.convert("fpext", F32) if self.element == F16 else vector

    def store_floats(self, offset: Any, value: Value, mask: Value | None = None) -> None:
        self.store(offset, value.convert("fptrunc", F16) if self.element == F16 else value, mask)

    def load_pieces(self, pieces: list[tuple[int, Value | None]]) -> list[Value]:
        return [self.load_floats(at, mask) for at, mask in pieces]

    def store(self, offset: Any, value: Value, mask: Value | None = None) -> None:
        address = (self + offset).raw
        if mask is None:
            self.code.ir.store(value.raw, address, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(value.raw.type)}.p0"
            self.code.call(name, ir.VoidType(), value, address, I32(1), mask)

    def prefetch(self, offset: Any, to_write: bool = False) -> None:
        hints = I32(int(to_write)), I32(3), I32(1)
        self.code.call("llvm.prefetch.p0", ir.VoidType(), (self + offset).raw, *hints)


class Variable:
    """A value that changes inside a loop. The optimiser keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._code, self._kind = first.code, first.raw.type
        self._slot = first.code.stack(self._kind, 1).raw
        self.set(first)

    def get(self) -> Value:
        return Value(self._code, self._code.ir.load(self._slot, typ=self._kind))

    def set(self, value: Value) -> None:
        self._code.ir.store(value.raw, self._slot)


class Cursor:
    """A pointer that moves inside a loop. It spares each access the sum of an address and an index."""

    def __init__(self, first: Pointer) -> None:
        self._first, self._address = first, Variable(Value(first.code, first.raw))

    def take(self, count: Any) -> Pointer:
        """Returns the pointer, and moves it on by `count` elements."""
        now = Pointer(self._first.code, self._address.get().raw, self._first.element)
        self._address.set(Value(now.code, (now + count).raw))
        return now


class Code:
    """Emits the instructions of one function."""

    def __init__(self, function: Any, lanes: int) -> None:
        self.lanes, self.function = lanes, function
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.ir = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.ir.block))

    def value(self, number: Any, element: Any = I64) -> Value:
        return number if isinstance(number, Value) else Value(self, ir.Constant(element, number))

    def vector(self, number: Any, element: Any = F32) -> Value:
        return self.value(number, element).broadcast(self.lanes)

    def alike(self, *operands: Any) -> list[Any]:
        """Converts the operands to IR values of one type."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(value.lanes for value in values)
        values = [self.value(operand, values[0].element) for operand in operands]
        return [(value if value.lanes == lanes else value.broadcast(lanes)).raw for value in values]

    def stack(self, element: Any, count: int) -> Pointer:
        slot = self._entry.alloca(element, count)
        slot.align, slot.type = 64, POINTER
        return Pointer(self, slot, element)

    def call(self, name: str, returns: Any, *arguments: Any) -> Value:
        raws = [argument.raw if isinstance(argument, Value) else argument for argument in arguments]
        module = self.function.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(returns, [raw.type for raw in raws]), name)
        return Value(self, self.ir.call(module.globals[name], raws))

    def after(self, vector: Value, other: Value) -> Value:
        """Gives an x86 vector unchanged. LLVM then places what uses it after what computes `other`."""
        kind = ir.FunctionType(vector.raw.type, [vector.raw.type, other.raw.type])
        return Value(self, self.ir.asm(kind, "", "=x,0,x", [vector.raw, other.raw], side_effect=True))

    def math(self, name: str, *operands: Any) -> Value:
        """Calls one of LLVM's elementwise functions, such as `sqrt` or `fmuladd`."""
        raws = self.alike(*operands)
        return self.call(f"llvm.{name}.{_suffix(raws[0].type)}", raws[0].type, *raws)

    def fma(self, left: Any, right: Any, addend: Any) -> Value:
        return self.math("fmuladd", left, right, addend)

    def select(self, condition: Value, yes: Any, no: Any) -> Value:
        return Value(self, self.ir.select(condition.raw, *self.alike(yes, no)))

    def minimum(self, left: Value, right: Any) -> Value:
        return self.select(left > right, right, left)  # a NaN on the left stays

    def maximum(self, left: Value, right: Any) -> Value:
        return self.select(left < right, right, left)

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines all lanes pairwise, and leaves the result in every lane."""
        step = vector.lanes // 2
        while step:
            vector = combine(vector, vector.exchanged(step))
            step //= 2
        return vector

    def first_lanes(self, count: Any) -> Value:
        """Returns a mask of the first `count` lanes."""
        lanes = Value(self, ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes))))
        return lanes < self.value(count).convert("trunc", I32)

    def pieces(self, length: int) -> list[tuple[int, Value | None]]:
        """Lists the offsets and masks that `chunks` would loop over."""
        starts = range(0, length, self.lanes)
        return [(at, None if at + self.lanes <= length else self.first_lanes(length - at)) for at in starts]

    def chunks(self, length: int) -> Iterator[tuple[Any, Value | None]]:
        """Loops over `length` elements by vectors, giving each offset, and a mask for the remainder."""
        for offset, count in self.strips(length, self.lanes):
            yield offset, None if count == self.lanes else self.first_lanes(count)

    def strips(self, length: int, height: int) -> Iterator[tuple[Value | int, int]]:
        """Loops over `length` rows, `height` at a time, giving each strip's first row and its height."""
        whole = length - length % height
        with self.loop(0, whole, height) as first:
            yield first, height
        if whole < length:
            yield whole, length - whole

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        index = Variable(self.value(start))
        with self.repeat(lambda: index.get() < stop):
            current = index.get()
            yield current
            index.set(current + step)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = (self.function.append_basic_block() for _ in range(3))
        self.ir.branch(head)
        self.ir.position_at_end(head)
        self.ir.cbranch(condition().raw, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(head)
        self.ir.position_at_end(after)

    def when(self, condition: Value) -> Any:
        return self.ir.if_then(condition.raw)


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if hasattr(kind, "count") else kind.intrinsic_name
