"""Where attention finds a batch's keys, values and mask, and which of them each query sees."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.attention_product import Ahead, quotient
from calrt_async.kernels.native.emit import (
    FLOATS,
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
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
from calrt_async.kernels.target import target

LOWEST = float(np.finfo(np.float32).min)
_SHORTS = ir.VectorType(emit.I16, LANES)


def padded(count: Value) -> Value:
    return count + LANES - 1 & -LANES


def any_lane(lanes: Value) -> Value:
    return ~lanes.convert("bitcast", ir.IntType(LANES)).equals(0)


def as_lanes(word: Value) -> Value:
    return emit.splat(word.convert("trunc", emit.I32))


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

    def __init__(self, address: Value) -> None:
        self._next = address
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
        """The first key that a query may see, and the one after its last."""
        a, after = self._a, self.start + query + 1
        end = select(a.causal > 0, at_most(after, self.length), self.length)
        return select(a.window > 0, at_most(at_least(after - a.window, 0), end), 0), end


class Columns:
    """A table of the columns in hand. The last is repeated up to a whole vector."""

    def __init__(self, scratch: Scratch) -> None:
        self._q, self._out, self._mask = (scratch.take(8 * ATTENTION_COLUMNS) for _ in range(3))
        self.firsts, self.ends, self.sinks = (scratch.take(4 * ATTENTION_COLUMNS) for _ in range(3))

    def fill(self, a: Any, batch: Batch, group: Value, first: Value, count: Value) -> None:
        self.count, self._batch = count, batch
        earliest = quotient(first, a.group_heads)
        query, member = Variable(earliest), Variable(first - earliest * a.group_heads)
        q, out = a.q + batch.index * a.q_batch, a.out + batch.index * a.out_batch
        for column in loop(select(count > LANES // 2, padded(count), count)):
            head, row = group * a.group_heads + member.value, query.value
            store(self._q + 8 * column, q + head * a.q_head + row * a.q_row)
            store(self._out + 8 * column, out + head * a.out_head + row * a.out_row)
            mask = batch.mask + head * batch.mask_head + row * batch.mask_row
            store(self._mask + 8 * column, mask)
            for table, key in zip((self.firsts, self.ends), batch.keys_of(row), strict=True):
                store(table + 4 * column, key.convert("trunc", emit.I32))
            store(self.sinks + 4 * column, constant(-np.inf, emit.F32))
            with when(~a.sinks.equals(0)):
                store(self.sinks + 4 * column, load(a.sinks + 4 * head, kind=emit.F32))
            following = member.value + select(column + 1 < count, 1, 0)
            query.value += select(following < a.group_heads, 0, 1)
            member.value = select(following < a.group_heads, following, 0)
        self.first, self.common_end = batch.keys_of(earliest)
        self.common_first, self.end = batch.keys_of(query.value)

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
        answer = Variable(constant(1, emit.I1))
        for column in loop(select(self._batch.has_mask, self.count, 0)):
            (first, end), found = self.keys_of(column), Variable(constant(0, emit.I1))
            key = Variable(first)
            for _ in _while(lambda: ~found.value & (key.value < end)):  # noqa: B023
                lanes = emit.first_lanes(end - key.value)
                x = load(self.mask(column) + 4 * key.value, lanes, fill=LOWEST)
                found.value = any_lane(x > LOWEST / 2)
                key.value += LANES
            answer.value &= found.value
        return answer.value

    def survey(self, first: Value, count: Value) -> tuple[Value, Value]:
        """Whether the mask hides all of these keys, and whether it changes any score."""
        none = constant(0, ir.VectorType(emit.I1, LANES))
        shown, changed, previous = Variable(none), Variable(none), Variable(constant(0))
        for column in loop(select(self._batch.has_mask, self.count, 0)):
            line = self.mask(column)
            with when(~line.equals(previous.value)):
                for index, lanes in emit.vectors(count):
                    x = load(line + 4 * (first + index), lanes)
                    shown.value |= ~(x <= LOWEST) if lanes is None else ~(x <= LOWEST) & lanes
                    changed.value |= ~x.equals(0)
            previous.value = line
        return self._batch.has_mask & ~any_lane(shown.value), any_lane(changed.value)


def _while(holds: Any) -> Iterator[None]:
    code = emit.builder()
    test, body, end = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(holds().ir, body, end)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(end)


class Source:
    """One head's keys or values."""

    def __init__(self, a: Any, batch: Batch, head: Operand, depth: Value, scratch: Scratch) -> None:
        self._a, self._pages, self._head, self._depth = a, batch.pages, head, depth
        line, self._spare = 4 * padded(depth), scratch.spare
        self._staged = Operand(scratch.take(POSITIONS * line), line, constant(4))

    def _at(self, key: Value) -> Operand:
        address = Variable(self._head.row(key))
        with when(~self._pages.equals(0)):
            page = load_word(self._pages, key // POSITIONS)
            address.value = page + self._head.row(key & POSITIONS - 1)
        return self._head._replace(address=address.value)

    def ahead(self, key: Value, count: Value) -> Ahead:
        return Ahead(self._at(key), count, self._depth * select(self._a.halves > 0, 2, 4))

    def floats(self, key: Value, count: Value, in_vectors: bool) -> Operand:
        """Some rows of one page, where they lie if they can be read there.

        With `in_vectors`, each row is contiguous, and padded with zeros.
        """
        a, x, staged, depth = self._a, self._at(key), self._staged, self._depth
        moves = a.halves > 0
        if in_vectors:
            moves |= ~x.column_stride.equals(4) | (depth < padded(depth))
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


def _widen_rows(out: Operand, x: Operand, rows: Value, depth: Value) -> None:
    whole = depth & -LANES
    for row in loop(rows):
        to, line = out.row(row), x.row(row)
        for index in loop(whole, step=LANES):
            store(to + 4 * index, _widened(load(line + 2 * index, kind=_SHORTS)))
        for index in loop(depth, start=whole):
            one = emit.splat(load(line + 2 * index, kind=emit.I16))
            store(to + 4 * index, emit.first_lane(_widened(one)))


def _widened(bits: Value) -> Value:
    if target().converts_halves:
        return bits.convert("bitcast", ir.VectorType(emit.F16, LANES)).convert("fpext", FLOATS)
    wide = bits.convert("sext", INTS)
    shifted = (wide & 0x7FFF) << 13
    finite = (shifted.convert("bitcast", FLOATS) * 2.0**112).convert("bitcast", INTS)
    magnitude = select(shifted < 0x7C00 << 13, finite, shifted | 0x7F800000)
    return (magnitude | wide & -(2**31)).convert("bitcast", FLOATS)
