"""What attention needs to know of its rows."""

from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import Value, Variable, load, loop, store
from calrt_async.kernels.native.sweep import Block, block_function

_MOST = 2**31 - 1


def count_keys(item_bytes: int) -> Any:
    """Each row's sum plus a number, as an int32. A result out of range is a fault.

    Operands: output, integers, that number, and the least result.
    """

    def generate(block: Block) -> Value:
        out, x = block.operands(2)
        missing, least = block.setting(2), block.setting(3)
        fault, total = Variable(emit.constant(0)), Variable(emit.constant(0))
        kind = emit.I64 if item_bytes == 8 else emit.I32
        for row in loop(block.rows):
            total.value = emit.constant(0)
            for column in loop(block.columns):
                item = load(x.row(row) + column * x.column_stride, kind=kind)
                total.value += item.convert("sext", emit.I64)
            is_valid = (total.value >= least - missing) & (total.value <= _MOST - missing)
            fault.value = emit.select(is_valid, fault.value, 1)
            store(out.row(row), (total.value + missing).convert("trunc", emit.I32))
        return fault.value

    return block_function(generate)
