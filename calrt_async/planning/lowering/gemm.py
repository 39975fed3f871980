"""Blocks and launches the kernel that matrix products and convolutions share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.kernels.loader import kernel
from calrt_async.kernels.records import Gemm
from calrt_async.kernels.target import target
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.sweep import block_size, ceil_div, sweep
from calrt_async.planning.strides import View, coalesce

GRID_AXES = 4
_PANEL_BYTES = 128 << 10  # of weights in one pass; the next pass's are prefetched beside them
_ROW_BLOCK_BYTES = 256 << 10  # of a task's input, which is read again for each panel
_MAX_ROW_BLOCK = 768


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
    """`columns` are those of one batch. `zeros` are the last fields of `Gemm`, for integers."""
    shape, integer = target(), arithmetic != "float"
    rows = math.prod(a.extents) // (batches.total if batches.by_rows else 1)
    depth = len(a.taps) * ceil_div(a.tap_bytes, 4)
    taps, tap_count, pass_taps = _passes(builder, a, 4 * min(shape.panel, shape.padded(columns)))

    b_bytes, a_bytes = 4 * depth * shape.padded(columns), rows * a.tap_bytes * len(a.taps)
    flops = 2 * batches.total * a_bytes * columns // (1 if integer else 4)
    nbytes = batches.total * (b_bytes + a_bytes // len(a.taps) + rows * columns * operands[2])
    tasks = ceil_div(builder.tasks(flops / (4 if integer else 1), nbytes), batches.total)
    # Threads divide whichever operand is larger, so that each fetches only its part of that.
    panels, by_columns = (
        ceil_div(columns, shape.panel),
        b_bytes > rows * (a.tap_bytes + 4 * columns) // 2,
    )
    most_rows = min(max(_ROW_BLOCK_BYTES // a.tap_bytes, 16 * shape.tile_rows), _MAX_ROW_BLOCK)
    down = ceil_div(rows, most_rows)
    if by_columns:
        across = _even_parts(panels, ceil_div(tasks, down))
        if across * down % 2 and across * down < tasks:
            down *= 2
    else:
        down = max(down + down % 2 * (tasks > 1), min(tasks, ceil_div(rows, 4 * shape.tile_rows)))
        across = _even_parts(panels, tasks // down)
    row_block = block_size(rows, down, shape.tile_rows)
    column_block = block_size(columns, across, shape.panel)

    missing = GRID_AXES - len(a.extents)
    record = Gemm(
        kernel("tile.tile", arithmetic), finish, a.address, weights.address,
        taps, tap_count, pass_taps, depth, rows, columns, row_block, column_block, by_columns,
        rows * batches.by_rows, columns * (not batches.by_rows), batches.a_stride, b_bytes,
        *([1] * missing + [*a.extents])[1:], *[0] * missing, *a.strides,
        *[0 if zero is None else zero.address for zero in zeros],
    )  # fmt: skip
    count = batches.total * ceil_div(rows, row_block) * ceil_div(columns, column_block)
    builder.add(kind, kernel("gemm.gemm", integer), count, (*record, *operands), flops, nbytes)


def _even_parts(count: int, most: int) -> int:
    """About `most` parts, preferring an even number of equal ones."""
    most = max(min(count, most), 1)
    return next((n for n in range(most, most // 2, -1) if count % n == 0 and n % 2 == 0), most)


def _passes(builder: Builder, a: RowGrid, panel_row_bytes: int) -> tuple[int, int, int]:
    """The address and length of the table of taps, and how many of them make a pass."""
    longest = 4 * (_PANEL_BYTES // panel_row_bytes)
    piece = block_size(a.tap_bytes, ceil_div(a.tap_bytes, longest), 64)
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
        builder, "pack", kernel("movement.pack"), (*outer, depth, columns),
        (out.address, b.address), strides, nbytes=2 * b.nbytes, whole="rows",
    )  # fmt: skip
    return out


def matrix_strides(b: View) -> tuple[int, int]:
    """Down and across, with 4 standing in for an axis of size 1."""
    return (4 if b.shape[-2] == 1 else b.strides[-2], 4 if b.shape[-1] == 1 else b.strides[-1])
