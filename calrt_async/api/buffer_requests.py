"""Submitting a request between two buffers, whether they are on a device or on the host."""

from functools import partial

from calrt_async.devices.buffers import staging
from calrt_async.devices.buffers.buffer import BufferJob, InputBuffer, OutputBuffer
from calrt_async.devices.buffers.host import OnHost
from calrt_async.devices.input_checks import InputChecker
from calrt_async.errors import InputError
from calrt_async.scheduler.dispatcher import Dispatcher
from calrt_async.scheduler.future import Future
from calrt_async.scheduler.model_queues import ModelQueues
from calrt_async.scheduler.outputs import Outputs
from calrt_async.scheduler.queues import Job


def submit_buffers(
    dispatcher: Dispatcher,
    model: ModelQueues,
    inputs: InputBuffer,
    outputs: OutputBuffer,
    priority: float,
    *,
    wait: bool,
) -> Future[Outputs]:
    dispatcher.check_open(model.main)
    landed: Future[None] = Future()
    buffers = BufferJob(inputs, outputs, partial(landed._succeed, None))
    job = None
    try:
        buffers.claim()
        on_host = isinstance(buffers.home, OnHost)
        job = (_host_job if on_host else _pinned_job)(model, buffers, priority)
        job.inputs_stay = True
        future = dispatcher.submit(job, wait=wait)
        if on_host:
            future = _stored_in(buffers, future)
    except BaseException:
        if job is None or job.buffers is None or not job.withdrawn:  # or the dispatcher will
            buffers.finish()
        raise
    outputs._last_request = landed, future
    return future


def _pinned_job(model: ModelQueues, buffers: BufferJob, priority: float) -> Job:
    queue = next((queue for home, queue in model.pinned.items() if home is buffers.home), None)
    if queue is None:
        raise InputError(f"the buffers belong to another model than {model.name!r}")
    job = Job(queue, buffers.inputs, priority)
    job.buffers, job.generation = buffers, buffers.home.device.generation
    return job


def _host_job(model: ModelQueues, buffers: BufferJob, priority: float) -> Job:
    """An ordinary job, which may be batched and go to any member of a pool."""
    made_for, graph = buffers.home.source.graph, next(iter(model.main.pool.values())).source.graph
    if [y.name for y in made_for.outputs] != [y.name for y in graph.outputs]:
        raise InputError(
            f"the buffers were made for a model with other outputs than {model.name!r}"
        )
    arrays = staging.fetch(buffers.home.device, buffers.inputs)
    feed = {info.name: x for info, x in zip(made_for.inputs, arrays, strict=True)}
    return Job(model.main, InputChecker(graph.inputs).check(feed), priority)


def _stored_in(buffers: BufferJob, request: Future[Outputs]) -> Future[Outputs]:
    stored: Future[Outputs] = Future(request.cancel)

    def store() -> None:
        try:
            try:
                outputs = request.result()
                staging.store(buffers.home.device, outputs, buffers.outputs)
            finally:
                buffers.finish()
        except Exception as error:
            stored._fail(error, cancelled=request.cancelled())
        else:
            outputs._values = {}
            stored._succeed(outputs)

    if not request._listen(store, store):
        store()
    return stored
