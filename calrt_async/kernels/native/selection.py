"""Block functions that find the best elements along an axis, which is shorter than 2**31."""

import operator
from functools import partial, reduce
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    I32,
    I64,
    INTS,
    LANES,
    Value,
    Variable,
    either,
    loop,
    select,
    splat,
    store,
    vectors,
)
from calrt_async.kernels.native.sorting import Keys, Sorter
from calrt_async.kernels.native.sweep import Block, block_function

_SKIP = 4  # vectors that are dismissed together, as most of a long row is


def _indices(first: Value) -> Value:
    return splat(first.convert("trunc", I32)) + Value(INTS(list(range(LANES))))


class _Best:
    """In each lane, the best key so far and its index."""

    def __init__(self, first: Value, takes_last: bool) -> None:
        self.key, self.index = Variable(first), Variable(emit.constant(0, INTS))
        self._takes_last = takes_last

    def offer(self, key: Value, index: Value, mask: Value | None = None) -> None:
        key = key if mask is None else select(mask, key, self.key.value)
        wins = key >= self.key.value if self._takes_last else key > self.key.value
        self.index.value = select(wins if mask is None else wins & mask, index, self.index.value)
        self.key.value = emit.at_least(self.key.value, key)

    def of_all_lanes(self) -> Value:
        has_won = self.key.value.equals(emit.across(self.key.value, emit.at_least))
        prefer, worst = (emit.at_least, 0) if self._takes_last else (emit.at_most, 2**31 - 1)
        return emit.first_lane(emit.across(select(has_won, self.index.value, worst), prefer))


def best(dtype: str, takes_last: bool, is_top: bool) -> Any:
    """The index of the best in each column, or else in each row, which must then be contiguous.

    A NaN beats any number. But with `is_top`, it loses as in `top`, and values are given too.

    Operands: int64 indices, values, x, `Keys`' flip, and whether to go down the columns.
    """

    def generate(block: Block) -> None:
        out, values, x = block.operands(3)
        keys = Keys(dtype, block.setting(3), nan_wins=not is_top)

        def along(row: Value) -> None:
            found = _Best(splat(keys.read_one(x.row(row))), takes_last)
            for column, mask in vectors(block.columns):
                key = keys.read(keys.fetch_ahead(x.row(row) + keys.item * column), mask)
                found.offer(key, _indices(column), mask)
            store(out.row(row), index := found.of_all_lanes().convert("zext", I64))
            if is_top:
                keys.copy(values.row(row), x.row(row) + keys.item * index)

        def down(column: Value, mask: Value | None, is_packed: bool) -> None:
            start = x.address + column * x.column_stride
            count = emit.at_most(block.columns - column, LANES)

            def read(row: Any) -> Value:
                if is_packed:
                    return keys.read(start + x.row_stride * row, mask)
                return keys.read_apart(start + x.row_stride * row, x.column_stride, mask and count)

            found = _Best(read(0), takes_last)
            for row in loop(block.rows, start=1):
                found.offer(read(row), splat(row.convert("trunc", I32)))
            indices = found.index.value.convert("zext", ir.VectorType(I64, LANES))
            store(out.address + 8 * column, indices, mask)
            for at in loop(column + count, start=column) if is_top else ():
                source = x.row(emit.load_word(out.address, at)) + at * x.column_stride
                keys.copy(values.address + keys.item * at, source)

        way = select(block.setting(4).equals(0), 0, select(x.column_stride.equals(keys.item), 1, 2))
        for case in emit.switch(way, 3):
            if case:
                for column, mask in vectors(block.columns):
                    down(column, mask, is_packed=case == 1)
            else:
                for row in loop(block.rows):
                    along(row)

    return block_function(generate)


def top(dtype: str) -> Any:
    """Each row's best k, in order. Of equals the earlier comes first, and a NaN comes last.

    What beats the k-th best so far is collected, and sorted whenever `capacity` is reached.

    Operands: int64 indices, values, int64 counts, x, a `Sorter`'s memory, a number to beat, k, that
    capacity, `Keys`' flip, and whether to use that memory instead of scratch. Values, counts and
    the number may be null.
    """

    def generate(block: Block) -> None:
        indices, values, counts, x, memory, floor = block.operands(6)
        k, capacity = block.setting(6), block.setting(7)
        keys = Keys(dtype, block.setting(8), nan_wins=False)
        for row in loop(block.rows):
            room = select(block.setting(9).equals(0), block.scratch, memory.row(row))
            sorter = Sorter(keys, room, capacity)
            count = _select(keys, sorter, x.row(row), block.columns, floor.address, k, capacity)
            for place in loop(count):
                index = sorter.index(place).convert("zext", I64)
                store(indices.row(row) + 8 * place, index)
                with emit.when(~values.address.equals(0)):
                    keys.copy(values.row(row) + keys.item * place, x.row(row) + keys.item * index)
            with emit.when(~counts.address.equals(0)):
                store(counts.row(row), count)

    return block_function(generate)


def _select(
    keys: Keys, sorter: Sorter, x: Value, length: Value, floor: Value, k: Value, capacity: Value
) -> Value:
    """Leave up to `k` entries sorted, and give how many. With a floor, `k` must be `length`."""
    held, seen = Variable(emit.constant(0)), Variable(emit.constant(0))
    bar = Variable(emit.constant(0, keys.vector))
    for is_open in either(floor.equals(0)):
        if is_open:
            for index, mask in vectors(capacity):
                sorter.put(index, keys.read(x + keys.item * index, mask), _indices(index))
            held.value = seen.value = capacity
        else:
            lowest = keys.read_one(floor)  # nothing beats a NaN here
            bar.value = splat(select(lowest.equals(~keys.highest), keys.highest, lowest))

    def collect(mask: Value | None) -> None:
        beats = keys.read(x + keys.item * seen.value, mask) > bar.value
        beats = beats if mask is None else beats & mask
        lanes = Variable(emit.lane_bits(beats))
        for _ in emit.loop_while(lambda: lanes.value > 0):
            index = seen.value + emit.llvm("cttz.i64", I64, lanes.value, emit.constant(1, emit.I1))
            key = keys.read_one(x + keys.item * index)
            sorter.put(held.value, key, index.convert("trunc", I32))
            held.value += 1
            lanes.value &= lanes.value - 1
        seen.value += LANES

    def has_vector(end: Value) -> Value:
        return (held.value < capacity) & (seen.value + LANES <= end)

    def can_skip() -> Value:
        can = Variable(seen.value + _SKIP * LANES <= length)
        with emit.when(can.value):
            starts = [x + keys.item * (seen.value + index * LANES) for index in range(_SKIP)]
            hits = [keys.may_beat(keys.fetch_ahead(start), bar.value) for start in starts]
            can.value = emit.lane_bits(reduce(operator.or_, hits)).equals(0)
        return can.value

    is_unfinished = Variable(emit.constant(1, emit.I1))
    for _ in emit.loop_while(lambda: is_unfinished.value):
        for _ in emit.loop_while(partial(has_vector, length)):
            for _ in emit.loop_while(can_skip):
                seen.value += _SKIP * LANES
            end = emit.at_most(seen.value + _SKIP * LANES, length)
            for _ in emit.loop_while(partial(has_vector, end)):
                collect(None)
        with emit.when((held.value < capacity) & (seen.value < length)):
            collect(emit.first_lanes(length - seen.value))
        sorter.sort(held.value)
        held.value = emit.at_most(held.value, k)
        is_unfinished.value = seen.value < length
        with emit.when(is_unfinished.value):
            bar.value = splat(sorter.key(k - 1))
    return held.value
