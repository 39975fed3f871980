"""Element-wise formulas, run by themselves or on the sums of another kernel."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler import exact_formulas, formulas
from calrt_async.compiler.internal_ops import Fused, PackedProduct
from calrt_async.core import limits
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import nominal, same
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.formula import MAX_OPERANDS, Role
from calrt_async.ops.activations import Clip
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import broadcast
from calrt_async.ops.elementwise import Pow
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense
from calrt_async.planning.lowering.lookup import Declared, Sums, lowers, try_kernels
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View, coalesce

_COSTLY_TERMS = {
    "exp": 12, "expm1_negative": 18, "sigmoid": 20, "erf": 20, "tanh": 20, "div": 6, "sqrt": 6,
    "softplus": 30, "log": 60, "log1p": 60, "sin": 40, "cos": 40, "quotient": 200, "remainder": 200,
    "modulo": 200, "literal": 0,
}  # fmt: skip


def plain(dtype: np.dtype) -> Fused:
    """The formula that stores sums as they are."""
    return Fused((), (dtype,), ("sums",), dtype)


def on_floats(function: Callable[..., formulas.Symbol], *roles: Role) -> Fused:
    return attrs.evolve(on_tensors(function, FLOAT32, *[FLOAT32] * len(roles)), roles=roles)


def on_tensors(
    function: Callable[..., formulas.Symbol], result: np.dtype, *dtypes: np.dtype
) -> Fused:
    composer = formulas.Composer()
    terms = composer.finish(function(*map(composer.operand, range(len(dtypes)))))
    return Fused(terms, dtypes, tuple[Role, ...]("tensor" for _ in dtypes), result)


def computed(builder: Builder, formula: Fused, *operands: View) -> View:
    return evaluate(builder, formula, operands, broadcast(*[x.shape for x in operands]))


def kernel_of(op: Fused) -> KernelName:
    operands = tuple(zip(map(_name_of, op.dtypes), op.roles, strict=True))
    return "elementwise.formula", op.formula, operands, _name_of(op.result)


def lower(
    builder: Builder, op: Operator, inputs: Sequence[View | None], results: Sequence[TensorType]
) -> Sequence[View]:
    lowered = try_kernels(builder, op, inputs, results)
    return [stored(builder, lowered, results[0].shape)] if isinstance(lowered, Sums) else lowered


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
    shape = broadcast(*[x.shape for x in types if x.shape] or [()])
    if op.producer is not None:
        first = types[0]
        lowered = try_kernels(builder, op.producer, inputs[: op.arity], [first])
        if not isinstance(lowered, Sums):
            operands.insert(0, lowered[0])
        elif shape == first.shape:
            return finish(builder, lowered, shape, op, operands)
        else:
            operands.insert(0, stored(builder, lowered, first.shape))
    return evaluate(builder, op, operands, shape)


def as_formula(op: Operator, inputs: Sequence[Any], last: Any) -> Fused | None:
    """One element-wise operator by itself. `last` is its last input, if that is known."""
    dtypes = tuple([x.dtype for x in inputs if x is not None])
    is_power = type(op) is Pow and isinstance(last, np.ndarray) and last.size == 1
    exponent = last.item() if is_power else None
    expression = formulas.expression(op, dtypes, exponent) or exact_formulas.expression(op, dtypes)
    if expression is None or len(dtypes) > MAX_OPERANDS:
        return None
    composer, indices = formulas.Composer(), iter(range(len(dtypes)))
    symbols = [None if x is None else composer.operand(next(indices)) for x in inputs]
    roles = tuple[Role, ...]("tensor" for _ in dtypes)
    return Fused(composer.finish(expression[0](*symbols)), dtypes, roles, expression[1])


def _unfused_kernels(op: Operator, *inputs: Declared | None) -> list[KernelName]:
    formula = as_formula(op, inputs, inputs[-1] and inputs[-1].constant)
    return [kernel_of(formula)] if formula else []


@lowers(*formulas.OPERATORS, *exact_formulas.OPERATORS, kernels=_unfused_kernels)
def _unfused(builder: Builder, op: Operator, result: TensorType, *inputs: Any) -> View | None:
    operands = [x for x in inputs if x is not None]
    formula = as_formula(op, inputs, operands[-1].value)
    # An exponent that only planning knows had no kernel compiled for it.
    if formula is None or (type(op) is Pow and kernel_of(formula) not in builder.kernels):
        return None
    if type(op) is Clip:
        operands[1:] = [bound.view((), ()) for bound in operands[1:]]
    return evaluate(builder, formula, operands, result.shape)


def evaluate(builder: Builder, op: Fused, operands: Sequence[View], shape: Shape) -> View:
    """The result lies in memory as the largest operand does."""
    size = math.prod(shape)
    if not size:
        return builder.empty(op.result, shape)
    order = max(operands, key=_stored_size).broadcast(shape).order()
    if isinstance(op.producer, PackedProduct):  # its kernel has operands run along that axis
        order.append(order.pop(order.index(len(shape) + op.producer.column_axis)))
    out = builder.empty(op.result, shape, order)
    inner = next((axis for axis in reversed(order) if not same(shape[axis], 1)), None)
    values = [out, *[_readable(builder, x, shape, inner, order) for x in operands]]
    if op.roles[0] == "sums" and inner is not None and not values[1].has_packed(inner):
        values[1] = dense(builder, values[1], order)
    builder.may_overwrite(out, values[1:])
    extents, strides = coalesce(shape, [x.strides for x in values], order)
    function = builder.kernels[kernel_of(op)]
    addresses, nbytes = [x.address for x in values], out.nbytes + sum([x.nbytes for x in operands])
    flops = size * sum([_COSTLY_TERMS.get(term.operation, 1) for term in op.formula])
    sweep(builder, "elementwise", function, extents, addresses, strides, flops=flops, nbytes=nbytes)
    return out


def stored(builder: Builder, sums: Sums, shape: Shape) -> View:
    return finish(builder, sums, shape, plain(sums.dtype), [])


def finish(builder: Builder, sums: Sums, shape: Shape, op: Fused, operands: Sequence[View]) -> View:
    """Launch `sums` with a formula whose first operand they are."""
    *row_axes, column_axis = sums.order
    inner = None if same(shape[column_axis], 1) else column_axis
    words, readable = [0, 0, 0], []  # the sums have no address yet
    for operand, role in zip(operands, op.roles[1:], strict=True):
        if role != "tensor":
            words += (operand.address, 0, operand.dtype.itemsize * (role == "columns"))
            continue
        readable.append(x := _readable(builder, operand, shape, inner, sums.order))
        extents, (steps,) = coalesce(shape, [x.strides], row_axes)
        if len(extents) > 1:  # its rows are not evenly spaced, so it takes a pass of its own
            return evaluate(builder, op, [stored(builder, sums, shape), *operands], shape)
        words += (x.address, steps[0] if steps else 0, 0 if inner is None else x.strides[inner])
    out, item = builder.empty(op.result, shape, sums.order), op.result.itemsize
    builder.may_overwrite(out, readable)
    function = builder.kernels[kernel_of(op)]
    sums.launch(function, [out.address, shape[column_axis] * item, item, *words])
    return out


def _stored_size(x: View) -> int:
    return math.prod(map(nominal, x.stored().shape))


def _readable(
    builder: Builder, x: View, shape: Shape, inner: int | None, order: Sequence[int]
) -> View:
    """`x` broadcast to `shape`, and either contiguous or constant along the axis `inner`."""
    spread = x.broadcast(shape)
    if inner is None or spread.has_packed(inner) or same(spread.strides[inner], 0):
        return spread
    return dense(builder, spread.stored(), order).broadcast(shape)


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which numpy takes microseconds to spell
