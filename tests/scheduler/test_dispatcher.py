import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from tests.support.gated_backend import DOUBLE, assert_answers, tagged, until

pytestmark = pytest.mark.anyio


async def test_cancel_does_not_stop_work(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE)
    async with anyio.create_task_group() as group:
        group.start_soon(model.infer, tagged(1))
        await until(gate.reached.is_set)
        group.start_soon(model.infer, tagged(2))
        await until(lambda: model.stats().queued)
        group.cancel_scope.cancel()
    assert_answers(await model.infer(tagged(3)), 3)
    assert (backend.started, backend.finished) == ([1, 3], [3])
    assert model.stats().cancelled == 2


async def test_waiter_is_released_at_once_but_the_slot_only_when_the_worker_lets_go(gated):
    runtime, backend = gated()
    gate = backend.gate(1, stubborn=True)
    model = await runtime.load(DOUBLE)
    running = model.submit(tagged(1))
    gate.wait_reached()
    with anyio.move_on_after(0.001):
        await running
    following = model.submit(tagged(2))
    assert running.cancelled()
    assert model.stats().queued == 1
    gate.open()
    assert_answers(await following, 2)


async def test_input_freed_or_changed_in_flight(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE)
    running, queued, awaited, results = tagged(1), tagged(2), tagged(3), []
    futures = [model.submit(running), model.submit({"x": queued})]

    async def infer():
        results.append(await model.infer(awaited))

    async with anyio.create_task_group() as group:
        group.start_soon(infer)
        await until(lambda: model.stats().queued == 2)
        running[:] = queued[:] = awaited[:] = 0
        del running, queued
        gate.open()
    for tag, result in enumerate([await futures[0], await futures[1], *results], 1):
        assert_answers(result, tag)


@pytest.mark.parametrize("timeout", [None, 60])
async def test_a_blocking_call_copies_its_inputs_only_if_it_may_return_early(timeout):
    x, shared = tagged(1), []

    class Onlooker:
        @hookimpl(wrapper=True)
        def calrt_infer(self, request):
            shared.append(np.shares_memory(request.inputs[0], x))
            return (yield)

    with calrt.Runtime(plugins=[Onlooker()]) as runtime:
        assert_answers(runtime.load_sync(DOUBLE).infer_sync(x, timeout=timeout), 1)
    assert shared == [timeout is None]


async def test_full_queue_makes_infer_wait_and_submit_raise(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE, queue_size=2)
    futures = [model.submit(tagged(tag)) for tag in (1, 2, 3)]
    assert model.queue_full
    with pytest.raises(calrt.QueueFullError, match="2 requests"):
        model.submit(tagged(4))
    futures.pop().cancel()
    model.submit(tagged(5))
    async with anyio.create_task_group() as group:
        group.start_soon(model.infer, tagged(6))
        await until(lambda: model.stats().waiting == 1)
        with anyio.move_on_after(0.001):
            await model.infer(tagged(7))
        stats = model.stats()
        assert (stats.running, stats.queued, stats.waiting, stats.rejected) == (1, 2, 1, 1)
        gate.open()
    assert backend.started == [1, 2, 5, 6]


async def test_higher_priority_goes_first_and_equals_keep_their_order(gated):
    runtime, backend = gated()
    gate = backend.gate(0)
    model = await runtime.load(DOUBLE)
    futures = [model.submit(tagged(t), priority=p) for t, p in enumerate([0, 0, 5, -1, 5, 0.5])]
    with pytest.raises(calrt.InputError, match="priority"):
        model.submit(tagged(9), priority=float("nan"))
    gate.open()
    for future in futures:
        await future
    assert backend.started == [0, 2, 4, 5, 1, 3]


async def test_busy_model_cannot_starve_another(gated):
    runtime, backend = gated(threads=1)
    gate = backend.gate(0)
    busy, quiet = await runtime.load(DOUBLE), await runtime.load(DOUBLE)
    flood = [busy.submit(tagged(tag), priority=9) for tag in range(50)]
    lone = quiet.submit(tagged(99))
    gate.open()
    await flood[-1]
    await lone
    assert backend.started.index(99) == 1


