"""Running a model again on inputs like its last, with all that can be known already worked out."""

from collections.abc import Sequence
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
    """The bound plan of `segment` for inputs like these. It has no numpy step."""

    __slots__ = ("_binding", "_inputs", "_key", "_outputs", "_steps", "segment")

    def __init__(self, segment: Segment, inputs: Sequence[Any], binding: Binding) -> None:
        self.segment, self._binding, self._steps = segment, binding, len(binding.plan.nodes)
        self._key = plan_key(segment, inputs) if segment.keyed else None
        self._inputs = [(index, x.shape, x.dtype) for index, x in enumerate(inputs)]
        outputs = enumerate(binding.plan.outputs, FIRST_INPUT + len(inputs))
        self._outputs = [(region, y.shape, y.dtype) for region, y in outputs]

    def run(self, inputs: Sequence[Any], seat: Seat) -> list[ndarray] | None:
        """Give fresh outputs, or None if these are not inputs that the plan can read."""
        if self._key is not None and plan_key(self.segment, inputs) != self._key:
            return None
        binding, outputs = self._binding, []
        plan, addresses = binding.plan, binding.addresses
        for index, shape, dtype in self._inputs:
            x = inputs[index]
            if x.shape != shape or x.dtype != dtype or not x.flags.c_contiguous:
                return None
            addresses[FIRST_INPUT + index] = address_of(x)
        for region, shape, dtype in self._outputs:
            outputs.append(y := empty(shape, dtype))
            addresses[region] = address_of(y)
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
