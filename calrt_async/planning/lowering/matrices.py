"""Triangles and one-hot rows, as choices by each element's position."""

from typing import Any

import numpy as np

from calrt_async.compiler.exact_formulas import STORED
from calrt_async.compiler.formulas import Symbol, apply
from calrt_async.compiler.internal_ops import INT32, Fused
from calrt_async.core.dtypes import INT64
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.matrices import OneHot, Trilu
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.pointwise import computed, kernel_of, on_tensors
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View

_MOST_CLASSES = 1 << 20  # a plan keeps a position for each


def _positions(builder: Builder, count: int, dtype: np.dtype, later_axes: int = 0) -> View:
    line = builder.constant(array_from((count,), np.arange, 0, count, 1, dtype))
    return reshaped(builder, line, (count, *[1] * later_axes))


def _triangle(op: Trilu, x: Any, k: Any = None) -> Fused | None:
    def choose(x: Symbol, zero: Symbol, row: Symbol, column: Symbol, k: Symbol) -> Symbol:
        return apply("where", column - row >= k if op.upper else column - row <= k, x, zero)

    if x.dtype not in STORED or (k is not None and k.dtype != INT64):
        return None
    return on_tensors(choose, x.dtype, x.dtype, x.dtype, INT64, INT64, INT64)


def _listed(formula: Fused | None) -> list[KernelName]:
    return [kernel_of(formula)] if formula else []


@lowers(Trilu, kernels=lambda *given: _listed(_triangle(*given)))
def _trilu(
    builder: Builder, op: Trilu, _result: TensorType, x: View, k: View | None = None
) -> View | None:
    if (formula := _triangle(op, x, k)) is None or (k is not None and k.size != 1):
        return None
    zero, diagonal = (builder.constant(np.zeros((), dtype)) for dtype in (x.dtype, INT64))
    rows, columns = (
        _positions(builder, x.shape[-2], INT64, 1),
        _positions(builder, x.shape[-1], INT64),
    )
    return computed(builder, formula, x, zero, rows, columns, (k or diagonal).view((), ()))


def _hot(_op: OneHot, indices: Any, _depth: Any, values: Any) -> Fused | None:
    def choose(place: Symbol, index: Symbol, depth: Symbol, off: Symbol, on: Symbol) -> Symbol:
        is_hot = apply("or", apply("equal", index, place), apply("equal", index, place - depth))
        return apply("where", is_hot, on, off)

    if indices.dtype not in (INT64, INT32) or values.dtype not in STORED:
        return None
    return on_tensors(choose, values.dtype, *[indices.dtype] * 3, *[values.dtype] * 2)


@lowers(OneHot, kernels=lambda *given: _listed(_hot(*given)))
def _one_hot(
    builder: Builder, op: OneHot, result: TensorType, indices: View, depth: View, values: View
) -> View | None:
    axis = op.axis % result.rank
    count, shape = result.shape[axis], (*indices.shape[:axis], 1, *indices.shape[axis:])
    if (formula := _hot(op, indices, depth, values)) is None or count > _MOST_CLASSES:
        return None
    places = _positions(builder, count, indices.dtype, indices.rank - axis)
    classes = builder.constant(array_from((), np.array, count, indices.dtype))
    off, on = (values.view((), (), index * values.strides[0]) for index in range(2))
    return computed(builder, formula, places, reshaped(builder, indices, shape), classes, off, on)
