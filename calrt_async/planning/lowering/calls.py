"""Lowers one call of any kind, and lists the kernels that it could come to need."""

from collections.abc import Iterator, Sequence
from typing import Any

from calrt_async.compiler.attention_ops import Attention
from calrt_async.compiler.internal_ops import Fused
from calrt_async.errors import UnsupportedError
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.base import Operator
from calrt_async.planning.builder import Builder, Room
from calrt_async.planning.lowering import attention, pointwise, spelt_attention
from calrt_async.planning.lowering.lookup import LOWERINGS, Declared, Grouped
from calrt_async.planning.shape_arithmetic import results_of
from calrt_async.planning.strides import View


def lower_call(
    builder: Builder,
    op: Operator,
    inputs: list[Any],
    always: bool = False,
    room: Room | None = None,
) -> Sequence[View]:
    """With `always`, results are worked out here however large they are."""
    if type(op) is Fused:
        return [pointwise.fused(builder, op, inputs, room)]
    if isinstance(op, Grouped):
        return op.lower(builder, inputs, room, lower_call)
    if type(op) is Attention:
        return [_lower_attention(builder, op, inputs)]
    results = results_of(op, inputs, always)
    if any(y.dtype.hasobject for y in results):
        raise UnsupportedError("it gives strings, but the model does not declare that")
    if results and results[0].value is not None:
        return [View(y.dtype, y.shape, y.value) for y in results]
    return pointwise.lower(builder, op, inputs, results, room)


def _lower_attention(builder: Builder, op: Attention, inputs: list[Any]) -> View:
    """The kernel takes over from the parts as early as the shapes allow."""
    if y := spelt_attention.attend_in_place(builder, op, inputs):
        return y
    for index, (part, arguments) in enumerate(op.parts):
        if index == op.preparing > 0 and (
            y := spelt_attention.attend_prepared(builder, op, inputs)
        ):
            return y
        inputs += lower_call(builder, part, [inputs[i] for i in arguments], index in op.sizing)
    return inputs[-1]


def kernels_of_call(op: Operator, inputs: list[Declared | None]) -> Iterator[KernelName]:
    if type(op) is Fused:
        yield pointwise.kernel_of(op)
        if op.producer is not None:
            yield from kernels_of_call(op.producer, inputs[: op.arity])
    elif type(op) is Attention:
        yield from attention.KERNELS
        for index, (part, arguments) in enumerate(op.parts):
            given: list[Any] = [inputs[i] for i in arguments]
            formula = None
            if index not in op.sizing:
                yield from kernels_of_call(part, given)
                formula = pointwise.as_formula(part, given, None)
            inputs.append(Declared(formula.result if formula else given[0].dtype))
    elif type(op) in LOWERINGS:
        yield from LOWERINGS[type(op)].kernels(op, *inputs)
