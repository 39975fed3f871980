"""Matrix products and convolutions, on floats or bytes, with no im2col copy.

A task takes its block of the output a *strip* at a time: all its rows, by one panel of weights.
A strip is summed in *passes* over as many taps as fit in the cache, and a pass in register tiles.
"""

import operator
from typing import Any, NamedTuple

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.elementwise import read
from calrt_async.kernels.native.emit import (
    INTS,
    Value,
    inner,
    lesser,
    load_word,
    reader,
    set_word,
    word,
)
from calrt_async.kernels.native.sweep import ceil_div
from calrt_async.kernels.native.tile import PANEL, ROWS, padded, prefetch_step, prefetched
from calrt_async.kernels.records import GemmRecord

read_gemm = reader(GemmRecord)
GEMM_BYTES = 8 * len(GemmRecord._fields)


class Strip(NamedTuple):
    first_row: Any
    rows: Any
    lines: Any
    """The address of each row of `a`."""
    first_column: Any
    columns: Any
    width: Any
    """`columns`, padded to whole vectors."""
    sums: Any
    offsets: Any
    """The row that all sums start from, or null for zeros."""
    prefetch_step: Any
    finish_operands: Any


@outer
def find_rows(g: GemmRecord, origin: int, first: int, count: int, lines: int) -> None:
    rest, i3 = divmod(first, g.size3)
    row = 0
    while row < count:
        plane, i2 = divmod(rest, g.size2)
        i0, i1 = divmod(plane, g.size1)
        line = origin + i0 * g.stride0 + i1 * g.stride1 + i2 * g.stride2
        while i3 < g.size3 and row < count:
            set_word(lines, row, line + i3 * g.stride3)
            i3, row = i3 + 1, row + 1
        rest, i3 = rest + 1, 0


@inner
def sum_row(g: Any, line: Value) -> Value:
    total = emit.Variable(emit.constant(0, INTS))
    for tap in emit.loop(g.tap_count):
        start = line + load_word(g.taps, 2 * tap)
        for index, mask in emit.vectors(load_word(g.taps, 2 * tap + 1)):
            total.value += read(start + index, "uint8", mask)
    return emit.first_lane(emit.across(total.value, operator.add)).convert("sext", emit.I64)


@inner
def start_sums(g: Any, strip: Strip, column: Value, row_sums: Value) -> None:
    """Begin with what the zero points add: `-a_zero * column_sums - row_sum * b_zeros`."""
    a_zero = emit.splat(emit.load(g.a_zero, kind=emit.I8).convert("zext", emit.I32))
    column_sums, b_zeros = g.column_sums + 4 * column, g.b_zeros + 4 * column
    stride = 4 * strip.width
    for at in emit.loop(stride, step=emit.VECTOR_BYTES):
        emit.store(strip.offsets + at, -a_zero * emit.load(column_sums + at, kind=INTS))
    with emit.when(~g.b_zeros.equals(0)):
        for row in emit.loop(strip.rows):
            row_sum = emit.splat(load_word(row_sums, row).convert("trunc", emit.I32))
            for at in emit.loop(stride, step=emit.VECTOR_BYTES):
                offsets, zeros = (emit.load(x + at, kind=INTS) for x in (strip.offsets, b_zeros))
                emit.store(strip.sums + row * stride + at, offsets - row_sum * zeros)


@inner
def multiply_strip(g: Any, strip: Strip, panel: Value) -> None:
    weights = emit.Variable(panel)
    for first_tap in emit.loop(g.tap_count, step=g.pass_taps):
        weights.value = multiply_pass(g, strip, first_tap, weights.value)


def multiply_pass(g: Any, strip: Strip, first_tap: Value, weights: Value) -> Value:
    """Add one pass's taps to the sums, and finish them in the last. Returns the next weights."""
    taps, tap_count = g.taps + 16 * first_tap, emit.at_most(g.tap_count - first_tap, g.pass_taps)
    is_last = (first_tap + tap_count).equals(g.tap_count)
    resumes = (first_tap > 0) | ~g.b_zeros.equals(0)  # each row has sums of its own already
    stride, depth = 4 * strip.width, depth_of(taps, tap_count)
    ahead = emit.Variable(next_weights := weights + stride * depth)
    # Narrow panels finish several tiles at once, to spread the cost of the call.
    group = ROWS * (emit.constant(PANEL) // strip.width)
    for top in emit.loop(strip.rows, step=group):
        rows = emit.at_most(strip.rows - top, group)
        # Sums that no other pass needs reuse one place, which stays in L1.
        sums = strip.sums + emit.select(resumes | ~is_last, top * stride, 0)
        for row in emit.loop(rows, step=ROWS):
            c, lines = sums + row * stride, strip.lines + 8 * (top + row)
            start = emit.select(resumes, c, strip.offsets)
            start_stride = emit.select(resumes, stride, 0)
            emit.invoke(
                g.tile, emit.at_most(rows - row, ROWS), strip.width, lines, taps, tap_count,
                weights, c, stride, start, start_stride, ahead.value, strip.prefetch_step,
            )  # fmt: skip
            ahead.value += prefetched(depth, strip.prefetch_step)
        with emit.when(is_last):
            corner = (strip.first_row + top, strip.first_column)
            emit.invoke(g.finish, strip.finish_operands, *corner, rows, strip.columns, sums, stride)
    return next_weights


def depth_of(taps: Value, count: Value) -> Value:
    """How many rows of a panel these taps take: one for every four bytes."""
    depth = emit.Variable(emit.constant(0))
    for tap in emit.loop(count):
        depth.value += load_word(taps, 2 * tap + 1) + 3 >> 2
    return depth.value


def gemm(integer: bool) -> Any:
    def kernel(record: int, task: int, scratch: int) -> int:
        g = read_gemm(record)
        down, across = ceil_div(g.rows, g.row_block), ceil_div(g.columns, g.column_block)
        batch, block = divmod(task, down * across)
        if g.columns_outermost:
            block_column, block_row = divmod(block, down)
        else:
            block_row, block_column = divmod(block, across)
        rows = lesser(g.row_block, g.rows - block_row * g.row_block)
        first_row = batch * g.batch_rows + block_row * g.row_block
        first_column = block_column * g.column_block

        offsets, sums = scratch, scratch + 4 * PANEL
        lines = sums + 4 * PANEL * rows
        row_sums = lines + 8 * rows
        find_rows(g, g.a + batch * g.a_batch, first_row, rows, lines)
        if integer and g.b_zeros:
            for row in range(rows):
                set_word(row_sums, row, sum_row(g, word(lines, row)))

        for column in range(first_column, lesser(first_column + g.column_block, g.columns), PANEL):
            columns = lesser(PANEL, g.columns - column)
            width = padded(columns)
            strip = Strip(
                first_row=first_row, rows=rows, lines=lines,
                first_column=batch * g.batch_columns + column, columns=columns, width=width,
                sums=sums, offsets=offsets if integer else 0,
                prefetch_step=prefetch_step(rows, width), finish_operands=record + GEMM_BYTES,
            )  # fmt: skip
            if integer:
                start_sums(g, strip, batch * padded(g.columns) + column, row_sums)
            multiply_strip(g, strip, g.b + batch * g.b_batch + 4 * column * g.depth)
        return 0

    return kernel
