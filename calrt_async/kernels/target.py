"""The CPU that kernels are generated for, and the vector shapes that suit it."""

import os
import platform
from functools import cache
from typing import Any

import attrs


@attrs.frozen
class Target:
    cpu: str
    features: str
    lanes: int
    """float32 values in a vector."""
    tile_rows: int
    tile_vectors: int
    """A matrix tile keeps `tile_rows * tile_vectors` sums in registers."""

    @property
    def panel(self) -> int:
        """Columns in a tile, and so in each panel of packed weights."""
        return self.lanes * self.tile_vectors

    @property
    def converts_halves(self) -> bool:
        return self.has("f16c") or self.has("fp-armv8")

    @property
    def has_byte_dot(self) -> bool:
        return self.has("avx512vnni") or self.has("avxvnni")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def padded(self, columns: int) -> int:
        return -(-columns // self.lanes) * self.lanes


@cache
def target() -> Target:
    """The host, or what numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES ask for instead."""
    from llvmlite import binding

    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    detected = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", detected)
    present = set(features.split(","))
    if {"+avx512f", "+avx512bw", "+avx512vl"} <= present:
        return Target(cpu, features, lanes=16, tile_rows=6, tile_vectors=4)
    if "+avx2" in present:
        return Target(cpu, features, lanes=8, tile_rows=6, tile_vectors=2)
    if platform.machine().lower() in ("aarch64", "arm64"):  # NEON has 32 registers
        return Target(cpu, features, lanes=4, tile_rows=5, tile_vectors=4)
    return Target(cpu, features, lanes=4, tile_rows=4, tile_vectors=2)


def target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    llvm_target = binding.Target.from_triple(binding.get_process_triple())
    return llvm_target.create_target_machine(
        cpu=target().cpu,
        features=target().features,
        opt=3,
        reloc="static" if llvm_target.name.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )
