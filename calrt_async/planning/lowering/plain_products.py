"""Products that read both matrices as they lie: those of integers and float64, and thin ones."""

import math

import numpy as np

from calrt_async.core.open_sizes import deferred, nominal, same
from calrt_async.core.tensors import Shape
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import PLAIN_PRODUCT_DTYPES
from calrt_async.kernels.target import target
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import packed_along
from calrt_async.planning.lowering.sweep import Cut, block_size, ceil_div, sweep
from calrt_async.planning.strides import View, coalesce

TILES, DOTS = "matmul.tiles", "matmul.dots"
DTYPES = frozenset(map(np.dtype, PLAIN_PRODUCT_DTYPES))
THIN = 8  # rows that had better each read the other matrix than have it transposed

_FEW_COLUMNS, _LONG_DEPTH = 4, 24  # a tile would leave most lanes idle, and a dot product none
_ROW_BLOCK = 192  # rows that share the packing of a panel, if there are as many
_SLOWDOWN = 3  # roughly, beside float32


def kernel(name: str, dtype: np.dtype) -> KernelName:
    """Signs do not change the bits of a product that wraps."""
    return name, dtype.name.removeprefix("u")


def multiply(builder: Builder, a: View, b: View, shape: Shape) -> View:
    """Stacks of matrices, which broadcast to `shape`. The depth is at least 1."""
    out, (rows, columns), depth = builder.empty(a.dtype, shape), shape[-2:], a.shape[-1]
    to, name = out, TILES
    if nominal(rows) <= THIN and b.has_packed(-2) and nominal(depth) >= _LONG_DEPTH:
        a, name = packed_along(builder, a, -1), DOTS
    elif nominal(columns) <= _FEW_COLUMNS and a.has_packed(-1) and nominal(depth) >= _LONG_DEPTH:
        a, b, to = map(_transposed, (packed_along(builder, b, -2), a, out))
        name = DOTS
    launch(builder, name, to, a, b)
    return out


def launch(builder: Builder, name: str, out: View, a: View, b: View) -> None:
    """`out[...] = a @ b`, by a kernel whose demands on their strides are met."""
    (*stack, rows, columns), depth = out.shape, a.shape[-1]
    flops, nbytes = 2 * out.size * depth, a.nbytes + b.nbytes + out.nbytes
    a, b = a.broadcast((*stack, rows, depth)), b.broadcast((*stack, depth, columns))
    # Matrices of `a` that share one of `b` count as further rows, if they are evenly spaced.
    down = [out.strides[:-1], a.strides[:-1], (*b.strides[:-2], 0)]
    extents, strides = coalesce(out.shape[:-1], down)
    if not extents or not same(strides[2][-1], 0):
        extents, strides = [*extents, 1], [[*own, 0] for own in strides]
    across = (out.strides[-1], 0, b.strides[-1])
    sweep(
        builder, "matmul", builder.kernels[kernel(name, a.dtype)], (*extents, columns),
        (out.address, a.address, b.address),
        [(*own, n) for own, n in zip(strides, across, strict=True)],
        flops=flops, nbytes=nbytes, settings=(depth, a.strides[-1], b.strides[-2]),
        cut=_cut(math.prod(extents[:-1]), extents[-1], columns, a.dtype.itemsize, flops, nbytes),
    )  # fmt: skip


def _transposed(x: View) -> View:
    return x.transposed((*range(x.rank - 2), x.rank - 1, x.rank - 2))


@deferred
def _cut(stacked: int, rows: int, columns: int, item: int, flops: int, nbytes: int) -> Cut:
    """Columns are divided before rows are, so that no panel is packed for only a few rows."""
    tasks, panel = count_tasks(_SLOWDOWN * flops, nbytes, each_core=4), 4 * target().panel // item
    parts, down = ceil_div(tasks, stacked), ceil_div(rows, _ROW_BLOCK)
    column_block = block_size(columns, ceil_div(parts, down), panel)
    across = ceil_div(columns, column_block)
    row_block = block_size(rows, max(down, parts // across), target().tile_rows)
    blocks = stacked * across * ceil_div(rows, row_block)
    return Cut(
        row_block, column_block, blocks, blocks if blocks < 4 * tasks and tasks > 1 else tasks
    )
