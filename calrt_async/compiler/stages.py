"""Cuts a graph where shapes cannot be known in advance.

Nearly every model is one `Segment`, and runs as one plan. A cut comes before a node whose output
shape depends on data computed in the same segment; that data is then part of the next plan's key.
Operators on sequences or strings, and others marked `dynamic`, run between segments.

Branches and loops stay in their segment, in the hope that they keep their shapes. Only planning can
tell, so such a segment has a *fallback*: the same calls, cut around them.
"""

from collections.abc import Iterator, Sequence

import attrs

from calrt_async.compiler.admission import Admission, Demands, Survey
from calrt_async.compiler.draft import Call, Draft
from calrt_async.compiler.host_order import host_calls_outermost
from calrt_async.compiler.loops import as_trips, parts_of
from calrt_async.ops.control import TRIPS, Loop


@attrs.define(eq=False)
class Segment(Demands):
    calls: list[Call] = attrs.field(factory=list)
    inputs: list[str] = attrs.field(factory=list)
    outputs: list[str] = attrs.field(factory=list)
    keyed: list[int] = attrs.field(factory=list)
    """Where the `needed` values are in `inputs`."""
    fallback: "Staged | None" = None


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
                yield from item.fallback.segments() if item.fallback else ()
            else:
                for body in item.bodies.values():
                    yield from body.segments()


def stage(draft: Draft) -> Staged:
    return _Stager(draft).stage(draft.calls, draft.inputs, draft.outputs)


class _Stager:
    def __init__(self, draft: Draft) -> None:
        self._scope, self._survey = draft.scope, Survey(draft)

    def stage(
        self, calls: Sequence[Call], inputs: list[str], outputs: list[str], *, may_jump: bool = True
    ) -> Staged:
        stages: list[Admission | HostCall] = [admission := self._open(may_jump)]
        for call in host_calls_outermost(calls, self._survey.on_host):
            if admission.admit(call):
                continue
            stages.append(admission := self._open(may_jump))
            if not admission.admit(call):
                admission = self._open(may_jump)
                stages += self._host_call(call), admission
        staged = self._connect(stages, inputs, outputs)
        for item in staged.stages:
            if isinstance(item, Segment) and item.jumps:
                item.fallback = self.stage(item.calls, item.inputs, item.outputs, may_jump=False)
        return staged

    def _open(self, may_jump: bool) -> Admission:
        return Admission(self._survey, may_jump=may_jump)

    def _host_call(self, call: Call) -> HostCall:
        bodies = {key: self.stage(b.calls, b.inputs, b.outputs) for key, b in call.bodies.items()}
        if (parts := parts_of(call)) and call not in self._survey.tainted:
            whole, inputs = call, list[str]()
            if type(call.op) is Loop:
                whole, inputs = as_trips(call, parts, self._scope)
            if (admission := self._open(may_jump=True)).admit(whole):
                bodies[TRIPS] = self._connect([admission], inputs, whole.outputs)
        return HostCall(call, bodies, call.reads if bodies else [])

    def _connect(
        self, parts: Sequence[Admission | HostCall], inputs: list[str], outputs: list[str]
    ) -> Staged:
        stages: list[Segment | HostCall] = []
        for part in parts:
            if isinstance(part, HostCall):
                stages.append(part)
            elif part.calls:
                demands = attrs.asdict(part.demands, recurse=False)
                stages.append(Segment(calls=part.calls, **demands))

        # In the graph's own order, a lone segment takes and gives the caller's lists as they are.
        input_order, output_order = (
            {name: index for index, name in enumerate(names)} for names in (inputs, outputs)
        )
        live, expiring = set(outputs), []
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
        return Staged(inputs, stages, outputs, expiring[::-1])
