"""Running a model again on inputs like its last, with all that can be known already worked out."""

from collections.abc import Hashable, Sequence
from typing import Any

from numpy import empty, ndarray

from calrt_async.compiler.stages import Segment
from calrt_async.core.tensors import address_of
from calrt_async.engine.binding import Binding
from calrt_async.engine.program import plan_key
from calrt_async.errors import InputError
from calrt_async.kernels.table import FINISHED
from calrt_async.kernels.team import Seat
from calrt_async.ops.control import NoPlan
from calrt_async.planning.plan import FIRST_INPUT, WINDOW, Plan

_FAULTS = {
    "elementwise": "integer division by zero",
    "recurrent": "sequence_lens must lie between 0 and the number of steps",
    "regions": "a batch index is out of range, or a corner is not finite",
    "suppress": "iou_threshold must lie between 0 and 1",
}
"""What a step of each kind has found if it fails, unless that is a bad index."""


class Repeat:
    """The bound plan of `segment` for the inputs that `key` stands for. It has no numpy step."""

    __slots__ = ("_binding", "_key", "_steps", "segment")

    def __init__(self, segment: Segment, key: Hashable, binding: Binding) -> None:
        self.segment, self._key, self._binding = segment, key, binding
        self._steps = len(binding.plan.nodes)

    def run(self, inputs: Sequence[Any], seat: Seat) -> list[ndarray] | None:
        """Give fresh outputs, or None if these are not inputs that the plan can read."""
        if plan_key(self.segment, inputs) != self._key:
            return None
        binding, region, outputs = self._binding, FIRST_INPUT, []
        plan, addresses = binding.plan, binding.addresses
        for x in inputs:
            if not x.flags.c_contiguous:
                return None
            addresses[region] = address_of(x)
            region += 1
        for wanted in plan.outputs:
            outputs.append(y := empty(wanted.shape, wanted.dtype))
            addresses[region] = address_of(y)
            region += 1
        if plan.shareable:
            seat.invite()
        status = seat.run(plan.addresses[0], self._steps, binding.regions, plan.nanoseconds)
        if status != FINISHED:
            raise index_error(plan, status)
        return outputs


def index_error(plan: Plan, step: int) -> InputError | NoPlan:
    if plan.costs.kinds[step] == WINDOW:
        return NoPlan()
    fault = _FAULTS.get(plan.costs.kinds[step], "an index is out of range")
    return InputError(f"{plan.nodes[step].label}: {fault}")
