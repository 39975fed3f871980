"""Passing the GIL between a loop and a worker without putting either to sleep.

To wake a thread costs about as much as a short request does. So a worker that has nothing left to
do, and a loop that has just begun to wait, each spin for a moment first. No result depends on that:
a spin ends by itself, and its thread then waits in the usual way.

A spin should end just after the sender has let go of the GIL. If it ends sooner, its thread falls
asleep waiting for that.
"""

import ctypes
import time
from collections.abc import Callable

CountDown = Callable[[int, int], object]

SHORT_SECONDS = 250e-6
"""After a longer piece of work, a wake-up is too small a part of it to spin for."""

_GRACE_SECONDS = 80e-6
"""How long a thread that has been sent something waits for the sender to give way."""

_GIVING_WAY_SECONDS = 3e-6
"""About how long it takes from `give_way` until the GIL is free."""

_MOST_SKIPPED = 64
_SKIPPED_WHEN_CROWDED = 4
_TIMED_TURNS = 2048


class Spinner:
    """Where threads of one kind spin. They share it, so another's news may end a spin early."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._turns_left = ctypes.c_int64()
        self._address = ctypes.addressof(self._turns_left)
        self._count_down: CountDown | None = None
        self._whole = self._grace = self._giving_way = 0
        self._misses = self._to_skip = 0

    def prepare(self, count_down: CountDown) -> None:
        """Take the native loop, and time it: its speed differs a hundredfold between CPUs."""
        if self._count_down is None:
            rate = _TIMED_TURNS / min(_time(count_down) for _ in range(3))
            self._whole, self._grace = int(rate * self._seconds), int(rate * _GRACE_SECONDS)
            self._giving_way = int(rate * _GIVING_WAY_SECONDS)
            self._count_down = count_down

    def is_worth_it(self) -> bool:
        """Ask before each spin. The more have been in vain in a row, the more are left out."""
        if self._to_skip > 0:
            self._to_skip -= 1
            return False
        return self._count_down is not None

    def spin(self, sender: "Spinner", is_empty: Callable[[], bool]) -> None:
        """Give way to the `sender`, and wait a moment for it to send something and do the same."""
        self._turns_left.value = self._whole
        if self._count_down is None or not is_empty():
            return
        self._count_down(self._address, sender._address)
        if is_empty() or self._turns_left.value > self._giving_way:
            self._to_skip = min(self._misses, _MOST_SKIPPED)
            self._misses += 1
        else:
            self._misses = 0

    def announce(self) -> None:
        """Something has been sent, by a thread that still needs the GIL."""
        self._turns_left.value = self._grace

    def give_way(self) -> None:
        """The calling thread is about to let go of the GIL."""
        self._turns_left.value = self._giving_way

    def stand_down(self) -> None:
        """Real work needs the CPUs: end the present spin, and leave out the next few."""
        self._to_skip = max(self._to_skip, _SKIPPED_WHEN_CROWDED)
        self.give_way()


def _time(count_down: CountDown) -> float:
    turns, unused = ctypes.c_int64(_TIMED_TURNS), ctypes.c_int64()
    start = time.perf_counter()
    count_down(ctypes.addressof(turns), ctypes.addressof(unused))
    return max(time.perf_counter() - start, 1e-6)


workers = Spinner(200e-6)
loops = Spinner(150e-6)
