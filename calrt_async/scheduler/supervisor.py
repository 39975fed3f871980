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
from calrt_async.scheduler.queues import ModelQueues, Slots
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
        self._slots: dict[OpenDevice, Slots] = {}
        self._models: dict[ModelQueues, Future[None] | None] = {}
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
        slots = self._slots[device] = Slots(device)
        device.on_loss = partial(self._handle_loss, slots)
        device.on_return = self.dispatcher.poll

    def add_model(
        self, name: str, deployments: Sequence[Deployment], capacity: int, batching: Batching | None
    ) -> ModelQueues:
        self.dispatcher.workers.start()
        pool = {self._slots[each.device]: each for each in deployments}
        model = ModelQueues(name, pool, self.dispatcher.meter, capacity, batching)
        with self.dispatcher.lock:
            self.check_open()
            self._models[model] = None
        return model

    def unload(self, model: ModelQueues, *, cancel: bool = False) -> Future[None]:
        reason = f"model {model.name!r} has been unloaded"
        unloading = self._begin_unload(model, reason)
        if cancel and self.closed is not _FORKED:
            self.dispatcher.cancel_queues(model.queues, reason)
        return unloading

    def reset(self, device: OpenDevice, *, hardware: bool) -> Future[None]:
        slots = self._slots[device]
        self.check_open()
        device.suspend(wipe=hardware)
        log.info("resetting %s", device.name)
        fault = partial(DeviceError, f"{device.name} was reset while it ran the request")
        self.dispatcher.evacuate(slots, fault)
        return self._upkeep.start(partial(self._clear, slots, hardware))

    def close(self, *, cancel: bool = False) -> Future[None]:
        """Refuse new work, finish or cancel what was accepted, and release everything."""
        models = self._stop_accepting(cancel=cancel)
        with self.dispatcher.lock:
            if self._closing is None:
                self._closing = self._upkeep.start(partial(self._shut_down, models))
            return self._closing

    def halt(self, deadline: float) -> None:
        """Cancel all work and wait for it to stop. This starts no thread, so it works at exit."""
        self._stop_accepting(cancel=True)
        runs = self.dispatcher.runs
        idle = self.dispatcher.wait_until(lambda: not runs, deadline - time.monotonic())
        if idle and self._loads.wait(deadline - time.monotonic()):
            self._release_everything()

    def stats(self, scope: ModelQueues | OpenDevice | None = None) -> Stats:
        with self.dispatcher.lock:
            models = [scope] if isinstance(scope, ModelQueues) else list(self._models)
            for model in models:
                model.count_brief_requests()
            queues = [queue for model in models for queue in model.queues]
            runs = [run for run in self.dispatcher.runs if run.queue.model in models]
            if scope is None or isinstance(scope, ModelQueues):
                meter = scope.meter if scope else self.dispatcher.meter
            else:
                slots = self._slots[scope]
                meter, runs = slots.meter, [run for run in runs if run.slots is slots]
                queues = [queue for queue in queues if slots in queue.pool]
            queued = sum(min(queue.size, queue.model.capacity) for queue in queues)
            return meter.read(
                running=sum(len(run.waiting) for run in runs),
                queued=queued,
                waiting=sum(queue.size for queue in queues) - queued,
            )

    def _stop_accepting(self, *, cancel: bool) -> list[ModelQueues]:
        with self.dispatcher.lock:
            self.closed = self.closed or _CLOSED
            models = list(self._models)
            for model in models:
                model.closed = model.closed or _CLOSED
        for load in self._loads.pending.copy():
            load._fail(ClosedError(self.closed), cancelled=True)
        if cancel and models:
            queues = [queue for model in models for queue in model.queues]
            self.dispatcher.cancel_queues(queues, "the runtime was closed before the request ended")
        return models

    def _begin_unload(self, model: ModelQueues, reason: str) -> Future[None]:
        with self.dispatcher.lock:
            model.closed = model.closed or reason
            if model not in self._models:
                return _finished()
            unloading = self._models[model] or self._upkeep.start(partial(self._evict, model))
            self._models[model] = unloading
            return unloading

    def _evict(self, model: ModelQueues) -> None:
        self.dispatcher.poll()  # A batch that is still gathering need wait no longer.
        self.dispatcher.wait_until(
            lambda: not (self.dispatcher.is_running(model) or any(q.size for q in model.queues))
        )
        for deployment in model.main.pool.values():
            deployment.close()
        with self.dispatcher.lock:
            model.count_brief_requests()
            del self._models[model]
        log.debug("unloaded model %r", model.name)

    def _handle_loss(self, slots: Slots) -> None:
        fault = partial(DeviceLostError, f"{slots.device.name} was lost while it ran the request")
        self.dispatcher.evacuate(slots, fault)
        self._upkeep.start(partial(self._clear, slots, False))

    def _clear(self, slots: Slots, reset: bool) -> None:
        self.dispatcher.wait_until(lambda: not slots.taken)
        try:
            slots.device.clear(reset=reset)
        finally:
            self.dispatcher.poll()

    def _shut_down(self, models: list[ModelQueues]) -> None:
        for model in models:
            self._begin_unload(model, _CLOSED).result()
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
        for model in self._models:
            model.closed = _FORKED
            futures += [job.future for queue in model.queues for job in queue]
        futures += [job.future for run in self.dispatcher.runs for job in run.jobs]
        self.dispatcher.runs.clear()
        for future in futures:
            future._disown(ClosedError(_FORKED))
        for device in self._slots:
            device.closed = True
        self._models.clear()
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
