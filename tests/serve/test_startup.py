"""Mistakes that stop a server from starting."""

import socket
import subprocess
import sys

import onnx
import pytest

import calrt_async as calrt
from calrt_async.serve import create_app
from calrt_async.serve.loading import Loader
from calrt_async.serve.server import run_server
from tests.serve import models
from tests.support.models import parse_model


def test_two_models_of_one_name(runtime, tmp_path):
    onnx.save(models.linear(), tmp_path / "a.onnx")
    calrt.Calbin.create(tmp_path / "b.calbin", {"a": models.lookup()}).close()
    with pytest.raises(calrt.InputError, match=r"a\.onnx and .*b\.calbin would both be served"):
        Loader(runtime, sorted(tmp_path.iterdir())).load_all()


def test_a_missing_file(runtime, tmp_path):
    with pytest.raises(calrt.ModelError, match=r"missing\.onnx"):
        Loader(runtime, [tmp_path / "missing.onnx"]).load_all()


def test_a_model_that_the_protocol_cannot_carry(runtime, tmp_path):
    model = parse_model("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }")
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(calrt.UnsupportedError, match="'a' cannot be served: 'y' is a sequence"):
        Loader(runtime, [tmp_path / "a.onnx"]).load_all()


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(calrt.InputError, match=f"port {port}"):
            run_server({}, port=port)


def test_models_without_names():
    with pytest.raises(calrt.InputError, match="map names to models"):
        create_app([])


def test_the_core_imports_no_server():
    script = (
        "import sys, calrt_async, calrt_async.cli\n"
        "with calrt_async.Runtime() as runtime: runtime.devices()\n"
        "print({'starlette', 'uvicorn', 'ray', 'pydantic', 'pytest'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
