"""Block functions that move data: copies, transposes and resampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    at_most,
    either,
    first_lanes,
    load,
    loop,
    select,
    store,
    vectors,
    when,
)
from calrt_async.kernels.native.sampling import Tap, mix
from calrt_async.kernels.native.sweep import Block, block_function
from calrt_async.kernels.records import FAINT_WEIGHT, float_bits
from calrt_async.kernels.target import target

PANEL = target().panel
ITEMS = (1, 2, 4, 8)


def copy() -> Any:
    """Any strides. Contiguous rows, fills and transposes of 4-byte items move in vectors.

    Operands: output, x, the bytes in an item (1, 2, 4 or 8).
    """

    def one_by_one(item_bytes: int, block: Block) -> None:
        out, x = block.operands(2)
        for row in loop(block.rows):
            for column in loop(block.columns):
                value = load(x.row(row) + column * x.column_stride, kind=ir.IntType(8 * item_bytes))
                store(out.row(row) + column * out.column_stride, value)

    def by_rows(block: Block) -> None:
        out, x = block.operands(2)
        size = block.columns * block.setting(2)
        for row in loop(block.rows):
            copy_bytes(out.row(row), x.row(row), size)

    def fill(item_bytes: int, block: Block) -> None:
        out, x = block.operands(2)
        for row in loop(block.rows):
            value = emit.splat(load(x.row(row), kind=ir.IntType(8 * item_bytes)))
            for column, mask in vectors(block.columns):
                store(out.row(row) + column * item_bytes, value, mask)

    def transposed(block: Block) -> None:
        out, x = block.operands(2)
        strides = (out.row_stride, x.column_stride)
        _transpose(out.address, x.address, *strides, block.rows, block.columns)

    def generate(block: Block) -> None:
        (out, x), item = block.operands(2), block.setting(2)
        packed = out.column_stride.equals(item)
        turns = packed & x.row_stride.equals(item)
        gapless = turns & out.row_stride.equals(item * block.columns)
        ways: list[tuple[Value, Callable[[Block], None]]] = [
            (packed & x.column_stride.equals(item), by_rows),
            *[
                (packed & x.column_stride.equals(0) & item.equals(n), partial(fill, n))
                for n in ITEMS
            ],
            *[
                (
                    gapless & item.equals(size) & block.columns.equals(n),
                    partial(_interleave, size, n),
                )
                for size, n in ((4, 2), (4, 3), (4, 4), (1, 3))
            ],
            (turns & item.equals(4), transposed),
            *[(item.equals(n), partial(one_by_one, n)) for n in ITEMS],
        ]
        first_that_suits = emit.constant(0)
        for index, (suits, _) in reversed(list(enumerate(ways))):
            first_that_suits = select(suits, index, first_that_suits)
        for case in emit.switch(first_that_suits, len(ways)):
            ways[case][1](block)

    return block_function(generate)


def resample(taps: int) -> Any:
    """Each output row is a weighted sum of rows of the data.

    Operands: output, byte offsets and weights, data (with no row stride), and the taps of a row,
    which are a multiple of `taps`.
    """

    def generate(block: Block) -> None:
        out, offsets, weights, data = block.operands(4)

        def read_taps(row: Value, first: Any) -> list[Tap]:
            return [
                Tap(
                    emit.load_word(offsets.row(row), first + i),
                    emit.splat(load(weights.row(row) + 4 * (first + i), kind=emit.F32)),
                )
                for i in range(taps)
            ]

        for row in loop(block.rows):
            leading = read_taps(row, 0)
            for column, mask in vectors(block.columns):
                total = Variable(mix(data.address, leading, column, mask))
                for first in loop(block.setting(4), taps, taps):
                    total.value += mix(data.address, read_taps(row, first), column, mask)
                store(out.row(row) + 4 * column, total.value, mask)

    return block_function(generate)


def pack() -> Any:
    """Lay a matrix out in panels. Blocks must hold whole panels and all rows."""

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        emit_panels(
            out.address, x.address, x.row_stride, x.column_stride, block.rows, block.columns
        )

    return block_function(generate)


def drop_faint() -> Any:
    """Make zeros of the floats in whole vectors that are smaller than `FAINT_WEIGHT`, in place."""

    def generate(block: Block) -> None:
        start = block.operand(0).address
        for at in loop(start + 4 * block.columns, start=start, step=VECTOR_BYTES):
            bits = load(at, kind=emit.INTS)
            size = bits & 0x7FFFFFFF
            is_faint = (size > 0) & (size < float_bits(FAINT_WEIGHT))
            with when(emit.any_lane(is_faint)):
                store(at, select(is_faint, bits ^ size, bits))

    return block_function(generate)


def emit_panels(
    out: Value, x: Value, down: Value, across: Value, rows: Value, columns: Value
) -> None:
    """The layout that `kernels.packing` describes. One of the two strides must be 4."""
    for first in loop(columns, step=PANEL):
        count = at_most(columns - first, PANEL)
        width = (count + LANES - 1 & -LANES) * 4
        panel, source = out + first * rows * 4, x + first * across
        for by_rows in either(across.equals(4)):
            if by_rows:
                for row in loop(rows):
                    for column, mask in vectors(count):
                        values = load(source + row * down + 4 * column, mask)
                        store(panel + row * width + 4 * column, values)
            else:
                _transpose(panel, source, width, across, rows, count, fill_vectors=True)


def copy_bytes(out: Value, x: Value, size: Value) -> None:
    for long in either(size >= VECTOR_BYTES):
        if long:  # the last vector overlaps the one before, which is cheaper than a mask
            last = size - VECTOR_BYTES
            for offset in loop(last, step=VECTOR_BYTES):
                store(out + offset, load(x + offset))
            store(out + last, load(x + last))
        else:
            mask = first_lanes(size >> 2)
            store(out, load(x, mask), mask)
            for offset in loop(size, start=size & -4):
                store(out + offset, load(x + offset, kind=emit.I8))


def _interleave(item_bytes: int, count: int, block: Block) -> None:
    """A transpose to very few columns with no gaps, as from colour planes to pixels."""
    out, x = block.operands(2)
    kind = ir.VectorType(ir.IntType(8 * item_bytes), LANES)
    for row, mask in vectors(block.rows):
        planes = [load(x.row(row) + i % count * x.column_stride, mask, kind) for i in range(4)]
        low, high = (emit.shuffle(planes[i], planes[i + 1], range(2 * LANES)) for i in (0, 2))
        for part in range(count):
            places = range(part * LANES, (part + 1) * LANES)
            mixed = emit.shuffle(low, high, [i % count * LANES + i // count for i in places])
            left = (block.rows - row) * count - part * LANES
            store(out.row(row) + part * LANES * item_bytes, mixed, mask and first_lanes(left))


def _transpose(
    out: Value,
    x: Value,
    out_stride: Value,
    x_stride: Value,
    rows: Value,
    columns: Value,
    *,
    fill_vectors: bool = False,
) -> None:
    """`out[r, c] = x[c, r]`. With `fill_vectors`, rows are padded to whole vectors."""
    for row in loop(rows, step=LANES):
        row_mask = first_lanes(at_most(rows - row, LANES))
        for column in loop(columns, step=LANES):
            mask = None if fill_vectors else first_lanes(at_most(columns - column, LANES))
            lines = [x + at_most(column + i, columns - 1) * x_stride for i in range(LANES)]
            square = emit.transpose([load(line + 4 * row, row_mask) for line in lines])
            for i, values in enumerate(square):
                with when(row + i < rows):
                    store(out + (row + i) * out_stride + 4 * column, values, mask)
