"""Walks or scans decision trees, without a branch that depends on the data. See `ForestRecord`."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from calrt_async.kernels.classic import (
    GROUP_TREES,
    NUMBER_TYPES,
    SCAN_VECTORS,
    ForestRecord,
    TreeGroup,
    TreeTest,
    scan_rows,
)
from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    F32,
    I32,
    I64,
    INTS,
    VECTOR_BYTES,
    Value,
    Variable,
    constant,
    load,
    load_word,
    loop,
    select,
    store,
)
from calrt_async.kernels.native.keys import F64, order_key, read_number

Combine = Callable[[Value, Value], Value]
# NaN stands for no vote yet, where a sum has zero.
COMBINATIONS: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0.0),
    "min": (lambda x, y: select((y < x) | ~x.equals(x), y, x), math.nan),
    "max": (lambda x, y: select((y > x) | ~x.equals(x), y, x), math.nan),
}
_BLIND_LEVELS = 10  # down to here, walking on costs less than a wrong guess at the end would
_SIGN = -(2**63)
_COLUMN_BYTES, _TEST_BYTES = SCAN_VECTORS * VECTOR_BYTES, 4 * len(TreeTest._fields)
_FEWEST_SCANNED = scan_rows() // 4  # since a scan takes as long for few rows as for all

read_forest = emit.reader(ForestRecord)


def _make_keys(r: Any, row: Value, keys: Value) -> None:
    store(keys, constant(0))
    for case in emit.switch(r.source, len(NUMBER_TYPES)):
        for index in loop(r.key_count - 1):
            feature, for_nan = (load_word(r.sources, 2 * index + i) for i in range(2))
            x = read_number(r.x + row * r.row_stride + feature * r.column_stride, case)
            x = x if x.is_float else x.convert("sitofp", F64)
            store(keys + 8 + 8 * index, select(x.equals(x), order_key(x) ^ _SIGN, for_nan))


def _walk(r: Any, roots: Value, depth: Value, keys: Value) -> list[Value]:
    """Where one row's votes lie, for each of a group's trees."""
    nodes = [Variable(load_word(roots, tree)) for tree in range(GROUP_TREES)]

    def step(node: Variable) -> Value:
        """Gives the key's offset, which is 0 only at a leaf."""
        at = r.nodes + 8 * node.value
        offset, first = (load(at + i, kind=I32).convert("zext", I64) for i in (16, 20))
        is_above = emit.builder().icmp_unsigned("<", load_word(at).ir, load_word(keys + offset).ir)
        node.value = first + Value(is_above).convert("zext", I64)
        return offset

    for _ in loop(emit.at_most(depth, _BLIND_LEVELS)):
        for node in nodes:
            step(node)
    left = Variable(depth - _BLIND_LEVELS)
    for _ in emit.loop_while(lambda: left.value > 0):
        left.value = select(reduce(operator.or_, map(step, nodes)) > 0, left.value - 1, 0)
    return [load_word(r.nodes, node.value) for node in nodes]


def _make_columns(r: Any, first: Value, rows: Value, columns: Value) -> None:
    """For each key, that of every row as an int32."""
    for index in loop(r.key_count - 1):
        feature, for_nan = (load_word(r.sources, 2 * index + i) for i in range(2))
        source, column = r.x + feature * r.column_stride, columns + _COLUMN_BYTES * index
        for row in loop(rows):
            store(column + 4 * row, load(source + (first + row) * r.row_stride, kind=F32))
        nan_key = emit.splat(for_nan.convert("trunc", I32) ^ -(2**31))
        for offset in range(0, _COLUMN_BYTES, VECTOR_BYTES):
            x = load(column + offset)
            bits = (x + 0.0).convert("bitcast", INTS)
            store(column + offset, select(x.equals(x), bits ^ (bits >> 31 & 2**31 - 1), nan_key))


