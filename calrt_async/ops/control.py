"""Branches and loops, as the host runs them. `planning/flow.py` has those that stay in a plan.

Each call of a body checks for cancellation, so an endless loop can stop.
"""

import contextlib
from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, Final, TypeVar

import attrs
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from calrt_async.core.graph import Graph
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Body, ControlFlow, operator
from calrt_async.ops.checks import single

T = TypeVar("T")

PROLOGUE: Final = "prologue"
"""A body that the compiler may give a loop. It runs once, and its results go to every trip."""
TRIPS: Final = "trips"
"""Another, which runs many trips as one plan: see `compiler.loops.Trips`. A Scan's runs all."""

MOST_TRIPS: Final = 2**63 - 1
ROOM_BYTES: Final = 32 << 20
"""The most that is set aside for a scan output before it is known to be needed."""
_FIRST_ROOM = 256
_ITEM_BYTES = 128  # what an array takes beside its elements


class NoPlan(UnsupportedError):
    """A branch or a loop does not keep its shapes, so the host has to run it."""

    def __init__(self, message: str = "the shapes inside this model depend on its data") -> None:
        super().__init__(message)


@operator("If")
@attrs.frozen(kw_only=True)
class If(ControlFlow):
    then_branch: Graph
    else_branch: Graph
    output_count: int

    def __attrs_post_init__(self) -> None:
        for branch in (self.then_branch, self.else_branch):
            _check_body(branch, inputs=0, outputs=self.output_count)

    def compute(self, bodies: Mapping[str, Body], /, cond: np.ndarray) -> Any:
        return tuple(bodies[branch_for(cond)]())


def branch_for(condition: np.ndarray | None) -> str:
    """Which of an If's subgraphs runs."""
    return "then_branch" if single(condition, "the condition") else "else_branch"


@operator("Loop")
@attrs.frozen(kw_only=True)
class Loop(ControlFlow):
    """The body's condition ends the loop even if the node has none: exporters rely on that."""

    body: Graph
    output_count: int

    def compute(
        self,
        bodies: Mapping[str, Body],
        /,
        trip_count: np.ndarray | None = None,
        cond: np.ndarray | None = None,
        *initial: Any,
    ) -> Any:
        carried = len(initial)
        _check_body(self.body, inputs=2 + carried, outputs=1 + max(carried, self.output_count))
        counter_shape, cond_shape = (_scalar_shape(info) for info in self.body.inputs[:2])
        stacks = [(_List if y.sequence else _Stack)(y) for y in self.body.outputs[1 + carried :]]
        state, trip = list(initial), 0
        going = cond is None or single(cond, "the condition")
        most = MOST_TRIPS if trip_count is None else index(single(trip_count, "M"))
        fixed = _run_prologue(bodies) if going and most > 0 else []
        tries = 2 if TRIPS in bodies else 0  # state may take its lasting shape in the first trip
        while going and trip < most:
            if tries:
                room = _room(stacks, trip)
                limit, first, rows = map(np.array, (min(most, trip + room), trip, room))
                try:
                    *results, again, reached = bodies[TRIPS](limit, *state, *fixed, first, rows)
                except NoPlan:
                    tries -= 1
                else:
                    for stack, items in zip(stacks, results[carried:], strict=True):
                        stack.extend(items[: reached - trip])
                    going, state, trip = again.item(), results[:carried], reached.item()
                    continue
            counter = np.full(counter_shape, trip, np.int64)
            again, *results = bodies["body"](counter, np.full(cond_shape, True), *state, *fixed)
            going, state, trip = single(again, "the body's condition"), results[:carried], trip + 1
            for stack, item in zip(stacks, results[carried:], strict=True):
                stack.append(item)
        return (*state, *(stack.finish() for stack in stacks))


