"""The online softmax: a block of keys at a time, rescaling the sums when the highest score rises.

It has two layouts. Neither packs keys or values: many columns lie across the lanes, so that keys
and values are read one number at a time, and for a few the lanes run along the depth instead.
"""

import math
import operator
from typing import Any

from calrt_async.kernels.native import emit, functions
from calrt_async.kernels.native.attention_inputs import (
    LOWEST,
    Block,
    Columns,
    Scratch,
    any_lane,
    as_lanes,
    padded,
)
from calrt_async.kernels.native.attention_product import Ahead, Product, multiply, quotient
from calrt_async.kernels.native.emit import (
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    at_least,
    at_most,
    constant,
    floats,
    load,
    loop,
    select,
    store,
    when,
)
from calrt_async.kernels.native.sweep import Operand
from calrt_async.kernels.pages import POSITIONS
from calrt_async.kernels.records import ATTENTION_COLUMNS, ATTENTION_STATE_VECTORS

_CHAINS = 4  # keys whose highest score is found at once, to hide the latency of each comparison
_HIGHEST, _TOTAL, _FACTOR, _SUMS = (i * VECTOR_BYTES for i in range(ATTENTION_STATE_VECTORS + 1))


def state_bytes(a: Any) -> Value:
    return _SUMS + 4 * padded(a.value_depth)


def _weight(x: Value) -> Value:
    """Subnormal weights would slow the product that follows many times over."""
    return functions.exp_negative(x, functions.EXP_SUBNORMAL)


def _capped(a: Any, score: Value) -> Value:
    cap = emit.splat_bits(a.softcap)
    return emit.rounded("fmul", cap, functions.tanh(score / cap))


def _ending(a: Any, highest: Value, total: Value, sink: Value, has_keys: Value) -> tuple[Any, Any]:
    """What sums are to be multiplied by, and where zeros take their place."""
    top = at_least(highest, sink)
    factor = _weight(highest - top)
    total = total * factor + _weight(sink - top)
    blank = total.equals(0) & emit.splat(a.zero_masked_rows > 0)
    blank |= ~(total > 0) & emit.splat(a.zero_nan_rows > 0)
    return factor / total, blank | ~has_keys


