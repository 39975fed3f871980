"""Element-wise formulas, run by themselves or on the sums of another kernel."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.internal_ops import Fused
from calrt_async.core import limits
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels.formula import MAX_OPERANDS, Formula
from calrt_async.kernels.loader import kernel
from calrt_async.ops.activations import Clip
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import broadcast
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense
from calrt_async.planning.lowering.lookup import Sums, lowers, try_kernels
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, coalesce

_COSTLY_TERMS = {
    "exp": 12, "expm1_negative": 18, "sigmoid": 20, "erf": 20, "tanh": 20, "div": 6, "sqrt": 6,
    "literal": 0,
}  # fmt: skip


def lower(
    builder: Builder, op: Operator, inputs: Sequence[View | None], results: Sequence[TensorType]
) -> Sequence[View]:
    lowered = try_kernels(builder, op, inputs, results)
    if isinstance(lowered, Sums):
        return [finish(builder, lowered, results[0].shape, (), [], results[0].dtype)]
    return lowered


def fused(builder: Builder, op: Fused, inputs: Sequence[Any]) -> View:
    operands = [builder.placed(x) for x in inputs[op.arity :]]
    types: list[TensorType] = [*operands]
    if op.producer is not None:
        op.producer.check(*inputs[: op.arity])
        types.insert(0, op.producer.infer_types(*inputs[: op.arity])[0])
        limits.check_size(types[0].shape, types[0].dtype.itemsize)
    for x, dtype in zip(types, op.dtypes, strict=True):
        if x.dtype != dtype:
            raise ModelError(f"an input is {x.dtype}, but the model declares {dtype}")
    shape = broadcast(*[x.shape for x in types])
    if op.producer is not None:
        first = types[0]
        lowered = try_kernels(builder, op.producer, inputs[: op.arity], [first])
        if not isinstance(lowered, Sums):
            operands.insert(0, lowered[0])
        elif shape == first.shape:
            return finish(builder, lowered, shape, op.formula, operands, op.result)
        else:
            operands.insert(0, finish(builder, lowered, first.shape, (), [], first.dtype))
    return evaluate(builder, op.formula, operands, shape, op.result)


@lowers(*formulas.OPERATORS)
def _unfused(builder: Builder, op: Operator, result: TensorType, *inputs: Any) -> View | None:
    operands = [x for x in inputs if x is not None]
    last = operands[-1].value
    exponent = last.item() if last is not None and last.size == 1 else None
    expression = formulas.expression(op, [x.dtype for x in operands], exponent)
    if expression is None or len(operands) > MAX_OPERANDS:
        return None
    composer, indices = formulas.Composer(), iter(range(len(operands)))
    symbols = [None if x is None else composer.operand(next(indices)) for x in inputs]
    if type(op) is Clip:
        operands[1:] = [bound.view((), ()) for bound in operands[1:]]
    formula = composer.finish(expression[0](*symbols))
    return evaluate(builder, formula, operands, result.shape, result.dtype)


def evaluate(
    builder: Builder, formula: Formula, operands: Sequence[View], shape: Shape, dtype: np.dtype
) -> View:
    """The result lies in memory as the largest operand does."""
    size = math.prod(shape)
    if not size:
        return builder.empty(dtype, shape)
    order = max(operands, key=_stored_size).broadcast(shape).order()
    out = builder.empty(dtype, shape, order)
    inner = next((axis for axis in reversed(order) if shape[axis] > 1), None)
    values = [out, *[_readable(builder, x, shape, inner, order) for x in operands]]
    builder.may_overwrite(out, values[1:])
    extents, strides = coalesce(shape, [x.strides for x in values], order)
    kinds = [(x.dtype, _variation(own)) for x, own in zip(values[1:], strides[1:], strict=True)]
    function, cost = _formula_kernel(formula, tuple(kinds), dtype)
    addresses, nbytes = [x.address for x in values], out.nbytes + sum([x.nbytes for x in operands])
    flops = cost * size
    sweep(builder, "elementwise", function, extents, addresses, strides, flops=flops, nbytes=nbytes)
    return out


def finish(
    builder: Builder,
    sums: Sums,
    shape: Shape,
    formula: Formula,
    operands: Sequence[View],
    dtype: np.dtype,
) -> View:
    """Launch `sums` with a formula whose first operand they are."""
    *row_axes, column_axis = sums.order
    inner = column_axis if shape[column_axis] > 1 else None
    kinds = [(sums.dtype, "sums")]
    words: list[int] = []
    readable = []
    for operand in operands:
        readable.append(x := _readable(builder, operand, shape, inner, sums.order))
        extents, (steps,) = coalesce(shape, [x.strides], row_axes)
        if len(extents) > 1:  # its rows are not evenly spaced, so it takes a pass of its own
            plain = finish(builder, sums, shape, (), [], sums.dtype)
            return evaluate(builder, formula, [plain, *operands], shape, dtype)
        strides = (steps[0] if steps else 0, 0 if inner is None else x.strides[inner])
        kinds.append((x.dtype, _variation(strides)))
        words += (x.address, *strides)
    out = builder.empty(dtype, shape, sums.order)
    builder.may_overwrite(out, readable)
    function, _ = _formula_kernel(formula, tuple(kinds), dtype)
    sums.launch(
        function, [out.address, shape[column_axis] * dtype.itemsize, dtype.itemsize, *words]
    )
    return out


def _stored_size(x: View) -> int:
    return math.prod([extent for extent, stride in zip(x.shape, x.strides, strict=True) if stride])


def _readable(
    builder: Builder, x: View, shape: Shape, inner: int | None, order: Sequence[int]
) -> View:
    """`x` broadcast to `shape`, and either contiguous or constant along the axis `inner`."""
    spread = x.broadcast(shape)
    if inner is None or spread.strides[inner] in (0, x.dtype.itemsize):
        return spread
    stored = tuple([n if stride else 1 for n, stride in zip(shape, spread.strides, strict=True)])
    return dense(builder, spread.view(stored, spread.strides), order).broadcast(shape)


def _variation(strides: Sequence[int]) -> str:
    if strides and strides[-1]:
        return "column" if len(strides) > 1 and not strides[-2] else "full"
    return "row" if len(strides) > 1 and strides[-2] else "fixed"


@cache
def _formula_kernel(
    formula: Formula, operands: tuple[tuple[np.dtype, str], ...], result: np.dtype
) -> tuple[int, int]:
    """The block function, and about how many operations it spends on an element."""
    named = tuple((dtype.name, varies) for dtype, varies in operands)
    cost = sum(_COSTLY_TERMS.get(term.operation, 1) for term in formula)
    return kernel("elementwise.formula", formula, named, result.name), cost
