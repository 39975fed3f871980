"""Rotary position embedding."""

from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    LANES,
    Value,
    Variable,
    either,
    load,
    loop,
    rounded,
    select,
    store,
    vectors,
)
from calrt_async.kernels.native.sweep import Block, block_function


def rotate(source: str, interleaved: bool) -> Any:
    """A block's rows are tokens, and its columns are whole heads.

    Operands: output, x, cosines, sines, each token's `source`, and a count that is added to that.
    Settings: the pairs to turn, a head's depth, and the bytes from the angles of the first of each
    pair to those of the second. With tables, also their rows, the bytes in a row, and a bound.

    "angles": Each token has its own.
    "positions": An int64 picks them from tables. It counts from the end if it is negative, and may
        be as low as the bound.
    "lengths": An int32 less the bound, but at least zero, does so.

    Each product and sum rounds by itself, as the nodes do that this may stand for.
    """

    def generate(block: Block) -> Value:
        out, x, cos, sin, given, counter = block.operands(6)
        pairs, depth, apart, table_rows, table_stride, bound = map(block.setting, range(6, 12))
        fault = Variable(emit.constant(0))

        def turn_token(token: Value, offset: Any) -> None:
            for head in loop(block.columns):
                to, own, c, s = (y.row(token) + head * y.column_stride for y in (out, x, cos, sin))
                if interleaved:
                    _turn_neighbours(to, own, c + offset, s + offset, pairs)
                else:
                    _turn_halves(to, own, c + offset, s + offset, pairs, apart)
                for index, mask in vectors(depth - 2 * pairs):
                    place = 4 * (2 * pairs + index)
                    store(to + place, load(own + place, mask), mask)

        for token in loop(block.rows):
            if source == "angles":
                turn_token(token, 0)
                continue
            if source == "lengths":
                length = load(given.row(token), kind=emit.I32).convert("sext", emit.I64)
                first = emit.at_least(length - bound, 0)
            else:
                first = emit.load_word(given.row(token))
            position = first + counter.row(token)
            lowest = bound if source == "positions" else 0
            for valid in either((first >= lowest) & (first < table_rows) & (position < table_rows)):
                if valid:
                    row = select(position < 0, position + table_rows, position)
                    turn_token(token, row * table_stride)
                else:
                    fault.value = emit.constant(1)
        return fault.value

    return block_function(generate)


def _turned(x: Value, cos: Value, other: Value, sin: Value) -> Value:
    return rounded("fadd", rounded("fmul", x, cos), rounded("fmul", other, sin))


def _turn_halves(out: Value, x: Value, cos: Value, sin: Value, pairs: Value, apart: Value) -> None:
    for index, mask in vectors(pairs):
        low, high = 4 * index, 4 * (index + pairs)
        first, second = load(x + low, mask), load(x + high, mask)
        c, s = load(cos + low, mask), load(sin + low, mask)
        store(out + low, _turned(first, c, -second, s), mask)
        c, s = load(cos + low + apart, mask), load(sin + low + apart, mask)
        store(out + high, _turned(second, c, first, s), mask)


def _turn_neighbours(out: Value, x: Value, cos: Value, sin: Value, pairs: Value) -> None:
    doubled = [lane // 2 for lane in range(LANES)]
    swapped = [lane ^ 1 if lane % 2 else LANES + lane + 1 for lane in range(LANES)]
    for index, mask in vectors(2 * pairs):
        angles = emit.first_lanes(emit.at_most(2 * pairs - index, LANES) >> 1)
        c, s = (load(table + 2 * index, angles) for table in (cos, sin))
        c, s = emit.shuffle(c, c, doubled), emit.shuffle(s, s, doubled)
        own = load(x + 4 * index, mask)
        store(out + 4 * index, _turned(own, c, emit.shuffle(own, -own, swapped), s), mask)
