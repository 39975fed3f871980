"""Runs the steps of a program's sessions, whose states stay in the device's memory."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from calrt_async.core.steps import Carry, State, Step
from calrt_async.engine.executor import Executor
from calrt_async.engine.program import Program
from calrt_async.engine.sessions.carrier import Carrier
from calrt_async.engine.sessions.storage import AddressSpace, DeviceStorage
from calrt_async.kernels.team import Seat
from calrt_async.planning.plan import StepInfo, Work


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
        self._ways: dict[Carry, Carrier] = {}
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
        carrier = self._way_for(steps[0].carry)
        batch = carrier.gather([*map(carrier.values, steps)])
        outputs = executor.run(batch.inputs, seat, on_work=on_work, on_step=on_step)
        return carrier.scatter(steps, batch, outputs)

    def close(self) -> None:
        """Free every state, also those that sessions still hold."""
        self._storage.close()

    def _way_for(self, carry: Carry) -> Carrier:
        with self._lock:
            if carry not in self._ways:
                program = self._program
                self._ways[carry] = Carrier(
                    carry, self._storage, program.inputs, program.outputs, lambda: program.draft
                )
            return self._ways[carry]
