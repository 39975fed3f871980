import asyncio
import concurrent.futures
import contextlib
import contextvars
import pickle
import sys
import threading

import anyio
import pytest
import trio

import calrt_async as calrt
from tests.support.gated_backend import DOUBLE, PATIENCE, assert_answers, tagged, until


@pytest.mark.anyio
async def test_future_can_be_awaited_any_number_of_times(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE)
    future, results = model.submit(tagged(1)), []

    async def wait():
        results.append(await future)

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        assert not future.done()
        gate.open()
    assert all(result is future.result() for result in [*results, await future])
    assert_answers(results[0], 1)
    assert not future.cancel()
    assert backend.started == [1]


@pytest.mark.anyio
async def test_only_the_last_waiter_to_leave_cancels(gated):
    runtime, backend = gated()
    backend.gate(1)
    model = await runtime.load(DOUBLE)
    future = model.submit(tagged(1))

    async def wait():
        await future

    async with anyio.create_task_group() as group:
        group.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        with anyio.move_on_after(0.001):
            await future
        assert not future.done()
        group.cancel_scope.cancel()
    assert future.cancelled()


@pytest.mark.anyio
@pytest.mark.parametrize(
    "kind", [calrt.CalrtError, asyncio.CancelledError, concurrent.futures.CancelledError]
)
async def test_cancelled_future_raises_what_each_world_expects(gated, kind):
    runtime, backend = gated()
    backend.gate(1)
    model = await runtime.load(DOUBLE)
    future = model.submit(tagged(1))
    assert future.cancel()
    with pytest.raises(kind):
        await future
    with pytest.raises(kind):
        future.result()


@pytest.mark.anyio
async def test_callbacks_added_in_a_loop_run_on_it_once(gated, caplog):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = await runtime.load(DOUBLE)
    future, calls, removed = model.submit(tagged(1)), [], []
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(removed.append)
    future.add_done_callback(lambda done: calls.append((done, threading.current_thread())))
    assert future.remove_done_callback(removed.append) == 1
    gate.open()
    await future
    await until(lambda: calls)
    assert calls == [(future, threading.current_thread())]
    assert not removed
    assert "ZeroDivisionError" in caplog.text
    future.add_done_callback(removed.append)
    assert removed == [future]


@pytest.mark.asyncio
async def test_futures_work_with_asyncio_s_own_functions(gated):
    runtime, backend = gated()
    model = await runtime.load(DOUBLE)
    results = await asyncio.gather(*(model.submit(tagged(tag)) for tag in range(20)))
    for tag, result in enumerate(results):
        assert_answers(result, tag)
    done, pending = await asyncio.wait([model.submit(tagged(tag)) for tag in range(3)])
    assert (len(done), pending) == (3, set())
    backend.gate(99)
    stuck = model.submit(tagged(99))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(stuck, 0.001)
    assert stuck.cancelled()


