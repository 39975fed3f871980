import pytest
from starlette.testclient import TestClient

import calrt_async as calrt
from calrt_async.serve import create_app
from tests.serve import models


@pytest.fixture(scope="module")
def served(chat_folder, embed_folder):
    with calrt.Runtime(threads=1) as runtime:
        yield {
            "chat": runtime.load_generator_sync(chat_folder),
            "embed": runtime.load_embedder_sync(embed_folder),
            "linear": runtime.load_sync(models.linear()),
        }


@pytest.fixture(scope="module")
def client(served):
    with TestClient(create_app(served, max_body_bytes=1 << 20)) as client:
        yield client
