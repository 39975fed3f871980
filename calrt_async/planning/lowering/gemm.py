"""Blocks and launches the kernel that matrix products and convolutions share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calrt_async.compiler.internal_ops import INT32
from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.kernels.loader import KernelName
from calrt_async.kernels.records import GemmRecord
from calrt_async.kernels.target import Target, target
from calrt_async.ops.base import Operator
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.lookup import Declared
from calrt_async.planning.lowering.pointwise import kernel_of, plain
from calrt_async.planning.lowering.sweep import block_size, ceil_div, sweep
from calrt_async.planning.strides import View, coalesce

FLOAT_TILE, PACK = ("tile.tile", "float"), ("movement.pack",)

GRID_AXES = 4
_PANEL_BYTES = 128 << 10  # of weights in one pass; the next pass's are prefetched beside them
_TAP_GRAIN = 64  # a long tap is cut at whole cache lines
_ROW_BLOCK_BYTES = 256 << 10  # of a task's input, which is read again for each panel
_MAX_ROW_BLOCK = 768  # so that a block's sums for one panel stay in L2, and fit the scratch memory
_AMPLE_TILES = 16  # in a block, even if its rows outgrow the cache: they share each panel's fetch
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
        if across * down % 2 and across * down < tasks:
            down *= 2
    else:
        down += down % 2 if tasks > 1 else 0
        down = max(down, min(tasks, ceil_div(rows, _FEWEST_TILES * cpu.tile_rows)))
        across = _even_parts(panels, tasks // down)
    row_block = block_size(rows, down, cpu.tile_rows)
    return Blocks(row_block, block_size(columns, across, cpu.panel), by_columns)


def kernels(arithmetic: str) -> list[KernelName]:
    """For `launch`, and for storing its sums as they are."""
    integer = arithmetic != "float"
    store = kernel_of(plain(INT32 if integer else FLOAT32))
    return [("tile.tile", arithmetic), ("gemm.gemm", integer), store]


def kernels_with_packing(_op: Operator, a: Declared, *_: Declared | None) -> list[KernelName]:
    """For a product whose weights are not constant."""
    return [PACK, *kernels("float")] if a.dtype == FLOAT32 else []


def launch(
    builder: Builder,
    kind: str,
    a: RowGrid,
    weights: View,
    columns: int,
    batches: Batches,
    arithmetic: str,
    zeros: Sequence[View | None],
    finish: int,
    operands: Sequence[int],
) -> None:
    """`columns` are those of one batch. Integers have `zeros`: `GemmRecord`'s last three fields."""
    cpu, integer = target(), arithmetic != "float"
    rows = math.prod(a.extents) // (batches.total if batches.by_rows else 1)
    depth = len(a.taps) * ceil_div(a.tap_bytes, 4)
    taps, tap_count, pass_taps = _passes(builder, a, 4 * min(cpu.panel, cpu.padded(columns)))

    b_bytes, a_bytes = 4 * depth * cpu.padded(columns), rows * a.tap_bytes * len(a.taps)
    flops = 2 * batches.total * a_bytes * columns // (1 if integer else 4)
    nbytes = batches.total * (b_bytes + a_bytes // len(a.taps) + rows * columns * operands[2])
    tasks = ceil_div(builder.tasks(flops / (4 if integer else 1), nbytes), batches.total)
    blocks = choose_blocks(
        rows, columns, tap_bytes=a.tap_bytes, b_bytes=b_bytes, tasks=tasks, cpu=cpu
    )
    sizes, strides = (1, 1, 1, *a.extents)[-3:], (0, 0, 0, 0, *a.strides)[-GRID_AXES:]
    a_zero, column_sums, b_zeros = [0 if x is None else x.address for x in zeros] or (0, 0, 0)
    record = GemmRecord(
        tile=builder.kernels["tile.tile", arithmetic], finish=finish,
        a=a.address, b=weights.address,
        taps=taps, tap_count=tap_count, pass_taps=pass_taps, depth=depth,
        rows=rows, row_block=blocks.rows, columns=columns, column_block=blocks.columns,
        columns_outermost=blocks.columns_outermost, a_batch=batches.a_stride, b_batch=b_bytes,
        batch_rows=rows if batches.by_rows else 0, batch_columns=0 if batches.by_rows else columns,
        size1=sizes[0], size2=sizes[1], size3=sizes[2],
        stride0=strides[0], stride1=strides[1], stride2=strides[2], stride3=strides[3],
        a_zero=a_zero, column_sums=column_sums, b_zeros=b_zeros,
    )  # fmt: skip
    count = batches.total * ceil_div(rows, blocks.rows) * ceil_div(columns, blocks.columns)
    function = builder.kernels["gemm.gemm", integer]
    builder.add(kind, function, count, (*record, *operands), flops, nbytes)


def _even_parts(count: int, most: int) -> int:
    """About `most` parts, preferring an even number of equal ones."""
    most = max(min(count, most), 1)
    return next((n for n in range(most, most // 2, -1) if count % n == 0 and n % 2 == 0), most)


def _passes(builder: Builder, a: RowGrid, panel_row_bytes: int) -> tuple[int, int, int]:
    """The address and length of the table of taps, and how many of them make a pass."""
    longest = 4 * (_PANEL_BYTES // panel_row_bytes)
    piece = block_size(a.tap_bytes, ceil_div(a.tap_bytes, longest), _TAP_GRAIN)
    pieces = [(at, min(piece, a.tap_bytes - at)) for at in range(0, a.tap_bytes, piece)]
    taps = [(tap + at, length) for tap in a.taps for at, length in pieces]
    together = block_size(len(taps), ceil_div(len(taps), max(longest // piece, 1)))
    return builder.constant(np.array(taps, INT64)).address, len(taps), together


def pack_at_run_time(builder: Builder, b: View) -> View:
    """Panels for each of the stacked matrices `b`, whose rows or columns must be contiguous."""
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
    return (4 if b.shape[-2] == 1 else b.strides[-2], 4 if b.shape[-1] == 1 else b.strides[-1])
