"""Where attention finds a batch's keys, values and mask, and which of them each query sees."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.attention_product import Ahead
from calrt_async.kernels.native.attention_stream import SHORTS, widened
from calrt_async.kernels.native.doubles import DOUBLES, LONGS
from calrt_async.kernels.native.emit import (
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    any_lane,
    at_least,
    at_most,
    constant,
    load,
    load_word,
    loop,
    select,
    store,
    when,
)
from calrt_async.kernels.native.sweep import Operand
from calrt_async.kernels.pages import POSITIONS, MaskRecord, RowRecord
from calrt_async.kernels.records import ATTENTION_COLUMNS

LOWEST = float(np.finfo(np.float32).min)
_FEW_ROWS = 16  # of values, which stay in the cache however far apart they lie


def padded(count: Value) -> Value:
    return count + LANES - 1 & -LANES


def as_lanes(word: Value) -> Value:
    return emit.splat(word.convert("trunc", emit.I32))


def _lane_quotients(counts: Value, divisor: Value) -> Value:
    """CPUs divide vectors only as floats. The half keeps each quotient clear of a whole number."""
    inverse = emit.splat(1.0 / divisor.convert("sitofp", DOUBLES.element))
    return ((counts.convert("sitofp", DOUBLES) + 0.5) * inverse).convert("fptosi", INTS)


def _times(counts: Value, stride: Value) -> Value:
    return counts.convert("zext", LONGS) * emit.splat(stride)


def record_at(kind: Any, table: Value, index: Value) -> Any:
    fields = len(kind._fields)
    return kind(*[load_word(table, index * fields + i) for i in range(fields)])


def length_at(lengths: Value, batch: Value) -> Value:
    return load(lengths + 4 * batch, kind=emit.I32).convert("sext", emit.I64)


def copy_matrix(
    function: Value, spare: Value, to: Operand, x: Operand, rows: Value, columns: Value, item: Any
) -> None:
    """Call `movement.copy`."""
    for index, field in enumerate((*to, *x, item)):
        store(spare + 8 * index, constant(field))
    zero = constant(0)
    emit.invoke(function, spare, zero, zero, rows, columns, zero, zero)


class Scratch:
    """Deals out a thread's scratch memory, in whole cache lines."""

    def __init__(self, address: Value, depth: Any = 0) -> None:
        self._next = address
        self.staging = self.take(4 * POSITIONS * padded(constant(depth)))
        """For a block of keys, and then of values, that cannot be read where it lies."""
        self.spare = self.take(256)
        """For the arguments of other kernels."""

    def take(self, nbytes: Any) -> Value:
        address, self._next = self._next, self._next + (nbytes + 63 & -64)
        return address

    def fork(self) -> "Scratch":
        """The rest of the memory, for one of two branches."""
        return copy.copy(self)


class Batch:
    """What differs from batch to batch, whether tensors or a session's records give it."""

    def __init__(self, a: Any, index: Value) -> None:
        length, pages = Variable(a.keys), Variable(constant(0))
        with when(~a.lengths.equals(0)):
            length.value = length_at(a.lengths, index)
        start = Variable(at_least(length.value - a.fresh, 0))
        valid = Variable((length.value >= 0) & (length.value <= a.keys))
        with when(~a.rows.equals(0)):
            pages.value, start.value, length.value = record_at(RowRecord, a.rows, index)
        mask, head, row = map(Variable, (a.mask + index * a.mask_batch, a.mask_head, a.mask_row))
        with when(~a.masks.equals(0)):
            own = record_at(MaskRecord, a.masks, index)
            mask.value, row.value = own.address, own.query_stride
            head.value = select(own.heads.equals(1), 0, own.head_stride)
            valid.value = own.heads.equals(1) | own.heads.equals(a.groups * a.group_heads)
        self._a, self.index, self.is_valid = a, index, valid.value
        self.pages, self.start, self.length = pages.value, start.value, length.value
        self.mask, self.mask_head, self.mask_row = mask.value, head.value, row.value
        self.has_mask = ~self.mask.equals(0)

    def keys_of(self, query: Value) -> tuple[Value, Value]:
        """The first key that a query may see, and the one after its last. Also for int32 lanes."""
        a, given = self._a, (self.start, self.length, self._a.window)
        start, length, window = map(as_lanes, given) if query.type == INTS else given
        after = start + query + 1
        end = select(a.causal > 0, at_most(after, length), length)
        return select(a.window > 0, at_most(at_least(after - window, 0), end), 0), end


