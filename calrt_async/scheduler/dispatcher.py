"""Deciding what runs next, and moving each run through its pauses to its end.

One lock guards all of the scheduler's state. No code of a plugin or an application runs under it:
such calls are collected as `Effects` and made after it has been released.
"""

from __future__ import annotations

import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from calrt_async.core.alarm import Alarm
from calrt_async.core.interrupts import to_the_end
from calrt_async.devices.open_device import OpenDevice
from calrt_async.devices.request import Need, Pause, snapshot
from calrt_async.errors import CalrtError, ClosedError, DeviceError, DeviceLostError, QueueFullError
from calrt_async.scheduler import relay
from calrt_async.scheduler.future import Future
from calrt_async.scheduler.outcomes import Effects, Outcomes
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.queues import Job, Queue
from calrt_async.scheduler.runs import Run
from calrt_async.scheduler.slots import Slots
from calrt_async.scheduler.stats import Meter
from calrt_async.scheduler.workers import Worker, WorkerPool

log = logging.getLogger(__name__)

_COUNTED_AT_ONCE = 256

_time_used = attrgetter("time_used")


class Dispatcher:
    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.workers = WorkerPool(threads, self.lock)
        self.alarm = Alarm("calrt-alarm")
        self.outcomes = Outcomes(self._requeue)
        self.meter = Meter()
        self.runs: dict[Run, None] = {}
        """All that hold a slot, in the order in which they started."""
        self._backlog: dict[Queue, None] = {}
        """Every queue that has jobs, and perhaps some that no longer do."""
        self._resumable: dict[Run, None] = {}
        """Runs that wait for a worker again. They go first, as they hold slots and memory."""
        self._clock = 0.0
        self._progress = threading.Condition(self.lock)
        self._watchers = 0

    def submit(self, job: Job, *, wait: bool) -> Future[Outputs]:
        """Accept a job. With `wait`, a full queue makes it wait for room instead of raising."""
        queue = job.queue
        if queue.closed:  # also before the lock, which a forked child must not take
            raise ClosedError(queue.closed)
        if not job.inputs_stay and len(queue.jobs) < queue.capacity:
            job.inputs, job.inputs_stay = snapshot(job.inputs), True
        if queue.batching is not None:
            queue.batching.classify(job)
        future = job.future = Future(partial(self._withdraw, job))
        try:
            with self.lock:
                self._admit(job, wait)
            if queue.all_lost():
                self.poll()
        except BaseException as error:
            if not isinstance(error, CalrtError):  # Ctrl-C may have come after it was accepted.
                future.cancel()
            future._withdraw = None
            raise
        return future

    def run_blocking(self, job: Job, timeout: float | None) -> Outputs:
        """Submit a job and wait for it. A timeout or Ctrl-C cancels it."""
        job.inputs_stay = timeout is None  # After one, a backend may still be reading them.
        try:
            return self.submit(job, wait=True).result(timeout)
        except BaseException:
            if hasattr(job, "future"):
                job.future.cancel()
            raise

    def run_brief(self, queue: Queue, inputs: Sequence[Any]) -> Outputs | None:
        """Run a brief request on the calling thread. None means that it has to be submitted.

        It ends too soon to be cancelled or moved, so it needs no job, run or future.
        """
        deployment, model = queue.sole, queue.model
        if deployment is None or not self.allows_brief(queue, deployment.device):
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
        return Outputs(values, deployment.device.name, 0.0, 0.0, seconds, None)

    def allows_brief(self, queue: Queue, device: OpenDevice) -> bool:
        """Whether a request would start at once anyway, and need not be seen by a trace."""
        if queue.jobs or queue.closed or not self.workers.idle:
            return False
        return not (device.lost or device.suspensions) and self.outcomes.trace is None

    def check_open(self, queue: Queue) -> None:
        if queue.closed:
            raise ClosedError(queue.closed)

    def poll(self) -> None:
        """Act on what time, or a change made outside the dispatcher, has made possible."""
        self._change(self._expire_all)

    def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `condition`, which is tried under the lock whenever a job or run moves on."""
        with self.lock:
            self._watchers += 1
            try:
                return self._progress.wait_for(condition, timeout)
            finally:
                self._watchers -= 1

    def cancel_queues(self, queues: Collection[Queue], reason: str) -> None:
        """Cancel all that these queues have waiting or running, with a `ClosedError`."""

        def cancel(effects: Effects) -> None:
            jobs = [job for queue in queues for job in queue.jobs]
            jobs += [job for run in self.runs if run.queue in queues for job in run.waiting]
            for job in jobs:
                effects.append(partial(job.future._fail, ClosedError(reason), cancelled=True))
                self._cancel(job, effects)

        self._change(to_the_end, cancel)

    def evacuate(self, slots: Slots, error: Callable[[], DeviceError]) -> None:
        """Stop a suspended device's runs. If it was lost, their jobs go back to their queues."""
        is_loss = isinstance(error(), DeviceLostError)

        def evacuate(effects: Effects) -> None:
            for run in [run for run in reversed(self.runs) if run.slots is slots]:
                while run.waiting:
                    job = run.waiting[-1]
                    self.outcomes.retry_or_fail(job, error(), run, effects, retry=is_loss)
                    run.waiting.pop()
                self._stop(run, effects)
            if is_loss:
                self.outcomes.strike(slots, "it was lost", effects)
            self._expire_all(effects)

        self._change(to_the_end, evacuate)

    def start_afresh(self, slots: Slots, stuck: Collection[Run], *, trusted: bool) -> None:
        """A device has been wiped, so it has let go of the `stuck` runs, settled or not."""

        def forget(effects: Effects) -> None:
            for run in stuck:
                self._end(run, effects)
            if trusted:
                self.outcomes.acquit(slots, time.perf_counter(), effects)

        self._change(forget)

    def _withdraw(self, job: Job) -> bool:
        self._change(to_the_end, self._cancel, job)
        return job.withdrawn

    def _change(self, change: Callable[..., None], *arguments: Any) -> None:
        """Make a change under the lock, start what can start, and then apply the effects."""
        effects: Effects = []
        try:
            with self.lock:
                change(*arguments, effects)
                if self._backlog or self._resumable or self._watchers or self.workers.help_wanted:
                    self._dispatch()
            for effect in effects:
                effect()
        except BaseException:
            # Ctrl-C may have cut either short. Both can be done twice.
            with self.lock:
                self._dispatch()
            for effect in effects:
                effect()
            raise

    def _proceed(self, run: Run, worker: Worker | None = None) -> None:
        pause = run.proceed(worker)
        while pause is None and worker is not None and run.queue.jobs and self._carry_on(run):
            pause = run.proceed(worker)
        if isinstance(run.error, DeviceLostError):
            run.slots.device.device_lost(run.generation)
        self._change(self._set_aside, run, pause)

    def _carry_on(self, run: Run) -> bool:
        """Deliver a run's result, and give it the next job of its queue, if nothing is to decide.

        So it is while the job would surely get the same slot and worker. Many short requests then
        pay once for taking those.
        """
        queue, slots = run.queue, run.slots
        if queue.sole is None or run.error is not None or run.jobs[0].buffers is not None:
            return False
        with self.lock:
            has_rival = len(self._backlog) > 1 or self._resumable
            in_doubt = slots.strikes or slots.device.lost or slots.device.suspensions
            if has_rival or in_doubt or run.request.cancelled or not queue.jobs:
                return False
            (job,) = run.jobs
            outputs = self.outcomes.complete(job, run)
            queue.time_used += run.busy  # What was charged ahead now stands for the next job.
            if (turn := queue.time_used - run.charged) > self._clock:
                self._clock = turn
            run.trace = self.outcomes.trace
            run.take_on([queue.jobs.popleft()])
        try:
            job.future._succeed(outputs)
        except BaseException:  # such as a done callback's `sys.exit`
            log.exception("a future's done callback failed")
        return True

    def _resume_at(self, deadline: float, run: Run, _settled: object = None) -> None:
        # Never on the thread that settles a backend's future, which may hold the driver's locks.
        self.alarm.set(run, deadline, partial(self._proceed, run))

    # All that follows is called with the lock held.

    def _admit(self, job: Job, wait: bool) -> None:
        queue = job.queue
        if queue.closed:
            raise ClosedError(queue.closed)
        is_idle = self.workers.idle and not (self._backlog or self._resumable)
        if is_idle and job.inputs_stay and not queue.gathers and (slots := queue.free_slots(job)):
            run = Run(queue, slots, [job], self.outcomes.trace)  # There is no line to stand in.
            to_the_end(self._start, run, self.workers.choose())
            return
        if not wait and (len(queue.jobs) >= queue.capacity or not job.inputs_stay):
            for meter in queue.model.meters:
                meter.rejected += 1
            raise QueueFullError(
                f"the queue of model {queue.model.name!r} is full ({queue.capacity} requests)"
            )
        self._backlog[queue] = None
        queue.add(job)
        if self.workers.idle:
            self._dispatch()

    def _requeue(self, job: Job, effects: Effects) -> None:
        self._backlog[job.queue] = None
        job.queue.add(job)
        if job.queue.all_lost():
            self._expire(job.queue, effects)

    def _expire_all(self, effects: Effects) -> None:
        for queue in self._backlog:
            if queue.all_lost():
                self._expire(queue, effects)

    def _expire(self, queue: Queue, effects: Effects) -> None:
        """Fail the jobs of a queue that has no device left, once their grace period is over."""
        deadline = max(slots.device.lost_at for slots in queue.pool) + queue.grace_period
        if deadline > time.monotonic():
            self.alarm.set(queue, deadline, self.poll)
            return
        for job in list(queue.jobs):
            _hand_back(job, effects)
            self.outcomes.fail_stranded(job, effects)
            queue.discard(job)

    def _dispatch(self) -> None:
        workers = self.workers
        while workers.idle and (run := self._next_run()):
            to_the_end(self._start, run, workers.choose())
        if workers.help_wanted:
            workers.offer_help()
        if self._watchers:
            self._progress.notify_all()

    def _next_run(self) -> Run | None:
        for run in self._resumable:
            return run
        queues = [*self._backlog]
        if len(queues) > 1:
            queues.sort(key=_time_used)
        for queue in queues:
            if not queue.jobs:
                del self._backlog[queue]
            elif slots := queue.free_slots(head := queue.jobs[0]):
                running = (run.jobs[0] for run in self.runs if run.queue is queue)
                jobs, patience = queue.batch_for(head, running)
                if patience <= 0:
                    return Run(queue, slots, jobs, self.outcomes.trace)
                if jobs:
                    self.alarm.set(queue, time.monotonic() + patience, self.poll)
        return None

    def _start(self, run: Run, worker: Worker) -> None:
        """Give a worker a new run, or one that resumes."""
        if run.worker is not None:
            return
        queue, order = run.queue, partial(self._proceed, run, worker)
        self.workers.take(worker)
        if run.pause is None:
            for job in run.jobs if queue.jobs else ():
                queue.discard(job)
            self.runs[run] = None
            run.slots.take(run, time.perf_counter())
            # Start-time fair queuing: an idle queue joins at the present, with no credit saved.
            self._clock = max(self._clock, queue.time_used)
            run.charged = queue.last_cost
            queue.time_used = self._clock + run.charged
        else:
            self._resumable.pop(run, None)
        run.worker = worker  # No interrupt can come between this line and the next.
        worker.inbox.put(order)
        relay.workers.announce()

    def _set_aside(self, run: Run, pause: Pause | None, effects: Effects) -> None:
        """A run has come to a pause, or to its end."""
        if run.worker is not None:
            self.workers.give_back(run.worker)
            run.queue.time_used += run.busy - run.charged
            run.charged = run.busy
        run.worker, run.pause = None, pause
        if isinstance(pause, concurrent.futures.Future):
            pause.add_done_callback(partial(self._resume_at, 0.0, run))
        elif pause is None or run.request.cancelled:
            run.queue.last_cost = run.busy
            self._end(run, effects)
        elif pause is Need.WORKER:
            self._resumable[run] = None
        else:
            self._resume_at(pause, run)

    def _cancel(self, job: Job, effects: Effects) -> None:
        if job in job.queue:
            job.withdrawn = True
            _hand_back(job, effects)
            job.queue.discard(job)
            self.outcomes.count_cancelled(job, job.queue.model.meters)
        elif run := next((run for run in self.runs if job in run.waiting), None):
            job.withdrawn = True
            if len(run.waiting) == 1:
                self._stop(run, effects)
            run.waiting.remove(job)
            self.outcomes.count_cancelled(job, run.meters)

    def _stop(self, run: Run, effects: Effects) -> None:
        """Cut short a run that no job is waiting for any more."""
        run.request.cancelled = True
        effects.append(run.request.announce_cancel)
        if run.worker is not None:
            run.worker.seat.cancel()
        elif not isinstance(run.pause, concurrent.futures.Future):  # or the device may be at it
            self.alarm.clear(run)
            self._resumable.pop(run, None)
            self._end(run, effects)

    def _end(self, run: Run, effects: Effects) -> None:
        """Free the run's slot and buffers, and give its outcome to the jobs that remain."""
        if run not in self.runs:
            return
        _hand_back(run.jobs[0], effects)  # A job with buffers is never in a batch.
        run.slots.taken.discard(run)
        error, run.error = run.error, None  # Its traceback refers back to the run.
        if run.request.cancelled:
            effects.append(run.drop_work)
        elif error is None:
            self.outcomes.of_success(run, effects)
        else:
            self.outcomes.of_failure(run, error, effects)
        del self.runs[run]


def _hand_back(job: Job, effects: Effects) -> None:
    if job.buffers is not None:
        effects.append(job.buffers.finish)
