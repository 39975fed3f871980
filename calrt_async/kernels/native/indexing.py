"""Block functions that read and write where indices say. An index out of range is a fault."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit, functions
from calrt_async.kernels.native.elements import ELEMENTS, ITEM_BYTES
from calrt_async.kernels.native.emit import I32, I64, LANES, Value, Variable, either, load, loop
from calrt_async.kernels.native.movement import ITEMS, copy_bytes
from calrt_async.kernels.native.sweep import Block, block_function

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": functions.maximum,
    "min": functions.minimum,
}

Move = Callable[[Value, Value], None]
"""Takes an address among the walked elements, and the one in the table that belongs to it."""


def gather() -> Any:
    return _copying(reads_table=True)


def scatter() -> Any:
    return _copying(reads_table=False)


def combine(reduction: str, dtype: str) -> Any:
    """A scatter that combines each element with what the table holds."""
    element, item = ELEMENTS[dtype], ITEM_BYTES[dtype]

    def move(own: Value, entry: Value, mask: Value | None = None, kind: Any = element) -> None:
        held, update = load(entry, mask, kind), load(own, mask, kind)
        emit.store(entry, COMBINERS[reduction](held, update), mask)

    def generate(block: Block) -> Value:
        def move_row(own: Value, entry: Value) -> None:
            for column, mask in emit.vectors(block.columns):
                offset = column * item
                move(own + offset, entry + offset, mask, ir.VectorType(element, LANES))

        return _walk(block, move_row, {item: move})

    return block_function(generate)


def locate() -> Any:
    """Turns each row of indices into one index, in C order.

    Operands: output, indices, the bytes in an index, and the size of each column's axis.
    """

    def generate(block: Block) -> Value:
        out, indices = block.operands(2)
        fault = Variable(emit.constant(0))
        for row in loop(block.rows):
            total = Variable(emit.constant(0))
            for column in loop(block.columns):
                count, at = block.setting(3 + column), column * indices.column_stride
                index, is_valid = read_index(indices.row(row) + at, block.setting(2), count)
                total.value = total.value * count + index
                fault.value = emit.select(is_valid, fault.value, 1)
            emit.store(out.row(row), total.value)
        return fault.value

    return block_function(generate)


def read_index(address: Value, index_bytes: Value, count: Value) -> tuple[Value, Value]:
    """An index into `count` rows, counted from the front, and whether it is in range."""
    read = Variable(emit.constant(0))
    for wide in either(index_bytes.equals(8)):
        read.value = load(address, kind=I64 if wide else I32).convert("sext", I64)
    return _from_the_front(read.value, count, count)


def _from_the_front(index: Value, count: Value, wrap: Value) -> tuple[Value, Value]:
    index += index >> 63 & wrap
    return index, Value(emit.builder().icmp_unsigned("<", index.ir, count.ir))


def _copying(reads_table: bool) -> Any:
    def ends(own: Value, entry: Value) -> tuple[Value, Value]:
        return (own, entry) if reads_table else (entry, own)

    def move(item: int, own: Value, entry: Value) -> None:
        to, source = ends(own, entry)
        emit.store(to, load(source, kind=ir.IntType(8 * item)))

    def generate(block: Block) -> Value:
        def move_row(own: Value, entry: Value) -> None:
            copy_bytes(*ends(own, entry), size)

        size = block.columns * block.setting(7)
        return _walk(block, move_row, {item: partial(move, item) for item in ITEMS})

    return block_function(generate)


def _walk(block: Block, move_row: Move, moves: dict[int, Move]) -> Value:
    """Pairs each walked element with the table's at the same place, plus its index times a stride.

    Operands: the walked tensor, indices, the table, the size and the stride of its indexed axis,
    what to add to a negative index, and the bytes in an index and in an element.
    """
    walked, indices, table = block.operands(3)
    count, stride, wrap, index_bytes, item = map(block.setting, range(3, 8))
    fault = Variable(emit.constant(0))

    def visit(move: Move, kind: Any, own: Value, address: Value, base: Value) -> None:
        read = load(address, kind=kind).convert("sext", I64)
        index, is_valid = _from_the_front(read, count, wrap)
        for valid in either(is_valid):
            if valid:
                move(own, base + index * stride)
            else:
                fault.value = emit.constant(1)

    is_packed = walked.column_stride.equals(item) & table.column_stride.equals(item)
    way = emit.constant(0)
    for case, size in enumerate(moves, 1):
        way = emit.select(item.equals(size), case, way)
    way = emit.select(is_packed & indices.column_stride.equals(0), 0, way)
    for wide in either(index_bytes.equals(8)):
        kind = I64 if wide else I32
        for case in emit.switch(way, 1 + len(moves)):
            for row in loop(block.rows):
                starts = [(x.row(row), x.column_stride) for x in (walked, indices, table)]
                if case == 0:
                    visit(move_row, kind, *[start for start, _ in starts])
                    continue
                for column in loop(block.columns):
                    addresses = [start + column * step for start, step in starts]
                    visit([*moves.values()][case - 1], kind, *addresses)
    return fault.value
