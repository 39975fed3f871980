"""Makes the plan for a segment and one set of input shapes.

It walks the calls once. What depends only on shapes is worked out here and now, which also decides
branches; the rest is lowered to views and steps. Networks repeat their layers, so a call is
lowered only if no equal call has met inputs of the same layout before.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.compiler.draft import Call
from calrt_async.compiler.failures import Blame, raise_for
from calrt_async.compiler.inference import infer, work_out
from calrt_async.compiler.internal_ops import Attention, Fused, KernelOnly
from calrt_async.compiler.stages import Segment
from calrt_async.compiler.weights import Weight
from calrt_async.core.tensors import Shape
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.kernels.table import region_address
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import single
from calrt_async.ops.registry import is_built_in
from calrt_async.planning.builder import FIRST_SLOT, Builder, slot_and_offset
from calrt_async.planning.linker import Fragment, Linker
from calrt_async.planning.lowering import attention, pointwise
from calrt_async.planning.lowering.copies import copied
from calrt_async.planning.plan import FIRST_INPUT, WEIGHTS, Plan
from calrt_async.planning.strides import View, dense_strides

_IMMEDIATE_SIZE = 8  # constants this small are known by value, and live in the plan


class Layouts(dict[Hashable, View]):
    """Gives equal layouts one object, so that they compare by identity."""

    def of(self, x: View) -> View:
        if x.value is None:
            key: Hashable = (x.dtype, x.shape, x.strides)
        else:
            key = (x.dtype, x.shape, x.value.tobytes())
        if key not in self:
            self[key] = View(x.dtype, x.shape, x.value, () if x.value is not None else x.strides)
        return self[key]

    def dense(self, dtype: np.dtype, shape: Shape, value: np.ndarray | None) -> View:
        return self.of(View(dtype, shape, value, dense_strides(shape, dtype.itemsize)))


class _Prepared(NamedTuple):
    """A call, with what the walk needs of it. The walk's cost is paid for each new input shape."""

    call: Call
    kind: int
    """The same for calls that surely behave alike."""
    needed: bool
    fetch: Callable[[dict[str, Any]], tuple[Any, ...]]
    """Picks the call's inputs out of a table by name."""
    branches: "list[tuple[list[_Prepared], list[str]]]"
    """An If's calls and outputs, for false and for true."""


class Planner:
    """Holds what all the plans of one segment share."""

    def __init__(self, segment: Segment, constants: Mapping[str, Weight]) -> None:
        self.segment, self.shared = segment, Layouts()
        self.layouts: dict[str, Any] = {"": None}
        self.addresses = {"": 0}
        for name in {name for call in segment.calls for name in call.reads} & constants.keys():
            x = constants[name]
            value = x.value if x.size <= _IMMEDIATE_SIZE or name in segment.needed else None
            self.layouts[name] = self.shared.dense(x.dtype, x.shape, value)
            self.addresses[name] = 0 if x.offset is None else region_address(WEIGHTS) + x.offset
        self._calls = self._prepare(segment.calls, {})

    def _prepare(self, calls: Sequence[Call], kinds: dict[Hashable, int]) -> list[_Prepared]:
        prepared = []
        for call in calls:
            needed = not self.segment.needed.isdisjoint(call.outputs)
            bodies = [call.bodies[key] for key in ("else_branch", "then_branch") if call.bodies]
            branches = [(self._prepare(body.calls, kinds), body.outputs) for body in bodies]
            key = None if bodies else (_fingerprint(call.op), needed, len(call.inputs))
            # Two absent inputs more, as `itemgetter` gives a tuple only for several.
            fetch = itemgetter(*call.inputs, "", "")
            prepared.append(
                _Prepared(call, kinds.setdefault(key, len(kinds)), needed, fetch, branches)
            )
        return prepared

    def plan(
        self, inputs: Sequence[np.ndarray], blame: Blame, checkpoint: Callable[[], None]
    ) -> Plan:
        """Only the values of the inputs that the segment is keyed by are read."""
        walk = _Walk(self, blame, checkpoint)
        for index, (name, x) in enumerate(zip(self.segment.inputs, inputs, strict=True)):
            if x.dtype.hasobject:
                raise InputError(f"{name!r} holds strings or objects, where numbers were expected")
            value = np.array(x) if index in self.segment.keyed else None
            walk.layouts[name] = walk.shared.dense(x.dtype, x.shape, value)
            walk.addresses[name] = region_address(FIRST_INPUT + index)
        with np.errstate(all="ignore"):
            walk.run(self._calls)
        return walk.finish(self.segment)


