"""Products of matrices that are not packed beforehand, in any arithmetic type. Integers wrap.

Both block functions take these operands: output, `a` with no column stride, `b` with no row stride,
the depth, and the strides of `a` and `b` along it.
"""

import operator
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elements import ELEMENTS, ITEM_BYTES
from calrt_async.kernels.native.emit import (
    LANES,
    Value,
    Variable,
    at_most,
    load,
    loop,
    select,
    store,
)
from calrt_async.kernels.native.sweep import Block, Operand, block_function
from calrt_async.kernels.target import target

_ROWS = target().tile_rows
_PANEL_BYTES = 4 * target().panel  # in a row, whatever the type
_PASS_DEPTH = 128  # so that a panel stays in L1
_STREAMS = 16  # rows of `b` that are read side by side where it is not packed
_DOTS = 4  # at once, to hide the latency of each addition


def tiles(dtype: str) -> Any:
    """For any strides of `a` and `b`. It packs one panel of `b` at a time, if that repays."""
    item, kind = ITEM_BYTES[dtype], ir.VectorType(ELEMENTS[dtype], LANES)
    panel = _PANEL_BYTES // item

    def generate(block: Block) -> None:
        out, a, b = block.operands(3)
        depth, a_step, b_step = (block.setting(index) for index in (3, 4, 5))
        streams = (block.rows <= _ROWS) & b.column_stride.equals(item)
        pass_depth = select(streams, _STREAMS, _PASS_DEPTH)
        for first in loop(depth, step=pass_depth):
            count = at_most(depth - first, pass_depth)
            for column in loop(block.columns, step=panel):
                width = at_most(block.columns - column, panel)
                source = Operand(
                    b.address + first * b_step + column * b.column_stride, b_step, b.column_stride
                )
                in_place = streams & (width & LANES - 1).equals(0)
                with emit.when(~in_place):
                    _pack(kind, item, block.scratch, source, count, width)
                right = source._replace(
                    address=select(in_place, source.address, block.scratch),
                    row_stride=select(in_place, b_step, _PANEL_BYTES),
                )
                for row in loop(block.rows, step=_ROWS):
                    sums = out._replace(address=out.row(row) + item * column)
                    left = Operand(a.row(row) + first * a_step, a.row_stride, a_step)
                    size = (width - 1) // LANES * _ROWS + at_most(block.rows - row, _ROWS) - 1
                    for case in emit.switch(size, panel // LANES * _ROWS):
                        tile(
                            case % _ROWS + 1,
                            case // _ROWS + 1,
                            sums,
                            left,
                            right,
                            count,
                            width,
                            first > 0,
                        )

    def tile(
        rows: int, vectors: int, out: Operand, a: Operand, b: Operand,
        depth: Value, width: Value, resumes: Value,
    ) -> None:  # fmt: skip
        masks = [*[None] * (vectors - 1), emit.first_lanes(width - (vectors - 1) * LANES)]
        sums = [[Variable(emit.constant(0, kind)) for _ in masks] for _ in range(rows)]
        cells = [
            (total, out.row(i) + j * item * LANES, masks[j])
            for i, row in enumerate(sums)
            for j, total in enumerate(row)
        ]
        with emit.when(resumes):
            for total, address, mask in cells:
                total.value = load(address, mask, kind)
        lines = [a.row(i) for i in range(rows)]
        for k in loop(depth):
            weights = [load(b.row(k) + j * item * LANES, kind=kind) for j in range(vectors)]
            for line, row in zip(lines, sums, strict=True):
                x = emit.splat(load(line + k * a.column_stride, kind=kind.element))
                for total, weight in zip(row, weights, strict=True):
                    total.value += x * weight
        for total, address, mask in cells:
            store(address, total.value, mask)

    return block_function(generate)


def _pack(kind: Any, item: int, out: Value, x: Operand, rows: Value, columns: Value) -> None:
    """Rows are filled up to whole vectors with zeros."""
    for by_rows in emit.either(x.column_stride.equals(item)):
        if by_rows:
            for row in loop(rows):
                for column, mask in emit.vectors(columns):
                    values = load(x.row(row) + item * column, mask, kind)
                    store(out + row * _PANEL_BYTES + item * column, values)
            continue
        for row in loop(rows):
            line = out + row * _PANEL_BYTES
            store(line + item * (columns - 1 & -LANES), emit.constant(0, kind))
        for column in loop(columns):
            source, to = x.address + column * x.column_stride, out + item * column
            for row in loop(rows):
                store(to + row * _PANEL_BYTES, load(source + row * x.row_stride, kind=kind.element))


def dots(dtype: str) -> Any:
    """For few rows, where `a` and `b` are both contiguous along the depth. It reads `b` once."""
    item, kind = ITEM_BYTES[dtype], ir.VectorType(ELEMENTS[dtype], LANES)

    def generate(block: Block) -> None:
        (out, a, b), depth = block.operands(3), block.setting(3)
        for first in loop(block.columns, step=_DOTS):
            columns = [at_most(first + i, block.columns - 1) for i in range(_DOTS)]
            lines = [b.address + column * b.column_stride for column in columns]
            for row in loop(block.rows):
                sums = [Variable(emit.constant(0, kind)) for _ in columns]
                for k, mask in emit.vectors(depth):
                    x = load(a.row(row) + item * k, mask, kind)
                    for line, total in zip(lines, sums, strict=True):
                        total.value += x * load(line + item * k, mask, kind)
                for column, total in zip(columns, sums, strict=True):
                    result = emit.first_lane(emit.across(total.value, operator.add))
                    store(out.row(row) + column * out.column_stride, result)

    return block_function(generate)
