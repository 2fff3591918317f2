"""Turns kernels into machine code, with the LLVM inside llvmlite."""

import threading
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from vlmbatch.cache import Fields, cached
from vlmbatch.kernels.target import Target

_lock = threading.Lock()
_loaded: list[Any] = []


def load(write: Callable[[], ir.Module], target: Target, key: object) -> Any:
    """Loads the code of a module, which is written and compiled only if the cache lacks `key`.

    The code stays for the life of the process, as worker threads may be in it.
    """

    def compile_module() -> Fields:
        return {"code": np.frombuffer(machine.emit_object(_optimised(write(), machine)), np.uint8)}

    with _lock:
        machine = _machine(target)
        compiled = cached("kernels", (llvmlite.__version__, target.identity, key), compile_module)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled["code"].tobytes()))
        engine.finalize_object()
    _loaded.append(engine)
    engine.close = lambda: None
    return engine


def assembly(module: ir.Module, target: Target) -> str:
    """Returns the assembly for any processor, which need not be this one."""
    machine = _machine(target)
    return str(machine.emit_assembly(_optimised(module, machine)))


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # Without this hint LLVM splits some `vpdpwssd` in two, to shorten chains that the kernels do not have.
    hints = ["fast-dpwssd"] if target.int16 == "vpdpwssd" else []
    features = ",".join(f"+{name}" for name in [*sorted(target.features), *hints])
    # A virtual machine may hide features that its processor's name implies, so name none.
    return llvm.Target.from_triple(target.triple).create_target_machine(features=features, opt=2, jit=True)


def _optimised(module: ir.Module, machine: Any) -> Any:
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The kernels are vectorised and unrolled by hand, so a few quick passes are enough.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed
