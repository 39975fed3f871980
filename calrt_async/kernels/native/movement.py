"""Block functions that move data: copies, transposes, gathers and resampling."""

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
from calrt_async.kernels.native.sweep import Block, block_function
from calrt_async.kernels.target import target

PANEL = target().panel
_ITEMS = (1, 2, 4, 8)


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
            _copy_bytes(out.row(row), x.row(row), size)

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
        turns = packed & item.equals(4) & x.row_stride.equals(4)
        gapless = turns & out.row_stride.equals(4 * block.columns)
        ways: list[tuple[Value, Callable[[Block], None]]] = [
            (packed & x.column_stride.equals(item), by_rows),
            *[
                (packed & x.column_stride.equals(0) & item.equals(n), partial(fill, n))
                for n in _ITEMS
            ],
            *[(gapless & block.columns.equals(n), partial(_interleave, n)) for n in (2, 3, 4)],
            (turns, transposed),
            *[(item.equals(n), partial(one_by_one, n)) for n in _ITEMS],
        ]
        first_that_suits = emit.constant(0)
        for index, (suits, _) in reversed(list(enumerate(ways))):
            first_that_suits = select(suits, index, first_that_suits)
        for case in emit.switch(first_that_suits, len(ways)):
            ways[case][1](block)

    return block_function(generate)


def gather() -> Any:
    """Row `i` of the output is row `indices[i]` of the data. An index out of range is a fault.

    Operands: output, indices, data (with no row stride), its row count, its row stride, and the
    bytes in an index (4 or 8).
    """

    def generate(block: Block) -> Value:
        out, indices, data = block.operands(3)
        count, stride, index_bytes = block.setting(3), block.setting(4), block.setting(5)
        fault = Variable(emit.constant(0))
        for row in loop(block.rows):
            index, is_valid = read_index(indices.row(row), index_bytes, count)
            for valid in either(is_valid):
                if valid:
                    source = data.address + index * stride
                    _copy_bytes(out.row(row), source, block.columns * data.column_stride)
                else:
                    fault.value = emit.constant(1)
        return fault.value

    return block_function(generate)


def read_index(address: Value, index_bytes: Value, count: Value) -> tuple[Value, Value]:
    """An index into `count` rows, counted from the front, and whether it is in range."""
    read = Variable(emit.constant(0))
    for wide in either(index_bytes.equals(8)):
        read.value = load(address, kind=emit.I64 if wide else emit.I32).convert("sext", emit.I64)
    index = read.value
    return select(index < 0, index + count, index), (index >= -count) & (index < count)


def resample(taps: int) -> Any:
    """Each output row is a weighted sum of rows of the data. A weight of zero hides even a NaN.

    Operands: output, byte offsets and weights (`taps` a row), data (with no row stride).
    """

    def generate(block: Block) -> None:
        out, offsets, weights, data = block.operands(4)
        for row in loop(block.rows):
            sources = [data.address + emit.load_word(offsets.row(row), i) for i in range(taps)]
            factors = [
                emit.splat(load(weights.row(row) + 4 * i, kind=emit.F32)) for i in range(taps)
            ]
            for column, mask in vectors(block.columns):
                terms = [
                    select(w.equals(0), 0.0, load(x + 4 * column, mask)) * w
                    for x, w in zip(sources, factors, strict=True)
                ]
                store(out.row(row) + 4 * column, sum(terms[1:], terms[0]), mask)

    return block_function(generate)


def pack() -> Any:
    """Lay a matrix out in panels. Blocks must hold whole panels and all rows."""

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        emit_panels(
            out.address, x.address, x.row_stride, x.column_stride, block.rows, block.columns
        )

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


def _copy_bytes(out: Value, x: Value, size: Value) -> None:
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


def _interleave(count: int, block: Block) -> None:
    """A transpose to very few columns with no gaps, as from colour planes to pixels."""
    out, x = block.operands(2)
    for row, mask in vectors(block.rows):
        planes = [load(x.row(row) + i % count * x.column_stride, mask) for i in range(4)]
        low, high = (emit.shuffle(planes[i], planes[i + 1], range(2 * LANES)) for i in (0, 2))
        for part in range(count):
            places = range(part * LANES, (part + 1) * LANES)
            mixed = emit.shuffle(low, high, [i % count * LANES + i // count for i in places])
            left = (block.rows - row) * count - part * LANES
            store(out.row(row) + part * VECTOR_BYTES, mixed, mask and first_lanes(left))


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
