"""Runs plans so short that the Python around them would be most of their cost."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from calrt_async.core.tensors import aligned_bytes
from calrt_async.engine.binding import Binding
from calrt_async.engine.program import Program, plan_key
from calrt_async.kernels.table import FINISHED
from calrt_async.kernels.team import Seat

_BRIEF_NS = 200_000

_spare_seats: list[Seat] = []
"""Shared, since a seat for each model would cost each its scratch memory."""


class BriefExecutor:
    """The private state to run brief requests, one at a time, on the calling thread."""

    def __init__(self, program: Program) -> None:
        self._program, self._segment = program, program.direct_segment
        self._key: Hashable = None
        self._binding: Binding

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray] | None:
        """Give fresh outputs, or None if the request is one for an `Executor`.

        So it is unless its plan is already made and surely ends in about 0.2 ms, and also if it
        fails: the `Executor` then says why.
        """
        if self._segment is None:
            return None
        inputs = self._program.sole_inputs(inputs)
        key = plan_key(self._segment, inputs)
        if key != self._key and not self._bind(key, len(inputs)):
            return None
        binding, outputs = self._binding, []
        plan = binding.plan
        for y in plan.outputs:
            outputs.append(np.empty(y.shape, y.dtype))
        if not binding.point_at([*inputs, *outputs]):
            return None
        try:
            seat = _spare_seats.pop()
        except IndexError:
            seat = Seat()
        status = seat.run(plan.addresses[0], len(plan.nodes), binding.regions, plan.nanoseconds)
        _spare_seats.append(seat)
        return outputs if status == FINISHED else None

    def _bind(self, key: Hashable, inputs: int) -> bool:
        plan = self._program.ready_plan(key)
        if plan is None or plan.nanoseconds >= _BRIEF_NS:  # which rules out numpy steps too
            return False
        self._key = None  # in case Ctrl-C strikes half-way
        self._binding = Binding(
            plan, aligned_bytes(plan.arena_bytes), self._program.weights, inputs
        )
        self._key = key
        return True
