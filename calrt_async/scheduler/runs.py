"""The work on one request or a batch, from its start until the backend has let go."""

from __future__ import annotations

from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from calrt_async.devices.request import Need, Pause, Pausing, RunningRequest, snapshot
from calrt_async.errors import CalrtError, DeviceError, Interrupted
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.step_queue import StepJob, StepQueue

if TYPE_CHECKING:
    from calrt_async.devices.buffers.buffer import BufferJob
    from calrt_async.scheduler.batching import Batching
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
        "_work",
        "busy",
        "charged",
        "deployment",
        "ended",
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
        "trace",
        "waiting",
        "worker",
    )
    started: float
    ended: float

    def __init__(self, queue: Queue, slots: Slots, jobs: list[Job], trace: Trace | None) -> None:
        self.queue, self.slots = queue, slots
        self.deployment, self.trace = queue.pool[slots], trace
        self.meters = (*queue.model.meters, slots.meter)
        self.generation = slots.device.generation
        self.worker: Worker | None = None
        self.pause: Pause | None = None
        """What it waits for while it has no worker."""
        self.charged = 0.0
        """How much its queue has been charged for `busy`."""
        self.error: BaseException | None = None
        self._work: Pausing[None] | None = None
        self._paused_at = 0.0
        self.take_on(jobs)

    def take_on(self, jobs: list[Job]) -> None:
        """Get ready for its first jobs, or for the next once those have succeeded."""
        self.jobs, self.waiting = jobs, [*jobs]
        self.request = RunningRequest()
        self.busy = 0.0
        """The time that they have had a worker."""
        self.results: dict[Job, dict[str, Any]] = {}
        self._held = 0.0

    def proceed(self, worker: Worker | None) -> Pause | None:
        """Work until the next pause. None means the end, with `results` or `error`."""
        start, work = perf_counter(), self._work
        if work is None:
            self.started, work = start, self._run_jobs()
        else:
            self._work = None
            if self._paused_at:
                self._held, self._paused_at = self._held + start - self._paused_at, 0.0
        try:
            if worker is not None:
                self.request.seat = worker.seat
            while (pause := next(work, None)) and worker is not None and pause is Need.WORKER:
                self.request.seat = worker.seat
        except BaseException as error:  # Whatever it is, the thread lives on.
            self.error, pause = self._typed(error), None
        now = self.ended = perf_counter()
        if worker is not None:
            self.busy += now - start
        if pause is not None:
            self._work = work
            if pause is Need.WORKER or isinstance(pause, float):  # no part of the backend's time
                self._paused_at = now
        if self.trace is not None:
            self._record(self.trace, start if worker else None, now, pause)
        return pause

    def drop_work(self) -> None:
        """Let go of what a run that ends in a pause had computed so far."""
        self._work = None

    def outputs(self, job: Job) -> Outputs:
        request = self.request
        transfer = request.transfer_time
        compute = self.ended - self.started - self._held - transfer
        return Outputs(
            self.results[job],
            self.slots.device.name,
            self.started - job.submitted,
            transfer,
            compute if compute > 0.0 else 0.0,
            request.modelled_time,
            job.hand_over() if type(job) is StepJob else None,
            len(self.waiting),
        )

    def _run_jobs(self) -> Pausing[None]:
        request, jobs = self.request, self.jobs
        for job in jobs:
            if job.future._abandoned():
                job.future.cancel()
        if request.cancelled:
            raise Interrupted
        if self.trace is not None:
            names = self.queue.model.name, self.slots.device.name
            request.on_step = partial(self.trace._add_step, *names)
        job = jobs[0]
        if type(self.queue) is StepQueue:
            self.results = yield from self.queue.run(cast("list[StepJob]", jobs), request)
        elif len(jobs) > 1:
            yield from self._run_batch()
        elif job.buffers is not None:
            yield from self._run_between_buffers(job, job.buffers)
        else:
            request.inputs = job.inputs if job.inputs_stay else snapshot(job.inputs)
            self.results[job] = yield from self.deployment.infer(request)

    def _run_batch(self) -> Pausing[None]:
        batching = cast("Batching", self.queue.batching)
        pieces = batching.gather(self.jobs)
        self.started = perf_counter()
        self.results = yield from batching.run(pieces, self.deployment, self.request)

    def _run_between_buffers(self, job: Job, buffers: BufferJob) -> Pausing[None]:
        if job.generation != self.generation:
            name = self.slots.device.name
            raise DeviceError(f"{name} was reset, which wiped the request's buffers")
        self.request.inputs = job.inputs
        yield from self.deployment.infer_resident(self.request, buffers.outputs)
        self.results[job] = {}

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