def test_result_timeout_leaves_the_request_but_infer_sync_timeout_cancels_it(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = runtime.load_sync(DOUBLE)
    future = model.submit(tagged(1))
    with pytest.raises(TimeoutError):
        future.result(0.001)
    with pytest.raises(TimeoutError):
        model.infer_sync(tagged(2), timeout=0.001)
    gate.open()
    assert future.exception(PATIENCE) is None
    assert_answers(model.infer_sync(tagged(3)), 3)
    assert backend.started == [1, 3]


@pytest.mark.parametrize("brief", [False, True])
def test_one_runtime_serves_several_loops_and_threads_at_once(gated, brief):
    runtime, _ = gated(slots=None, brief=brief)
    model = runtime.load_sync(DOUBLE)

    async def caller(base):
        for tag in range(base, base + 100):
            assert_answers(await model.infer(tagged(tag)), tag)

    def blocking(base):
        for tag in range(base, base + 100):
            assert_answers(model.infer_sync(tagged(tag)), tag)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        callers = [
            pool.submit(asyncio.run, caller(0)),
            pool.submit(asyncio.run, caller(100)),
            pool.submit(trio.run, caller, 200),
            pool.submit(blocking, 300),
        ]
        for each in callers:
            each.result()
    assert runtime.stats().completed == 400


def test_future_outlives_the_loop_that_waited_for_it(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    model = runtime.load_sync(DOUBLE)
    future = model.submit(tagged(1))

    async def listen():
        future.add_done_callback(lambda _: None)

    asyncio.run(listen())
    gate.open()
    copy = pickle.loads(pickle.dumps(future.result(PATIENCE)))
    assert_answers(copy, 1)
    assert (copy.device, copy.timing) == ("gated:0", future.result().timing)
    assert_answers(model.infer_sync(tagged(2)), 2)


@pytest.mark.asyncio
@pytest.mark.parametrize("how", ["wait_for", "gather", "ensure_future"])
@pytest.mark.parametrize("shared", [False, True], ids=["alone", "with another waiter"])
async def test_a_task_that_is_cancelled_before_it_starts_counts_as_a_waiter_that_left(
    gated, how, shared
):
    runtime, backend = gated()
    gate = backend.gate(1)
    future = (await runtime.load(DOUBLE)).submit(tagged(1))
    other = asyncio.ensure_future(future) if shared else None
    if how == "wait_for":
        waiting = asyncio.wait_for(future, 0)
    else:
        (waiting := getattr(asyncio, how)(future)).cancel()
    with pytest.raises((TimeoutError, asyncio.CancelledError)):
        await waiting
    assert future.cancelled() != shared
    gate.open()
    if shared:
        assert_answers(await other, 1)


@pytest.mark.asyncio
async def test_asyncios_other_functions_leave_a_request_running(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    future = (await runtime.load(DOUBLE)).submit(tagged(1))
    assert not asyncio.isfuture(future)
    assert (await asyncio.wait([future], timeout=0))[1] == {future}
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.shield(future), 0)
    gate.open()
    assert_answers(await future, 1)
    assert_answers(await asyncio.wait_for(future, 0), 1)
    assert_answers(await asyncio.wait_for(future, 5), 1)
    assert_answers((await asyncio.gather(future))[0], 1)


@pytest.mark.asyncio
async def test_a_waiting_task_keeps_its_context_and_learns_why_it_was_cancelled(gated):
    runtime, backend = gated()
    gates, variable = [backend.gate(1), backend.gate(2)], contextvars.ContextVar("user")
    model = await runtime.load(DOUBLE)

    async def caller():
        variable.set("mine")
        await model.submit(tagged(1))
        try:
            await model.submit(tagged(2))
        except asyncio.CancelledError as error:
            return variable.get(), error.args

    task = asyncio.create_task(caller())
    await until(gates[0].reached.is_set)
    gates[0].open()
    await until(gates[1].reached.is_set)
    task.cancel("enough")
    assert await task == ("mine", ("enough",))


def test_a_task_that_exits_leaves_the_others_to_resume(gated):
    runtime, backend = gated()
    gate = backend.gate(1)
    future = runtime.load_sync(DOUBLE).submit(tagged(1))

    async def wait(then):
        await future
        return then()

    async def open_gate():
        gate.open()
        future.result(PATIENCE)
        runtime.close()  # By now the worker has posted both wake-ups.

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        exiting, other = loop.create_task(wait(sys.exit)), loop.create_task(wait(lambda: "resumed"))
        with pytest.raises(SystemExit):
            loop.run_until_complete(asyncio.gather(loop.create_task(open_gate()), other))
        assert isinstance(exiting.exception(), SystemExit)
        assert loop.run_until_complete(asyncio.wait_for(other, PATIENCE)) == "resumed"


@pytest.mark.asyncio
async def test_gather_reports_a_closed_runtime_as_such(gated):
    runtime, backend = gated()
    backend.gate(1)
    results = asyncio.gather((await runtime.load(DOUBLE)).submit(tagged(1)), return_exceptions=True)
    await runtime.aclose(cancel=True)
    assert isinstance((await results)[0], calrt.ClosedError)


@pytest.mark.anyio
async def test_done_callbacks_keep_their_context_variables(gated):
    runtime, backend = gated()
    gate, variable, seen = backend.gate(1), contextvars.ContextVar("user", default="lost"), []
    future = (await runtime.load(DOUBLE)).submit(tagged(1))

    def listen(user):
        variable.set(user)
        future.add_done_callback(lambda _: seen.append(variable.get()))

    listen("on the loop")
    await anyio.to_thread.run_sync(listen, "on a thread")
    variable.set("changed since")
    gate.open()
    await until(lambda: len(seen) == 2)
    assert sorted(seen) == ["on a thread", "on the loop"]


@pytest.mark.anyio
async def test_awaiting_a_cancelled_future_in_a_task_group(gated, anyio_backend_name):
    """As docs/async.md warns: under asyncio the group is cancelled, and nothing is raised."""
    runtime, backend = gated()
    backend.gate(1)
    future, outcomes = (await runtime.load(DOUBLE)).submit(tagged(1)), []
    future.cancel()

    async def wait():
        await future

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(wait)
            await anyio.sleep_forever()
        outcomes.append("cancelled")
    except* calrt.CancelledError:
        outcomes.append("raised")
    assert outcomes == ["raised" if anyio_backend_name == "trio" else "cancelled"]
