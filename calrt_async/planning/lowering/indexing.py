"""Gathers and scatters. Each walks one tensor, whose elements indices pair with a table's."""

import math
from typing import Any, NamedTuple

import numpy as np

from calrt_async.compiler.exact_formulas import COMPUTED
from calrt_async.core.dtypes import INT64
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.pooling import MaxUnpool
from calrt_async.ops.scatter import (
    GatherElements,
    GatherND,
    Scatter,
    ScatterElements,
    ScatterND,
    TensorScatter,
)
from calrt_async.ops.slicing import Gather
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copied, copy, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import Order, Strides, View, coalesce

GATHER, _SCATTER, _LOCATE = ("indexing.gather",), ("indexing.scatter",), ("indexing.locate",)
_INDEX_FLOPS = 48  # as many take as long as following one index does
_WIDEST_ITEM = 8


class _Pairing(NamedTuple):
    """Both views have the shape of the walked tensor."""

    indices: View
    table: View
    """Where index 0 leads."""
    extent: int
    stride: int
    """Both are of the indexed axis."""
    wraps: bool = True
    """Whether a negative index counts from the back."""


def _by_slices(x: View, axis: int, indices: View, batch_axes: int = 0) -> _Pairing:
    """The axes of `indices` replace `axis`, but for the first `batch_axes`, which `x` shares."""
    own, after = indices.shape[batch_axes:], x.shape[axis + 1 :]
    shape = (*x.shape[:axis], *own, *after)
    strides = (*_zeros(axis - batch_axes), *indices.strides, *_zeros(len(after)))
    table = x.view(shape, (*x.strides[:axis], *_zeros(len(own)), *x.strides[axis + 1 :]))
    return _Pairing(indices.view(shape, strides), table, x.shape[axis], x.strides[axis])


def _by_elements(x: View, axis: int, indices: View) -> _Pairing:
    axis %= x.rank
    table = x.view(indices.shape, (*x.strides[:axis], 0, *x.strides[axis + 1 :]))
    return _Pairing(indices, table, x.shape[axis], x.strides[axis])


def _by_tuples(builder: Builder, x: View, indices: View, batch_axes: int = 0) -> _Pairing:
    end = batch_axes + pinned(indices.shape[-1])
    sizes = x.shape[batch_axes:end]
    x = reshaped(builder, x, (*x.shape[:batch_axes], math.prod(sizes), *x.shape[end:]))
    return _by_slices(x, batch_axes, _located(builder, indices, sizes), batch_axes)


def _located(builder: Builder, tuples: View, sizes: Shape) -> View:
    """One index for each tuple, into axes of `sizes` taken as one."""
    if len(sizes) == 1:
        return tuples.view(tuples.shape[:-1], tuples.strides[:-1])
    out = builder.empty(INT64, tuples.shape[:-1])
    rows, (to, source) = coalesce(out.shape, [out.strides, tuples.strides])
    sweep(
        builder, "locate", builder.kernels[_LOCATE], (*rows, len(sizes)),
        (out.address, tuples.address), ((*to, 0), (*source, tuples.strides[-1])),
        flops=_INDEX_FLOPS * tuples.size, nbytes=tuples.nbytes + out.nbytes,
        settings=(tuples.dtype.itemsize, *sizes), whole="columns",
    )  # fmt: skip
    return out


def _zeros(count: int) -> Strides:
    return (0,) * count


def _walk(builder: Builder, kernel: KernelName, walked: View, pairing: _Pairing) -> None:
    """A scatter's tasks run in turn, so that updates of one place keep their order."""
    views, is_gather = (walked, pairing.indices, pairing.table), kernel == GATHER
    order = walked.order() if is_gather else None
    extents, strides = coalesce(walked.shape, [x.strides for x in views], order)
    settings = (pairing.extent, pairing.stride, pairing.extent * pairing.wraps)
    sweep(
        builder, "gather" if is_gather else "scatter", builder.kernels[kernel], extents,
        [x.address for x in views], strides,
        flops=_INDEX_FLOPS * pairing.indices.stored().size, nbytes=2 * walked.nbytes,
        settings=(*settings, pairing.indices.dtype.itemsize, walked.dtype.itemsize),
        in_turn=not is_gather,
    )  # fmt: skip


