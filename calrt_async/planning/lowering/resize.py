"""Resizing: a copy where pixels are only repeated, or else one pass for each axis."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from calrt_async.compiler.formulas import Symbol, apply
from calrt_async.compiler.internal_ops import INT8, UINT8, Fused
from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.resize import Resize, Sampling, Table, Upsample, shrinking_first
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense
from calrt_async.planning.lowering.indexing import GATHER, taken
from calrt_async.planning.lowering.lookup import Declared, Rearranged, lowers
from calrt_async.planning.lowering.pointwise import computed, kernel_of, on_tensors
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View, channels_last, coalesce

_MAX_TABLE_TAPS = 1 << 17  # a plan keeps its tables, at 12 bytes a tap; numpy makes them in parts


def _conversions(dtype: np.dtype) -> tuple[Fused, Fused]:
    def narrowed(x: Symbol) -> Symbol:
        bounds = np.iinfo(dtype)
        return apply("at_most", apply("at_least", apply("round", x), bounds.min), bounds.max)

    return on_tensors(partial(apply, "float"), FLOAT32, dtype), on_tensors(narrowed, dtype, FLOAT32)


_BYTES = {dtype: _conversions(dtype) for dtype in (UINT8, INT8)}
"""Bytes are resampled as floats."""


class _Pass(NamedTuple):
    axis: int
    taps: int
    period: int = 0
    """If not 0, each input away from the ends gives that many outputs, all by one short table."""


class _Method(NamedTuple):
    """With neither of the two, numpy has to do it."""

    repeats: Sequence[int] = ()
    """How often each element is repeated along each axis."""
    passes: Sequence[_Pass] = ()
    is_channels_last: bool = False


def _kernels(op: Resize | Upsample, x: Declared | View, *_: Declared | None) -> list[KernelName]:
    if op.mode == "nearest":
        return [GATHER]
    if x.dtype in _BYTES:
        return [_resampling(op), *map(kernel_of, _BYTES[x.dtype])]
    return [_resampling(op)] if x.dtype == FLOAT32 else []


def _resampling(op: Resize | Upsample) -> KernelName:
    """An antialiasing filter has any even number of taps."""
    is_plain = not (isinstance(op, Resize) and op.antialias)
    return "movement.resample", 4 if op.mode == "cubic" and is_plain else 2


@lowers(Resize, Upsample, kernels=_kernels)
def _resize(
    builder: Builder, op: Resize, result: TensorType, x: View, *settings: Any
) -> View | Rearranged | None:
    if not x.size or getattr(op, "coordinate_transformation_mode", "") == "tf_crop_and_resize":
        return None
    samplings = later(op.samplings, x, *settings)
    method = pinned(later(_choose, samplings, x.shape))
    if method.repeats:
        parts = list(zip(x.shape, method.repeats, strict=True))
        strides = chain(*[(stride, 0) for stride in x.strides])
        return Rearranged(x.view(tuple(chain(*parts)), tuple(strides)), parts, x.order())
    if not (method.passes and _kernels(op, x)) or x.dtype.itemsize > 8:
        return None
    if op.mode == "nearest":
        for axis, *_ in method.passes:
            table = later(_table, samplings, axis, 0, result.shape[axis])
            sources = builder.constant(array_from((result.shape[axis],), _sources, table))
            x = taken(builder, x, axis, sources, x.order())
        return x
    to_floats, to_bytes = _BYTES.get(x.dtype, (None, None))
    if to_floats and any(each.period for each in method.passes):
        return None  # numpy widens a part at a time, and so needs a quarter of the memory
    x = computed(builder, to_floats, x) if to_floats else x
    order = channels_last(x.rank) if method.is_channels_last else list(range(x.rank))
    x = dense(builder, x, order)
    for each in method.passes:
        x = _resample(builder, op, x, order, each, result.shape[each.axis], samplings)
    return computed(builder, to_bytes, x) if to_bytes else x


def _choose(samplings: Sequence[Sampling | None], shape: Shape) -> _Method:
    repeats = list(map(_repeats, samplings, shape))
    if all(repeats):
        return _Method(repeats)
    is_channels_last = len(shape) > 2 and samplings[1] is None
    order = channels_last(len(shape)) if is_channels_last else range(len(shape))
    changed = {axis: sampling for axis in reversed(order) if (sampling := samplings[axis])}
    passes = []
    for axis in shrinking_first(changed, shape):
        sampling, period = changed[axis], 0
        is_long = sampling.taps * sampling.size > _MAX_TABLE_TAPS
        if is_long and not (period := _period(sampling, shape[axis])):
            return _Method()
        passes.append(_Pass(axis, sampling.taps, period))
    return _Method((), passes, is_channels_last)


def _period(sampling: Sampling, extent: int) -> int:
    """See `_Pass`. Coordinates lie on a line, so if the first and last periods agree, all do."""
    (period, rest), taps = divmod(sampling.size, extent), sampling.taps
    if rest or taps == 1 or extent < 2 * taps + 2 or 3 * taps * taps * period > _MAX_TABLE_TAPS:
        return 0
    first, last = (sampling.table(i * period, (i + 1) * period) for i in (taps, extent - taps - 1))
    is_shifted = np.array_equal(first.indices + extent - 2 * taps - 1, last.indices)
    return period * (is_shifted and np.allclose(first.weights, last.weights, rtol=0, atol=1e-8))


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
    builder: Builder, op: Resize, x: View, order: list[int], along: _Pass, size: int, samplings: Any
) -> View:
    (axis, taps, period), position = along, order.index(along.axis)
    out = builder.empty(FLOAT32, (*x.shape[:axis], size, *x.shape[axis + 1 :]), order)
    inner = math.prod([x.shape[i] for i in order[position + 1 :]])
    outer, (to, source) = coalesce(x.shape, [out.strides, x.strides], order[:position])

    def fill(start: int, rows: int, *times: int) -> None:
        """With `times`, the same table serves again for each next input."""
        table = later(_table, samplings, axis, start, start + rows)
        offsets = builder.constant(array_from((rows, taps), _offsets, table, 4 * inner))
        weights = builder.constant(array_from((rows, taps), _weights, table))
        extents, fixed = (*outer, *times, rows, inner), [0] * (len(outer) + len(times))
        strides = (
            (*to, *[4 * inner * rows for _ in times], 4 * inner, 4),
            (*fixed, 8 * taps, 0),
            (*fixed, 4 * taps, 0),
            (*source, *[4 * inner for _ in times], 0, 4),
        )
        count = math.prod(extents)
        sweep(
            builder, "resize", builder.kernels[_resampling(op)], extents,
            (out.address + 4 * inner * start, offsets.address, weights.address, x.address), strides,
            flops=2 * taps * count, nbytes=4 * count + (0 if period else x.nbytes),
            settings=(taps,),
        )  # fmt: skip

    if period:
        end = taps * period
        fill(0, end)
        fill(end, period, x.shape[axis] - 2 * taps)
        fill(size - end, end)
    else:
        fill(0, size)
    return out


def _table(samplings: Sequence[Sampling], axis: int, start: int, stop: int) -> Table:
    return samplings[axis].table(start, stop)


def _sources(table: Table) -> np.ndarray:
    return table.indices[:, 0].astype(INT64)


def _offsets(table: Table, stride: int) -> np.ndarray:
    return table.indices.astype(INT64) * stride


def _weights(table: Table) -> np.ndarray:
    return table.weights.astype(FLOAT32)
