"""Runs plans so short that the Python around them would be most of their cost."""

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from calrt_async.core.tensors import address_of, aligned_bytes
from calrt_async.engine.program import Program, plan_key
from calrt_async.kernels.table import FINISHED
from calrt_async.kernels.team import Seat
from calrt_async.planning.plan import FIRST_INPUT, Plan

_BRIEF_NS = 200_000

_spare_seats: list[Seat] = []
"""Shared, since a seat for each model would cost each its scratch memory."""


class BriefExecutor:
    """The private state to run brief requests, one at a time, on the calling thread."""

    def __init__(self, program: Program) -> None:
        self._program, self._segment = program, program.direct_segment
        self._key: Hashable = None
        self._plan: Plan
        self._arena: np.ndarray
        self._regions: Any
        self._steps: tuple[int, int, int]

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
        regions, region, outputs = self._regions, FIRST_INPUT, []
        for x in inputs:
            if not x.flags.c_contiguous:
                return None
            regions[region] = address_of(x)
            region += 1
        for kind in self._plan.outputs:
            outputs.append(y := np.empty(kind.shape, kind.dtype))
            regions[region] = address_of(y)
            region += 1
        try:
            seat = _spare_seats.pop()
        except IndexError:
            seat = Seat()
        steps, count, addresses = self._steps
        status = seat.run(steps, count, addresses)
        _spare_seats.append(seat)
        return outputs if status == FINISHED else None

    def _bind(self, key: Hashable, inputs: int) -> bool:
        plan = self._program.ready_plan(key)
        if plan is None or plan.nanoseconds >= _BRIEF_NS:  # which rules out numpy steps too
            return False
        self._key = None  # in case Ctrl-C strikes half-way
        self._plan, self._arena = plan, aligned_bytes(plan.arena_bytes)
        shared = map(address_of, (self._arena, self._program.weights, plan.literals))
        self._regions = (ctypes.c_int64 * (FIRST_INPUT + inputs + len(plan.outputs)))(*shared)
        self._steps = (plan.addresses[0], len(plan.costs), ctypes.addressof(self._regions))
        self._key = key
        return True
