"""Attention at any length, on tensors or on a session's pages: how its work is divided.

Keys are taken a page's worth at a time, so scores never leave the cache. A single query's keys are
also cut into *spans*, which threads may share. Where the cuts fall depends only on that batch's
own length, and spans are merged in order, so its bits are the same whoever else is in the step.
"""

from collections.abc import Callable, Iterator
from typing import Any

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
from calrt_async.kernels.native.attention_product import quotient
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

read_attention, read_append = reader(AttentionRecord), reader(AppendRecord)


def _divided(count: Value, divisor: Value) -> tuple[Value, Value]:
    whole = count // divisor
    return whole, count - whole * divisor


def _share(count: Value, task: Value, tasks: Value) -> Iterator[Value]:
    return loop(count * (task + 1) // tasks, start=count * task // tasks)


class _Group:
    """Some columns of one key head of one batch."""

    def __init__(self, a: Any, batch: Batch, index: Value, scratch: Scratch) -> None:
        self._a, self._batch, self._index, self._scratch = a, batch, index, scratch
        self.columns = Columns(scratch)
        k = Operand(a.k + batch.index * a.k_batch + index * a.k_head, a.k_row, a.k_column)
        v = Operand(a.v + batch.index * a.v_batch + index * a.v_head, a.v_row, a.v_column)
        self._keys = Source(a, batch, k, a.depth, scratch)
        self._values = Source(a, batch, v, a.value_depth, scratch)

    def take(self, first: Value, count: Value) -> None:
        a, columns = self._a, self.columns
        columns.fill(a, self._batch, self._index, first, count)
        self._first_page = columns.first // POSITIONS
        self._pages = (columns.end + POSITIONS - 1) // POSITIONS - self._first_page
        # About the root of twice the pages, so that merging stays a small part of the work.
        self._spans = constant(1)
        for spans in (2**i for i in range(1, ATTENTION_SPANS.bit_length())):
            is_cut = a.queries.equals(1) & (2 * self._pages >= spans * spans)
            self._spans = select(is_cut, spans, self._spans)
        heads = (self._batch.index * a.groups + self._index) * a.group_heads
        self._partials = a.partials + (heads + first) * ATTENTION_SPANS * state_bytes(a)
        self._span_bytes = count * state_bytes(a)

    def _walk(self, first: Value, end: Value, absorb: Callable[[Block], None]) -> None:
        """Offer the keys of these pages, but for blocks that no column sees."""
        columns = self.columns
        last = at_most((self._first_page + end) * POSITIONS, columns.end)
        for page in loop(self._first_page + end, start=self._first_page + first):
            key = at_least(page * POSITIONS, columns.first)
            after = at_most((page + 1) * POSITIONS, last)
            with when(key < after):
                is_hidden, is_masked = columns.survey(key, after - key)
                with when(~(is_hidden & self._may_skip)):
                    following = at_most(columns.end - after, POSITIONS)
                    ahead = self._keys.ahead(select(following > 0, after, key), following)
                    absorb(Block(key, after - key, is_masked, self._keys, self._values, ahead))

    def attend(self, share: Value) -> Value:
        """Returns whether any result is NaN."""
        a, columns, scratch = self._a, self.columns, self._scratch
        self._may_skip, spoilt = columns.all_see_a_key(), Variable(constant(0, emit.I1))
        for is_many in either((a.queries > 1) & (columns.count > LANES // 2)):
            if is_many:
                many = ManyColumns(a, columns, scratch.fork())
                self._walk(constant(0), self._pages, many.absorb)
                spoilt.value = many.deliver()
                continue
            few, spans = FewColumns(a, columns, scratch), self._spans
            merged, further = scratch.take(self._span_bytes), scratch.take(self._span_bytes)
            first, end = (quotient(spans * (share + i), a.shares) for i in (0, 1))
            for span in loop(end, start=first):
                own = select(span > 0, further, merged)
                few.begin(select(a.shares > 1, self._partials + span * self._span_bytes, own))
                pages = [quotient(self._pages * (span + i), spans) for i in (0, 1)]
                self._walk(pages[0], pages[1], few.absorb)
                with when(a.shares.equals(1) & (span > 0)):
                    merge_states(a, columns.count, merged, further)
            with when(a.shares.equals(1)):
                spoilt.value = deliver_states(a, columns, merged)
        return spoilt.value

    def merge(self) -> None:
        a, states = self._a, self._partials
        for span in loop(self._spans, start=1):
            merge_states(a, self.columns.count, states, states + span * self._span_bytes)
        deliver_states(a, self.columns, states)


@inner
def attend(a: Any, task: Value, memory: Value) -> Value:
    columns, fault = a.queries * a.group_heads, Variable(constant(0))
    vectors, parts = (
        padded(columns) // LANES,
        (columns + ATTENTION_COLUMNS - 1) // ATTENTION_COLUMNS,
    )
    shares = select(a.phase.equals(MERGE), 1, a.shares)
    for unit in _share(a.batches * a.groups * parts * shares, task, a.tasks):
        rest, share = _divided(unit, shares)
        rest, part = _divided(rest, parts)
        index, head = _divided(rest, a.groups)
        part = parts - 1 - part  # later queries see more keys, and long tasks are best begun first
        first, end = (at_most(vectors * (part + i) // parts * LANES, columns) for i in (0, 1))
        batch = Batch(a, index)
        fault.value |= select(batch.is_valid, 0, 1)
        group = _Group(a, batch, head, Scratch(memory))
        # A weight of zero does not stop a NaN among the values. If one may have reached a query
        # that does not see it, each column goes again by itself, over just its own keys.
        again = Variable(batch.is_valid)
        for attempt in loop(select(a.causal > 0, 2, 1)):
            with when(again.value):
                count = select(attempt > 0, 1, end - first)
                for column in loop(end, start=first, step=count):
                    group.take(column, count)
                    for merges in either(a.phase.equals(MERGE)):
                        if merges:
                            group.merge()
                            again.value = constant(0, emit.I1)
                        else:
                            again.value = group.attend(share) & (a.queries > 1)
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
