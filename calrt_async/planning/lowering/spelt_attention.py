"""Attention that a model spells out. The kernel takes it if the shapes bear the pattern out.

Each function gives None if they do not, which includes all shapes that are wrong.
"""

from collections.abc import Sequence
from typing import Any

from calrt_async.compiler.attention_ops import Attention, Route
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import same
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.records import ATTENTION_DEPTH, ATTENTION_KEYS
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering import attention
from calrt_async.planning.lowering.copies import reshaped
from calrt_async.planning.shape_arithmetic import results_of
from calrt_async.planning.strides import View, coalesce


def attend_in_place(builder: Builder, op: Attention, inputs: Sequence[Any]) -> View | None:
    """Reads keys and values before they are repeated, transposed or widened."""
    types = list(inputs)
    for index, (part, arguments) in enumerate(op.parts[: op.preparing]):
        types += results_of(part, [types[i] for i in arguments], index in op.sizing)
    k, v, mask = inputs[1:4]
    if not (_fits(op, types) and _leads(k, op.keys, types) and _leads(v, op.values, types)):
        return None
    is_repeated = op.keys.repeat or op.values.repeat
    if k.dtype != v.dtype or (is_repeated and not _has_groups(inputs[0], k, v)):
        return None
    if mask and (cut := types[op.mask_end]) is not mask:
        if cut.shape[:-1] != mask.shape[:-1]:
            return None
        mask = builder.placed(mask).narrowed(-1, 0, cut.shape[-1])
    k = builder.placed(k)
    return _attend(builder, op, inputs, k if op.keys.turn else _turned(k), v, mask)


def attend_prepared(builder: Builder, op: Attention, values: Sequence[Any]) -> View | None:
    """`values` has the inputs, and the results of the preparing parts."""
    if not _fits(op, values):
        return None
    k = _turned(builder.placed(values[op.keys.end]))
    return _attend(builder, op, values, k, values[op.values.end], values[op.mask_end])


def _attend(
    builder: Builder, op: Attention, inputs: Sequence[View], k: View, v: View, mask: View | None
) -> View | None:
    settings = attention.scaled(op.attend, op.factors, inputs[4:])
    if settings is None:
        return None
    q, v = builder.placed(inputs[0]), builder.placed(v)
    *stack, queries, _ = q.shape
    shared = (q.shape[0], k.shape[1]) if _has_groups(q, k, v) else stack
    given = [q, *[x.broadcast((*shared, *x.shape[-2:])) for x in (k, v)]]
    if mask is not None:
        given.append(builder.placed(mask).broadcast((*stack, queries, k.shape[-2])))
    if q.rank == 4:
        return attention.attend(builder, settings, *given)
    extents, stacking = coalesce(stack, [x.strides for x in given])
    if len(extents) > 2:
        return None
    given = [
        x.view((*extents, 1, 1)[:2] + x.shape[-2:], (*own, 0, 0)[:2] + x.strides[-2:])
        for x, own in zip(given, stacking, strict=True)
    ]
    out = attention.attend(builder, settings, *given)
    return reshaped(builder, out, (*stack, *out.shape[2:]))


def _turned(x: View) -> View:
    return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _has_groups(q: View, k: View, v: View) -> bool:
    return q.rank == k.rank == v.rank == 4 and k.shape[1] == v.shape[1]


def _leads(x: TensorType, route: Route, types: Sequence[TensorType]) -> bool:
    """Whether the route does to `x` what it seems to."""
    shape = x.shape
    if route.repeat:
        _, expanded, joined = (types[index].shape for index in route.repeat)
        if len(shape) != 4 or len(expanded) != 5 or expanded[:2] + expanded[3:] != shape:
            return False
        shape = (shape[0], shape[1] * expanded[2], *shape[2:])
        if joined != shape:
            return False
    if len(route.turn) > 1:
        stacked, _, turned = (types[index].shape for index in route.turn)
        return stacked[-2:] == shape[-2:] and turned == (*shape[:-2], *shape[:-3:-1])
    return True


def _fits(op: Attention, types: Sequence[Any]) -> bool:
    q, k, v, mask = (types[index] for index in (0, op.keys.end, op.values.end, op.mask_end))
    given = [x for x in (q, k, v, mask) if x is not None]
    if any(x.dtype != FLOAT32 or not x.size for x in given) or min(q.rank, k.rank, v.rank) < 2:
        return False
    (*stack, queries, depth), (keys, value_depth) = q.shape, v.shape[-2:]
    wanted = [q.shape, (*stack, depth, keys), (*stack, keys, value_depth), (*stack, queries, keys)]
    if k.shape[-2:] != (depth, keys) or not all(map(_broadcasts, given, wanted)):
        return False
    if depth > ATTENTION_DEPTH or value_depth > ATTENTION_DEPTH:
        return False
    is_countable = keys <= ATTENTION_KEYS and q.size <= ATTENTION_KEYS
    return is_countable and op.softmax.axes(q.rank) == (q.rank - 1,)


def _broadcasts(x: TensorType, shape: Shape) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.rank <= len(shape) and all(same(own, 1) or own in (whole, 1) for own, whole in pairs)
