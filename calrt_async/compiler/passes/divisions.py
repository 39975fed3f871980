"""Spares a product's epilogue the slow division by a constant.

A plain reciprocal would make 41 * k / 41 differ from k. One of 48 bits, applied in a fused
multiply-add, gives the quotient itself unless that all but lies halfway between two floats.
"""

import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Editor, Watch
from calrt_async.compiler.internal_ops import PackedProduct, Quotient
from calrt_async.core.dtypes import FLOAT32
from calrt_async.kernels.target import target
from calrt_async.ops.elementwise import Div, Mul

_WIDEST_DIVISOR = 2.0**40  # so that both parts of the reciprocal are normal numbers


def multiply_instead(edit: Editor, call: Call) -> str | None:
    """`edit.notes` holds the values that come from a product."""
    follows = type(call.op) in formulas.OPERATORS and any(n in edit.notes for n in call.inputs)
    if not follows and not isinstance(call.op, PackedProduct):
        return None
    is_open = type(call.op) is Div and edit.watch < Watch.ZEROS
    result = _quotient(edit, *call.inputs) if is_open else None
    edit.notes[result or call.outputs[0]] = None
    return result


def _quotient(edit: Editor, x: str, name: str) -> str | None:
    scope, divisor = edit.scope, edit.scope.constants.get(name)
    if divisor is None or divisor.dtype != FLOAT32 or not scope.has_dtype(x, FLOAT32):
        return None
    if not np.all((abs(divisor) < _WIDEST_DIVISOR) & (abs(divisor) > 1 / _WIDEST_DIVISOR)):
        return None
    reciprocal = 1 / divisor.astype(np.float64)
    nearest = reciprocal.astype(FLOAT32)
    if np.all(nearest == reciprocal):
        return edit.emit(Mul(), x, scope.constant(nearest))
    if not (target().has("fma") or target().has("fp-armv8")):
        return None
    # Both parts have one sign and neither is zero, or an infinite x would give NaN.
    high = np.where(abs(nearest) < abs(reciprocal), nearest, np.nextafter(nearest, np.float32(0)))
    parts = (scope.constant(part, FLOAT32) for part in (high, reciprocal - high))
    return edit.emit(Quotient(), x, *parts)
