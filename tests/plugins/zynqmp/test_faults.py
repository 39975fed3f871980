"""Faults in what only this backend has. tests/backend/npu/test_simulator.py covers the rest."""

import collections

import numpy as np
import pytest

import calrt_async as calrt
from tests.support.models import parse_model, run_onnxruntime
from tests.support.simulators import runtime_with

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 5, 7)).astype(np.float32)
SPLIT = parse_model(
    """g (float[2,3,5,7] x) => (float[2,3,5,7] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)
        b = Sin(a)
        y = Conv(b, v)
    }""",
    w=RNG.normal(size=(3, 3, 3, 3)).astype(np.float32) / 5,
    v=RNG.normal(size=(3, 3, 1, 1)).astype(np.float32),
)


@pytest.fixture
def runtime():
    with runtime_with("zynqmp", watchdog=0.002, retries=2, slots=3) as runtime:
        yield runtime


@pytest.fixture
def model(runtime):
    model = runtime.load_sync(SPLIT, device="zynqmp")
    assert [node.device for node in model.placement] == ["zynqmp:0", "host", "zynqmp:0"]
    return model


@pytest.fixture
def board(runtime, model):
    return runtime.device("zynqmp")


@pytest.fixture
def expected(model):
    y = model.infer_sync(X)["y"]
    np.testing.assert_allclose(y, *run_onnxruntime(SPLIT, {"x": X}), atol=0.1)
    return y


@pytest.mark.parametrize("after", range(8))  # two samples, in and out of two parts
def test_any_transfer_is_made_again_or_fails_cleanly(model, board, expected, after):
    loaded, clean = board.memory().used, model.infer_sync(X).timing.modelled
    board.simulator.corrupt(times=2, after=after)
    outputs = model.infer_sync(X)
    np.testing.assert_array_equal(outputs["y"], expected)
    assert outputs.timing.modelled > clean
    board.simulator.corrupt(times=3, after=after)
    with pytest.raises(calrt.DeviceError, match="still corrupt after 2 retries"):
        model.infer_sync(X)
    assert (board.memory().used, board.simulator.stats().faults["corrupt"]) == (loaded, 5)


@pytest.mark.parametrize("fault", ["corrupt", "exhaust_memory"])
def test_a_load_that_fails_in_its_second_part_frees_the_first(runtime, board, fault):
    loaded = board.memory().used
    getattr(board.simulator, fault)(times=None, after=1)
    with pytest.raises(calrt.DeviceError):
        runtime.load_sync(SPLIT, device="zynqmp")
    assert board.memory().used == loaded


def test_buffers_meet_faults_and_are_lost_with_the_power(model, board, expected):
    simulator, loaded = board.simulator, board.memory().used
    simulator.exhaust_memory()
    with pytest.raises(calrt.DeviceMemoryError):
        model.input_buffer()
    with model.input_buffer() as inputs, model.output_buffer(inputs) as outputs:
        simulator.corrupt(times=2)
        inputs["x"].write(X)
        simulator.corrupt(times=3)
        with pytest.raises(calrt.DeviceError, match="corrupt"):
            inputs["x"].write(-X)
        model.infer_buffers_sync(inputs, outputs)
        np.testing.assert_array_equal(outputs["y"].read(), expected)
        simulator.unplug()
        simulator.replug()
        with pytest.raises(calrt.CalrtError):
            outputs["y"].read()
    np.testing.assert_array_equal(model.infer_sync(X)["y"], expected)
    assert board.memory().used == loaded


def test_stats_add_up_and_a_reset_clears_them(model, board):
    board.simulator.corrupt()
    before = board.simulator.stats()
    modelled = model.infer_sync(X).timing.modelled
    stats = board.simulator.stats()
    assert stats.requests == 2  # one for each part
    assert stats.bytes_to_device - before.bytes_to_device == stats.bytes_to_host == 2 * X.nbytes
    assert stats.modelled_pipelined_time == pytest.approx(modelled)
    board.reset().result()
    stats = board.simulator.stats()
    assert (stats.requests, sum(stats.faults.values())) == (0, 0)


def test_seeded_faults_give_right_results_or_typed_errors(model, board, expected):
    loaded = board.memory().used
    board.simulator.randomize(seed=3, unplug=0.02, stall=0.03, corrupt=0.15, exhaust_memory=0.03)

    def outcome(future):
        try:
            return np.array_equal(future.result(60)["y"], expected)
        except calrt.DeviceError:
            return "typed error"

    outcomes = collections.Counter()
    for _ in range(100):
        outcomes.update(map(outcome, [model.submit(X) for _ in range(3)]))
        assert board.simulator.plugged  # which waits for a loose connector to settle
    assert outcomes.keys() == {True, "typed error"}
    assert min(board.simulator.stats().faults.values()) > 0
    board.simulator.clear_faults()
    assert outcome(model.submit(X)) is True
    assert board.memory().used == loaded
    model.unload().result()
    assert board.memory().used == 0
