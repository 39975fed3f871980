import json

import pytest
from starlette.testclient import TestClient

import calrt_async as calrt
from calrt_async.serve import create_app
from tests.support.models import relabelling_model


@pytest.fixture(scope="module")
def client():
    with calrt.Runtime(threads=1) as runtime:
        app = create_app({"m": runtime.load_sync(relabelling_model())})
        with TestClient(app) as client:
            yield client


def ask(client, *texts):
    x = {"name": "x", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    return client.post("/v2/models/m/infer", json={"inputs": [x]})


def test_maps_travel_as_json_in_strings(client):
    described = client.get("/v2/models/m").json()
    assert described["inputs"] == [{"name": "x", "datatype": "BYTES", "shape": [1]}]
    assert described["outputs"] == [{"name": "y", "datatype": "BYTES", "shape": [-1]}]
    (y,) = ask(client, '{"2": 0.5, "9": 1}').json()["outputs"]
    assert [json.loads(text) for text in y["data"]] == [{"seven": 0, "two": 0.5}]


@pytest.mark.parametrize("texts", [["{"], ["[1]"], ['{"a": 1}'], ['{"2": "a"}'], ["{}", "{}"], []])
def test_what_is_not_such_a_map_is_the_client_s_fault(client, texts):
    response = ask(client, *texts)
    assert response.status_code == 400
    assert "'x'" in response.json()["error"]
