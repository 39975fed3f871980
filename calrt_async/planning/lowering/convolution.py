"""Convolutions. They read and write channels last, so a chain of them never changes layout."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain, product

import numpy as np

from calrt_async.compiler.internal_ops import Interleave, PackedConv, tap_length
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred, same
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.records import WinogradRecord
from calrt_async.kernels.table import SCRATCH_BYTES
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import FLOATS, WeightFormat
from calrt_async.ops.conv import Conv, Convolution
from calrt_async.ops.window import Window
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering import gemm, indexing, windows
from calrt_async.planning.lowering.copies import copy, dense, packed_along, padded, reshaped
from calrt_async.planning.lowering.lookup import Declared, Rearranged, Sums, lowers
from calrt_async.planning.lowering.pointwise import kernel_of, plain
from calrt_async.planning.lowering.sweep import block_size, ceil_div
from calrt_async.planning.strides import View, channels_last, coalesce

PREPARED = ("chain.prepared",)

_MOST_PREPARED_COLUMNS = 128  # Tasks that share rows each compute them.
_MOST_PREPARED_DEPTH = 4096  # so that a task's rows fit in `CHAIN_BYTES`
_PATCH_BLOCK_BYTES = 640 << 10  # transformed patches and their products, which should stay in L2


def may_prepare(op: PackedConv) -> bool:
    """Whether its tasks can compute their own rows of its input, as `grouping/` has them do."""
    columns, depth = op.weight_shape[:2]
    return op.is_pointwise and columns <= _MOST_PREPARED_COLUMNS and depth <= _MOST_PREPARED_DEPTH


def _packed_kernels(op: PackedConv, x: Declared, *_: Declared | None) -> list[KernelName]:
    if op.method == "gemm":
        return [*gemm.kernels(op.format), *[PREPARED] * may_prepare(op)]
    store = kernel_of(plain(FLOAT32))
    if op.method == "winograd":
        return [gemm.FLOAT_TILE, ("winograd.convolve", op.patch), store]
    slides = windows.slide_kernel("weighted", x.dtype, op.conv, op.weight_shape[2:])
    return [slides, store, windows.CHAIN, *[indexing.GATHER] * (op.weight_shape[0] > op.conv.group)]


@lowers(PackedConv, kernels=_packed_kernels)
def _packed(
    builder: Builder, op: PackedConv, _result: TensorType, x: View, w: View, *zeros: View
) -> Sums:
    window = op.conv.window(x, TensorType(x.dtype, op.weight_shape))
    if op.method == "depthwise":
        if (repeats := op.weight_shape[0] // op.conv.group) > 1:  # each filter gets its own copy
            sources = builder.constant(np.arange(op.weight_shape[0]) // repeats)
            x = indexing.taken(builder, x, 1, sources, channels_last(x.rank))
        return windows.slide(builder, "weighted", op.conv, x, window, w, *zeros)
    if op.method == "winograd":
        launch = partial(_winograd, builder, packed_along(builder, x, 1), w, window, op)
        return Sums(channels_last(4), FLOAT32, launch)
    return _direct(builder, op.conv, x, w, op.weight_shape, window, op.format, zeros)


@lowers(Conv, kernels=gemm.kernels_with_packing)
def _with_run_time_weights(
    builder: Builder, op: Conv, _result: TensorType, x: View, w: View, bias: View | None = None
) -> Sums | None:
    if x.dtype != FLOAT32 or bias is not None or x.rank > 5 or not w.size:
        return None
    kernel = tuple(map(pinned, w.shape[2:]))  # It decides how many taps there are.
    shape = (*w.shape[:2], *kernel)
    window = op.window(x, TensorType(w.dtype, shape))
    filters = dense(builder, w.transposed(channels_last(w.rank)))
    filters = reshaped(builder, filters, (op.group, w.shape[0] // op.group, w.size // w.shape[0]))
    weights = gemm.pack_at_run_time(builder, filters.transposed((0, 2, 1)))
    return _direct(builder, op, x, weights, shape, window, FLOATS, ())


def _direct(
    builder: Builder,
    op: Convolution,
    x: View,
    weights: View,
    weight_shape: Shape,
    window: Window,
    format: WeightFormat,
    zeros: Sequence[View],
) -> Sums:
    order, item, length = channels_last(x.rank), x.dtype.itemsize, tap_length(op, weight_shape)
    whole_rows = length > weight_shape[1]
    slack = -length * item % 4  # the tile reads whole groups of four bytes
    if not all(same(n, 0) for n in (slack, *window.pads_begin, *window.pads_end)):
        widths = [(0, 0), (0, 0), *zip(window.pads_begin, window.pads_end, strict=True)]
        border = zeros[0] if zeros else builder.constant(np.zeros((), x.dtype))
        x = padded(builder, x, widths, border, order, slack)
    else:
        x = dense(builder, x, order) if whole_rows else packed_along(builder, x, 1)

    spatial = x.strides[2:]
    steps = [stride * step for stride, step in zip(spatial, window.strides, strict=True)]
    extents, (strides,) = coalesce((x.shape[0], *window.output), [(x.strides[0], *steps)])
    offsets = [
        [tap * dilation * stride for tap in range(size)]
        for size, dilation, stride in zip(window.kernel, window.dilations, spatial, strict=True)
    ]
    taps = [sum(parts) for parts in product(*offsets[: len(offsets) - whole_rows])]
    rows = gemm.RowGrid(x.address, extents, strides, taps, length * item)
    groups = gemm.Batches(op.group, a_stride=weight_shape[1] * item)
    columns = weight_shape[0] // op.group
    launch = partial(gemm.launch, builder, "conv", rows, weights, columns, groups, format, zeros)
    return Sums(order, format.sums, launch)


def _winograd(
    builder: Builder,
    x: View,
    weights: View,
    window: Window,
    op: PackedConv,
    finish: int,
    operands: Sequence[int],
) -> None:
    columns, channels = op.weight_shape[:2]
    points, pixels = (op.patch + 2) ** 2, x.shape[0] * math.prod(window.output)
    patches = x.shape[0] * math.prod([ceil_div(side, op.patch) for side in window.output])
    nbytes = weights.nbytes + x.nbytes + 4 * pixels * columns
    blocks = _winograd_blocks(patches, points, channels, columns, nbytes)
    record = WinogradRecord(
        tile=builder.kernels[gemm.FLOAT_TILE], finish=finish, weights=weights.address,
        x=x.address, height=x.shape[2], width=x.shape[3], channels=channels,
        image_stride=x.strides[0], row_stride=x.strides[2], pixel_stride=x.strides[3],
        pad_top=window.pads_begin[0], pad_left=window.pads_begin[1],
        out_height=window.output[0], out_width=window.output[1],
        columns=columns, column_block=blocks.columns, patches=patches, patch_block=blocks.rows,
    )  # fmt: skip
    function = builder.kernels["winograd.convolve", op.patch]
    flops = 18 * pixels * channels * columns
    builder.add("winograd", function, blocks.total, (*record, *operands), flops, nbytes)


@deferred
def _winograd_blocks(
    patches: int, points: int, channels: int, columns: int, nbytes: int
) -> gemm.Blocks:
    """Each block of patches streams all the weights, and each block of columns transforms all its
    patches again, so neither is cut finer than the caches and the cores call for.
    """
    cpu = target()
    tasks = count_tasks(2 * patches * points * channels * columns, nbytes, each_core=1)
    most = min(max(_PATCH_BLOCK_BYTES // (4 * points * (channels + cpu.panel)), 18), 36)
    most = min(most, 3 * SCRATCH_BYTES // 4 // (4 * points * cpu.padded(channels)))
    most -= most % cpu.tile_rows  # or rounding a block up to whole tiles could pass that
    down = ceil_div(patches, most)
    down += down % 2 * (down > 1)
    patch_block = block_size(patches, down, cpu.tile_rows if down > 4 else 1)
    column_block = block_size(columns, ceil_div(tasks, down), cpu.panel)
    total = ceil_div(patches, patch_block) * ceil_div(columns, column_block)
    return gemm.Blocks(patch_block, column_block, True, total)


@lowers(Interleave)
def _interleave(
    builder: Builder, op: Interleave, result: TensorType, x: View, *parts: View
) -> View | Rearranged:
    window, order = op.conv.window(x, TensorType(x.dtype, op.weight_shape)), channels_last(x.rank)
    rank, (batch, _, *cells) = x.rank - 2, parts[0].shape
    extents = [count * stride for count, stride in zip(cells, window.strides, strict=True)]
    group, channels = op.conv.group, op.weight_shape[1]
    phased = [(batch,), (group, channels), *zip(cells, window.strides, strict=True)]
    pairs = chain(*[(3 + rank + axis, 2 + axis) for axis in range(rank)])
    turn, sources = (0, 1, 2 + rank, *pairs), []
    for block, part in zip(op.blocks, parts, strict=True):
        split = [(batch,), (group, *map(len, block), channels), *[(n,) for n in cells]]
        sources.append(part.split(split).transposed(turn))
    is_covered = sum([math.prod(map(len, block)) for block in op.blocks]) == math.prod(
        window.strides
    )
    is_cropped = any(window.pads_begin) or list(window.output) != extents
    if len(parts) == 1 and is_covered and not is_cropped:
        return Rearranged(sources[0], phased, order)

    whole = builder.empty(FLOAT32, (*result.shape[:2], *extents), order)
    zero = builder.constant(np.zeros((), FLOAT32))
    if whole.size:
        if not is_covered:
            copy(builder, whole, zero.broadcast(whole.shape))
        for block, source in zip(op.blocks, sources, strict=True):
            places = whole.split(phased)
            for axis, run in enumerate(block):
                places = places.narrowed(4 + 2 * axis, run.start, len(run))
            copy(builder, places, source)

    ends = [begin + size for begin, size in zip(window.pads_begin, window.output, strict=True)]
    beyond = [(0, max(end - extent, 0)) for end, extent in zip(ends, extents, strict=True)]
    if any(end for _, end in beyond):
        whole = padded(builder, whole, [(0, 0), (0, 0), *beyond], zero, order)
    for axis, (begin, size) in enumerate(zip(window.pads_begin, window.output, strict=True), 2):
        whole = whole.narrowed(axis, begin, size)
    return whole
