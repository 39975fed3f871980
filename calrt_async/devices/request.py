"""The request that a backend is handed."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calrt_async.kernels.team import Seat
    from calrt_async.planning.plan import StepInfo

log = logging.getLogger(__name__)


def snapshot(values: Sequence[Any]) -> list[Any]:
    """Copies of checked inputs, which the caller's later writes do not reach."""
    return [snapshot(x) if type(x) is list else x if x is None else x.copy() for x in values]


class RunningRequest:
    """Implements `backend.Request`."""

    __slots__ = (
        "_listeners",
        "inputs",
        "modelled_time",
        "not_before",
        "on_step",
        "seat",
        "transfer_time",
    )

    def __init__(self, inputs: Sequence[Any], seat: Seat) -> None:
        self.inputs = inputs
        self.seat = seat
        self.on_step: Callable[[StepInfo, float, float], None] | None = None
        self.transfer_time = 0.0
        self.modelled_time: float | None = None
        self.not_before: float | None = None
        self._listeners: tuple[_Listener, ...] = ()

    @contextlib.contextmanager
    def on_cancel(self, callback: Callable[[], None]) -> Iterator[None]:
        listener = _Listener(callback)
        self._listeners += (listener,)
        try:
            if self.seat.cancelled:
                listener.call()
            yield
        finally:
            listener.disarm()

    def announce_cancel(self) -> None:
        """Tell the backend, once the seat has been cancelled."""
        for listener in self._listeners:
            listener.call()


class _Listener:
    """A callback that runs at most once, and never after it was disarmed."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback: Callable[[], None] | None = callback
        self._lock = threading.Lock()

    def call(self) -> None:
        with self._lock:
            callback, self._callback = self._callback, None
            try:
                if callback:
                    callback()
            except Exception:
                log.exception("a plugin's cancel callback failed")

    def disarm(self) -> None:
        with self._lock:
            self._callback = None
