"""Each function of calrt.h through its counterpart. A test's docstring names those it covers."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

import calrt_async as calrt
from tests.support.simulators import (
    BACKENDS,
    Gate,
    accumulator_calbin,
    assert_dense,
    rows,
    runtime_with,
)

FUNCTIONS_IN_THE_HEADER = 29


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with accumulator_calbin(tmp_path_factory.mktemp("calbin")) as calbin:
        return calbin.path


@pytest.fixture(params=BACKENDS)
def device(request):
    with runtime_with(request.param) as runtime:
        yield runtime.device(request.param)


@pytest.fixture
def models(device, path):
    return device.configure(path).result()


def test_a_calbin_lists_its_models(path):
    """create_calbin get_models_number get_all_models print_calbin release_calbin"""
    with calrt.Calbin(path) as calbin:
        assert len(calbin) == 2
        assert calbin.names == ("accumulator", "dense")
        assert all(word in str(calbin) for word in ("accumulator", "dense", "gain"))
    with calrt.Runtime() as runtime, pytest.raises(calrt.ClosedError):
        runtime.load_sync(calbin, name="dense")


def test_devices_open_by_name_type_or_path():
    """create_device create_device_by_type"""
    with runtime_with("pcie_sim", count=2, sram_mb=8, sram_mhz=800) as runtime:
        card = runtime.device("pcie_sim")
        assert (card.info.type, card.info.name) == ("pcie", "pcie_sim:0")
        assert card.info.memory_bytes == 32 << 30
        assert (card.info.sram_bytes, card.info.sram_mhz) == (8 << 20, 800)
        names = [runtime.device(type=kind).name for kind in ("pcie", "usb", "emu")]
        assert names == ["pcie_sim:0", "usb_sim:0", "emu:0"]
        assert runtime.device(path="/sim/pcie_sim/1").name == "pcie_sim:1"
    with pytest.raises(calrt.ClosedError):
        card.memory()


def test_a_whole_calbin_is_configured(device, models):
    """configure_device"""
    assert list(models) == ["accumulator", "dense"] and device.memory().used > 0
    assert_dense(models["dense"].infer_sync(rows(0))["y"], rows(0))


def test_a_configuration_lasts_until_a_reset_though_nothing_refers_to_it(path):
    """configure_device"""
    with runtime_with("emu") as runtime:
        runtime.device("emu").configure(path).result()
        gc.collect()
        device = runtime.device("emu")
        assert list(device.models) == ["accumulator", "dense"]
        assert_dense(device.models["dense"].infer_sync(rows(0))["y"], rows(0))
        device.models["accumulator"].unload().result()
        assert list(device.models) == ["dense"]
        device.reset_configuration().result()
        assert (device.models, device.memory().used) == ({}, 0)


def test_one_device_is_released_while_the_runtime_lives_on(path):
    """release_device"""
    with runtime_with("pcie_sim", count=2) as runtime:
        pool = runtime.load_sync(path, name="dense", device="pcie_sim")
        inputs = pool.input_buffer({"x": (2, 16)}, device="pcie_sim:0")
        card = runtime.device("pcie_sim:0")
        card.release().result()
        for call in (card.memory, inputs["x"].read, lambda: card.configure(path)):
            with pytest.raises(calrt.ClosedError):
                call()
        assert_dense(pool.infer_sync(rows(0))["y"], rows(0))
        assert runtime.device("pcie_sim:0").memory().used == 0


def test_resetting_the_configuration_keeps_buffers_and_a_device_reset_does_not(device, models):
    """reset_device_configuration reset_device"""
    model = models["dense"]
    inputs = model.input_buffer({"x": (2, 16)})
    inputs["x"].write(rows(0))
    device.power_mode = "high_performance"

    device.reset_configuration().result()
    assert device.memory().used == inputs["x"].nbytes and device.power_mode == "high_performance"
    assert np.array_equal(inputs["x"].read(), rows(0))

    device.reset().result()
    assert (device.memory().used, device.memory().peak, device.power_mode) == (0, 0, "balance")
    with pytest.raises(calrt.DeviceLostError):
        inputs["x"].read()
    assert_dense(model.infer_sync(rows(1))["y"], rows(1))


def test_a_request_caught_by_a_reset_fails_cleanly(path):
    """reset_device"""
    gate = Gate()
    with runtime_with("pcie_sim", plugins=[gate]) as runtime:
        model = runtime.load_sync(path, name="dense", device="pcie_sim")
        caught = model.submit(rows(0))
        assert gate.entered.wait(60)
        reset = runtime.device("pcie_sim").reset()
        gate.open.set()
        reset.result(60)
        with pytest.raises(calrt.DeviceError, match="reset"):
            caught.result(60)
        assert_dense(model.infer_sync(rows(1))["y"], rows(1))


def test_buffers_describe_their_tensors(device, models):
    """create_input_buffer create_output_buffer get_input_tensor_num get_output_tensor_num
    get_input_tensor_by_name get_output_tensor_by_name get_tensor_info release_tensor_info
    release_input_buffer release_output_buffer
    """
    model, loaded = models["dense"], device.memory().used
    with model.input_buffer({"x": (5, 16)}) as inputs, model.output_buffer(inputs) as outputs:
        assert (len(inputs), len(outputs)) == (1, 1)
        x, y = inputs["x"], outputs["y"]
        assert device.memory().used >= loaded + x.nbytes + y.nbytes
    assert device.memory().used == loaded
    assert (x.name, x.dtype, x.shape, x.size, x.nbytes) == ("x", np.float32, (5, 16), 80, 320)
    assert (y.name, y.dtype, y.shape, y.size, y.nbytes) == ("y", np.float32, (5, 24), 120, 480)


@pytest.mark.asyncio
async def test_copies_csrs_and_both_ways_to_infer(models):
    """cal_copy_mem copy_mem_to_device_by_tensor_name copy_mem_to_host_by_tensor_name
    set_csr_by_name get_csr_value_by_name block_infer_model non_block_infer_model wait_infer_done
    """
    model = models["accumulator"]
    inputs = model.input_buffer({"x": (3,), "state": (3,)})
    outputs = model.output_buffer(inputs)
    inputs["x"].write([1, 2, 3])
    inputs["state"].write([0.5, 0.5, 0.5])
    inputs.csrs["gain"] = 10
    assert inputs.csrs["gain"] == 10
    model.infer_buffers_sync(inputs, outputs)
    assert outputs["total"].read().tolist() == [10.5, 20.5, 30.5]

    inputs["x"].write([7], offset=8)
    model.submit_buffers(inputs, outputs)
    await outputs.wait()
    tail = np.empty(2, np.float32)
    outputs["total"].read_into(tail, offset=4)
    assert tail.tolist() == [20.5, 70.5]


def test_every_function_in_the_docs_table_is_exercised_here():
    page = (Path(__file__).parents[2] / "docs" / "devices.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"^\| `([a-z_]+)` \|", page.split("## calrt.h")[1], re.MULTILINE))
    tests = [test for name, test in globals().items() if name.startswith("test_")]
    assert documented == {name for test in tests for name in (test.__doc__ or "").split()}
    assert len(documented) == FUNCTIONS_IN_THE_HEADER
