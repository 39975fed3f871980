"""Decides which calls can share a plan: those whose shapes planning can work out."""

from collections.abc import Iterable

import attrs

from calrt_async.compiler.draft import Call, Draft
from calrt_async.compiler.inference import WORKED_OUT_BYTES, static_among
from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.compiler.loops import parts_of, sizing_inputs
from calrt_async.core.dtypes import STRING
from calrt_async.ops.control import If
from calrt_async.ops.shapes import ShapeReader

_SMALL_KEY = 8  # elements of an integer input whose value a plan may depend on indirectly


@attrs.define(eq=False)
class Demands:
    """What a run of calls asks of its plans."""

    needed: set[str] = attrs.field(factory=set)
    """Values that planning must work out. For inputs among them, the value is part of the key."""
    windows: dict[Call, tuple[int, int]] = attrs.field(factory=dict)
    """The Slices whose bounds only the run knows, as in `Scope.windows`."""
    jumps: bool = False
    """Whether there is a loop, or a branch that the data decides."""


class Survey:
    """What follows for a model's values and calls from their types."""

    def __init__(self, draft: Draft) -> None:
        self.scope = draft.scope
        self._shape_derived = draft.shape_derived()
        self._opaque = {name for name, x in self.scope.constants.items() if x.dtype == STRING}
        self.on_host: set[Call] = set()
        self.tainted: set[Call] = set()
        """Those of them whose inputs, or bodies' results, may not be numeric tensors."""
        self._find_opaque(draft)

    def is_small(self, name: str) -> bool:
        dtype, shape = self.scope.dtype(name), self.scope.shape(name)
        if dtype is None or dtype.kind not in "iub":
            return False
        if shape is not None and len(shape) < 2 and all(isinstance(n, int) for n in shape):
            return not shape or shape[0] <= _SMALL_KEY  # type: ignore[operator]
        return name in self._shape_derived and shape is not None and len(shape) < 2

    def _find_opaque(self, draft: Draft) -> None:
        """Mark what may not be a numeric tensor, and so cannot lie in an arena."""
        self._opaque.update(name for name in draft.inputs if not self._is_numeric(name))
        for call in draft.calls:
            for body in call.bodies.values():
                self._find_opaque(body)
            results = [name for body in call.bodies.values() for name in body.outputs]
            tainted = not self._opaque.isdisjoint((*call.inputs, *results))
            unsure = tainted or (call.op.dynamic and type(call.op) is not If and not parts_of(call))
            if isinstance(call.op, KernelOnly):
                continue
            opaque = [
                name
                for name in call.outputs
                if name and not self._is_numeric(name, default=not unsure)
            ]
            self._opaque.update(opaque)
            if tainted:
                self.tainted.add(call)
            if unsure or opaque:
                self.on_host.add(call)

    def _is_numeric(self, name: str, default: bool = False) -> bool:
        info = self.scope.types.get(name)
        if info is not None and (info.sequence or info.optional):
            return False
        return default if info is None or info.dtype is None else info.dtype != STRING


class Admission:
    """Gathers the calls of one segment. Without `may_jump`, planning must decide every branch."""

    def __init__(self, survey: Survey, *, may_jump: bool) -> None:
        self._survey, self._scope, self._may_jump = survey, survey.scope, may_jump
        self.calls: list[Call] = []
        self.demands = Demands()
        self._made: dict[str, Call] = {}
        self._more = Demands()
        """Those of the call that is being tried."""

    def admit(self, call: Call) -> bool:
        """Add the call if it can be planned here. After one that cannot, no other may follow."""
        more = self._more = Demands()
        if not self._can_plan([call]):
            return False
        self.calls.append(call)
        self.demands.needed |= more.needed
        self.demands.windows |= more.windows
        self.demands.jumps |= more.jumps
        return True

    def _can_plan(self, calls: Iterable[Call]) -> bool:
        for call in calls:
            if call in self._survey.on_host or not self._can_size(call):
                return False
            if not all(self._can_plan(body.calls) for body in call.bodies.values()):
                return False
            self._made.update(dict.fromkeys(call.outputs, call))
        return True

    def _can_size(self, call: Call) -> bool:
        more = self._more
        if parts := parts_of(call):
            sizing, more.jumps = sizing_inputs(call, parts, self._scope), True
            # The results of a prologue are among them, until its calls are reached.
            self._made.update(dict.fromkeys(parts.body.inputs, call))
            return self._may_jump and sizing is not None and self._can_work_out(sizing)
        if self._can_work_out(static_among(call.op, call.inputs)):
            return True
        if type(call.op) is If:
            more.jumps = True
            return self._may_jump and not self._picks_a_table(call)
        if more.jumps and (window := self._scope.windows.get(call.outputs[0])):
            more.windows[call] = window
            return True
        return False

    def _picks_a_table(self, call: Call) -> bool:
        """A branch's results are copied, which for large constants costs more than a cut."""
        constants = self._scope.constants
        results = [name for body in call.bodies.values() for name in body.outputs]
        return sum(constants[n].nbytes for n in results if n in constants) > WORKED_OUT_BYTES

    def _can_work_out(self, names: list[str]) -> bool:
        """Whether planning can find these values from shapes, constants and small inputs."""
        pending, found = list(names), set()
        while pending:
            name = pending.pop()
            if name in found or name in self.demands.needed or name in self._more.needed:
                continue
            call = self._made.get(name)
            if call is None:
                is_given = name in names or name in self._scope.constants
                if not (is_given or self._survey.is_small(name)):
                    return False
            elif isinstance(call.op, KernelOnly) or not call.op.pure:
                return False
            elif type(call.op) is If:
                index = call.outputs.index(name)
                pending += [call.inputs[0], *[body.outputs[index] for body in call.bodies.values()]]
            elif call.bodies:
                return False
            elif not isinstance(call.op, ShapeReader):
                pending += call.reads
            found.add(name)
        self._more.needed |= found
        return True
