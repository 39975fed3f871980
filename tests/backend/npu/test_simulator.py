import asyncio
import collections
import concurrent.futures
import time

import numpy as np
import pytest

import calrt_async as calrt
from tests.support.simulators import (
    BACKENDS,
    WEIGHTS,
    Gate,
    assert_dense,
    dense_model,
    rows,
    runtime_with,
)


@pytest.fixture(params=[*BACKENDS, "zynqmp"])
def backend(request):
    return request.param


@pytest.fixture
def runtime(backend):
    with runtime_with(backend, watchdog=0.05) as runtime:
        yield runtime


@pytest.fixture
def model(runtime, backend):
    return runtime.load_sync(dense_model(), device=backend)


@pytest.fixture
def simulator(runtime, model, backend):
    return runtime.device(backend).simulator


def assert_right(outputs, x):
    if outputs.device.startswith("zynqmp"):  # it multiplies in int8
        np.testing.assert_allclose(outputs["y"], np.maximum(x @ WEIGHTS, 0), atol=0.2)
    else:
        assert_dense(outputs["y"], x)


def assert_works(model):
    assert_right(model.infer_sync(rows(0), timeout=60), rows(0))


@pytest.mark.asyncio
async def test_device_loss_gives_three_catchable_errors_and_the_model_works_after_replug(backend):
    gate = Gate()
    async with runtime_with(backend, slots=1, plugins=[gate]) as runtime:
        model = await runtime.load(dense_model(), device=backend)
        device = runtime.device(backend)
        loaded = device.memory().used
        futures = [model.submit(rows(seed)) for seed in range(3)]
        assert gate.entered.wait(60)
        device.simulator.unplug()
        gate.open.set()

        for future in futures:
            with pytest.raises(calrt.DeviceLostError, match=backend):
                await future
        with pytest.raises(calrt.DeviceLostError):
            await model.infer(rows(3))
        assert device.lost and not device.simulator.plugged

        device.simulator.replug()
        assert_right(await model.infer(rows(4)), rows(4))
        assert device.memory().used == loaded


@pytest.mark.asyncio
async def test_device_loss_in_a_pool_fails_over(backend):
    gate = Gate()
    async with runtime_with(backend, count=2, slots=1, plugins=[gate]) as runtime:
        model = await runtime.load(dense_model(), device=backend)
        futures = [model.submit(rows(seed)) for seed in range(6)]
        assert gate.entered.wait(60)
        runtime.device(f"{backend}:0").simulator.unplug()
        gate.open.set()
        results = await asyncio.gather(*futures)
    for seed, outputs in enumerate(results):
        assert outputs.device == f"{backend}:1"
        assert_right(outputs, rows(seed))


def test_a_scripted_unplug_strikes_the_chosen_request(runtime, backend, model, simulator):
    simulator.unplug(after=2)
    assert_works(model)
    assert_works(model)
    with pytest.raises(calrt.DeviceLostError):
        model.infer_sync(rows(0))
    with pytest.raises(calrt.DeviceLostError):
        runtime.load_sync(dense_model(), device=backend)
    with pytest.raises(calrt.DeviceLostError):
        runtime.device(backend).reset().result()
    simulator.replug()
    assert_works(model)


def test_after_a_loose_connector_the_device_is_back_by_itself(model, simulator):
    simulator.randomize(unplug=1.0)
    with pytest.raises(calrt.DeviceLostError):
        model.infer_sync(rows(0), timeout=60)
    assert simulator.plugged
    simulator.clear_faults()
    assert_works(model)


def test_a_short_stall_delays_and_a_long_one_trips_the_watchdog(model, simulator):
    assert_works(model)
    simulator.stall(0.02)
    simulator.stall(after=1)
    start = time.monotonic()
    assert_works(model)
    assert time.monotonic() - start >= 0.02
    with pytest.raises(calrt.DeviceError, match=r"watchdog fired after 0\.05 s"):
        model.infer_sync(rows(0))
    assert time.monotonic() - start >= 0.07
    assert_works(model)


@pytest.mark.parametrize("backend", ["usb_sim", "zynqmp"])
def test_a_stall_holds_no_thread_and_ends_with_an_unplug(backend):
    with calrt.Runtime(threads=1, options={backend: {"watchdog": 3600, "slots": 2}}) as runtime:
        model = runtime.load_sync(dense_model(), device=backend)
        simulator = runtime.device(backend).simulator
        simulator.stall()
        stalled = model.submit(rows(1))
        assert_works(model)
        assert not stalled.done()
        simulator.unplug()
        assert isinstance(stalled.exception(60), calrt.DeviceLostError)


