"""Buffers made from a calbin, and waiting on an output buffer."""

import numpy as np
import pytest

import calrt_async as calrt
from tests.support.simulators import Gate, accumulator_calbin, assert_dense, rows


@pytest.fixture
def calbin(tmp_path):
    with accumulator_calbin(tmp_path) as calbin:
        yield calbin


def test_a_calbins_buffers_need_no_runtime_and_serve_any_device(calbin):
    inputs = calbin.input_buffer("accumulator", shapes={"x": (3,), "state": (3,)})
    outputs = calbin.output_buffer(inputs)
    inputs["x"].write([1, 2, 3])
    assert (inputs.device, outputs["total"].shape) == ("host", (3,))
    with calrt.Runtime() as runtime:
        for gain, device in ((1, "xg"), (10, "usb_sim"), (100, ["emu", "pcie_sim"])):
            model = runtime.load_sync(calbin, name="accumulator", device=device)
            inputs.csrs["gain"] = gain
            done = model.infer_buffers_sync(inputs, outputs)
            assert done.device in model.devices and not done
            inputs["state"].swap(outputs["total"])
            runtime.device(done.device).reset().result()
    assert inputs["state"].read().tolist() == [111, 222, 333]


def test_a_calbins_buffers_are_checked_against_the_model(calbin):
    inputs = calbin.input_buffer("dense", shapes={"x": (2, 16)})
    with calrt.Runtime() as runtime:
        dense, other = (runtime.load_sync(calbin, name=name) for name in ("dense", "accumulator"))
        with pytest.raises(calrt.InputError, match="other outputs"):
            other.submit_buffers(inputs, calbin.output_buffer(inputs))
        with pytest.raises(calrt.InputError, match="its buffer holds"):
            dense.infer_buffers_sync(inputs, calbin.output_buffer(inputs, shapes={"y": (1, 24)}))
        on_device = dense.output_buffer(dense.input_buffer({"x": (2, 16)}))
        with pytest.raises(calrt.InputError, match="not of one model on one device"):
            dense.submit_buffers(inputs, on_device)
    assert not inputs.in_flight


@pytest.mark.anyio
@pytest.mark.parametrize("on_host", [False, True], ids=["a model's", "a calbin's"])
async def test_an_output_buffer_gives_the_outcome_of_its_last_request(calbin, on_host):
    gate = Gate()
    async with calrt.Runtime(plugins=[gate]) as runtime:
        model = await runtime.load(calbin, name="dense", device="pcie_sim")
        shapes = {"x": (2, 16)}
        inputs = (
            calbin.input_buffer("dense", shapes=shapes) if on_host else model.input_buffer(shapes)
        )
        outputs = model.output_buffer(inputs)
        with pytest.raises(calrt.InputError, match="no request"):
            await outputs.wait()
        inputs["x"].write(rows(1))
        model.submit_buffers(inputs, outputs)
        with pytest.raises(TimeoutError):
            outputs.wait_sync(timeout=0)
        with pytest.raises(calrt.InputError, match="in flight"):
            model.submit_buffers(inputs, outputs)
        assert outputs.in_flight
        gate.open.set()
        assert (await outputs.wait()).device == "pcie_sim:0"
        assert_dense(outputs["y"].read(), rows(1))

        gate.open.clear()
        assert model.submit_buffers(inputs, outputs).cancel()
        gate.open.set()
        with pytest.raises(calrt.CancelledError):
            await outputs.wait()
        inputs["x"].write(np.zeros((2, 16)))
