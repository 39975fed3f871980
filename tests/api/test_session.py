import asyncio
import gc

import anyio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calrt_async as calrt
from tests.support.gated_backend import until
from tests.support.models import parse_model
from tests.support.stateful import (
    DETECTOR,
    DETECTOR_STATE,
    OneWorker,
    detector_answers,
    detector_feed,
)

DEVICES = ["xg", "pcie_sim", "usb_sim", "emu", "zynqmp"]

# `index` lets a step fail after it has started.
SUM = parse_model(
    """g (float[N,2] x, int64[N] index, float[N,2] total) => (float[N,2] y, float[N,2] next) {
        picked = Gather(table, index)
        more = Add(x, picked)
        next = Add(total, more)
        y = Neg(next)
    }""",
    table=np.zeros((3, 2), np.float32),
)
SUM_STATE = {"total": "next"}


def adding(number, index=0):
    return {"x": np.full((1, 2), number, np.float32), "index": [index]}


def total(outputs):
    return -outputs["y"][0, 0]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def runtime():
    with calrt.Runtime(threads=2) as runtime:
        yield runtime


@pytest.fixture
def one():
    one = OneWorker()
    with one.runtime:
        yield one


@pytest.mark.parametrize("device", DEVICES)
def test_a_session_is_the_loop_that_it_stands_for(runtime, device):
    feeds = [detector_feed(seed, mode=seed % 2) for seed in range(5)]
    with runtime.load_sync(DETECTOR, device=device).session(DETECTOR_STATE) as session:
        results = [session.infer_sync(feed) for feed in feeds]
    assert all(list(outputs) == ["y"] for outputs in results)
    tolerance = 2e-2 if device == "zynqmp" else 1e-5
    np.testing.assert_allclose([y["y"] for y in results], detector_answers(feeds), atol=tolerance)


@pytest.mark.anyio
async def test_feeding_sets_the_state_and_reset_clears_it(runtime):
    async with (await runtime.load(SUM)).session(SUM_STATE) as session:
        assert total(await session.infer(adding(1))) == 1
        start = np.full((1, 2), 10, np.float32)
        assert total(await session.infer({**adding(1), "total": start})) == 11
        start[...] = 0
        assert total(await session.infer(adding(1))) == 12
        await session.reset()
        assert total(await session.infer(adding(5))) == 5
    assert session.closed
    with pytest.raises(calrt.ClosedError):
        await session.infer(adding(1))


def test_the_first_step_gives_a_named_batch_axis_its_size(runtime):
    session = runtime.load_sync(SUM).session(SUM_STATE)
    feed = {"x": np.arange(6, dtype=np.float32).reshape(3, 2), "index": [0, 0, 0]}
    session.infer_sync(feed)
    np.testing.assert_array_equal(session.infer_sync(feed)["y"], -2 * feed["x"])


@pytest.mark.parametrize("device", ["xg", "zynqmp"])
def test_a_state_that_grows_starts_empty_and_is_returned_if_nothing_else_is(runtime, device):
    model = parse_model(
        "g (float[1,?] x, float[1,?] seen) => (float[1,?] all) { all = Concat<axis=1>(seen, x) }"
    )
    session = runtime.load_sync(model, device=device).session({"seen": "all"})
    session.infer_sync([[1.0, 2.0]])["all"][...] = 9
    assert session.infer_sync([[3.0]])["all"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("device", ["xg", "zynqmp"])
def test_a_past_without_a_present_or_with_a_blank_one_is_held(runtime, device):
    model = parse_model(
        """g (float[1,2] x, float[N,2] held, float[N,2] merged, float[N,2] own)
            => (float[N,2] y, float[N,2] blank, float[N,2] next) {
            next = Add(own, x)
            y = Sum(next, held, merged)
            blank = Constant<value=float[0,2] {}>()
        }"""
    )
    names = {x: f"past_key_values.{x}" for x in ("held", "merged", "own")}
    names |= {"blank": "present.merged", "next": "present.own"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [names.get(x, x) for x in xs] for xs in (node.input, node.output)
        )
    session = runtime.load_sync(model, device=device).session()
    session.infer_sync({"x": [[1, 1]], names["held"]: [[10, 10]], names["merged"]: [[100, 100]]})
    assert session.infer_sync({"x": [[1, 2]]})["y"].tolist() == [[112, 113]]


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (None, "no past_key_values"),
        ({}, "must map"),
        (["total"], "must map"),
        ({"total": 3}, "names to names"),
        ({"sum": "next"}, "'sum' is none of the model's inputs"),
        ({"total": "z"}, "'z' is none of the model's outputs"),
        ({"index": "next"}, "float32, and cannot feed int64"),
    ],
)
def test_a_bad_pairing_is_named(runtime, state, cause):
    with pytest.raises(calrt.InputError, match=cause):
        runtime.load_sync(SUM).session(state)


