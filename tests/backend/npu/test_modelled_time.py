import time

import attrs
import numpy as np
import pytest

from calrt_async.backend import NpuSettings, StepInfo
from calrt_async.backend.npu.roofline import Roofline
from tests.support.models import parse_model
from tests.support.simulators import (
    BACKENDS,
    WEIGHTS,
    assert_dense,
    dense_model,
    rows,
    runtime_with,
)


@attrs.frozen(eq=False)
class Work:
    steps: list


def test_each_step_is_bound_by_arithmetic_or_by_memory():
    settings = NpuSettings(tops=2.0, ddr_gb_per_s=10.0, sram_mhz=500.0)
    work = Work(
        [StepInfo("heavy", "conv", 6 * 10**9, 10**6), StepInfo("wide", "copy", 1000, 5 * 10**7)]
    )
    fast = Roofline(settings, "high_performance").seconds(work)
    assert fast == pytest.approx(3e-3 + 5e-3 + 2 * 2e-6)
    assert Roofline(settings, "balance").seconds(work) == pytest.approx(4e-3 + 5e-3 + 4e-6 / 0.75)


def modelled_times(backend, **settings):
    with runtime_with(backend, **settings) as runtime:
        model = runtime.load_sync(dense_model(), device=backend)
        futures = [model.submit(rows(0, count)) for count in (1, 500, 1)]
        return [future.result().timing.modelled for future in futures]


@pytest.mark.parametrize("backend", BACKENDS)
def test_modelled_time_depends_on_the_request_alone(backend):
    small, large, small_again = times = modelled_times(backend)
    assert 0 < small == small_again < large
    assert modelled_times(backend) == times


def test_the_link_adds_to_the_same_compute_time():
    emu, pcie, usb = (modelled_times(backend)[1] for backend in BACKENDS)
    assert emu < pcie < usb


def test_high_performance_mode_shortens_the_modelled_time_until_a_reset():
    with runtime_with("emu", tops=1e-3) as runtime:
        device, model = runtime.device("emu"), runtime.load_sync(dense_model(), device="emu")
        balanced = model.infer_sync(rows(0)).timing.modelled
        device.power_mode = "high_performance"
        assert model.infer_sync(rows(0)).timing.modelled == pytest.approx(0.75 * balanced, 0.02)
        device.reset().result()
        assert model.infer_sync(rows(0)).timing.modelled == balanced


def test_pacing_holds_results_back_to_the_modelled_time():
    with runtime_with("pcie_sim", pace=True, sram_mhz=0.05) as runtime:
        model = runtime.load_sync(dense_model(), device="pcie_sim")
        model.infer_sync(rows(0))
        start = time.monotonic()
        results = [future.result() for future in [model.submit(rows(n)) for n in range(3)]]
        elapsed = time.monotonic() - start
    # There is one NPU, so the three compute in turn.
    assert elapsed >= 0.99 * sum(outputs.timing.modelled for outputs in results) > 0.05
    for seed, outputs in enumerate(results):
        assert_dense(outputs["y"], rows(seed))


LOOPING = parse_model(
    """g (float[N,16] x, int64 trips) => (float[N,24] y) {
        last = Loop<body = b (int64 i, bool c, float[N,16] v) => (bool d, float[N,16] u) {
            d = Identity(c)
            u = Relu(v)
        }>(trips, , x)
        y = MatMul(last, w)
    }""",
    w=WEIGHTS,
)


@pytest.mark.parametrize("backend", [*BACKENDS, "zynqmp"])
def test_the_steps_of_a_trace_add_up_to_the_modelled_time(backend):
    with runtime_with(backend) as runtime:
        model = runtime.load_sync(LOOPING, device=backend)
        feed = {"x": rows(0), "trips": np.array(5)}
        untraced = model.infer_sync(feed).timing.modelled
        runtime.device(backend).simulator.stall(seconds=0.001)
        with runtime.trace() as trace:
            modelled = model.infer_sync(feed).timing.modelled
    steps = [event["args"] for event in trace.events if "modelled_us" in event.get("args", ())]
    assert modelled == pytest.approx(untraced + 0.001)
    assert sum(step["modelled_us"] for step in steps) == pytest.approx(modelled * 1e6)
    assert {"upload", "download", "stall"} < {step["kind"] for step in steps}