async def test_a_model_that_had_the_worker_to_itself_owes_nothing_to_a_newcomer(gated):
    runtime, backend = gated(threads=1)
    first, last = backend.gate(0), backend.gate(9)
    early, late = await runtime.load(DOUBLE), await runtime.load(DOUBLE)
    backend.actions[1] = lambda _: time.sleep(0.5)
    backend.actions[20] = lambda _: time.sleep(0.025)
    futures = [early.submit(tagged(tag)) for tag in (0, 1, 2, 9, 10)]
    first.open()
    last.wait_reached()
    futures += [late.submit(tagged(20)) for _ in range(12)]
    last.open()
    for future in futures:
        await future
    assert backend.started[:5] == [0, 1, 2, 9, 20]
    assert backend.started[-1] == 20


async def test_a_request_that_follows_another_on_its_worker_is_one_of_its_own(gated):
    runtime, backend = gated(threads=1)
    first, second = backend.gate(1), backend.gate(3)
    backend.actions[1] = lambda request: setattr(request, "modelled_time", 7.0)
    model = await runtime.load(DOUBLE)
    futures = [model.submit(tagged(tag)) for tag in (1, 2, 3, 4)]
    first.open()
    second.wait_reached()
    assert [future.result(0).timing.modelled for future in futures[:2]] == [7.0, None]
    stats = model.stats()
    assert (stats.completed, stats.running, stats.queued) == (2, 1, 1)
    assert futures[2].cancel()
    assert_answers(await futures[3], 4)
    assert backend.finished == [1, 2, 4]


@pytest.mark.parametrize("brief", [False, True])
async def test_plugin_that_raises_fails_only_that_request(gated, brief):
    runtime, backend = gated(brief=brief)
    backend.fail(1, ValueError("no such register"))
    backend.fail(2, SystemExit(1))
    model = await runtime.load(DOUBLE)
    with pytest.raises(calrt.DeviceError, match=r"gated:0.*ValueError: no such register"):
        await model.infer(tagged(1))
    with pytest.raises(calrt.DeviceError, match="SystemExit"):
        await model.infer(tagged(2))
    assert_answers(await model.infer(tagged(3)), 3)
    assert backend.started == ([1, 1, 2, 2, 3] if brief else [1, 2, 3])
    assert (model.stats().failed, model.stats().completed) == (2, 1)


async def test_brief_requests_run_inline_yet_let_other_tasks_run(gated):
    runtime, backend = gated(brief=True)
    model = await runtime.load(DOUBLE)

    async def caller(tag):
        for _ in range(10):
            await model.infer(tagged(tag))

    async with anyio.create_task_group() as group:
        group.start_soon(caller, 1)
        group.start_soon(caller, 2)
    assert set(backend.started[:4]) == {1, 2}
    assert backend.threads[0] is threading.current_thread()


async def test_brief_requests_are_counted_also_after_their_model_has_gone(gated):
    runtime, _ = gated(brief=True)
    model = await runtime.load(DOUBLE)
    model.infer_sync(tagged(1))
    assert runtime.device("gated").stats().completed == 1
    for _ in range(300):
        model.infer_sync(tagged(1))
    await model.unload()
    assert (runtime.stats().completed, model.stats().completed) == (301, 301)


async def test_a_backend_that_keeps_refusing_brief_requests_is_seldom_asked(gated):
    runtime, backend = gated(brief=False)
    model = await runtime.load(DOUBLE)
    for _ in range(200):
        await model.infer(tagged(1))
    assert 2 < backend.brief_calls < 25
    backend.brief = True
    for _ in range(40):
        await model.infer(tagged(1))
    assert backend.threads[-5:] == [threading.current_thread()] * 5


async def test_crowd_of_brief_requests_spills_over_to_the_workers(gated):
    runtime, backend = gated(brief=True)
    backend.actions[1] = lambda _: time.sleep(0.0005)
    model = await runtime.load(DOUBLE)
    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(model.infer, tagged(1))
    assert 1 <= backend.threads.count(threading.current_thread()) <= 6


