"""Vector forms of the elementary functions, accurate to a few float32 ulps.

Coefficients are minimax fits of the relative error on the stated range, lowest power first.
"""

import math
from collections.abc import Sequence

from calrt_async.kernels.native.emit import (
    FLOATS,
    I16,
    I32,
    INTS,
    LANES,
    Value,
    at_least,
    at_most,
    constant,
    llvm,
    select,
    suffix,
)
from calrt_async.kernels.target import target

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
_EXP = (0.499997502, 0.166667742, 0.0418336204, 0.00834126693)
# (2**r - 1) / r for 0 <= r <= 1
_EXP2 = (0.693151312, 0.240164450, 0.0557999146, 0.0090170283, 0.001867131)
# erf(x) / x and tanh(x) / x as ratios of polynomials in x**2, up to the limit
_ERF_LIMIT = 3.92
_ERF_TOP = (1.12837915, 0.189667524, 0.0526681777, 0.00373837674, 2.85063001e-4, 2.06646939e-6)
_ERF_BOTTOM = (1.0, 0.501421248, 0.113819249, 0.0149143384, 0.00115738381, 3.82700226e-5)
_ERF_STEP = 17 / 64  # between the pieces of the other form, the last of which is 1
_TANH_LIMIT = 9.0
_TANH_TOP = (0.999999979, 0.13381027, 0.00349558968, 2.06091063e-5, 1.33546915e-8)
_TANH_BOTTOM = (1.0, 0.467143426, 0.0258769882, 3.28563729e-4, 7.77657126e-7)

_LN2_HIGH = 0.693359375  # few bits, so that whole multiples of it are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
ROUNDER_BITS = 0x4B400000
_EXP_VANISHES = -104.0
_EXP_SUBNORMAL = -126 * math.log(2)
_HAS_AVX512 = LANES == 16 and target().has("avx512dq")
_DOWN = 9  # as a mode of rounding, and without exceptions


def exp(x: Value) -> Value:
    if _HAS_AVX512:
        return exp_negative(at_most(x, 89.0))
    mantissa, shifted = _split_exp(at_least(at_most(x, 89.0), _EXP_VANISHES), 1)
    # In two halves, as 2**n itself may be out of range at either end.
    n = shifted.convert("bitcast", INTS) - ROUNDER_BITS
    half = n >> 1
    return mantissa * _power_of_two(half) * select(x < _EXP_VANISHES, 0.0, _power_of_two(n - half))


def exp_negative(x: Value) -> Value:
    """A quicker `exp` for x <= 0."""
    if _HAS_AVX512:
        mantissa, shifted = _split_exp(x, 1)
        return _avx512("scalef", mantissa, shifted - ROUNDER, where=~(x < _EXP_VANISHES))
    mantissa, shifted = _split_exp(at_least(x, _EXP_VANISHES), 2**-32)
    n = shifted.convert("bitcast", INTS) - ROUNDER_BITS
    return mantissa * select(x < _EXP_VANISHES, 0.0, _power_of_two(n + 32))


def exp_normal(x: Value) -> Value:
    """Quicker again, for weights beside 1: small results lose bits, and subnormal ones are zero.

    Those would slow a product that follows many times over.
    """
    if _HAS_AVX512:
        power = x * math.log2(math.e)
        mantissa = polynomial((1, *_EXP2), _avx512("reduce", power, constant(_DOWN, I32)))
        return _avx512("scalef", mantissa, power, where=~(x < _EXP_SUBNORMAL))
    shifted = x * math.log2(math.e) + (ROUNDER + 127)
    r = x - (shifted - (ROUNDER + 127)) * math.log(2)
    power = (shifted.convert("bitcast", INTS) << 23).convert("bitcast", FLOATS)
    return select(x < _EXP_SUBNORMAL, 0.0, polynomial((1, 1, *_EXP), r) * power)


def expm1_negative(x: Value) -> Value:
    """`exp(x) - 1` for x <= 0, without cancelling near zero."""
    return select(x > -math.log(2) / 2, x * polynomial((1, *_EXP), x), exp_negative(x) - 1.0)


def sigmoid(x: Value) -> Value:
    small = exp_negative(-builtin("fabs", x))
    return select(x < 0, small, 1.0) / (1.0 + small)


