"""Reductions and softmax."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.exact_formulas import COMPUTED
from calrt_async.compiler.formulas import apply
from calrt_async.core.dtypes import BOOL, FLOAT32
from calrt_async.core.open_sizes import deferred, same
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import float_bits
from calrt_async.ops.pooling import GlobalAveragePool, GlobalMaxPool
from calrt_async.ops.reductions import (
    ReduceLogSumExp,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceProd,
    ReduceSum,
)
from calrt_async.ops.softmax import LogSoftmax, Softmax
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense, packed_along, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.pointwise import computed, kernel_of, on_floats
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, coalesce

_KINDS = {
    ReduceSum: "sum",
    ReduceMean: "mean",
    ReduceProd: "product",
    ReduceMax: "max",
    ReduceMin: "min",
    GlobalAveragePool: "mean",
    GlobalMaxPool: "max",
}
_TWO_ROUNDS_BYTES = 128 << 10
_FIRST_ROUND_PARTS = (16, 12, 8, 14, 10, 6, 4, 7, 5, 3, 2)
"""Fixed, so that the order of a sum never depends on the machine."""

_float_bits = deferred(float_bits)
_SOFTMAXES = {Softmax: ("rows.softmax",), LogSoftmax: ("rows.log_softmax",)}
_FINITE = on_floats(lambda x: apply("where", apply("abs", x) < math.inf, x, 0), "tensor")
_SHIFTED_EXP = on_floats(lambda x, peak: apply("exp", x - peak), "tensor", "tensor")
_SHIFTED_LOG = on_floats(lambda total, peak: apply("log", total) + peak, "tensor", "tensor")


def reducing_kernels(kind: str, dtype: np.dtype = FLOAT32) -> list[KernelName]:
    """Along rows and down columns. There are none for other types."""
    if dtype not in ((FLOAT32,) if kind == "mean" else (*COMPUTED, BOOL)):
        return []
    operation = "sum" if kind == "mean" else kind
    return [(name, operation, dtype.name) for name in ("rows.reduce_along", "rows.reduce_down")]


def _reduction_kernels(op: Any, x: Declared, *_: Declared | None) -> list[KernelName]:
    return reducing_kernels(_KINDS[type(op)], x.dtype)


@lowers(*_KINDS, kernels=_reduction_kernels)
def _reduction(builder: Builder, op: Any, result: TensorType, x: View, *axes: View) -> View | None:
    if not reducing_kernels(_KINDS[type(op)], x.dtype) or not x.size:
        return None
    chosen = op.reduced_axes(x, *axes) if hasattr(op, "reduced_axes") else range(2, x.rank)
    return reshaped(builder, reduced(builder, x, chosen, _KINDS[type(op)]), result.shape)


def _log_sum_kernels(*_: object) -> list[KernelName]:
    formulas = map(kernel_of, (_FINITE, _SHIFTED_EXP, _SHIFTED_LOG))
    return [*reducing_kernels("max"), *reducing_kernels("sum"), *formulas]


@lowers(ReduceLogSumExp, kernels=_log_sum_kernels)
def _log_sum_exp(
    builder: Builder, op: Any, result: TensorType, x: View, *axes: View
) -> View | None:
    if x.dtype != FLOAT32 or not x.size:
        return None
    chosen = op.reduced_axes(x, *axes)
    peak = computed(builder, _FINITE, reduced(builder, x, chosen, "max"))
    total = reduced(builder, computed(builder, _SHIFTED_EXP, x, peak), chosen, "sum")
    return reshaped(builder, computed(builder, _SHIFTED_LOG, total, peak), result.shape)


def reduced(builder: Builder, x: View, axes: Collection[int], kind: str) -> View:
    """The axes stay, with size 1. Each run of them that is contiguous in memory takes a step."""
    order = [axis for axis in x.order() if not same(x.shape[axis], 1)]
    full_order = [axis for axis in range(x.rank) if axis not in order] + order
    x, total = dense(builder, x, full_order), math.prod([x.shape[axis] for axis in axes])
    while positions := [i for i, axis in enumerate(order) if axis in axes]:
        start = end = positions[-1] + 1
        while start - 1 in positions:
            start -= 1
        outer, count, inner = (
            math.prod([x.shape[axis] for axis in run])
            for run in (order[:start], order[start:end], order[end:])
        )
        shape = tuple([1 if axis in order[start:end] else n for axis, n in enumerate(x.shape)])
        divisor = total if kind == "mean" and start == positions[0] else 1  # once, at the end
        # A long reduction goes in two rounds, so that threads can share the first.
        # One of open length always does, though its second round may have one part to add up.
        parts = _parts_of(count)
        parts = 1 if same(parts, 1) else _if_long(parts, x.dtype.itemsize * count * inner)
        if not same(parts, 1):
            partial = builder.empty(x.dtype, (outer, parts, inner))
            _reduce(builder, partial, x, (outer * parts, count // parts, inner), kind, 1)
            x, count = partial, parts
        out = builder.empty(x.dtype, shape, full_order)
        _reduce(builder, out, x, (outer, count, inner), kind, divisor)
        x = out
        del order[start:end]
    return x


@deferred
def _parts_of(count: int) -> int:
    return next((n for n in _FIRST_ROUND_PARTS if count % n == 0 and count >= 16 * n), 1)


@deferred
def _if_long(parts: int, nbytes: int) -> int:
    return parts if nbytes >= _TWO_ROUNDS_BYTES else 1


def _reduce(
    builder: Builder, out: View, x: View, extents: tuple[int, int, int], kind: str, divisor: int
) -> None:
    """Over the middle one of three dense axes."""
    (outer, count, inner), item = extents, x.dtype.itemsize
    along, down = reducing_kernels(kind, x.dtype)
    walk: Sequence[int] = extents
    name, whole, line = down, "rows", item * inner
    strides: Sequence[Sequence[int]] = ((line, 0, item), (count * line, line, item))
    if same(inner, 1):
        name, whole, walk = along, "columns", (outer, count)
        strides = ((item, 0), (item * count, item))
    size, function = outer * count * inner, builder.kernels[name]
    sweep(
        builder, "reduce", function, walk, (out.address, x.address), strides,
        flops=size, nbytes=item * size, settings=(_float_bits(divisor),), whole=whole,
    )  # fmt: skip


def by_rows(
    builder: Builder,
    kind: str,
    function: int,
    x: View,
    axis: int,
    cost: int,
    vectors: Sequence[View] = (),
    settings: Sequence[int] = (),
) -> View:
    """Run a function that takes all of `axis` at once."""
    x = packed_along(builder, x, axis)
    others = [other for other in x.order() if other != axis]
    out = builder.empty(FLOAT32, x.shape, [*others, axis])
    builder.may_overwrite(out, [x])
    outer, strides = coalesce(x.shape, [out.strides, x.strides], others)
    strides += [[0] * len(outer) for _ in vectors]
    sweep(
        builder, kind, function, (*outer, x.shape[axis]),
        [value.address for value in (out, x, *vectors)], [(*own, 4) for own in strides],
        flops=cost * x.size, nbytes=2 * x.nbytes, settings=settings, whole="columns",
    )  # fmt: skip
    return out


def merged(builder: Builder, x: View, axes: Sequence[int]) -> View:
    """Consecutive axes as one."""
    shape = (
        *x.shape[: axes[0]],
        math.prod(x.shape[axes[0] : axes[-1] + 1]),
        *x.shape[axes[-1] + 1 :],
    )
    return x if len(axes) == 1 else reshaped(builder, x, shape)


@lowers(*_SOFTMAXES, kernels=lambda op, *_: [_SOFTMAXES[type(op)]])
def _softmax(
    builder: Builder, op: Softmax | LogSoftmax, result: TensorType, x: View
) -> View | None:
    if x.dtype != FLOAT32:
        return None
    axes, function = op.axes(x.rank), builder.kernels[_SOFTMAXES[type(op)]]
    y = by_rows(builder, "softmax", function, merged(builder, x, axes), axes[0], 40)
    return y if len(axes) == 1 else reshaped(builder, y, result.shape)
