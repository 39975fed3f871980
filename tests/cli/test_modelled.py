"""What `run`, `profile` and `demo` say of a simulated device."""

import numpy as np
import pytest

from calrt_async import Runtime
from calrt_async.backend import StepInfo, hookimpl
from calrt_async.bench.steps import profile_steps
from tests.support.simulators import dense_model, rows
from tests.support.toy_backend import ToyBackend


@pytest.fixture
def split(save_model):
    """With 8 positions, the FPGA has 8 * 16 * 24 MACs and the host 8 * 24 * 8."""
    text = """g (float[1,T,16] x) => (float[1,T,T] y) {
        h = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(h)  y = MatMul(h, t)
    }"""
    return save_model(text, w=np.ones((16, 24), np.float32)), "-d", "zynqmp", "--shape", "T=8"


def test_run_gives_the_share_of_work_at_the_requests_shapes(calrt, split):
    assert calrt.json("run", *split)["device_share"] == pytest.approx(2 / 3)
    assert "Work on the device: 66.7%" in calrt("run", *split)


def test_profile_keeps_modelled_steps_apart_from_the_hosts(calrt, split):
    profile = calrt.json("profile", *split, "--runs", "2")
    modelled = {step["kind"]: step["modelled"] for step in profile["steps"]}
    assert modelled["matmul"] is None
    on_device = modelled["upload"] + modelled["fpga"] + modelled["download"]
    assert (on_device, profile["device_share"]) == pytest.approx((profile["modelled"], 2 / 3))
    shown = calrt("profile", *split, "--runs", "1")
    assert all(text in shown for text in ("modelled us", "not modelled", "66.7%"))


def test_demo_gives_the_share_of_work(calrt):
    (result,) = calrt.json("demo", "-d", "emu")["results"]
    assert result["device_share"] == 1


class Itemising(ToyBackend):
    @hookimpl
    def calrt_infer(self, configured, request):
        if request.on_step is not None:
            request.on_step(StepInfo("first", "toy", 1, 1), 0.0, 1.0, modelled=0.25)
        return super().calrt_infer(configured, request)


@pytest.mark.parametrize(
    ("backend", "expected"), [(ToyBackend, {}), (Itemising, {"first": 0.25, "(no step)": 0.75})]
)
def test_any_backend_may_itemise_its_modelled_time(backend, expected):
    with Runtime(plugins=[backend("toy", modelled=1.0)]) as runtime:
        model = runtime.load_sync(dense_model(), device="toy")
        profile = profile_steps(runtime, model, {"x": rows(0)}, runs=2)
    assert {step.name: step.modelled for step in profile.steps} == pytest.approx(expected)
