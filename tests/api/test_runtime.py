"""The public API on the real engine and the bundled backends."""

import asyncio
import json
import threading
import time
import weakref

import anyio
import numpy as np
import onnx
import psutil
import pytest
import trio

import calrt_async as calrt
from calrt_async import demo
from tests.support.gated_backend import DOUBLE, GatedBackend, tagged, until, until_sync
from tests.support.models import parse_model, run_onnxruntime

RELU = parse_model("g (float[N] x) => (float[N] y) { y = Relu(x) }")
IDENTITY = parse_model("g (float[A,B] x) => (float[A,B] y) { y = Identity(x) }")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
def runtime():
    with calrt.Runtime(threads=2, options={"PCIe_sim": {"count": 2}}) as runtime:
        yield runtime


@pytest.fixture(params=["xg", "emu", "pcie_sim", "usb_sim", "zynqmp"])
def device(request):
    return request.param


@pytest.mark.anyio
async def test_async_needs_spare_threads():
    x = np.float32([-1, 0.1, np.inf, 3])
    async with calrt.Runtime(threads=1) as runtime:
        model = await runtime.load(RELU)
        results = [await model.infer(x), await model.submit(x), model.infer_sync(x)]
    assert {y["y"].tobytes() for y in results} == {np.maximum(x, 0).tobytes()}


@pytest.mark.anyio
async def test_memory_layout_misread(runtime, device):
    model = await runtime.load(IDENTITY, device=device)
    base = np.arange(16, dtype=np.float32).reshape(4, 4)
    read_only = np.frombuffer(base.tobytes(), np.float32).reshape(4, 4)
    for x in (base, base.T, base[::-1, ::-1], np.broadcast_to(base[1], (4, 4)), read_only):
        for outputs in (await model.infer(x), await model.submit(x)):
            np.testing.assert_array_equal(outputs["y"], x, strict=True)


@pytest.mark.anyio
async def test_lossy_cast(runtime):
    model = await runtime.load(parse_model("g (int32[1] n) => (int32[1] y) { y = Identity(n) }"))
    with pytest.raises(calrt.InputError, match=r"'n'.*int64.*int32"):
        await model.infer(np.int64([2**40]))
    with pytest.raises(calrt.InputError, match=r"'n'.*float32.*int32"):
        model.submit(np.float32([1]))
    assert (await model.infer([7]))["y"].tolist() == [7]


@pytest.mark.anyio
async def test_outputs_overwritten(runtime, device):
    graph = parse_model(
        """g (float[2] x) => (float[2] y, float[2] same, float[2] twin, float[2] fixed)
        { y = Add(x, w) same = Identity(x) twin = Identity(y) fixed = Identity(w) }""",
        w=np.float32([10, 20]),
    )
    model = await runtime.load(graph, device=device)
    x = np.float32([1, 2])
    await model.infer(x)
    kept, spoilt = await model.infer(x), await model.infer(x)
    assert list(kept) == ["y", "same", "twin", "fixed"]
    for value, y in enumerate(spoilt.values()):
        y[:] = value
    later = await model.infer(2 * x)
    assert [y[0] for y in spoilt.values()] == [0, 1, 2, 3]
    assert [y.tolist() for y in kept.values()] == [[11, 22], [1, 2], [11, 22], [10, 20]]
    assert [y.tolist() for y in later.values()] == [[12, 24], [2, 4], [12, 24], [10, 20]]


@pytest.mark.anyio
async def test_too_many_threads():
    before = set(threading.enumerate())

    def new_threads():  # trio starts one of its own at a time of its choosing
        return [each for each in set(threading.enumerate()) - before if "Trio" not in each.name]

    images = demo.held_out()[0]
    async with calrt.Runtime(threads=2) as runtime, anyio.create_task_group() as group:
        models = [await runtime.load(demo.MODEL) for _ in range(4)]
        for model in 3 * models:
            group.start_soon(model.infer, images)
        await until(lambda: runtime.stats().completed == 12)
        await until(lambda: len(new_threads()) == 2)
        workers = {thread.native_id for thread in new_threads()}

        def comes_to_rest():
            used = [thread for thread in psutil.Process().threads() if thread.id in workers]
            time.sleep(0.1)
            return used == [thread for thread in psutil.Process().threads() if thread.id in workers]

        until_sync(comes_to_rest)


def test_wrongly_declared_output_runs_as_on_onnxruntime(runtime):
    graph = parse_model("g (float[N] x) => (float[1] y) { y = Relu(x) }")
    model = runtime.load_sync(graph)
    for size in (3, 1, 5):
        feed = {"x": np.ones(size, np.float32)}
        (expected,) = run_onnxruntime(graph, feed)
        np.testing.assert_array_equal(model.infer_sync(feed)["y"], expected, strict=True)


