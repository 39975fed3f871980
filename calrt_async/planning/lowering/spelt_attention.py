"""Attention that `passes.patterns` has recognised."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.attention_ops import Attend
from calrt_async.compiler.internal_ops import Attention
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import same
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import Shape
from calrt_async.kernels.records import ATTENTION_DEPTH
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering import attention
from calrt_async.planning.lowering.copies import reshaped
from calrt_async.planning.strides import View, coalesce

_WIDEST_FACTOR = 2**16  # the kernel scales after the product, which a wider one may keep in range


def attend(builder: Builder, op: Attention, inputs: Sequence[Any]) -> View | None:
    """None if the kernel does not suit these inputs, which includes all that are wrong."""
    q, k, v, mask = inputs[:4]
    scale = _scale(op, inputs[4:])
    if scale is None or not _fits(op, q, k, v, mask):
        return None
    *stack, queries, _ = q.shape
    q, k, v = (builder.placed(x) for x in (q, k, v))
    k = k.transposed([*range(k.rank - 2), k.rank - 1, k.rank - 2])
    given = [q, k, v] + (
        [builder.placed(mask).broadcast((*stack, queries, k.shape[-2]))] if mask else []
    )
    given = [x.broadcast((*stack, *x.shape[-2:])) for x in given]
    if len(stack) != 2:
        extents, stacking = coalesce(stack, [x.strides for x in given])
        if len(extents) > 2:
            return None
        given = [
            x.view((*extents, 1, 1)[:2] + x.shape[-2:], (*own, 0, 0)[:2] + x.strides[-2:])
            for x, own in zip(given, stacking, strict=True)
        ]
    out = attention.attend(builder, Attend(scale=scale, zero_nan_rows=op.zero_masked_rows), *given)
    return reshaped(builder, out, (*stack, *out.shape[2:])) if len(stack) != 2 else out


def _scale(op: Attention, factors: Sequence[View]) -> float | None:
    scale = 1.0
    for factor, divides in zip(factors, op.divides, strict=False):
        if factor.value is None or factor.size != 1 or factor.rank > 2 or factor.dtype != FLOAT32:
            return None
        number = pinned(later(np.ndarray.item, factor.value))
        if not 1 / _WIDEST_FACTOR <= abs(number) <= _WIDEST_FACTOR:
            return None
        scale *= 1 / number if divides else number
    return scale if 1 / _WIDEST_FACTOR <= abs(scale) <= _WIDEST_FACTOR else None


def _fits(op: Attention, q: View, k: View, v: View, mask: View | None) -> bool:
    given = [x for x in (q, k, v, mask) if x is not None]
    if any(x.dtype != FLOAT32 or not x.size for x in given) or min(q.rank, k.rank, v.rank) < 2:
        return False
    (*stack, queries, depth), (keys, value_depth) = q.shape, v.shape[-2:]
    wanted = [q.shape, (*stack, depth, keys), (*stack, keys, value_depth), (*stack, queries, keys)]
    if k.shape[-2:] != (depth, keys) or not all(map(_broadcasts, given, wanted)):
        return False
    is_small = depth <= ATTENTION_DEPTH and value_depth <= ATTENTION_DEPTH
    return is_small and op.softmax.axes(q.rank) == (q.rank - 1,)


def _broadcasts(x: View, shape: Shape) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.rank <= len(shape) and all(same(own, 1) or own in (whole, 1) for own, whole in pairs)
