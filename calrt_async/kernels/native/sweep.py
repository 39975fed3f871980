"""Runs a block function over whole tensors, and turns generators into block functions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.emit import (
    Value,
    call,
    constant,
    inner,
    invoke,
    lesser,
    load_word,
    on_stack,
    reader,
    set_word,
    store,
    word,
)
from calrt_async.kernels.records import OPERAND_WORDS, SweepRecord
from calrt_async.kernels.table import MAX_RECORD_WORDS

read_sweep = reader(SweepRecord)
SWEEP_BYTES = 8 * len(SweepRecord._fields)


class Operand(NamedTuple):
    address: Value
    """Of the block's first element."""
    row_stride: Value
    column_stride: Value

    def row(self, index: Any) -> Value:
        return self.address + self.row_stride * index


class Block:
    """The arguments of a block function, while its code is generated."""

    def __init__(self, *arguments: Value) -> None:
        self._operands, self._row, self._column = arguments[:3]
        self.rows, self.columns, self.sums, self.sums_stride = arguments[3:]

    def operand(self, index: int) -> Operand:
        first = OPERAND_WORDS * index
        address, down, across = (load_word(self._operands, first + i) for i in range(OPERAND_WORDS))
        return Operand(address + self._row * down + self._column * across, down, across)

    @property
    def scratch(self) -> Value:
        """`SWEEP_SCRATCH_BYTES`, if `sweep` is the caller: its copy of the operands comes first."""
        return self._operands + 8 * MAX_RECORD_WORDS

    def operands(self, count: int) -> list[Operand]:
        return [self.operand(index) for index in range(count)]

    def setting(self, index: Any) -> Value:
        """A plain number that travels in an operand's place."""
        return load_word(self._operands, OPERAND_WORDS * index)


def block_function(generate: Callable[[Block], Value | None]) -> Any:
    body = inner(lambda *arguments: generate(Block(*arguments)))

    def kernel(
        operands: int, row: int, column: int, rows: int, columns: int, sums: int, stride: int
    ) -> int:
        return body(operands, row, column, rows, columns, sums, stride)

    return kernel


def run_block(function: Value, operands: Sequence[Sequence[Any]], rows: Any, columns: Any) -> None:
    """Emit a call of a block function that needs no scratch memory."""
    words = [word for operand in operands for word in operand]
    stack = on_stack(8 * len(words))
    for index, value in enumerate(words):
        store(stack + 8 * index, constant(value))
    invoke(function, stack, *map(constant, (0, 0, rows, columns, 0, 0)))


@outer
def ceil_div(count: int, block: int) -> int:
    return (count + block - 1) // block


def sweep() -> Any:
    def kernel(record: int, task: int, scratch: int) -> int:
        s = read_sweep(record)
        operands = record + SWEEP_BYTES
        axes = operands + 8 * OPERAND_WORDS * s.operand_count
        for field in range(OPERAND_WORDS * s.operand_count):
            set_word(scratch, field, word(operands, field))
        across, down = ceil_div(s.columns, s.column_block), ceil_div(s.rows, s.row_block)
        fault = 0
        for block in range(s.blocks * task // s.tasks, s.blocks * (task + 1) // s.tasks):
            column = block % across * s.column_block
            row = block // across % down * s.row_block
            rest = block // (across * down)
            for operand in range(s.operand_count):
                set_word(scratch, OPERAND_WORDS * operand, word(operands, OPERAND_WORDS * operand))
            for axis in range(s.outer_rank - 1, -1, -1):
                entry = axes + 8 * axis * (1 + s.operand_count)
                rest, index = divmod(rest, word(entry, 0))
                for operand in range(s.operand_count):
                    moved = word(scratch, OPERAND_WORDS * operand) + index * word(
                        entry, 1 + operand
                    )
                    set_word(scratch, OPERAND_WORDS * operand, moved)
            rows = lesser(s.row_block, s.rows - row)
            columns = lesser(s.column_block, s.columns - column)
            fault |= call(s.block, scratch, row, column, rows, columns, 0, 0)
        return fault

    return kernel
