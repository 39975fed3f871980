"""The block function by which a loop reads and writes the part of a tensor that a trip is about."""

from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import Value, Variable, either, load, loop
from calrt_async.kernels.native.movement import copy_bytes
from calrt_async.kernels.native.sweep import Block, block_function


def copy_at() -> Any:
    """Copy rows of bytes, with each side moved by a multiple of an index that only the run knows.

    Operands: output, x, the bytes by which each moves, the index's address and its bytes (4 or 8),
    the address of a word to subtract from it, and the bound below which it must then lie.
    """

    def generate(block: Block) -> Value:
        out, x = block.operands(2)
        out_step, x_step, position, index_bytes, origin, count = map(block.setting, range(2, 8))
        read = Variable(emit.constant(0))
        for wide in either(index_bytes.equals(8)):
            if wide:
                read.value = emit.load_word(position)
            else:
                read.value = load(position, kind=emit.I32).convert("sext", emit.I64)
        index = read.value - emit.load_word(origin)
        is_valid = (index >= 0) & (index < count)
        with emit.when(is_valid):
            for row in loop(block.rows):
                to, source = out.row(row) + index * out_step, x.row(row) + index * x_step
                copy_bytes(to, source, block.columns)
        return (~is_valid).convert("zext", emit.I64)

    return block_function(generate)
