"""A loaded model."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from calrt_async.core.arguments import finite_number, whole_number
from calrt_async.devices.input_checks import InputChecker
from calrt_async.devices.request import snapshot
from calrt_async.errors import InputError
from calrt_async.scheduler.future import Future, result_or_cancel
from calrt_async.scheduler.loops import HANDOVER_TIME, INLINE_TIME_PER_TURN, running_loop
from calrt_async.scheduler.model_queues import ModelQueues
from calrt_async.scheduler.queues import Job
from calrt_async.scheduler.streams import map_in_order
from calrt_async.scheduler.supervisor import Supervisor, when_dropped

if TYPE_CHECKING:
    from calrt_async.api.model_info import ModelInfo
    from calrt_async.api.session import Session
    from calrt_async.core.tensors import TensorInfo
    from calrt_async.devices.buffers.buffer import InputBuffer, OutputBuffer
    from calrt_async.devices.deployment import Deployment
    from calrt_async.devices.placement import Placement
    from calrt_async.scheduler.outputs import Outputs
    from calrt_async.scheduler.stats import Stats
    from calrt_async.scheduler.steps import Stepper


class Model:
    """A model on one device, or on a pool of them. `Runtime.load` makes it.

    Inputs are a mapping by name, or one array if the model has one input. Any thread and any
    event loop may use a model. It stays loaded until `unload`, until its runtime closes, or until
    nothing refers to it any more.
    """

    def __init__(self, runtime: object, supervisor: Supervisor, queues: ModelQueues) -> None:
        self._runtime = runtime  # A runtime closes when it is dropped, so its models hold it.
        self._supervisor = supervisor
        self._dispatcher = supervisor.dispatcher
        self._queues = queues
        self._queue = queues.main
        self._source = self._deployments[0].source
        self._check = InputChecker(self.inputs, self._source.overridable).check
        self._first_placement = next(
            x.placement for x in self._deployments if x.placement is not None
        )
        self._last_compute = 0.0
        self._steppers: dict[Hashable, Stepper] = {}
        when_dropped(self, partial(supervisor.unload, queues))

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._source.graph.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._source.graph.outputs

    @property
    def devices(self) -> tuple[str, ...]:
        """The names of the devices that it was loaded on."""
        return tuple(each.device.name for each in self._deployments)

    @cached_property
    def info(self) -> ModelInfo:
        """Where the model came from, and how much memory it needs."""
        from calrt_async.api.model_info import describe_model

        usable = [
            each
            for each in self._deployments
            if each.placement is not None and not each.device.lost
        ]
        return describe_model(self._source, (usable or self._deployments)[0].activation_bytes)

    @property
    def placement(self) -> Placement:
        """Where each node runs and why, on the first of its devices."""
        known = (each.placement for each in self._deployments if each.placement is not None)
        return next(known, self._first_placement)

    @property
    def closed(self) -> bool:
        return self._queue.closed is not None

    @property
    def ready(self) -> bool:
        """Whether it is loaded, and has a device that is not lost."""
        return not self.closed and not self._queue.all_lost()

    @property
    def queue_full(self) -> bool:
        """Whether `submit` would raise `QueueFullError` now."""
        return len(self._queue.jobs) >= self._queue.capacity

    async def infer(self, inputs: Any, *, priority: float = 0) -> Outputs:
        """Run one request, waiting for room if the queue is full. Higher priorities go first.

        Cancelling the call cancels the request: a queued one never runs, and a running one stops
        at its next step. The inputs are copied once the request has room.
        """
        values = self._check(inputs)
        if type(priority) is not int:
            priority = finite_number("priority", priority)
        loop = running_loop()
        outputs = None
        if loop.inline_time < INLINE_TIME_PER_TURN:
            outputs = self._dispatcher.run_brief(self._queue, values)
        if outputs is None:
            return await self._dispatcher.submit(Job(self._queue, values, priority), wait=True)
        # The lesser of the last two times, since one alone may show only that we were preempted.
        before, self._last_compute = self._last_compute, outputs._compute
        if before <= HANDOVER_TIME:
            await loop.checkpoint()
            return outputs
        excess = max(min(before, outputs._compute) - HANDOVER_TIME, 0.0)
        loop.inline_time += excess
        try:
            await loop.checkpoint()
        finally:
            loop.inline_time -= excess
        return outputs

    def infer_sync(
        self, inputs: Any, *, priority: float = 0, timeout: float | None = None
    ) -> Outputs:
        """Like `infer`, but blocking. A timeout (`TimeoutError`) or Ctrl-C cancels the request."""
        values = self._check(inputs)
        if type(priority) is not int:
            priority = finite_number("priority", priority)
        outputs = self._dispatcher.run_brief(self._queue, values)
        if outputs is not None:
            return outputs
        return self._dispatcher.run_blocking(Job(self._queue, values, priority), timeout)

    def submit(self, inputs: Any, *, priority: float = 0) -> Future[Outputs]:
        """Queue one request and return at once, or raise `QueueFullError`.

        The inputs are checked and copied before this returns.
        """
        values = self._check(inputs)
        if type(priority) is not int:
            priority = finite_number("priority", priority)
        return self._dispatcher.submit(Job(self._queue, values, priority), wait=False)

    def map(
        self,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        concurrency: int | None = None,
        priority: float = 0,
    ) -> AsyncGenerator[Outputs, None]:
        """Run a request for each item, and yield the results in order.

        At most `concurrency` items are taken ahead; by default, enough to keep the devices busy.
        An error comes out in its item's turn. That, or leaving early, cancels the rest.
        """
        self._dispatcher.check_open(self._queue)
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable | AsyncIterable):
            raise InputError(f"map takes an iterable of requests, not {type(inputs).__name__}")
        if concurrency is None:
            concurrency = self._ample_concurrency
        start = partial(self._submit_item, finite_number("priority", priority))
        return map_in_order(start, inputs, whole_number("concurrency", concurrency))

    def session(self, state: Mapping[str, str] | None = None) -> Session:
        """Start a run of requests that carries state from each to the next.

        `state` maps an input to the output that feeds it. By default, `past_key_values.*` pairs
        with `present.*`. The state starts as zeros, with a batch of one and an empty cache.
        """
        from calrt_async.api.session import Session

        return Session(self, self._stepper(state))

    def input_buffer(
        self, shapes: Mapping[str, Sequence[int]] | None = None, *, device: str | None = None
    ) -> InputBuffer:
        """Reserve device memory for the inputs. `shapes` fixes those with dynamic dimensions.

        `device` picks a member of a pool; the default is the first.
        """
        from calrt_async.devices.buffers.buffer import InputBuffer

        self._dispatcher.check_open(self._queue)
        for deployment in self._deployments:
            if device is None or deployment.device.name.lower() == str(device).strip().lower():
                return InputBuffer(deployment, shapes)
        raise InputError(f"model {self.name!r} is on {', '.join(self.devices)}, not on {device!r}")

    def output_buffer(
        self, inputs: InputBuffer, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> OutputBuffer:
        """Reserve memory for the outputs that `inputs` lead to, on the same device."""
        from calrt_async.devices.buffers.buffer import OutputBuffer

        self._dispatcher.check_open(self._queue)
        return OutputBuffer(inputs, shapes)

    def submit_buffers(
        self, inputs: InputBuffer, outputs: OutputBuffer, *, priority: float = 0
    ) -> Future[Outputs]:
        """Like `submit`, from one buffer into another. The result has only device and timing."""
        return self._submit_buffers(inputs, outputs, priority, wait=False)

    async def infer_buffers(
        self, inputs: InputBuffer, outputs: OutputBuffer, *, priority: float = 0
    ) -> Outputs:
        """Like `infer`, from one buffer into another. The result has only device and timing."""
        return await self._submit_buffers(inputs, outputs, priority, wait=True)

    def infer_buffers_sync(
        self,
        inputs: InputBuffer,
        outputs: OutputBuffer,
        *,
        priority: float = 0,
        timeout: float | None = None,
    ) -> Outputs:
        """Like `infer_buffers`, but blocking."""
        return result_or_cancel(self._submit_buffers(inputs, outputs, priority, wait=True), timeout)

    def stats(self) -> Stats:
        return self._supervisor.stats(self._queues)

    def unload(self, *, cancel: bool = False) -> Future[None]:
        """Refuse new requests now, finish or `cancel` the accepted ones, and free the memory.

        Await the future, or call its `result`, to wait until the memory is free.
        """
        return self._supervisor.unload(self._queues, cancel=cancel)

    def __repr__(self) -> str:
        return f"<Model {self.name!r} on {', '.join(self.devices)}{' (closed)' * self.closed}>"

    @property
    def _deployments(self) -> list[Deployment]:
        return list(self._queue.pool.values())

    @property
    def _slots(self) -> int:
        return sum(slots.count for slots in self._queue.pool)

    @property
    def _ample_concurrency(self) -> int:
        """So many requests under way keep its devices busy."""
        return 2 * self._slots * (self._queue.batching.max_rows if self._queue.batching else 1)

    def _stepper(self, state: Mapping[str, str] | None) -> Stepper:
        from calrt_async.scheduler.steps import Stepper

        self._dispatcher.check_open(self._queue)
        if state is not None and not (isinstance(state, Mapping) and state):
            raise InputError(f"the state must map inputs to outputs, not be {state!r}")
        if state and not all(isinstance(name, str) for pair in state.items() for name in pair):
            raise InputError(f"the state must map names to names, not be {state!r}")
        key = None if state is None else frozenset(state.items())
        if key not in self._steppers:
            stepper = Stepper(self._dispatcher, self._queues, self._source.graph, state)
            self._steppers.setdefault(key, stepper)
        return self._steppers[key]

    def _start(self, inputs: Any) -> Outputs | Future[Outputs]:
        """`infer_sync` up to its wait, for a caller who lets other threads cancel the request."""
        values = self._check(inputs)
        outputs = self._dispatcher.run_brief(self._queue, values)
        return self._submit_copy(values, 0) if outputs is None else outputs

    def _submit_item(self, priority: float, inputs: Any) -> Future[Outputs]:
        return self._submit_copy(self._check(inputs), priority)

    def _submit_copy(self, values: list[Any], priority: float) -> Future[Outputs]:
        # Copied even if the queue is full: a caller may well fill the same array again.
        job = Job(self._queue, snapshot(values), priority)
        job.inputs_stay = True
        return self._dispatcher.submit(job, wait=True)

    def _submit_buffers(
        self, inputs: InputBuffer, outputs: OutputBuffer, priority: float, *, wait: bool
    ) -> Future[Outputs]:
        from calrt_async.api.buffer_requests import submit_buffers

        priority = finite_number("priority", priority)
        return submit_buffers(self._dispatcher, self._queues, inputs, outputs, priority, wait=wait)
