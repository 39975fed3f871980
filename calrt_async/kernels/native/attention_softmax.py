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
    Gathering,
    Scratch,
    as_lanes,
    padded,
)
from calrt_async.kernels.native.attention_product import LINE, Panels, Product, run
from calrt_async.kernels.native.attention_stream import KEYS, Stream, finish_scores
from calrt_async.kernels.native.emit import (
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    any_lane,
    at_least,
    at_most,
    floats,
    load,
    loop,
    select,
    store,
    when,
)
from calrt_async.kernels.native.functions import exp_normal
from calrt_async.kernels.pages import POSITIONS
from calrt_async.kernels.records import ATTENTION_COLUMNS, ATTENTION_STATE_VECTORS

_CHAINS = 4  # keys whose highest score is found at once, to hide the latency of each comparison
_PARTS_LINE = POSITIONS // KEYS * VECTOR_BYTES
_HIGHEST, _TOTAL, _FACTOR, _SUMS = (i * VECTOR_BYTES for i in range(ATTENTION_STATE_VECTORS + 1))


def state_bytes(a: Any) -> Value:
    return _SUMS + 4 * padded(a.value_depth)


def _capped(a: Any, score: Value) -> Value:
    cap = emit.splat_bits(a.softcap)
    return emit.rounded("fmul", cap, functions.tanh(score / cap))


def _masked(score: Value, term: Value) -> Value:
    """A term that hides a key takes the place of its score, whatever that is."""
    return select(term <= LOWEST, term, score + term)


def _ending(a: Any, highest: Value, total: Value, sink: Value, has_keys: Value) -> tuple[Any, Any]:
    """What sums are to be multiplied by, and where zeros take their place."""
    top = at_least(highest, sink)
    factor = exp_normal(highest - top)
    total = total * factor + exp_normal(sink - top)
    blank = total.equals(0) & emit.splat(a.zero_masked_rows > 0)
    blank |= ~(total > 0) & emit.splat(a.zero_nan_rows > 0)
    return factor / total, blank | ~has_keys


