"""The ASGI app in this process: the protocol's details, limits, and mounting."""

import contextlib
import gzip
import json
import struct

import anyio
import fastapi
import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.serve import bodies, budget, create_app, protocol
from tests.serve import models
from tests.serve.models import WEIGHTS, tensor

INFER = "/v2/models/linear/infer"
GOOD = {"inputs": [tensor()]}


def assert_good(response):
    assert response.status_code == 200, response.text
    np.testing.assert_allclose(response.json()["outputs"][0]["data"], [1, 2, 3] @ WEIGHTS, 1e-5)


def post_binary(client, model, request, data):
    header = json.dumps(request).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    return client.post(f"/v2/models/{model}/infer", content=header + data, headers=headers)


def binary_tensor(datatype, shape, size):
    return tensor("x", shape, datatype, None, parameters={"binary_data_size": size})


def test_response_has_the_protocols_fields(client):
    response = client.post(INFER, json=GOOD | {"id": "é1", "outputs": [{"name": "negated"}]})
    assert response.json() == {
        "model_name": "linear",
        "model_version": "1",
        "id": "é1",
        "outputs": [{"name": "negated", "datatype": "FP32", "shape": [1, 3], "data": [-1, -2, -3]}],
    }


@pytest.mark.parametrize(
    "body",
    [
        json.dumps({"inputs": [tensor(data=[[1.0, 2, 3e0]])]}),
        json.dumps({"inputs": [tensor(datatype="fp32")]}),
        json.dumps(GOOD | {"id": None, "outputs": None, "parameters": None}),
        json.dumps(GOOD | {"outputs": [], "parameters": {"content_type": "np"}, "other": 1}),
        "\ufeff\r\n" + json.dumps(GOOD, indent="\t").replace("\n", "\r\n") + "\r\n\r\n",
    ],
    ids=["nested", "lower case", "nulls", "unknown fields", "saved on Windows"],
)
def test_forms_that_clients_really_send(client, body):
    assert_good(client.post(INFER, content=body.encode()))


@pytest.mark.parametrize(
    ("model", "inputs", "cause"),
    [
        ("linear", [], "'x'"),
        ("linear", [tensor(name="z")], "'z'"),
        ("linear", [tensor(), tensor()], "'x' is given twice"),
        ("linear", [tensor(shape=[3, 1])], "'x'"),
        ("linear", [tensor(shape=[-1, 3])], "inputs.0.shape.0"),
        ("linear", [tensor(shape=[1] * 33)], "at most 32"),
        ("linear", [tensor(shape=[2**62, 0], data=[])], "the limit is"),
        ("linear", [tensor(datatype="float32")], "FP32"),
        ("linear", [tensor(data=[1, 2])], "needs 3 elements, not 2"),
        ("linear", [tensor(data=[[1], [2], [3]])], "nested data does not have shape [1, 3]"),
        ("linear", [tensor(data=[1, None, 3])], "null is not a value of type FP32"),
        ("linear", [tensor(data=[1, "2", 3])], '"2" is not a value of type FP32'),
        ("linear", [tensor(data=None)], "neither data nor"),
        ("linear", [tensor(data=[1, 2, 1e39])], "out of range for FP32"),
        ("linear", [7], "inputs.0: Input should be an object"),
        ("FP16", [tensor(datatype="FP16", data=[1, 2, 70000])], "out of range for FP16"),
        ("BF16", [tensor(datatype="BF16", data=[1, 2, 1e39])], "out of range for BF16"),
        ("UINT8", [tensor(datatype="UINT8", data=[1, 2, -1])], "out of range for UINT8"),
        ("INT32", [tensor(datatype="INT32", data=[1, 2, 2**40])], "out of range for INT32"),
        ("INT32", [tensor(datatype="INT32", data=[1, 2, 2.5])], "2.5 is not a value"),
        ("INT32", [tensor(datatype="FP32", data=[1, 2, 2.5])], "int32"),
        ("BOOL", [tensor(datatype="BOOL", data=[True, False, 2])], "2 is not a value"),
        (
            "lookup",
            [tensor("index", [1], "INT64", [3]), tensor("scale", [], data=[1])],
            "out of range",
        ),
    ],
)
def test_bad_input_answers_400_with_the_cause(client, model, inputs, cause):
    response = client.post(f"/v2/models/{model}/infer", json={"inputs": inputs})
    assert response.status_code == 400
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("datatype", "size", "data", "cause"),
    [
        ("FP32", 8, bytes(4), "4 bytes are left"),
        ("FP32", 4, bytes(4), "needs 8 bytes, not 4"),
        ("FP32", 8, bytes(9), "belong to no input"),
        ("BYTES", 4, bytes(4), "needs 2 strings, not 1"),
        ("BYTES", 5, struct.pack("<I", 2**32 - 1) + b"a", "past the end"),
        ("BYTES", 9, bytes(4) + struct.pack("<I", 1) + b"\xff", "string 1 is not UTF-8"),
    ],
)
def test_bad_binary_data_answers_400_with_the_cause(client, datatype, size, data, cause):
    request = {"inputs": [binary_tensor(datatype, [1, 2], size)]}
    response = post_binary(client, datatype, request, data)
    assert response.status_code == 400
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("content", "headers", "status", "cause"),
    [
        (b"", {}, 400, "not valid JSON"),
        (b"[" * 100_000, {}, 400, "recursion limit"),
        (b"[%b0]" % (b"[]," * 2_000_000), {}, 400, "more than 2,000,000 arrays"),
        (b"{}", {"Inference-Header-Content-Length": "3"}, 400, "past the body's 2 bytes"),
        (b"{}", {"Inference-Header-Content-Length": "-1"}, 400, "a number of bytes"),
        (b"{}{}", {"Content-Encoding": "gzip"}, 400, "damaged"),
        (gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}, 400, "cut short"),
        (b"{}", {"Content-Encoding": "br"}, 415, "'br'"),
    ],
    ids=[
        "empty",
        "deep",
        "wide",
        "long header",
        "negative header",
        "not gzip",
        "short gzip",
        "brotli",
    ],
)
def test_bad_body(client, content, headers, status, cause):
    response = client.post(INFER, content=content, headers=headers)
    assert response.status_code == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize("other", ["0", "NaN", "Infinity", "-Infinity"])
