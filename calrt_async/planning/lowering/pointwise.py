"""Element-wise formulas, run by themselves or on the sums of another kernel."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler import exact_formulas, formulas
from calrt_async.compiler.internal_ops import Fused, PackedProduct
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
from calrt_async.planning.builder import Builder, Room
from calrt_async.planning.lowering.copies import copy, dense
from calrt_async.planning.lowering.lookup import Declared, Rearranged, Sums, lowers, try_kernels
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.shape_arithmetic import results_of
from calrt_async.planning.strides import Order, View, coalesce, lengthen_rows

_SHORTEST_ROW = 8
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


def cost_of(op: Fused) -> int:
    """In instructions for each vector, roughly."""
    return sum([_COSTLY_TERMS.get(term.operation, 1) for term in op.formula])


def kernel_of(op: Fused) -> KernelName:
    operands = tuple(zip(map(_name_of, op.dtypes), op.roles, strict=True))
    return "elementwise.formula", op.formula, operands, _name_of(op.result)


def lower(
    builder: Builder,
    op: Operator,
    inputs: Sequence[View | None],
    results: Sequence[TensorType],
    room: Room | None = None,
) -> Sequence[View]:
    lowered = try_kernels(builder, op, inputs, results)
    if isinstance(lowered, Sums | Rearranged):
        return [stored(builder, lowered, results[0].shape, room)]
    return lowered


def fused(builder: Builder, op: Fused, inputs: Sequence[Any], room: Room | None = None) -> View:
    operands = [builder.placed(x) for x in inputs[op.arity :]]
    types: list[TensorType] = [*operands]
    if op.producer is not None:
        types.insert(op.at, results_of(op.producer, inputs[: op.arity], always=False)[0])
    for x, dtype in zip(types, op.dtypes, strict=True):
        if x.dtype != dtype:
            raise ModelError(f"an input is {x.dtype}, but the model declares {dtype}")
    shape = broadcast(*[x.shape for x in types if x.shape] or [()])
    if op.producer is not None:
        first = types[op.at]
        lowered = try_kernels(builder, op.producer, inputs[: op.arity], [first])
        if not isinstance(lowered, Sums | Rearranged):
            operands.insert(op.at, lowered[0])
        elif isinstance(lowered, Sums) and shape == first.shape:
            return finish(builder, lowered, shape, op, operands, room)
        elif isinstance(lowered, Rearranged) and shape == first.shape and _has_rows(lowered):
            return _evaluate_rearranged(builder, op, lowered, operands, shape, room)
        else:
            operands.insert(op.at, stored(builder, lowered, first.shape))
    return evaluate(builder, op, operands, shape, room)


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


def evaluate(
    builder: Builder, op: Fused, operands: Sequence[View], shape: Shape, room: Room | None = None
) -> View:
    """The result lies in memory as the largest operand does."""
    if not math.prod(shape):
        return builder.empty(op.result, shape)
    order = max(operands, key=_stored_size).broadcast(shape).order()
    if isinstance(op.producer, PackedProduct):  # its kernel has operands run along that axis
        order.append(order.pop(order.index(len(shape) + op.producer.column_axis)))
    out = builder.result(op.result, shape, order, room)
    inner = next((axis for axis in reversed(order) if not same(shape[axis], 1)), None)
    values = [_readable(builder, x, shape, inner, order) for x in operands]
    if op.roles[0] == "sums" and inner is not None and not values[0].has_packed(inner):
        values[0] = dense(builder, values[0], order)
    if room is None:
        builder.may_overwrite(out, values)
    _sweep_formula(builder, op, [out, *values], order, sum([x.nbytes for x in operands]))
    return out


def _has_rows(x: Rearranged) -> bool:
    """Whether the result's fastest axis is a contiguous one of the source, and worth a vector."""
    if not x.parts:
        return False
    last = sum(map(len, x.parts[: x.order[-1] + 1])) - 1
    last -= same(x.source.shape[last], 1) and len(x.parts[x.order[-1]]) > 1
    size = x.source.shape[last]
    return isinstance(size, int) and size >= _SHORTEST_ROW and x.source.has_packed(last)


def _evaluate_rearranged(
    builder: Builder,
    op: Fused,
    first: Rearranged,
    operands: Sequence[View],
    shape: Shape,
    room: Room | None,
) -> View:
    """The formula reads the producer's result from where that would have been copied."""
    out = builder.result(op.result, shape, first.order, room)
    values = [_readable(builder, x, shape, first.order[-1], first.order) for x in operands]
    if room is None:
        builder.may_overwrite(out, values)
    split = [x.split(first.parts) for x in (out, *values)]
    split.insert(1 + op.at, first.source)
    starts = list(accumulate(map(len, first.parts), initial=0))
    order = [part for axis in first.order for part in range(starts[axis], starts[axis + 1])]
    nbytes = sum([x.nbytes for x in (first.source.stored(), *operands)])
    _sweep_formula(builder, op, split, order, nbytes)
    return out


def _sweep_formula(
    builder: Builder, op: Fused, values: list[View], order: Order, read: int
) -> None:
    """The output comes first, and all have its shape."""
    out, function = values[0], builder.kernels[kernel_of(op)]
    extents, strides = coalesce(out.shape, [x.strides for x in values], order)
    lengthen_rows(extents, strides)
    addresses, nbytes = [x.address for x in values], out.nbytes + read
    flops = out.size * cost_of(op)
    sweep(
        builder, "elementwise", function, extents, addresses, strides,
        flops=flops, nbytes=nbytes, whole="few" if op.roles[0] == "sums" else "",
    )  # fmt: skip


def stored(builder: Builder, x: Sums | Rearranged, shape: Shape, room: Room | None = None) -> View:
    if isinstance(x, Sums):
        return finish(builder, x, shape, plain(x.dtype), [], room)
    out = builder.result(x.source.dtype, shape, x.order, room)
    copy(builder, out.split(x.parts), x.source)
    return out


def finish(
    builder: Builder,
    sums: Sums,
    shape: Shape,
    op: Fused,
    operands: Sequence[View],
    room: Room | None = None,
) -> View:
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
            return evaluate(builder, op, [stored(builder, sums, shape), *operands], shape, room)
        words += (x.address, steps[0] if steps else 0, 0 if inner is None else x.strides[inner])
    out, item = builder.result(op.result, shape, sums.order, room), op.result.itemsize
    if room is None:
        builder.may_overwrite(out, readable)
    row_stride = out.strides[row_axes[-1]] if row_axes else shape[column_axis] * item
    sums.launch(builder.kernels[kernel_of(op)], [out.address, row_stride, item, *words])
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
