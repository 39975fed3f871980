"""The CPU that kernels are generated for, and the vector shapes that suit it."""

import contextlib
import os
from functools import cache, partial
from typing import Any

import attrs

from calrt_async.core.forks import no_fork

_ARM = ("aarch64", "arm64")


@attrs.frozen
class Target:
    triple: str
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
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def converts_halves(self) -> bool:
        return self.has("f16c") or self.triple.startswith(_ARM)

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
    with no_fork():
        from llvmlite import binding

        # LLVM also says "generic" of a CPU that is newer than itself, whose features it can read.
        named = os.environ.get("NUMBA_CPU_NAME", "").lower()
        detected = ""
        if named != "generic":
            with contextlib.suppress(RuntimeError):  # on some systems it can read none
                detected = binding.get_host_cpu_features().flatten()
        features = os.environ.get("NUMBA_CPU_FEATURES", detected)
        return describe(
            binding.get_process_triple(), named or binding.get_host_cpu_name(), features
        )


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target of this architecture, CPU and list of features, each as LLVM spells it."""
    present, shaped = set(features.split(",")), partial(Target, triple, cpu, features)
    if {"+avx512f", "+avx512bw", "+avx512vl"} <= present:
        return shaped(lanes=16, tile_rows=6, tile_vectors=4)
    if "+avx2" in present:
        return shaped(lanes=8, tile_rows=6, tile_vectors=2)
    if triple.startswith(_ARM):  # NEON has 32 registers
        return shaped(lanes=4, tile_rows=5, tile_vectors=4)
    return shaped(lanes=4, tile_rows=4, tile_vectors=2)


def target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(target().triple).create_target_machine(
        cpu=target().cpu,
        features=target().features,
        opt=3,
        reloc="static" if target().is_x86 else "default",
        codemodel="jitdefault",
        jit=True,
    )
