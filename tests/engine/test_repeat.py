import numpy as np
import pytest

from calrt_async.engine.executor import Executor
from calrt_async.errors import InputError, Interrupted
from calrt_async.kernels.team import Seat
from tests.support.engine import compile_model, random
from tests.support.models import parse_model

GATHER = "g (float[N] x, int64[M] i) => (float[M] y) { y = Gather(x, i) }"


@pytest.fixture
def executor():
    """One that has just run on nine values and three indices."""
    executor = Executor(compile_model(parse_model(GATHER)))
    executor.run([random(9), np.arange(3)], Seat())
    return executor


def test_each_run_reads_its_own_inputs_into_fresh_outputs(executor):
    requests = [[random(9) + n, np.arange(n)] for n in (3, 3, 5, 5, 3)]
    results = [executor.run(inputs, Seat())[0] for inputs in requests]
    executor.close()
    results.append(executor.run(requests[-1], Seat())[0])
    for (x, indices), y in zip([*requests, requests[-1]], results, strict=True):
        np.testing.assert_array_equal(y, x[indices])


def test_a_repeated_shape_fails_like_a_new_one(executor):
    x, indices, cancelled = random(9), np.arange(3), Seat()
    cancelled.cancel()
    with pytest.raises(InputError, match=r"Gather.*out of range"):
        executor.run([x, indices + 7], Seat())
    with pytest.raises(Interrupted):
        executor.run([x, indices], cancelled)
    with pytest.raises(InputError, match="C-contiguous"):
        executor.run([x[::-1], indices], Seat())


@pytest.mark.parametrize("argument", ["out", "on_work", "on_step"])
def test_a_repeated_shape_heeds_every_argument(executor, argument):
    x, out, calls = random(9), [np.zeros(3, np.float32)], []
    value = out if argument == "out" else lambda *details: calls.append(details)
    (y,) = executor.run([x, np.arange(3)], Seat(), **{argument: value})
    np.testing.assert_array_equal(y, x[:3])
    assert y is out[0] if argument == "out" else calls