class ManyColumns:
    """Queries, scores and sums are all transposed, with a column in each lane."""

    def __init__(self, a: Any, columns: Columns, scratch: Scratch) -> None:
        self._a, self._columns, self._spare = a, columns, scratch.spare
        self._line = line = 4 * padded(columns.count)
        self._vectors = line // VECTOR_BYTES
        self._highest, self._totals, self._factors, self._scale = (
            scratch.take(4 * ATTENTION_COLUMNS) for _ in range(4)
        )
        self._q = scratch.take(line * padded(a.depth))
        self._scores = scratch.take(line * (POSITIONS + _CHAINS))
        self._sums = scratch.take(line * padded(a.value_depth))

        store(self._scale, emit.splat_bits(a.scale))
        for at in self._each_vector():
            store(self._highest + at, floats(LOWEST))
            store(self._totals + at, floats(0))
            for index in loop(a.depth, step=LANES):
                lanes = emit.first_lanes(a.depth - index)
                rows = [load(columns.q(at // 4 + i) + 4 * index, lanes) for i in range(LANES)]
                for i, row in enumerate(emit.transpose(rows)):
                    store(self._q + (index + i) * line + at, row)
        for at in loop(line * padded(a.value_depth), step=VECTOR_BYTES):
            store(self._sums + at, floats(0))

    def _each_vector(self) -> Any:
        return loop(self._line, step=VECTOR_BYTES)

    def absorb(self, block: Block) -> None:
        a, line, vectors = self._a, self._line, self._vectors
        k = block.keys.floats(block.first, block.size, in_vectors=False)
        ahead = block.values.ahead(block.first, block.size)
        step, tile = ahead.spread(block.size, a.depth, vectors)
        scores = Product(
            rows=block.size, steps=a.depth, vectors=vectors, accumulates=0,
            a=k.address, a_row=k.row_stride, a_step=k.column_stride, b=self._q, b_step=line,
            c=self._scores, c_row=line, factors=self._scale, factor_row=0, factor_vector=0,
            ahead=ahead.matrix.address, ahead_step=step, ahead_tile=tile,
        )  # fmt: skip
        multiply(a.product, self._spare, scores)
        for at in self._each_vector():
            self._adjust(block, at)
            self._weigh(block.size, at)
        v = block.values.floats(block.first, block.size, in_vectors=False)
        step, tile = block.next_keys.spread(a.value_depth, block.size, vectors)
        sums = Product(
            rows=a.value_depth, steps=block.size, vectors=vectors, accumulates=1,
            a=v.address, a_row=v.column_stride, a_step=v.row_stride, b=self._scores, b_step=line,
            c=self._sums, c_row=line,
            factors=self._factors, factor_row=0, factor_vector=VECTOR_BYTES,
            ahead=block.next_keys.matrix.address, ahead_step=step, ahead_tile=tile,
        )  # fmt: skip
        multiply(a.product, self._spare, sums)

    def _adjust(self, block: Block, at: Value) -> None:
        """Cap and mask one vector's scores. Most blocks need none of this."""
        a, columns, line, scores = self._a, self._columns, self._line, self._scores + at
        for key in loop(select(a.softcap.equals(0), 0, block.size)):
            store(scores + key * line, _capped(a, load(scores + key * line)))
        for key in loop(select(block.is_masked, block.size, 0), step=LANES):
            lanes, offset = emit.first_lanes(block.size - key), 4 * (block.first + key)
            rows = [load(columns.mask(at // 4 + i) + offset, lanes) for i in range(LANES)]
            for i, row in enumerate(emit.transpose(rows)):
                store(scores + (key + i) * line, load(scores + (key + i) * line) + row)
        end = block.first + block.size
        with when((block.first < columns.common_first) | (end > columns.common_end)):
            firsts, ends = (load(table + at, kind=INTS) for table in (columns.firsts, columns.ends))
            for key in loop(block.size):
                place, position = scores + key * line, as_lanes(block.first + key)
                store(
                    place, select((position >= firsts) & (position < ends), load(place), -math.inf)
                )

    def _weigh(self, count: Value, at: Value) -> None:
        line, scores = self._line, self._scores + at
        for i in range(_CHAINS - 1):
            store(scores + (count + i) * line, floats(-math.inf))
        before = load(self._highest + at)
        chains = [Variable(before) for _ in range(_CHAINS)]
        for place in loop(scores + count * line, start=scores, step=_CHAINS * line):
            for i, chain in enumerate(chains):
                chain.value = at_least(chain.value, load(place + i * line))
        first, second, third, fourth = (chain.value for chain in chains)
        highest = at_least(at_least(first, second), at_least(third, fourth))
        total = Variable(floats(0))
        for place in loop(scores + count * line, start=scores, step=line):
            weight = _weight(load(place) - highest)
            store(place, weight)
            total.value += weight
        factor = _weight(before - highest)
        store(self._highest + at, highest)
        store(self._factors + at, factor)
        store(self._totals + at, load(self._totals + at) * factor + total.value)

    def deliver(self) -> Value:
        """Returns whether any result is NaN."""
        a, columns, spoilt = self._a, self._columns, Variable(floats(0))
        for at in self._each_vector():
            has_keys = load(columns.firsts + at, kind=INTS) < load(columns.ends + at, kind=INTS)
            highest, total, sink = (
                load(table + at) for table in (self._highest, self._totals, columns.sinks)
            )
            share, blank = _ending(a, highest, total, sink, has_keys)
            for index in loop(a.value_depth, step=LANES):
                sums = [load(self._sums + (index + i) * self._line + at) for i in range(LANES)]
                rows = [select(blank, 0.0, row * share) for row in sums]
                spoilt.value += sum(rows[1:], rows[0])
                lanes = emit.first_lanes(a.value_depth - index)
                for i, row in enumerate(emit.transpose(rows)):
                    store(columns.out(at // 4 + i) + 4 * index, row, lanes)
        return any_lane(functions.is_nan(spoilt.value))


class FewColumns:
    """Each column has a state of its own, which can be merged with that of other keys."""

    def __init__(self, a: Any, columns: Columns, scratch: Scratch) -> None:
        self._a, self._columns, self._spare = a, columns, scratch.spare
        self._q_line = 4 * padded(a.depth)
        self._q = scratch.take(columns.count * self._q_line)
        self._scores = scratch.take(columns.count * 4 * POSITIONS)
        for column in loop(columns.count):
            for index, lanes in emit.vectors(a.depth):
                q = load(columns.q(column) + 4 * index, lanes)
                store(self._q + column * self._q_line + 4 * index, q)

    def begin(self, states: Value) -> None:
        self._states, size = states, state_bytes(self._a)
        for column in loop(self._columns.count):
            store(states + column * size + _HIGHEST, floats(LOWEST))
            for at in loop(size, start=_TOTAL, step=VECTOR_BYTES):
                store(states + column * size + at, floats(0))

    def absorb(self, block: Block) -> None:
        a, count, size = self._a, self._columns.count, state_bytes(self._a)
        k = block.keys.floats(block.first, block.size, in_vectors=True)
        upcoming = (block.values.ahead(block.first, block.size), block.next_keys)
        turns = count * (padded(block.size) // LANES)
        each, fetched = quotient(turns + POSITIONS - 1, turns), Variable(constant(0))
        for key in loop(block.size, step=LANES):
            for column in loop(count):
                for ahead in upcoming:
                    _prefetch(ahead, fetched.value, each)
                fetched.value += each
                dots = self._dots(column, k._replace(address=k.row(key)), block.size - key)
                store(self._scores + 4 * (column * POSITIONS + key), dots)
        for column in loop(count):
            self._weigh(block, column, self._states + column * size)
        v = block.values.floats(block.first, block.size, in_vectors=True)
        sums = Product(
            rows=count, steps=block.size, vectors=padded(a.value_depth) // LANES, accumulates=1,
            a=self._scores, a_row=4 * POSITIONS, a_step=4, b=v.address, b_step=v.row_stride,
            c=self._states + _SUMS, c_row=size,
            factors=self._states + _FACTOR, factor_row=size, factor_vector=0,
            ahead=self._scores, ahead_step=0, ahead_tile=0,
        )  # fmt: skip
        multiply(a.product, self._spare, sums)

    def _dots(self, column: Value, k: Operand, count: Value) -> Value:
        """The products of a query with a vector's worth of keys, of which `count` exist."""
        sums = [Variable(floats(0)) for _ in range(LANES)]
        for is_whole in emit.either(count >= LANES):
            for at in loop(self._q_line, step=VECTOR_BYTES):
                q, place = load(self._q + column * self._q_line + at), k.address + at
                for i, total in enumerate(sums):
                    total.value += q * load(place)
                    place += k.row_stride if is_whole else select(count > i + 1, k.row_stride, 0)
        return _sum_each([total.value for total in sums])

    def _weigh(self, block: Block, column: Value, state: Value) -> None:
        a, columns, scores = self._a, self._columns, self._scores + 4 * POSITIONS * column
        first, end = columns.keys_of(column)
        first, end = first - block.first, at_most(end - block.first, block.size)
        before = load(state + _HIGHEST)
        top = Variable(before)
        for key in loop(block.size, step=LANES):
            score = Variable(emit.rounded("fmul", load(scores + 4 * key), emit.splat_bits(a.scale)))
            with when(~a.softcap.equals(0)):
                score.value = _capped(a, score.value)
            seen = emit.first_lanes(end - key) & ~emit.first_lanes(first - key)
            with when(block.is_masked):
                score.value += load(columns.mask(column) + 4 * (block.first + key), seen)
            score.value = select(seen, score.value, -math.inf)
            store(scores + 4 * key, score.value)
            top.value = at_least(top.value, score.value)
        highest = emit.across(top.value, at_least)
        factor = _weight(before - highest)
        total = Variable(emit.rounded("fmul", load(state + _TOTAL), factor))
        for key in loop(block.size, step=LANES):
            weight = _weight(load(scores + 4 * key) - highest)
            store(scores + 4 * key, weight)
            total.value += weight
        for offset, x in ((_HIGHEST, highest), (_TOTAL, total.value), (_FACTOR, factor)):
            store(state + offset, x)


def merge_states(a: Any, count: Value, states: Value, others: Value) -> None:
    """Add to the states of `count` columns what they made of further keys."""
    size = state_bytes(a)
    for column in loop(count):
        own, other = states + column * size, others + column * size
        tops = load(own + _HIGHEST), load(other + _HIGHEST)
        highest = at_least(*tops)
        own_factor, other_factor = (_weight(top - highest) for top in tops)
        store(own + _HIGHEST, highest)
        for at in loop(size, start=_TOTAL, step=VECTOR_BYTES):
            kept = emit.rounded("fmul", load(own + at), own_factor)
            store(own + at, functions.multiply_add(load(other + at), other_factor, kept))


def deliver_states(a: Any, columns: Columns, states: Value) -> Value:
    """Returns whether any result is NaN."""
    spoilt = Variable(floats(0))
    for column in loop(columns.count):
        state, (first, end) = states + column * state_bytes(a), columns.keys_of(column)
        total = emit.across(load(state + _TOTAL), operator.add)
        sink = emit.splat(load(columns.sinks + 4 * column, kind=emit.F32))
        share, blank = _ending(a, load(state + _HIGHEST), total, sink, emit.splat(first < end))
        for index, lanes in emit.vectors(a.value_depth):
            y = select(blank, 0.0, load(state + _SUMS + 4 * index) * share)
            store(columns.out(column) + 4 * index, y, lanes)
            spoilt.value += y
    return any_lane(functions.is_nan(spoilt.value))


def _prefetch(ahead: Ahead, first: Value, count: Value) -> None:
    for row in loop(at_most(first + count, ahead.rows), start=first):
        line = ahead.matrix.row(row)
        for place in loop(line + ahead.row_bytes, start=line, step=64):
            emit.prefetch(place, level=2)


def _sum_each(vectors: list[Value]) -> Value:
    """Lane `i` of the result is the sum of the lanes of vector `i`."""
    distance = 1
    while len(vectors) > 1:
        # Lanes `distance` apart are added: the first vector's in the lower, the second's above.
        lower = [i - distance + LANES if i & distance else i for i in range(LANES)]
        upper = [i + distance for i in lower]
        vectors = [
            emit.shuffle(x, y, lower) + emit.shuffle(x, y, upper)
            for x, y in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        distance *= 2
    return vectors[0]
