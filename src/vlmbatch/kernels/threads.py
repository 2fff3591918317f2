"""The one pool of native threads that runs every kernel's tasks.

Each thread, the caller too, has a share of consecutive tasks, so a layer finds its rows in the cache of the
core that wrote them. A thread that is done takes from the others' shares, so a core that is busy decoding
images slows nothing down. An idle thread spins for a moment and then sleeps. None yields: on a busy machine
that gives the core away for a whole time slice.
"""

import ctypes
import functools
import threading
from typing import Any

from llvmlite import ir

from vlmbatch import machine
from vlmbatch.kernels import compiler
from vlmbatch.kernels.language import I32, I64, POINTER, Code, Pointer, Value, Variable
from vlmbatch.kernels.target import host

SCRATCH_BYTES = 8 << 20
KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [POINTER, I64, POINTER])  # arguments, task, scratch
_SPINS = 500_000  # before sleeping: some hundred microseconds, which covers the gap between launches
_SLEEP_MICROSECONDS = 10
# Offsets of 64-bit fields in the block that the threads share; a cache line apart where they contend.
_KERNEL, _ARGUMENTS, _TASKS, _WORKERS, _DONE, _SLEEPERS, _SEMAPHORE, _SHARES = 0, 1, 2, 3, 8, 16, 24, 40
_LINE, _ONE_LEFT = 8, 1 << 32


class _KernelThreads:
    def __init__(self, size: int) -> None:
        self.size = size
        self._libc = ctypes.CDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        self._lock = threading.Lock()
        engine = compiler.load(functools.partial(_write_module, size), host(), ("threads", size))
        shared = engine.get_global_value_address("shared")
        self._libc.sem_init(ctypes.c_void_p(shared + 8 * _SEMAPHORE), 0, 0)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
        self._run = signature(engine.get_function_address("run"))
        self._scratch = self._allocate(SCRATCH_BYTES)
        worker = ctypes.c_void_p(engine.get_function_address("worker"))
        for _ in range(size - 1):
            scratch = ctypes.c_void_p(self._allocate(SCRATCH_BYTES))
            self._libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, worker, scratch)

    def run(self, kernel: int, arguments: bytes, tasks: int) -> None:
        with self._lock:
            self._run(kernel, arguments, tasks, self._scratch)

    def _allocate(self, size: int) -> int:
        """Allocates aligned memory that is never freed: the threads outlive the interpreter's objects."""
        address = self._libc.calloc(ctypes.c_size_t(size + 64), ctypes.c_size_t(1))
        if not address:
            raise MemoryError
        return int(address + -address % 64)


@functools.cache
def pool() -> _KernelThreads:
    return _KernelThreads(machine.cores())


def _write_module(size: int) -> ir.Module:
    module, fields = ir.Module(), ir.ArrayType(I64, _SHARES + size * _LINE)
    shared = ir.GlobalVariable(module, fields, "shared")
    shared.initializer, shared.align, shared.type = ir.Constant(fields, None), 64, POINTER
    _write_run(module, size)
    _write_worker(module, size)
    return module


def _begin(module: ir.Module, name: str, parameters: list[Any]) -> tuple[Code, Pointer]:
    code = Code(ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name), lanes=1)
    return code, Pointer(code, module.globals["shared"], I64)


def _read(field: Pointer) -> Value:
    return Value(field.code, field.code.ir.load_atomic(field.raw, "acquire", 8, typ=I64))


def _change(field: Pointer, operation: str, operand: Any) -> Value:
    code = field.code
    return Value(code, code.ir.atomic_rmw(operation, field.raw, code.value(operand).raw, "seq_cst"))


def _share(shared: Pointer, thread: Value) -> Pointer:
    """Its high half counts the tasks that are left, and its low half those that other threads took."""
    return shared + (thread * _LINE + _SHARES)


def _first_task(thread: Value, tasks: Value, size: int) -> Value:
    return (thread * tasks + (size - 1)) // size


def _work(code: Code, shared: Pointer, thread: Value, size: int, scratch: Any) -> None:
    """Runs a thread's own share from the front, and then what is left of the others' from the back."""
    with code.loop(0, size) as turn:
        owner, done = (thread + turn) % size, Variable(code.value(0))
        with code.repeat(lambda: _read(_share(shared, owner)) >= _ONE_LEFT):
            share = _change(_share(shared, owner), "add", code.minimum(turn, 1) - _ONE_LEFT)
            with code.when(share >= _ONE_LEFT):  # the launch cannot end before this task, so its fields stay
                end = _first_task(owner + 1, shared[_TASKS], size) - share % _ONE_LEFT
                task = end - code.select(turn < 1, share // _ONE_LEFT, 1)
                kernel = code.ir.inttoptr(shared[_KERNEL].raw, KERNEL_TYPE.as_pointer())
                code.ir.call(kernel, [code.ir.inttoptr(shared[_ARGUMENTS].raw, POINTER), task.raw, scratch])
                done.set(done.get() + 1)
        with code.when(done.get() > 0):
            _change(shared + _DONE, "add", done.get())


def _write_run(module: ir.Module, size: int) -> None:
    code, shared = _begin(module, "run", [I64, I64, I64, POINTER])
    kernel, arguments, tasks = (Value(code, raw) for raw in code.function.args[:3])
    shared[_KERNEL], shared[_ARGUMENTS], shared[_TASKS], shared[_DONE] = kernel, arguments, tasks, 0
    with code.loop(0, size) as thread:
        count = _first_task(thread + 1, tasks, size) - _first_task(thread, tasks, size)
        _change(_share(shared, thread), "xchg", count * _ONE_LEFT)
    with code.when(tasks > 1), code.loop(0, _change(shared + _SLEEPERS, "xchg", 0)):
        code.call("sem_post", I32, (shared + _SEMAPHORE).raw)
    _work(code, shared, code.value(0), size, code.function.args[3])
    spins = Variable(code.value(0))
    with code.repeat(lambda: _read(shared + _DONE) < tasks):
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            code.call("usleep", I32, I32(_SLEEP_MICROSECONDS))
    code.ir.ret_void()


def _write_worker(module: ir.Module, size: int) -> None:
    code, shared = _begin(module, "worker", [POINTER])
    thread, idle = _change(shared + _WORKERS, "add", 1) + 1, Variable(code.value(0))
    with code.repeat(lambda: idle.get() >= 0):
        with code.when(_read(_share(shared, thread)) >= _ONE_LEFT):
            _work(code, shared, thread, size, code.function.args[0])
            idle.set(code.value(0))
        idle.set(idle.get() + 1)
        with code.when(idle.get() > _SPINS):
            _change(shared + _SLEEPERS, "add", 1)
            code.call("sem_wait", I32, (shared + _SEMAPHORE).raw)
            idle.set(code.value(0))
    code.ir.ret_void()