class ManyColumns:
    """Queries, scores and sums are all transposed, with a column in each lane."""

    def __init__(self, a: Any, columns: Columns, scratch: Scratch) -> None:
        self._a, self._columns, self._spare = a, columns, scratch.spare
        self._width = 4 * padded(columns.count)
        self._highest, self._totals, self._factors, self._scale = (
            scratch.take(4 * ATTENTION_COLUMNS) for _ in range(4)
        )
        self._q, self._scores, self._sums = (
            Panels(scratch.take(4 * ATTENTION_COLUMNS * rows), rows * LINE)
            for rows in (padded(a.depth), POSITIONS + _CHAINS, padded(a.value_depth))
        )
        for at in self._each_vector():
            store(self._scale + at, emit.splat_bits(a.scale))
            store(self._highest + at, floats(LOWEST))
            store(self._totals + at, floats(0))
            q, sums = self._q.strip(at), self._sums.strip(at)
            for index in loop(a.depth, step=LANES):
                lanes = emit.first_lanes(a.depth - index)
                rows = [load(columns.q(at // 4 + i) + 4 * index, lanes) for i in range(LANES)]
                for i, row in enumerate(emit.transpose(rows)):
                    store(q + (index + i) * LINE, row)
            for index in loop(a.value_depth, step=LANES):
                for i in range(LANES):
                    store(sums + (index + i) * LINE, floats(0))

    def _each_vector(self) -> Any:
        return loop(self._width, step=VECTOR_BYTES)

    def absorb(self, block: Block) -> None:
        a, first, size, vectors = self._a, block.first, block.size, self._width // VECTOR_BYTES
        k = block.keys.by_numbers(first, size)
        scores = Product(
            rows=size, steps=a.depth, vectors=vectors, accumulates=0,
            a=k.address, a_row=k.row_stride, a_step=k.column_stride,
            b=self._q.address, b_panel=self._q.stride,
            c=self._scores.address, c_panel=self._scores.stride,
            factors=self._scale, **block.values.ahead(first, size).as_fields(),
            **block.results.as_fields("later"),
        )  # fmt: skip
        run(a.product, self._spare, scores)
        values = block.values.gathering(first, size)
        for at in self._each_vector():
            self._adjust(block, at)
            self._weigh(size, at, values)
        for at in loop(values.row_bytes, start=self._width, step=VECTOR_BYTES):
            move = values.mover(at)
            for _ in loop(size):
                move()
        v = values.result
        sums = Product(
            rows=a.value_depth, steps=size, vectors=vectors, accumulates=1,
            a=v.address, a_row=v.column_stride, a_step=v.row_stride,
            b=self._scores.address, b_panel=self._scores.stride,
            c=self._sums.address, c_panel=self._sums.stride,
            factors=self._factors, **block.next_keys.as_fields(),
            **block.next_queries.as_fields("later"),
        )  # fmt: skip
        run(a.product, self._spare, sums)

    def _adjust(self, block: Block, at: Value) -> None:
        """Cap and mask one vector's scores. Most blocks need none of this."""
        a, columns, scores = self._a, self._columns, self._scores.strip(at)
        for key in loop(select(a.softcap.equals(0), 0, block.size)):
            store(scores + key * LINE, _capped(a, load(scores + key * LINE)))
        line = columns.mask(emit.constant(0)) + 4 * block.first
        for key in loop(select(block.is_masked & columns.share_a_mask, block.size, 0)):
            term = emit.splat(load(line + 4 * key, kind=emit.F32))
            store(scores + key * LINE, _masked(load(scores + key * LINE), term))
        for key in loop(select(block.is_masked & ~columns.share_a_mask, block.size, 0), step=LANES):
            lanes, offset = emit.first_lanes(block.size - key), 4 * (block.first + key)
            rows = [load(columns.mask(at // 4 + i) + offset, lanes) for i in range(LANES)]
            for i, row in enumerate(emit.transpose(rows)):
                store(scores + (key + i) * LINE, _masked(load(scores + (key + i) * LINE), row))
        end = block.first + block.size
        with when((block.first < columns.common_first) | (end > columns.common_end)):
            firsts, ends = (load(table + at, kind=INTS) for table in (columns.firsts, columns.ends))
            for key in loop(block.size):
                place, position = scores + key * LINE, as_lanes(block.first + key)
                seen = (position >= firsts) & (position < ends)
                store(place, select(seen, load(place), -math.inf))

    def _weigh(self, count: Value, at: Value, values: Gathering) -> None:
        scores = self._scores.strip(at)
        for i in range(_CHAINS - 1):
            store(scores + (count + i) * LINE, floats(-math.inf))
        before = load(self._highest + at)
        chains = [Variable(before) for _ in range(_CHAINS)]
        for place in loop(scores + count * LINE, start=scores, step=_CHAINS * LINE):
            for i, chain in enumerate(chains):
                chain.value = at_least(chain.value, load(place + i * LINE))
        first, second, third, fourth = (chain.value for chain in chains)
        highest = at_least(at_least(first, second), at_least(third, fourth))
        total = Variable(floats(0))
        for moves in emit.either(at < values.row_bytes):
            move = values.mover(at) if moves else lambda: None
            for place in loop(scores + count * LINE, start=scores, step=LINE):
                weight = exp_normal(load(place) - highest)
                store(place, weight)
                total.value += weight
                move()
        factor = exp_normal(before - highest)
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
                first = self._sums.strip(at) + index * LINE
                sums = [load(first + i * LINE) for i in range(LANES)]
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
        self._parts = scratch.take(columns.count * _PARTS_LINE)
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
        a, count, first, size = self._a, self._columns.count, block.first, block.size
        k, halves = block.keys.by_vectors(first, size)
        scores = Stream(
            scores=1, columns=count, a=self._q, a_row=self._q_line,
            c=self._parts, c_row=_PARTS_LINE, factors=0, x=k.address, x_row=k.row_stride,
            keys=size, vectors=self._q_line // VECTOR_BYTES, halves=halves,
            **block.values.ahead(first, size).as_fields(),
        )  # fmt: skip
        run(a.stream, self._spare, scores)
        for column in loop(count):
            self._weigh(block, column, self._states + column * state_bytes(a))
        v, halves = block.values.by_vectors(first, size)
        sums = Stream(
            scores=0, columns=count, a=self._scores, a_row=4 * POSITIONS,
            c=self._states + _SUMS, c_row=state_bytes(a), factors=self._states + _FACTOR,
            x=v.address, x_row=v.row_stride, keys=size, vectors=padded(a.value_depth) // LANES,
            halves=halves, **block.next_keys.as_fields(),
        )  # fmt: skip
        run(a.stream, self._spare, sums)

    def _weigh(self, block: Block, column: Value, state: Value) -> None:
        a, columns, scores = self._a, self._columns, self._scores + 4 * POSITIONS * column
        first, end = columns.keys_of(column)
        first, end = first - block.first, at_most(end - block.first, block.size)
        before = load(state + _HIGHEST)
        top = Variable(before)
        for key in loop(block.size, step=LANES):
            parts = self._parts + column * _PARTS_LINE + key * (VECTOR_BYTES // KEYS)
            score = Variable(emit.rounded("fmul", finish_scores(parts), emit.splat_bits(a.scale)))
            with when(~a.softcap.equals(0)):
                score.value = _capped(a, score.value)
            seen = emit.first_lanes(end - key) & ~emit.first_lanes(first - key)
            with when(block.is_masked):
                term = load(columns.mask(column) + 4 * (block.first + key), seen)
                score.value = _masked(score.value, term)
            score.value = select(seen, score.value, -math.inf)
            store(scores + 4 * key, score.value)
            top.value = at_least(top.value, score.value)
        highest = emit.across(top.value, at_least)
        factor = exp_normal(before - highest)
        total = Variable(emit.rounded("fmul", load(state + _TOTAL), factor))
        for key in loop(block.size, step=LANES):
            weight = exp_normal(load(scores + 4 * key) - highest)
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
        own_factor, other_factor = (exp_normal(top - highest) for top in tops)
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
