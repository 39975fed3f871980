"""Deciding what runs next, and what becomes of each request.

One lock guards all of the scheduler's state. No code of a plugin or an application runs under it:
such calls are collected as `Effects` and made after it has been released.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from calrt_async.devices.request import snapshot
from calrt_async.errors import CalrtError, ClosedError, DeviceLostError, QueueFullError
from calrt_async.scheduler.future import Future
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.queues import Job, ModelQueues, Queue, Slots
from calrt_async.scheduler.runs import Run
from calrt_async.scheduler.stats import Meter
from calrt_async.scheduler.threads import Alarm
from calrt_async.scheduler.tracing import Trace
from calrt_async.scheduler.workers import WorkerPool

MAX_FAILOVERS = 8
"""Keeps a request that itself brings devices down from going round for ever."""

_COUNTED_AT_ONCE = 256

Effects = list[Callable[[], object]]

_time_used = attrgetter("time_used")


class Dispatcher:
    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.workers = WorkerPool(threads, self.lock)
        self.alarm = Alarm(self.poll)
        self.meter = Meter()
        self.trace: Trace | None = None
        self.runs: dict[Run, None] = {}
        """All that hold a slot, in the order in which they started."""
        self._backlog: dict[Queue, None] = {}
        self._held: dict[Run, float] = {}
        self._clock = 0.0
        self._progress = threading.Condition(self.lock)
        self._watchers = 0

    def submit(self, job: Job, *, wait: bool) -> Future[Outputs]:
        """Accept a job. With `wait`, a full queue makes it wait for room instead of raising."""
        queue, model = job.queue, job.queue.model
        self.check_open(queue)
        if not job.copied and queue.size < model.capacity:
            job.inputs, job.copied = snapshot(job.inputs), True
        if queue.batching is not None:
            job.batch_key, job.rows = queue.batching.classify(job.inputs)
        effects: Effects = []
        with self.lock:
            self.check_open(queue)
            if not wait and (queue.size >= model.capacity or not job.copied):
                for meter in model.meters:
                    meter.rejected += 1
                raise QueueFullError(
                    f"the queue of model {model.name!r} is full ({model.capacity} requests)"
                )
            job.future = Future(partial(self._withdraw, job))
            if queue.all_lost():
                self._fail(job, _no_device_left(queue), effects)
            else:
                self._enqueue(job)
                self._dispatch()
        _apply(effects)
        return job.future

    def run_brief(self, queue: Queue, inputs: Sequence[Any]) -> Outputs | None:
        """Run a brief request on the calling thread. None means that it has to be submitted.

        It ends too soon to be cancelled or moved, so it needs no job, run or future.
        """
        deployment, model = queue.sole, queue.model
        if deployment is None or queue.size or model.closed or not self.workers.idle:
            return None
        device = deployment.device
        if device.lost or device.suspensions or self.trace is not None:
            return None
        start = time.perf_counter()
        values = deployment.infer_brief(inputs)
        if values is None:
            return None
        seconds = time.perf_counter() - start
        model.uncounted.append(seconds)
        if len(model.uncounted) >= _COUNTED_AT_ONCE:
            with self.lock:
                model.count_brief_requests()
        return Outputs(values, device.name, 0.0, 0.0, seconds, None)

    def is_running(self, model: ModelQueues) -> bool:
        """Call it with the lock held."""
        return any(run.queue.model is model for run in self.runs)

    def check_open(self, queue: Queue) -> None:
        if queue.model.closed:
            raise ClosedError(queue.model.closed)

    def poll(self) -> None:
        """Act on what time, or a change made outside the dispatcher, has made possible."""
        effects: Effects = []
        with self.lock:
            now = time.monotonic()
            for run, until in sorted(self._held.items(), key=lambda held: held[1]):
                if until > now:
                    self.alarm.ring_by(until)
                    break
                self._end(run, effects)
            self._advance()
        _apply(effects)

    def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `condition`, which is tried under the lock whenever a job or run ends."""
        with self.lock:
            self._watchers += 1
            try:
                return self._progress.wait_for(condition, timeout)
            finally:
                self._watchers -= 1

    def cancel_queues(self, queues: Collection[Queue], reason: str) -> None:
        """Cancel all that these queues have queued or running, with a `ClosedError`."""
        effects: Effects = []
        with self.lock:
            jobs = [job for queue in queues for job in queue]
            jobs += [job for run in self.runs if run.queue in queues for job in run.waiting]
            for job in jobs:
                self._cancel(job, effects)
                effects.append(partial(job.future._fail, ClosedError(reason), cancelled=True))
            self._advance()
        _apply(effects)

    def evacuate(self, slots: Slots, error: Callable[[], CalrtError]) -> None:
        """Stop a suspended device's runs. If it was lost, their jobs move to other devices."""
        effects: Effects = []
        with self.lock:
            for run in [run for run in reversed(self.runs) if run.slots is slots]:
                jobs, run.waiting = run.waiting, []
                self._stop(run, effects)
                for job in reversed(jobs):
                    self._retry_or_fail(job, error(), slots, effects)
            for queue in [queue for queue in self._backlog if queue.all_lost()]:
                for job in list(queue):
                    self._drop_queued(job, effects)
                    self._fail(job, _no_device_left(queue), effects)
            self._advance()
        _apply(effects)

    def _withdraw(self, job: Job) -> bool:
        effects: Effects = []
        with self.lock:
            in_time = self._cancel(job, effects)
            self._advance()
        _apply(effects)
        return in_time

    def _execute(self, run: Run) -> None:
        run.execute(self.trace)
        self._finish(run)

    def _finish(self, run: Run) -> None:
        """The backend has let go of a run."""
        if isinstance(run.error, DeviceLostError):
            run.slots.device.device_lost(run.generation)
        effects: Effects = []
        with self.lock:
            if run.worker is not None:
                self.workers.give_back(run.worker)
            run.worker = None
            run.queue.time_used += run.duration - run.estimate
            run.queue.last_cost = run.duration or run.queue.last_cost
            until = run.request.not_before
            if until is not None and not run.stopped and until > time.monotonic():
                self._held[run] = until
                self.alarm.ring_by(until)
            else:
                self._end(run, effects)
            self._advance()
            self.workers.offer_help()
        _apply(effects)

    # All that follows is called with the lock held.

    def _advance(self) -> None:
        self._dispatch()
        if self._watchers:
            self._progress.notify_all()

    def _dispatch(self) -> None:
        while self._backlog and self.workers.idle and self._start_next():
            pass

    def _start_next(self) -> bool:
        for queue in sorted(self._backlog, key=_time_used):
            slots = queue.free_slots()
            if slots is None:
                continue
            jobs, patience = queue.next_jobs()
            if patience > 0:
                self.alarm.ring_by(time.monotonic() + patience)
                continue
            self._start(queue, slots, jobs)
            return True
        return False

    def _start(self, queue: Queue, slots: Slots, jobs: list[Job]) -> None:
        worker = self.workers.take()
        run = Run(queue, slots, worker, jobs)
        for job in jobs:
            self._dequeue(job)
        self.runs[run] = None
        slots.taken.add(run.request)
        slots.last_started = run.started
        # Start-time fair queuing: a queue that was idle joins at the present, with no credit saved.
        self._clock = max(self._clock, queue.time_used)
        run.estimate = queue.last_cost
        queue.time_used = self._clock + run.estimate
        worker.inbox.put(partial(self._execute, run))

    def _enqueue(self, job: Job, *, first: bool = False) -> None:
        job.queue.add(job, first=first)
        self._backlog[job.queue] = None

    def _dequeue(self, job: Job) -> bool:
        found = job.queue.remove(job)
        if found and not job.queue.size:
            del self._backlog[job.queue]
        return found

    def _drop_queued(self, job: Job, effects: Effects) -> bool:
        found = self._dequeue(job)
        if found and job.buffers is not None:
            effects.append(job.buffers.finish)
        return found

    def _cancel(self, job: Job, effects: Effects) -> bool:
        meters: Sequence[Meter] = job.queue.model.meters
        if not self._drop_queued(job, effects):
            run = next((run for run in self.runs if job in run.waiting), None)
            if run is None:
                return False
            meters = run.meters
            run.waiting.remove(job)
            if not run.waiting:
                self._stop(run, effects)
        for meter in meters:
            meter.cancelled += 1
        self._record(job, "cancelled")
        return True

    def _stop(self, run: Run, effects: Effects) -> None:
        """Cut short a run that no job is waiting for any more."""
        run.stopped = True
        if run.worker is None:
            self._end(run, effects)
        else:
            run.worker.seat.cancel()
            effects.append(run.request.announce_cancel)

    def _end(self, run: Run, effects: Effects) -> None:
        """Free the run's slot and buffers, and give its outcome to the jobs that remain."""
        self._held.pop(run, None)
        self.runs.pop(run, None)
        run.slots.taken.discard(run.request)
        effects += [job.buffers.finish for job in run.jobs if job.buffers is not None]
        error, run.error = run.error, None  # Its traceback refers back to the run.
        if error is None:
            self._deliver(run, effects)
            return
        for job in reversed(run.waiting):
            if len(run.jobs) > 1:
                # One member may be to blame, so each gets a run, and an outcome, of its own.
                job.batch_key = None
                self._requeue(job, effects)
            else:
                self._retry_or_fail(job, error, run.slots, effects)

    def _deliver(self, run: Run, effects: Effects) -> None:
        for job, values in zip(run.jobs, run.results, strict=True):
            if job in run.waiting:
                outputs = run.outputs(values, job.submitted)
                self._count_success(run, job.submitted, outputs)
                effects.append(partial(job.future._succeed, outputs))
        if len(run.jobs) > 1:
            for meter in run.meters:
                meter.batches += 1

    def _retry_or_fail(
        self, job: Job, error: BaseException, slots: Slots, effects: Effects
    ) -> None:
        movable = isinstance(error, DeviceLostError) and job.buffers is None
        patient = job.failovers < MAX_FAILOVERS + len(job.queue.pool)
        if movable and patient and not job.queue.all_lost():
            job.failovers += 1
            self._enqueue(job, first=True)
        else:
            self._fail(job, error, effects)
            slots.meter.failed += 1

    def _requeue(self, job: Job, effects: Effects) -> None:
        if job.queue.all_lost():
            self._fail(job, _no_device_left(job.queue), effects)
        else:
            self._enqueue(job, first=True)

    def _fail(self, job: Job, error: BaseException, effects: Effects) -> None:
        for meter in job.queue.model.meters:
            meter.failed += 1
        self._record(job, "failed")
        effects.append(partial(job.future._fail, error))

    def _count_success(self, run: Run, submitted: float, outputs: Outputs) -> None:
        latency = time.perf_counter() - submitted
        for meter in run.meters:
            meter.completed += 1
            meter.latencies.append(latency)
        if (trace := self.trace) is not None:
            details = {"device": outputs.device, "queue_us": outputs.timing.queue * 1e6}
            trace._add_request(run.queue.model.name, submitted, outcome="completed", **details)

    def _record(self, job: Job, outcome: str) -> None:
        if (trace := self.trace) is not None:
            trace._add_request(job.queue.model.name, job.submitted, outcome=outcome)


def _apply(effects: Effects) -> None:
    for effect in effects:
        effect()


def _no_device_left(queue: Queue) -> DeviceLostError:
    names = ", ".join(slots.device.name for slots in queue.pool)
    return DeviceLostError(f"model {queue.model.name!r} has no device left: lost {names}")
