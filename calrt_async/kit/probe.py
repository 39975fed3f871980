"""A plugin that shows the kit what crosses the inference hooks, before the core can mend it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from calrt_async.backend import hookimpl
from calrt_async.errors import DeviceError

if TYPE_CHECKING:
    from calrt_async.backend import Request

SETTLING_PATIENCE = 15.0
"""Seconds in which a warm device must settle some future, of those that it holds."""

Before = Callable[["Request"], object]
After = Callable[["Request", Sequence[Any] | None], object]


def _ignore(*arguments: object) -> None:
    pass


class Probe:
    """It must wrap `calrt_submit` and `calrt_step`, or the core would prefer `calrt_infer`."""

    def __init__(self) -> None:
        self.submits = False
        """Whether the backend has `calrt_submit`. Known from its first request on."""
        self._unsettled: set[Future[Any]] = set()
        self._settled = threading.Condition()
        self.watch()

    def watch(
        self, *, before: Before = _ignore, accepted: Before = _ignore, after: After = _ignore
    ) -> None:
        """Replace the observers. Each runs on the thread where its event happens.

        Args:
            before: The backend is about to get the request.
            accepted: The backend has returned a future.
            after: The backend has let go. It gets the outputs, or None if there are none.
        """
        self._before, self._accepted, self._after = before, accepted, after

    @hookimpl(wrapper=True)
    def calrt_step(self) -> Generator[None, Any, Any]:
        return (yield)

    def require_settled(self) -> None:
        """Wait for the backend's futures. Those that never settle are failed, so nothing hangs."""
        with self._settled:
            while self._unsettled and self._settled.wait(SETTLING_PATIENCE):
                pass
            abandoned, self._unsettled = self._unsettled, set()
        for relay in abandoned:
            relay.set_exception(DeviceError("the backend never settled this request"))
        if abandoned:
            pytest.fail(
                f"the backend never settled {len(abandoned)} of its futures, whose slots are lost; "
                "a cancelled request's future must settle too"
            )

    @hookimpl(wrapper=True)
    def calrt_infer(self, request: Request) -> Generator[None, Sequence[Any], Sequence[Any]]:
        self._before(request)
        outputs = None
        try:
            outputs = yield
            return outputs
        finally:
            if not self.submits:
                self._after(request, outputs)

    @hookimpl(wrapper=True)
    def calrt_submit(self, request: Request) -> Generator[None, Any, Any]:
        self.submits = True  # The wrapper above is around this one.
        return (yield from self._follow(request))

    @hookimpl(wrapper=True)
    def calrt_infer_resident(self, request: Request) -> Generator[None, Any, Any]:
        self._before(request)
        return (yield from self._follow(request))

    def _follow(self, request: Request) -> Generator[None, Any, Any]:
        """The core gets a future of the probe's, and so learns of the end after the observer."""
        accepted, after, future = self._accepted, self._after, None
        try:
            future = yield
        finally:
            if not isinstance(future, Future):
                after(request, None)
        if not isinstance(future, Future):
            return future
        relay: Future[Any] = Future()
        with self._settled:
            self._unsettled.add(relay)
        future.add_done_callback(partial(self._pass_on, relay, partial(after, request)))
        accepted(request)
        return relay

    def _pass_on(
        self, relay: Future[Any], after: Callable[[Any], object], future: Future[Any]
    ) -> None:
        try:
            after(None if future.cancelled() or future.exception() else future.result())
        finally:
            with self._settled:
                if relay in self._unsettled:
                    self._unsettled.remove(relay)
                    _copy_outcome(future, relay)
                self._settled.notify_all()


def _copy_outcome(source: Future[Any], target: Future[Any]) -> None:
    if source.cancelled():
        target.cancel()
    elif (error := source.exception()) is not None:
        target.set_exception(error)
    else:
        target.set_result(source.result())
