"""Functions of float32 vectors that need float64 on the way."""

import math

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import FLOATS, INTS, LANES, Value, Variable, select
from calrt_async.kernels.native.functions import builtin, polynomial

DOUBLES, LONGS = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(emit.I64, LANES)

_MANTISSA_BITS = 52
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # adding it leaves the nearest integer in the low bits
# 2 / pi, in pieces so short that a float32 times one of them is exact
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE
_PIECES = [(_TWO_OVER_PI >> 200 - end & 2**28 - 1) / 2**end for end in range(28, 200, 28)]
_MODERATE_ANGLE = 2.0**22
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]


def log(x: Value) -> Value:
    """All but always the nearest float32, since models take the floor of ratios of logarithms."""
    return _at_the_ends(x, _log(x.convert("fpext", DOUBLES)), x)


def log1p(x: Value) -> Value:
    y = _at_the_ends(x, _log(x.convert("fpext", DOUBLES) + 1.0), x + 1.0)
    return select(builtin("fabs", x) < 2.0**-25, x, y)


def sin(x: Value) -> Value:
    return select(x.equals(0), x, _sine(x, 0))


def cos(x: Value) -> Value:
    return _sine(x, 1)


def _log(x: Value) -> Value:
    """With x as `m * 2**e` and m near 1, `log(m)` is `2 * atanh((m - 1) / (m + 1))`."""
    bits = x.convert("bitcast", LONGS)
    e = bits - _ROOT_HALF_BITS >> _MANTISSA_BITS
    m = (bits - (e << _MANTISSA_BITS)).convert("bitcast", DOUBLES)
    ratio = (m - 1.0) / (m + 1.0)
    series = ratio * polynomial([2 / n for n in range(1, 15, 2)], ratio * ratio)
    whole = e.convert("trunc", INTS).convert("sitofp", DOUBLES) * math.log(2)
    return (whole + series).convert("fptrunc", FLOATS)


def _at_the_ends(x: Value, y: Value, argument: Value) -> Value:
    y = select(argument > 0, y, select(argument.equals(0), -math.inf, emit.floats(math.nan)))
    return select(x.equals(math.inf), x, y)


def _sine(x: Value, quarters: int) -> Value:
    """Of the angle that lies `quarters` of a turn beyond x."""
    wide, is_large = x.convert("fpext", DOUBLES), builtin("fabs", x) > _MODERATE_ANGLE
    high, low = Variable(wide * _PIECES[0]), Variable(wide * sum(_PIECES[1:]))
    with emit.when(emit.any_lane(is_large)):
        parts = [part - 4.0 * builtin("rint", part * 0.25) for part in (wide * p for p in _PIECES)]
        high.value = select(is_large, sum(parts[1:], parts[0]), high.value)
        low.value = select(is_large, 0.0, low.value)
    shifted = high.value + low.value + _ROUNDER
    rest = high.value - (shifted - _ROUNDER) + low.value
    angle = (rest * (math.pi / 2)).convert("fptrunc", FLOATS)
    quadrant = shifted.convert("bitcast", LONGS).convert("trunc", INTS) + quarters
    square = angle * angle
    y = select((quadrant & 1) > 0, polynomial(_COSINE, square), angle * polynomial(_SINE, square))
    return select((quadrant & 2) > 0, -y, y)
