"""Short steps run on the caller's thread, and those of one turn as a batch."""

import anyio
import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from tests.api.test_session import SUM, SUM_STATE, adding, total
from tests.support.models import parse_model
from tests.support.stateful import DETECTOR, DETECTOR_STATE, detector_answers, detector_feed

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def runtime():
    with calrt.Runtime(threads=2) as runtime:
        yield runtime


def was_queued(outputs):
    return outputs.timing.queue > 0


async def in_one_turn(sessions, feeds, cancelled=()):
    """Each step's outputs or error, or None for one that was cancelled while it waited."""
    results = [None] * len(sessions)

    async def step(index):
        with anyio.CancelScope() as scope:
            if index in cancelled:
                scope.cancel()
            try:
                results[index] = await sessions[index].infer(feeds[index])
            except calrt.InputError as error:
                results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(sessions)):
            tasks.start_soon(step, index)
    return results


async def test_once_a_worker_has_run_their_batch_the_loop_does(runtime):
    model = await runtime.load(DETECTOR)
    sessions = [model.session(DETECTOR_STATE) for _ in range(6)]
    feeds = [[detector_feed(10 * time + i) for i in range(6)] for time in range(8)]
    turns = [await in_one_turn(sessions, each) for each in feeds]
    before = model.stats()
    turns.append(await in_one_turn(sessions, feeds[0]))
    assert all(map(was_queued, turns[0])) and not any(map(was_queued, turns[-1]))
    after = model.stats()
    assert (after.completed - before.completed, after.batches - before.batches) == (6, 1)
    for index in range(6):
        own = [each[index] for each in (*feeds, feeds[0])]
        got = [turn[index]["y"] for turn in turns]
        np.testing.assert_allclose(got, detector_answers(own), atol=1e-5)


async def test_a_bad_or_cancelled_member_leaves_its_state_and_spares_the_rest(runtime):
    model = await runtime.load(SUM)
    sessions = [model.session(SUM_STATE) for _ in range(3)]
    for _ in range(3):
        await in_one_turn(sessions, [adding(1)] * 3)
    first, bad, third = await in_one_turn(sessions, [adding(10), adding(10, index=5), adding(10)])
    assert (total(first), type(bad), total(third)) == (13, calrt.InputError, 13)
    for cancelled in ([0], [2], [0, 1, 2]):
        await in_one_turn(sessions, [adding(100)] * 3, cancelled)
    assert [*map(total, await in_one_turn(sessions, [adding(0)] * 3))] == [113, 203, 113]


async def test_a_blocking_step_runs_on_its_own_thread(runtime):
    session = runtime.load_sync(SUM).session(SUM_STATE)
    results = [session.infer_sync(adding(1)) for _ in range(3)]
    assert [*map(total, results)] == [1, 2, 3]
    assert was_queued(results[0]) and not was_queued(results[-1])


async def test_a_long_step_never_runs_on_the_loop(runtime):
    model = parse_model(
        """g (float[N,512] x, float[N,512] s) => (float[N,512] y, float[N,512] next) {
            next = Add(s, x)
            y = MatMul(next, w)
        }""",
        w=np.eye(512, dtype=np.float32),
    )
    session = (await runtime.load(model)).session({"s": "next"})
    results = [await session.infer({"x": np.ones((256, 512), np.float32)}) for _ in range(3)]
    assert all(map(was_queued, results)) and (results[-1]["y"] == 3).all()


async def test_a_wrapper_sees_every_step():
    seen = []

    class Counter:
        @hookimpl(wrapper=True)
        def calrt_step(self, steps):
            seen.append(len(steps))
            return (yield)

    with calrt.Runtime(plugins=[Counter()]) as runtime:
        session = (await runtime.load(SUM)).session(SUM_STATE)
        assert [total(await session.infer(adding(1))) for _ in range(4)] == [1, 2, 3, 4]
    assert seen == [1] * 4
