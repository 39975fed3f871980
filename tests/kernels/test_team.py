import ctypes
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from calrt_async.engine.executor import Executor
from calrt_async.errors import Interrupted
from calrt_async.kernels import table
from calrt_async.kernels.team import Seat, Team
from tests.support.engine import compile_model, random
from tests.support.models import parse_model


@pytest.fixture(scope="module")
def program():
    return compile_model(
        parse_model(
            """g (float[2,32,40,40] x) => (float[2,32,40,40] y, float[1,1,1,1] total) {
                a = Conv <pads = [1,1,1,1]> (x, w)  b = Tanh(a)
                c = MatMul(b, m)  y = Softmax(c)  total = ReduceSum(c) }""",
            w=random(32, 32, 3, 3),
            m=random(40, 40),
        )
    )


@contextmanager
def helped(size):
    """A seat whose team mates all assist."""
    team, done = Team(size), threading.Event()

    def assist(seat):
        while not done.is_set():
            seat.assist()

    threads = [threading.Thread(target=assist, args=(seat,)) for seat in team.seats[1:]]
    for thread in threads:
        thread.start()
    try:
        yield team.seats[0]
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("threads", [2, 5])
def test_bits_do_not_depend_on_the_thread_count(program, threads):
    x = random(2, 32, 40, 40)
    alone = Executor(program).run([x], Seat())
    with helped(threads) as seat:
        for _ in range(20):
            for got, want in zip(Executor(program).run([x], seat), alone, strict=True):
                assert got.tobytes() == want.tobytes()


def test_a_cancelled_run_stops_and_the_seat_serves_again(program):
    x, seat, executor, ran = random(2, 32, 40, 40), Seat(), Executor(program), []
    want = executor.run([x], seat)

    def cancel_after_one(step, _start, _end):
        ran.append(step)
        seat.cancel()

    with pytest.raises(Interrupted):
        executor.run([x], seat, on_step=cancel_after_one)
    assert len(ran) == 1
    seat.reset()
    np.testing.assert_array_equal(executor.run([x], seat)[0], want[0])


def run_waves(seat, tasks, waves, on_task):
    """Runs one step, whose kernel is a Python function of the task's number."""
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(lambda _, task, __: int(bool(on_task(task))))
    counts = tasks + (waves - 1 << table.WAVES_SHIFT)
    step = np.array([ctypes.cast(kernel, ctypes.c_void_p).value, counts, 0], np.int64)
    return seat.run(step.ctypes.data, 1, 0, np.inf)


@pytest.mark.parametrize("tasks", [1, 5])
def test_a_wave_ends_before_the_next_begins(tasks):
    ran = []
    with helped(3) as seat:
        assert run_waves(seat, tasks, 30, ran.append) == table.FINISHED
    assert sorted(ran) == list(range(30 * tasks))
    assert ran == sorted(ran, key=lambda task: task // tasks)


@pytest.mark.parametrize("tasks", [1, 5])
def test_no_wave_follows_a_fault_or_a_cancellation(tasks):
    seat, ran = Seat(), []
    assert run_waves(seat, tasks, 9, lambda task: ran.append(task) or task == tasks) == 0
    assert ran == list(range(2 * tasks))
    ran.clear()
    with pytest.raises(Interrupted):
        run_waves(seat, tasks, 9, lambda task: ran.append(task) or seat.cancel())
    assert ran == [0]


def test_threads_that_share_a_recurrent_layer_give_the_same_bits():
    text = "g (float[9,2,4] x) => (float[9,1,2,256] y) { y = GRU(x, w, r) }"
    program = compile_model(parse_model(text, w=random(1, 768, 4), r=random(1, 768, 256) / 16))
    (alone,) = Executor(program).run([random(9, 2, 4)], Seat())
    with helped(2) as seat:
        for _ in range(10):
            assert Executor(program).run([random(9, 2, 4)], seat)[0].tobytes() == alone.tobytes()


def test_others_are_invited_only_to_plans_worth_sharing(program):
    invitations = []
    seat = Team(2, lambda: invitations.append(1)).seats[0]
    tiny = compile_model(parse_model("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
    Executor(tiny).run([random(4)], seat)
    assert not invitations
    Executor(program).run([random(2, 32, 40, 40)], seat)
    assert invitations


def test_others_are_invited_again_after_a_numpy_step():
    model = parse_model(
        """g (float[400,400] x) => (float[400,400] y) {
            a = MatMul(x, w)  b = Sinh(a)  y = MatMul(b, w) }""",
        w=random(400, 400) / 400,
    )
    events = []
    seat = Team(2, lambda: events.append("invited")).seats[0]
    executor = Executor(compile_model(model))
    executor.run([random(400, 400)], seat, on_step=lambda step, *_: events.append(step.kind))
    assert events == ["invited", "matmul", "numpy", "invited", "matmul"]
