"""Cancelling a request at a chosen moment of its time with the backend."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from calrt_async.kit.rig import PATIENCE, Rig

if TYPE_CHECKING:
    from calrt_async import Future, Model

_ATTEMPTS = 5


def cancel_at(
    rig: Rig, moment: Literal["before", "accepted"], submit: Callable[[], Future[Any]]
) -> None:
    """Hold the worker at that event of the probe's, cancel, and wait for the backend to let go."""
    reached, cancelled, returned = threading.Event(), threading.Event(), threading.Event()

    def hold(at: str) -> None:
        if at == moment:
            reached.set()
            cancelled.wait(PATIENCE)
        if at == "accepted":
            returned.set()

    def end(*_: object) -> None:  # A call may also raise, or finish, with no future.
        reached.set()
        returned.set()

    rig.probe.watch(before=lambda _: hold("before"), accepted=lambda _: hold("accepted"), after=end)
    future = submit()
    assert reached.wait(PATIENCE), "the request never reached the backend"
    future.cancel()
    cancelled.set()
    assert returned.wait(PATIENCE), "the backend's hook never returned"
    rig.probe.require_settled()
    rig.probe.watch()


def cancel_in_every_slot(rig: Rig, model: Model, feed: Mapping[str, Any]) -> None:
    """Reach the requests that wait in the device's own queue too."""
    accepted = threading.Semaphore(0)
    rig.probe.watch(accepted=lambda _: accepted.release())
    futures = [model.submit(feed) for _ in range(rig.slots)]
    for _ in futures:
        assert accepted.acquire(timeout=PATIENCE), "calrt_submit gave no future"
    for future in reversed(futures):
        future.cancel()
    rig.probe.require_settled()


def stops_early(rig: Rig, model: Model, feed: Mapping[str, Any], seconds: float) -> bool:
    """Cancel a tenth of the way in. The backend should give up long before it would have ended.

    On a busy machine the cancellation itself can come late, so one success is enough.
    """
    started = threading.Event()
    ended: queue.SimpleQueue[tuple[bool, float]] = queue.SimpleQueue()
    rig.probe.watch(
        before=lambda _: started.set(),
        after=lambda _, outputs: ended.put((outputs is not None, time.perf_counter())),
    )
    for _ in range(_ATTEMPTS):
        started.clear()
        submitted_at, future = time.perf_counter(), model.submit(feed)
        assert started.wait(PATIENCE), "the request never reached the backend"
        time.sleep(seconds / 10)
        cancelled_at = time.perf_counter()
        future.cancel()
        rig.probe.require_settled()
        finished, ended_at = ended.get(timeout=PATIENCE)
        if finished:  # The machine may have been busier when `seconds` was measured.
            seconds = min(seconds, ended_at - submitted_at)
        elif ended_at - cancelled_at < seconds / 2:
            return True
    return False
