"""Which operators have kernels. Only exact classes match, so an override always takes effect."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.base import Operator
from calrt_async.planning.builder import Builder, Room
from calrt_async.planning.strides import Order, View

Function = TypeVar("Function", bound=Callable[..., Any])


class Sums(NamedTuple):
    """A step that accumulates a matrix, and has yet to be told what to make of it."""

    order: Order
    """Of the result's axes: the last gives the columns, and the others the rows."""
    dtype: np.dtype
    launch: Callable[[int, Sequence[int]], None]
    """Adds the step, given the `finish` function and its operands."""


class Rearranged(NamedTuple):
    """A result that only repeats or reorders elements, which have yet to be copied."""

    source: View
    parts: Sequence[Shape]
    """For each of the result's axes, the sizes of the source's axes that make it up."""
    order: Order


class Declared(NamedTuple):
    """What a load knows of a call's input."""

    dtype: np.dtype
    constant: np.ndarray | None = None


class Grouped(KernelOnly):
    """Stands for calls that `planning/grouping/` has had lowered together."""

    __slots__ = ()

    def lower(
        self, builder: Builder, inputs: list[Any], room: Room | None, lower_call: Callable[..., Any]
    ) -> Sequence[View]:
        raise NotImplementedError


class Lowering(NamedTuple):
    lower: Callable[..., View | Sequence[View] | Sums | Rearranged | None]
    kernels: Callable[..., Iterable[KernelName]]


LOWERINGS: dict[type[Operator], Lowering] = {}


def lowers(
    *kinds: type[Operator], kernels: Callable[..., Iterable[KernelName]] = lambda *_: ()
) -> Callable[[Function], Function]:
    """Register `function(builder, op, result, *inputs)`. It returns None to leave it to numpy.

    `result` is the first output's type. It is never empty, and its inputs have passed `check`.
    `kernels(op, *declared)` lists all that the function may use at any shape, but for copies.
    """

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(kinds, Lowering(function, kernels)))
        return function

    return register


def try_kernels(
    builder: Builder, op: Operator, inputs: Sequence[View | None], results: Sequence[TensorType]
) -> Sequence[View] | Sums | Rearranged:
    lowering = LOWERINGS.get(type(op))
    if lowering is not None:
        if not any(y.size for y in results):
            return [builder.empty(y.dtype, y.shape) for y in results]
        for index, x in enumerate(inputs):
            if x is not None and x.value is not None and index not in op.static_inputs:
                builder.placed(x)
        lowered = lowering.lower(builder, op, results[0], *inputs)
        if lowered is not None:
            return [lowered] if isinstance(lowered, View) else lowered
    return builder.add_numpy(op, inputs, results)
