"""Dynamic quantization, in two steps: the range of each part of a tensor, and then its codes."""

import math
from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elements import write
from calrt_async.kernels.native.emit import (
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    at_least,
    at_most,
    floats,
    load,
    loop,
    select,
    store,
    when,
)
from calrt_async.kernels.native.functions import ROUNDER, ROUNDER_BITS, builtin, is_nan
from calrt_async.kernels.records import QuantizeRecord

read_quantize = emit.reader(QuantizeRecord)

_AT_ONCE = 4  # vectors
_HIGHEST_CODE = 255
_SMALLEST_NORMAL = 2.0**-126
# A product with the reciprocal is within 1e-4 of a quotient below 256, so nearer than this to a
# whole number, both round to it.
_CLEAR_OF_A_TIE = 0.4999


def _range_of(x: Value, count: Value) -> tuple[Value, Value]:
    """With zero in it. Both ends are NaN if any element is."""
    lows, highs = ([Variable(floats(0)) for _ in range(_AT_ONCE)] for _ in range(2))
    spoilt, whole = Variable(is_nan(floats(0))), count & -_AT_ONCE * LANES

    def absorb(values: list[Value]) -> None:
        for low, high, value in zip(lows, highs, values, strict=False):
            low.value, high.value = at_most(low.value, value), at_least(high.value, value)
        for first, second in zip(values[::2], values[::-2], strict=True):
            spoilt.value |= is_nan(first) | is_nan(second)

    for at in loop(x + 4 * whole, start=x, step=_AT_ONCE * VECTOR_BYTES):
        absorb([load(at + i * VECTOR_BYTES) for i in range(_AT_ONCE)])
    for index in loop(count, start=whole, step=LANES):
        absorb([load(x + 4 * index, emit.first_lanes(count - index))])
    for low, high in zip(lows[1:], highs[1:], strict=True):
        lows[0].value = at_most(lows[0].value, low.value)
        highs[0].value = at_least(highs[0].value, high.value)
    ends = emit.across(lows[0].value, at_most), emit.across(highs[0].value, at_least)
    low_end, high_end = (select(emit.any_lane(spoilt.value), math.nan, end) for end in ends)
    return low_end, high_end


def _as_code(x: Value) -> Value:
    """With the bound first, NaN becomes the lowest code."""
    return at_most(at_least(floats(0), x), _HIGHEST_CODE)


def _encode(codes: Value, x: Value, count: Value, scale: Value, zero: Value) -> None:
    """Divides, which is slow, only where a product might round otherwise."""
    inverse, offset = 1.0 / scale, zero.convert("fptosi", INTS) - ROUNDER_BITS
    is_usual = emit.any_lane((scale >= _SMALLEST_NORMAL) & (scale < math.inf))
    whole = select(is_usual, count & -_AT_ONCE * LANES, 0)

    def divide(first: Value, end: Value) -> None:
        for index in loop(end, start=first, step=LANES):
            lanes = emit.first_lanes(end - index)
            code = builtin("rint", load(x + 4 * index, lanes) / scale) + zero
            write(codes + index, _as_code(code), "uint8", lanes)

    for index in loop(whole, step=_AT_ONCE * LANES):
        furthest = floats(0)
        for at in (index + i * LANES for i in range(_AT_ONCE)):
            value = load(x + 4 * at)
            shifted = value * inverse + ROUNDER
            furthest = at_least(builtin("fabs", value * inverse - (shifted - ROUNDER)), furthest)
            # Only a tie gives a code below zero, and that is done again.
            code = at_most(shifted.convert("bitcast", INTS) + offset, _HIGHEST_CODE)
            write(codes + at, code, "uint8", None)
        with when(emit.any_lane(furthest > _CLEAR_OF_A_TIE)):
            divide(index, index + _AT_ONCE * LANES)
    divide(whole, count)


@emit.inner
def _quantize(q: Any, task: Value) -> None:
    first = at_most(task * q.part, q.size)
    x, count = q.x + 4 * first, at_most(q.size - first, q.part)
    for measures in emit.either(q.codes.equals(0)):
        if measures:
            for index, end in enumerate(_range_of(x, count)):
                store(q.ranges + 4 * (2 * task + index), emit.first_lane(end))
            continue
        low, high = _range_of(q.ranges, 2 * q.parts)
        scale = select(low.equals(high), 1.0, (high - low) / _HIGHEST_CODE)
        zero = _as_code(builtin("rint", -low / scale))
        _encode(q.codes + first, x, count, scale, zero)
        with when(task.equals(0)):
            store(q.scale, emit.first_lane(scale))
            store(q.zero, emit.first_lane(zero).convert("fptoui", emit.I8))


def quantize() -> Any:
    def kernel(record: int, task: int, scratch: int) -> int:
        return _quantize(read_quantize(record), task)

    return kernel
