"""Operators that copy elements about: joins, borders, gathers and resizing."""

import math
from itertools import chain
from typing import Any

import numpy as np

from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.loader import KernelName
from calrt_async.ops.layout import BlockShuffle, Concat, DepthToSpace, SpaceToDepth, Tile
from calrt_async.ops.resize import Resize, Sampling, Upsample, shrinking_first
from calrt_async.ops.slicing import Gather, Pad
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copy, dense, padded, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, channels_last, coalesce

_GATHER = ("movement.gather",)
_MAX_RESAMPLING_TAPS = 8
_MAX_TABLE_TAPS = 1 << 17  # a plan keeps its tables, at 12 bytes a tap; numpy makes them in parts


def _fill(builder: Builder, out: View, x: View) -> View:
    """Copy `x` into `out`, each of whose axes is a run of the axes of `x`."""
    copy(builder, reshaped(builder, out, x.shape), x)
    return out


@lowers(Concat)
def _concat(builder: Builder, op: Concat, result: TensorType, *parts: View) -> View:
    out = builder.empty(result.dtype, result.shape, max(parts, key=lambda x: x.size).order())
    start = 0
    for part in parts:
        copy(builder, out.narrowed(op.axis, start, part.shape[op.axis]), part)
        start += part.shape[op.axis]
    return out


@lowers(Tile)
def _tile(builder: Builder, _op: Tile, result: TensorType, x: View, _repeats: View) -> View:
    shape = chain(*[(whole // n, n) for whole, n in zip(result.shape, x.shape, strict=True)])
    repeated = x.view(tuple(shape), tuple(chain(*[(0, stride) for stride in x.strides])))
    return _fill(builder, builder.empty(x.dtype, result.shape, x.order()), repeated)


@lowers(DepthToSpace, SpaceToDepth)
def _shuffle(builder: Builder, op: BlockShuffle, result: TensorType, x: View) -> View:
    split, order = op.as_transpose(x.shape)
    out = builder.empty(x.dtype, result.shape, x.order())
    return _fill(builder, out, reshaped(builder, x, split).transposed(order))


@lowers(Pad)
def _pad(builder: Builder, op: Pad, result: TensorType, x: View, *settings: Any) -> View | None:
    widths = op.widths(x, *settings)
    if min(chain(*widths), default=0) < 0 or not x.size:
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


def _resize_kernels(op: Resize | Upsample, x: Declared, *_: Declared | None) -> list[KernelName]:
    least = {"nearest": 1, "cubic": 4}.get(op.mode, 2)
    most = _MAX_RESAMPLING_TAPS if least > 1 and isinstance(op, Resize) and op.antialias else least
    counts = range(least, most + 1, 2) if x.dtype == FLOAT32 else ()
    return [("movement.resample", taps) for taps in counts]


@lowers(Resize, Upsample, kernels=_resize_kernels)
def _resize(
    builder: Builder, op: Resize, result: TensorType, x: View, *settings: Any
) -> View | None:
    samplings = op.samplings(x, *settings)
    if not x.size or getattr(op, "coordinate_transformation_mode", "") == "tf_crop_and_resize":
        return None
    repeats = [_repeats(sampling, n) for sampling, n in zip(samplings, x.shape, strict=True)]
    if all(repeats):
        shape, strides = chain(*zip(x.shape, repeats, strict=True)), ((s, 0) for s in x.strides)
        out = builder.empty(x.dtype, result.shape, x.order())
        return _fill(builder, out, x.view(tuple(shape), tuple(chain(*strides))))
    order = channels_last(x.rank) if x.rank > 2 and samplings[1] is None else range(x.rank)
    changed = {axis: sampling for axis in reversed(order) if (sampling := samplings[axis])}
    if x.dtype != FLOAT32 or any(
        s.taps > _MAX_RESAMPLING_TAPS or s.taps * s.size > _MAX_TABLE_TAPS for s in changed.values()
    ):
        return None
    x = dense(builder, x, order)
    for axis in shrinking_first(changed, x.shape):
        x = _resample(builder, x, list(order), order.index(axis), changed[axis])
    return x


def _repeats(sampling: Sampling | None, extent: int) -> int:
    """How often each element is repeated, if that is all that happens along the axis; else 0."""
    if sampling is None:
        return 1
    if sampling.taps > 1 or sampling.size % extent:
        return 0
    count = sampling.size // extent
    return count * all(
        np.array_equal(indices[:, 0], np.arange(outputs.start, outputs.stop) // count)
        for outputs, indices, *_ in sampling.tables()
    )


def _resample(
    builder: Builder, x: View, order: list[int], position: int, sampling: Sampling
) -> View:
    axis, size, taps = order[position], sampling.size, sampling.taps
    table = sampling.table(0, size)
    out = builder.empty(FLOAT32, (*x.shape[:axis], size, *x.shape[axis + 1 :]), order)
    inner = math.prod([x.shape[i] for i in order[position + 1 :]])
    offsets = builder.constant(table.indices.astype(INT64) * 4 * inner)
    weights = builder.constant(table.weights.astype(FLOAT32))
    outer, (to, source) = coalesce(x.shape, [out.strides, x.strides], order[:position])
    fixed = [0] * len(outer)
    sweep(
        builder, "resize", builder.kernels["movement.resample", taps], (*outer, size, inner),
        (out.address, offsets.address, weights.address, x.address),
        ((*to, 4 * inner, 4), (*fixed, 8 * taps, 0), (*fixed, 4 * taps, 0), (*source, 0, 4)),
        flops=2 * taps * out.size, nbytes=out.nbytes + x.nbytes,
    )  # fmt: skip
    return out
