"""Takes out of a loop's body what is the same in every trip."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from calrt_async.compiler.draft import Call, Draft, Editor, Scope
from calrt_async.compiler.inference import static_among
from calrt_async.compiler.loops import parts_of
from calrt_async.core.dtypes import FLOAT32, FLOATS, INT64, STRING
from calrt_async.core.tensors import Dimension, TensorInfo
from calrt_async.ops.cast import Cast
from calrt_async.ops.control import PROLOGUE, Loop
from calrt_async.ops.elementwise import Add, Mul, Sub
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.sequences import SequenceEmpty, SequenceInsert
from calrt_async.ops.shapes import ShapeReader
from calrt_async.ops.slicing import Gather, Slice
from calrt_async.ops.views import Reshape, Squeeze, Unsqueeze

_STREAMED_BYTES = 64 << 10  # smaller weights stay in the cache from trip to trip anyway
_MOST_WIDENING = 8  # so that the products of all trips take memory in proportion to their input
_FEW_ROWS = 512  # so few cost little, even if no trip reads them


def gather_appended(edit: Editor, call: Call) -> Sequence[str] | None:
    """A sequence that starts empty, and to which each trip only appends, leaves the body.

    It becomes a scan output that is declared as a sequence, so that the trips can run as one plan.
    """
    if type(call.op) is not Loop or (parts := parts_of(call)) is None:
        return None
    scope, body, uses = edit.scope, parts.body, Counter(parts.body.reads())
    makers = {inner.outputs[0]: inner for inner in body.calls}
    outputs, results = [*parts.finals, *parts.stacks], list(body.graph.outputs)
    added = []
    for index, (name, update) in enumerate(zip(parts.state, parts.updates, strict=True)):
        insert = makers.get(update)
        if insert is None or type(insert.op) is not SequenceInsert or any(insert.inputs[2:]):
            continue
        is_private = insert.inputs[0] == name and uses[name] == uses[update] == 1
        dtype = scope.dtype(insert.inputs[1])
        if is_private and dtype is not None and edit.made_by(parts.initial[index], SequenceEmpty):
            outputs[index] = listed = scope.fresh_name()
            scope.types[listed] = TensorInfo(listed, dtype, None, sequence=True)
            body.outputs[1 + index] = name
            body.outputs.append(insert.inputs[1])
            results.append(scope.types[listed])
            added.append(listed)
    if not added:
        return None
    body.graph = attrs.evolve(body.graph, outputs=tuple(results))
    body.prune()
    names = [*parts.finals, *parts.stacks, *added]
    op = Loop(body=body.graph, output_count=len(names))
    edit.keep(Call(op, call.inputs, names, call.node, call.bodies))
    return outputs


def drop_idle_state(edit: Editor, call: Call) -> Sequence[str] | None:
    """State that a body only passes on is read from outside, where weights are constants again.

    State and scan outputs that nothing reads go too.
    """
    if (parts := parts_of(call)) is None:
        return None
    op: Any = call.op
    body, is_loop, read = parts.body, type(op) is Loop, set(parts.body.reads())
    outputs, kept = [*parts.finals, *parts.stacks], []
    passed_on = {index for index, name in enumerate(parts.state) if parts.updates[index] == name}
    used = [index for index, name in enumerate(outputs) if edit.is_used(name)]
    if passed_on.issuperset(used):
        passed_on.difference_update(used[:1])  # or the loop would go, though it may never end
    for index, name in enumerate(parts.state):
        if index in passed_on:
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
    fixed = {*parts.body.captures()}.union(*[inner.outputs for inner in _invariant(parts.body)])
    fixed.difference_update(scope.constants)  # the product with a table would be one too

    def swap(inner: Editor, product: Call) -> str | None:
        if type(product.op) is not MatMul or not (row := inner.made_by(product.inputs[0], Gather)):
            return None
        (x, index), w = row.inputs, scope.constants.get(product.inputs[1])
        shape, line = scope.shape(x) or (), lines[index]
        if x not in fixed or line.root not in counters or abs(line.scale) != 1:
            return None
        if w is None or w.dtype != FLOAT32 or w.ndim != 2 or w.nbytes < _STREAMED_BYTES:
            return None
        axis = row.op.axis  # type: ignore[attr-defined]
        if not 0 <= axis < len(shape) - 1 or w.shape[1] > _MOST_WIDENING * len(w):
            return None
        if not _reads_most_rows(edit, call, shape[axis]):
            return None
        like = scope.declare(FLOAT32, (*shape[:-1], w.shape[1]))
        return inner.emit(row.op, inner.emit(product.op, x, product.inputs[1], like=like), index)

    parts.body.rewrite(swap, nested=True)


def _reads_most_rows(edit: Editor, loop: Call, rows: Dimension) -> bool:
    """A guess: a loop whose length follows from a shape is taken to follow that of these rows."""
    bounds = loop.inputs[:2]
    trips = edit.scope.scalar(bounds[0])
    if type(rows) is int and (
        rows <= _FEW_ROWS or (type(trips) is int and trips <= rows <= 2 * trips)
    ):
        return True
    before = attrs.evolve(loop.bodies["body"], calls=edit.calls)
    return not before.shape_derived().isdisjoint(bounds)


def hoist(edit: Editor, call: Call) -> None:
    """Give a loop a prologue, whose results are further inputs of its body.

    It runs only if there is a first trip: without one, it may well be unable to.
    """
    if (parts := parts_of(call)) is None:
        return
    scope, body = edit.scope, parts.body
    _find_windows(body)
    invariant = _invariant(body)
    moved = _dispensable(body, invariant)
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


def _invariant(body: Draft) -> list[Call]:
    invariant, varying = [], set(body.inputs)
    for call in body.calls:
        if call.op.pure and not call.op.dynamic and varying.isdisjoint(call.reads):
            invariant.append(call)
        else:
            varying.update(filter(None, call.outputs))
    return invariant


def _dispensable(body: Draft, invariant: Sequence[Call]) -> set[Call]:
    """All but its shape arithmetic, which planning must see even if the host takes the trips."""
    sizing: set[str] = set()
    _add_sizing(body, sizing)

    def can_cross(name: str) -> bool:
        dtype = body.scope.dtype(name)
        if dtype is None or dtype == STRING:
            return False
        return name not in sizing or (dtype in FLOATS and len(body.scope.shape(name) or ()) > 1)

    return {c for c in invariant if all(map(can_cross, filter(None, c.outputs)))}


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
