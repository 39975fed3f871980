"""`calrt serve` as a process of its own, used through the real tritonclient and plain sockets."""

import contextlib
import http.client
import json
import signal
import socket

import httpx
import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import calrt_async as calrt
from tests.serve import models
from tests.serve.clients import HOST, calrt_serve, metric, triton_input, wait_until
from tests.serve.models import WEIGHTS

QUEUE_SIZE = 2
X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modèles")
    onnx.save(models.linear(), folder / "linear.onnx")
    onnx.save(models.count(), folder / "count.onnx")
    echoes = {datatype: models.echo(datatype) for datatype in models.ONNX_TYPES}
    calrt.Calbin.create(folder / "echoes.calbin", echoes).close()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ["--threads", 1, "--queue-size", QUEUE_SIZE, "--max-body-mb", 1]
    with calrt_serve(*folder.iterdir(), *options) as process:
        yield process


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"{HOST}:{server.port}") as client:
        yield client


@pytest.fixture
def web(server):
    with httpx.Client(base_url=f"http://{HOST}:{server.port}", trust_env=False, timeout=60) as web:
        yield web


def start_endless_request(server):
    connection = http.client.HTTPConnection(HOST, server.port)
    connection.request("POST", "/v2/models/count/infer", json.dumps(models.count_request(2**60)))
    return contextlib.closing(connection)


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("linear")
    assert client.is_model_ready("linear", "1")
    assert not client.is_model_ready("linear", "2")
    assert not client.is_model_ready("missing")
    assert client.get_server_metadata() == {
        "name": "calrt-async",
        "version": calrt.__version__,
        "extensions": [
            "binary_tensor_data",
            "model_configuration",
            "model_repository",
            "statistics",
        ],
    }
    assert client.get_model_metadata("linear") == {
        "name": "linear",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [-1, 2]},
            {"name": "negated", "datatype": "FP32", "shape": [-1, 3]},
        ],
    }


def extremes(datatype):
    dtype = np.dtype(triton_to_np_dtype(datatype))
    if datatype == "BYTES":
        values = ["", "naïve 猫", 'a"\\\n', "\0z"]
    elif datatype == "BOOL":
        values = [True, False, False, True]
    elif dtype.kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        values = [0.1, -np.inf, np.nan, 6e-8]
    return np.array(values, dtype).reshape(2, 2)


@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize(
    ("datatype", "binary"),
    [(name, True) for name in models.ONNX_TYPES]
    # tritonclient sends BF16 only as binary.
    + [(name, False) for name in models.ONNX_TYPES if name != "BF16"],
)
def test_every_datatype_comes_back_exactly(client, datatype, binary, rows):
    x = extremes(datatype)[:rows]
    wanted = [triton.InferRequestedOutput("y", binary_data=binary)]
    y = client.infer(datatype, [triton_input(x, binary=binary)], outputs=wanted).as_numpy("y")
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    if datatype == "BYTES":
        assert [text.decode() if binary else text for text in y.flat] == list(x.flat)
    else:
        assert y.tobytes() == x.tobytes()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_all_outputs_by_default(client, compression):
    result = client.infer(
        "linear", [triton_input(X)], request_id="7", request_compression_algorithm=compression
    )
    assert result.get_response()["id"] == "7"
    np.testing.assert_allclose(result.as_numpy("y"), X @ WEIGHTS, rtol=1e-5)
    np.testing.assert_array_equal(result.as_numpy("negated"), -X)


def test_selected_outputs_each_in_its_own_form(client):
    negated = triton.InferRequestedOutput("negated", binary_data=False)
    alone = client.infer("linear", [triton_input(X)], outputs=[negated])
    assert alone.as_numpy("y") is None
    both = client.infer(
        "linear", [triton_input(X)], "1", outputs=[negated, triton.InferRequestedOutput("y")]
    )
    assert ["data" in output for output in both.get_response()["outputs"]] == [True, False]
    np.testing.assert_array_equal(both.as_numpy("negated"), -X)
    np.testing.assert_allclose(both.as_numpy("y"), X @ WEIGHTS, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "x", "output", "status", "cause"),
    [
        ("missing", X, ("y",), "404", "no model 'missing'"),
        ("linear", X.T, ("y",), "400", "'x'"),
        ("linear", X, ("z",), "400", "no output 'z'"),
        ("linear", X, ("y", True, 2), "400", "'classification' is not supported"),
        ("linear", np.zeros((500_000, 3), np.float32), ("y",), "413", "1,048,576 bytes"),
    ],
)
def test_errors_reach_the_client_and_the_next_request_works(
    client, model, x, output, status, cause
):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        client.infer(model, [triton_input(x)], outputs=[triton.InferRequestedOutput(*output)])
    assert caught.value.status() == status
    np.testing.assert_array_equal(client.infer("linear", [triton_input(X)]).as_numpy("negated"), -X)


def test_binds_to_loopback(server):
    connections = psutil.Process(server.pid).net_connections()
    assert [c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN] == [HOST]


def test_full_queue_answers_429_and_disconnects_cancel(server, web):
    with contextlib.ExitStack() as clients:
        clients.enter_context(start_endless_request(server))
        wait_until(lambda: metric(web, "calrt_running_requests", "count") == 1)
        for _ in range(QUEUE_SIZE):
            clients.enter_context(start_endless_request(server))
        wait_until(lambda: metric(web, "calrt_queued_requests", "count") == QUEUE_SIZE)
        refused = web.post("/v2/models/count/infer", json=models.count_request(1))
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert web.post("/v2/models/count/infer", content=b"never parsed").status_code == 429
    wait_until(lambda: metric(web, "calrt_requests_total", "count", "499") == 1 + QUEUE_SIZE)
    # The only thread is free again, so the endless requests have really stopped.
    answer = web.post("/v2/models/count/infer", json=models.count_request(5))
    assert answer.json()["outputs"][0]["data"] == [5]


def test_sigterm_drains(folder):
    body = json.dumps(models.count_request(1000)).encode()
    head = (
        f"POST /v2/models/count/infer HTTP/1.1\r\nHost: {HOST}\r\n"
        f"Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n"
    )

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, server.port)) != 0

    with (
        calrt_serve(folder / "count.onnx") as server,
        socket.create_connection((HOST, server.port), timeout=60) as connection,
    ):
        connection.sendall(head.encode())
        assert b"100 Continue" in connection.recv(100)
        server.send_signal(signal.SIGTERM)
        wait_until(refuses_connections)
        connection.sendall(body)
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            assert json.load(response)["outputs"][0]["data"] == [1000]
        assert server.wait(60) == 0
