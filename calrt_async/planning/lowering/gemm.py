"""Blocks and launches the kernel that matrix products and convolutions share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.core.open_sizes import deferred
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.packing import PACK
from calrt_async.kernels.records import GemmRecord
from calrt_async.kernels.target import Target, target
from calrt_async.kernels.weight_formats import BYTES, FLOATS, WeightFormat, tile_rows
from calrt_async.ops.base import Operator
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.lookup import Declared
from calrt_async.planning.lowering.pointwise import kernel_of, plain
from calrt_async.planning.lowering.sweep import block_size, ceil_div, sweep
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View, coalesce

FLOAT_TILE = ("tile.tile", "float")

GRID_AXES = 4
_PANEL_BYTES = 128 << 10  # of weights in one pass; the next pass's are prefetched beside them
_TAP_GRAIN = 64  # a long tap is cut at whole cache lines
_ROW_BLOCK_BYTES = 256 << 10  # of a task's input, which is read again for each panel
_MAX_ROW_BLOCK = 768  # so that a block's sums for one panel stay in L2, and fit the scratch memory
_AMPLE_TILES = 16  # in a block, even if its rows outgrow the cache: they share each panel's fetch
_SPEEDS = {"float": 1, "pairs": 2, "rounded": 2, "bytes": 4, "small_bytes": 4}  # roughly
_STREAMING_ROWS = 16  # so few that a step takes as long as its weights take to arrive
_FEWEST_TILES = 4  # in a block that is cut only to give more threads work


class RowGrid(NamedTuple):
    """The left operand: a grid of at most `GRID_AXES` axes, each point of which starts a row."""

    address: int
    extents: Sequence[int]
    strides: Sequence[int]
    taps: Sequence[int]
    """Offsets, from a row's start, of its contiguous stretches."""
    tap_bytes: int


class Batches(NamedTuple):
    """Products that each have their own weights: stacked by rows, or as groups by columns."""

    total: int = 1
    by_rows: bool = False
    a_stride: int = 0


class Blocks(NamedTuple):
    """The part of one batch's output that a task computes, and the order of the tasks."""

    rows: int
    columns: int
    columns_outermost: bool
    total: int


