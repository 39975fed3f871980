"""Turns the steps of sessions into jobs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from calrt_async.core.steps import Step
from calrt_async.devices.input_checks import InputChecker
from calrt_async.devices.request import snapshot
from calrt_async.devices.state_inputs import find_state
from calrt_async.kernels.pages import POSITIONS
from calrt_async.scheduler.brief_steps import BriefSteps
from calrt_async.scheduler.future import result_or_cancel
from calrt_async.scheduler.step_queue import StepJob

if TYPE_CHECKING:
    from calrt_async.core.graph import Graph
    from calrt_async.scheduler.dispatcher import Dispatcher
    from calrt_async.scheduler.future import Future
    from calrt_async.scheduler.model_queues import ModelQueues
    from calrt_async.scheduler.outputs import Outputs
    from calrt_async.scheduler.step_queue import PinnedState, StepQueue


class Stepper:
    """Serves all the sessions of a model that carry the same state. Any thread may call it.

    A step leaves the state that it starts from as it is. Its outputs have the next as `_state`.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: ModelQueues,
        graph: Graph,
        pairs: Mapping[str, str] | None,
    ) -> None:
        self._dispatcher, self._model = dispatcher, model
        self.carry, self._states = find_state(graph, pairs)
        self._plain = [info for info in graph.inputs if info.name not in self.carry.sources]
        self._plain_names = [info.name for info in self._plain]
        self._check_plain = InputChecker(self._plain).check
        self._check_state = {x.info.name: InputChecker([x.info]).check for x in self._states}
        self._turns = itertools.count()
        (first, *others) = model.stepping.values()
        has_hook = first.deployment.device.hooks.step_brief is not None
        self._brief = BriefSteps(dispatcher, first) if has_hook and not others else None

    def submit(
        self, inputs: Any, state: PinnedState | None, *, priority: float = 0
    ) -> Future[Outputs]:
        """Start a step from `state`, or with None from the start. This never blocks."""
        return self._start(*self._prepare(self.check(inputs), state), state, priority)

    def check(self, given: Any) -> dict[str, Any]:
        """Copies of the inputs, with those of the state that are being set."""
        fed = {}
        is_named = type(given) is dict or isinstance(given, Mapping)
        if is_named and not self._check_state.keys().isdisjoint(given):
            checks = self._check_state
            fed = {n: check({n: given[n]})[0].copy() for n, check in checks.items() if n in given}
            given = {name: x for name, x in given.items() if name not in fed}
        return dict(zip(self._plain_names, snapshot(self._check_plain(given)), strict=True), **fed)

    async def run(
        self, inputs: dict[str, Any], state: PinnedState | None, priority: float
    ) -> Outputs:
        """Take a step on checked inputs."""
        step, key = self._prepare(inputs, state)
        outcome = await self._brief.run_in_turn(step, key) if self._brief else 0
        if isinstance(outcome, int):
            return await self._start(step, key, state, priority, is_followed=outcome > 0)
        return outcome

    def run_blocking(
        self,
        inputs: dict[str, Any],
        state: PinnedState | None,
        priority: float,
        timeout: float | None,
    ) -> Outputs:
        step, key = self._prepare(inputs, state)
        if self._brief and (outputs := self._brief.run([step])):
            return outputs[0]
        return result_or_cancel(self._start(step, key, state, priority), timeout)

    def nbytes(self, positions: int) -> int:
        """About what one state takes once its cache has that many positions."""
        whole_pages = -(-positions // POSITIONS) * POSITIONS
        return sum([x.nbytes(whole_pages) for x in self._states])

    def _prepare(
        self, inputs: dict[str, Any], state: PinnedState | None
    ) -> tuple[Step, Hashable | None]:
        """The step on checked inputs, and a key that is equal for those that could join it."""
        if state is not None:
            return Step(self.carry, inputs, state.value), state.value.batch_key(inputs)
        inputs = self._with_zeros(inputs)
        return Step(self.carry, inputs, None), self.carry.key_of(inputs, inputs)

    def _start(
        self,
        step: Step,
        key: Hashable | None,
        state: PinnedState | None,
        priority: float,
        *,
        is_followed: bool = False,
    ) -> Future[Outputs]:
        if state is None:
            job = StepJob(self._choose_queue(), step, priority, None)
        else:
            job = StepJob(state.queue, step, priority, state.cohort)
        job.batch_key, job.is_followed = None if key is None else (self.carry, key), is_followed
        return self._dispatcher.submit(job, wait=True)

    def _choose_queue(self) -> StepQueue:
        """New sessions go to the devices of a pool in turn, but for those that are failing."""
        queues = [self._model.stepping[each] for each in self._model.main.pool.values()]
        present = [queue for queue in queues if not queue.all_lost()] or queues
        fit = [queue for queue in present if queue.slots.health == "healthy"] or present
        return fit[next(self._turns) % len(fit)]

    def _with_zeros(self, inputs: dict[str, Any]) -> dict[str, Any]:
        sizes = {
            label: size
            for info in reversed(self._plain)
            if isinstance(x := inputs[info.name], np.ndarray)
            for label, size in zip(info.shape or (), x.shape, strict=False)
            if isinstance(label, str)
        }
        missing = [x for x in self._states if x.info.name not in inputs]
        return inputs | {x.info.name: x.zeros(sizes) for x in missing}