@operator("Scan", since=9)
@attrs.frozen(kw_only=True)
class Scan(ControlFlow):
    body: Graph
    num_scan_inputs: int
    scan_input_axes: tuple[int, ...] = ()
    scan_input_directions: tuple[int, ...] = ()
    scan_output_axes: tuple[int, ...] = ()
    scan_output_directions: tuple[int, ...] = ()

    def compute(self, bodies: Mapping[str, Body], /, *inputs: Any) -> Any:
        if TRIPS in bodies:
            with contextlib.suppress(NoPlan):
                return tuple(bodies[TRIPS]())
        carried = _count_carried(self.num_scan_inputs, inputs)
        _check_body(self.body, inputs=len(inputs), outputs=carried)
        scanned = [
            np.moveaxis(x, axis, 0)[::step]
            for x, axis, step in orient(
                inputs[carried:], self.scan_input_axes, self.scan_input_directions
            )
        ]
        if len({len(x) for x in scanned}) > 1:
            raise InputError(f"scan inputs have different lengths: {[len(x) for x in scanned]}")
        stacks = [_Stack(info) for info in self.body.outputs[carried:]]
        state, fixed = list(inputs[:carried]), _run_prologue(bodies) if len(scanned[0]) else []
        for position in range(len(scanned[0])):
            items = [np.asarray(x[position, ...], order="C") for x in scanned]
            results = bodies["body"](*state, *items, *fixed)
            state = results[:carried]
            for stack, item in zip(stacks, results[carried:], strict=True):
                stack.append(item)
        stacked = [stack.finish() for stack in stacks]
        outputs = [
            np.moveaxis(y[::step], 0, normalize_axis_index(axis, y.ndim))
            for y, axis, step in orient(stacked, self.scan_output_axes, self.scan_output_directions)
        ]
        return (*state, *outputs)


@operator("Scan", since=8)
@attrs.frozen(kw_only=True)
class BatchedScan(ControlFlow):
    """The first Scan: every value has a batch axis, and each row may have its own length."""

    body: Graph
    num_scan_inputs: int
    directions: tuple[int, ...] = ()

    def compute(
        self, bodies: Mapping[str, Body], /, lengths: np.ndarray | None, *inputs: np.ndarray
    ) -> Any:
        carried = _count_carried(self.num_scan_inputs, inputs)
        batch, longest = inputs[-1].shape[:2]
        if lengths is None:
            lengths = np.full(batch, longest)
        if not batch or lengths.shape != (batch,) or lengths.min() < 1 or lengths.max() > longest:
            raise InputError(f"sequence_lens must be {batch} lengths from 1 to {longest}")
        scan = Scan(
            body=self.body,
            num_scan_inputs=self.num_scan_inputs,
            scan_input_directions=self.directions,
        )
        stacks = [_Stack(info) for info in self.body.outputs]
        for row, length in enumerate(lengths):
            state = [x[row, ...] for x in inputs[:carried]]
            results = scan.compute(bodies, *state, *(x[row, :length] for x in inputs[carried:]))
            for place, (stack, y) in enumerate(zip(stacks, results, strict=True)):
                if place >= carried:
                    check_size((longest, *y.shape[1:]), y.itemsize)
                    y = np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1))
                stack.append(y)
        return tuple(stack.finish() for stack in stacks)


@operator("SequenceMap", since=17)
@attrs.frozen(kw_only=True)
class SequenceMap(ControlFlow):
    """Inputs that are sequences give one item to each call; tensors are passed whole."""

    body: Graph

    def compute(
        self, bodies: Mapping[str, Body], /, sequence: list[np.ndarray], *others: Any
    ) -> Any:
        _check_body(self.body, inputs=1 + len(others), outputs=1)
        if any(isinstance(x, list) and len(x) != len(sequence) for x in others):
            raise InputError("the sequences have different lengths")
        results: list[list[np.ndarray]] = [[] for _ in self.body.outputs]
        nbytes = 0
        for place, item in enumerate(sequence):
            rest = [x[place] if isinstance(x, list) else x for x in others]
            for result, y in zip(results, bodies["body"](item, *rest), strict=True):
                nbytes += y.nbytes
                check_size((nbytes,))
                result.append(y.copy())
        return tuple(results)


