"""The request that a backend is handed, and the pauses in the work on it."""

from __future__ import annotations

import concurrent.futures
import enum
import logging
import threading
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    from calrt_async.backend.types import OnStep
    from calrt_async.kernels.team import Seat

log = logging.getLogger(__name__)

T = TypeVar("T")


class Need(enum.Enum):
    WORKER = enum.auto()


Pause: TypeAlias = concurrent.futures.Future | float | Need
"""What a request waits for without a thread: its backend, a `time.monotonic()`, or a worker."""

Pausing: TypeAlias = Generator[Pause, None, T]
"""Work that starts on a worker. After a pause it has none until it yields `Need.WORKER`, and must
neither compute nor block before that."""


def snapshot(values: Sequence[Any]) -> list[Any]:
    """Copies of checked inputs, which the caller's later writes do not reach."""
    copies = []
    for x in values:
        copies.append(snapshot(x) if type(x) is list else x if x is None else x.copy())
    return copies


class RunningRequest:
    """Implements `backend.Request`."""

    __slots__ = (
        "_listeners",
        "cancelled",
        "inputs",
        "modelled_time",
        "not_before",
        "on_step",
        "seat",
        "transfer_time",
    )
    seat: Seat

    def __init__(self) -> None:
        self.inputs: Sequence[Any] = ()
        self.on_step: OnStep | None = None
        self.transfer_time = 0.0
        self.modelled_time: float | None = None
        self.not_before: float | None = None
        self.cancelled = False
        """Unlike the flag of a worker's seat, this lasts through pauses."""
        self._listeners: list[_Listener] = []

    def on_cancel(self, callback: Callable[[], object]) -> _Listener:
        listener = _Listener(callback)
        self._listeners.append(listener)
        if self.cancelled:
            listener.call()
        return listener

    def announce_cancel(self) -> None:
        """Tell the backend, once `cancelled` is set."""
        for listener in self._listeners[:]:
            listener.call()

    def start_listening(self) -> Callable[[object], None]:
        """Gather the listeners of one submission. Return the function that forgets them.

        That does not wait for one that is running, which may need a lock that its caller holds.
        """
        listeners = self._listeners = []
        return lambda _settled: listeners.clear()


class _Listener:
    """A callback that runs at most once, and never after its `with` block has ended."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback: Callable[[], object] | None = callback
        self._lock = threading.Lock()

    def call(self) -> None:
        with self._lock:
            callback = self._callback
            self._callback = None
            try:
                if callback:
                    callback()
            except Exception:
                log.exception("a plugin's cancel callback failed")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._callback = None
