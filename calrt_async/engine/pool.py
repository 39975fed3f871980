"""Executors for one program, so that its requests can run at the same time."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from calrt_async.engine.executor import Executor
from calrt_async.kernels.team import Seat
from calrt_async.planning.plan import StepInfo

ExecutorT = TypeVar("ExecutorT", bound=Executor)

# An idle executor keeps its memory, which spares the next request the page faults. Between these
# two sizes it does so only while the traffic calls for that much.
_ALWAYS_KEPT_BYTES = 16 << 20
_NEVER_KEPT_BYTES = 256 << 20
_RECENT_RUNS = 8


class ExecutorPool(Generic[ExecutorT]):
    """Keeps the executors that `make` gives for later requests. Any thread may call it."""

    def __init__(self, make: Callable[[], ExecutorT]) -> None:
        self._make = make
        self._recent_needs = deque([0, 0], maxlen=_RECENT_RUNS)
        self._holds_much = False
        self.idle: list[ExecutorT] = []
        """Last in, first out, so that a light load keeps to one arena, which stays in the cache."""

    def take(self) -> ExecutorT:
        """An executor that is the caller's own until it is given back."""
        try:
            return self.idle.pop()
        except IndexError:
            return self._make()

    def give_back(self, executor: ExecutorT) -> None:
        self._recent_needs.append(executor.used_bytes)
        self.idle.append(executor)
        if self._holds_much or executor.held_bytes > _ALWAYS_KEPT_BYTES:
            self._trim()

    def run(
        self,
        inputs: Sequence[Any],
        seat: Seat,
        *,
        out: Sequence[np.ndarray] | None = None,
        on_step: Callable[[StepInfo, float, float], None] | None = None,
    ) -> list[Any]:
        """`Executor.run`, for executors whose outputs do not lie in memory of their own."""
        executor = self.take()
        try:
            return executor.run(inputs, seat, out=out, on_step=on_step)
        finally:
            self.give_back(executor)

    def close(self) -> None:
        """Give back the memory of those that are idle. The pool stays usable."""
        while True:
            try:
                executor = self.idle.pop()
            except IndexError:
                return
            executor.close()

    def _trim(self) -> None:
        usual = sorted(self._recent_needs.copy())[-2]  # One huge request sets no standard.
        allowed = min(max(2 * usual, _ALWAYS_KEPT_BYTES), _NEVER_KEPT_BYTES)
        self._holds_much = False
        for executor in self.idle[:]:
            if executor.held_bytes > allowed:
                with contextlib.suppress(ValueError):  # Another thread has just taken it.
                    self.idle.remove(executor)
                    executor.close()
            elif executor.held_bytes > _ALWAYS_KEPT_BYTES:
                self._holds_much = True
