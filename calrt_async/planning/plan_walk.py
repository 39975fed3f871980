"""Walks a segment's calls once, to make its plan.

What depends only on shapes is worked out here and now, which also decides branches; the rest is
lowered to views and steps. Networks repeat their layers, so a call is lowered only if no equal
call has met inputs of the same layout before.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.draft import Call, Scope
from calrt_async.compiler.failures import Blame
from calrt_async.compiler.internal_ops import Fused, KernelOnly
from calrt_async.compiler.stages import Segment
from calrt_async.compiler.walk import Walk
from calrt_async.compiler.weights import Weight
from calrt_async.core.graph import Node
from calrt_async.core.open_sizes import form, same
from calrt_async.core.tape import later, pinned
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels.table import region_address
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import single
from calrt_async.ops.control import NoPlan
from calrt_async.ops.registry import is_built_in
from calrt_async.planning.builder import FIRST_SLOT, Builder, slot_and_offset
from calrt_async.planning.flow import Value, plan_flow
from calrt_async.planning.grouping import grouped
from calrt_async.planning.kernel_set import KernelSet
from calrt_async.planning.linker import Fragment, Linker
from calrt_async.planning.lowering.calls import lower_call
from calrt_async.planning.lowering.control import window
from calrt_async.planning.lowering.copies import copied
from calrt_async.planning.lowering.lookup import Grouped
from calrt_async.planning.open_arrays import OpenArray, split
from calrt_async.planning.plan import FIRST_INPUT, IMMEDIATE_SIZE, NO_PLAN, WEIGHTS
from calrt_async.planning.strides import View, dense_strides

_STORED = "\0stored"
"""After a constant's name, it gives the same constant as known only by its address."""


class Layouts(dict[Hashable, View]):
    """Gives equal layouts one object, so that they compare by identity."""

    def of(self, x: View) -> View:
        value: Any = x.value
        if value is None:
            content = form(x.strides)
        else:
            content = (value.identity() if isinstance(value, OpenArray) else value.tobytes(), None)
        if (key := (x.dtype, form(x.shape), content)) not in self:
            self[key] = View(x.dtype, x.shape, value, x.strides if value is None else ())
        return self[key]

    def dense(self, dtype: np.dtype, shape: Shape, value: np.ndarray | None) -> View:
        return self.of(View(dtype, shape, value, dense_strides(shape, dtype.itemsize)))


class Groundwork:
    """What all the walks through one segment share."""

    def __init__(
        self, segment: Segment, scope: Scope, constants: Mapping[str, Weight], kernels: KernelSet
    ) -> None:
        self.segment, self.kernels, self.shared = segment, kernels, Layouts()
        self.calls = grouped(segment, scope)
        self.layouts: dict[str, View | None] = {"": None}
        self.addresses: dict[str, int] = {}
        for name in {name for call in segment.calls for name in call.reads} & constants.keys():
            x = constants[name]
            value = x.value if x.size <= IMMEDIATE_SIZE or name in segment.needed else None
            self.layouts[name] = self.shared.dense(x.dtype, x.shape, value)
            self.addresses[name] = 0 if x.offset is None else region_address(WEIGHTS) + x.offset
            self.layouts[name + _STORED] = self.shared.dense(x.dtype, x.shape, None)
            self.addresses[name + _STORED] = self.addresses[name]
        self.prepared: dict[Call, tuple[int, Callable[..., Any]]] = {}
        """A number that is equal for calls that surely behave alike, and a picker of the inputs."""
        self._prepare(self.calls, {})

    def _prepare(self, calls: Sequence[Call], kinds: dict[Hashable, int]) -> None:
        for call in calls:
            for body in call.bodies.values():
                self._prepare(body.calls, kinds)
            needed = not self.segment.needed.isdisjoint(call.outputs)
            key = None if call.bodies else (_fingerprint(call.op), needed)
            names = call.inputs
            if type(call.op) is Fused or isinstance(call.op, Grouped):
                # These need few values, and layers differ in their scales.
                names = [
                    n + _STORED
                    if n + _STORED in self.layouts and n not in self.segment.needed
                    else n
                    for n in names
                ]
            self.prepared[call] = kinds.setdefault(key, len(kinds)), picker(*names)


