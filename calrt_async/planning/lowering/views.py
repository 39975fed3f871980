"""Operators that only change how a tensor is looked at."""

from itertools import accumulate

from calrt_async.core.tensors import TensorType
from calrt_async.ops.base import Operator
from calrt_async.ops.layout import Expand, Split, Transpose
from calrt_async.ops.shapes import ConstantOfShape
from calrt_async.ops.slicing import Slice
from calrt_async.ops.views import Flatten, Identity, Reshape, Squeeze, Unsqueeze
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copied, reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.strides import View


@lowers(Reshape, Flatten, Squeeze, Unsqueeze, Identity)
def _reshape(builder: Builder, _op: Operator, result: TensorType, x: View, *_: View) -> View:
    return reshaped(builder, x, result.shape)


@lowers(Transpose)
def _transpose(_builder: Builder, op: Transpose, _result: TensorType, x: View) -> View:
    return x.transposed(op.order(x.rank))


@lowers(Expand)
def _expand(_builder: Builder, _op: Expand, result: TensorType, x: View, _shape: View) -> View:
    return x.view(x.shape, x.strides).broadcast(result.shape)


@lowers(ConstantOfShape)
def _fill(builder: Builder, op: ConstantOfShape, result: TensorType, _shape: View) -> View:
    return builder.constant(op.value.reshape(())).broadcast(result.shape)


@lowers(Slice)
def _slice(builder: Builder, op: Slice, result: TensorType, x: View, *bounds: View) -> View:
    spans = op.spans(x, *bounds)
    pairs = list(zip(spans, x.strides, strict=True))
    strides = tuple([kept.step * stride for kept, stride in pairs])
    y = x.view(result.shape, strides, sum([kept.start * stride for kept, stride in pairs]))
    # Later calls reach into a value by unsigned offsets, so a reversed view must not get to them.
    return copied(builder, y) if any(kept.step < 0 for kept in spans) else y


@lowers(Split)
def _split(_builder: Builder, op: Split, _result: TensorType, x: View, *split: View) -> list[View]:
    sizes = op.sizes(x, *split)
    starts = accumulate(sizes, initial=0)
    return [
        x.narrowed(op.axis, start if size else 0, size)
        for start, size in zip(starts, sizes, strict=False)
    ]
