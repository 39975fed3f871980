"""Pooling and depthwise convolution over up to three spatial axes."""

import math
from collections.abc import Sequence
from functools import reduce

import attrs
import numpy as np

from calrt_async.compiler.formulas import Symbol, apply
from calrt_async.compiler.internal_ops import Fused, MeanOfCodes
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import SlideRecord
from calrt_async.ops.pooling import AveragePool, MaxPool
from calrt_async.ops.reductions import lowest
from calrt_async.ops.window import Window, Windowed
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import packed_along
from calrt_async.planning.lowering.lookup import Declared, Sums, lowers
from calrt_async.planning.lowering.pointwise import finish, kernel_of, on_floats, on_tensors, plain
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View, channels_last

CHAIN = ("chain.chain",)

_LONGEST_SPAN = 7
_POOLED = (FLOAT32, np.dtype(np.uint8), np.dtype(np.int8))
_MEAN = on_floats(lambda total, area: total / area, "sums", "tensor")


def slide_kernel(kind: str, dtype: np.dtype, op: Windowed, sizes: Shape) -> KernelName:
    """It is made for the window's taps along a row, which no input shape changes."""
    step, dilation = (op.strides or (1,))[-1], (op.dilations or (1,))[-1]
    span = sizes[-1] if sizes[-1] <= _LONGEST_SPAN else 1
    return "slide.slide", kind, dtype.name, span, step, dilation


def _as(dtype: np.dtype) -> Fused:
    """The kernel's maxima are floats, whatever the pixels were."""
    return attrs.evolve(plain(FLOAT32), result=dtype)


def _pool_kernels(op: MaxPool | AveragePool, x: Declared) -> list[KernelName]:
    if x.dtype not in _POOLED or not 1 <= len(op.kernel_shape) <= 3:
        return []
    if isinstance(op, MaxPool):
        return [slide_kernel("max", x.dtype, op, op.kernel_shape), kernel_of(_as(x.dtype)), CHAIN]
    slides = slide_kernel("sum", x.dtype, op, op.kernel_shape)
    return [slides, kernel_of(_MEAN), kernel_of(plain(FLOAT32))]


@lowers(MaxPool, kernels=_pool_kernels)
def _max_pool(builder: Builder, op: MaxPool, result: TensorType, x: View) -> Sums | View | None:
    if op.output_count > 1 or x.dtype not in _POOLED or x.rank > 5:
        return None
    sums = slide(builder, "max", op, x, op.window(x))
    return sums if x.dtype == FLOAT32 else finish(builder, sums, result.shape, _as(x.dtype), [])


@lowers(AveragePool, kernels=_pool_kernels)
def _average_pool(builder: Builder, op: AveragePool, result: TensorType, x: View) -> View | None:
    if x.dtype != FLOAT32 or x.rank > 5:
        return None
    window = op.window(x)
    sums = slide(builder, "sum", op, x, window)
    return finish(builder, sums, result.shape, _MEAN, [_divisors(builder, op, window, x)])


def _mean_of_codes(dtype: np.dtype) -> Fused:
    def mean(total: Symbol, zero: Symbol, taps: Symbol, area: Symbol) -> Symbol:
        return (total - apply("float", zero) * taps) / area

    formula = on_tensors(mean, FLOAT32, FLOAT32, dtype, FLOAT32, FLOAT32)
    return attrs.evolve(formula, roles=("sums", "scalar", "scalar", "tensor"))


def _code_kernels(op: MeanOfCodes, x: Declared, _zero: Declared) -> list[KernelName]:
    slides = slide_kernel("sum", x.dtype, op.pool, op.pool.kernel_shape)
    return [slides, kernel_of(_mean_of_codes(x.dtype)), kernel_of(plain(FLOAT32))]


@lowers(MeanOfCodes, kernels=_code_kernels)
def _pool_codes(builder: Builder, op: MeanOfCodes, result: TensorType, x: View, zero: View) -> View:
    window = op.pool.window(x)
    taps = builder.constant(np.array(math.prod(op.pool.kernel_shape), FLOAT32))
    sums = slide(builder, "sum", op.pool, x, window, zero=zero)
    operands = [zero, taps, _divisors(builder, op.pool, window, x)]
    return finish(builder, sums, result.shape, _mean_of_codes(x.dtype), operands)


def _divisors(builder: Builder, op: AveragePool, window: Window, x: View) -> View:
    areas = later(_areas, op, window, x.shape[2:])
    shape = window.output if pinned(later(np.ndim, areas)) else ()
    return builder.constant(array_from(shape, np.asarray, areas))


def _areas(op: AveragePool, window: Window, extents: Shape) -> np.ndarray:
    """The divisor of each output, or one for them all."""
    counts = [own[:1] if own.min() == own.max() else own for own in op.counts(window, extents)]
    areas = reduce(np.multiply.outer, [own.astype(FLOAT32) for own in counts])
    return areas.reshape(()) if areas.size == 1 else np.broadcast_to(areas, window.output)


def slide(
    builder: Builder,
    kind: str,
    op: Windowed,
    x: View,
    window: Window,
    weights: View | None = None,
    zero: View | None = None,
) -> Sums:
    """With the `zero` point of codes, every tap outside the image reads that."""
    x, missing = packed_along(builder, x, 1), 5 - x.rank
    sizes, strides, dilations, output, extents = (
        (1,) * missing + tuple(values)
        for values in (window.kernel, window.strides, window.dilations, window.output, x.shape[2:])
    )
    pads, steps = ((0,) * missing + tuple(values) for values in (window.pads_begin, x.strides[2:]))
    function = builder.kernels[slide_kernel(kind, x.dtype, op, window.kernel)]
    if (
        weights is None and zero is None
    ):  # Exports pool a whole map with a window far larger than it.
        sizes = tuple(map(_taps_in_reach, sizes, extents, pads, dilations))
    channels, out_rows = x.shape[1], x.shape[0] * output[0] * output[1]
    padding = zero or builder.constant(np.array(lowest(x.dtype) if kind == "max" else 0, x.dtype))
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
            first_row=0, out_rows=out_rows, tasks=tasks, wrap_row=0, wrap_bytes=0,
        )  # fmt: skip
        label = "depthwise" if weights else "pool"
        builder.add(label, function, tasks, (*record, *operands), flops, nbytes)

    return Sums(channels_last(x.rank), FLOAT32, launch)


@deferred
def _tasks(flops: int, nbytes: int, rows: int) -> int:
    return min(count_tasks(2 * flops, nbytes, each_core=1), rows)


@deferred
def _taps_in_reach(taps: int, extent: int, pad: int, dilation: int) -> int:
    if taps <= _LONGEST_SPAN:  # the kernel has them unrolled
        return taps
    return min(taps, max(extent + pad - 1, 0) // dilation + 1)
