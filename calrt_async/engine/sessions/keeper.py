"""Runs the steps of a program's sessions, whose states stay in the device's memory."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.cache_split import split_at_caches
from calrt_async.core.steps import Carry, State, Step
from calrt_async.engine.brief import BriefExecutor
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import Program
from calrt_async.engine.ragged import RaggedBatcher
from calrt_async.engine.sessions.carrier import Carrier
from calrt_async.engine.sessions.merging import Batch
from calrt_async.engine.sessions.paging import Misfit, Paging
from calrt_async.engine.sessions.storage import AddressSpace, DeviceStorage
from calrt_async.kernels.team import Seat
from calrt_async.planning.plan import StepInfo, Work

log = logging.getLogger(__name__)


@attrs.define
class _Ways:
    """How steps run: with the cache in pages if the model has one, and else on plain tensors."""

    plain: Carrier
    paging: Paging | None


class StateKeeper:
    """What a backend on the shared engine needs for `calrt_step`. Any thread may call it.

    States lie in `memory`, a `DeviceMemory`. `reserve` takes the place of its `allocate`.
    """

    def __init__(
        self,
        program: Program,
        memory: AddressSpace,
        *,
        reserve: Callable[[int], int] | None = None,
    ) -> None:
        self._program, self._storage = program, DeviceStorage(memory, reserve)
        self._ways: dict[Carry, _Ways] = {}
        self._lock = threading.Lock()

    def step(
        self,
        steps: Sequence[Step],
        executor: Executor,
        seat: Seat,
        *,
        on_work: Callable[[Work], None] | None = None,
        on_step: Callable[[StepInfo, float, float], None] | None = None,
    ) -> Sequence[tuple[Sequence[Any], State]]:
        """Run the steps as one batch on an executor of the program, as `calrt_step` describes.

        Outputs last as long as those of `Executor.run` do.
        """
        ways = self._ways_for(steps[0].carry)
        if not steps[0].carry.sources and len(steps) > 1:  # as `max_batch` sends them
            requests = [*map(ways.plain.values, steps)]
            if _differ_in_type(requests):
                results = self._ragged.run(
                    requests, executor, seat, on_work=on_work, on_step=on_step
                )
                return [
                    ways.plain.scatter([step], Batch(inputs), outputs)[0]
                    for step, inputs, outputs in zip(steps, requests, results, strict=True)
                ]
        run = partial(executor.run_derived, seat=seat, on_work=on_work, on_step=on_step)
        if (paging := ways.paging) is not None:
            try:
                return paging.step(steps, run, seat.raise_if_cancelled)
            except Misfit as misfit:
                if len(steps) > 1:
                    raise
                log.info("a step carries its cache as plain tensors: %r", str(misfit))
        batch = ways.plain.gather([*map(ways.plain.values, steps)])
        outputs = run(self._program, batch.inputs)
        if paging is not None and not paging.has_run:  # so it was the model that did not fit
            ways.paging = None
        return ways.plain.scatter(steps, batch, outputs)

    def step_brief(self, steps: Sequence[Step]) -> Sequence[tuple[Sequence[Any], State]] | None:
        """For `calrt_step_brief`, one call at a time. It declines what `step` has not yet run."""
        ways = self._ways.get(steps[0].carry)
        if ways is None or ways.paging is not None:
            return None
        batch = ways.plain.gather_briefly([*map(ways.plain.values, steps)])
        outputs = batch and self._brief.run(batch.inputs, requests=len(steps))
        return ways.plain.scatter(steps, batch, outputs) if batch and outputs else None

    @cached_property
    def _brief(self) -> BriefExecutor:
        return BriefExecutor(self._program)

    @cached_property
    def _ragged(self) -> RaggedBatcher:
        return RaggedBatcher(self._program)

    def close(self) -> None:
        """Free every state, also those that sessions still hold."""
        self._storage.close()

    def _ways_for(self, carry: Carry) -> _Ways:
        with self._lock:
            if carry not in self._ways:
                program, storage = self._program, self._storage
                plain = Carrier(
                    carry, storage, program.inputs, program.outputs, lambda: program.draft
                )
                split = split_at_caches(program.draft, _cache_pairs(program, carry))
                paging = Paging(program, split, carry, storage) if split else None
                self._ways[carry] = _Ways(plain, paging)
            return self._ways[carry]


def _differ_in_type(requests: Sequence[Sequence[Any]]) -> bool:
    arrays = ([x for x in inputs if isinstance(x, np.ndarray)] for inputs in requests)
    return len({tuple([(x.dtype, x.shape) for x in each]) for each in arrays}) > 1


def _cache_pairs(program: Program, carry: Carry) -> dict[str, str]:
    """The state inputs with the values that feed them, if nothing else takes those."""
    values = dict(zip([y.name for y in program.outputs], program.draft.outputs, strict=True))
    takers = Counter(values[name] for name in (*carry.sources.values(), *carry.returned) if name)
    return {x: values[y] for x, y in carry.sources.items() if y and takers[values[y]] == 1}
