"""Matrix products, and look-ups in their packed weights."""

import math
from functools import partial

import numpy as np

from calrt_async.compiler.internal_ops import UINT8, PackedGather, PackedMatMul
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import same
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.weight_formats import FLOATS, WeightFormat
from calrt_async.ops.base import Operator
from calrt_async.ops.matmul import MatMul
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering import gemm, plain_products
from calrt_async.planning.lowering.copies import copied, packed_along, padded, reshaped
from calrt_async.planning.lowering.lookup import Declared, Sums, lowers
from calrt_async.planning.lowering.plain_products import DOTS, TILES
from calrt_async.planning.lowering.pointwise import stored
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, coalesce

_ROUNDING_FLOPS = 32  # as many take as long as rounding one value does
_LINE_BYTES = 64  # what a look-up fetches for each value, at worst


def _packed_kernels(op: PackedMatMul, *_: Declared | None) -> list[KernelName]:
    rounding = [_rounding(op.format)] if op.format.arithmetic == "rounded" else []
    return [*gemm.kernels(op.format), *rounding]


@lowers(PackedMatMul, kernels=_packed_kernels)
def _packed(
    builder: Builder, op: PackedMatMul, result: TensorType, a: View, b: View, *zeros: View
) -> Sums:
    if missing := -op.weight_shape[0] % op.format.block:  # a tile reads whole blocks
        if op.format.is_integer:
            a = copied(builder, a, slack=missing)
        else:
            widths, zero = [(0, 0)] * (a.rank - 1), builder.constant(np.zeros((), FLOAT32))
            a = padded(builder, a, [*widths, (0, missing)], zero, range(a.rank))
    if op.format.arithmetic == "rounded":
        a = _rounded(builder, packed_along(builder, a, -1), op.format)
    rows, one = _rows(builder, a, a.shape), gemm.Batches()
    launch = partial(
        gemm.launch, builder, "matmul", rows, b, result.shape[-1], one, op.format, zeros
    )
    return Sums(range(result.rank), result.dtype, launch)


def _rounding(weights: WeightFormat) -> KernelName:
    return "narrow.round_rows", weights.bits, weights.group


def _rounded(builder: Builder, a: View, weights: WeightFormat) -> View:
    groups = a.shape[-1] // weights.group
    out = builder.empty(UINT8, (*a.shape[:-1], groups * weights.group_bytes))
    rows, (to, source) = coalesce(a.shape[:-1], [out.strides, a.strides])
    sweep(
        builder, "round", builder.kernels[_rounding(weights)], (*rows, groups),
        (out.address, a.address), ((*to, weights.group_bytes), (*source, 4 * weights.group)),
        flops=_ROUNDING_FLOPS * a.size, nbytes=a.nbytes + out.nbytes,
    )  # fmt: skip
    return out


def _look_up(op: PackedGather) -> KernelName:
    return "narrow.look_up", op.format


@lowers(PackedGather, kernels=lambda op, *_: [_look_up(op)])
def _gather(builder: Builder, op: PackedGather, result: TensorType, indices: View, b: View) -> View:
    depth, count = op.weight_shape
    length = depth + -depth % op.format.block
    out = builder.empty(FLOAT32, (*indices.shape, length))
    indices = reshaped(builder, indices, (indices.size,))
    sweep(
        builder, "gather", builder.kernels[_look_up(op)], (indices.size, length),
        (out.address, indices.address), ((4 * length, 4), (indices.strides[0], 0)),
        nbytes=_LINE_BYTES * out.size, whole="columns",
        settings=(b.address, count, indices.dtype.itemsize, op.is_strict),
    )  # fmt: skip
    return out.narrowed(result.rank - 1, 0, depth)


def product_kernels(op: Operator, a: Declared, *_: Declared | None) -> list[KernelName]:
    if a.dtype in plain_products.DTYPES:
        return [plain_products.kernel(name, a.dtype) for name in (TILES, DOTS)]
    return gemm.kernels_with_packing(op, a)


@lowers(MatMul, kernels=product_kernels)
def _matmul(
    builder: Builder, _op: MatMul, result: TensorType, a: View, b: View
) -> Sums | View | None:
    is_plain = a.dtype in plain_products.DTYPES
    if not (is_plain or a.dtype == FLOAT32) or not a.size:
        return None
    if not is_plain and b.rank > 1 and (a.rank > 1 or b.rank == 2):
        return _product(builder, a, b, result.shape)
    stack = result.shape[: max(a.rank, b.rank, 2) - 2]
    a = a if a.rank > 1 else reshaped(builder, a, (1, a.size))
    b = b if b.rank > 1 else reshaped(builder, b, (b.size, 1))
    shape = (*stack, a.shape[-2], b.shape[-1])
    if is_plain:
        y = plain_products.multiply(builder, a, b, shape)
    else:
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
    launch = partial(gemm.launch, builder, "matmul", rows, weights, shape[-1], batches, FLOATS, ())
    return Sums(order, FLOAT32, launch)


def _rows(builder: Builder, a: View, shape: Shape) -> gemm.RowGrid:
    a = packed_along(builder, a, -1).broadcast(shape)
    extents, (strides,) = coalesce(shape[:-1], [a.strides])
    if len(extents) > gemm.GRID_AXES:
        return _rows(builder, copied(builder, a, slack=3), shape)
    return gemm.RowGrid(a.address, extents, strides, (0,), shape[-1] * a.dtype.itemsize)
