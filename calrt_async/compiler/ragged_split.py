"""Cuts a model into parts, so that requests of unequal lengths can share its products.

A *joint* part has products with constant matrices, and the element-wise steps and normalisations
that follow them. Each of those makes a position, which is a vector along the last axis, from the
same position of its inputs alone. So the part can run once, on all requests' positions end to end.

Every other call is in an *own* part, which runs for each request on its real shapes. Nothing is
padded, so nothing need be known of masks, positions or pooling.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.excerpts import excerpt, needed_for
from calrt_async.compiler.internal_ops import Fused, PackedMatMul, PackedProduct, PackedRecurrent
from calrt_async.ops.base import Operator
from calrt_async.ops.normalization import LayerNormalization, RMSNormalization


class Part(NamedTuple):
    draft: Draft
    is_joint: bool


def split_at_products(draft: Draft, needed: Collection[str]) -> list[Part] | None:
    """The parts in order, of which the last gives the model's outputs. `needed` is `Demands`'s.

    None if most of the weights that multiply, such as a convolution's, would not be shared.
    """
    scope, levels = draft.scope, _sort_into_levels(draft)
    joint = [call for calls in levels[1::2] for call in calls]
    if 2 * _weight_bytes(joint, scope) <= _weight_bytes(draft.walk(), scope):
        return None
    sizes = _sizes(draft, needed)

    def own(level: int, results: list[str]) -> list[Call]:
        # Each part works out sizes for itself, as its plans need their values.
        earlier = [call for calls in levels[:level:2] for call in calls if call in sizes]
        return needed_for(earlier + levels[level], results)

    last = excerpt(draft, own(len(levels) - 1, draft.outputs), draft.outputs, draft.graph.outputs)
    parts, live = [Part(last, is_joint=False)], set(last.inputs)
    for level in reversed(range(len(levels) - 1)):
        is_joint = level % 2 == 1
        for calls in _connected(levels[level], scope) if is_joint else [levels[level]]:
            if results := [name for call in calls for name in call.outputs if name in live]:
                part = excerpt(draft, calls if is_joint else own(level, results), results)
                parts.append(Part(part, is_joint))
                live.update(part.inputs)
    return parts[::-1]


def _sort_into_levels(draft: Draft) -> list[list[Call]]:
    """Each call as early as it can be. The odd levels are joint, and the last is not."""
    scope = draft.scope
    levels: defaultdict[int, list[Call]] = defaultdict(list)
    made_at: dict[str, int] = {}
    by_position: set[str] = set()
    for call in draft.calls:
        reads = _variables(call, scope)
        level = max([made_at.get(name, 0) for name in reads], default=0)
        is_joint = bool(reads) and _keeps_positions_apart(call, scope)
        if type(_producer(call)) is not PackedMatMul:  # Only a product is worth a cut.
            is_joint = is_joint and level % 2 == 1 and by_position.issuperset(reads)
        level += level % 2 != is_joint
        levels[level].append(call)
        made_at.update(dict.fromkeys(call.outputs, level))
        if is_joint:
            by_position.update(reads, call.outputs)
    last = max(levels, default=0)
    return [levels[level] for level in range(last + last % 2 + 1)]


def _keeps_positions_apart(call: Call, scope: Scope) -> bool:
    """Given that all its inputs but the constants agree in every axis before the last."""
    op, producer, operands = call.op, _producer(call), call.inputs
    if type(producer) is PackedMatMul:
        arity = op.arity if type(op) is Fused else len(operands)
        weights, operands = operands[1:arity], operands[:1] + operands[arity:]
        if len(producer.weight_shape) != 2 or not all(map(scope.is_fixed, filter(None, weights))):
            return False
    elif type(op) is LayerNormalization or type(op) is RMSNormalization:
        if op.axis != -1 or op.output_count != 1:
            return False
    elif producer is not None:
        return False
    shapes = [scope.constants[name].shape for name in operands if name in scope.constants]
    return all(size == 1 for shape in shapes for size in shape[:-1])


def _connected(calls: Sequence[Call], scope: Scope) -> list[list[Call]]:
    """Calls that have no value in common may well differ in their positions."""
    groups: list[set[str]] = []
    for call in calls:
        names = {*_variables(call, scope), *call.outputs}
        touched = [group for group in groups if not group.isdisjoint(names)] or [set()]
        groups = [group for group in groups if group.isdisjoint(names)] + touched[:1]
        groups[-1].update(names, *touched[1:])
    return [[call for call in calls if call.outputs[0] in group] for group in groups]


def _sizes(draft: Draft, needed: Collection[str]) -> set[Call]:
    """The arithmetic on shapes, without the masks and tables that are made from them."""
    derived = draft.shape_derived()

    def is_size(name: str) -> bool:
        shape = draft.scope.shape(name)
        return name in derived and (name in needed or (shape is not None and len(shape) < 2))

    return {call for call in draft.calls if call.op.pure and any(map(is_size, call.outputs))}


def _weight_bytes(calls: Iterable[Call], scope: Scope) -> int:
    return sum(
        scope.constants[name].nbytes
        for call in calls
        if isinstance(_producer(call), PackedProduct | PackedRecurrent)
        for name in call.inputs
        if name in scope.constants
    )


def _producer(call: Call) -> Operator | None:
    """What it does, apart from any formula."""
    return call.op.producer if type(call.op) is Fused else call.op


def _variables(call: Call, scope: Scope) -> list[str]:
    return [name for name in call.reads if not scope.is_fixed(name)]
