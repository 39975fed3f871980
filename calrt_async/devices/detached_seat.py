"""The seat of a request that outlives its call into the backend."""

import threading

from calrt_async.errors import Interrupted
from calrt_async.kernels.team import Seat


class DetachedSeat(Seat):
    """A seat that a backend may keep, and use from any thread, until its request ends.

    The worker goes on to other requests, so its own seat is only lent: to its own thread, and until
    `let_go`. Plans that run anywhere else get a seat to themselves.
    """

    def __init__(self, lent: Seat) -> None:
        self._lent = lent
        self._lent_to: int | None = threading.get_ident()
        self._own: Seat | None = None
        self._cancelled = False

    def let_go(self) -> None:
        self._lent_to = None

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        self._cancelled = True
        if self._own is not None:
            self._own.cancel()

    def raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise Interrupted

    def invite(self) -> None:
        self._present().invite()

    def run(self, steps: int, count: int, regions: int, nanoseconds: float) -> int:
        seat = self._present()
        self.raise_if_cancelled()  # A cancellation may have come before there was a seat to tell.
        return seat.run(steps, count, regions, nanoseconds)

    def run_part(
        self, steps: int, count: int, regions: int, nanoseconds: float, tally: int
    ) -> tuple[int, int]:
        seat = self._present()
        self.raise_if_cancelled()
        return seat.run_part(steps, count, regions, nanoseconds, tally)

    def _present(self) -> Seat:
        if self._lent_to == threading.get_ident():
            return self._lent
        self._own = self._own or Seat()
        return self._own
