"""Checks of the numbers that users give, as arguments or as a backend's settings."""

import math
import numbers
from typing import Any, Literal, get_args

from calrt_async.errors import InputError

Precision = Literal["float32", "bfloat16"]


def precision_of(value: Any) -> Precision:
    for known in get_args(Precision):
        if isinstance(value, str) and value.strip().lower() == known:
            return known
    raise InputError(f"precision must be {' or '.join(get_args(Precision))}, not {value!r}")


def whole_number(name: str, value: Any, *, least: float = 1, most: float = math.inf) -> int:
    """By default, a count from one up."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(_within(name, value, "a whole number", is_whole, least, most))


def real_number(name: str, value: Any, *, least: float = 0, most: float = math.inf) -> float:
    """By default, an amount from zero up, which may be infinite."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(_within(name, value, "a number", is_real, least, most))


def finite_number(name: str, value: Any, *, least: float = -math.inf) -> float:
    is_finite = isinstance(value, numbers.Real) and math.isfinite(value)
    return float(_within(name, value, "a finite number", is_finite, least, math.inf))


def _within(name: str, value: Any, kind: str, is_kind: bool, least: float, most: float) -> Any:
    if is_kind and least <= value <= most:
        return value
    bounds = {"least": least, "most": most}
    words = [f"at {side} {bound}" for side, bound in bounds.items() if math.isfinite(bound)]
    raise InputError(f"{name} must be {', '.join([kind, *words])}, not {value!r}")