def test_corrupt_transfers_are_retried_a_bounded_number_of_times(model, simulator):
    simulator.corrupt(times=3)
    assert_works(model)
    simulator.corrupt(times=3, after=1)  # the second transfer this time
    assert_works(model)
    simulator.corrupt(times=4)
    with pytest.raises(calrt.DeviceError, match="still corrupt after 3 retries"):
        model.infer_sync(rows(0))
    assert_works(model)
    assert simulator.stats().faults["corrupt"] == 10


@pytest.mark.parametrize("fault", ["corrupt", "exhaust_memory"])
def test_a_load_that_a_fault_ends_leaves_no_memory_behind(runtime, backend, fault):
    device = runtime.device(backend)
    getattr(device.simulator, fault)(times=None)
    with pytest.raises(calrt.DeviceError):
        runtime.load_sync(dense_model(), device=backend)
    assert device.memory().used == 0


def test_exhausted_memory_fails_only_the_request_that_it_strikes(model, simulator):
    simulator.exhaust_memory(after=1)
    assert_works(model)
    with pytest.raises(calrt.DeviceMemoryError):
        model.infer_sync(rows(0))
    assert_works(model)


@pytest.mark.parametrize("backend", ["usb_sim", "zynqmp"])
def test_a_seed_repeats_its_faults(backend):
    def failures(seed):
        with runtime_with(backend) as runtime:
            model = runtime.load_sync(dense_model(), device=backend)
            simulator = runtime.device(backend).simulator
            simulator.randomize(seed=seed, corrupt=0.5, exhaust_memory=0.1)
            return [type(model.submit(rows(0)).exception()) for _ in range(60)]

    assert failures(1) == failures(1) != failures(2)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("stall", {"seconds": -1}),
        ("corrupt", {"times": 1.5}),
        ("unplug", {"after": -1}),
        ("randomize", {"corrupt": 5}),
    ],
)
def test_a_bad_argument_is_named(method, arguments):
    (name,) = arguments
    with runtime_with("emu") as runtime, pytest.raises(calrt.InputError, match=name):
        getattr(runtime.device("emu").simulator, method)(**arguments)


def test_ten_thousand_requests_under_seeded_faults_on_a_pool():
    requests = rows(0, 10_000)
    expected = np.maximum(requests @ WEIGHTS, 0)
    options = {"pcie_sim": {"count": 2, "watchdog": 0.005}, "usb_sim": {"watchdog": 0.005}}
    with calrt.Runtime(threads=2, options=options) as runtime:
        model = runtime.load_sync(dense_model(), device=["pcie_sim", "usb_sim"])
        devices = [runtime.device(name) for name in model.devices]
        at_start = [device.memory().used for device in devices]
        for device in devices:
            device.simulator.randomize(
                seed=7, unplug=0.003, stall=0.005, corrupt=0.15, exhaust_memory=0.005
            )

        def client(first):
            outcomes = collections.Counter()
            for start in range(first, len(requests), 100):
                window = range(start, start + 25)
                futures = [model.submit(requests[n : n + 1]) for n in window]
                for n, future in zip(window, futures, strict=True):
                    try:
                        error = np.abs(future.result(60)["y"] - expected[n]).max()
                        outcomes["right" if error < 1e-4 else "wrong"] += 1
                    except calrt.DeviceError:
                        outcomes["typed error"] += 1
            return outcomes

        with concurrent.futures.ThreadPoolExecutor(4) as clients:
            outcomes = sum(clients.map(client, range(0, 100, 25)), collections.Counter())

        assert outcomes["right"] + outcomes["typed error"] == 10_000
        assert outcomes["right"] > 9_990  # Only a request that all three devices fail is lost.
        struck = collections.Counter()
        for device in devices:
            struck.update(device.simulator.stats().faults)
            device.simulator.clear_faults()
            # A buffer request is pinned, so it has a device that has just come back configured.
            with model.input_buffer({"x": (1, 16)}, device=device.name) as inputs:
                inputs["x"].write(requests[:1])
                with model.output_buffer(inputs) as outputs:
                    model.infer_buffers_sync(inputs, outputs)
        assert len(struck) == 4 and min(struck.values()) > 10
        assert [device.memory().used for device in devices] == at_start
        model.unload().result()
        assert [device.memory().used for device in devices] == [0, 0, 0]
