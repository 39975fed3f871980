import pytest
from starlette.testclient import TestClient

import calrt_async as calrt
from calrt_async.serve import create_app
from tests.serve import models


@pytest.fixture(scope="module")
def served():
    sources = {"linear": models.linear(), "lookup": models.lookup(), "count": models.count()}
    sources["fill"] = models.fill()
    sources |= {datatype: models.echo(datatype) for datatype in models.ONNX_TYPES}
    with calrt.Runtime(threads=2) as runtime:
        yield {name: runtime.load_sync(source) for name, source in sources.items()}


@pytest.fixture(scope="module")
def client(served):
    with TestClient(create_app(served)) as client:
        yield client