class PlanWalk(Walk):
    """Knows each value's layout, and its address, which is 0 if it is known only by value."""

    def __init__(self, ground: Groundwork, blame: Blame, checkpoint: Callable[[], None]) -> None:
        super().__init__(dict(ground.layouts), blame)
        self.shared, self.addresses = Layouts(ground.shared), defaultdict(int, ground.addresses)
        self.tables.append(self.addresses)
        self._ground, self._checkpoint = ground, checkpoint
        self.linker = Linker(len(ground.segment.inputs), len(ground.segment.outputs))
        self._fragments: dict[Hashable, Fragment] = {}

    def plan(self, inputs: Sequence[TensorType]) -> Any:
        """The plan, which is to come later if anything in the inputs is open."""
        segment = self._ground.segment
        for index, (name, x) in enumerate(zip(segment.inputs, inputs, strict=True)):
            self.known[name] = self.shared.dense(x.dtype, x.shape, x.value)
            self.addresses[name] = region_address(FIRST_INPUT + index)
        try:
            self.run(self._ground.calls)
        except NoPlan:
            return NO_PLAN
        return self._finish(segment)

    def condition(self, known: View) -> np.ndarray:
        return np.array(pinned(later(single, known.value, "the condition")))

    def take_branch(self, call: Call) -> None:
        if self.known[call.inputs[0]].value is None:
            plan_flow(self, call)
        else:
            super().take_branch(call)

    def visit(self, call: Call) -> Sequence[View]:
        if call.bodies or call in self._ground.segment.windows:
            return self._visit_flow(call)
        kind, pick_inputs = self._ground.prepared[call]
        inputs, slots = pick_inputs(self.known), pick_inputs(self.addresses)
        invariant = self.linker.invariant(slots)
        fragment = self._fragments.get(key := (kind, inputs, invariant))
        if fragment is None:
            self._checkpoint()
            needed = not self._ground.segment.needed.isdisjoint(call.outputs)
            lowering = partial(lower_call, op=call.op, always=needed)
            fragment = self._fragments[key] = self._build(inputs, lowering, invariant)
        if fragment.places:
            if fragment.sizes or fragment.steps:
                slots = self.linker.add(fragment, call.node, slots)
            for name, (slot, offset) in zip(call.outputs, fragment.places):  # noqa: B905
                if name:
                    self.addresses[name] = offset if slot < 0 else slots[slot] + offset
        return fragment.layouts

    def value(self, name: str) -> Value:
        return Value(self.known[name], self.addresses[name])

    def bind(self, names: Sequence[str], values: Sequence[Value]) -> None:
        for name, (layout, address) in zip(names, values, strict=False):
            if name:
                self.known[name], self.addresses[name] = self.shared.of(layout), address

    def emit(self, node: Node, lower: Callable[..., View | None], *operands: Value) -> Any:
        """Add the steps of `lower(builder, *operands)`, and give the `Value` of its result."""

        def make(builder: Builder, inputs: list[View]) -> list[View]:
            y = lower(builder, *map(builder.placed, inputs))
            return [] if y is None else [y]

        layouts, addresses = zip(*operands, strict=True)
        fragment = self._build(layouts, make, self.linker.invariant(addresses))
        slots = self.linker.add(fragment, node, addresses)
        for layout, (slot, offset) in zip(fragment.layouts, fragment.places, strict=True):
            return Value(layout, offset if slot < 0 else slots[slot] + offset)
        return None

    def _visit_flow(self, call: Call) -> Sequence[View]:
        if call.bodies:
            plan_flow(self, call)
        else:
            axis, length = self._ground.segment.windows[call]
            lower = partial(window, axis=axis, length=length)
            self.bind(
                call.outputs, [self.emit(call.node, lower, *map(self.value, call.inputs[:3]))]
            )
        return [self.known[name] for name in call.outputs]

    def _build(
        self,
        given: Sequence[View | None],
        make: Callable[..., Sequence[View]],
        invariant: Sequence[int] = (),
    ) -> Fragment:
        builder = Builder(self._ground.kernels, self.linker.literals, len(given), invariant)
        results = make(builder, inputs=[x and _in_slot(x, slot) for slot, x in enumerate(given)])
        layouts = [self.shared.of(y) for y in results]
        is_stored = builder.sizes or not all(same(y.address, 0) for y in results)
        places = [slot_and_offset(y) for y in results] if is_stored else []
        early = None
        if builder.early_steps:
            words, open_words = split(builder.early_words, np.int64)
            early = Fragment(words, open_words, builder.early_steps, (), (), (), ())
        words, open_words = split(builder.words, np.int64)
        return Fragment(
            words, open_words, builder.steps, builder.sizes, builder.overwrites, layouts, places,
            early,
        )  # fmt: skip

    def _finish(self, segment: Segment) -> Any:
        results: dict[int, View] = {}
        for name in segment.outputs:
            layout, address = self.known[name], self.addresses[name]
            if not self.linker.is_whole_buffer(layout, address) or address in results:
                fragment = self._build([layout], lambda b, inputs: [copied(b, b.placed(inputs[0]))])
                address = self.linker.add(fragment, segment.calls[-1].node, (address,))[-1]
            results[address] = layout
        try:
            return self.linker.finish(results)
        except ModelError as error:
            if segment.jumps:  # The room may be for a branch or a trip that no run takes.
                return NO_PLAN
            raise self.blame(str(error)) from error


def picker(*names: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Picks a tuple out of a table. `itemgetter` is quickest, but makes one only of several."""
    if len(names) > 1:
        return itemgetter(*names)
    return lambda table: (table[names[0]],) if names else ()


def _in_slot(layout: View, slot: int) -> View:
    address = region_address(FIRST_SLOT + slot) if layout.value is None else 0
    return View(layout.dtype, layout.shape, layout.value, layout.strides, address)


def _fingerprint(x: Any) -> Any:
    """Equal for operators that surely behave alike."""
    if isinstance(x, Operator):
        if not (x.pure and (isinstance(x, KernelOnly) or is_built_in(type(x)))):
            return id(x)
        fields = attrs.fields(kind) if attrs.has(kind := type(x)) else ()
        return (kind, *[_fingerprint(getattr(x, field.name)) for field in fields])
    if isinstance(x, tuple | list):
        return tuple(map(_fingerprint, x))
    if isinstance(x, np.ndarray):
        return (x.dtype, x.shape, x.tobytes()) if x.size <= IMMEDIATE_SIZE else id(x)
    return x if isinstance(x, int | str | np.dtype | None) else repr(x)
