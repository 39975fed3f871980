import numpy as np
import pytest

from calrt_async.engine import pool
from calrt_async.engine.executor import Executor
from calrt_async.kernels.team import Seat
from tests.support.engine import compile_model
from tests.support.models import parse_model

ROW_BYTES = 1024
SMALL, LARGE, VAST = 1, 1000, 9000


@pytest.fixture
def executors(monkeypatch):
    monkeypatch.setattr(pool, "_ALWAYS_KEPT_BYTES", 100 * ROW_BYTES)
    monkeypatch.setattr(pool, "_NEVER_KEPT_BYTES", 8000 * ROW_BYTES)
    program = compile_model(
        parse_model("g (float[N,256] x) => (float[N,256] y) { p = Softmax(x)  y = Softmax(p) }")
    )
    return pool.ExecutorPool(lambda: Executor(program))


def rows_held_after(executors, *requests):
    for rows in requests:
        (y,) = executors.run([np.zeros((rows, 256), np.float32)], Seat())
        np.testing.assert_allclose(y, 1 / 256, rtol=1e-5)
    return sum(executor.held_bytes for executor in executors.idle) // ROW_BYTES


def test_the_arena_of_one_huge_request_is_not_kept(executors):
    assert rows_held_after(executors, SMALL) == SMALL
    assert rows_held_after(executors, LARGE) == 0
    assert rows_held_after(executors, SMALL) == SMALL


def test_an_arena_is_kept_while_the_traffic_calls_for_it(executors):
    assert rows_held_after(executors, LARGE, LARGE) == LARGE
    assert rows_held_after(executors, *[SMALL, SMALL, LARGE] * 4) == LARGE
    assert rows_held_after(executors, *[SMALL] * 9) == SMALL
    assert rows_held_after(executors, VAST, VAST, VAST) == 0


def test_an_executor_that_the_traffic_no_longer_reaches_is_trimmed_too(executors):
    rows_held_after(executors, LARGE, LARGE)
    large, busy = executors.take(), executors.take()
    executors.give_back(large)
    executors.give_back(busy)
    assert rows_held_after(executors, *[SMALL] * 9) == SMALL