def _scan(tests: Value, columns: Value, found: Value) -> None:
    """For each of a group's trees, store where each row's votes lie."""

    def read(at: Value) -> Any:
        return TreeTest._make(load(at + 4 * i, kind=I32) for i in range(len(TreeTest._fields)))

    start = Variable(tests)
    for tree in loop(GROUP_TREES):
        head, first = read(start.value), start.value + _TEST_BYTES
        start.value = first + _TEST_BYTES * head.bound.convert("zext", I64)
        leaves = [Variable(emit.splat(head.below)) for _ in range(SCAN_VECTORS)]
        for at in loop(start.value, start=first, step=_TEST_BYTES):
            test = read(at)
            column = columns + _COLUMN_BYTES * test.key.convert("zext", I64)
            bound, below, above = map(emit.splat, (test.bound, test.below, test.above))
            for index, leaf in enumerate(leaves):
                is_above = load(column + VECTOR_BYTES * index, kind=INTS) > bound
                leaf.value = select(is_above & leaf.value.equals(below), above, leaf.value)
        for index, leaf in enumerate(leaves):
            store(found + _COLUMN_BYTES * tree + VECTOR_BYTES * index, leaf.value)


def _vote(r: Any, group: Any, offsets: list[Value], scores: Value, combine: Combine) -> None:
    for target in loop(group.end_target, start=group.first_target):
        votes = [load(r.votes + 8 * target + offset, kind=F64) for offset in offsets]
        while len(votes) > 1:
            votes = list(map(combine, votes[::2], votes[1::2]))
        store(scores + 8 * target, combine(load(scores + 8 * target, kind=F64), votes[0]))


def _finish(r: Any, row: Value, scores: Value) -> None:
    for target in loop(r.targets):
        total = load(scores + 8 * target, kind=F64)
        total = select(total.equals(total), total, 0.0) / r.divisor.convert("sitofp", F64)
        total += load(r.base + 8 * target, kind=F64)
        for wide in emit.either(r.wide_out > 0):
            address = r.out + (8 if wide else 4) * (row * r.targets + target)
            store(address, total if wide else total.convert("fptrunc", F32))


def walk(combination: str) -> Any:
    combine, nothing = COMBINATIONS[combination]
    fields = len(TreeGroup._fields)

    @emit.inner
    def score_block(r: Any, first: Value, rows: Value, scratch: Value) -> None:
        """Group by group, so that a group's nodes stay in the cache for all the rows."""
        stride, scores = 8 * (r.key_count + r.targets), scratch + 8 * r.key_count
        found = scratch + stride * r.block_rows + 63 & -64
        columns = found + _COLUMN_BYTES * GROUP_TREES
        scans = select(rows >= _FEWEST_SCANNED, r.scans, 0)
        with emit.when(scans > 0):
            _make_columns(r, first, rows, columns)
        for row in loop(rows):
            with emit.when(scans < r.group_count):
                _make_keys(r, first + row, scratch + row * stride)
            for target in loop(r.targets):
                store(scores + row * stride + 8 * target, constant(nothing, F64))
        for index in loop(r.group_count):
            entry = r.groups + 8 * (fields + GROUP_TREES) * index
            group = TreeGroup._make(load_word(entry, i) for i in range(fields))
            for is_scanned in emit.either((scans > 0) & (group.first_test >= 0)):
                if is_scanned:
                    _scan(r.tests + _TEST_BYTES * group.first_test, columns, found)
                for row in loop(rows):
                    if is_scanned:
                        places = (found + _COLUMN_BYTES * i + 4 * row for i in range(GROUP_TREES))
                        offsets = [load(at, kind=I32).convert("sext", I64) for at in places]
                    else:
                        offsets = _walk(r, entry + 8 * fields, group.depth, scratch + row * stride)
                    _vote(r, group, offsets, scores + row * stride, combine)
        for row in loop(rows):
            _finish(r, first + row, scores + row * stride)

    lesser = emit.lesser

    def kernel(record: int, task: int, scratch: int) -> int:
        r = read_forest(record)
        first = task * r.task_rows
        end = lesser(first + r.task_rows, r.rows)
        while first < end:
            score_block(r, first, lesser(r.block_rows, end - first), scratch)
            first += r.block_rows
        return 0

    return kernel
