"""Steps of the attention kernel, on tensors or on a session's pages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from calrt_async.compiler.attention_ops import Append, Attend, AttendPages, Factor, InLines
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred, same
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels import records
from calrt_async.kernels.pages import POSITIONS, Part
from calrt_async.kernels.records import AppendRecord, AttentionRecord, float_bits
from calrt_async.kernels.target import target
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import COPY, dense, packed_along
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.sweep import ceil_div
from calrt_async.planning.strides import View, dense_strides

KERNELS = ("attention.attention",), ("attention_product.product",), ("attention_stream.stream",)
_ATTENTION, _PRODUCT, _STREAM = KERNELS

_NOTHING = View(FLOAT32, (1, 1, 1, 1), None, (0, 0, 0, 0), 0)  # the kernel skips a null input
_USUAL_KEYS = 512  # what a plan for pages expects, since it serves every length
_SOFTMAX_FLOPS = 30  # for each score
_MANY_COLUMNS = 900  # read a head's keys and values so often that a copy without gaps repays itself
_WIDEST_FACTOR = 2**16  # the kernel scales after the product, which a wider one may keep in range


@lowers(Attend, kernels=lambda *_: KERNELS)
def _attend(builder: Builder, op: Attend, _result: TensorType, *inputs: View) -> View:
    return attend(builder, op, *inputs)


def attend(
    builder: Builder,
    op: Attend,
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    lengths: View | None = None,
    fresh: View | None = None,
    sinks: View | None = None,
    *,
    rows: View = _NOTHING,
    masks: View = _NOTHING,
) -> View:
    """The inputs must suit `Attend.check`. With `rows`, `k` and `v` lie in each page."""
    (batches, heads, queries, depth), (_, groups, keys, value_depth) = q.shape, v.shape
    halves = k.dtype != FLOAT32
    q = packed_along(builder, q, -1)
    if halves:
        k, v = packed_along(builder, k, -1), packed_along(builder, v, -1)
    if rows is _NOTHING and heads // groups * queries > _MANY_COLUMNS * (1 + op.causal):
        k, v = (dense(builder, x.stored()).broadcast(x.shape) for x in (k, v))
    if mask is not None:
        mask = packed_along(builder, _in_lines(mask, keys), -1)
        mask = mask.broadcast((batches, heads, queries, keys))
    mask = mask or _NOTHING
    lengths, sinks = (dense(builder, x) if x else _NOTHING for x in (lengths, sinks))
    # Heads side by side is what the reshape that follows wants.
    out = builder.empty(FLOAT32, (batches, heads, queries, value_depth), (0, 2, 1, 3))

    flops = batches * heads * queries * keys * (2 * (depth + value_depth) + _SOFTMAX_FLOPS)
    nbytes = sum([x.nbytes for x in (q, k, v, out)])
    cut = _cut(batches * groups, heads // groups, queries, keys, value_depth, flops, nbytes)
    is_single = queries == 1
    partials = builder.empty(FLOAT32, (cut.partials,)) if is_single else _NOTHING
    scale = 1 / math.sqrt(pinned(depth)) if op.scale is None else op.scale
    window = min(op.window, records.ATTENTION_KEYS) if op.causal else 0
    k_column, v_column = (x.dtype.itemsize if x.has_packed(3) else x.strides[3] for x in (k, v))
    record = AttentionRecord(
        phase=records.ATTEND, product=builder.kernels[_PRODUCT], copy=builder.kernels[COPY],
        stream=builder.kernels[_STREAM], tasks=cut.tasks,
        scale=float_bits(scale), softcap=float_bits(abs(op.softcap)),
        causal=op.causal, window=window,
        zero_masked_rows=op.zero_masked_rows, zero_nan_rows=op.zero_nan_rows,
        batches=batches, groups=groups, group_heads=heads // groups, queries=queries, keys=keys,
        fresh=(fresh or q).shape[2], depth=depth, value_depth=value_depth, halves=halves,
        shares=cut.shares, partials=partials.address, lengths=lengths.address,
        sinks=sinks.address, rows=rows.address, masks=masks.address,
        q=q.address, q_batch=q.strides[0], q_head=q.strides[1], q_row=q.strides[2],
        k=k.address, k_batch=k.strides[0], k_head=k.strides[1], k_row=k.strides[2],
        v=v.address, v_batch=v.strides[0], v_head=v.strides[1], v_row=v.strides[2],
        k_column=k_column, v_column=v_column,
        out=out.address, out_batch=out.strides[0], out_head=out.strides[1], out_row=out.strides[2],
        mask=mask.address,
        mask_batch=mask.strides[0], mask_head=mask.strides[1], mask_row=mask.strides[2],
    )  # fmt: skip
    builder.add("attention", builder.kernels[_ATTENTION], cut.tasks, record, flops, nbytes)
    if is_single and not same(cut.merges, 0):
        record = record._replace(phase=records.MERGE, tasks=cut.merges)
        builder.add("attention", builder.kernels[_ATTENTION], cut.merges, record, 0, out.nbytes)
    return out


def scaled(op: Attend, factors: Sequence[Factor], numbers: Sequence[View]) -> Attend | None:
    """`op` with these factors applied, if they are known now and the kernel can stand for them."""
    if not factors:
        return op
    scale = cap = 1.0
    for factor, x in zip(factors, numbers, strict=False):
        if x.value is None or x.size != 1 or x.rank > 2 or x.dtype != FLOAT32:
            return None
        number = pinned(later(np.ndarray.item, x.value))
        if not _is_moderate(number):
            return None
        number = 1 / number if factor.divides else number
        scale, cap = scale * number, cap * number if factor.is_cap else cap
    if not (_is_moderate(scale) and _is_moderate(cap)):
        return None
    return attrs.evolve(op, scale=scale, softcap=cap if any(f.is_cap for f in factors) else 0.0)


def _is_moderate(factor: float) -> bool:
    return 1 / _WIDEST_FACTOR <= abs(factor) <= _WIDEST_FACTOR


def _in_lines(mask: View, keys: int) -> View:
    """With all of its keys, but without what it only repeats, in case it has to be copied."""
    mask = mask.broadcast((*mask.shape[:-1], keys))
    pairs = zip(mask.shape[:-1], mask.strides, strict=False)
    return mask.view((*[1 if same(stride, 0) else n for n, stride in pairs], keys), mask.strides)


@lowers(InLines)
def _lined_up(builder: Builder, _op: InLines, result: TensorType, x: View) -> View:
    return packed_along(builder, x.stored(), -1).broadcast(result.shape) if x.rank else x


class _Cut(NamedTuple):
    tasks: int
    shares: int
    merges: int
    """Tasks of the step that merges the shares."""
    partials: int
    """Floats that are kept for it."""


@deferred
def _cut(
    groups: int, group_heads: int, queries: int, keys: int, depth: int, flops: int, nbytes: int
) -> _Cut:
    """`groups` counts the key heads of all batches, and `depth` is that of the values."""
    units = groups * ceil_div(group_heads * queries, records.ATTENTION_COLUMNS)
    wanted = count_tasks(flops, nbytes, each_core=2) if queries == 1 and keys > POSITIONS else 1
    shares = 1
    while units * shares < wanted and shares < records.ATTENTION_SPANS:
        shares *= 2
    if shares == 1:
        return _Cut(min(units, count_tasks(flops, nbytes, each_core=16)), 1, 0, 0)
    state = records.ATTENTION_STATE_VECTORS * target().lanes + target().padded(depth)
    partials = groups * group_heads * records.ATTENTION_SPANS * state
    return _Cut(units * shares, shares, min(units, count_tasks(0, partials)), partials)


@lowers(Append, kernels=lambda *_: KERNELS)
def _append(
    builder: Builder, _op: Append, result: TensorType, past: View, new: View, lengths: View, _: View
) -> View:
    out = builder.empty(result.dtype, result.shape)
    _add_append(builder, out, new, past=past, lengths=dense(builder, lengths))
    return out


@lowers(AttendPages, kernels=lambda *_: KERNELS)
def _attend_pages(
    builder: Builder,
    op: AttendPages,
    _result: TensorType,
    q: View,
    new_keys: View,
    new_values: View,
    rows: View,
    masks: View | None = None,
    _fresh: View | None = None,
    sinks: View | None = None,
    *numbers: View,
) -> View:
    settings = scaled(op.attend, op.factors, numbers)
    if settings is None:
        raise ModelError("the scale of its scores does not suit a cache that is kept in place")
    k, v = (_in_page(part, q.shape[0]) for part in (op.keys, op.values))
    rows, masks = dense(builder, rows), dense(builder, masks or _NOTHING)
    _add_append(builder, k, new_keys, rows=rows)
    _add_append(builder, v, new_values, rows=rows)
    return attend(builder, settings, q, k, v, sinks=sinks, rows=rows, masks=masks)


def _in_page(part: Part, batches: int) -> View:
    _, *strides = dense_strides((1, part.groups, POSITIONS, part.depth), part.dtype.itemsize)
    shape = (batches, part.groups, _USUAL_KEYS, part.depth)
    return View(part.dtype, shape, None, (0, *strides), part.offset)


def _add_append(
    builder: Builder,
    out: View,
    new: View,
    *,
    past: View = _NOTHING,
    lengths: View = _NOTHING,
    rows: View = _NOTHING,
) -> None:
    batches, groups, fresh, depth = new.shape
    nbytes = 2 * (out if rows is _NOTHING else new).nbytes
    tasks = _append_tasks(batches * groups, nbytes)
    record = AppendRecord(
        phase=records.APPEND, copy=builder.kernels[COPY], tasks=tasks,
        batches=batches, groups=groups, depth=depth, item=new.dtype.itemsize,
        lengths=lengths.address, rows=rows.address, out=out.address, keys=out.shape[2],
        past=past.address, past_keys=past.shape[2], past_batch=past.strides[0],
        past_head=past.strides[1], past_row=past.strides[2], past_column=past.strides[3],
        new=new.address, fresh=fresh, new_batch=new.strides[0],
        new_head=new.strides[1], new_row=new.strides[2], new_column=new.strides[3],
    )  # fmt: skip
    builder.add("copy", builder.kernels[_ATTENTION], tasks, record, 0, nbytes)


@deferred
def _append_tasks(units: int, nbytes: int) -> int:
    return min(units, count_tasks(0, nbytes, each_core=4))
