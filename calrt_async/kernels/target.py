"""The CPU that kernels are generated for, and the vector shapes that suit it."""

import contextlib
import os
from functools import cache, partial
from typing import Any

import attrs
import numpy as np

from calrt_async.core.forks import no_fork
from calrt_async.errors import InputError

_ARM = ("aarch64", "arm64")

_NEON = "+neon,+fp-armv8"
_V2 = "+cx16,+popcnt,+sahf,+sse3,+ssse3,+sse4.1,+sse4.2"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
LEVELS = {
    "generic": ("generic", ""),
    "neon": ("generic", _NEON),
    "neon-dot": ("generic", f"{_NEON},+dotprod"),
    "sse4": ("x86-64-v2", _V2),
    "avx": ("x86-64-v2", f"{_V2},+avx"),
    "avx2": ("x86-64-v3", _V3),
    "avx-vnni": ("x86-64-v3", f"{_V3},+avxvnni"),
    "avx512": ("x86-64-v4", _V4),
    "avx512-vnni": ("x86-64-v4", f"{_V4},+avx512vnni"),
    "avx512-bf16": ("x86-64-v4", f"{_V4},+avx512vnni,+avx512bf16"),
}
"""LLVM's CPU and features for each level, slowest first. The list has all that the CPU implies.

Kernels are made for a level and not for the host, so that one cache serves many kinds of CPU.
"""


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

    @property
    def byte_bias(self) -> int:
        """What the dot product takes off each unsigned byte. ARM's has both its sides signed."""
        return 128 * self.has("dotprod")

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.has("avx512bf16") and self.lanes == 16

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def padded(self, columns: int) -> int:
        return -(-columns // self.lanes) * self.lanes


@cache
def target() -> Target:
    with no_fork():
        from llvmlite import binding

        triple = binding.get_process_triple()
    if name := level():
        return describe(triple, *LEVELS[name])
    cpu = os.environ.get("NUMBA_CPU_NAME", "").lower() or "generic"
    detected = "" if cpu == "generic" else _host_features()
    return describe(triple, cpu, os.environ.get("NUMBA_CPU_FEATURES", detected))


def level() -> str | None:
    """The host's best, or CALRT_CPU_LEVEL. None if numba's settings describe a CPU instead."""
    present = {"", *_host_features().split(",")}
    usable = [name for name, (_, needs) in LEVELS.items() if present >= set(needs.split(","))]
    if wanted := os.environ.get("CALRT_CPU_LEVEL"):
        if wanted.lower() not in usable:
            raise InputError(
                f"CALRT_CPU_LEVEL is {wanted!r}, but this CPU's levels are {', '.join(usable)}"
            )
        return wanted.lower()
    described = os.environ.get("NUMBA_CPU_NAME") or "NUMBA_CPU_FEATURES" in os.environ
    return None if described else usable[-1]


def _host_features() -> str:
    features = ""
    with no_fork():
        from llvmlite import binding

        with contextlib.suppress(RuntimeError):  # on some systems LLVM can read none
            features = binding.get_host_cpu_features().flatten()
        if not binding.get_process_triple().startswith(_ARM):
            return features
    # LLVM reports few of an ARM's features, while numpy asks the system.
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    has_dot = "ASIMDDP" in (*extensions.get("baseline", ()), *extensions.get("found", ()))
    return ",".join(filter(None, [features, _NEON, "+dotprod" * has_dot]))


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