class Columns:
    """A table of the columns in hand. The last is repeated up to a whole vector."""

    def __init__(
        self, a: Any, batch: Batch, group: Value, first: Value, count: Value, scratch: Scratch
    ) -> None:
        self._q, self._out, self._mask = (scratch.take(8 * ATTENTION_COLUMNS) for _ in range(3))
        self.firsts, self.ends, self.sinks = (scratch.take(4 * ATTENTION_COLUMNS) for _ in range(3))
        self.count, self._batch = count, batch
        tables = (
            (self._q, a.q + batch.index * a.q_batch, a.q_head, a.q_row),
            (self._out, a.out + batch.index * a.out_batch, a.out_head, a.out_row),
            (self._mask, batch.mask, batch.mask_head, batch.mask_row),
        )
        for column in loop(count, step=LANES):
            own = at_most(
                as_lanes(first + column) + Value(INTS(list(range(LANES)))),
                as_lanes(first + count - 1),
            )
            queries = _lane_quotients(own, a.group_heads)
            heads = as_lanes(group * a.group_heads) + own - queries * as_lanes(a.group_heads)
            for table, origin, head_stride, row_stride in tables:
                offsets = _times(heads, head_stride) + _times(queries, row_stride)
                store(table + 8 * column, emit.splat(origin) + offsets)
            for table, keys in zip((self.firsts, self.ends), batch.keys_of(queries), strict=True):
                store(table + 4 * column, keys)
            store(self.sinks + 4 * column, heads)
            for place in loop(select(a.sinks.equals(0), 0, VECTOR_BYTES), step=4):
                head = length_at(self.sinks + place, column)
                store(self.sinks + 4 * column + place, load(a.sinks + 4 * head, kind=emit.F32))
            with when(a.sinks.equals(0)):
                store(self.sinks + 4 * column, emit.floats(-np.inf))
        self.first, self.common_end = self.keys_of(constant(0))
        self.common_first, self.end = self.keys_of(count - 1)
        is_one_head = batch.mask_head.equals(0) | a.group_heads.equals(1)
        self.share_a_mask = is_one_head & (batch.mask_row.equals(0) | a.queries.equals(1))
        self._mask_lines = select(batch.has_mask, select(self.share_a_mask, 1, count), 0)

    def q(self, column: Value) -> Value:
        return load_word(self._q, column)

    def out(self, column: Value) -> Value:
        return load_word(self._out, column)

    def mask(self, column: Value) -> Value:
        return load_word(self._mask, column)

    def keys_of(self, column: Value) -> tuple[Value, Value]:
        return length_at(self.firsts, column), length_at(self.ends, column)

    def all_see_a_key(self) -> Value:
        """Only then do the keys that the mask hides count for nothing."""
        # With one line, it is enough that it shows a key which all of them may see.
        common_end = select(self._mask_lines.equals(1), self.common_end, 0)
        is_plain = self._shows(constant(0), self.common_first, common_end)
        column, answer = Variable(select(is_plain, self.count, 0)), Variable(self._batch.has_mask)
        for _ in emit.loop_while(lambda: answer.value & (column.value < self.count)):
            answer.value = self._shows(column.value, *self.keys_of(column.value))
            column.value += 1
        return answer.value

    def _shows(self, column: Value, first: Value, end: Value) -> Value:
        line, key, found = self.mask(column), Variable(first), Variable(constant(0, emit.I1))
        for _ in emit.loop_while(lambda: ~found.value & (key.value < end)):
            found.value = any_lane(_above(line, key.value, end, LOWEST / 2))
            key.value += LANES
        return found.value

    def is_masked(self, first: Value, count: Value) -> Value:
        """Whether the mask changes any score of these keys."""
        bits = Variable(constant(0, INTS))
        for is_whole in emit.either(count.equals(POSITIONS)):
            for column in loop(self._mask_lines):
                line = self.mask(column) + 4 * first
                whole = [(index, None) for index in range(0, POSITIONS, LANES)]
                for index, lanes in whole if is_whole else emit.vectors(count):
                    bits.value |= load(line + 4 * index, lanes, INTS)
        return any_lane(~(bits.value << 1).equals(0))  # zero may have either sign

    def end_of_shown(self, first: Value, end: Value, skips: Value) -> Value:
        """Where these keys end, less those that the mask hides from every column, if it `skips`."""
        column, found = Variable(self._mask_lines), Variable(select(skips, first, end))
        for _ in emit.loop_while(lambda: (found.value < end) & (column.value > 0)):
            column.value -= 1  # the last usually sees the most
            line = self.mask(column.value)
            for key in loop(end, start=found.value, step=LANES):
                shown = emit.lane_bits(_above(line, key, end, LOWEST))
                zeros = emit.llvm("ctlz.i64", emit.I64, shown, constant(0, emit.I1))
                found.value = select(shown.equals(0), found.value, key + 64 - zeros)
        return found.value


