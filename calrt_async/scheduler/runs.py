"""The work on one request or a batch, from its start until the backend has let go."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from calrt_async.devices.request import Need, Pause, Pausing, RunningRequest, snapshot
from calrt_async.errors import CalrtError, DeviceError, Interrupted
from calrt_async.scheduler.batching import split
from calrt_async.scheduler.outputs import Outputs

if TYPE_CHECKING:
    from calrt_async.scheduler.queues import Job, Queue
    from calrt_async.scheduler.slots import Slots
    from calrt_async.scheduler.tracing import Trace
    from calrt_async.scheduler.workers import Worker


class Run:
    """Holds a slot of its device throughout, whatever becomes of its jobs, and a worker at times.

    A job that is cancelled or moved elsewhere stays among `jobs`, and is no longer `waiting`.
    """

    __slots__ = (
        "_held",
        "_paused_at",
        "_trace",
        "_work",
        "busy",
        "charged",
        "deployment",
        "duration",
        "error",
        "generation",
        "jobs",
        "meters",
        "pause",
        "queue",
        "request",
        "results",
        "slots",
        "started",
        "waiting",
        "worker",
    )

    def __init__(self, queue: Queue, slots: Slots, jobs: list[Job], trace: Trace | None) -> None:
        self.queue, self.slots = queue, slots
        self.jobs, self.waiting = jobs, jobs[:]
        self.meters = (*queue.model.meters, slots.meter)
        self.request = RunningRequest()
        self.generation = slots.device.generation
        self.worker: Worker | None = None
        self.pause: Pause | None = None
        """What it waits for while it has no worker."""
        self.started = time.perf_counter()
        self.duration = 0.0
        """The time that the backend and the host took."""
        self.busy = self.charged = 0.0
        """The time that it has had a worker, and how much its queue has been charged for that."""
        self.results: Sequence[dict[str, Any]] = ()
        self.error: BaseException | None = None
        self.deployment, self._trace = queue.pool[slots], trace
        self._work: Pausing[Sequence[dict[str, Any]]] | None = None
        self._held = self._paused_at = 0.0

    def proceed(self, worker: Worker | None) -> Pause | None:
        """Work until the next pause. None means the end, with `results` or `error`."""
        start = time.perf_counter()
        work, self._work = self._work or self._run_jobs(), None
        if self._paused_at:
            self._held, self._paused_at = self._held + start - self._paused_at, 0.0
        pause: Pause | None = Need.WORKER
        try:
            if worker is None:
                pause = next(work)
            while worker is not None and pause is Need.WORKER:
                self.request.seat = worker.seat
                pause = next(work)
        except StopIteration as end:
            self.results, pause = end.value, None
        except BaseException as error:  # Whatever it is, the thread lives on.
            self.error, pause = self._typed(error), None
        now = time.perf_counter()
        if worker is not None:
            self.busy += now - start
        if pause is None:
            self.duration = now - self.started - self._held
        else:
            self._work = work
            if pause is Need.WORKER or isinstance(pause, float):  # no part of the backend's time
                self._paused_at = now
        if self._trace is not None:
            self._record(self._trace, start if worker else None, now, pause)
        return pause

    def drop_work(self) -> None:
        """Let go of what a run that ends in a pause had computed so far."""
        self._work = None

    def outputs(self, values: dict[str, Any], submitted: float) -> Outputs:
        request = self.request
        transfer = request.transfer_time
        compute = self.duration - transfer if self.duration > transfer else 0.0
        device, queue = self.slots.device.name, self.started - submitted
        return Outputs(values, device, queue, transfer, compute, request.modelled_time)

    def _run_jobs(self) -> Pausing[Sequence[dict[str, Any]]]:
        request, jobs, deployment = self.request, self.jobs, self.deployment
        for job in jobs:
            if job.future._abandoned():
                job.future.cancel()
        if request.cancelled:
            raise Interrupted
        if self._trace is not None:
            names = self.queue.model.name, deployment.device.name
            request.on_step = partial(self._trace._add_step, *names)
        first, batching = jobs[0], self.queue.batching if len(jobs) > 1 else None
        if batching is not None:
            request.inputs = batching.merge([job.inputs for job in jobs])
        else:
            request.inputs = first.inputs if first.copied else snapshot(first.inputs)
        self.started = time.perf_counter()
        if first.buffers is None:
            outputs = yield from deployment.infer(request)
            return [outputs] if batching is None else split(outputs, [job.rows for job in jobs])
        if first.generation != self.generation:
            name = deployment.device.name
            raise DeviceError(f"{name} was reset, which wiped the request's buffers")
        yield from deployment.infer_resident(request, first.buffers.outputs)
        return [{}]

    def _typed(self, error: BaseException) -> BaseException:
        if isinstance(error, CalrtError):
            return error
        cause = "stopped" if isinstance(error, Interrupted) else f"failed: {error!r}"
        typed = DeviceError(f"a request on {self.slots.device.name} {cause}")
        typed.__cause__ = None if self.request.cancelled else error
        return typed

    def _record(self, trace: Trace, start: float | None, end: float, pause: Pause | None) -> None:
        """Each spell on a worker is a span of its thread. A run with pauses also has a track."""
        name = self.queue.model.name
        details = {"device": self.slots.device.name, "requests": len(self.jobs)}
        if start is not None:
            trace._add_span("run", name, max(start, self.started), end, **details)
        if pause is None and (start is None or start > self.started):
            trace._add_overlapping("slot", name, self.started, **details)
