"""Takes attention operators apart into views, a rotation, the cache's update and `Attend`.

A present is made straight from its past, in their own dtype, and masks and lengths once for all
layers. That is the form in which `cached_layers` finds a cache that a session can keep in place.
A node with an option that `Attend` lacks stays as it is, and runs in numpy.
"""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from calrt_async.compiler import head_ops
from calrt_async.compiler.attention_ops import CACHE_DTYPES, Append, Attend
from calrt_async.compiler.draft import Call, Editor
from calrt_async.compiler.failures import raise_for
from calrt_async.compiler.passes.repeated_heads import find_stored
from calrt_async.core.dtypes import BOOL, FLOAT32, HALVES, INT32, INT64, ONNX_NUMBERS
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import CalrtError, ModelError
from calrt_async.kernels.records import ATTENTION_DEPTH
from calrt_async.ops.attention import DOUBLE_PRECISION, Attention
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add, Sub, Where
from calrt_async.ops.group_query_attention import GroupQueryAttention, Inputs
from calrt_async.ops.layout import Concat, Split
from calrt_async.ops.multi_head_attention import MultiHeadAttention
from calrt_async.ops.reductions import ReduceSum
from calrt_async.ops.shapes import Shape

_MOST_HEADS = 1 << 16  # a constant is made for each, before any shape has borne their count out


def take_apart(edit: Editor, call: Call) -> Sequence[str] | None:
    op = call.op
    if type(op) not in (Attention, GroupQueryAttention, MultiHeadAttention):
        return None
    dtype = edit.scope.dtype(call.inputs[0])
    if dtype is None or dtype not in (FLOAT32, *HALVES) or any(map(edit.is_used, call.outputs[3:])):
        return None
    parts = _Parts(edit, dtype)
    if isinstance(op, Attention):
        return _attention(parts, op, *call.inputs)
    if isinstance(op, MultiHeadAttention):
        return _multi_head(parts, op, *call.inputs)
    assert isinstance(op, GroupQueryAttention)
    try:
        inputs = op.named([name or None for name in call.inputs])
    except CalrtError as error:
        raise_for(call.node, error, ModelError)
    return _group_query(parts, op, inputs)


