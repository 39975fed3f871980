"""The views and masks around attention."""

import numpy as np

from calrt_async.compiler.formulas import Composer, apply
from calrt_async.compiler.head_ops import (
    AsStored,
    CausalQueries,
    CountKeys,
    GroupQueries,
    JoinHeads,
    PaddingBias,
    PadMask,
    SplitHeads,
)
from calrt_async.compiler.internal_ops import Fused
from calrt_async.core.dtypes import FLOAT32, INT32
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.formula import Role
from calrt_async.ops.rotary import shape_in_heads
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import padded, reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.pointwise import evaluate, kernel_of
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.open_arrays import array_from
from calrt_async.planning.strides import View


def in_heads(x: View, heads: int) -> View:
    if x.rank == 4:
        return x
    shape, (row, token, element) = shape_in_heads(x, heads), x.strides
    return x.view(shape, (row, shape[3] * element, token, element))


def side_by_side(builder: Builder, x: View) -> View:
    rows, heads, tokens, depth = x.shape
    return reshaped(builder, x.transposed((0, 2, 1, 3)), (rows, tokens, heads * depth))


@lowers(SplitHeads)
def _split_heads(_builder: Builder, op: SplitHeads, _result: TensorType, x: View) -> View:
    return in_heads(x, op.heads)


@lowers(JoinHeads)
def _join_heads(builder: Builder, _op: JoinHeads, _result: TensorType, x: View) -> View:
    return side_by_side(builder, x)


@lowers(AsStored)
def _as_stored(
    _builder: Builder, op: AsStored, _result: object, *inputs: View
) -> list[View] | None:
    return None if op.detours(*inputs) else [x.view(x.shape, x.strides) for x in inputs[:2]]


@lowers(CausalQueries, GroupQueries)
def _checked_queries(_builder: Builder, _op: object, _result: object, q: View, *_: View) -> View:
    return q.view(q.shape, q.strides)


def _counting_kernel(op: CountKeys) -> KernelName:
    return "heads.count_keys", op.dtype.itemsize


@lowers(CountKeys, kernels=lambda op, *_: [_counting_kernel(op)])
def _count_keys(builder: Builder, op: CountKeys, result: TensorType, given: View) -> View:
    if not given.size:
        raise ModelError("the attention mask has no keys")
    out = builder.empty(INT32, result.shape)
    sweep(
        builder, "reduce", builder.kernels[_counting_kernel(op)], (*given.shape, 1)[:2],
        (out.address, given.address), ((4, 0), (*given.strides, 0)[:2]),
        nbytes=given.nbytes, settings=(op.missing, op.least), whole="columns",
    )  # fmt: skip
    return out


@lowers(PadMask)
def _pad_mask(builder: Builder, _op: PadMask, result: TensorType, mask: View, *_: View) -> View:
    if result.shape == mask.shape:
        return mask.view(mask.shape, mask.strides)
    widths = [(0, whole - own) for own, whole in zip(mask.shape, result.shape, strict=True)]
    hidden = builder.constant(np.array(-np.inf, FLOAT32))
    return padded(builder, mask, widths, hidden, range(mask.rank))


def _zero_between() -> Fused:
    composer = Composer()
    start, end, place, fill = map(composer.operand, range(4))
    if_not_late = apply("where", apply("float", start) > place, fill, 0)
    terms = composer.finish(apply("where", apply("float", end) > place, if_not_late, fill))
    roles: tuple[Role, ...] = ("tensor", "tensor", "tensor", "scalar")
    return Fused(terms, (INT32, INT32, FLOAT32, FLOAT32), roles, FLOAT32)


_ZERO_BETWEEN = _zero_between()


@lowers(PaddingBias, kernels=lambda *_: [kernel_of(_ZERO_BETWEEN)])
def _padding_bias(
    builder: Builder, _op: PaddingBias, result: TensorType, mask: View, fill: View, *_: View
) -> View:
    rows, _heads, _queries, keys = result.shape
    starts = builder.constant(np.zeros((), INT32))

    def by_row(first: int) -> View:
        return mask.narrowed(0, first, rows).view((rows, 1, 1, 1), (*mask.strides, 0, 0, 0))

    if mask.rank == 1:
        starts = by_row(rows) if mask.shape[0] == 2 * rows else starts
        ends, places = by_row(0), builder.constant(array_from((keys,), _count, keys))
    else:  # each mark is the end of a run that may hold its one key
        ends = reshaped(builder, mask, result.shape)
        places = builder.constant(np.zeros((), FLOAT32))
    return evaluate(builder, _ZERO_BETWEEN, (starts, ends, places, fill), result.shape)


def _count(keys: int) -> np.ndarray:
    return np.arange(keys, dtype=FLOAT32)