def _above(line: Value, key: Value, end: Value, floor: float) -> Value:
    """Which of a vector of keys have a mask above the floor, or one that is NaN."""
    return ~(load(line + 4 * key, emit.first_lanes(end - key), fill=LOWEST) <= floor)


class Gathering(NamedTuple):
    """Rows that lie far apart fall in few sets of the cache, and in many pages of memory.

    So they are brought together, a vector of each at a time, by a loop that has loads to spare.
    """

    result: Operand
    source: Operand
    row_bytes: Value
    """Zero if they are best left where they are."""

    def mover(self, at: Value) -> Callable[[], None]:
        """Each call moves the vector that is this many bytes into the next row."""
        source, to = Variable(self.source.address + at), Variable(self.result.address + at)
        lanes = emit.first_lanes(self.row_bytes - at >> 2)

        def move() -> None:
            store(to.value, load(source.value, lanes))
            source.value += self.source.row_stride
            to.value += self.result.row_stride

        return move


class Source:
    """One head's keys or values."""

    def __init__(self, a: Any, batch: Batch, head: Operand, depth: Value, scratch: Scratch) -> None:
        self._a, self._pages, self._head, self._depth = a, batch.pages, head, depth
        self._staged = Operand(scratch.staging, 4 * padded(depth), constant(4))
        self._spare = scratch.spare

    def _at(self, key: Value) -> Operand:
        address = Variable(self._head.row(key))
        with when(~self._pages.equals(0)):
            page = load_word(self._pages, key // POSITIONS)
            address.value = page + self._head.row(key & POSITIONS - 1)
        return self._head._replace(address=address.value)

    def ahead(self, key: Value, count: Value) -> Ahead:
        row_bytes = self._depth * select(self._a.halves > 0, 2, 4)
        return Ahead(self._at(key).address, self._head.row_stride, count, row_bytes)

    def by_numbers(self, key: Value, count: Value) -> Operand:
        """Some rows of one page as float32, where they lie if they can be read there."""
        return self._moved_if(self._a.halves > 0, key, count)

    def gathering(self, key: Value, count: Value) -> "Gathering":
        """The same for reading downwards, once the caller has had them moved."""
        x, staged = self.by_numbers(key, count), self._staged
        is_spread = x.column_stride.equals(4) & (x.row_stride > staged.row_stride)
        moves = is_spread & (count > _FEW_ROWS)
        result = Operand(*[select(moves, *pair) for pair in zip(staged, x, strict=True)])
        return Gathering(result, x, select(moves, 4 * self._depth, 0))

    def by_vectors(self, key: Value, count: Value) -> tuple[Operand, Value]:
        """The same with each row in whole vectors, and whether those are of float16."""
        is_packed = self._head.column_stride.equals(select(self._a.halves > 0, 2, 4))
        moves = ~is_packed | (self._depth < padded(self._depth))
        return self._moved_if(moves, key, count), select(moves, 0, self._a.halves)

    def _moved_if(self, moves: Value, key: Value, count: Value) -> Operand:
        a, x, staged, depth = self._a, self._at(key), self._staged, self._depth
        with when(moves):
            for row in loop(select(depth < padded(depth), count, 0)):
                store(staged.row(row + 1) - VECTOR_BYTES, emit.floats(0))
            for halves in emit.either(a.halves > 0):
                if halves:
                    _widen_rows(staged, x, count, depth)
                else:
                    copy_matrix(a.copy, self._spare, staged, x, count, depth, 4)
        return Operand(*[select(moves, *pair) for pair in zip(staged, x, strict=True)])


class Block(NamedTuple):
    """Consecutive keys within one page."""

    first: Value
    size: Value
    is_masked: Value
    """Whether the mask changes any of their scores."""
    keys: Source
    values: Source
    next_keys: Ahead
    next_queries: Ahead
    results: Ahead
    """Both are empty but in the first block."""


def _widen_rows(out: Operand, x: Operand, rows: Value, depth: Value) -> None:
    is_flat = (x.row_stride * 2).equals(out.row_stride) & depth.equals(padded(depth))
    rows, depth = select(is_flat, 1, rows), select(is_flat, rows * depth, depth)
    whole = depth & -LANES
    for row in loop(rows):
        to, line = out.row(row), x.row(row)
        for index in loop(whole, step=LANES):
            store(to + 4 * index, widened(load(line + 2 * index, kind=SHORTS)))
        for index in loop(depth, start=whole):
            one = emit.splat(load(line + 2 * index, kind=emit.I16))
            store(to + 4 * index, emit.first_lane(widened(one)))
