"""The life cycle of models and devices: load, unload, loss, reset, close, fork and exit."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from calrt_async.errors import ClosedError, DeviceError, DeviceLostError
from calrt_async.scheduler.dispatcher import Dispatcher
from calrt_async.scheduler.future import Future
from calrt_async.scheduler.queues import Station, Tenant
from calrt_async.scheduler.threads import Chores

if TYPE_CHECKING:
    from calrt_async.devices.deployment import Deployment
    from calrt_async.devices.open_device import OpenDevice
    from calrt_async.scheduler.batching import Batching
    from calrt_async.scheduler.stats import Stats

log = logging.getLogger(__name__)

T = TypeVar("T")

GRACE = 1.0
"""Seconds that a cancelling close waits for a backend to let go, before it leaves it behind."""

_MAX_CONCURRENT_LOADS = 4
_CLOSED = "the runtime is closed"
_FORKED = "the runtime belongs to the parent process; make a new Runtime after a fork"

_unfinished: set[Supervisor] = set()


class Supervisor:
    """Everything that waits is a chore, so no method but `halt` blocks."""

    def __init__(self, threads: int, close_devices: Callable[[], None]) -> None:
        self.dispatcher = Dispatcher(threads)
        self.closed: str | None = None
        """Why it takes no more work."""
        self._close_devices = close_devices
        self._stations: dict[OpenDevice, Station] = {}
        self._tenants: dict[Tenant, Future[None] | None] = {}
        """With the future of its unloading, once that has begun."""
        self._loads = Chores("calrt-load", _MAX_CONCURRENT_LOADS)
        self._upkeep = Chores("calrt-upkeep")
        self._closing: Future[None] | None = None
        _unfinished.add(self)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(self.closed)

    def start_load(self, load: Callable[[], T], *, cancellable: bool = True) -> Future[T]:
        with self.dispatcher.lock:
            self.check_open()
            return self._loads.start(load, cancellable=cancellable)

    def add_device(self, device: OpenDevice) -> None:
        station = self._stations[device] = Station(device)
        device.on_loss = partial(self._handle_loss, station)
        device.on_return = self.dispatcher.poll

    def add_model(
        self, name: str, deployments: Sequence[Deployment], capacity: int, batching: Batching | None
    ) -> Tenant:
        self.dispatcher.workers.start()
        places = [(each, self._stations[each.device]) for each in deployments]
        tenant = Tenant(name, places, self.dispatcher.meter, capacity, batching)
        with self.dispatcher.lock:
            self.check_open()
            self._tenants[tenant] = None
        return tenant

    def unload(self, tenant: Tenant, *, cancel: bool = False) -> Future[None]:
        reason = f"model {tenant.name!r} has been unloaded"
        unloading = self._begin_unload(tenant, reason)
        if cancel and self.closed is not _FORKED:
            self.dispatcher.cancel_lanes(tenant.lanes, reason)
        return unloading

    def reset(self, device: OpenDevice, *, hardware: bool) -> Future[None]:
        station = self._stations[device]
        self.check_open()
        device.suspend(wipe=hardware)
        log.info("resetting %s", device.name)
        fault = partial(DeviceError, f"{device.name} was reset while it ran the request")
        self.dispatcher.evacuate(station, fault)
        return self._upkeep.start(partial(self._clear, station, hardware))

    def close(self, *, cancel: bool = False) -> Future[None]:
        """Refuse new work, finish or cancel what was accepted, and release everything."""
        tenants = self._stop_accepting(cancel=cancel)
        with self.dispatcher.lock:
            if self._closing is None:
                self._closing = self._upkeep.start(partial(self._shut_down, tenants))
            return self._closing

    def halt(self, deadline: float) -> None:
        """Cancel all work and wait for it to stop. This starts no thread, so it works at exit."""
        tenants = self._stop_accepting(cancel=True)
        idle = self.dispatcher.wait_until(
            lambda: not any(tenant.runs for tenant in tenants), deadline - time.monotonic()
        )
        if idle and self._loads.wait(deadline - time.monotonic()):
            self._release_everything()

    def stats(self, scope: Tenant | OpenDevice | None = None) -> Stats:
        with self.dispatcher.lock:
            tenants = [scope] if isinstance(scope, Tenant) else list(self._tenants)
            for tenant in tenants:
                tenant.count_brief_requests()
            lanes = [lane for tenant in tenants for lane in tenant.lanes]
            runs = {run for tenant in tenants for run in tenant.runs}
            if scope is None or isinstance(scope, Tenant):
                meter = scope.meter if scope else self.dispatcher.meter
            else:
                station = self._stations[scope]
                meter, runs = station.meter, station.runs
                lanes = [x for x in lanes if any(t.station is station for t in x.targets)]
            queued = sum(min(lane.size, lane.tenant.capacity) for lane in lanes)
            return meter.read(
                running=sum(len(run.remaining()) for run in runs),
                queued=queued,
                waiting=sum(lane.size for lane in lanes) - queued,
            )

    def _stop_accepting(self, *, cancel: bool) -> list[Tenant]:
        with self.dispatcher.lock:
            self.closed = self.closed or _CLOSED
            tenants = list(self._tenants)
            for tenant in tenants:
                tenant.closed = tenant.closed or _CLOSED
        for load in self._loads.pending.copy():
            load._fail(ClosedError(self.closed), cancelled=True)
        if cancel and tenants:
            lanes = [lane for tenant in tenants for lane in tenant.lanes]
            self.dispatcher.cancel_lanes(lanes, "the runtime was closed before the request ended")
        return tenants

    def _begin_unload(self, tenant: Tenant, reason: str) -> Future[None]:
        with self.dispatcher.lock:
            tenant.closed = tenant.closed or reason
            if tenant not in self._tenants:
                return _finished()
            unloading = self._tenants[tenant] or self._upkeep.start(partial(self._evict, tenant))
            self._tenants[tenant] = unloading
            return unloading

    def _evict(self, tenant: Tenant) -> None:
        self.dispatcher.poll()  # A batch that is still gathering need wait no longer.
        self.dispatcher.wait_until(
            lambda: not tenant.runs and not any(lane.size for lane in tenant.lanes)
        )
        for target in tenant.targets:
            target.deployment.close()
        with self.dispatcher.lock:
            tenant.count_brief_requests()
            del self._tenants[tenant]
        log.debug("unloaded model %r", tenant.name)

    def _handle_loss(self, station: Station) -> None:
        fault = partial(DeviceLostError, f"{station.device.name} was lost while it ran the request")
        self.dispatcher.evacuate(station, fault)
        self._upkeep.start(partial(self._clear, station, False))

    def _clear(self, station: Station, reset: bool) -> None:
        self.dispatcher.wait_until(lambda: not station.runs)
        try:
            station.device.clear(reset=reset)
        finally:
            self.dispatcher.poll()

    def _shut_down(self, tenants: list[Tenant]) -> None:
        for tenant in tenants:
            self._begin_unload(tenant, _CLOSED).result()
        self._release_everything()

    def _release_everything(self) -> None:
        self.dispatcher.workers.stop()
        self.dispatcher.alarm.stop()
        self._close_devices()
        _unfinished.discard(self)

    def _disown(self) -> None:
        """In a forked child: the threads are gone, and any lock may be held for ever."""
        self.dispatcher.lock = threading.Lock()
        self.closed = _FORKED
        futures: list[Future[Any]] = [*self._loads.pending, *self._upkeep.pending]
        for tenant in self._tenants:
            tenant.closed = _FORKED
            futures += [job.future for lane in tenant.lanes for job in lane]
            futures += [job.future for run in tenant.runs for job in run.jobs]
        for future in futures:
            future._disown(ClosedError(_FORKED))
        for device in self._stations:
            device.closed = True
        self._tenants.clear()
        self._closing = _finished()


def when_dropped(owner: object, action: Callable[[], object]) -> weakref.finalize:
    """Do `action` once nothing refers to `owner`, short of the interpreter's exit."""

    def hand_over() -> None:
        # The collector may have struck inside any lock, even one that `threading` needs.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(action, ())

    finalizer = weakref.finalize(owner, hand_over)
    finalizer.atexit = False
    return finalizer


def _finished() -> Future[None]:
    future: Future[None] = Future()
    future._succeed(None)
    return future


@atexit.register
def _stop_at_exit() -> None:
    """Workers must be out of native code before the interpreter frees what that code reads."""
    deadline = time.monotonic() + GRACE
    for supervisor in _unfinished.copy():
        supervisor.halt(deadline)


def _disown_after_fork() -> None:
    for supervisor in _unfinished:
        supervisor._disown()
    _unfinished.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
