"""Operators that copy elements about: joins, repeats and borders."""

from itertools import chain, pairwise
from typing import Any

import numpy as np

from calrt_async.core.open_sizes import nominal
from calrt_async.core.tensors import TensorType
from calrt_async.ops.layout import BlockShuffle, Concat, DepthToSpace, SpaceToDepth, Tile
from calrt_async.ops.slicing import Pad
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copy, padded, reshaped
from calrt_async.planning.lowering.lookup import Rearranged, lowers
from calrt_async.planning.strides import View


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
def _tile(_builder: Builder, _op: Tile, result: TensorType, x: View, _repeats: View) -> Rearranged:
    parts = [(whole // n, n) for whole, n in zip(result.shape, x.shape, strict=True)]
    repeated = x.view(tuple(chain(*parts)), tuple(chain(*[(0, stride) for stride in x.strides])))
    return Rearranged(repeated, parts, x.order())


@lowers(DepthToSpace, SpaceToDepth)
def _shuffle(builder: Builder, op: BlockShuffle, _result: TensorType, x: View) -> Rearranged:
    split, order = op.as_transpose(x.shape)
    source = reshaped(builder, x, split).transposed(order)
    ends = (0, 1, 2, 4, 6) if type(op) is DepthToSpace else (0, 1, 4, 5, 6)
    return Rearranged(source, [source.shape[a:b] for a, b in pairwise(ends)], x.order())


@lowers(Pad)
def _pad(builder: Builder, op: Pad, result: TensorType, x: View, *settings: Any) -> View | None:
    widths = op.widths(x, *settings)
    if not x.size:
        return None
    if any(width < 0 for width in chain(*widths)):
        for axis, (begin, end) in enumerate(widths):
            kept = x.shape[axis] + min(begin, 0) + min(end, 0)
            if kept < 1:
                return None
            x = x.narrowed(axis, -min(begin, 0), kept)
        widths = [(max(begin, 0), max(end, 0)) for begin, end in widths]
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
