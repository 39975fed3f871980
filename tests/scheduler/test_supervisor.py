import gc
import threading

import anyio
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from tests.support.gated_backend import (
    DOUBLE,
    PATIENCE,
    GatedBackend,
    assert_answers,
    tagged,
    until,
)

pytestmark = pytest.mark.anyio


class SlowLoads:
    """A hook wrapper that keeps `calrt_configure` waiting while `proceed` is clear."""

    def __init__(self):
        self.reached, self.proceed = threading.Event(), threading.Event()

    @hookimpl(wrapper=True)
    def calrt_configure(self):
        self.reached.set()
        assert self.proceed.wait(PATIENCE)
        return (yield)


async def test_leaving_normally_finishes_accepted_work_and_ends_every_thread(gated):
    runtime, backend = gated()
    async with runtime:
        model = await runtime.load(DOUBLE)
        futures = [model.submit(tagged(tag)) for tag in range(20)]
    for tag, future in enumerate(futures):
        assert_answers(future.result(0), tag)
    assert backend.events == [("close", "gated:0")]
    assert not any(thread.is_alive() for thread in backend.threads)
    for call in (runtime.devices, runtime.device, lambda: model.submit(tagged(1))):
        with pytest.raises(calrt.ClosedError):
            call()
    with pytest.raises(calrt.ClosedError):
        await model.infer(tagged(1))
    with pytest.raises(calrt.ClosedError):
        await runtime.load(DOUBLE)


@pytest.mark.parametrize("how", ["exception", "cancellation", "cancelled close"])
async def test_teardown_hangs(gated, how):
    runtime, backend = gated()
    gate = backend.gate(0)
    futures = []

    async def application(scope):
        async with runtime:
            model = await runtime.load(DOUBLE)
            futures.extend(model.submit(tagged(tag)) for tag in range(4))
            gate.wait_reached()
            scope.cancel()
            if how == "exception":
                raise LookupError("the application's own")
            if how == "cancellation":
                await anyio.sleep_forever()

    if how == "exception":
        with pytest.raises(LookupError, match="own"), anyio.CancelScope() as scope:
            await application(scope)
    else:
        with anyio.CancelScope() as scope:
            await application(scope)
    assert all(isinstance(future.exception(0), calrt.ClosedError) for future in futures)
    assert all(future.cancelled() for future in futures)
    assert (backend.started, backend.finished) == ([0], [])


async def test_teardown_hangs_when_the_runtime_is_dropped():
    backend = GatedBackend()
    gate = backend.gate(0)
    model = await calrt.Runtime(plugins=[backend], entry_points=False).load(DOUBLE)
    futures = [model.submit(tagged(tag)) for tag in range(4)]
    del model
    gc.collect()
    gate.open()
    for tag, future in enumerate(futures):
        assert_answers(await future, tag)
    await until(lambda: backend.events == [("close", "gated:0")])
    assert not backend.misuse


async def test_unload_finishes_or_cancels_its_own_requests_and_frees_the_model(gated):
    runtime, backend = gated(slots=2)
    gates = [backend.gate(1), backend.gate(3)]
    kept, patient, hasty = [await runtime.load(DOUBLE) for _ in range(3)]
    finished, cancelled = patient.submit(tagged(1)), hasty.submit(tagged(3))
    unloading = patient.unload()
    with pytest.raises(calrt.ClosedError, match="unloaded"):
        patient.submit(tagged(2))
    await hasty.unload(cancel=True)
    assert cancelled.cancelled()
    assert not unloading.done()
    gates[0].open()
    await unloading
    await patient.unload()
    assert_answers(finished.result(0), 1)
    assert len(backend.configured["gated:0"]) == 1
    assert_answers(await kept.infer(tagged(4)), 4)
    del kept
    await until(lambda: not backend.configured["gated:0"])


@pytest.mark.parametrize("method", ["reset", "reset_configuration"])
async def test_reset_fails_the_running_request_and_the_model_configures_itself(gated, method):
    runtime, backend = gated()
    gate = backend.gate(1, stubborn=True)
    model = await runtime.load(DOUBLE)
    running, queued = model.submit(tagged(1)), model.submit(tagged(2))
    gate.wait_reached()
    resetting = getattr(runtime.device(), method)()
    with pytest.raises(calrt.DeviceError, match="gated:0 was reset"):
        await running
    assert not resetting.done()
    gate.open()
    await resetting
    assert_answers(await queued, 2)
    assert backend.configurations == 2
    assert backend.events == [("reset", "gated:0")] * (method == "reset")


async def test_loop_blocked():
    """Neither the loop nor the only worker waits for a load, or the loop for a request."""
    backend, loads = GatedBackend(), SlowLoads()
    gate = backend.gate(2)
    async with calrt.Runtime(threads=1, plugins=[backend, loads], entry_points=False) as runtime:
        loads.proceed.set()
        model = await runtime.load(DOUBLE)
        loads.reached.clear()
        loads.proceed.clear()
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.load, DOUBLE)
            await until(loads.reached.is_set)
            assert_answers(await model.infer(tagged(1)), 1)
            loads.proceed.set()
            group.start_soon(model.infer, tagged(2))
            await until(gate.reached.is_set)
            gate.open()
    assert backend.finished == [1, 2]


async def test_cancelled_load_leaves_nothing_on_the_device():
    backend, loads = GatedBackend(), SlowLoads()
    async with calrt.Runtime(plugins=[backend, loads], entry_points=False) as runtime:
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.load, DOUBLE)
            await until(loads.reached.is_set)
            group.cancel_scope.cancel()
        loads.proceed.set()
        await until(lambda: backend.configurations and not backend.configured["gated:0"])


async def test_close_during_a_load_fails_it_and_frees_what_it_took():
    backend, loads = GatedBackend(), SlowLoads()
    runtime = calrt.Runtime(plugins=[backend, loads], entry_points=False)

    async def load():
        with pytest.raises(calrt.ClosedError):
            await runtime.load(DOUBLE)
        loads.proceed.set()

    async with anyio.create_task_group() as group:
        group.start_soon(load)
        await until(loads.reached.is_set)
        await runtime.aclose()
    assert (backend.configurations, backend.misuse) == (1, [])


async def test_a_released_device_finishes_its_work_and_leaves_the_rest_alone(gated):
    runtime, backend = gated(count=2)
    gate = backend.gate(1)
    pooled, alone = await runtime.load(DOUBLE, device="gated"), await runtime.load(DOUBLE)
    accepted = [alone.submit(tagged(tag)) for tag in (1, 2)]
    device = runtime.device("gated:0")
    releasing = device.release()
    assert device.release() is releasing
    assert (await pooled.infer(tagged(3))).device == "gated:1"
    assert (pooled.devices, alone.closed, releasing.done()) == (("gated:1",), True, False)
    for call in (device.reset, lambda: alone.submit(tagged(4)), lambda: runtime.load_sync(DOUBLE)):
        with pytest.raises(calrt.ClosedError, match="gated:0 has been released"):
            call()
    gate.open()
    await releasing
    for tag, future in enumerate(accepted, 1):
        assert_answers(future.result(0), tag)
    assert (backend.events, backend.configured["gated:0"]) == ([("close", "gated:0")], set())
    assert list(runtime.stats().health) == ["gated:1"]

    assert (await (await runtime.load(DOUBLE)).infer(tagged(5))).device == "gated:0"
    assert runtime.device("gated:0") is not device
    await device.release()  # which must not touch its successor
    await runtime.device("gated:1").release()
    assert pooled.closed and backend.events[1:] == [("close", "gated:1")]
