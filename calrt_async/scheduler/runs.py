"""One call into a backend, for one request or a batch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from calrt_async.devices.request import RunningRequest, snapshot
from calrt_async.errors import CalrtError, DeviceError, Interrupted
from calrt_async.scheduler.batching import split
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.stats import Meter

if TYPE_CHECKING:
    from calrt_async.scheduler.queues import Job, Queue, Slots
    from calrt_async.scheduler.tracing import Trace
    from calrt_async.scheduler.workers import Worker


class Run:
    """Holds a slot of its device until the backend has let go, whatever becomes of its jobs.

    A job that is cancelled or moved elsewhere stays among `jobs`, and is no longer `waiting`.
    """

    __slots__ = (
        "duration",
        "error",
        "estimate",
        "generation",
        "jobs",
        "queue",
        "request",
        "results",
        "slots",
        "started",
        "stopped",
        "waiting",
        "worker",
    )

    def __init__(self, queue: Queue, slots: Slots, worker: Worker, jobs: Sequence[Job]) -> None:
        self.queue = queue
        self.slots = slots
        self.worker: Worker | None = worker
        """None once the worker has moved on, while the result is still being held back."""
        self.jobs = jobs
        self.waiting = list(jobs)
        self.request = RunningRequest((), worker.seat)
        self.generation = slots.device.generation
        self.started = time.perf_counter()
        self.duration = self.estimate = 0.0
        self.results: Sequence[dict[str, Any]] = ()
        self.error: BaseException | None = None
        self.stopped = False

    @property
    def meters(self) -> tuple[Meter, ...]:
        return *self.queue.model.meters, self.slots.meter

    def execute(self, trace: Trace | None) -> None:
        """Run the jobs on the worker's thread, leaving `results` or `error`."""
        try:
            for job in self.jobs:
                if job.future._abandoned():
                    job.future.cancel()
            self.request.seat.raise_if_cancelled()
            self.results = self._run_jobs(trace)
        except BaseException as error:  # Whatever it is, the worker lives on.
            self._record_failure(error)

    def _record_failure(self, error: BaseException) -> None:
        if not isinstance(error, CalrtError):
            cause = "stopped" if isinstance(error, Interrupted) else f"failed: {error!r}"
            typed = DeviceError(f"a request on {self.slots.device.name} {cause}")
            typed.__cause__ = None if self.stopped else error
            error = typed
        self.error = error

    def _infer(
        self, inputs: Sequence[Any], trace: Trace | None, resident: Sequence[Any] | None = None
    ) -> dict[str, Any]:
        """Call the backend, on the host's tensors or into the `resident` ones of the device."""
        request, deployment = self.request, self.queue.pool[self.slots]
        request.inputs = inputs
        if trace is not None:
            request.on_step = partial(
                trace._add_step, self.queue.model.name, deployment.device.name
            )
        self.started = time.perf_counter()
        try:
            if resident is None:
                return deployment.infer(request)
            deployment.infer_resident(request, resident)
            return {}
        finally:
            end = time.perf_counter()
            self.duration = end - self.started
            if trace is not None:
                details = {"device": deployment.device.name, "requests": len(self.jobs)}
                trace._add_span("run", self.queue.model.name, self.started, end, **details)

    def outputs(self, values: dict[str, Any], submitted: float) -> Outputs:
        request = self.request
        transfer = request.transfer_time
        compute = self.duration - transfer if self.duration > transfer else 0.0
        device, queue = self.slots.device.name, self.started - submitted
        return Outputs(values, device, queue, transfer, compute, request.modelled_time)

    def _run_jobs(self, trace: Trace | None) -> list[dict[str, Any]]:
        first, batching = self.jobs[0], self.queue.batching
        if batching is not None and len(self.jobs) > 1:
            merged = self._infer(batching.merge([job.inputs for job in self.jobs]), trace)
            return split(merged, [job.rows for job in self.jobs])
        if first.buffers is None:
            return [self._infer(first.inputs if first.copied else snapshot(first.inputs), trace)]
        if first.generation != self.generation:
            name = self.slots.device.name
            raise DeviceError(f"{name} was reset, which wiped the request's buffers")
        return [self._infer(first.inputs, trace, first.buffers.outputs)]
