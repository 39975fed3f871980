"""Plans a branch or a loop that the data decides, as jumps within the table.

Each branch leaves its results in the same buffers, and a loop has a buffer for each value that it
carries. So this works only if shapes stay the same. Where they do not, it raises `NoPlan`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from calrt_async.compiler.draft import Call, Draft
from calrt_async.compiler.loops import LoopParts, Trips, parts_of
from calrt_async.core.dtypes import BOOL, INT64
from calrt_async.core.graph import Node
from calrt_async.core.open_sizes import deferred, form, now, same
from calrt_async.core.tensors import Shape
from calrt_async.errors import Interrupted
from calrt_async.kernels.table import region_of
from calrt_async.ops.control import MOST_TRIPS, PROLOGUE, ROOM_BYTES, NoPlan, Scan, orient
from calrt_async.planning.linker import Label, Linker
from calrt_async.planning.lowering import control
from calrt_async.planning.open_arrays import array_of
from calrt_async.planning.strides import View

_MANY_TRIPS = 1_000_000  # what a loop without a known bound is taken to make


class Value(NamedTuple):
    layout: View
    address: int


class Walker(Protocol):
    linker: Linker

    def value(self, name: str) -> Value: ...

    def bind(self, names: Sequence[str], values: Sequence[Value]) -> None: ...

    def enter(self, draft: Draft) -> None: ...

    def emit(self, node: Node, lower: Callable[..., Any], *operands: Value) -> Value: ...


def plan_flow(walk: Walker, call: Call) -> None:
    """Add the steps of an If, a Loop or a Scan, and bind its outputs."""
    flow, parts = _Flow(walk, call), parts_of(call)
    try:
        if parts is None:
            flow.branch()
        elif isinstance(call.op, Scan):
            flow.scan(call.op, parts)
        else:
            flow.loop(parts)
    except Interrupted:
        raise
    except Exception as error:  # It is a fault only if the run gets there, as the host will tell.
        raise NoPlan from error


class _Flow:
    def __init__(self, walk: Walker, call: Call) -> None:
        self._walk, self._call, self._linker = walk, call, walk.linker
        self._emit = partial(walk.emit, call.node)

    def branch(self) -> None:
        call, otherwise, end = self._call, Label(), Label()
        self._jump(otherwise, self._scalar(call.inputs[0], BOOL), on=False)
        results = [self._emit(control.own_copy, y) for y in self._results_of("then_branch")]
        self._jump(end, _known(True), on=True)
        self._linker.place(otherwise)
        for out, y in zip(results, self._results_of("else_branch"), strict=True):
            self._emit(control.assign, out, y)
        self._linker.place(end)
        self._walk.bind(call.outputs, results)

    def loop(self, parts: LoopParts) -> None:
        call, body, is_resumed = self._call, parts.body, type(self._call.op) is Trips
        count, start = (*call.inputs, "", "")[:2]
        limit = self._scalar(count, INT64) if count else _known(MOST_TRIPS)
        first = self._scalar(call.inputs[-2], INT64) if is_resumed else _known(0)
        trip = self._emit(control.own_copy, first)
        going = self._emit(control.own_copy, self._scalar(start, BOOL) if start else _known(True))
        # Bodies declare their counter and condition either as scalars or with shape [1].
        shapes = [(1,) * len(info.shape or ()) for info in body.graph.inputs[:2]]
        truth = _known(np.full(shapes[1], True))
        self._walk.bind(body.inputs[:2], [_reshaped(trip, shapes[0]), truth])

        def one_trip() -> tuple[list[Value], list[tuple[Value, Value]]]:
            self._walk.enter(body)
            again, stacks = self._scalar(body.outputs[0], BOOL), []
            for row in map(self._walk.value, parts.rows):
                rows = (self._walk.value(call.inputs[-1]) if is_resumed else limit).layout.value
                put = partial(control.put_row, count=_at_least_one(rows), step=1, axis=0)
                stacks.append(self._emit(put, row, trip, first))
            if is_resumed and any(y.shape[0] > 1 and y.nbytes > ROOM_BYTES for y, _ in stacks):
                raise NoPlan
            is_true = isinstance(known := again.layout.value, np.ndarray) and known.item()
            return stacks, [] if is_true else [(going, again)]

        results = self._repeat(parts, going, trip, limit, one_trip)
        self._walk.bind(call.outputs, [*results, going, trip])

    def scan(self, op: Scan, parts: LoopParts) -> None:
        carried, first = len(parts.state), _known(0)
        given = [*map(self._walk.value, self._call.inputs[carried:])]
        inputs = [
            (self._emit(partial(control.as_stack, axis=axis), x), step)
            for x, axis, step in orient(given, op.scan_input_axes, op.scan_input_directions)
        ]
        count, *others = (x.layout.shape[0] for x, _ in inputs)
        if not count or any(other != count for other in others):
            raise NoPlan
        trip = self._emit(control.own_copy, first)

        def one_trip() -> tuple[list[Value], list[tuple[Value, Value]]]:
            items = [
                self._emit(partial(control.take_row, step=step), x, trip, first)
                for x, step in inputs
            ]
            self._walk.bind(parts.body.inputs[carried:], items)
            self._walk.enter(parts.body)
            rows, put = [*map(self._walk.value, parts.rows)], partial(control.put_row, count=count)
            return [
                self._emit(partial(put, step=step, axis=axis), row, trip, first)
                for row, axis, step in orient(rows, op.scan_output_axes, op.scan_output_directions)
            ], []

        limit = Value(View(INT64, (), array_of(count, INT64)), 0)
        self._walk.bind(
            self._call.outputs, self._repeat(parts, _known(True), trip, limit, one_trip)
        )

    def _repeat(
        self,
        parts: LoopParts,
        going: Value,
        trip: Value,
        limit: Value,
        one_trip: Callable[[], tuple[list[Value], list[tuple[Value, Value]]]],
    ) -> list[Value]:
        """The final state and the stacks. `one_trip` gives those, and what else to update."""
        state = [self._emit(control.own_copy, self._walk.value(name)) for name in parts.initial]
        self._walk.bind(parts.state, state)
        end, bound = Label(), limit.layout.value
        self._jump(end, going, trip, limit, on=False)
        if PROLOGUE in self._call.bodies:
            self._walk.enter(self._call.bodies[PROLOGUE])
        times = _MANY_TRIPS if bound is None else _capped(bound.item())
        with self._linker.repeating(times, [x.address for x in (*state, trip)]) as top:
            stacks, moves = one_trip()
            self._assign([*moves, *zip(state, map(self._walk.value, parts.updates), strict=True)])
            self._jump(top, going, trip, limit, on=True, advance=1)
        self._linker.place(end)
        return [*state, *stacks]

    def _assign(self, moves: list[tuple[Value, Value]]) -> None:
        """All at once: a new value may be a view of an old one."""
        moves = [(out, x) for out, x in moves if not _is_same(out, x)]
        changed = {_region(out) for out, _ in moves}
        saved = [self._emit(control.own_copy, x) if _region(x) in changed else x for _, x in moves]
        for (out, _), x in zip(moves, saved, strict=True):
            self._emit(control.assign, out, x)

    def _results_of(self, key: str) -> list[Value]:
        branch = self._call.bodies[key]
        self._walk.enter(branch)
        return [self._walk.value(name) for name in branch.outputs[: len(self._call.outputs)]]

    def _jump(self, target: Label, *operands: Value, on: bool, advance: int = 0) -> None:
        self._emit(partial(control.jump, on=on, advance=advance), *operands)
        self._linker.aim(target)

    def _scalar(self, name: str, dtype: np.dtype) -> Value:
        x = self._walk.value(name)
        if x.layout.dtype != dtype or x.layout.size != 1:
            raise NoPlan
        if x.layout.value is None:
            return _reshaped(x, ())
        return Value(View(dtype, (), array_of(x.layout.value.item(), dtype)), 0)


def _known(value: Any) -> Value:
    array = np.asarray(value)
    return Value(View(array.dtype, array.shape, array), 0)


def _reshaped(x: Value, shape: Shape) -> Value:
    """For one element."""
    return Value(x.layout.view(shape, (x.layout.dtype.itemsize,) * len(shape)), x.address)


def _region(x: Value) -> int:
    return region_of(now(x.address))


def _is_same(a: Value, b: Value) -> bool:
    forms = [(x.dtype, form(x.shape), form(x.strides)) for x in (a.layout, b.layout)]
    return same(a.address, b.address) and forms[0] == forms[1]


def _at_least_one(count: Any) -> int:
    """What the scan outputs of no trips look like, only the body's declarations say."""
    if (rows := count.item()) < 1:
        raise NoPlan
    return rows


@deferred
def _capped(trips: int) -> int:
    return min(max(trips, 1), _MANY_TRIPS)
