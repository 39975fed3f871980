"""Matrix products and convolutions, on weights of any format, with no im2col copy.

A task takes its block of the output a *strip* at a time: all its rows, by one panel of weights.
A strip is summed in *passes* over as many taps as fit in the cache, and a pass in register tiles.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from calrt_async.kernels.native import emit, narrow
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.elements import read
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
from calrt_async.kernels.native.tile import (
    BUSY_ROWS,
    PANEL,
    ROWS,
    padded,
    prefetch_step,
    prefetched,
)
from calrt_async.kernels.records import GemmRecord
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import WIDE_ROWS, WeightFormat, tile_rows

read_gemm = reader(GemmRecord)
GEMM_BYTES = 8 * len(GemmRecord._fields)
_BYTE_BIAS = target().byte_bias  # It comes off codes and their zero point alike.
_WIDENED_AT = 1 << 20  # in the scratch memory, well past the sums and the rows' addresses
_STREAM_BYTES = 4096  # about what arrives while one line is on its way from memory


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
    widened: Any
    """Room for one pass of narrow weights as float32."""


class Pass(NamedTuple):
    taps: Value
    tap_count: Value
    blocks: Value
    weights: Value
    end: Value
    """Of its weights, and so the start of the next pass's."""
    resumes: Value
    """Whether each row has sums of its own already."""
    is_last: Value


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
            codes = read(start + index, "uint8", mask) - _BYTE_BIAS
            total.value += codes if mask is None else emit.select(mask, codes, 0)
    return emit.first_lane(emit.across(total.value, operator.add)).convert("sext", emit.I64)


@inner
def start_sums(g: Any, strip: Strip, column: Value, row_sums: Value) -> None:
    """Begin with what the zero points add: `-a_zero * column_sums - row_sum * b_zeros`."""
    a_zero = emit.splat(emit.load(g.a_zero, kind=emit.I8).convert("zext", emit.I32) - _BYTE_BIAS)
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


def multiply_strip(weights: WeightFormat, g: Any, strip: Strip, panel: Value) -> None:
    upcoming = emit.Variable(panel)
    for first_tap in emit.loop(g.tap_count, step=g.pass_taps):
        taps, count = g.taps + 16 * first_tap, emit.at_most(g.tap_count - first_tap, g.pass_taps)
        blocks, start = blocks_of(weights, taps, count), upcoming.value
        upcoming.value += strip.width * weights.column_bytes * blocks
        part = Pass(
            taps=taps, tap_count=count, blocks=blocks, weights=start, end=upcoming.value,
            resumes=(first_tap > 0) | ~g.b_zeros.equals(0),
            is_last=(first_tap + count).equals(g.tap_count),
        )  # fmt: skip
        if weights.is_narrow:
            multiply_narrow(weights, g, strip, part)
        else:
            # Integer tiles are so quick that the call to finish one would show.
            multiply_pass(g, strip, part, tiles=2 if weights.is_integer else 1)


