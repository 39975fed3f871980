"""TopK, ArgMax and ArgMin."""

import math
from typing import NamedTuple

from calrt_async.compiler.internal_ops import UINT8
from calrt_async.core.dtypes import INT64, NUMBERS
from calrt_async.core.open_sizes import deferred, nominal, same
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.table import SWEEP_SCRATCH_BYTES
from calrt_async.kernels.target import target
from calrt_async.ops.reductions import ArgMax, ArgMin, ArgReduction
from calrt_async.ops.selection import TopK
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, coalesce

LONGEST_AXIS = 2**31 - 64  # indices are int32, and the last vector's run on past the end
_FEWEST_SORTED = 32
_SHORT_AXIS, _FEWEST_LANES = 24, 4  # to here, a lane for each result beats a vector for each
_SCAN_FLOPS, _RESULT_FLOPS, _SORT_FLOPS = 8, 200, 800
"""As many take as long as looking at an element, giving a result, and sorting an entry do."""


def _best_kernel(op: ArgReduction | TopK, x: View | Declared) -> KernelName:
    takes_last = isinstance(op, ArgReduction) and bool(op.select_last_index)
    return "selection.best", x.dtype.name, takes_last, type(op) is TopK


def top_kernel(x: View | Declared) -> KernelName:
    return "selection.top", x.dtype.name


def _kernels(op: ArgReduction | TopK, x: Declared, *_: Declared | None) -> list[KernelName]:
    names = [_best_kernel(op, x), top_kernel(x)] if type(op) is TopK else [_best_kernel(op, x)]
    return names if x.dtype in NUMBERS else []


@lowers(ArgMax, ArgMin, kernels=_kernels)
def _best_index(builder: Builder, op: ArgReduction, result: TensorType, x: View) -> View | None:
    if x.shape[op.axis] > LONGEST_AXIS:
        return None
    return reshaped(builder, _best(builder, op, x, largest=type(op) is ArgMax)[1], result.shape)


def _best(builder: Builder, op: ArgReduction | TopK, x: View, *, largest: bool) -> list[View]:
    """Values, which only TopK fills, and indices. Vectors run along the axis or across another."""
    axis = op.axis % x.rank
    others = [other for other in x.order() if other != axis and not same(x.shape[other], 1)]
    count, (runs, _) = x.shape[axis], coalesce(x.shape, [x.strides], others)
    if len(runs) > 1 and nominal(runs[-1]) < min(nominal(runs[-2]), _FEWEST_LANES):
        others.insert(0, others.pop())
    is_wide = bool(runs) and nominal(math.prod(runs)) >= _FEWEST_LANES
    goes_down = not x.has_packed(axis) or (is_wide and nominal(count) <= _SHORT_AXIS)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    order = [*(other for other in range(x.rank) if other not in others), *others]
    indices = builder.empty(INT64, shape, order)
    values = builder.empty(x.dtype, shape, order) if type(op) is TopK else indices
    extents, strides = coalesce(x.shape, [indices.strides, values.strides, x.strides], others)
    if not extents:
        extents, strides = [1], [[0], [0], [0]]
    for axes, entry in zip((extents, *strides), (count, 0, 0, x.strides[axis]), strict=True):
        axes.insert(len(axes) - goes_down, entry)
    sweep(
        builder, "select", builder.kernels[_best_kernel(op, x)], extents,
        (indices.address, values.address, x.address), strides,
        flops=_SCAN_FLOPS * x.size + _RESULT_FLOPS * indices.size, nbytes=x.nbytes,
        settings=(-(not largest), goes_down), whole="rows" if goes_down else "columns",
    )  # fmt: skip
    return [values, indices]


@lowers(TopK, kernels=_kernels)
def _top_k(builder: Builder, op: TopK, result: TensorType, x: View, *_: View) -> list[View] | None:
    axis = op.axis % x.rank
    if x.shape[axis] > LONGEST_AXIS:
        return None
    if same(result.shape[axis], 1):
        return _best(builder, op, x, largest=bool(op.largest))
    order = [*(other for other in x.order() if other != axis), axis]
    values, indices = (builder.empty(dtype, result.shape, order) for dtype in (x.dtype, INT64))
    rows = math.prod([x.shape[other] for other in order[:-1]])

    def as_rows(y: View) -> View:
        return reshaped(builder, y.transposed(order), (rows, y.shape[axis]))

    x = as_rows(x if x.has_packed(axis) else dense(builder, x, order))
    rank(builder, x, as_rows(indices), values=as_rows(values), largest=bool(op.largest))
    return [values, indices]


def rank(
    builder: Builder,
    x: View,
    indices: View,
    *,
    largest: bool = True,
    values: View | None = None,
    floor: View | None = None,
    counts: View | None = None,
) -> None:
    """Fill each row of `indices` with the best of that row of `x`, which must be contiguous.

    With a `floor`, the rows must be equally long, and `counts` gets how many elements beat it.
    """
    (rows, length), k = x.shape, indices.shape[1]
    effort = _effort(length, k, x.dtype.itemsize)
    memory = builder.empty(UINT8, (rows, effort.own_bytes))
    operands = (indices, values, counts, x, memory, floor and floor.view((rows,), (0,)))
    sweep(
        builder, "select", builder.kernels[top_kernel(x)], x.shape,
        [y.address if y else 0 for y in operands],
        [(y.strides[0] if y else 0, 0) for y in operands],
        flops=rows * effort.flops, nbytes=x.nbytes,
        settings=(k, effort.capacity, -(not largest), effort.own_bytes), whole="columns",
    )  # fmt: skip


class _Effort(NamedTuple):
    """For one row."""

    capacity: int
    own_bytes: int
    """What it needs in the arena, since scratch memory is too small."""
    flops: int


@deferred
def _effort(length: int, k: int, item: int) -> _Effort:
    capacity = min(length, max(2 * k, _FEWEST_SORTED))
    nbytes = 2 * (max(item, 4) + 4) * (capacity + target().lanes)
    # If the row is in no order, each sort doubles the part of it that has been seen.
    entries = capacity * (length // max(capacity, 1)).bit_length()
    flops = _SCAN_FLOPS * length + _RESULT_FLOPS + _SORT_FLOPS * entries
    return _Effort(capacity, nbytes if nbytes > SWEEP_SCRATCH_BYTES else 0, flops)
