"""Pooling and depthwise convolution over one or two spatial axes."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.formula import Term
from calrt_async.kernels.loader import kernel
from calrt_async.kernels.records import SLIDE_CHANNELS, SlideRecord
from calrt_async.ops.pooling import AveragePool, MaxPool
from calrt_async.ops.reductions import lowest
from calrt_async.ops.window import Window
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import packed_along
from calrt_async.planning.lowering.lookup import Sums, lowers
from calrt_async.planning.lowering.pointwise import finish
from calrt_async.planning.strides import View, channels_last

_LONGEST_SPAN = 7
_POOLED = (FLOAT32, np.dtype(np.uint8), np.dtype(np.int8))


@lowers(MaxPool)
def _max_pool(builder: Builder, op: MaxPool, _result: TensorType, x: View) -> Sums | None:
    if op.output_count > 1 or x.dtype not in _POOLED or x.rank > 4 or x.shape[1] > SLIDE_CHANNELS:
        return None
    return slide(builder, "max", x, op.window(x))


@lowers(AveragePool)
def _average_pool(builder: Builder, op: AveragePool, result: TensorType, x: View) -> View | None:
    if x.dtype != FLOAT32 or x.rank > 4 or x.shape[1] > SLIDE_CHANNELS:
        return None
    window = op.window(x)
    counts = [own[:1] if own.min() == own.max() else own for own in op.counts(window, x.shape[2:])]
    areas = reduce(np.multiply.outer, [own.astype(FLOAT32) for own in counts])
    areas = areas if areas.size == 1 else np.broadcast_to(areas, window.output)
    operands, mean = [builder.constant(areas)], (Term("div", (~0, ~1)),)
    return finish(builder, slide(builder, "sum", x, window), result.shape, mean, operands, FLOAT32)


def slide(
    builder: Builder, kind: str, x: View, window: Window, weights: View | None = None
) -> Sums:
    x, flat = packed_along(builder, x, 1), x.rank == 3
    sizes, strides, dilations, output, extents = (
        (1, *values) if flat else values
        for values in (window.kernel, window.strides, window.dilations, window.output, x.shape[2:])
    )
    pads, steps = (
        (0, *values) if flat else values for values in (window.pads_begin, x.strides[2:])
    )
    if weights is None:  # Exports pool a whole map with a window far larger than it.
        reach = zip(sizes, extents, pads, dilations, strict=True)
        sizes = tuple([min(size, max(n + pad - 1, 0) // gap + 1) for size, n, pad, gap in reach])
    channels, out_rows = x.shape[1], x.shape[0] * output[0]
    padding = builder.constant(np.full(channels, lowest(x.dtype) if kind == "max" else 0, x.dtype))
    span = sizes[1] if sizes[1] <= _LONGEST_SPAN else 1
    function = kernel("slide.slide", kind, x.dtype.name, span, strides[1], dilations[1])
    size = out_rows * output[1] * channels
    flops, nbytes = 2 * size * math.prod(sizes), x.nbytes + size * x.dtype.itemsize

    def launch(finish: int, operands: Sequence[int]) -> None:
        tasks = min(builder.tasks(2 * flops, nbytes, each_core=4), out_rows)
        record = SlideRecord(
            finish=finish, weights=weights.address if weights else 0, padding=padding.address,
            x=x.address, height=extents[0], width=extents[1], channels=channels,
            image_stride=x.strides[0], row_stride=steps[0], pixel_stride=steps[1],
            kernel_height=sizes[0], kernel_width=sizes[1], pad_top=pads[0], pad_left=pads[1],
            step_down=strides[0], dilation_down=dilations[0],
            out_height=output[0], out_width=output[1], out_rows=out_rows, tasks=tasks,
        )  # fmt: skip
        label = "depthwise" if weights else "pool"
        builder.add(label, function, tasks, (*record, *operands), flops, nbytes)

    return Sums(channels_last(x.rank), FLOAT32, launch)