@pytest.mark.parametrize(
    ("datatype", "largest", "too_large"),
    [
        ("FP16", 65504.0, "65520"),
        ("BF16", 255 * 2.0**120, "3.4e38"),
        ("FP32", (2**24 - 1) * 2.0**104, "3.403e38"),
        ("FP64", (2**53 - 1) * 2.0**971, "1.8e308"),
    ],
)
def test_only_the_word_infinity_is_infinite(client, datatype, largest, too_large, other):
    def post(number):
        request = json.dumps({"inputs": [tensor("x", [1, 2], datatype, "DATA")]})
        body = request.replace('"DATA"', f"[{other}, {number}]")
        return client.post(f"/v2/models/{datatype}/infer", content=body).json()

    np.testing.assert_array_equal(post(largest)["outputs"][0]["data"], [float(other), largest])
    for number in (too_large, f"-{too_large}", "1e999", "-1e999", "9" * 400):
        assert post(number) == {"error": f"input 'x': a value is out of range for {datatype}"}


def test_the_word_infinity_in_a_string_stays(client):
    request = {"inputs": [tensor("x", [1, 1], "BYTES", ["-Infinity"])]}
    (y,) = client.post("/v2/models/BYTES/infer", json=request).json()["outputs"]
    assert y["data"] == ["-Infinity"]


def test_any_nonzero_byte_is_true(client):
    request = {"inputs": [binary_tensor("BOOL", [1, 2], 2)]}
    request["parameters"] = {"binary_data_output": True}
    assert post_binary(client, "BOOL", request, b"\x07\x00").content.endswith(b"}\x01\x00")


def test_large_json_is_exact(client):
    x = np.random.default_rng(0).standard_normal((3, 20_000), np.float32)
    request = {"inputs": [tensor(shape=x.shape, data=x.tolist())]}
    (y,) = client.post("/v2/models/FP32/infer", json=request).json()["outputs"]
    np.testing.assert_array_equal(np.float32(y["data"]).reshape(y["shape"]), x)


@pytest.mark.parametrize(
    "path",
    ["/v2/repository/models/x/load", "/v2/models/..%2Fmodel.onnx/infer", "/v2/models/a/infer"],
)
def test_no_route_loads_a_model(client, path):
    response = client.post(path, json=GOOD)
    assert response.status_code == 404
    assert response.json()["error"]


def test_metrics_count_by_model_and_status(served):
    client = TestClient(create_app(served))
    for request in (GOOD, GOOD, {}):
        client.post(INFER, json=request)
    client.post("/v2/models/unknown/infer", json=GOOD)
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert samples["calrt_requests_total", "linear", "200"] == 2
    assert samples["calrt_requests_total", "linear", "400"] == 1
    assert samples["calrt_request_seconds_count", "linear"] == 2
    assert not any("unknown" in key for key in samples)


def test_metrics_show_the_health_of_a_pool():
    with calrt.Runtime(options={"emu": {"count": 3}}) as runtime:
        model = runtime.load_sync(models.linear(), device="emu")
        runtime.device("emu:0").simulator.corrupt(times=None)
        runtime.device("emu:2").simulator.unplug()
        client = TestClient(create_app({"linear": model}))
        assert {client.post(INFER, json=GOOD).status_code for _ in range(5)} == {200}
        families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert samples["calrt_retried_requests_total", "linear"] >= 3
    states = {
        key[1:] for key, value in samples.items() if key[0] == "calrt_device_health" and value
    }
    assert states == {("emu:0", "out"), ("emu:1", "healthy"), ("emu:2", "lost")}


def test_mounts_in_fastapi_before_its_models_load():
    loaded = {}

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with calrt.Runtime(threads=1) as runtime:
            loaded["linear"] = await runtime.load(models.linear())
            yield

    app = fastapi.FastAPI(lifespan=lifespan)
    app.mount("/ml", create_app(loaded))
    client = TestClient(app)
    assert client.get("/ml/v2/health/ready").status_code == 503
    with client:
        assert client.get("/ml/v2/health/ready").status_code == 200
        assert_good(client.post(f"/ml{INFER}", json=GOOD))
    assert client.post(f"/ml{INFER}", json=GOOD).status_code == 503