class _Walk:
    def __init__(self, planner: Planner, blame: Blame, checkpoint: Callable[[], None]) -> None:
        self.shared = Layouts(planner.shared)
        self.layouts, self.addresses = dict(planner.layouts), dict(planner.addresses)
        self._linker = Linker(len(planner.segment.inputs), len(planner.segment.outputs))
        self._fragments: dict[Hashable, Fragment] = {}
        self._blame, self._checkpoint = blame, checkpoint

    def run(self, calls: Sequence[_Prepared]) -> None:
        layouts, addresses, fragments = self.layouts, self.addresses, self._fragments
        for call, kind, needed, fetch, branches in calls:
            given = fetch(layouts)
            try:
                if branches:
                    self._take(call, *branches[bool(single(given[0].value, "the condition"))])
                    continue
                fragment = fragments.get((kind, given))
                if fragment is None:
                    self._checkpoint()
                    lowering = partial(_lower_call, op=call.op, always=needed)
                    fragment = fragments[kind, given] = self._build(given[:-2], lowering)
                if len(fragment.outputs) < len(call.outputs) and any(
                    call.outputs[len(fragment.outputs) :]
                ):
                    raise ModelError(f"it gives only {len(fragment.outputs)} outputs")
            except Exception as error:
                raise_for(call.node, error, self._blame)
            slots = fetch(addresses)
            if fragment.sizes:
                slots = self._linker.add(fragment, call.node, slots[:-2])
            for name, (layout, slot, offset) in zip(call.outputs, fragment.outputs):  # noqa: B905
                if name:
                    layouts[name] = layout
                    addresses[name] = offset if slot < 0 else slots[slot] + offset

    def _take(self, call: Call, branch: Sequence[_Prepared], results: Sequence[str]) -> None:
        self.run(branch)
        for name, result in zip(call.outputs, results, strict=False):
            if name:
                self.layouts[name], self.addresses[name] = (
                    self.layouts[result],
                    self.addresses[result],
                )

    def _build(self, given: Sequence[View | None], make: Callable[..., Sequence[View]]) -> Fragment:
        builder = Builder(self._linker.literals, len(given))
        results = make(builder, inputs=[x and _in_slot(x, slot) for slot, x in enumerate(given)])
        outputs = [(self.shared.of(y), *slot_and_offset(y)) for y in results]
        words = np.array(builder.words, np.int64)
        return Fragment(words, builder.steps, builder.sizes, builder.overwrites, outputs)

    def finish(self, segment: Segment) -> Plan:
        results: dict[int, View] = {}
        for name in segment.outputs:
            layout, address = self.layouts[name], self.addresses[name]
            if address in results or not self._linker.is_whole_buffer(layout, address):
                fragment = self._build([layout], lambda b, inputs: [copied(b, b.placed(inputs[0]))])
                address = self._linker.add(fragment, segment.calls[-1].node, (address,))[-1]
            results[address] = layout
        try:
            return self._linker.finish(results)
        except ModelError as error:
            raise self._blame(str(error)) from error


def _in_slot(layout: View, slot: int) -> View:
    address = region_address(FIRST_SLOT + slot) if layout.value is None else 0
    return View(layout.dtype, layout.shape, layout.value, layout.strides, address)


def _lower_call(builder: Builder, op: Operator, inputs: list[Any], always: bool) -> Sequence[View]:
    if type(op) is Fused:
        return [pointwise.fused(builder, op, inputs)]
    if type(op) is Attention:
        if y := attention.attend(builder, op, inputs):
            return [y]
        for part, arguments in op.parts:
            inputs += _lower_call(builder, part, [inputs[index] for index in arguments], False)
        return inputs[-1:]
    results = infer(op, inputs)
    if any(y.dtype.hasobject for y in results):
        raise UnsupportedError("it gives strings, but the model does not declare that")
    known = work_out(op, inputs, results, always)
    if known is not None:
        return [View(y.dtype, y.shape, y) for y in known]
    return pointwise.lower(builder, op, inputs, results)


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
        return (x.dtype, x.shape, x.tobytes()) if x.size <= _IMMEDIATE_SIZE else id(x)
    return x if isinstance(x, int | str | np.dtype | None) else repr(x)
