"""Sampling images of two axes: formulas work out the points, and one kernel reads the pixels."""

import math
from typing import Any

import numpy as np

from calrt_async.compiler.formulas import Symbol, apply
from calrt_async.compiler.internal_ops import Fused
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import float_bits
from calrt_async.ops.conv import Conv
from calrt_async.ops.detection import RoiAlign
from calrt_async.ops.sampling import AffineGrid, DeformConv, GridSample
from calrt_async.ops.window import Window
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering import gemm
from calrt_async.planning.lowering.copies import dense, packed_along, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.pointwise import computed, kernel_of, lower, on_floats
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View, channels_last, coalesce

_BILINEAR, _ROI_ALIGN = ("sampling.bilinear",), ("sampling.roi_align",)
_POINT_FLOPS, _SAMPLE_FLOPS = 500, 24  # as many take as long as finding its taps; as one channel
_LARGEST_RATIO = 64  # of RoiAlign; numpy's way checks what larger ones would cost
_SUM = on_floats(lambda x, y: x + y, "tensor", "tensor")
_PRODUCT = on_floats(lambda x, y: x * y, "tensor", "tensor")
_STEP = on_floats(lambda start, slope, x: start + slope * x, "tensor", "tensor", "tensor")


def _sample(builder: Builder, out: View, image: View, ys: View, xs: View) -> None:
    """`out` has the axes of the points and then channels. `image` has those, and then y and x."""
    *_, row_stride, pixel_stride = image.strides
    rank, views = ys.rank, (out, ys, xs, image)
    points, strides = coalesce(ys.shape, [x.strides[:rank] for x in views])
    sweep(
        builder, "sample", builder.kernels[_BILINEAR], (*points, out.shape[-1]),
        [x.address for x in views],
        [(*own, step) for own, step in zip(strides, (4, 0, 0, 4), strict=True)],
        flops=_POINT_FLOPS * ys.size + _SAMPLE_FLOPS * out.size, nbytes=2 * out.nbytes,
        settings=(*image.shape[-2:], row_stride, pixel_stride),
    )  # fmt: skip


def _to_pixels(op: GridSample) -> Fused:
    def convert(coordinate: Symbol, size: Symbol) -> Symbol:
        if op.align_corners:
            x, margin, span = (coordinate + 1) * 0.5 * (size - 1), 0.0, size - 1
        else:
            x, margin, span = ((coordinate + 1) * size - 1) * 0.5, 0.5, size
        if op.padding_mode == "reflection":
            span, x = apply("at_least", span, 1), x + margin
            within = x - apply("floor", x / (span * 2)) * (span * 2)
            x = span - apply("abs", within - span) - margin
        if op.padding_mode != "zeros":
            x = apply("at_most", apply("at_least", x, 0), size - 1)
        return apply("round", x) if op.mode == "nearest" else x

    return on_floats(convert, "tensor", "scalar")


def _suits_grid(op: GridSample, x: Any, grid: Any) -> bool:
    return x.dtype == grid.dtype == FLOAT32 and not op.mode.endswith("cubic")


def _grid_kernels(op: GridSample, x: Declared, grid: Declared) -> list[KernelName]:
    return [_BILINEAR, kernel_of(_to_pixels(op))] if _suits_grid(op, x, grid) else []


@lowers(GridSample, kernels=_grid_kernels)
def _grid_sample(
    builder: Builder, op: GridSample, result: TensorType, x: View, grid: View
) -> View | None:
    if x.rank != 4 or not _suits_grid(op, x, grid):
        return None
    points = []
    for index, size in ((1, x.shape[2]), (0, x.shape[3])):
        coordinates = grid.view(grid.shape[:3], grid.strides[:3], index * grid.strides[3])
        extent = builder.constant(array_from((), np.array, size, FLOAT32))
        points.append(computed(builder, _to_pixels(op), coordinates, extent))
    x, out = packed_along(builder, x, 1), builder.empty(FLOAT32, result.shape, channels_last(4))
    image = x.view((*grid.shape[:3], *x.shape[1:]), (x.strides[0], 0, 0, *x.strides[1:]))
    _sample(builder, out.transposed(channels_last(4)), image, *points)
    return out


def _deform_kernels(op: DeformConv, x: Declared, *_: Declared | None) -> list[KernelName]:
    product = gemm.kernels_with_packing(op, x)
    return [*product, _BILINEAR, kernel_of(_SUM), kernel_of(_PRODUCT)] if product else []


