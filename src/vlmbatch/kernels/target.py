"""What the processor offers to the kernels."""

import ctypes
import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

# LLVM does not report these on Arm. Each is a bit of AT_HWCAP or AT_HWCAP2, in Linux's auxiliary vector.
_ARM_FEATURES = {"dotprod": (16, 20), "bf16": (26, 14)}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def identity(self) -> tuple[str, ...]:
        """All that compiled code and packed weights depend on, in the same order in every process."""
        return self.triple, *sorted(self.features)

    @property
    def lanes(self) -> int:
        """The number of floats in a vector register."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def vectors(self) -> int:
        """The number of vectors across a tile of sums, which must fit in the registers."""
        return 4 if self.lanes == 16 or self.triple.startswith("aarch64") else 2

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def int8(self) -> str | None:
        """The instruction that multiplies bytes."""
        if self.features & ({"avx512vnni"} if self.lanes == 16 else {"avxvnni"}):
            return "vpdpbusd"
        if "avx2" in self.features:
            return "vpmaddubsw"
        return "sdot" if "dotprod" in self.features else None

    @property
    def int16(self) -> str | None:
        """The instruction that multiplies pairs of 16-bit integers."""
        return {"vpdpbusd": "vpdpwssd", "vpmaddubsw": "vpmaddwd"}.get(self.int8 or "")

    @property
    def bfloat16(self) -> str | None:
        """The instruction that multiplies bfloat16 pairs."""
        if "avx512bf16" in self.features:
            return "vdpbf16ps"
        return "bfdot" if "bf16" in self.features else None

    @property
    def converts_halves(self) -> bool:
        return "f16c" in self.features or self.triple.startswith("aarch64")

    def describe(self) -> str:
        extras = [name for name in (self.int8, self.int16, self.bfloat16) if name]
        return ", ".join([self.cpu, f"{32 * self.lanes}-bit vectors", *extras])


@functools.cache
def host() -> Target:
    triple, features = llvm.get_process_triple(), dict(llvm.get_host_cpu_features())
    if triple.startswith("aarch64") and "linux" in triple:
        read = ctypes.CDLL(None).getauxval
        features |= {name: read(entry) >> bit & 1 for name, (entry, bit) in _ARM_FEATURES.items()}
    return Target(triple, llvm.get_host_cpu_name(), frozenset(name for name in features if features[name]))
