"""Runs plans so short that the Python around them would be most of their cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.stages import Segment
from calrt_async.core.tensors import aligned_bytes
from calrt_async.engine.binding import Binding
from calrt_async.engine.program import Program, plan_key
from calrt_async.engine.repeat import Repeat
from calrt_async.errors import InputError
from calrt_async.kernels.team import Seat

_BRIEF_NS = 200_000

_spare_seats: list[Seat] = []
"""Shared, since a seat for each model would cost each its scratch memory."""


class BriefExecutor:
    """The private state to run brief requests, one at a time, on the calling thread."""

    def __init__(self, program: Program) -> None:
        self._program, self._segment = program, program.direct_segment
        self._repeat: Repeat | None = None

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray] | None:
        """Give fresh outputs, or None if the request is one for an `Executor`.

        So it is unless its plan is already made and surely ends in about 0.2 ms, and also if it
        fails: the `Executor` then says why.
        """
        if self._segment is None:
            return None
        inputs = self._program.sole_inputs(inputs)
        try:
            seat = _spare_seats.pop()
        except IndexError:
            seat = Seat()
        try:
            outputs = self._repeat.run(inputs, seat) if self._repeat else None
            if outputs is None and (repeat := self._prepare(self._segment, inputs)):
                self._repeat = repeat
                return repeat.run(inputs, seat)
            return outputs
        except InputError:
            return None
        finally:
            _spare_seats.append(seat)

    def _prepare(self, segment: Segment, inputs: Sequence[Any]) -> Repeat | None:
        plan = self._program.ready_plan(key := plan_key(segment, inputs))
        if plan is None or plan.nanoseconds >= _BRIEF_NS:  # which rules out numpy steps too
            return None
        arena = aligned_bytes(plan.arena_bytes)
        return Repeat(segment, key, Binding(plan, arena, self._program.weights, len(inputs)))