@pytest.mark.anyio
async def test_steps_and_resets_keep_the_order_of_their_calls(one):
    session, totals = (await one.runtime.load(SUM)).session(SUM_STATE), {}

    async def step(number):
        totals[number] = total(await session.infer(adding(number)))

    async with anyio.create_task_group() as tasks:
        with one.held():
            for number in (1, 2, 4, 8):
                tasks.start_soon(step, number)
                await anyio.wait_all_tasks_blocked()
                if number == 2:
                    session.reset()
            closing = session.close()
            assert not closing.done()
    await closing
    assert totals == {1: 1, 2: 3, 4: 4, 8: 12}


@pytest.mark.anyio
async def test_cancelled_and_failed_steps_leave_the_state(one):
    session = (await one.runtime.load(SUM)).session(SUM_STATE)
    await session.infer(adding(1))
    with one.held():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.infer, adding(10))
            tasks.start_soon(session.infer, adding(20))
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()
        with pytest.raises(TimeoutError):
            session.infer_sync(adding(30), timeout=0)
    with pytest.raises(calrt.InputError, match="out of range"):
        await session.infer(adding(40, index=5))
    assert total(await session.infer(adding(1))) == 2


def test_a_task_cancelled_with_its_result_ready_leaves_the_state(one):
    model = one.runtime.load_sync(SUM)
    session = model.session(SUM_STATE)

    async def main():
        with one.held():
            task = asyncio.ensure_future(session.infer(adding(10)))
            await asyncio.sleep(0)
        model.infer_sync({**adding(0), "total": [[0, 0]]})  # The step is done, unseen by the loop.
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return total(await session.infer(adding(1)))

    assert asyncio.run(main()) == 1


@pytest.mark.parametrize("device", ["xg:0", "pcie_sim:0"])
@pytest.mark.parametrize("ending", ["close", "reset", "drop", "unload"])
def test_the_state_lies_on_the_device_until_the_end(runtime, device, ending):
    memory = runtime.device(device).memory
    empty = memory().used
    model = runtime.load_sync(SUM, device=device)
    loaded, session = memory().used, model.session(SUM_STATE)
    kept = [session.infer_sync(adding(1)) for _ in range(3)]
    with pytest.raises(calrt.InputError) as failure:
        session.infer_sync(adding(1, index=5))
    assert memory().used > loaded
    if ending == "drop":
        del session, failure
        gc.collect()
    else:
        getattr(model if ending == "unload" else session, ending)().result()
    assert memory().used == (empty if ending == "unload" else loaded)
    assert total(kept[-1]) == 3


@pytest.mark.parametrize("device", ["pcie_sim:0", "usb_sim:0"])
def test_the_state_does_not_cross_the_link(runtime, device):
    session = runtime.load_sync(SUM, device=device).session(SUM_STATE)
    session.infer_sync(adding(1))
    simulator = runtime.device(device).simulator
    before = simulator.stats()
    assert session.infer_sync(adding(1)).timing.modelled > 0
    after = simulator.stats()
    assert after.bytes_to_device - before.bytes_to_device == 8 + 8
    assert after.bytes_to_host - before.bytes_to_host == 8


def test_a_wiped_device_is_reported_and_a_reset_starts_again(runtime):
    session = runtime.load_sync(SUM, device="pcie_sim:0").session(SUM_STATE)
    session.infer_sync(adding(1))
    runtime.device("pcie_sim:0").reset().result()
    with pytest.raises(calrt.DeviceError, match="reset the session"):
        session.infer_sync(adding(1))
    session.reset()
    assert total(session.infer_sync(adding(4))) == 4