def choose_blocks(
    rows: int, columns: int, *, tap_bytes: int, b_bytes: int, tasks: int, cpu: Target
) -> Blocks:
    """Cut a product into about `tasks` blocks of whole tiles, or more if the cache calls for it."""
    panels = ceil_div(columns, cpu.panel)
    cached_rows = max(_ROW_BLOCK_BYTES // tap_bytes, _AMPLE_TILES * cpu.tile_rows)
    down = ceil_div(rows, min(cached_rows, _MAX_ROW_BLOCK))
    # Threads divide the weights or the rows, whichever is larger, so that each fetches only its
    # part of that. Counts are made even, as an odd block out leaves one of two threads idle.
    by_columns = b_bytes > rows * (tap_bytes + 4 * columns) // 2  # the mean of input and output
    if by_columns:
        across = _even_parts(panels, ceil_div(tasks, down))
        if down == 1 < tasks and rows <= _STREAMING_ROWS and (panels % across or across % 2):
            across = min(panels, 4 * tasks)  # small blocks even out where equal ones cannot
        if across * down % 2 and across * down < tasks:
            down *= 2
    else:
        down += down % 2 if tasks > 1 else 0
        down = max(down, min(tasks, ceil_div(rows, _FEWEST_TILES * cpu.tile_rows)))
        across = _even_parts(panels, tasks // down)
    row_block = block_size(rows, down, cpu.tile_rows)
    column_block = block_size(columns, across, cpu.panel)
    total = ceil_div(rows, row_block) * ceil_div(columns, column_block)
    return Blocks(row_block, column_block, by_columns, total)


def kernels(weights: WeightFormat) -> list[KernelName]:
    """For `launch`, and for storing its sums as they are."""
    return [*filter(None, _tiles(weights)), _driver(weights), kernel_of(plain(weights.sums))]


def _tiles(weights: WeightFormat) -> tuple[KernelName | None, KernelName | None]:
    """`GemmRecord`'s two."""
    plain_tile = None if weights.arithmetic == "rounded" else ("tile.tile", weights.arithmetic)
    return plain_tile, ("narrow.tile", weights) if weights.is_narrow else None


def _driver(weights: WeightFormat) -> KernelName:
    return "gemm.gemm", weights if weights.is_narrow else BYTES if weights.is_integer else FLOATS


def kernels_with_packing(_op: Operator, a: Declared, *_: Declared | None) -> list[KernelName]:
    """For a product whose weights are not constant."""
    return [PACK, *kernels(FLOATS)] if a.dtype == FLOAT32 else []


def launch(
    builder: Builder,
    kind: str,
    a: RowGrid,
    weights: View,
    columns: int,
    batches: Batches,
    format: WeightFormat,
    zeros: Sequence[View | None],
    finish: int,
    operands: Sequence[int],
) -> None:
    """`columns` are those of one batch. Integers have `zeros`: `GemmRecord`'s last three fields."""
    rows = math.prod(a.extents) // (batches.total if batches.by_rows else 1)
    depth, width = len(a.taps) * ceil_div(a.tap_bytes, format.row_bytes), format.padded(columns)
    passes = _cut_taps(len(a.taps), a.tap_bytes, width, _grain(format))
    taps = array_from((passes.taps, 2), _tap_table, a.tap_bytes, passes.piece, *a.taps)

    b_bytes = format.column_bytes * depth * width
    terms = len(a.taps) * a.tap_bytes * format.block // format.row_bytes
    flops = 2 * batches.total * rows * terms * columns
    moved = b_bytes + rows * (a.tap_bytes + columns * operands[2])
    work = flops // _SPEEDS[format.arithmetic], batches.total * moved
    # A task widens all the weights that it reads, so threads had better divide those.
    weighs = 4 * terms * width if format.is_narrow else b_bytes
    blocks = _blocks_for(*work, batches.total, rows, columns, a.tap_bytes, weighs)
    sizes, strides = (1, 1, 1, *a.extents)[-3:], (0, 0, 0, 0, *a.strides)[-GRID_AXES:]
    a_zero, column_sums, b_zeros = [0 if x is None else x.address for x in zeros] or (0, 0, 0)
    tile, narrow_tile = (builder.kernels[name] if name else 0 for name in _tiles(format))
    record = GemmRecord(
        tile=tile, narrow_tile=narrow_tile, direct_rows=_direct_rows(format), finish=finish,
        a=a.address, b=weights.address,
        taps=builder.constant(taps).address, tap_count=passes.taps, pass_taps=passes.together,
        blocks=depth,
        first_row=0, rows=rows, row_block=blocks.rows, columns=columns, column_block=blocks.columns,
        columns_outermost=blocks.columns_outermost, a_batch=batches.a_stride, b_batch=b_bytes,
        batch_rows=rows if batches.by_rows else 0, batch_columns=0 if batches.by_rows else columns,
        size1=sizes[0], size2=sizes[1], size3=sizes[2],
        stride0=strides[0], stride1=strides[1], stride2=strides[2], stride3=strides[3],
        a_zero=a_zero, column_sums=column_sums, b_zeros=b_zeros,
    )  # fmt: skip
    function = builder.kernels[_driver(format)]
    builder.add(kind, function, batches.total * blocks.total, (*record, *operands), flops, work[1])


def _grain(weights: WeightFormat) -> int:
    return weights.row_bytes if weights.element == "codes" else _TAP_GRAIN


def _direct_rows(weights: WeightFormat) -> int:
    """Up to here, widening the weights in each tile costs less than a trip through the cache."""
    if weights.arithmetic == "rounded":
        return _MAX_ROW_BLOCK + target().tile_rows
    return tile_rows(weights) * (1 if weights.element == "codes" else 4)


@deferred
def _blocks_for(
    flops: int, nbytes: int, batches: int, rows: int, columns: int, tap_bytes: int, b_bytes: int
) -> Blocks:
    tasks = ceil_div(count_tasks(flops, nbytes), batches)
    return choose_blocks(
        rows, columns, tap_bytes=tap_bytes, b_bytes=b_bytes, tasks=tasks, cpu=target()
    )


def _even_parts(count: int, most: int) -> int:
    """About `most` parts, preferring an even number of equal ones."""
    most = max(min(count, most), 1)
    return next((n for n in range(most, most // 2, -1) if count % n == 0 and n % 2 == 0), most)


class _Passes(NamedTuple):
    piece: int
    """Bytes at which long taps are cut."""
    taps: int
    together: int


@deferred
def _cut_taps(count: int, tap_bytes: int, width: int, grain: int) -> _Passes:
    """Into how many taps the rows are cut, and how many of those make a pass."""
    longest = 4 * (_PANEL_BYTES // (4 * min(target().panel, width)))
    piece = block_size(tap_bytes, ceil_div(tap_bytes, longest), grain)
    taps = count * ceil_div(tap_bytes, piece)
    return _Passes(piece, taps, block_size(taps, ceil_div(taps, max(longest // piece, 1))))


def _tap_table(tap_bytes: int, piece: int, *taps: int) -> np.ndarray:
    pieces = [(at, min(piece, tap_bytes - at)) for at in range(0, tap_bytes, piece)]
    return np.array([(tap + at, length) for tap in taps for at, length in pieces], INT64)


def pack_at_run_time(builder: Builder, b: View) -> View:
    """Panels for each of the stacked matrices `b`, whose rows or columns must be contiguous."""
    return builder.derived(b, lambda: _pack(builder, b))


def _pack(builder: Builder, b: View) -> View:
    depth, columns = b.shape[-2:]
    out = builder.empty(FLOAT32, (*b.shape[:-2], target().padded(columns), depth))
    outer, (to, source) = coalesce(b.shape[:-2], [out.strides, b.strides])
    strides = ((*to, 0, 4 * depth), (*source, *matrix_strides(b)))
    sweep(
        builder, "pack", builder.kernels[PACK], (*outer, depth, columns),
        (out.address, b.address), strides, nbytes=2 * b.nbytes, whole="rows",
    )  # fmt: skip
    return out


def matrix_strides(b: View) -> tuple[int, int]:
    """Down and across, with 4 standing in for an axis of size 1."""
    down, across = (4 if b.has_packed(axis) else b.strides[axis] for axis in (-2, -1))
    return down, across
