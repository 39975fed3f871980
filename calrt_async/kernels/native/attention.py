"""Attention as one kernel: a few rows of scores at a time, which never leave the cache."""

import math
from typing import Any

from calrt_async.kernels.native import emit, functions
from calrt_async.kernels.native.emit import (
    Value,
    Variable,
    inner,
    lesser,
    load,
    loop,
    reader,
    store,
)
from calrt_async.kernels.native.movement import pack_panels
from calrt_async.kernels.native.rows import exponentiate
from calrt_async.kernels.native.sweep import ceil_div
from calrt_async.kernels.native.tile import multiply, padded
from calrt_async.kernels.records import ATTENTION_ROWS, AttentionRecord

read_attention = reader(AttentionRecord)


def _exp_or_zero(x: Value) -> Value:
    """Subnormal weights would slow the product that follows many times over."""
    return functions.exp_negative(x, functions.EXP_SUBNORMAL)


@inner
def weigh(a: Any, scores: Value, stride: Value, rows: Value, mask: Value, totals: Value) -> None:
    """Turn scores into unnormalised weights, and keep each row's total.

    Each stage covers all rows, so that the latency of one row's total hides behind the next.
    """
    scale = emit.splat_bits(a.scale)
    for masked in emit.either(~a.mask.equals(0)):
        for row in loop(rows):
            highest = Variable(emit.floats(-math.inf))
            for index, lanes in emit.vectors(a.keys):
                score = emit.rounded("fmul", load(scores + row * stride + 4 * index), scale)
                if masked:
                    score += load(mask + row * a.mask_row + 4 * index, lanes)
                if lanes is not None:
                    score = emit.select(lanes, score, -math.inf)
                store(scores + row * stride + 4 * index, score)
                highest.value = emit.at_least(highest.value, score)
            store(totals + row * emit.VECTOR_BYTES, emit.across(highest.value, emit.at_least))
    for row in loop(rows):
        line, total = scores + row * stride, totals + row * emit.VECTOR_BYTES
        store(total, exponentiate(line, line, a.keys, load(total), _exp_or_zero))


@inner
def deliver(a: Any, sums: Value, stride: Value, rows: Value, totals: Value, out: Value) -> None:
    for row in loop(rows):
        total = load(totals + row * emit.VECTOR_BYTES)
        blank = functions.is_nan(total) & emit.splat(~a.zero_masked_rows.equals(0))
        share = 1.0 / total
        for index, lanes in emit.vectors(a.value_depth):
            y = load(sums + row * stride + 4 * index) * share
            store(out + row * a.out_row + 4 * index, emit.select(blank, 0.0, y), lanes)


def attention() -> Any:
    vector_bytes = emit.VECTOR_BYTES

    def kernel(record: int, task: int, scratch: int) -> int:
        a = read_attention(record)
        rest, block = divmod(task, ceil_div(a.queries, a.query_block))
        batch, head = divmod(rest, a.heads)
        score_stride, sum_stride = 4 * padded(a.keys), 4 * padded(a.value_depth)
        keys = scratch
        values = keys + a.depth * score_stride
        scores = values + a.keys * sum_stride
        sums = scores + ATTENTION_ROWS * score_stride
        totals = sums + ATTENTION_ROWS * sum_stride
        spare = totals + ATTENTION_ROWS * vector_bytes

        k, v = a.k + batch * a.k_batch + head * a.k_head, a.v + batch * a.v_batch + head * a.v_head
        pack_panels(keys, k, a.k_row, a.k_column, a.depth, a.keys)
        pack_panels(values, v, a.v_row, a.v_column, a.keys, a.value_depth)
        end = lesser((block + 1) * a.query_block, a.queries)
        for row in range(block * a.query_block, end, ATTENTION_ROWS):
            rows = lesser(ATTENTION_ROWS, end - row)
            q = a.q + batch * a.q_batch + head * a.q_head + row * a.q_row
            mask = a.mask + batch * a.mask_batch + head * a.mask_head + row * a.mask_row
            out = a.out + batch * a.out_batch + head * a.out_head + row * a.out_row
            multiply(a.tile, q, a.q_row, rows, a.depth, keys, a.keys, scores, spare)
            weigh(a, scores, score_stride, rows, mask, totals)
            multiply(a.tile, scores, score_stride, rows, a.keys, values, a.value_depth, sums, spare)
            deliver(a, sums, sum_stride, rows, totals, out)
        return 0

    return kernel
