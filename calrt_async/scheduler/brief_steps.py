"""Steps that cost less to run than to hand over: the caller's own thread runs them.

Those that one turn of an event loop calls gather in a group. The first of their tasks to resume
runs the whole group as a batch, and the others find their results ready. If the backend declines,
each becomes a job as usual.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from calrt_async.scheduler.loops import HANDOVER_TIME, INLINE_TIME_PER_TURN, running_loop
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.step_queue import MAX_STEPS, PinnedState

if TYPE_CHECKING:
    from calrt_async.core.steps import Step
    from calrt_async.scheduler.dispatcher import Dispatcher
    from calrt_async.scheduler.step_queue import StepQueue

_MOST_EXCESS = 200e-6


class _Group:
    __slots__ = ("charge", "outputs", "steps", "suspended")

    def __init__(self, charge: float) -> None:
        self.charge = charge
        """What it is expected to add to its loop's `inline_time`."""
        self.steps: list[Step] = []
        self.outputs: list[Outputs] | None = None
        self.suspended = 0
        """How many of its tasks have yet to resume."""


class BriefSteps:
    """For the steps of one queue. A group is touched only by the thread of its loop."""

    def __init__(self, dispatcher: Dispatcher, queue: StepQueue) -> None:
        self._dispatcher, self._queue = dispatcher, queue
        self._open: dict[Hashable, _Group] = {}
        self._last_excess = 0.0

    async def run_in_turn(self, step: Step, key: Hashable) -> Outputs | int:
        """Its outputs or, if it has to be submitted, how many more are about to be."""
        loop = running_loop()
        group = self._open.get(place := (loop, key))
        if group is None or group.suspended == MAX_STEPS:
            if loop.inline_time >= INLINE_TIME_PER_TURN:
                return 0
            group = self._open[place] = _Group(self._last_excess)
            loop.inline_time += group.charge
        index = group.suspended
        group.steps.append(step)
        group.suspended += 1
        try:
            await loop.checkpoint()
        finally:
            if group.suspended == len(group.steps):
                loop.inline_time -= group.charge
                if self._open.get(place) is group:
                    del self._open[place]
            group.suspended -= 1
        if steps := group.steps:
            group.steps = []
            group.outputs = self.run(steps)
        return group.suspended if group.outputs is None else group.outputs[index]

    def run(self, steps: Sequence[Step]) -> list[Outputs] | None:
        """None means that they have to be submitted."""
        dispatcher, queue = self._dispatcher, self._queue
        if not dispatcher.allows_brief(queue, queue.deployment.device):
            return None
        start = perf_counter()
        results = queue.deployment.step_brief(steps)
        if results is None:
            return None
        seconds, name = perf_counter() - start, queue.deployment.device.name
        # Capped, since a longer time may show only that we were preempted.
        self._last_excess = min(max(seconds - len(steps) * HANDOVER_TIME, 0.0), _MOST_EXCESS)
        with dispatcher.lock:
            for meter in (*queue.model.meters, queue.slots.meter):
                meter.completed += len(steps)
                meter.latencies += [seconds] * len(steps)
                meter.batches += len(steps) > 1
        return [
            Outputs(values, name, 0.0, 0.0, seconds, None, PinnedState(state, queue))
            for values, state in results
        ]
