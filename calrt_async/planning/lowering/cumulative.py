"""Running sums and products."""

from typing import Any

import numpy as np

from calrt_async.compiler.exact_formulas import COMPUTED
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.checks import resolve_axis, single
from calrt_async.ops.cumulative import CumProd, CumSum
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copy
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, coalesce

_TERM_FLOPS = 64  # as many take as long as one addition that waits for the last


def _kernels(op: CumSum | CumProd, x: Any, *_: Any) -> list[KernelName]:
    operation = "add" if type(op) is CumSum else "mul"
    return [("cumulative.accumulate", operation, x.dtype.name)] if x.dtype in COMPUTED else []


@lowers(CumSum, CumProd, kernels=_kernels)
def _accumulate(
    builder: Builder, op: CumSum | CumProd, _result: TensorType, x: View, along: View
) -> View | None:
    if along.value is None or not (kernels := _kernels(op, x)):
        return None
    axis = resolve_axis(pinned(later(single, along.value, "axis")), x.rank)
    count, order = x.shape[axis], x.order()
    out = totals = builder.empty(x.dtype, x.shape, order)
    if op.reverse:
        x, totals = (each.narrowed(axis, count - 1, count, -1) for each in (x, out))
    if op.exclusive:
        nothing = builder.constant(np.array(op.combine.identity, x.dtype))
        copy(builder, out.narrowed(axis, count - 1 if op.reverse else 0, 1), nothing)
        if count == 1:
            return out
        x, totals = x.narrowed(axis, 0, count - 1), totals.narrowed(axis, 1, count - 1)
    others, strides = coalesce(
        x.shape, [totals.strides, x.strides], [i for i in order if i != axis]
    )
    extents, strides = others or [1], [own or [0] for own in strides]
    for axes, own in zip((extents, *strides), (x.shape, totals.strides, x.strides), strict=True):
        axes.insert(-1, own[axis])
    sweep(
        builder, "accumulate", builder.kernels[kernels[0]], extents, (totals.address, x.address),
        strides, flops=_TERM_FLOPS * x.size, nbytes=2 * x.nbytes, whole="rows",
    )  # fmt: skip
    return out
