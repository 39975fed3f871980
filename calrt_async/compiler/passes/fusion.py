"""Joins element-wise calls into formulas, each together with the product that feeds it."""

from collections import defaultdict
from collections.abc import Callable

import attrs
import numpy as np

from calrt_async.compiler import formulas
from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.formulas import Composer, Symbol
from calrt_async.compiler.internal_ops import Encode, Fused, PackedProduct
from calrt_async.core.dtypes import FLOAT32
from calrt_async.kernels.formula import MAX_OPERANDS, Role
from calrt_async.ops.activations import Clip
from calrt_async.ops.base import Operator
from calrt_async.ops.conv import Conv
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.pooling import MaxPool

_MAX_CALLS = 32
Expression = tuple[Callable[..., Symbol], np.dtype]


@attrs.define(eq=False)
class _Group:
    """Calls whose results only the group itself reads, but for the first's. Last call first."""

    members: list[tuple[Call, Expression]]
    reads: int
    producer: Call | None = None

    @property
    def root(self) -> Call:
        return self.members[0][0]


def fuse(draft: Draft, shape_derived: set[str]) -> None:
    """Shape arithmetic is left alone: it is worked out while planning."""
    scope = draft.scope
    readers: dict[str, set[_Group | None]] = defaultdict(
        set, {name: {None} for name in draft.outputs}
    )
    kept: list[Call | _Group] = []
    for call in reversed(draft.calls):
        for body in call.bodies.values():
            fuse(body, shape_derived)
        expression = None if call.outputs[0] in shape_derived else _expression(scope, call)
        reading = readers[call.outputs[0]]
        group = next(iter(reading)) if len(reading) == len(call.outputs) == 1 else None
        if group and not _can_join(scope, call, group):
            group = None
        if group and expression:
            group.members.append((call, expression))
            group.reads += len(call.inputs) - 1
        elif group and _is_producer(scope, call) and group.producer is None:
            group.producer, group = call, None
        elif expression and len(call.inputs) < MAX_OPERANDS:
            kept.append(group := _Group([(call, expression)], len(call.inputs)))
        else:
            kept.append(call)
            group = None
        for name in call.reads:
            readers[name].add(group)
    draft.calls = [item if isinstance(item, Call) else _as_call(scope, item) for item in kept[::-1]]


def _expression(scope: Scope, call: Call) -> Expression | None:
    if type(call.op) not in formulas.OPERATORS:
        return None
    dtypes = [dtype for name in call.inputs if (dtype := scope.dtype(name)) is not None]
    if len(dtypes) != sum(map(bool, call.inputs)):
        return None
    # Clip's bounds do not broadcast, so they must be unable to change the shape.
    if type(call.op) is Clip and any(scope.shape(name) != () for name in call.inputs[1:] if name):
        return None
    return formulas.expression(call.op, dtypes, scope.scalar(call.inputs[-1]))


def _is_producer(scope: Scope, call: Call) -> bool:
    """Whether its kernel's sums have the dtype of its result."""
    on_floats = type(call.op) in (Conv, MatMul, MaxPool)
    return isinstance(call.op, PackedProduct) or (
        on_floats and scope.has_dtype(call.outputs[0], FLOAT32)
    )


def _can_join(scope: Scope, call: Call, group: _Group) -> bool:
    """Not if the group is full, nor if it would repeat the call's work along a broadcast axis."""
    if type(call.op) is Encode:  # Codes are the cheapest form in which a value can wait.
        return False
    if len(group.members) >= _MAX_CALLS or group.reads + len(call.inputs) >= MAX_OPERANDS:
        return False
    own, whole = scope.shape(call.outputs[0]), scope.shape(group.root.outputs[0])
    if scope.dtype(call.outputs[0]) is None or own is None or whole is None:
        return scope.dtype(call.outputs[0]) is not None and own != ()
    own = (1,) * (len(whole) - len(own)) + own
    return not any(part == 1 and full != 1 for part, full in zip(own, whole, strict=False))


def _as_call(scope: Scope, group: _Group) -> Call:
    composer, producer = Composer(), group.producer
    operands = producer.outputs[:1] if producer else []
    symbols = {name: composer.operand(0) for name in operands}
    for call, (function, _) in reversed(group.members):
        for name in call.inputs:
            if name and name not in symbols:
                symbols[name] = composer.operand(len(operands))
                operands.append(name)
        symbols[call.outputs[0]] = function(*map(symbols.get, call.inputs))
    root, (_, result) = group.members[0]
    formula = composer.finish(symbols[root.outputs[0]])
    dtypes = tuple(np.dtype(scope.dtype(name)) for name in operands)
    roles = tuple(_role(scope, name, producer.op if producer else None) for name in operands)
    if producer is None:
        return Call(Fused(formula, dtypes, roles, result), operands, root.outputs, root.node)
    op = Fused(formula, dtypes, ("sums", *roles[1:]), result, producer.op, len(producer.inputs))
    return Call(op, producer.inputs + operands[1:], root.outputs, producer.node)


def _role(scope: Scope, name: str, producer: Operator | None) -> Role:
    if (x := scope.constants.get(name)) is None:
        return "tensor"
    if x.size == 1:
        return "scalar"
    if isinstance(producer, PackedProduct) and x.ndim >= -producer.column_axis:
        return "columns" if x.shape[producer.column_axis] == x.size > 0 else "tensor"
    return "tensor"
