"""Operators that copy elements about: joins, borders and gathers."""

import math
from itertools import chain
from typing import Any

import numpy as np

from calrt_async.core.open_sizes import nominal
from calrt_async.core.tensors import TensorType
from calrt_async.ops.layout import BlockShuffle, Concat, DepthToSpace, SpaceToDepth, Tile
from calrt_async.ops.slicing import Gather, Pad
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copy, dense, filled, padded, reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View

_GATHER = ("movement.gather",)


@lowers(Concat)
def _concat(builder: Builder, op: Concat, result: TensorType, *parts: View) -> View:
    out = builder.empty(
        result.dtype, result.shape, max(parts, key=lambda x: nominal(x.size)).order()
    )
    start = 0
    for part in parts:
        copy(builder, out.narrowed(op.axis, start, part.shape[op.axis]), part)
        start += part.shape[op.axis]
    return out


@lowers(Tile)
def _tile(builder: Builder, _op: Tile, result: TensorType, x: View, _repeats: View) -> View:
    shape = chain(*[(whole // n, n) for whole, n in zip(result.shape, x.shape, strict=True)])
    repeated = x.view(tuple(shape), tuple(chain(*[(0, stride) for stride in x.strides])))
    return filled(builder, builder.empty(x.dtype, result.shape, x.order()), repeated)


@lowers(DepthToSpace, SpaceToDepth)
def _shuffle(builder: Builder, op: BlockShuffle, result: TensorType, x: View) -> View:
    split, order = op.as_transpose(x.shape)
    out = builder.empty(x.dtype, result.shape, x.order())
    return filled(builder, out, reshaped(builder, x, split).transposed(order))


@lowers(Pad)
def _pad(builder: Builder, op: Pad, result: TensorType, x: View, *settings: Any) -> View | None:
    widths = op.widths(x, *settings)
    if any(width < 0 for width in chain(*widths)) or not x.size:
        return None
    if op.mode == "constant":
        value = settings[1] if len(settings) > 1 else None
        if value is None or not value.size:
            value = builder.constant(np.full((), op.value or 0, x.dtype))
        return padded(builder, x, widths, value, x.order())
    room = [n - (op.mode == "reflect") for n in x.shape]
    if op.mode != "edge" and any(max(pair) > n for pair, n in zip(widths, room, strict=True)):
        return None  # the pattern would repeat

    # Each axis copies its borders from what the axes before it have already widened.
    windows = [builder.empty(x.dtype, result.shape, x.order())]
    for axis, (begin, _) in enumerate(widths):
        windows.append(windows[-1].narrowed(axis, begin, x.shape[axis]))
    copy(builder, windows[-1], x)
    for axis, (begin, end) in reversed(list(enumerate(widths))):
        last = x.shape[axis] - 1
        first_source, last_source, step = {
            "edge": (0, last, 0),
            "reflect": (begin, last - 1, -1),
            "wrap": (last + 1 - begin, 0, 1),
        }[op.mode]
        for at, source, count in ((0, first_source, begin), (begin + last + 1, last_source, end)):
            if count:
                border = windows[axis].narrowed(axis, at, count)
                copy(builder, border, windows[axis + 1].narrowed(axis, source, count, step))
    return windows[0]


@lowers(Gather, kernels=lambda *_: [_GATHER])
def _gather(
    builder: Builder, op: Gather, result: TensorType, x: View, indices: View
) -> View | None:
    axis, item = op.axis % x.rank, x.dtype.itemsize
    if indices.value is not None and indices.size == 1:
        row = x.narrowed(axis, indices.value.item() % x.shape[axis], 1)
        return reshaped(builder, row, result.shape)
    if not x.size or item > 8:
        return None
    outer, count, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    data = reshaped(builder, x, (outer, count, inner))
    data = data if data.has_packed(2) else reshaped(builder, dense(builder, x), data.shape)
    indices = reshaped(builder, indices, (indices.size,))
    out = builder.empty(x.dtype, result.shape)
    to = (indices.size * inner * item, inner * item, item)
    sweep(
        builder, "gather", builder.kernels[_GATHER],
        (outer, indices.size, inner), (out.address, indices.address, data.address),
        (to, (0, indices.strides[0], 0), (data.strides[0], 0, item)),
        nbytes=2 * out.nbytes, settings=(count, data.strides[1], indices.dtype.itemsize),
    )  # fmt: skip
    return out
