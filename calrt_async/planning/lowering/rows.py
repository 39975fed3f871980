"""Reductions, softmax and normalisations."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.formulas import apply
from calrt_async.compiler.internal_ops import Fused
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred, same
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import float_bits
from calrt_async.ops.checks import broadcast
from calrt_async.ops.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
)
from calrt_async.ops.pooling import GlobalAveragePool, GlobalMaxPool
from calrt_async.ops.reductions import ReduceMax, ReduceMean, ReduceMin, ReduceSum
from calrt_async.ops.softmax import Softmax
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense, packed_along, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.pointwise import evaluate, kernel_of, on_floats
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View, coalesce

_KINDS = {
    ReduceSum: "sum",
    ReduceMean: "mean",
    ReduceMax: "max",
    ReduceMin: "min",
    GlobalAveragePool: "mean",
    GlobalMaxPool: "max",
}
_OPERATIONS = {"sum": "sum", "mean": "sum", "max": "max", "min": "min"}
_TWO_ROUNDS_BYTES = 128 << 10
_FIRST_ROUND_PARTS = (16, 12, 8, 14, 10, 6, 4, 7, 5, 3, 2)
"""Fixed, so that the order of a sum never depends on the machine."""

_float_bits = deferred(float_bits)
_SOFTMAX = ("rows.softmax",)
_SQUARED_DEVIATION = on_floats(lambda x, mean: (x - mean) * (x - mean), "tensor", "tensor")
_FACTOR = on_floats(lambda v, floor, s: s / apply("sqrt", v + floor), "tensor", "scalar", "tensor")
_STANDARDIZE = on_floats(lambda x, m, f, b: (x - m) * f + b, "tensor", "tensor", "tensor", "tensor")


def _reducing_kernels(kind: str) -> list[KernelName]:
    return [(name, _OPERATIONS[kind]) for name in ("rows.reduce_along", "rows.reduce_down")]


def _reduction_kernels(op: Any, x: Declared, *_: Declared | None) -> list[KernelName]:
    return _reducing_kernels(_KINDS[type(op)]) if x.dtype == FLOAT32 else []


@lowers(*_KINDS, kernels=_reduction_kernels)
def _reduction(builder: Builder, op: Any, result: TensorType, x: View, *axes: View) -> View | None:
    if x.dtype != FLOAT32 or not x.size:
        return None
    chosen = op.reduced_axes(x, *axes) if hasattr(op, "reduced_axes") else range(2, x.rank)
    return reshaped(builder, reduced(builder, x, chosen, _KINDS[type(op)]), result.shape)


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
        parts = 1 if same(parts, 1) else _if_long(parts, 4 * count * inner)
        if not same(parts, 1):
            partial = builder.empty(FLOAT32, (outer, parts, inner))
            _reduce(builder, partial, x, (outer * parts, count // parts, inner), kind, 1)
            x, count = partial, parts
        out = builder.empty(FLOAT32, shape, full_order)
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
    outer, count, inner = extents
    walk: Sequence[int] = extents
    name, whole = "rows.reduce_down", "rows"
    strides: Sequence[Sequence[int]] = ((4 * inner, 0, 4), (4 * count * inner, 4 * inner, 4))
    if same(inner, 1):
        name, whole, walk = "rows.reduce_along", "columns", (outer, count)
        strides = ((4, 0), (4 * count, 4))
    size, function = outer * count * inner, builder.kernels[name, _OPERATIONS[kind]]
    sweep(
        builder, "reduce", function, walk, (out.address, x.address), strides,
        flops=size, nbytes=4 * size, settings=(_float_bits(divisor),), whole=whole,
    )  # fmt: skip


def _by_rows(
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
    outer, strides = coalesce(x.shape, [out.strides, x.strides], others)
    strides += [[0] * len(outer) for _ in vectors]
    sweep(
        builder, kind, function, (*outer, x.shape[axis]),
        [value.address for value in (out, x, *vectors)], [(*own, 4) for own in strides],
        flops=cost * x.size, nbytes=2 * x.nbytes, settings=settings, whole="columns",
    )  # fmt: skip
    return out


def _merged(builder: Builder, x: View, axes: Sequence[int]) -> View:
    """Consecutive axes as one."""
    shape = (
        *x.shape[: axes[0]],
        math.prod(x.shape[axes[0] : axes[-1] + 1]),
        *x.shape[axes[-1] + 1 :],
    )
    return x if len(axes) == 1 else reshaped(builder, x, shape)


@lowers(Softmax, kernels=lambda *_: [_SOFTMAX])
def _softmax(builder: Builder, op: Softmax, result: TensorType, x: View) -> View | None:
    if x.dtype != FLOAT32:
        return None
    axes, function = op.axes(x.rank), builder.kernels[_SOFTMAX]
    y = _by_rows(builder, "softmax", function, _merged(builder, x, axes), axes[0], 40)
    return y if len(axes) == 1 else reshaped(builder, y, result.shape)


def _norm_kernel(op: Any) -> KernelName:
    return "rows.normalize", type(op) is LayerNormalization


@lowers(LayerNormalization, RMSNormalization, kernels=lambda op, *_: [_norm_kernel(op)])
def _layer_norm(
    builder: Builder, op: Any, result: TensorType, x: View, scale: View, bias: View | None = None
) -> View | None:
    axes = op.axes(x.rank)
    parameters = [scale, bias or builder.constant(np.array(-0.0, FLOAT32))]
    if op.output_count > 1 or any(value.dtype != FLOAT32 for value in (x, *parameters)):
        return None
    row = x.shape[axes[0] :]
    if any(value.size != math.prod(value.shape[-len(row) :]) for value in parameters):
        return None
    vectors = [_spelled_out(builder, value, row) for value in parameters]
    function = builder.kernels[_norm_kernel(op)]
    rows, epsilon = _merged(builder, x, axes), float_bits(op.epsilon)
    y = _by_rows(builder, "normalize", function, rows, axes[0], 10, vectors, (epsilon,))
    return y if len(axes) == 1 else reshaped(builder, y, result.shape)


def _spelled_out(builder: Builder, x: View, row: tuple[int, ...]) -> View:
    if x.shape == row:
        return dense(builder, x)
    if x.value is not None and x.size == 1 and math.prod(row) <= 1 << 14:
        return builder.constant(array_from(row, _repeated, x.value, row))
    return dense(builder, x.view(x.shape[-len(row) :], x.strides[-len(row) :]).broadcast(row))


def _repeated(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, x.item(), FLOAT32)


def _formula(builder: Builder, formula: Fused, *operands: View) -> View:
    return evaluate(builder, formula, operands, broadcast(*[x.shape for x in operands]))


@lowers(BatchNormalization, kernels=lambda *_: map(kernel_of, (_FACTOR, _STANDARDIZE)))
def _batch_norm(
    builder: Builder, op: BatchNormalization, _result: TensorType, x: View, *parameters: View
) -> View | None:
    """For those that could not be spelt out at load, as when the number of channels was open."""
    if op.training_mode or any(value.dtype != FLOAT32 for value in (x, *parameters)):
        return None
    per_channel = (parameters[0].size, *[1] * (x.rank - 2))
    scale, bias, mean, variance = (reshaped(builder, p, per_channel) for p in parameters)
    return _standardized(builder, x, mean, variance, op.epsilon, scale, bias)


def _standardized(
    builder: Builder, x: View, mean: View, variance: View, epsilon: float, scale: View, bias: View
) -> View:
    floor = builder.constant(np.array(epsilon, FLOAT32))
    factor = _formula(builder, _FACTOR, variance, floor, scale)
    return _formula(builder, _STANDARDIZE, x, mean, factor, bias)


def _group_norm_kernels(*_: object) -> list[KernelName]:
    formulas = (_SQUARED_DEVIATION, _FACTOR, _STANDARDIZE)
    return [*_reducing_kernels("mean"), *map(kernel_of, formulas)]


@lowers(InstanceNormalization, GroupNormalization, kernels=_group_norm_kernels)
def _group_norm(
    builder: Builder, op: Any, result: TensorType, x: View, scale: View, bias: View
) -> View | None:
    """Statistics first and then one multiply-add, which works in any layout."""
    if any(value.dtype != FLOAT32 for value in (x, scale, bias)):
        return None
    groups = getattr(op, "num_groups", x.shape[1])
    grouped = reshaped(
        builder, x, (x.shape[0], groups, x.shape[1] // groups, x.size // math.prod(x.shape[:2]))
    )
    each_channel = (*grouped.shape[:3], 1)

    def averaged(value: View) -> View:
        mean = reduced(builder, value, (2, 3), "mean")
        return dense(builder, mean.broadcast(each_channel))

    mean = averaged(grouped)
    variance = averaged(_formula(builder, _SQUARED_DEVIATION, grouped, mean))
    scale, bias = (reshaped(builder, p, (groups, p.size // groups, 1)) for p in (scale, bias))
    y = _standardized(builder, grouped, mean, variance, op.epsilon, scale, bias)
    return reshaped(builder, y, result.shape)