def softplus(x: Value) -> Value:
    """`log(1 + u)` is `2 * atanh(u / (2 + u))`, whose series is short for u <= 1."""
    small = exp_negative(-builtin("fabs", x))
    ratio = small / (2.0 + small)
    return at_least(x, 0.0) + ratio * polynomial([2 / n for n in range(1, 16, 2)], ratio * ratio)


def erf(x: Value) -> Value:
    if not _HAS_AVX512:
        return _saturating(x, _ERF_LIMIT, _ERF_TOP, _ERF_BOTTOM)
    # A register holds one coefficient of all pieces. Looking them up is quicker than a division.
    pieces = [*(_erf_piece(i * _ERF_STEP) for i in range(LANES - 1)), [1, 0, 0, 0, 0, 0]]
    size = at_most(builtin("fabs", x), (LANES - 1) * _ERF_STEP)
    shifted = size * (1 / _ERF_STEP) + ROUNDER
    index = shifted.convert("bitcast", INTS)
    tables = (Value(FLOATS([*map(float, table)])) for table in zip(*pieces, strict=True))
    coefficients = [llvm("x86.avx512.permvar.sf.512", FLOATS, table, index) for table in tables]
    y = polynomial(coefficients, size - (shifted - ROUNDER) * _ERF_STEP)
    return llvm(f"copysign.{suffix(FLOATS)}", FLOATS, y, x)


def _erf_piece(centre: float) -> list[float]:
    """Taylor's series, whose last two terms Chebyshev's polynomials spread over the others."""
    slopes = [0, 2 / math.sqrt(math.pi) * math.exp(-(centre**2))]
    for n in range(6):
        slopes.append(-2 * (centre * slopes[-1] + n * slopes[-2]))
    terms = [math.erf(centre), *(slopes[n] / math.factorial(n) for n in range(1, 8))]
    for power, shares in ((7, (112 / 64, -56 / 64, 7 / 64)), (6, (48 / 32, -18 / 32, 1 / 32))):
        for step, share in zip((2, 4, 6), shares, strict=True):
            terms[power - step] += terms[power] * share * (_ERF_STEP / 2) ** step
    return terms[:6]


def tanh(x: Value) -> Value:
    return _saturating(x, _TANH_LIMIT, _TANH_TOP, _TANH_BOTTOM)


def builtin(name: str, x: Value) -> Value:
    """An operation that LLVM has, such as "sqrt" or "floor"."""
    return llvm(f"{name}.{suffix(x.type)}", x.type, x)


def multiply_add(x: Value, y: Value, z: Value) -> Value:
    """Rounded once, if the CPU can."""
    return llvm(f"fmuladd.{suffix(FLOATS)}", FLOATS, x, y, z)


def is_nan(x: Value) -> Value:
    return ~x.equals(x)


def maximum(x: Value, y: Value) -> Value:
    """NaN if either is, as in numpy."""
    return select(is_nan(y), y, at_least(x, y))


def minimum(x: Value, y: Value) -> Value:
    return select(is_nan(y), y, at_most(x, y))


def _split_exp(x: Value, scale: float) -> tuple[Value, Value]:
    """m and `n + ROUNDER` for a whole n, such that `scale * exp(x)` is `m * 2**n`."""
    shifted = x * math.log2(math.e) + ROUNDER
    n = shifted - ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return polynomial([scale * c for c in (1, 1, *_EXP)], r), shifted


def _avx512(name: str, x: Value, y: Value, where: Value | None = None) -> Value:
    """Lanes outside `where` are zero, and take no time even if their results are subnormal."""
    lanes = constant(-1, I16) if where is None else where.convert("bitcast", I16)
    rest = constant(0, FLOATS), lanes, constant(4, I32)  # the last keeps the usual rounding
    return llvm(f"x86.avx512.mask.{name}.ps.512", FLOATS, x, y, *rest)


def _power_of_two(n: Value) -> Value:
    return (n + 127 << 23).convert("bitcast", FLOATS)


def _saturating(x: Value, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Value:
    """An odd function that is exactly 1 past `limit`, so that GELU is exactly 0 far below zero."""
    square = x * x
    ratio = x * polynomial(top, square) / polynomial(bottom, square)
    return at_least(at_most(select(square > limit**2, x, ratio), 1.0), -1.0)


def polynomial(coefficients: Sequence[float | Value], x: Value) -> Value:
    total = constant(coefficients[-1], x.type)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
