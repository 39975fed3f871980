"""Triton's calls for configuration, the repository and statistics, through the real client."""

import json
import time

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from onnx import helper
from starlette.testclient import TestClient
from tritonclient.utils import InferenceServerException

from calrt_async.serve import create_app
from tests.serve import models
from tests.serve.clients import HOST, calrt_serve, triton_input

X = np.float32([[1, 2, 3], [4, 5, 6]])


def classifier():
    """It ends in a ZipMap, as scikit-learn's do by default."""
    ml, labels = "ai.onnx.ml", ["cat", "dog"]
    weights = {"coefficients": [1.0, 0, 0, 0, 0, 1], "intercepts": [0.0, 0]}
    nodes = [
        helper.make_node(
            "LinearClassifier",
            ["x"],
            ["label", "scores"],
            domain=ml,
            classlabels_strings=labels,
            **weights,
        ),
        helper.make_node("ZipMap", ["scores"], ["shares"], domain=ml, classlabels_strings=labels),
    ]
    share = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    shares = helper.make_sequence_type_proto(
        helper.make_map_type_proto(onnx.TensorProto.STRING, share)
    )
    outputs = [
        helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [None]),
        helper.make_value_info("shares", shares),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 3])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(ml, 1)]
    return helper.make_model(helper.make_graph(nodes, "g", [x], outputs), opset_imports=opsets)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    sources = {"linear": models.linear(), "stats": models.count(), "pets": classifier()}
    for name, model in sources.items():
        onnx.save(model, folder / f"{name}.onnx")
    # A batch of four rows fills long before it would be given up on.
    options = ["--max-batch=4", "--model-set=linear.max-wait-ms=60000", "--threads=1"]
    with (
        calrt_serve(*sorted(folder.iterdir()), *options) as server,
        triton.InferenceServerClient(f"{HOST}:{server.port}", concurrency=2) as client,
    ):
        assert "'stats' is served unbatched" in server.printed
        yield client


def test_config(client):
    batched, single = client.get_model_config("linear", "1"), client.get_model_config("stats")
    assert (batched["max_batch_size"], single["max_batch_size"]) == (4, 0)
    assert batched["output"][0] == {"name": "y", "data_type": "TYPE_FP32", "dims": [2]}
    assert batched["dynamic_batching"]["max_queue_delay_microseconds"] == 60_000_000
    assert (single["input"][0]["dims"], "dynamic_batching" in single) == ([], False)
    assert client.get_model_config("pets")["output"][0]["data_type"] == "TYPE_STRING"


def test_the_repository_is_listed_but_not_controlled(client):
    assert client.get_model_repository_index() == [
        {"name": name, "version": "1", "state": "READY"} for name in ("linear", "pets", "stats")
    ]
    for control in (client.load_model, client.unload_model):
        with pytest.raises(InferenceServerException, match="no request loads or unloads"):
            control("linear")
    assert client.is_model_ready("linear")


def test_statistics_count_rows_and_runs(client):
    start = time.time()
    for request in [client.async_infer("linear", [triton_input(X)]) for _ in range(2)]:
        request.get_result()
    with pytest.raises(InferenceServerException):
        client.infer("linear", [triton_input(X.T)])
    (stats,) = client.get_inference_statistics("linear")["model_stats"]
    assert (stats["inference_count"], stats["execution_count"]) == (4, 1)
    success, fail, compute = map(stats["inference_stats"].get, ("success", "fail", "compute_infer"))
    assert (success["count"], fail["count"], compute["count"]) == (2, 1, 2)
    assert 0 < compute["ns"] < success["ns"]
    assert start - 1 < stats["last_inference"] / 1e3 < time.time() + 1
    assert client.get_inference_statistics()["model_stats"][0] == stats


def test_a_model_may_be_named_stats(client):
    assert client.get_model_metadata("stats")["inputs"][0]["name"] == "n"
    assert len(client.get_inference_statistics()["model_stats"]) == 3
    assert [x["name"] for x in client.get_inference_statistics("stats")["model_stats"]] == ["stats"]


def test_a_classifier_with_a_zipmap(client):
    result = client.infer("pets", [triton_input(X)])
    assert list(result.as_numpy("label")) == [b"dog", b"dog"]
    assert json.loads(result.as_numpy("shares")[1]) == {"cat": 4, "dog": 6}


def test_the_index_tells_what_is_not_ready(runtime):
    client = TestClient(create_app({"m": (model := runtime.load_sync(models.linear()))}))
    model.unload()
    assert client.post("/v2/repository/index").json()[0]["state"] == "UNAVAILABLE"
    assert client.post("/v2/repository/index", json={"ready": True}).json() == []
    for body in (b"[]", b"{", b'{"ready": 1}'):
        assert client.post("/v2/repository/index", content=body).status_code == 400
