"""Where the steps of sessions wait for their device, and which of them run together.

Steps that could share a batch never run side by side, as each run would read all the weights.
They gather while one runs, and then wait a moment for its members to come back with their next.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from calrt_async.devices.request import Pausing, RunningRequest
from calrt_async.errors import UnsupportedError
from calrt_async.scheduler.queues import Job, Queue, QueueOptions, QueueOwner

if TYPE_CHECKING:
    from calrt_async.core.steps import State, Step
    from calrt_async.devices.deployment import Deployment
    from calrt_async.scheduler.slots import Slots

log = logging.getLogger(__name__)

MAX_STEPS = 64
"""In one batch."""

_PATIENCE = 0.002
"""For the next member of a cohort. An event loop needs longer to bring back a whole large one."""

_LONGEST_WAIT = 0.010
_LOOK_AHEAD = 4 * MAX_STEPS
_REMEMBERED_KEYS = 4096


class Cohort:
    """The steps that one run has finished."""

    __slots__ = ("_last_seen", "_latest", "_patience", "awaited")

    def __init__(self, awaited: int, started: float) -> None:
        self.awaited = awaited
        """How many of their sessions usually come straight back, and have yet to."""
        ended = self._last_seen = perf_counter()
        self._patience, self._latest = min(ended - started, _PATIENCE), ended + _LONGEST_WAIT

    def welcome(self, job: StepJob) -> None:
        self.awaited -= 1
        job.is_prompt = job.submitted < min(self._last_seen + _PATIENCE, self._latest)
        if job.is_prompt:
            self._last_seen = job.submitted

    def time_left(self) -> float:
        if self.awaited <= 0:
            return 0.0
        return min(self._last_seen + self._patience, self._latest) - perf_counter()


class PinnedState(NamedTuple):
    """A state, and where its steps have to run."""

    value: State
    queue: StepQueue
    cohort: Cohort | None = None

    def prefix(self, positions: int) -> PinnedState | None:
        value = self.value.prefix(positions)
        return None if value is None else PinnedState(value, self.queue)


class StepJob(Job):
    """Its one input is the `Step`."""

    __slots__ = ("came_from", "is_followed", "is_prompt", "reached")
    reached: PinnedState

    def __init__(
        self, queue: StepQueue, step: Step, priority: float, came_from: Cohort | None
    ) -> None:
        super().__init__(queue, (step,), priority)
        self.inputs_stay = True
        self.came_from = came_from
        self.is_prompt = True
        """Whether it followed its session's last step at once."""
        self.is_followed = False
        """Whether another is about to be submitted, which could share its batch."""

    def hand_over(self) -> PinnedState:
        """Give up the state that it reached, and the last, so that their holders can free them."""
        reached, self.inputs = self.reached, ()
        del self.reached
        return reached


class StepQueue(Queue):
    def __init__(
        self, model: QueueOwner, slots: Slots, deployment: Deployment, options: QueueOptions
    ) -> None:
        super().__init__(model, {slots: deployment}, options)
        self.slots, self.deployment = slots, deployment
        self.sole, self.gathers = None, True
        self._last = Cohort(0, perf_counter())
        self._held_until = 0.0
        self._apart: set[Hashable] = set()
        """The keys of steps that turned out not to merge."""

    def add(self, job: Job) -> None:
        job = cast("StepJob", job)
        if job.came_from is not None:
            job.came_from.welcome(job)
            job.came_from = None
        self._held_until = job.submitted + _PATIENCE if job.is_followed else 0.0
        if job.batch_key in self._apart:
            job.batch_key = None
        super().add(job)

    def batch_for(self, head: Job, running: Iterable[Job]) -> tuple[list[Job], float]:
        may_grow = head.batch_key is not None and len(self.jobs) < MAX_STEPS and not self.closed
        patience = max(self._last.time_left(), self._held_until - perf_counter())
        if may_grow and patience > 0:
            return [head], patience
        busy = {job.batch_key for job in running} - {None}
        waiting = islice(self.jobs, _LOOK_AHEAD)
        first = next((job for job in waiting if job.batch_key not in busy), None)
        if first is None:
            return [], math.inf
        alike = (job for job in waiting if job.batch_key == first.batch_key is not None)
        return [first, *islice(alike, MAX_STEPS - 1)], 0.0

    def run(
        self, jobs: Sequence[StepJob], request: RunningRequest
    ) -> Pausing[dict[Job, dict[str, Any]]]:
        """The work of a run. Unlike the other methods, it is called without the lock."""
        started = perf_counter()
        try:
            results = yield from self.deployment.step(request, [job.inputs[0] for job in jobs])
        except UnsupportedError as refusal:
            if len(jobs) > 1:
                log.info("steps of %r run one by one: %r", self.model.name, str(refusal))
                if len(self._apart) >= _REMEMBERED_KEYS:
                    self._apart = set()
                self._apart.add(jobs[0].batch_key)
            raise
        cohort = self._last = Cohort(sum([job.is_prompt for job in jobs]), started)
        for job, (_, state) in zip(jobs, results, strict=True):
            job.reached = PinnedState(state, self, cohort)
        return {job: outputs for job, (outputs, _) in zip(jobs, results, strict=True)}
