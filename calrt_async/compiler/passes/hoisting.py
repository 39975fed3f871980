"""Takes out of a loop's body what is the same in every trip."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from calrt_async.compiler.draft import Call, Draft, Editor, Scope
from calrt_async.compiler.inference import static_among
from calrt_async.compiler.loops import LoopParts, parts_of
from calrt_async.core.dtypes import FLOAT32, INT64, STRING
from calrt_async.ops.cast import Cast
from calrt_async.ops.control import PROLOGUE, Loop
from calrt_async.ops.elementwise import Add, Mul, Sub
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.shapes import ShapeReader
from calrt_async.ops.slicing import Gather, Slice
from calrt_async.ops.views import Reshape, Squeeze, Unsqueeze

_STREAMED_BYTES = 64 << 10  # smaller weights stay in the cache from trip to trip anyway
_MOST_WIDENING = 8  # so that the products of all trips take memory in proportion to their input


def drop_idle_state(edit: Editor, call: Call) -> Sequence[str] | None:
    """State that a body only passes on is read from outside, where weights are constants again.

    State and scan outputs that nothing reads go too.
    """
    if (parts := parts_of(call)) is None:
        return None
    op: Any = call.op
    body, is_loop, read = parts.body, type(op) is Loop, set(parts.body.reads())
    outputs, kept = [*parts.finals, *parts.stacks], []
    for index, name in enumerate(parts.state):
        if parts.updates[index] == name:
            outputs[index] = edit.scope.renamed[name] = parts.initial[index]
        elif name in read or edit.is_used(outputs[index]):
            kept.append(index)
    carried, (before, ahead) = len(parts.state), (2, 1) if is_loop else (0, 0)
    stacks = [i for i in range(carried, len(outputs)) if not is_loop or edit.is_used(outputs[i])]
    if len(kept) + len(stacks) == len(outputs):
        return None

    def of_inputs(items: Sequence[Any]) -> list[Any]:
        return [*items[:before], *[items[before + i] for i in kept], *items[before + carried :]]

    def of_outputs(items: Sequence[Any]) -> list[Any]:
        return [*items[:ahead], *[items[ahead + i] for i in (*kept, *stacks)]]

    inputs, results = of_inputs(op.body.inputs), of_outputs(op.body.outputs)
    body.graph = attrs.evolve(op.body, inputs=tuple(inputs), outputs=tuple(results))
    body.outputs = of_outputs(body.outputs)
    body.rewrite(lambda _edit, _call: None, nested=True)  # which applies the new names
    names = [outputs[i] or edit.scope.fresh_name() for i in (*kept, *stacks)]
    op = attrs.evolve(op, body=body.graph, **{"output_count": len(names)} if is_loop else {})
    if names:
        edit.keep(Call(op, of_inputs(call.inputs), names, call.node, call.bodies))
    return outputs


def multiply_all_rows(edit: Editor, call: Call) -> None:
    """`x[trip] @ w` becomes `(x @ w)[trip]`, whose product is the same in every trip.

    A recurrent layer so reads the weights of its inputs once.
    """
    if type(call.op) is not Loop or (parts := parts_of(call)) is None:
        return
    scope, lines = edit.scope, _Lines(parts.body)
    steps = zip(parts.state, parts.updates, strict=True)
    counters = {parts.body.inputs[0], *[x for x, y in steps if lines[y] == _Line(x, 1, 1)]}
    outside = set(parts.body.captures()) - scope.constants.keys()

    def swap(inner: Editor, product: Call) -> str | None:
        if type(product.op) is not MatMul or not (row := inner.made_by(product.inputs[0], Gather)):
            return None
        (x, index), w = row.inputs, scope.constants.get(product.inputs[1])
        shape, line = scope.shape(x) or (), lines[index]
        if x not in outside or line.root not in counters or abs(line.scale) != 1:
            return None
        if w is None or w.dtype != FLOAT32 or w.ndim != 2 or w.nbytes < _STREAMED_BYTES:
            return None
        axis = row.op.axis  # type: ignore[attr-defined]
        if not 0 <= axis < len(shape) - 1 or w.shape[1] > _MOST_WIDENING * len(w):
            return None
        like = scope.declare(FLOAT32, (*shape[:-1], w.shape[1]))
        return inner.emit(row.op, inner.emit(product.op, x, product.inputs[1], like=like), index)

    parts.body.rewrite(swap, nested=True)


def hoist(edit: Editor, call: Call) -> None:
    """Give a loop a prologue, whose results are further inputs of its body.

    It runs only if there is a first trip: without one, it may well be unable to.
    """
    if (parts := parts_of(call)) is None:
        return
    scope, body = edit.scope, parts.body
    _find_windows(body)
    invariant, moved = _invariant_calls(parts)
    body.calls = [inner for inner in body.calls if inner not in moved]
    body.prune()
    read = set(body.reads())
    results = [n for inner in invariant if inner in moved for n in inner.outputs if n in read]
    if results:
        infos = tuple(scope.types[name] for name in results)
        graph = attrs.evolve(body.graph, inputs=(), outputs=infos)
        prologue = Draft(graph, scope, [attrs.evolve(inner) for inner in invariant], results)
        prologue.prune()
        body.graph = attrs.evolve(body.graph, inputs=(*body.graph.inputs, *infos))
        call.bodies = {PROLOGUE: prologue, "body": body}


def _invariant_calls(parts: LoopParts) -> tuple[list[Call], set[Call]]:
    """All of them, and those that the body can do without. It keeps its shape arithmetic."""
    body, varying = parts.body, set(parts.body.inputs)
    invariant = []
    for call in body.calls:
        if call.op.pure and not call.op.dynamic and varying.isdisjoint(call.reads):
            invariant.append(call)
        else:
            varying.update(filter(None, call.outputs))
    sizing: set[str] = set()
    _add_sizing(body, sizing)

    def can_cross(name: str) -> bool:
        dtype = body.scope.dtype(name)
        return dtype is not None and dtype != STRING and name not in sizing

    return invariant, {c for c in invariant if all(map(can_cross, filter(None, c.outputs)))}


def _add_sizing(draft: Draft, sizing: set[str]) -> None:
    """Add the values that a shape may depend on."""
    for call in reversed(draft.calls):
        decides = not sizing.isdisjoint(call.outputs) and not isinstance(call.op, ShapeReader)
        sizing.update(call.reads if decides else static_among(call.op, call.inputs))
        if type(call.op) is Loop:
            sizing.update(filter(None, call.inputs[:1]))
        for body in call.bodies.values():
            sizing.update(body.outputs if decides else ())
            _add_sizing(body, sizing)


def _find_windows(body: Draft) -> None:
    """Note each Slice along one axis whose bounds are always equally far apart."""
    scope, lines = body.scope, _Lines(body)
    for call in body.walk():
        if type(call.op) is Slice and len(call.inputs) >= 3:
            _, starts, ends, axes, steps = (*call.inputs, "", "")[:5]
            start, end, axis = lines[starts], lines[ends], scope.scalar(axes) if axes else 0
            is_plain = type(axis) is int and (not steps or scope.scalar(steps) == 1)
            if is_plain and start[:2] == end[:2] and end.offset > start.offset:
                scope.windows[call.outputs[0]] = axis, end.offset - start.offset


class _Line(NamedTuple):
    """`root * scale + offset`, element by element."""

    root: str
    scale: int = 1
    offset: int = 0


class _Lines(dict[str, _Line]):
    """Each integer of a body, in terms of the earliest value that it follows in a straight line."""

    def __init__(self, body: Draft) -> None:
        for call in body.walk():
            if line := self._follow(call, body.scope):
                self[call.outputs[0]] = line

    def __missing__(self, name: str) -> _Line:
        return _Line(name)

    def _follow(self, call: Call, scope: Scope) -> _Line | None:
        kind = type(call.op)
        if kind in (Reshape, Squeeze, Unsqueeze):
            return self[call.inputs[0]]
        if kind is Cast and scope.has_dtype(call.outputs[0], INT64):
            source = scope.dtype(call.inputs[0])
            return self[call.inputs[0]] if source is not None and source.kind == "i" else None
        if kind not in (Add, Sub, Mul):
            return None
        x, y = call.inputs
        if kind is not Sub and x in scope.constants:
            x, y = y, x
        root, scale, offset = self[x]
        if type(n := scope.scalar(y)) is not int:
            return None
        if kind is Mul:
            return _Line(root, scale * n, offset * n)
        return _Line(root, scale, offset + n if kind is Add else offset - n)
