"""Attention at any length, on tensors or on a session's pages: how its work is divided.

Keys are taken a page's worth at a time, so scores never leave the cache. A single query's keys are
also cut into *spans*, which threads may share. Where the cuts fall depends only on that batch's
own length, and spans are merged in order, so its bits are the same whoever else is in the step.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.attention_inputs import (
    Batch,
    Block,
    Columns,
    Scratch,
    Source,
    copy_matrix,
    length_at,
    padded,
    record_at,
)
from calrt_async.kernels.native.attention_product import Ahead, quotient
from calrt_async.kernels.native.attention_softmax import (
    FewColumns,
    ManyColumns,
    deliver_states,
    merge_states,
    state_bytes,
)
from calrt_async.kernels.native.emit import (
    LANES,
    Value,
    Variable,
    at_least,
    at_most,
    constant,
    either,
    inner,
    loop,
    reader,
    select,
    when,
    word,
)
from calrt_async.kernels.native.sweep import Operand
from calrt_async.kernels.pages import POSITIONS, RowRecord
from calrt_async.kernels.records import (
    APPEND,
    ATTENTION_COLUMNS,
    ATTENTION_SPANS,
    MERGE,
    AppendRecord,
    AttentionRecord,
)

_LOOSE = LANES // 4  # so many columns take less time by themselves than a vector of them does

read_attention, read_append = reader(AttentionRecord), reader(AppendRecord)


def _divided(count: Value, divisor: Value) -> tuple[Value, Value]:
    whole = quotient(count, divisor)
    return whole, count - whole * divisor


def _share(count: Value, task: Value, tasks: Value) -> Iterator[Value]:
    return loop(quotient(count * (task + 1), tasks), start=quotient(count * task, tasks))


def _pages(first: Value, end: Value) -> tuple[Value, Value]:
    """The first page of these keys, and how many they touch."""
    return first // POSITIONS, (end + POSITIONS - 1) // POSITIONS - first // POSITIONS


def _count_spans(a: Any, batch: Batch) -> Value:
    """About the root of twice the pages, so that merging stays a small part of the work."""
    count, (_, pages) = constant(1), _pages(*batch.keys_of(constant(0)))
    for spans in (2**i for i in range(1, ATTENTION_SPANS.bit_length())):
        count = select(a.queries.equals(1) & (2 * pages >= spans * spans), spans, count)
    return count


class _Unit(NamedTuple):
    """Some columns of one key head of one batch, and a share of their keys."""

    batch: Value
    head: Value
    first: Value
    end: Value
    share: Value


class _Units:
    """All of a step's, in the order in which threads take them."""

    def __init__(self, a: Any) -> None:
        self._groups, self._columns = a.groups, a.queries * a.group_heads
        self.shares = select(a.phase.equals(MERGE), 1, a.shares)
        # A few columns beyond whole vectors, such as a class token, go by themselves.
        rest = self._columns & LANES - 1
        self._loose = select((self._columns > ATTENTION_COLUMNS) & (rest <= _LOOSE), rest, 0)
        self._vectors = padded(self._columns - self._loose) // LANES
        self._full = (self._vectors * LANES + ATTENTION_COLUMNS - 1) // ATTENTION_COLUMNS
        self._parts = self._full + at_most(self._loose, 1)
        self.count = a.batches * a.groups * self._parts * self.shares

    def __getitem__(self, number: Value) -> _Unit:
        rest, share = _divided(number, self.shares)
        rest, turn = _divided(rest, self._parts)
        # Later queries see more keys, and long tasks are best begun first.
        part = select(turn < self._full, self._full - 1 - turn, turn)
        first, end = (
            at_most(quotient(self._vectors * (part + i), self._full) * LANES, self._columns)
            for i in (0, 1)
        )
        return _Unit(*_divided(rest, self._groups), first, end, share)


