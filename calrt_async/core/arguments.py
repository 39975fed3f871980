"""Checks of the numbers that the public API takes."""

import math
import numbers
from typing import Any

from calrt_async.errors import InputError


def whole_number(name: str, value: Any, *, most: float = math.inf) -> int:
    """A count from one up."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not 0 < int(value) <= most
    ):
        bounds = "of at least 1" if most == math.inf else f"from 1 to {most}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def finite_number(name: str, value: Any, *, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < least:
        bounds = "" if least == -math.inf else f" of at least {least}"
        raise InputError(f"{name} must be a finite number{bounds}, not {value!r}")
    return float(value)
