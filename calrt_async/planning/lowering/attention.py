"""Attention that `passes.patterns` has recognised."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.internal_ops import Attention
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred, same
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import Shape
from calrt_async.kernels.records import ATTENTION_ROWS, AttentionRecord, float_bits
from calrt_async.kernels.table import SCRATCH_BYTES
from calrt_async.kernels.target import target
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import packed_along
from calrt_async.planning.lowering.gemm import FLOAT_TILE, matrix_strides
from calrt_async.planning.lowering.sweep import block_size, ceil_div
from calrt_async.planning.strides import View, coalesce

ATTENTION = ("attention.attention",)

_WIDEST_FACTOR = 2**16  # the kernel scales after the product, which a wider one may keep in range


def attend(builder: Builder, op: Attention, inputs: Sequence[Any]) -> View | None:
    """None if the kernel does not suit these inputs, which includes all that are wrong."""
    q, k, v, mask = inputs[:4]
    scale = _scale(op, inputs[4:])
    if scale is None or not _fits(op, q, k, v, mask):
        return None
    *stack, queries, depth = q.shape
    keys, value_depth = v.shape[-2:]
    q, k, v = (builder.placed(x) for x in (q, k, v))
    k, v = (x if x.has_packed(-2) else packed_along(builder, x, -1) for x in (k, v))
    q, k, v = (x.broadcast((*stack, *x.shape[-2:])) for x in (packed_along(builder, q, -1), k, v))
    # Heads side by side is what the reshape that follows wants.
    shape = (*stack, queries, value_depth)
    out = builder.empty(FLOAT32, shape, (0, 2, 1, 3) if len(shape) == 4 else None)
    if mask is None:
        mask = View(FLOAT32, shape, None, (0,) * len(shape), 0)  # the kernel skips a null mask
    else:
        mask = builder.placed(mask).broadcast((*mask.shape[:-1], keys))
        mask = packed_along(builder, mask, -1).broadcast((*stack, queries, keys))
    extents, stacking = coalesce(stack, [x.strides for x in (q, k, v, out, mask)])
    if len(extents) > 2:
        return None

    matrices, work = math.prod(stack), queries * keys
    flops = 2 * matrices * work * (depth + value_depth)
    nbytes = sum([x.nbytes for x in (q, k, v, out)])
    query_block = _query_block(flops + 30 * matrices * work, nbytes, matrices, queries)
    q_batch, k_batch, v_batch, out_batch, mask_batch = [(0, 0, *own)[-2] for own in stacking]
    q_head, k_head, v_head, out_head, mask_head = [(0, *own)[-1] for own in stacking]
    (k_row, k_column), (v_row, v_column) = matrix_strides(k), matrix_strides(v)
    record = AttentionRecord(
        tile=builder.kernels[FLOAT_TILE], scale=float_bits(scale),
        zero_masked_rows=op.zero_masked_rows, heads=extents[-1] if extents else 1,
        queries=queries, query_block=query_block, keys=keys, depth=depth, value_depth=value_depth,
        q=q.address, q_batch=q_batch, q_head=q_head, q_row=q.strides[-2],
        k=k.address, k_batch=k_batch, k_head=k_head, k_row=k_row, k_column=k_column,
        v=v.address, v_batch=v_batch, v_head=v_head, v_row=v_row, v_column=v_column,
        out=out.address, out_batch=out_batch, out_head=out_head, out_row=out.strides[-2],
        mask=mask.address, mask_batch=mask_batch, mask_head=mask_head, mask_row=mask.strides[-2],
    )  # fmt: skip
    tasks = matrices * ceil_div(queries, query_block)
    builder.add("attention", builder.kernels[ATTENTION], tasks, record, flops, nbytes)
    return out


@deferred
def _query_block(flops: int, nbytes: int, matrices: int, queries: int) -> int:
    parts = ceil_div(count_tasks(flops, nbytes, each_core=2), matrices)
    return block_size(queries, parts, ATTENTION_ROWS)


def _scale(op: Attention, factors: Sequence[View]) -> float | None:
    scale = 1.0
    for factor, divides in zip(factors, op.divides, strict=False):
        if factor.value is None or factor.size != 1 or factor.rank > 2 or factor.dtype != FLOAT32:
            return None
        number = pinned(later(np.ndarray.item, factor.value))
        if not 1 / _WIDEST_FACTOR <= abs(number) <= _WIDEST_FACTOR:
            return None
        scale *= 1 / number if divides else number
    return scale if 1 / _WIDEST_FACTOR <= abs(scale) <= _WIDEST_FACTOR else None


def _fits(op: Attention, q: View, k: View, v: View, mask: View | None) -> bool:
    given = [x for x in (q, k, v, mask) if x is not None]
    if any(x.dtype != FLOAT32 or not x.size for x in given) or min(q.rank, k.rank, v.rank) < 2:
        return False
    (*stack, queries, depth), (keys, value_depth) = q.shape, v.shape[-2:]
    wanted = [q.shape, (*stack, depth, keys), (*stack, keys, value_depth), (*stack, queries, keys)]
    if k.shape[-2:] != (depth, keys) or not all(map(_broadcasts, given, wanted)):
        return False
    wide_keys, wide_values = target().padded(keys), target().padded(value_depth)
    held = wide_keys * depth + keys * wide_values + ATTENTION_ROWS * (wide_keys + wide_values)
    return 4 * held + 4096 <= SCRATCH_BYTES and op.softmax.axes(q.rank) == (q.rank - 1,)


def _broadcasts(x: View, shape: Shape) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.rank <= len(shape) and all(same(own, 1) or own in (whole, 1) for own, whole in pairs)