def _rows_of(a: Any, unit: _Unit, name: str, depth: Value) -> Ahead:
    """A unit's queries or results. Of several heads, only the first's unless they lie together."""
    start, batch, head, row = (getattr(a, name + x) for x in ("", "_batch", "_head", "_row"))
    first, end = (quotient(column, a.group_heads) for column in (unit.first, unit.end))
    start += unit.batch * batch + unit.head * a.group_heads * head + first * row
    return Ahead(
        start, row, end - first, 4 * depth * select(head.equals(4 * depth), a.group_heads, 1)
    )


class _Group:
    """A unit's work, or that of one of its columns."""

    def __init__(self, a: Any, batch: Batch, unit: _Unit, following: _Unit, memory: Value) -> None:
        head, first, count = unit.head, unit.first, unit.end - unit.first
        self._a = a
        self._scratch = scratch = Scratch(memory, at_least(a.depth, a.value_depth))
        self._columns = Columns(a, batch, head, first, count, scratch)
        k = Operand(a.k + batch.index * a.k_batch + head * a.k_head, a.k_row, a.k_column)
        v = Operand(a.v + batch.index * a.v_batch + head * a.v_head, a.v_row, a.v_column)
        self._keys = Source(a, batch, k, a.depth, scratch)
        self._values = Source(a, batch, v, a.value_depth, scratch)
        self._to_next_head = (following.batch - unit.batch) * a.k_batch
        self._to_next_head += (following.head - head) * a.k_head
        self._results = _rows_of(a, unit, "out", a.value_depth)
        self._next_queries = _rows_of(a, following, "q", a.depth)
        earlier = (batch.index * a.groups + head) * a.group_heads + first
        self._partials = a.partials + earlier * ATTENTION_SPANS * state_bytes(a)
        self._span_bytes = count * state_bytes(a)

    def _walk(
        self, first: Value, count: Value, skips: Value, absorb: Callable[[Block], None]
    ) -> None:
        """Offer the keys in these pages, but for those at a block's end that no column sees."""
        columns = self._columns
        for page in loop(first + count, start=first):
            key = at_least(page * POSITIONS, columns.first)
            end = at_most((page + 1) * POSITIONS, columns.end)
            size, is_first = columns.end_of_shown(key, end, skips) - key, page.equals(first)
            with when(size > 0):
                block = Block(
                    first=key, size=size, is_masked=columns.is_masked(key, size),
                    keys=self._keys, values=self._values, next_keys=self._keys_after(end),
                    next_queries=self._next_queries.only_if(is_first),
                    results=self._results.only_if(is_first),
                )  # fmt: skip
                absorb(block)

    def _keys_after(self, key: Value) -> Ahead:
        """The next block, or after the last the first of the following unit."""
        columns = self._columns
        is_last = key >= columns.end
        key = select(is_last, columns.first, key)
        ahead = self._keys.ahead(key, at_most(columns.end - key, POSITIONS))
        return ahead._replace(address=ahead.address + select(is_last, self._to_next_head, 0))

    def attend(self, spans: Value, first_span: Value, end_span: Value) -> Value:
        """Returns whether any result is NaN."""
        a, columns, scratch = self._a, self._columns, self._scratch
        skips, spoilt = columns.all_see_a_key(), Variable(constant(0, emit.I1))
        first, pages = _pages(columns.first, columns.end)
        for is_many in either((a.queries > 1) & (columns.count > LANES // 2)):
            if is_many:
                many = ManyColumns(a, columns, scratch.fork())
                self._walk(first, pages, skips, many.absorb)
                spoilt.value = many.deliver()
                continue
            few, is_shared = FewColumns(a, columns, scratch), (a.shares > 1) & (spans > 1)
            merged, further = scratch.take(self._span_bytes), scratch.take(self._span_bytes)
            for span in loop(end_span, start=first_span):
                own = select(span > 0, further, merged)
                few.begin(select(is_shared, self._partials + span * self._span_bytes, own))
                begin, end = (quotient(pages * (span + i), spans) for i in (0, 1))
                self._walk(first + begin, end - begin, skips, few.absorb)
                with when(~is_shared & (span > 0)):
                    merge_states(a, columns.count, merged, further)
            with when(~is_shared):
                spoilt.value = deliver_states(a, columns, merged)
        return spoilt.value

    def merge(self, spans: Value) -> None:
        a, states = self._a, self._partials
        for span in loop(spans, start=1):
            merge_states(a, self._columns.count, states, states + span * self._span_bytes)
        deliver_states(a, self._columns, states)


@inner
def attend(a: Any, task: Value, memory: Value) -> Value:
    units, fault = _Units(a), Variable(constant(0))
    for number in _share(units.count, task, a.tasks):
        unit, following = units[number], units[at_most(number + 1, units.count - 1)]
        batch, first, end = Batch(a, unit.batch), unit.first, unit.end
        fault.value |= select(batch.is_valid, 0, 1)
        spans = _count_spans(a, batch)
        own = [quotient(spans * (unit.share + i), units.shares) for i in (0, 1)]
        has_work = select(a.phase.equals(MERGE), spans > 1, own[0] < own[1])
        # A weight of zero does not stop a NaN among the values. If one may have reached a query
        # that does not see it, each column goes again by itself, over just its own keys.
        again = Variable(batch.is_valid & has_work)
        for attempt in loop(select((a.causal > 0) & (a.queries > 1), 2, 1)):
            count = select(attempt > 0, 1, end - first)
            for column in loop(select(again.value, end, first), start=first, step=count):
                group = _Group(
                    a, batch, unit._replace(first=column, end=column + count), following, memory
                )
                for merges in either(a.phase.equals(MERGE)):
                    if merges:
                        group.merge(spans)
                    else:
                        again.value = group.attend(spans, *own)
    return fault.value


@inner
def append(a: Any, task: Value, memory: Value) -> Value:
    line, fault, scratch = a.depth * a.item, Variable(constant(0)), Scratch(memory)
    zero = Operand(scratch.take(8), constant(0), constant(0))
    emit.store(zero.address, constant(0))

    def put(address: Value, x: Operand, rows: Value) -> None:
        copy_matrix(a.copy, scratch.spare, Operand(address, line, a.item), x, rows, a.depth, a.item)

    for unit in _share(a.batches * a.groups, task, a.tasks):
        batch, head = _divided(unit, a.groups)
        new = Operand(a.new + batch * a.new_batch + head * a.new_head, a.new_row, a.new_column)
        for is_paged in either(~a.rows.equals(0)):
            if is_paged:
                pages, start, _ = record_at(RowRecord, a.rows, batch)
                end = start + a.fresh
                for page in loop((end + POSITIONS - 1) // POSITIONS, start=start // POSITIONS):
                    first = at_least(page * POSITIONS, start)
                    part = emit.load_word(pages, page) + a.out + head * POSITIONS * line
                    rest = new._replace(address=new.row(first - start))
                    count = at_most((page + 1) * POSITIONS, end) - first
                    put(part + (first & POSITIONS - 1) * line, rest, count)
                continue
            length = length_at(a.lengths, batch)
            start = at_least(length - a.fresh, 0)
            is_valid = (length >= 0) & (length <= a.keys) & (start <= a.past_keys)
            fault.value |= select(is_valid, 0, 1)
            with when(is_valid):
                past = a.past + batch * a.past_batch + head * a.past_head
                out, end = a.out + unit * a.keys * line, start + a.fresh
                put(out, Operand(past, a.past_row, a.past_column), start)
                put(out + start * line, new, a.fresh)
                put(out + end * line, zero, a.keys - end)
    return fault.value


def attention() -> Any:
    def kernel(record: int, task: int, scratch: int) -> int:
        if word(record, 0) == APPEND:
            return append(read_append(record), task, scratch)
        return attend(read_attention(record), task, scratch)

    return kernel
