"""Floats as 8-bit codes: round, add a zero point and saturate. NaN becomes the lowest code."""

import numpy as np
from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import INTS, LANES, Value, llvm
from calrt_async.kernels.native.functions import ROUNDER, ROUNDER_BITS

PACKS = LANES >= 8
"""Whether the CPU has `encode_pair`."""

_SHORTS, _BYTES = ir.VectorType(emit.I16, 2 * LANES), ir.VectorType(emit.I8, 4 * LANES)
_FAR_ABOVE = 2.0**14  # any code, yet with room for a zero point in 16 bits


def _shifted(dtype: str, x: Value, zero: Value) -> Value:
    """The nearest code less its zero point, plus `ROUNDER`."""
    bounds = np.iinfo(dtype)
    return emit.at_most(emit.at_least(bounds.min - zero, x), bounds.max - zero) + ROUNDER


def snap(dtype: str, x: Value, zero: Value) -> Value:
    """The code less its zero point, as a float."""
    return _shifted(dtype, x, zero) - ROUNDER


def encode(dtype: str, x: Value, zero: Value) -> Value:
    return (_shifted(dtype, x, zero) + zero).convert("bitcast", INTS) - ROUNDER_BITS


def encode_pair(dtype: str, first: list[Value], second: list[Value]) -> list[Value]:
    """The bytes for two of `encode`'s operands. Packing saturates, which spares a third of it."""
    pair = first, second
    codes = _pack("ssdw", _SHORTS, *[_nearest(emit.at_most(x, _FAR_ABOVE)) for x, _ in pair])
    zeros = _pack("ssdw", _SHORTS, *[_nearest(zero) for _, zero in pair])
    codes = llvm(f"sadd.sat.{emit.suffix(_SHORTS)}", _SHORTS, codes, zeros)
    packed = _pack("uswb" if dtype == "uint8" else "sswb", _BYTES, codes, codes)
    # Each 16 bytes start with four of the first vector, and then four of the second.
    words, quarter = packed.convert("bitcast", INTS), LANES // 4
    words = emit.pinned(
        emit.shuffle(words, words, [4 * i % LANES + i // quarter for i in range(LANES)])
    )
    parts = (emit.shuffle(words, words, range(at, at + quarter)) for at in (0, quarter))
    return [part.convert("bitcast", ir.VectorType(emit.I8, LANES)) for part in parts]


def _pack(kind: str, result: ir.Type, first: Value, second: Value) -> Value:
    name = f"x86.avx512.pack{kind}.512" if LANES == 16 else f"x86.avx2.pack{kind}"
    return llvm(name, result, first, second)


def _nearest(x: Value) -> Value:
    """NaN, and what lies far below zero, becomes the lowest integer."""
    if LANES == 8:
        return llvm("x86.avx.cvt.ps2dq.256", INTS, x)
    every_lane, usual_rounding = emit.constant(-1, emit.I16), emit.constant(4, emit.I32)
    settings = emit.constant(0, INTS), every_lane, usual_rounding
    return llvm("x86.avx512.mask.cvtps2dq.512", INTS, x, *settings)
