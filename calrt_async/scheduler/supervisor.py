"""The life cycle of models and devices: load, unload, loss, reset, close, fork and exit."""

from __future__ import annotations

import _thread
import atexit
import concurrent.futures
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
from calrt_async.scheduler.chores import Chores
from calrt_async.scheduler.dispatcher import Dispatcher
from calrt_async.scheduler.future import Future
from calrt_async.scheduler.model_queues import ModelQueues
from calrt_async.scheduler.queues import Queue, QueueOptions
from calrt_async.scheduler.runs import Run
from calrt_async.scheduler.slots import Slots

if TYPE_CHECKING:
    from calrt_async.devices.deployment import Deployment
    from calrt_async.devices.manager import DeviceManager
    from calrt_async.devices.open_device import OpenDevice
    from calrt_async.scheduler.stats import Stats

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 1.0
"""Seconds that a close or reset waits for a backend to let go of a request that was stopped."""

_MAX_CONCURRENT_LOADS = 4
_CLOSED = "the runtime is closed"
_FORKED = "the runtime belongs to the parent process; make a new Runtime after a fork"

_unfinished: set[Supervisor] = set()


class Supervisor:
    """Everything that waits is a chore, so no method but `halt` blocks."""

    def __init__(self, threads: int, devices: DeviceManager) -> None:
        self.dispatcher = Dispatcher(threads)
        self.closed: str | None = None
        """Why it takes no more work."""
        self._devices = devices
        devices.on_open = self._add_device
        self._releases: dict[OpenDevice, Future[None]] = {}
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

    def add_model(
        self, name: str, deployments: Sequence[Deployment], options: QueueOptions
    ) -> ModelQueues:
        self.dispatcher.workers.start()
        try:
            with self.dispatcher.lock:
                pool = {self.slots_of(each.device): each for each in deployments}
                model = ModelQueues(name, pool, self.dispatcher.meter, options)
                self._models[model] = None
        except ClosedError:
            for deployment in deployments:
                deployment.close()
            raise
        return model

    def slots_of(self, device: OpenDevice) -> Slots:
        """Raises `ClosedError` unless the device takes new work."""
        self.check_open()
        slots = self._slots.get(device)
        if slots is None or device in self._releases:
            raise ClosedError(f"{device.name} has been released")
        return slots

    def unload(self, model: ModelQueues, *, cancel: bool = False) -> Future[None]:
        reason = f"model {model.name!r} has been unloaded"
        unloading = self._begin_unload(model, reason)
        if cancel and self.closed is not _FORKED:
            self.dispatcher.cancel_queues(model.queues, reason)
        return unloading

    def reset(self, device: OpenDevice, *, hardware: bool) -> Future[None]:
        slots = self.slots_of(device)
        fault = partial(DeviceError, f"{device.name} was reset while it ran the request")
        suspension = threading.Lock()

        def stop() -> None:
            device.suspend(suspension, wipe=hardware)
            self.dispatcher.evacuate(slots, fault)

        def finish() -> None:
            with suspension:
                stop()  # again, in case Ctrl-C cut the caller short
            self._clear(slots, suspension, reset=hardware)

        log.info("resetting %s", device.name)
        with suspension:
            resetting = self._upkeep.start(finish)
            stop()
        return resetting

    def release(self, device: OpenDevice) -> Future[None]:
        """Take a device out of every pool, finish what was accepted for it, and close it."""
        reason = f"{device.name} has been released"
        with self.dispatcher.lock:
            slots = self._slots.get(device)
            if self.closed or slots is None or device in self._releases:
                return self._releases.get(device) or self._closing or _finished()
            models = [model for model in self._models if slots in model.main.pool]
            for model in models:
                model.leave(slots, reason)
            self._releases[device] = self._upkeep.start(partial(self._let_go, slots, models))
            return self._releases[device]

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

    def stats(self, scope: ModelQueues | Slots | None = None) -> Stats:
        with self.dispatcher.lock:
            models = [scope] if isinstance(scope, ModelQueues) else list(self._models)
            for model in models:
                model.count_brief_requests()
            queues = [queue for model in models for queue in model.queues]
            runs = [run for run in self.dispatcher.runs if run.queue.model in models]
            if scope is None:
                meter, devices = self.dispatcher.meter, list(self._slots.values())
            elif isinstance(scope, ModelQueues):
                meter, devices = scope.meter, list(scope.main.pool)
            else:
                meter, devices = scope.meter, [scope]
                runs = [run for run in runs if run.slots is scope]
                queues = [queue for queue in queues if scope in queue.pool]
            queued = sum(min(len(queue.jobs), queue.capacity) for queue in queues)
            return meter.read(
                running=sum(len(run.waiting) for run in runs),
                queued=queued,
                waiting=sum(len(queue.jobs) for queue in queues) - queued,
                health={slots.device.name: slots.health for slots in devices},
            )

    def _add_device(self, device: OpenDevice) -> None:
        slots = self._slots[device] = Slots(device)
        device.on_loss = partial(self._handle_loss, slots)
        device.on_return = self.dispatcher.poll

    def _stop_accepting(self, *, cancel: bool) -> list[ModelQueues]:
        with self.dispatcher.lock:
            self.closed = self.closed or _CLOSED
            models = list(self._models)
            for model in models:
                model.close(_CLOSED)
        for load in self._loads.pending.copy():
            load._fail(ClosedError(self.closed), cancelled=True)
        if cancel and models:
            queues = [queue for model in models for queue in model.queues]
            self.dispatcher.cancel_queues(queues, "the runtime was closed before the request ended")
        return models

    def _begin_unload(self, model: ModelQueues, reason: str) -> Future[None]:
        with self.dispatcher.lock:
            model.close(reason)
            if model not in self._models:
                return _finished()
            unloading = self._models[model] or self._upkeep.start(partial(self._evict, model))
            self._models[model] = unloading
            return unloading

    def _drain(self, queues: Sequence[Queue], slots: Slots | None = None) -> None:
        """Wait until these queues are empty, and their runs and those of `slots` have ended."""
        self.dispatcher.poll()  # A batch that is still gathering need wait no longer.
        self.dispatcher.wait_until(
            lambda: (
                not any(queue.jobs for queue in queues)
                and not any(
                    run.queue in queues or run.slots is slots for run in self.dispatcher.runs
                )
            )
        )

    def _stuck_runs(self, slots: Slots | None = None) -> list[Run]:
        """Wait for the runs of one device, or for all work, to end.

        Return those that were stopped, but whose backend has not settled their futures in time.
        """

        def runs() -> list[Run]:
            return [run for run in self.dispatcher.runs if slots in (None, run.slots)]

        def only_stuck_ones() -> bool:
            queues = [] if slots else [queue for model in self._models for queue in model.queues]
            stuck[:] = runs()
            return not any(queue.jobs for queue in queues) and all(
                run.request.cancelled and isinstance(run.pause, concurrent.futures.Future)
                for run in stuck
            )

        stuck: list[Run] = []
        self.dispatcher.wait_until(only_stuck_ones)
        self.dispatcher.wait_until(lambda: not runs(), PATIENCE)
        self.dispatcher.wait_until(only_stuck_ones)
        if stuck:
            names = ", ".join(sorted({run.slots.device.name for run in stuck}))
            log.warning("%s has not let go of %d requests that were stopped", names, len(stuck))
        return stuck

    def _evict(self, model: ModelQueues) -> None:
        self._drain(model.queues)
        for queue in model.queues:
            self.dispatcher.alarm.clear(queue)
        for deployment in model.pinned:
            deployment.close()
        with self.dispatcher.lock:
            model.count_brief_requests()
            self._models.pop(model, None)
        log.debug("unloaded model %r", model.name)

    def _handle_loss(self, slots: Slots, suspension: object) -> None:
        fault = partial(DeviceLostError, f"{slots.device.name} was lost while it ran the request")
        self.dispatcher.evacuate(slots, fault)
        self._upkeep.start(partial(self._clear, slots, suspension, lost=True))

    def _clear(
        self, slots: Slots, suspension: object, *, reset: bool = False, lost: bool = False
    ) -> None:
        stuck = self._stuck_runs(slots)
        try:
            # A lost device has stopped by itself, so nothing keeps its models from release.
            busy = () if lost else {run.deployment for run in stuck}
            slots.device.clear(suspension, reset=reset, stuck=busy)
            if reset or lost:
                self.dispatcher.start_afresh(slots, stuck, trusted=reset)
        finally:
            self.dispatcher.poll()

    def _let_go(self, slots: Slots, models: list[ModelQueues]) -> None:
        homeless = [model for model in models if slots in model.main.pool]
        for unloading in [self._begin_unload(model, _CLOSED) for model in homeless]:
            unloading.result()
        pinned = [queue for model in models for queue in model.queues if slots in queue.pool]
        self._drain(pinned, slots)
        for queue in pinned:
            queue.pool[slots].close()
        self._devices.release(slots.device)
        with self.dispatcher.lock:
            for model in models:
                model.forget(slots)
            del self._slots[slots.device], self._releases[slots.device]
        log.info("released %s", slots.device.name)

    def _shut_down(self, models: list[ModelQueues]) -> None:
        """A backend that keeps a request holds up the clean-up, but not whoever is closing."""
        chores = [self._begin_unload(model, _CLOSED) for model in models]
        chores += self._releases.copy().values()

        def clean_up() -> None:
            for chore in chores:
                chore.result()
            self._release_everything()

        cleaning = self._upkeep.start(clean_up)
        if not self._stuck_runs():
            cleaning.result()

    def _release_everything(self) -> None:
        self.dispatcher.workers.stop()
        self.dispatcher.alarm.stop()
        self._devices.close()
        _unfinished.discard(self)

    def _disown(self) -> None:
        """In a forked child: the threads are gone, and any lock may be held for ever."""
        self.dispatcher.lock = threading.Lock()
        self.closed = _FORKED
        futures: list[Future[Any]] = [*self._loads.pending, *self._upkeep.pending]
        for model in self._models:
            for queue in model.queues:
                queue.closed = _FORKED
            futures += [job.future for queue in model.queues for job in queue.jobs]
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
    deadline = time.monotonic() + PATIENCE
    for supervisor in _unfinished.copy():
        supervisor.halt(deadline)


def _disown_after_fork() -> None:
    for supervisor in _unfinished:
        supervisor._disown()
    _unfinished.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