def test_a_fault_of_the_link_leaves_the_state(runtime):
    session = runtime.load_sync(SUM, device="pcie_sim:0").session(SUM_STATE)
    session.infer_sync(adding(1))
    simulator = runtime.device("pcie_sim:0").simulator
    simulator.exhaust_memory()
    with pytest.raises(calrt.DeviceMemoryError):
        session.infer_sync(adding(10))
    assert total(session.infer_sync(adding(1))) == 2


def test_sessions_spread_over_a_pool_and_stay():
    with calrt.Runtime(options={"pcie_sim": {"count": 2}}) as runtime:
        model = runtime.load_sync(SUM, device="pcie_sim")
        sessions = [model.session(SUM_STATE) for _ in range(2)]
        homes = [{s.infer_sync(adding(1)).device for _ in range(3)} for s in sessions]
        assert homes == [{"pcie_sim:0"}, {"pcie_sim:1"}]
        runtime.device("pcie_sim:0").release().result()
        with pytest.raises(calrt.ClosedError, match="released"):
            sessions[0].infer_sync(adding(1))
        assert total(sessions[1].infer_sync(adding(1))) == 4


@pytest.mark.anyio
@pytest.mark.parametrize("device", ["xg", "pcie_sim:0", "zynqmp"])
async def test_sessions_batch_along_any_axis_if_their_settings_agree(one, device):
    model = await one.runtime.load(DETECTOR, device=device)
    feeds = [[detector_feed(10 * i + t, mode=i % 2) for t in range(3)] for i in range(6)]
    sessions, results = [model.session(DETECTOR_STATE) for _ in feeds], [[] for _ in feeds]

    async def step(index, time):
        results[index].append((await sessions[index].infer(feeds[index][time]))["y"])

    for time in range(3):
        async with anyio.create_task_group() as tasks:
            with one.held():
                for index in range(6):
                    tasks.start_soon(step, index, time)
                await until(lambda: model.stats().queued == 6)
    assert model.stats().batches == 2 * 3
    tolerance = 2e-2 if device == "zynqmp" else 1e-5
    np.testing.assert_allclose(results, [*map(detector_answers, feeds)], atol=tolerance)
    assert all(y.base is None for ys in results for y in ys)


def test_one_bad_step_does_not_fail_its_batch(one):
    model = one.runtime.load_sync(SUM)
    stepper = model._stepper(SUM_STATE)
    with one.held():
        futures = [stepper.submit(adding(n, index=n), None) for n in (1, 5, 2)]
    assert [total(futures[index].result()) for index in (0, 2)] == [1, 2]
    assert isinstance(futures[1].exception(), calrt.InputError)


@pytest.mark.parametrize(
    "mixing", ["ReduceMax<keepdims=1>(x, first)", "Softmax<axis=0>(x)", "CumSum(x, zero)"]
)
@pytest.mark.parametrize("device", ["xg", "zynqmp"])
def test_steps_that_would_meet_in_a_batch_run_apart(one, mixing, device):
    model = parse_model(
        f"""g (float[N,2] x, float[N,2] s) => (float[N,2] y, float[N,2] next) {{
            mixed = {mixing}
            next = Add(s, mixed)
            y = Neg(next)
        }}""",
        first=[0],
        zero=0,
    )
    loaded = one.runtime.load_sync(model, device=device)
    feeds = [{"x": np.full((1, 2), n, np.float32)} for n in (1, 2, 3)]
    results = one.together(loaded._stepper({"s": "next"}), feeds, [None] * 3)
    assert [*map(total, results)] == ([1, 1, 1] if "Softmax" in mixing else [1, 2, 3])
    assert loaded.stats().batches == 0


def test_any_history_of_steps_adds_up(runtime):
    model = runtime.load_sync(SUM)

    @given(st.lists(st.tuples(st.integers(0, 2), st.integers(-2, 9)), max_size=20))
    def check(history):
        sessions, totals = [model.session(SUM_STATE) for _ in range(3)], [0, 0, 0]
        for index, number in history:
            if number == -1:
                sessions[index].reset()
                totals[index] = 0
            elif number == -2:
                with pytest.raises(calrt.InputError):
                    sessions[index].infer_sync(adding(1, index=7))
            else:
                totals[index] += number
                assert total(sessions[index].infer_sync(adding(number))) == totals[index]

    check()
