"""Matrix products."""

import math
from functools import partial

from calrt_async.compiler.internal_ops import PackedMatMul
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import same
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.ops.matmul import MatMul
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering import gemm
from calrt_async.planning.lowering.copies import copied, packed_along, reshaped
from calrt_async.planning.lowering.lookup import Sums, lowers
from calrt_async.planning.lowering.pointwise import stored
from calrt_async.planning.strides import View, coalesce


@lowers(PackedMatMul, kernels=lambda op, *_: gemm.kernels(op.arithmetic))
def _packed(
    builder: Builder, op: PackedMatMul, result: TensorType, a: View, b: View, *zeros: View
) -> Sums:
    if not same(a.shape[-1] * a.dtype.itemsize % 4, 0):  # the tile reads whole groups of four bytes
        a = copied(builder, a, slack=3)
    rows, one = _rows(builder, a, a.shape), gemm.Batches()
    launch = partial(
        gemm.launch, builder, "matmul", rows, b, result.shape[-1], one, op.arithmetic, zeros
    )
    return Sums(range(result.rank), result.dtype, launch)


@lowers(MatMul, kernels=gemm.kernels_with_packing)
def _matmul(
    builder: Builder, _op: MatMul, result: TensorType, a: View, b: View
) -> Sums | View | None:
    if a.dtype != FLOAT32 or not a.size:
        return None
    if b.rank > 1 and (a.rank > 1 or b.rank == 2):
        return _product(builder, a, b, result.shape)
    a = a if a.rank > 1 else reshaped(builder, a, (1, a.size))
    b = b if b.rank > 1 else reshaped(builder, b, (b.size, 1))
    shape = (*max(a.shape, b.shape, key=len)[:-2], a.shape[-2], b.shape[-1])
    y = stored(builder, _product(builder, a, b, shape), shape)
    return reshaped(builder, y, result.shape)


def _product(builder: Builder, a: View, b: View, shape: Shape) -> Sums:
    if not b.has_packed(-2):
        b = packed_along(builder, b, -1)
    batches, order = gemm.Batches(), list(range(len(shape)))
    a = packed_along(builder, a, -1).broadcast((*shape[:-1], a.shape[-1]))
    if not same(math.prod(b.shape[:-2]), 1):
        # Axes along which `b` repeats count as rows, so that each matrix is packed only once.
        stack = (1,) * (len(shape) - b.rank) + b.shape[:-2]
        order[:-2] = sorted(order[:-2], key=lambda axis: stack[axis] != shape[axis])
        batches, a = gemm.Batches(math.prod(stack), by_rows=True), a.transposed(order)
    rows, weights = _rows(builder, a, a.shape), gemm.pack_at_run_time(builder, b)
    launch = partial(gemm.launch, builder, "matmul", rows, weights, shape[-1], batches, "float", ())
    return Sums(order, FLOAT32, launch)


def _rows(builder: Builder, a: View, shape: Shape) -> gemm.RowGrid:
    a = packed_along(builder, a, -1).broadcast(shape)
    extents, (strides,) = coalesce(shape[:-1], [a.strides])
    if len(extents) > gemm.GRID_AXES:
        return _rows(builder, copied(builder, a, slack=3), shape)
    return gemm.RowGrid(a.address, extents, strides, (0,), shape[-1] * a.dtype.itemsize)