class _Parts:
    """Adds the calls for one node, whose query has `dtype`."""

    def __init__(self, edit: Editor, dtype: np.dtype) -> None:
        self.edit, self.scope, self.dtype = edit, edit.scope, dtype

    def emit(self, op: Operator, *inputs: str, dtype: np.dtype | None = None) -> str:
        return self.emit_many(op, inputs, 1, dtype)[0]

    def emit_many(
        self, op: Operator, inputs: Sequence[str], count: int, dtype: np.dtype | None = None
    ) -> list[str]:
        """Results have the dtype of the first input by default, and no known shape."""
        dtype = self.scope.dtype(inputs[0]) if dtype is None else dtype
        names = self.edit.emit_many(op, inputs, count)
        self.scope.types.update((name, TensorInfo(name, dtype, None)) for name in names)
        return names

    def shared(self, op: Operator, *inputs: str, dtype: np.dtype = FLOAT32) -> str:
        """Emitted once for all the layers that ask for it."""
        key = (op if attrs.has(type(op)) else type(op), inputs)
        if key not in self.edit.notes:
            self.edit.notes[key] = self.emit(op, *inputs, dtype=dtype)
        return self.edit.notes[key]

    def number(self, value: float) -> str:
        return self.scope.derive(("number", value), lambda: np.array(value, FLOAT32))

    def rank(self, name: str) -> int | None:
        shape = self.scope.shape(name)
        return None if shape is None else len(shape)

    def cast(self, name: str | None, to: np.dtype = FLOAT32) -> str:
        if not name or self.scope.has_dtype(name, to):
            return name or ""
        return self.shared(Cast(to=ONNX_NUMBERS[to]), name, dtype=to)

    def in_heads(self, name: str, heads: int) -> str:
        """Its depth may be all that tells that of a cache."""
        result, shape = self.emit(head_ops.SplitHeads(heads), name), self.scope.shape(name)
        if shape is not None and len(shape) == 3 and isinstance(shape[2], int):
            shape = (shape[0], heads, shape[1], shape[2] // heads)
            self.scope.types[result] = TensorInfo(result, self.scope.dtype(name), shape)
        return result

    def keys_and_values(self, k: str, v: str, heads: int, *, has_past: bool) -> list[str]:
        """In heads, which they already are if `heads` is 0."""
        keeps_them = has_past or any(map(self.edit.is_used, self.edit.origin.outputs[1:]))
        found = None if keeps_them else find_stored(self.edit, k, v, heads)
        if found is None:
            return [self.in_heads(name, heads) if heads else name for name in (k, v)]
        stored = self.emit_many(found.op, found.inputs, 2, self.scope.dtype(k))
        self.scope.types[stored[1]] = TensorInfo(stored[1], self.scope.dtype(v), None)
        return stored

    def split(self, name: str, *heads: int) -> list[str]:
        split = Split(axis=1, split=heads, output_count=len(heads))
        return self.emit_many(split, [name], len(heads))

    def joined(self, past: str, new: str) -> str:
        return self.emit(Concat(axis=2), past, new, dtype=self.scope.dtype(new)) if past else new

    def sum(self, first: str, second: str) -> str:
        return self.shared(Add(), first, second) if first and second else first or second

    def attend(self, op: Attend, q: str, k: str, v: str, *others: str) -> str:
        if not any(all(self.scope.has_dtype(x, dtype) for x in (k, v)) for dtype in CACHE_DTYPES):
            k, v = self.cast(k), self.cast(v)
        return self.emit(op, self.cast(q), k, v, *others)

    def results(self, y: str, *presents: str, joins_heads: bool = True) -> list[str]:
        """They take over what is known of the node's outputs."""
        y = self.emit(head_ops.JoinHeads(), y) if joins_heads else y
        names = [self.cast(y, self.dtype), *presents]
        for name, output in zip(names, self.edit.origin.outputs, strict=False):
            if self.scope.shape(name) is None:
                shape = self.scope.shape(output)
                self.scope.types[name] = TensorInfo(name, self.scope.dtype(name), shape)
        return names


def _group_query(parts: _Parts, op: GroupQueryAttention, x: Inputs) -> list[str] | None:
    if op.kv_cache_bit_width or x.query_counts or op.local_window_size == 0:
        return None
    if parts.dtype not in CACHE_DTYPES or (op.sliding_window_cache and x.bias):
        return None
    if op.num_heads > _MOST_HEADS:
        return None
    scope = parts.scope
    lengths = _count_keys(parts, x.last_keys)
    q, k, v = _group_query_heads(parts, op, x, lengths)
    nothing = scope.derive(("no past", parts.dtype), lambda: np.empty((0,) * 4, parts.dtype))
    pairs = ((x.past_key or nothing, parts.cast(k, parts.dtype)), (x.past_value or nothing, v))
    if op.sliding_window_cache:
        slide = head_ops.SlideCache(op.local_window_size)
        slid = [parts.emit_many(slide, (*xs, lengths, x.total), 3, parts.dtype) for xs in pairs]
        presents, read, (lengths, _) = zip(*slid, strict=True)
        scope.types[lengths] = TensorInfo(lengths, INT32, None)
    else:
        appended = [parts.emit(Append(), *xs, lengths, x.total, dtype=parts.dtype) for xs in pairs]
        presents = read = tuple(appended)
    if mask := parts.cast(x.bias):  # The past may be a buffer, and longer than the total.
        mask = parts.emit(head_ops.PadMask(), mask, read[0], x.total)
    sinks = parts.cast(x.sinks)
    if not sinks and op.smooth_softmax == 1:
        sinks = scope.derive(("sinks", op.num_heads), lambda: np.zeros(op.num_heads, FLOAT32))
    attend = Attend(
        scale=op.scale or None,
        softcap=max(op.softcap, 0),
        causal=bool(op.causal),
        window=max(op.local_window_size, 0),
        zero_masked_rows=True,
    )
    y = parts.attend(attend, q, read[0], read[1], mask, lengths, q if op.causal else "", sinks)
    return parts.results(y, *presents)


def _count_keys(parts: _Parts, last_keys: str) -> str:
    """Exports give `int32(sum(mask) - 1)`, each part of which would be a step in numpy."""
    edit, scope = parts.edit, parts.scope
    cast = edit.made_by(last_keys, Cast) if scope.has_dtype(last_keys, INT32) else None
    less = edit.made_by(cast.inputs[0], Sub) if cast else None
    if less and scope.scalar(less.inputs[1]) == 1 and parts.rank(less.inputs[1]) in (0, 1):
        total = edit.made_by(less.inputs[0], ReduceSum)
        mask, axis = total.inputs if total and len(total.inputs) == 2 else ("", "")
        if scope.has_dtype(mask, INT64) and parts.rank(mask) == 2 and scope.scalar(axis) in (1, -1):
            return parts.shared(head_ops.CountKeys(INT64, sums=True), mask, dtype=INT32)
    return parts.shared(head_ops.CountKeys(INT32, missing=1), last_keys, dtype=INT32)


def _group_query_heads(
    parts: _Parts, op: GroupQueryAttention, x: Inputs, lengths: str
) -> list[str]:
    """The queries, the new keys and the new values, as they are to be attended to."""
    heads, groups = op.num_heads, op.kv_num_heads

    def rotated(name: str) -> str:
        if not op.do_rotary:
            return name
        places = (x.positions, x.total) if x.positions else (lengths,)
        inputs = map(parts.cast, (name, x.cos, x.sin))
        return parts.emit(head_ops.Rotate(op.rotary_interleaved), *inputs, *places)

    if x.key:
        q, k, v = map(parts.in_heads, x[:3], (heads, groups, groups))
        q = parts.emit(head_ops.GroupQueries(), q, k, v)
    elif x.query_norm:
        q, k, v = parts.split(parts.in_heads(x.query, heads + 2 * groups), heads, groups, groups)
    else:  # one step turns both
        both, v = parts.split(parts.in_heads(x.query, heads + 2 * groups), heads + groups, groups)
        return [*parts.split(rotated(both), heads, groups), v]
    if x.query_norm:
        q = parts.emit(op.norms[0], parts.cast(q), parts.cast(x.query_norm))
        k = parts.emit(op.norms[1], parts.cast(k), parts.cast(x.key_norm))
    return [rotated(q), rotated(k), v]


def _multi_head(
    parts: _Parts,
    op: MultiHeadAttention,
    q: str,
    k: str = "",
    v: str = "",
    bias: str = "",
    padding: str = "",
    attention_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *for_beam_search: str,
) -> list[str] | None:
    rank = parts.rank(k)
    if not v or rank not in (3, 4) or any(for_beam_search) or bool(past_key) != bool(past_value):
        return None
    if not all(parts.scope.has_dtype(name, parts.dtype) for name in (k, v)):
        return None
    if bias:
        q, k, v = _biased(parts, bias, q, k, v, are_keys_new=rank == 3)
    q = parts.in_heads(q, op.num_heads)
    k, v = parts.keys_and_values(k, v, op.num_heads if rank == 3 else 0, has_past=bool(past_key))
    fresh = parts.emit(head_ops.CausalQueries(), q, k) if op.unidirectional == 1 else ""
    k, v = parts.joined(past_key, k), parts.joined(past_value, v)
    if padding:
        keys = () if parts.rank(padding) in (2, 3) else (k,)
        fill = parts.number(op.mask_filter_value)
        padding = parts.shared(head_ops.PaddingBias(), padding, fill, *keys)
    mask = parts.sum(padding, parts.cast(attention_bias))
    attend = Attend(scale=op.scale or None, causal=bool(fresh), zero_masked_rows=True)
    return parts.results(parts.attend(attend, q, k, v, mask, "", fresh), k, v)


def _biased(parts: _Parts, bias: str, q: str, k: str, v: str, are_keys_new: bool) -> list[str]:
    """The sums come before the heads are split, so that they fuse with the projections."""
    scope = parts.scope
    widths = [(scope.shape(name) or (None,))[-1] for name in (q, q, v)]
    if are_keys_new and all(isinstance(width, int) for width in widths):
        sizes = scope.constant(widths, INT64)
    else:
        last = v if are_keys_new else parts.emit(head_ops.JoinHeads(), v)
        each = [parts.emit(Shape(start=-1), name, dtype=INT64) for name in (q, q, last)]
        sizes = parts.emit(Concat(axis=0), *each)
    shares = parts.emit_many(Split(output_count=3), (bias, sizes), 3)
    results = [q, k, v]
    for index in range(3 if are_keys_new else 1):
        total = parts.emit(Add(), parts.cast(results[index]), parts.cast(shares[index]))
        results[index] = parts.cast(total, parts.dtype) if index else total
    return results


def _attention(
    parts: _Parts,
    op: Attention,
    q: str,
    k: str,
    v: str,
    mask: str = "",
    past_key: str = "",
    past_value: str = "",
    lengths: str = "",
) -> list[str] | None:
    scope, rank = parts.scope, parts.rank(q) if op.q_num_heads else 4
    if rank is None or op.softmax_precision == DOUBLE_PRECISION or (lengths and past_key):
        return None
    if bool(past_key) != bool(past_value) or (mask and scope.dtype(mask) is None):
        return None
    if not (scope.has_dtype(k, parts.dtype) and scope.has_dtype(v, FLOAT32, *HALVES)):
        return None
    if rank == 3 and min(op.q_num_heads, op.kv_num_heads) < 1:
        return None
    for name, heads in ((q, op.q_num_heads), (v, op.kv_num_heads)):
        width = (scope.shape(name) or (None,))[-1]
        if (
            isinstance(width, int)
            and not 0 < width // (heads if rank == 3 else 1) <= ATTENTION_DEPTH
        ):
            return None
    q = parts.in_heads(q, op.q_num_heads) if rank == 3 else q
    k, v = parts.keys_and_values(k, v, op.kv_num_heads if rank == 3 else 0, has_past=bool(past_key))
    new, k, v = k, parts.joined(past_key, k), parts.joined(past_value, v)
    width = (scope.shape(mask) or (None,))[-1]
    if scope.has_dtype(mask, BOOL):
        mask = parts.shared(Where(), mask, parts.number(0), parts.number(-math.inf))
    mask = parts.cast(mask)
    is_whole = isinstance(width, int) and (scope.shape(k) or ())[2:3] == (width,)
    if mask and op.pads_masks and not is_whole:
        mask = parts.emit(head_ops.PadMask(), mask, k)
    if lengths:
        lengths = parts.shared(head_ops.CountKeys(INT64, least=0), lengths, dtype=INT32)
    before, after = op.reach
    # With lengths, a row may have more queries than keys, and its first queries then see none.
    is_causal = after == 0 and not lengths
    if not is_causal and min(before, after) < math.inf:
        band = parts.emit(head_ops.Band(op), q, k, new, lengths, dtype=FLOAT32)
        mask = parts.sum(mask, band)
    attend = Attend(
        scale=op.scale,
        softcap=max(op.softcap, 0),
        causal=is_causal,
        window=int(before) + 1 if is_causal and before < math.inf else 0,
        zero_masked_rows=True,
    )
    y = parts.attend(attend, q, k, v, mask, lengths, new if is_causal else "")
    return parts.results(y, k, v, joins_heads=rank == 3)