class _Stack:
    """One scan output, gathered in a buffer that doubles, since its length is not known ahead."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self._buffer: np.ndarray | None = None
        self._length = 0

    def append(self, item: Any) -> None:
        if not isinstance(item, np.ndarray):
            raise ModelError(f"scan output {self._info.name!r} is not a tensor")
        self.extend(item[None])

    def extend(self, items: np.ndarray) -> None:
        shape, end = items.shape[1:], self._length + len(items)
        check_size((end, *shape), items.itemsize)
        if self._buffer is None:  # It is full, so it is never written to.
            self._buffer, self._length = items, end
            return
        if shape != self._buffer.shape[1:] or items.dtype != self._buffer.dtype:
            raise ModelError(
                f"scan output {self._info.name!r} changed from {self._buffer.dtype} "
                f"{list(self._buffer.shape[1:])} to {items.dtype} {list(shape)}"
            )
        if end > len(self._buffer):
            grown = np.empty((max(end, 2 * self._length), *shape), items.dtype)
            grown[: self._length] = self._buffer[: self._length]
            self._buffer = grown
        self._buffer[self._length : end] = items
        self._length = end

    @property
    def row_bytes(self) -> int:
        return 0 if self._buffer is None else self._buffer[:1].nbytes

    def finish(self) -> Any:
        if self._buffer is not None:
            return self._buffer[: self._length]
        if self._info.dtype is None:
            raise ModelError(f"the body never ran and declares no type for {self._info.name!r}")
        declared = [size if isinstance(size, int) else 0 for size in self._info.shape or ()]
        return np.empty((0, *declared), self._info.dtype)


class _List(_Stack):
    """What the compiler makes of a sequence that each trip appends to. Shapes may differ."""

    def __init__(self, info: TensorInfo) -> None:
        super().__init__(info)
        self._items: list[np.ndarray] = []
        self._nbytes = 0

    def extend(self, items: np.ndarray) -> None:
        self._nbytes += items.nbytes + len(items) * _ITEM_BYTES
        check_size((self._nbytes,))
        self._items += [items[place, ...] for place in range(len(items))]

    @property
    def row_bytes(self) -> int:
        return self._items[-1].nbytes if self._items else 0

    def finish(self) -> Any:
        return self._items


def _run_prologue(bodies: Mapping[str, Body]) -> list[Any]:
    return bodies[PROLOGUE]() if PROLOGUE in bodies else []


def _room(stacks: Sequence[_Stack], trips: int) -> int:
    """How many trips to run next. It is a power of two, so that few plans are made."""
    if not stacks:
        return MOST_TRIPS
    fitting = ROOM_BYTES // max(1, *[stack.row_bytes for stack in stacks])
    return 1 << max(1, min(fitting, max(_FIRST_ROOM, trips))).bit_length() - 1


def _check_body(body: Graph, *, inputs: int, outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < outputs:
        raise ModelError(
            f"subgraph {body.name!r} has {len(body.inputs)} inputs and {len(body.outputs)} "
            f"outputs; expected {inputs} and {outputs}"
        )


def _count_carried(num_scan_inputs: int, inputs: Sequence[Any]) -> int:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}; expected 1 to {len(inputs)}")
    return len(inputs) - num_scan_inputs


def orient(
    arrays: Sequence[T], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[T, int, int]]:
    """Give each array its scan axis and its step, 1 or -1."""
    defaults = [0] * len(arrays)
    axes, directions = axes or defaults, directions or defaults
    if len(axes) != len(arrays) or len(directions) != len(arrays):
        raise ModelError(f"expected {len(arrays)} scan axes and directions")
    steps = [-1 if backwards else 1 for backwards in directions]
    return list(zip(arrays, axes, steps, strict=True))


def _scalar_shape(info: TensorInfo) -> tuple[int, ...]:
    """Bodies declare their counter and condition either as scalars or with shape [1]."""
    return (1,) * len(info.shape or ())
