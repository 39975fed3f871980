"""The threads that run step tables, as kernels see them. Nothing here starts a thread."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from calrt_async.core.tensors import aligned_bytes
from calrt_async.errors import Interrupted
from calrt_async.kernels import table
from calrt_async.kernels.loader import RUNNER, SPIN, kernel, load_kernels

_WORTH_THE_GIL_NS = 5_000  # Shorter steps keep it: giving it away and back would take longer.


class Team:
    """Seats whose threads can help one another.

    `invite` is called, on the running thread, just before steps that are worth sharing start:
    it should wake idle workers, which then call `Seat.assist`. It must not block.
    """

    def __init__(self, size: int, invite: Callable[[], None] = lambda: None) -> None:
        states = _states(size)
        self.seats = [Seat(state, invite) for state in states]


class Seat:
    """One thread's place to run plans. `Seat()` alone runs them without help.

    A seat serves one thread at a time. `cancel`, `cancelled` and `recall` are for any thread.
    """

    def __init__(
        self, state: np.ndarray | None = None, invite: Callable[[], None] = lambda: None
    ) -> None:
        state = _states(1)[0] if state is None else state
        self.invite = invite
        self._scratch = aligned_bytes(table.SCRATCH_BYTES)
        state[table.SCRATCH] = self._scratch.ctypes.data
        self._address = state.ctypes.data
        self._state = state.data  # a memoryview's items are far quicker than an array's

    @property
    def cancelled(self) -> bool:
        return bool(self._state[table.CANCEL])

    def cancel(self) -> None:
        """Stop the present run at its next task; it raises `Interrupted`. Sticks until `reset`."""
        self._state[table.CANCEL] = 1

    def reset(self) -> None:
        self._state[table.CANCEL] = 0

    def raise_if_cancelled(self) -> None:
        if self._state[table.CANCEL]:
            raise Interrupted

    def run(self, steps: int, count: int, regions: int, nanoseconds: float) -> int:
        """Run from an address in a table until the next step is not among the `count` there.

        Gives `FINISHED`, or the step at fault.
        """
        runner = load_runner()
        run = runner.run if nanoseconds > _WORTH_THE_GIL_NS else runner.run_with_gil
        status = run(self._address, steps, count, regions)
        if status == table.CANCELLED:
            raise Interrupted
        return status

    def run_part(
        self, steps: int, count: int, regions: int, nanoseconds: float, tally: int
    ) -> tuple[int, int]:
        """Like `run`, and also gives the next step, counted from the first. See `table.TALLY`."""
        try:
            self._state[table.TALLY] = tally
            return self.run(steps, count, regions, nanoseconds), self._state[table.NEXT]
        finally:
            self._state[table.TALLY] = 0

    def limit_trips(self, count: int) -> int:
        """Have a run raise `Interrupted` once loops have used up `count` trips, unless that is 0.

        Gives what was left of the last limit.
        """
        left, self._state[table.TRIPS_LEFT] = self._state[table.TRIPS_LEFT], count
        return left

    def assist(self) -> None:
        """Take tasks from the team's running plans, without the GIL.

        Returns when no plan has run for a fraction of a millisecond, or within one task of
        `recall`.
        """
        if load_runner.cache_info().currsize:  # otherwise there can be no plan to help with
            load_runner().assist(self._address)
        self._state[table.RECALL] = 0

    def recall(self) -> None:
        """Make the present `assist`, or else the next one, return at once."""
        self._state[table.RECALL] = 1


class _Runner(NamedTuple):
    run: Callable[[int, int, int, int], int]
    run_with_gil: Callable[[int, int, int, int], int]
    assist: Callable[[int], int]


@cache
def load_runner() -> _Runner:
    """The native halves of `Seat.run` and `Seat.assist`."""
    status, word = ctypes.c_int64, ctypes.c_void_p  # ctypes converts pointers twice as fast
    signature = (status, word, word, word, word)
    run_steps, assist = load_kernels(RUNNER).values()
    return _Runner(
        run=ctypes.CFUNCTYPE(*signature)(run_steps),
        run_with_gil=ctypes.PYFUNCTYPE(*signature)(run_steps),
        assist=ctypes.CFUNCTYPE(status, word)(assist),
    )


@cache
def load_count_down() -> Callable[[int, int], object]:
    """The short wait of `native/spin.py`, which releases the GIL."""
    word = ctypes.c_void_p
    return ctypes.CFUNCTYPE(ctypes.c_int64, word, word)(kernel(*SPIN))


def _states(size: int) -> np.ndarray:
    record = table.CLAIMS + table.LINE_WORDS * size
    words = record + table.MAX_RECORD_WORDS
    states = aligned_bytes(8 * size * words).view(np.int64).reshape(size, words)
    states[:] = 0
    states[:, table.SEATS] = size
    states[:, table.SEAT_INDEX] = range(size)
    states[:, table.SEAT_BYTES] = 8 * words
    states[:, table.YIELD] = _yield_function()
    states[:, table.RECORD] = states.ctypes.data + 8 * (words * np.arange(size) + record)
    return states


@cache
def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
