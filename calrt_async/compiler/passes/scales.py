"""Collapses runs of constant scales and shifts after a product into one multiply-add.

This is batch-norm folding, and it also turns division by a constant into multiplication. It moves
roundings, so it keeps to values that come from a product, whose rounding is open anyway.
"""

import math
from typing import Any

import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Editor, Scope
from calrt_async.compiler.internal_ops import Affine, PackedProduct
from calrt_async.core.dtypes import FLOAT32
from calrt_async.ops.elementwise import Add, Div, Mul, Sub

Coefficient = np.ndarray | None


def merge_scales(edit: Editor, call: Call) -> str | None:
    """`edit.notes` holds the values that come from a product."""
    scope, from_product = edit.scope, edit.notes
    follows = type(call.op) in formulas.OPERATORS and any(n in from_product for n in call.inputs)
    if not follows and not isinstance(call.op, PackedProduct):
        return None
    from_product.update(dict.fromkeys(call.outputs))
    with np.errstate(all="ignore"):
        step = _as_affine(scope, call)
        if step is None or not _is_tame(*step[1:]):
            return None
        earlier = edit.made_by(step[0], Affine, uses=1)
        if earlier and (first := _as_affine(scope, earlier)) and _can_merge(first, step):
            scale = _combine(np.multiply, first[1], step[1])
            shift = None if first[2] is None else _combine(np.multiply, first[2], step[1])
            shift = _combine(np.add, shift, step[2])
            step = (first[0], scale, shift) if _is_tame(scale, shift) else step
    names = ["" if value is None else scope.constant(value, FLOAT32) for value in step[1:]]
    result = edit.emit(Affine(), step[0], *names)
    from_product[result] = None
    return result


def _as_affine(scope: Scope, call: Call) -> tuple[str, Coefficient, Coefficient] | None:
    kind, constants = type(call.op), scope.constants
    if kind not in (Affine, Add, Sub, Mul, Div):
        return None
    x, *others = call.inputs
    if kind in (Add, Mul) and x in constants:
        x, others = others[0], [x]
    if not all(scope.has_dtype(name, FLOAT32) for name in call.inputs if name):
        return None
    if any(name not in constants for name in others if name):
        return None
    if kind is Affine:
        return x, constants.get(others[0]), constants.get(others[1])
    value = constants[others[0]]
    if kind in (Add, Sub):
        return x, None, value if kind is Add else -value
    return x, value if kind is Mul else 1 / value, None


def _is_tame(*coefficients: Coefficient) -> bool:
    """Far enough from the ends of float32's range that reordering cannot overflow."""
    sizes = [np.abs(value) for value in coefficients if value is not None]
    return all(bool(np.all((size < 1e18) & ((size > 1e-18) | (size == 0)))) for size in sizes)


def _can_merge(*steps: tuple[str, Coefficient, Coefficient]) -> bool:
    """Whether the merged coefficients would be no larger than the largest now."""
    values = [value for step in steps for value in step[1:] if value is not None]
    try:
        merged = np.broadcast_shapes(*(value.shape for value in values))
    except ValueError:
        return False
    return math.prod(merged) <= max(value.size for value in values)


def _combine(operation: Any, first: Coefficient, second: Coefficient) -> Coefficient:
    if first is None or second is None:
        return second if first is None else first
    return operation(first, second)