async def test_unload_waits_for_a_brief_request_on_another_thread(gated):
    runtime, backend = gated(brief=True)
    gate = backend.gate(1, stubborn=True)
    model = await runtime.load(DOUBLE)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.infer_sync, tagged(1))
        gate.wait_reached()
        assert_answers(await model.infer(tagged(2)), 2)  # by way of a worker
        unloading = model.unload()
        with pytest.raises(TimeoutError):
            unloading.result(0.05)
        gate.open()
        assert_answers(running.result(), 1)
    await unloading


async def test_held_result_keeps_its_slot_but_no_thread(gated):
    runtime, backend = gated(threads=1, count=2)
    backend.actions[1] = lambda request: setattr(request, "not_before", soon + 3600)
    backend.actions[3] = lambda request: setattr(request, "not_before", soon)
    stalled = await runtime.load(DOUBLE, device="gated:0")
    other = await runtime.load(DOUBLE, device="gated:1")
    soon = time.monotonic() + 0.05
    held, behind = stalled.submit(tagged(1)), stalled.submit(tagged(2))
    await until(lambda: backend.finished)
    assert_answers(await other.infer(tagged(3)), 3)
    assert time.monotonic() >= soon
    assert backend.started == [1, 3]
    held.cancel()
    assert_answers(await behind, 2)


async def test_pool_sends_each_request_to_the_least_loaded_device(gated):
    runtime, backend = gated(threads=4, count=2, slots=2)
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE, device="GATED")
    slow = model.submit(tagged(1))
    devices = {(await model.infer(tagged(2))).device for _ in range(4)}
    gate.open()
    assert ((await slow).device, devices) == ("gated:0", {"gated:1"})


async def test_device_loss_moves_requests_to_the_rest_of_the_pool(gated):
    runtime, backend = gated(count=2)
    gates = [backend.gate(1), backend.gate(2)]
    model = await runtime.load(DOUBLE, device="gated")
    futures = [model.submit(tagged(tag)) for tag in (1, 2, 3)]
    for gate in gates:
        gate.wait_reached()
    backend.hosts["gated:0"].device_lost()
    gates[1].open()
    for tag, future in enumerate(futures, 1):
        assert_answers(await future, tag)
        assert future.result().device == "gated:1"
    assert backend.started[2:] == [1, 3]


async def test_returning_device_takes_up_the_queue(gated):
    runtime, backend = gated(count=2)
    backend.gate(1)
    model = await runtime.load(DOUBLE, device="gated")
    backend.hosts["gated:0"].device_lost()
    await runtime.device("gated:0").reset_configuration()
    stuck, queued = model.submit(tagged(1)), model.submit(tagged(2))
    backend.hosts["gated:0"].device_returned()
    assert (await queued).device == "gated:0"
    assert not stuck.done()


async def test_device_loss_kills_the_process(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE)
    futures = [model.submit(tagged(tag)) for tag in (1, 2, 3)]
    gate.wait_reached()
    backend.hosts["gated:0"].device_lost()
    for future in [*futures, model.submit(tagged(4))]:
        with pytest.raises(calrt.DeviceLostError, match="gated:0"):
            await future
    assert not model.ready
    backend.hosts["gated:0"].device_returned()
    assert_answers(await model.infer(tagged(5)), 5)
    assert backend.configurations == 2


async def test_loss_that_a_backend_only_raises_fails_over_until_a_reset(gated):
    runtime, backend = gated(count=2)

    def die_once(request):
        del backend.actions[1]
        raise calrt.DeviceLostError("fell off the bus")

    backend.actions[1] = die_once
    model = await runtime.load(DOUBLE, device="gated")
    assert (await model.infer(tagged(1))).device == "gated:1"
    assert runtime.device("gated:0").lost
    await runtime.device("gated:0").reset()
    assert {(await model.infer(tagged(2))).device for _ in range(2)} == {"gated:0", "gated:1"}


async def test_request_that_brings_every_device_down_ends_in_an_error(gated):
    runtime, backend = gated(threads=1, count=2)

    def glitch(request):
        for host in backend.hosts.values():
            host.device_lost()
            host.device_returned()

    backend.actions[1] = glitch
    model = await runtime.load(DOUBLE, device="gated")
    with pytest.raises(calrt.DeviceLostError):
        await model.infer(tagged(1))
    assert_answers(await model.infer(tagged(2)), 2)
