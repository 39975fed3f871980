"""Pooling and depthwise convolution over up to three spatial axes."""

import math
from collections.abc import Sequence
from functools import reduce

import attrs
import numpy as np

from calrt_async.compiler.internal_ops import Fused
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import SLIDE_CHANNELS, SlideRecord
from calrt_async.ops.pooling import AveragePool, MaxPool
from calrt_async.ops.reductions import lowest
from calrt_async.ops.window import Window, Windowed
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import packed_along
from calrt_async.planning.lowering.lookup import Declared, Sums, lowers
from calrt_async.planning.lowering.pointwise import finish, kernel_of, on_floats, plain
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View, channels_last

_LONGEST_SPAN = 7
_POOLED = (FLOAT32, np.dtype(np.uint8), np.dtype(np.int8))
_MEAN = on_floats(lambda total, area: total / area, "sums", "tensor")


def slide_kernel(kind: str, dtype: np.dtype, op: Windowed, sizes: Shape) -> KernelName:
    """It is made for the window's taps along a row, which no input shape changes."""
    step, dilation = (op.strides or (1,))[-1], (op.dilations or (1,))[-1]
    span = sizes[-1] if sizes[-1] <= _LONGEST_SPAN else 1
    return "slide.slide", kind, dtype.name, span, step, dilation, len(sizes) == 3


def _as(dtype: np.dtype) -> Fused:
    """The kernel's maxima are floats, whatever the pixels were."""
    return attrs.evolve(plain(FLOAT32), result=dtype)


def _pool_kernels(op: MaxPool | AveragePool, x: Declared) -> list[KernelName]:
    if x.dtype not in _POOLED or not 1 <= len(op.kernel_shape) <= 3:
        return []
    if isinstance(op, MaxPool):
        return [slide_kernel("max", x.dtype, op, op.kernel_shape), kernel_of(_as(x.dtype))]
    slides = slide_kernel("sum", x.dtype, op, op.kernel_shape)
    return [slides, kernel_of(_MEAN), kernel_of(plain(FLOAT32))]


@lowers(MaxPool, kernels=_pool_kernels)
def _max_pool(builder: Builder, op: MaxPool, result: TensorType, x: View) -> Sums | View | None:
    if op.output_count > 1 or x.dtype not in _POOLED or x.rank > 5 or x.shape[1] > SLIDE_CHANNELS:
        return None
    sums = slide(builder, "max", op, x, op.window(x))
    return sums if x.dtype == FLOAT32 else finish(builder, sums, result.shape, _as(x.dtype), [])


@lowers(AveragePool, kernels=_pool_kernels)
def _average_pool(builder: Builder, op: AveragePool, result: TensorType, x: View) -> View | None:
    if x.dtype != FLOAT32 or x.rank > 5 or x.shape[1] > SLIDE_CHANNELS:
        return None
    window = op.window(x)
    areas = later(_areas, op, window, x.shape[2:])
    areas = array_from(window.output if pinned(later(np.ndim, areas)) else (), np.asarray, areas)
    sums = slide(builder, "sum", op, x, window)
    return finish(builder, sums, result.shape, _MEAN, [builder.constant(areas)])


def _areas(op: AveragePool, window: Window, extents: Shape) -> np.ndarray:
    """The divisor of each output, or one for them all."""
    counts = [own[:1] if own.min() == own.max() else own for own in op.counts(window, extents)]
    areas = reduce(np.multiply.outer, [own.astype(FLOAT32) for own in counts])
    return areas.reshape(()) if areas.size == 1 else np.broadcast_to(areas, window.output)


def slide(
    builder: Builder, kind: str, op: Windowed, x: View, window: Window, weights: View | None = None
) -> Sums:
    x, missing = packed_along(builder, x, 1), 5 - x.rank
    sizes, strides, dilations, output, extents = (
        (1,) * missing + tuple(values)
        for values in (window.kernel, window.strides, window.dilations, window.output, x.shape[2:])
    )
    pads, steps = ((0,) * missing + tuple(values) for values in (window.pads_begin, x.strides[2:]))
    function = builder.kernels[slide_kernel(kind, x.dtype, op, window.kernel)]
    if weights is None:  # Exports pool a whole map with a window far larger than it.
        sizes = tuple(map(_taps_in_reach, sizes, extents, pads, dilations))
    channels, out_rows = x.shape[1], x.shape[0] * output[0] * output[1]
    border = lowest(x.dtype) if kind == "max" else 0
    padding = builder.constant(array_from((channels,), np.full, channels, border, x.dtype))
    size = out_rows * output[2] * channels
    flops, nbytes = 2 * size * math.prod(sizes), x.nbytes + size * x.dtype.itemsize

    def launch(finish: int, operands: Sequence[int]) -> None:
        tasks = _tasks(flops, nbytes, out_rows)
        record = SlideRecord(
            finish=finish, weights=weights.address if weights else 0, padding=padding.address,
            x=x.address, depth=extents[0], height=extents[1], width=extents[2], channels=channels,
            image_stride=x.strides[0],
            plane_stride=steps[0], row_stride=steps[1], pixel_stride=steps[2],
            kernel_depth=sizes[0], kernel_height=sizes[1], kernel_width=sizes[2],
            pad_front=pads[0], pad_top=pads[1], pad_left=pads[2],
            step_deep=strides[0], step_down=strides[1],
            dilation_deep=dilations[0], dilation_down=dilations[1],
            out_depth=output[0], out_height=output[1], out_width=output[2],
            out_rows=out_rows, tasks=tasks,
        )  # fmt: skip
        label = "depthwise" if weights else "pool"
        builder.add(label, function, tasks, (*record, *operands), flops, nbytes)

    return Sums(channels_last(x.rank), FLOAT32, launch)


@deferred
def _tasks(flops: int, nbytes: int, rows: int) -> int:
    return min(count_tasks(2 * flops, nbytes, each_core=4), rows)


@deferred
def _taps_in_reach(taps: int, extent: int, pad: int, dilation: int) -> int:
    if taps <= _LONGEST_SPAN:  # the kernel has them unrolled
        return taps
    return min(taps, max(extent + pad - 1, 0) // dilation + 1)