def _gathered(builder: Builder, pairing: _Pairing, order: Order | None = None) -> View:
    out = builder.empty(pairing.table.dtype, pairing.table.shape, order)
    _walk(builder, GATHER, out, pairing)
    return out


def taken(builder: Builder, x: View, axis: int, indices: View, order: Order) -> View:
    return _gathered(builder, _by_slices(x, axis, indices), order)


def _is_table(x: View) -> bool:
    return bool(x.size) and x.dtype.itemsize <= _WIDEST_ITEM


@lowers(Gather, kernels=lambda *_: [GATHER])
def _gather(
    builder: Builder, op: Gather, result: TensorType, x: View, indices: View
) -> View | None:
    axis = op.axis % x.rank
    if indices.value is not None and indices.size == 1:
        row = x.narrowed(axis, indices.value.item() % x.shape[axis], 1)
        return reshaped(builder, row, result.shape)
    if not _is_table(x):
        return None
    order: list[int] = []  # that of `x`, so that contiguous runs stay whole
    for own in x.order():
        first = own + (indices.rank - 1) * (own > axis)
        order += range(first, first + (indices.rank if own == axis else 1))
    return taken(builder, x, axis, indices, order)


@lowers(GatherElements, kernels=lambda *_: [GATHER])
def _gather_elements(
    builder: Builder, op: GatherElements, _result: TensorType, x: View, indices: View
) -> View | None:
    return _gathered(builder, _by_elements(x, op.axis, indices)) if _is_table(x) else None


@lowers(GatherND, kernels=lambda *_: [GATHER, _LOCATE])
def _gather_tuples(
    builder: Builder, op: GatherND, _result: TensorType, x: View, indices: View
) -> View | None:
    if not _is_table(x) or not indices.size:
        return None
    return _gathered(builder, _by_tuples(builder, x, indices, op.batch_dims))


def _scattering(op: Any, dtype: np.dtype) -> KernelName | None:
    if op.reduction == "none":
        return _SCATTER
    if op.reduction == "mean" or dtype not in COMPUTED:
        return None
    return "indexing.combine", op.reduction, dtype.name


def _scatter_kernels(op: Any, x: Declared, *_: Declared | None) -> list[KernelName]:
    locating = [_LOCATE] if type(op) is ScatterND else []
    return [kernel, *locating] if (kernel := _scattering(op, x.dtype)) else []


@lowers(Scatter, ScatterElements, ScatterND, kernels=_scatter_kernels)
def _scatter(
    builder: Builder, op: Any, _result: TensorType, x: View, indices: View, updates: View
) -> View | None:
    kernel = _scattering(op, x.dtype)
    if kernel is None or not _is_table(x) or not indices.size:
        return None
    out = copied(builder, x)
    if type(op) is ScatterND:
        _walk(builder, kernel, updates, _by_tuples(builder, out, indices))
    else:
        _walk(builder, kernel, updates, _by_elements(out, op.axis, indices))
    return out


@lowers(TensorScatter, kernels=lambda *_: [_SCATTER])
def _write_to_cache(
    builder: Builder,
    op: TensorScatter,
    _result: TensorType,
    cache: View,
    update: View,
    starts: View | None = None,
) -> View | None:
    if not _is_table(cache) or not update.size or (starts and op.mode == "circular"):
        return None
    out, axis = copied(builder, cache), op.axis % cache.rank
    first = out.narrowed(axis, 0, update.shape[axis])
    if starts is None:
        copy(builder, first, update)
        return out
    indices = starts.view(update.shape, (*starts.strides, *_zeros(update.rank - 1)))
    room = cache.shape[axis] - update.shape[axis] + 1
    _walk(builder, _SCATTER, update, _Pairing(indices, first, room, out.strides[axis], wraps=False))
    return out


@lowers(MaxUnpool, kernels=lambda *_: [_SCATTER])
def _unpool(
    builder: Builder, _op: MaxUnpool, result: TensorType, x: View, indices: View, *_: View
) -> View | None:
    if not x.size:
        return None
    out = builder.empty(x.dtype, result.shape)
    copy(builder, out, builder.constant(np.zeros((), x.dtype)))
    _walk(builder, _SCATTER, x, _by_slices(reshaped(builder, out, (out.size,)), 0, indices))
    return out
