"""Floats as 8-bit codes: round, add a zero point and saturate. NaN becomes the lowest code."""

import numpy as np
from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import INTS, LANES, Value, llvm
from calrt_async.kernels.native.functions import ROUNDER, ROUNDER_BITS

PACKS = LANES >= 8
"""Whether the CPU has `encode_packed`."""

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


def encode_packed(dtype: str, operands: list[list[Value]]) -> Value:
    """The bytes for two or four of `encode`'s operands, end to end, in a vector of words.

    Packing saturates, which spares a third of the work.
    """
    pairs = []
    for pair in (operands[at : at + 2] for at in range(0, len(operands), 2)):
        codes = _pack("ssdw", _SHORTS, *[_nearest(emit.at_most(x, _FAR_ABOVE)) for x, _ in pair])
        zeros = _pack("ssdw", _SHORTS, *[_nearest(zero) for _, zero in pair])
        pairs.append(llvm(f"sadd.sat.{emit.suffix(_SHORTS)}", _SHORTS, codes, zeros))
    packed = _pack("uswb" if dtype == "uint8" else "sswb", _BYTES, pairs[0], pairs[-1])
    # Each 16 bytes hold four of the first vector, then four of the second, and so on.
    words, quarter = packed.convert("bitcast", INTS), LANES // 4
    order = [4 * i % LANES + i // quarter for i in range(LANES)]
    return emit.pinned(emit.shuffle(words, words, order))


def unpack(words: Value, index: int) -> Value:
    """The bytes for one of those operands."""
    quarter = LANES // 4
    part = emit.shuffle(words, words, range(index * quarter, (index + 1) * quarter))
    return part.convert("bitcast", ir.VectorType(emit.I8, LANES))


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
