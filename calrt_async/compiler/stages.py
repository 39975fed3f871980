"""Cuts a graph where shapes cannot be known in advance.

Nearly every model is one `Segment`, and runs as one plan. A cut comes before a node whose output
shape depends on data computed in the same segment; that data is then part of the next plan's key.
Loops, operators on sequences or strings, and others marked `dynamic` run between segments.
"""

from collections.abc import Iterable, Iterator

import attrs

from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.host_order import host_calls_outermost
from calrt_async.compiler.inference import static_among
from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core.dtypes import STRING
from calrt_async.ops.control import If
from calrt_async.ops.shapes import ShapeReader

_SMALL_KEY = 8  # elements of an integer input whose value a plan may depend on indirectly


@attrs.define(eq=False)
class Segment:
    calls: list[Call] = attrs.field(factory=list)
    inputs: list[str] = attrs.field(factory=list)
    outputs: list[str] = attrs.field(factory=list)
    needed: set[str] = attrs.field(factory=set)
    """Values that planning must work out. For inputs among them, the value is part of the key."""
    keyed: list[int] = attrs.field(factory=list)
    """Where those are in `inputs`."""


@attrs.frozen(eq=False)
class HostCall:
    call: Call
    bodies: dict[str, "Staged"]
    captures: list[str]


@attrs.frozen(eq=False)
class Staged:
    inputs: list[str]
    stages: list[Segment | HostCall]
    outputs: list[str]
    expiring: list[list[str]]
    """For each stage, the values that nothing reads afterwards."""

    def segments(self) -> Iterator[Segment]:
        """Those of subgraphs too."""
        for item in self.stages:
            if isinstance(item, Segment):
                yield item
            else:
                for body in item.bodies.values():
                    yield from body.segments()


def stage(draft: Draft) -> Staged:
    return _Stager(draft).stage(draft)


class _Stager:
    def __init__(self, draft: Draft) -> None:
        self._scope: Scope = draft.scope
        self._shape_derived = draft.shape_derived()
        self._opaque = {name for name, x in self._scope.constants.items() if x.dtype == STRING}
        self._on_host: set[Call] = set()
        self._find_opaque(draft)

    def _find_opaque(self, draft: Draft) -> None:
        """Mark what may not be a numeric tensor, and so cannot lie in an arena."""
        self._opaque.update(name for name in draft.inputs if not self._is_numeric(name))
        for call in draft.calls:
            for body in call.bodies.values():
                self._find_opaque(body)
            results = [name for body in call.bodies.values() for name in body.outputs]
            tainted = not self._opaque.isdisjoint((*call.inputs, *results))
            unsure = tainted or (call.op.dynamic and type(call.op) is not If)
            if isinstance(call.op, KernelOnly):
                continue
            opaque = [
                name
                for name in call.outputs
                if name and not self._is_numeric(name, default=not unsure)
            ]
            self._opaque.update(opaque)
            if unsure or opaque:
                self._on_host.add(call)

    def _is_numeric(self, name: str, default: bool = False) -> bool:
        info = self._scope.types.get(name)
        if info is not None and (info.sequence or info.optional):
            return False
        return default if info is None or info.dtype is None else info.dtype != STRING

    def stage(self, draft: Draft) -> Staged:
        stages: list[Segment | HostCall] = []
        segment, made = Segment(), dict[str, Call]()
        for call in host_calls_outermost(draft.calls, self._on_host):
            if self._admit(segment, made, call):
                continue
            stages.append(segment)
            segment, made = Segment(), {}
            if not self._admit(segment, made, call):
                bodies = {key: self.stage(body) for key, body in call.bodies.items()}
                stages.append(HostCall(call, bodies, call.reads if bodies else []))
        stages = [s for s in (*stages, segment) if isinstance(s, HostCall) or s.calls]

        # In the graph's own order, a lone segment takes and gives the caller's lists as they are.
        input_order, output_order = (
            {name: index for index, name in enumerate(names)}
            for names in (draft.inputs, draft.outputs)
        )
        live, expiring = set(draft.outputs), []
        for item in reversed(stages):
            calls = item.calls if isinstance(item, Segment) else [item.call]
            written = {name: None for call in calls for name in call.outputs if name}
            reads = dict.fromkeys(name for call in calls for name in call.reads)
            reads = {name: None for name in reads if name not in written}
            if isinstance(item, Segment):
                item.outputs = [name for name in written if name in live]
                item.outputs.sort(key=lambda name: output_order.get(name, -1))
                item.inputs = [name for name in reads if not self._scope.is_fixed(name)]
                item.inputs.sort(key=lambda name: input_order.get(name, -1))
                item.keyed = [i for i, name in enumerate(item.inputs) if name in item.needed]
            expiring.append([name for name in reads if name not in live])
            live.update(reads)
        return Staged(draft.inputs, stages, draft.outputs, expiring[::-1])

    def _admit(self, segment: Segment, made: dict[str, Call], call: Call) -> bool:
        """Add the call to the segment if it can be planned there. If not, `made` is spoilt."""
        needed: set[str] = set()
        if not self._can_plan([call], segment.needed, made, needed):
            if not segment.calls:
                made.clear()
            return False
        segment.calls.append(call)
        segment.needed |= needed
        return True

    def _can_plan(
        self, calls: Iterable[Call], settled: set[str], made: dict[str, Call], needed: set[str]
    ) -> bool:
        for call in calls:
            if call in self._on_host:
                return False
            if not self._can_work_out(static_among(call.op, call.inputs), settled, made, needed):
                return False
            nested = [inner for body in call.bodies.values() for inner in body.calls]
            if not self._can_plan(nested, settled, made, needed):
                return False
            made.update(dict.fromkeys(call.outputs, call))
        return True

    def _can_work_out(
        self, names: list[str], settled: set[str], made: dict[str, Call], needed: set[str]
    ) -> bool:
        """Whether planning can find these values from shapes, constants and small inputs."""
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in settled or name in needed:
                continue
            call = made.get(name)
            if call is None:
                if not (name in names or name in self._scope.constants or self._is_small(name)):
                    return False
            elif isinstance(call.op, KernelOnly) or not call.op.pure:
                return False
            elif call.bodies:
                index = call.outputs.index(name)
                pending += [body.outputs[index] for body in call.bodies.values()]
            elif not isinstance(call.op, ShapeReader):
                pending += call.reads
            needed.add(name)
        return True

    def _is_small(self, name: str) -> bool:
        dtype, shape = self._scope.dtype(name), self._scope.shape(name)
        if dtype is None or dtype.kind not in "iub":
            return False
        if shape is not None and len(shape) < 2 and all(isinstance(n, int) for n in shape):
            return not shape or shape[0] <= _SMALL_KEY  # type: ignore[operator]
        return name in self._shape_derived and shape is not None and len(shape) < 2
