"""Running sums and products."""

from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elements import ELEMENTS, ITEM_BYTES, OPERATIONS
from calrt_async.kernels.native.emit import LANES, Variable, load, loop, store
from calrt_async.kernels.native.sweep import Block, block_function


def accumulate(operation: str, dtype: str) -> Any:
    """Down the rows, all of which a block must hold. Operands: output, x."""
    combine, element, item = OPERATIONS[operation], ELEMENTS[dtype], ITEM_BYTES[dtype]
    vector = ir.VectorType(element, LANES)

    def by_vectors(block: Block) -> None:
        out, x = block.operands(2)
        for column, mask in emit.vectors(block.columns):
            store(out.address + item * column, load(x.address + item * column, mask, vector), mask)
        for row in loop(block.rows, 1):
            for column, mask in emit.vectors(block.columns):
                above = load(out.row(row - 1) + item * column, mask, vector)
                total = combine(above, load(x.row(row) + item * column, mask, vector))
                store(out.row(row) + item * column, total, mask)

    def by_columns(block: Block) -> None:
        out, x = block.operands(2)
        for column in loop(block.columns):
            to, source = (each.address + column * each.column_stride for each in (out, x))
            total = Variable(load(source, kind=element))
            store(to, total.value)
            for row in loop(block.rows, 1):
                total.value = combine(total.value, load(source + row * x.row_stride, kind=element))
                store(to + row * out.row_stride, total.value)

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        is_packed = out.column_stride.equals(item) & x.column_stride.equals(item)
        # A load that overlaps part of a masked store just before it would stall.
        for is_wide in emit.either(is_packed & (block.columns >= LANES)):
            (by_vectors if is_wide else by_columns)(block)

    return block_function(generate)