@lowers(DeformConv, kernels=_deform_kernels)
def _deform(
    builder: Builder,
    op: DeformConv,
    result: TensorType,
    x: View,
    w: View,
    offset: View,
    bias: View | None = None,
    mask: View | None = None,
) -> View | None:
    """Each output's taps are sampled into a row, over which a plain convolution then runs."""
    if x.dtype != FLOAT32 or x.rank != 4:
        return None
    window, (batch, channels) = op.window(x, w), x.shape[:2]
    taps, places, groups = math.prod(window.kernel), math.prod(window.output), op.offset_group
    shifts = reshaped(builder, offset, (batch, groups, taps, 2, places))
    points = []
    for axis in range(2):
        regular = builder.constant(array_from((taps, places), _regular, window, axis))
        shift = reshaped(builder, shifts.narrowed(3, axis, 1), (batch, groups, taps, places))
        points.append(computed(builder, _SUM, shift, regular).transposed((0, 3, 1, 2)))

    x, each = packed_along(builder, x, 1), channels // groups
    rows = builder.empty(FLOAT32, (batch, places, groups, taps, each), (0, 1, 3, 2, 4))
    image = x.view((*rows.shape, *x.shape[2:]), (x.strides[0], 0, 4 * each, 0, *x.strides[1:]))
    _sample(builder, rows, image, *points)
    if mask is not None:
        factors = reshaped(builder, mask, (batch, groups, taps, places, 1))
        rows = computed(builder, _PRODUCT, rows, factors.transposed((0, 3, 1, 2, 4)))

    patches = reshaped(builder, rows.transposed((0, 2, 4, 1, 3)), (batch, channels, places, taps))
    filters = reshaped(builder, w, (*w.shape[:2], 1, taps))
    sums = TensorType(FLOAT32, (batch, w.shape[0], places, 1))
    (y,) = lower(builder, Conv(group=op.group), [patches, filters], [sums])
    if bias is not None:
        y = computed(builder, _SUM, y, reshaped(builder, bias, (bias.size, 1, 1)))
    return reshaped(builder, y, result.shape)


def _regular(window: Window, axis: int) -> np.ndarray:
    """Where each tap of each output would fall without offsets."""
    taps, places = (np.indices(shape)[axis].ravel() for shape in (window.kernel, window.output))
    starts = taps * window.dilations[axis] - window.pads_begin[axis]
    return np.add.outer(starts, places * window.strides[axis]).astype(FLOAT32)


@lowers(RoiAlign, kernels=lambda _op, x, *_: [_ROI_ALIGN] if x.dtype == FLOAT32 else [])
def _roi_align(
    builder: Builder, op: RoiAlign, result: TensorType, x: View, rois: View, images: View
) -> View | None:
    if x.dtype != FLOAT32 or op.mode != "avg" or op.sampling_ratio > _LARGEST_RATIO or not x.size:
        return None
    x, rois = packed_along(builder, x, 1), dense(builder, rois)
    out = builder.empty(FLOAT32, result.shape, channels_last(4))
    bins, ratio = out.transposed(channels_last(4)), max(op.sampling_ratio, 0)
    operands: list[tuple[int, Shape]] = [
        (out.address, bins.strides), (0, (0, 1, 0, 0)), (0, (0, 0, 1, 0)),
        (images.address, (images.strides[0], 0, 0, 0)), (rois.address, (16, 0, 0, 0)),
        (x.address, (0, 0, 0, 4)),
    ]  # fmt: skip
    sides = [n for i in (2, 3) for n in (x.shape[i], x.strides[i], result.shape[i])]
    is_centred = op.coordinate_transformation_mode == "half_pixel"
    settings = (
        *sides, x.shape[0], x.strides[0], images.dtype.itemsize, ratio, is_centred,
        float_bits(op.spatial_scale),
    )  # fmt: skip
    sweep(
        builder, "regions", builder.kernels[_ROI_ALIGN], bins.shape, *zip(*operands, strict=True),
        flops=(ratio or 4) ** 2 * _SAMPLE_FLOPS * out.size, nbytes=out.nbytes, settings=settings,
    )  # fmt: skip
    return out


@lowers(AffineGrid, kernels=lambda _op, x, *_: [kernel_of(_STEP)] if x.dtype == FLOAT32 else [])
def _affine_grid(
    builder: Builder, op: AffineGrid, result: TensorType, theta: View, _size: View
) -> View | None:
    if theta.dtype != FLOAT32:
        return None
    batch, *extents, _ = result.shape
    rank = len(extents)
    # With coordinates before the pixels, each step runs along whole rows.
    *slopes, grid = (
        reshaped(builder, theta.narrowed(2, column, 1), (batch, rank, *[1] * rank))
        for column in range(rank + 1)
    )
    for column, (slope, count) in enumerate(zip(slopes, reversed(extents), strict=True)):
        line = builder.constant(array_from((count,), op.line, count, FLOAT32))
        grid = computed(
            builder, _STEP, grid, slope, reshaped(builder, line, (count, *[1] * column))
        )
    return grid.transposed(channels_last(grid.rank))
