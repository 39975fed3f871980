"""Normalisations."""

import math
from typing import Any

import numpy as np

from calrt_async.compiler.formulas import apply
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import float_bits
from calrt_async.ops.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    LpNormalization,
    MeanVarianceNormalization,
    RMSNormalization,
)
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense, reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.pointwise import computed, kernel_of, on_floats
from calrt_async.planning.lowering.rows import by_rows, merged, reduced, reducing_kernels
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View

_DEVIATION = on_floats(lambda x, mean: x - mean, "tensor", "tensor")
_SQUARED_DEVIATION = on_floats(lambda x, mean: (x - mean) * (x - mean), "tensor", "tensor")
_FACTOR = on_floats(lambda v, floor, s: s / apply("sqrt", v + floor), "tensor", "scalar", "tensor")
_STANDARDIZE = on_floats(lambda x, m, f, b: (x - m) * f + b, "tensor", "tensor", "tensor", "tensor")
_OVER_SPREAD = on_floats(
    lambda x, mean, variance, floor: (x - mean) / (apply("sqrt", variance) + floor),
    "tensor", "tensor", "tensor", "scalar",
)  # fmt: skip
_NORMS = {
    1: (
        on_floats(lambda x: apply("abs", x), "tensor"),
        on_floats(lambda x, total: apply("where", total > 0, x / total, total), "tensor", "tensor"),
    ),
    2: (
        on_floats(lambda x: x * x, "tensor"),
        on_floats(
            lambda x, total: apply("where", total > 0, x / apply("sqrt", total), total),
            "tensor", "tensor",
        ),
    ),
}  # fmt: skip
"""For each `p`, the terms of the sum, and the division by its root."""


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
    rows, epsilon = merged(builder, x, axes), float_bits(op.epsilon)
    y = by_rows(builder, "normalize", function, rows, axes[0], 10, vectors, (epsilon,))
    return y if len(axes) == 1 else reshaped(builder, y, result.shape)


def _spelled_out(builder: Builder, x: View, row: tuple[int, ...]) -> View:
    if x.shape == row:
        return dense(builder, x)
    if x.value is not None and x.size == 1 and math.prod(row) <= 1 << 14:
        return builder.constant(array_from(row, _repeated, x.value, row))
    return dense(builder, x.view(x.shape[-len(row) :], x.strides[-len(row) :]).broadcast(row))


def _repeated(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, x.item(), FLOAT32)


@lowers(BatchNormalization, kernels=lambda *_: map(kernel_of, (_FACTOR, _STANDARDIZE)))
def _batch_norm(
    builder: Builder, op: BatchNormalization, _result: TensorType, x: View, *parameters: View
) -> View | None:
    """For those that could not be spelt out at load, as when the number of channels was open."""
    if op.training_mode or any(value.dtype != FLOAT32 for value in (x, *parameters)):
        return None
    per_channel = (*parameters[0].shape, *[1] * (x.rank - 1 - parameters[0].rank))
    scale, bias, mean, variance = (reshaped(builder, p, per_channel) for p in parameters)
    return _standardized(builder, x, mean, variance, op.epsilon, scale, bias)


def _standardized(
    builder: Builder, x: View, mean: View, variance: View, epsilon: float, scale: View, bias: View
) -> View:
    floor = builder.constant(np.array(epsilon, FLOAT32))
    factor = computed(builder, _FACTOR, variance, floor, scale)
    return computed(builder, _STANDARDIZE, x, mean, factor, bias)


def _group_norm_kernels(*_: object) -> list[KernelName]:
    formulas = (_SQUARED_DEVIATION, _FACTOR, _STANDARDIZE)
    return [*reducing_kernels("mean"), *map(kernel_of, formulas)]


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
    variance = averaged(computed(builder, _SQUARED_DEVIATION, grouped, mean))
    scale, bias = (reshaped(builder, p, (groups, p.size // groups, 1)) for p in (scale, bias))
    y = _standardized(builder, grouped, mean, variance, op.epsilon, scale, bias)
    return reshaped(builder, y, result.shape)


def _lp_kernels(op: LpNormalization, *_: object) -> list[KernelName]:
    return [*reducing_kernels("sum"), *map(kernel_of, _NORMS.get(op.p, ()))]


@lowers(LpNormalization, kernels=_lp_kernels)
def _lp_norm(builder: Builder, op: LpNormalization, _result: TensorType, x: View) -> View | None:
    if x.dtype != FLOAT32:
        return None
    term, division = _NORMS[op.p]
    total = reduced(builder, computed(builder, term, x), [op.axis % x.rank], "sum")
    return computed(builder, division, x, total)


def _spread_kernels(*_: object) -> list[KernelName]:
    formulas = _DEVIATION, _SQUARED_DEVIATION, _OVER_SPREAD
    return [*reducing_kernels("mean"), *map(kernel_of, formulas)]


@lowers(MeanVarianceNormalization, kernels=_spread_kernels)
def _mean_variance_norm(
    builder: Builder, op: MeanVarianceNormalization, _result: TensorType, x: View
) -> View | None:
    if x.dtype != FLOAT32:
        return None
    axes = [axis % x.rank for axis in op.axes or range(x.rank)]
    # Centred twice, since the floor is too low to hide the first mean's rounding in a flat channel.
    x = computed(builder, _DEVIATION, x, reduced(builder, x, axes, "mean"))
    mean = reduced(builder, x, axes, "mean")
    variance = reduced(builder, computed(builder, _SQUARED_DEVIATION, x, mean), axes, "mean")
    floor = builder.constant(np.array(op.epsilon, FLOAT32))
    return computed(builder, _OVER_SPREAD, x, mean, variance, floor)