def test_devices_are_chosen_by_name_backend_list_type_or_path(runtime):
    def chosen(device):
        return runtime.load_sync(RELU, device=device).devices

    assert chosen(None) == (runtime.devices()[0].name,) == ("xg:0",)
    assert chosen("PCIE_sim") == ("pcie_sim:0", "pcie_sim:1")
    assert chosen(["pcie_sim:1", " Emu", "emu:0"]) == ("pcie_sim:1", "emu:0")
    second = runtime.device("pcie_sim:1")
    assert chosen(second) == chosen([second.info]) == ("pcie_sim:1",)
    assert runtime.device(path=second.info.path) is second
    assert runtime.device(type="USB").name == "usb_sim:0"
    for bad in ("gpu", "pcie_sim:2", [], 0):
        with pytest.raises(calrt.InputError, match="the devices are: xg:0"):
            chosen(bad)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"options": ["xg"]}, "options"),
        ({"options": {"gpu": {}}}, "unknown backend 'gpu'.*pcie_sim"),
        ({"options": {"emu": 2}}, "mapping"),
        ({"options": {"pcie_sim": {"cuont": 2}}}, "count"),
    ],
)
def test_bad_runtime_arguments_fail_at_once(arguments, message):
    with pytest.raises(calrt.InputError, match=message):
        calrt.Runtime(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queue_size": 0}, "queue_size"),
        ({"max_batch": -1}, "max_batch"),
        ({"max_wait": float("inf")}, "max_wait"),
        ({"disable": ["speed"]}, "the optimisations are: .*fuse"),
        ({"expose": ["ghost"]}, "ghost"),
    ],
)
def test_bad_load_options_name_the_cause(runtime, options, message):
    with pytest.raises(calrt.InputError, match=message):
        runtime.load_sync(RELU, **options)


def test_intermediate_tensors_can_be_exposed(runtime):
    graph = parse_model("g (float[2] x) => (float[2] y) { h = Neg(x) y = Relu(h) }")
    for expose in (True, ["h"]):
        outputs = runtime.load_sync(graph, expose=expose, disable=["fuse"]).infer_sync([1, -2])
        assert {name: y.tolist() for name, y in outputs.items()} == {"y": [0, 2], "h": [-1, 2]}


def test_memory_of_a_finished_request_is_not_kept(runtime):
    model = runtime.load_sync(RELU)
    result = weakref.ref(model.submit(np.ones(4, np.float32)).result()["y"])
    until_sync(lambda: result() is None)


def test_timing_and_stats_account_for_every_request():
    backend = GatedBackend()

    def slow_link(request):
        time.sleep(0.02)
        request.transfer_time, request.modelled_time = 0.015, 7.0

    backend.actions[1] = slow_link
    with calrt.Runtime(plugins=[backend], entry_points=False) as runtime:
        model, unused = runtime.load_sync(DOUBLE), runtime.load_sync(DOUBLE)
        gate = backend.gate(1)
        slow, behind = model.submit(tagged(1)), model.submit(tagged(2))
        gate.open()
        assert (slow.result().timing.transfer, slow.result().timing.modelled) == (0.015, 7.0)
        assert slow.result().timing.compute >= 0.005
        assert behind.result().timing.queue >= 0.02
        assert behind.result().timing.modelled is None
        stats = model.stats()
        assert stats == runtime.stats() == runtime.device().stats()
        assert (stats.submitted, stats.completed) == (2, 2)
        assert 0.02 <= stats.latency_p50 <= stats.latency_p99
        assert (unused.stats().submitted, unused.stats().latency_p50) == (0, None)


def test_trace_nests_steps_in_runs_in_requests(runtime, tmp_path):
    model, image = runtime.load_sync(demo.MODEL), demo.held_out()[0][:1]
    with runtime.trace(tmp_path / "trace.json"):
        model.submit(image).result()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    begin, end = (event for event in events if event.get("cat") == "request")
    (run,) = (event for event in events if event.get("cat") == "run")
    steps = [event for event in events if event.get("cat") == "step"]
    assert begin["args"]["outcome"] == "completed"
    assert begin["ts"] <= run["ts"] <= steps[0]["ts"] <= steps[-1]["ts"] <= end["ts"]
    assert sum(step["args"]["flops"] for step in steps) > 0
    with pytest.raises(calrt.InputError, match="folder"), runtime.trace(tmp_path / "no" / "t"):
        pass


def test_default_runtime_loads_once_survives_loops_and_notices_a_new_file(tmp_path, caplog):
    path = tmp_path / "model.onnx"
    onnx.save(RELU, path)

    async def many():
        quitter = asyncio.create_task(calrt.infer(path, [0]))
        await asyncio.sleep(0)
        quitter.cancel()
        return await asyncio.gather(*(calrt.infer(str(path), [-n, n]) for n in range(8)))

    with caplog.at_level("INFO", "calrt_async.runtime"):
        for _ in range(2):
            assert [y["y"].tolist() for y in asyncio.run(many())] == [[0, n] for n in range(8)]
        assert trio.run(calrt.infer, path, [-1])["y"] == 0
    assert caplog.text.count("loaded") == 1
    onnx.save(parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }"), path)
    assert calrt.infer_sync(path, [-1])["y"] == 1
    with pytest.raises(calrt.ModelError, match=r"absent\.onnx"):
        calrt.infer_sync(tmp_path / "absent.onnx", [1])


def test_every_public_name_resolves():
    assert all(getattr(calrt, name) is not None for name in calrt.__all__)
    assert {"infer", "Runtime", "Future", "QueueFullError"} <= set(calrt.__all__)
