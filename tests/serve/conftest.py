import pytest
from starlette.testclient import TestClient

import calrt_async as calrt
from calrt_async.serve import create_app
from tests.serve import models
from tests.support import decoders, embedders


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


@pytest.fixture
def runtime():
    with calrt.Runtime(threads=1) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    return decoders.write_folder(tmp_path_factory.mktemp("text") / "tiny-1.5")


@pytest.fixture(scope="session")
def embed_folder(tmp_path_factory):
    return embedders.write_encoder_folder(tmp_path_factory.mktemp("text") / "vectors")