def multiply_pass(g: Any, strip: Strip, part: Pass, tiles: int = 1) -> None:
    """Add one pass's taps to the sums, and in the last finish them, so many `tiles` at a time."""
    streams, stride = strip.rows < BUSY_ROWS, 4 * strip.width
    ahead = emit.Variable(emit.select(streams, part.weights + _STREAM_BYTES, part.end))
    step = emit.select(streams, 0, strip.prefetch_step)
    start_stride = emit.select(part.resumes, stride, 0)
    # Slim panels finish several tiles at once, to spread the cost of the call.
    group = tiles * ROWS * (emit.constant(PANEL) // strip.width)
    # Rows for two tiles are shared evenly if both can then prefetch.
    is_tight = (2 * strip.width > PANEL) & (strip.rows > ROWS) & (strip.rows < ROWS + BUSY_ROWS)
    group = emit.select(is_tight, BUSY_ROWS, group)
    for top in emit.loop(strip.rows, step=group):
        rows = emit.at_most(strip.rows - top, group)
        for sums in finishing(g, strip, part, top, rows):
            for row in emit.loop(rows, step=ROWS):
                c, lines = sums + row * stride, strip.lines + 8 * (top + row)
                start = emit.select(part.resumes, c, strip.offsets)
                emit.invoke(
                    g.tile, emit.at_most(rows - row, ROWS), strip.width, lines, part.taps,
                    part.tap_count, part.weights, c, stride, start, start_stride, ahead.value, step,
                )  # fmt: skip
                ahead.value += prefetched(part.blocks, step)


def multiply_narrow(weights: WeightFormat, g: Any, strip: Strip, part: Pass) -> None:
    """Each tile reads the narrow weights, unless there are so many rows that the first had better
    leave them widened for float32 tiles.
    """
    most, widens = tile_rows(weights), strip.rows > g.direct_rows
    tiles = _over(strip.rows, most)
    # Weights that only one tile reads are fetched just ahead of it, and others a pass ahead.
    ahead = emit.Variable(emit.select(tiles.equals(1), part.weights + _STREAM_BYTES, part.end))
    pace = emit.select(widens, 0, _over(1 << narrow.PACE_BITS, tiles))
    height = emit.select(widens, WIDE_ROWS, _over(strip.rows, tiles))
    for top in emit.loop(emit.select(widens, WIDE_ROWS, strip.rows), step=height):
        rows, keep = emit.at_most(strip.rows - top, height), emit.select(widens, strip.widened, 0)
        for sums in finishing(g, strip, part, top, rows):
            emit.invoke(
                g.narrow_tile, rows, keep, strip.lines + 8 * top, part.taps, part.tap_count,
                part.weights, sums, part.resumes.convert("zext", emit.I64), ahead.value, pace,
            )  # fmt: skip
            ahead.value += (part.end - part.weights) * pace >> narrow.PACE_BITS
    if weights.arithmetic == "float":
        with emit.when(widens):
            rest = strip._replace(
                first_row=strip.first_row + WIDE_ROWS, rows=strip.rows - WIDE_ROWS,
                lines=strip.lines + 8 * WIDE_ROWS, sums=strip.sums + WIDE_ROWS * 4 * PANEL,
            )  # fmt: skip
            wide = part._replace(blocks=part.blocks * weights.block, weights=strip.widened)
            multiply_pass(g, rest, wide)


def finishing(g: Any, strip: Strip, part: Pass, top: Value, rows: Value) -> Iterator[Value]:
    """Gives the place for these rows' sums, then finishes them if the pass is the last."""
    stride = 4 * strip.width
    # Sums that no other pass needs reuse one place, which stays in L1.
    sums = strip.sums + emit.select(part.resumes | ~part.is_last, top * stride, 0)
    yield sums
    with emit.when(part.is_last):
        corner = (strip.first_row + top, strip.first_column)
        emit.invoke(g.finish, strip.finish_operands, *corner, rows, strip.columns, sums, stride)


def blocks_of(weights: WeightFormat, taps: Value, count: Value) -> Value:
    """How many blocks of a panel these taps take."""
    blocks = emit.Variable(emit.constant(0))
    for tap in emit.loop(count):
        blocks.value += _over(load_word(taps, 2 * tap + 1), weights.row_bytes)
    return blocks.value


def _over(count: Any, parts: Any) -> Value:
    """Rounded up. Both are small, and a division of 32 bits is several times as fast."""
    above, below = (emit.constant(x).convert("trunc", emit.I32) for x in (count + parts - 1, parts))
    return Value(emit.builder().udiv(above.ir, below.ir)).convert("zext", emit.I64)


def gemm(weights: WeightFormat) -> Any:
    integer, is_narrow = weights.is_integer, weights.is_narrow
    column_bytes, block_depth = weights.column_bytes, weights.block if is_narrow else 1
    multiply = inner(lambda g, strip, panel: multiply_strip(weights, g, strip, panel))

    def kernel(record: int, task: int, scratch: int) -> int:
        g = read_gemm(record)
        down, across = ceil_div(g.rows, g.row_block), ceil_div(g.columns, g.column_block)
        batch, block = divmod(task, down * across)
        if g.columns_outermost:
            block_column, block_row = divmod(block, down)
        else:
            block_row, block_column = divmod(block, across)
        rows = lesser(g.row_block, g.rows - block_row * g.row_block)
        first_row = g.first_row + batch * g.batch_rows + block_row * g.row_block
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
            width = PANEL if is_narrow else padded(columns)
            words = ceil_div(width * column_bytes, 4 * block_depth)  # of weights, for each depth
            strip = Strip(
                first_row=first_row, rows=rows, lines=lines,
                first_column=batch * g.batch_columns + column, columns=columns, width=width,
                sums=sums, offsets=offsets if integer else 0,
                prefetch_step=prefetch_step(rows, words), finish_operands=record + GEMM_BYTES,
                widened=scratch + _WIDENED_AT,
            )  # fmt: skip
            if integer:
                start_sums(g, strip, batch * padded(g.columns) + column, row_sums)
            multiply(g, strip, g.b + batch * g.b_batch + column_bytes * column * g.blocks)
        return 0

    return kernel