def test_device_loss_answers_503_until_replug():
    with calrt.Runtime(threads=1) as runtime:
        model = runtime.load_sync(models.linear(), device="usb_sim")
        client = TestClient(create_app({"linear": model}))
        runtime.device("usb_sim").simulator.unplug()
        assert client.get("/v2/health/live").status_code == 200
        assert client.get("/v2/health/ready").status_code == 503
        assert client.get("/v2/models/linear/ready").json() == {"name": "linear", "ready": False}
        assert client.post(INFER, json=GOOD).status_code == 503
        runtime.device("usb_sim").simulator.replug()
        assert client.get("/v2/health/ready").status_code == 200
        assert_good(client.post(INFER, json=GOOD))


def test_a_failing_plugin_answers_500_and_is_logged(caplog):
    class Faulty:
        @hookimpl(wrapper=True)
        def calrt_infer(self):
            yield
            raise OSError("the driver gave up")

    with calrt.Runtime(threads=1, plugins=[Faulty()]) as runtime:
        client = TestClient(create_app({"linear": runtime.load_sync(models.linear())}))
        response = client.post(INFER, json=GOOD)
    assert response.status_code == 500
    assert "the driver gave up" in response.json()["error"]
    assert "the driver gave up" in caplog.text


def test_an_unforeseen_failure_answers_json(served, monkeypatch):
    def encode_response(*args):
        raise MemoryError

    monkeypatch.setattr(protocol, "encode_response", encode_response)
    response = TestClient(create_app(served), raise_server_exceptions=False).post(INFER, json=GOOD)
    assert response.status_code == 500
    assert "MemoryError" in response.json()["error"]


def async_client(served, **options):
    transport = httpx.ASGITransport(create_app(served, **options))
    return httpx.AsyncClient(transport=transport, base_url="http://test")


@pytest.mark.anyio
@pytest.mark.parametrize(("headers", "most_read"), [({"Content-Length": "100000"}, 0), ({}, 11)])
async def test_413_comes_before_the_body_is_read_whole(served, headers, most_read):
    read = []

    async def chunks():
        for index in range(1000):
            read.append(index)
            yield bytes(100)

    async with async_client(served, max_body_bytes=1000) as client:
        response = await client.post(INFER, content=chunks(), headers=headers)
        assert (response.status_code, len(read)) == (413, most_read)
        assert "1,000 bytes" in response.json()["error"]
        assert_good(await client.post(INFER, json=GOOD))


def test_the_limit_holds_after_decompression(served):
    client = TestClient(create_app(served, max_body_bytes=1000))
    body = gzip.compress(json.dumps(GOOD).encode().ljust(100_000))
    assert len(body) < 1000
    assert client.post(INFER, content=body, headers={"Content-Encoding": "gzip"}).status_code == 413


@pytest.mark.anyio
async def test_bodies_held_at_once_are_bounded(served):
    finish = anyio.Event()

    async def upload_slowly(task_status):
        async def chunks():
            yield json.dumps(GOOD).encode().ljust(1000)
            task_status.started()
            await finish.wait()

        assert_good(await client.post(INFER, content=chunks()))

    async with async_client(served, max_body_bytes=1000) as client:
        async with anyio.create_task_group() as tasks:
            for _ in range(bodies.LARGEST_BODIES_HELD):
                await tasks.start(upload_slowly)
            assert (await client.post(INFER, json=GOOD)).status_code == 429
            finish.set()
        assert_good(await client.post(INFER, json=GOOD))


@pytest.mark.anyio
async def test_a_stalled_upload_answers_408(served, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.01)

    async def chunks():
        yield b"{"
        await anyio.sleep_forever()

    async with async_client(served) as client:
        assert (await client.post(INFER, content=chunks())).status_code == 408


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("first", "later", "status"),
    [(0, 1, 200), (budget.STEP_BYTES, 1, 408), (0, budget.STEP_BYTES, 200)],
)
async def test_a_large_upload_may_not_trickle(served, monkeypatch, first, later, status):
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.2)

    async def chunks():
        yield json.dumps(GOOD).encode().ljust(first)
        for _ in range(15):
            await anyio.sleep(0.02)  # the pace is what is tested
            yield b" " * later

    async with async_client(served) as client:
        assert (await client.post(INFER, content=chunks())).status_code == status


@pytest.mark.anyio
async def test_cancelling_the_handler_cancels_the_inference(served):
    """Ray's proxy, and timeout middleware, cancel the task rather than report a disconnect."""
    model = served["count"]
    before = model.stats()
    async with async_client(served) as client, anyio.create_task_group() as tasks:
        request = models.count_request(2**60)
        tasks.start_soon(lambda: client.post("/v2/models/count/infer", json=request))
        await anyio.wait_all_tasks_blocked()
        assert model.stats().submitted == before.submitted + 1
        tasks.cancel_scope.cancel()
    assert model.stats().cancelled == before.cancelled + 1
