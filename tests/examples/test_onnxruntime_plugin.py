"""examples/calrt-onnxruntime, registered by hand so that no other test sees it."""

import ast
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.kit import BackendConformance, cases
from tests.kit.installing import install, run_python
from tests.support.models import parse_model

PROJECT = Path(__file__).parents[2] / "examples" / "calrt-onnxruntime"
SOURCE = PROJECT / "calrt_onnxruntime" / "__init__.py"

spec = importlib.util.spec_from_file_location("calrt_onnxruntime", SOURCE)
plugin = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(plugin)


class TestLatencyMode(BackendConformance):
    backend = "onnxruntime"
    plugins = (plugin,)


class TestThroughputMode(TestLatencyMode):
    settings = {"mode": "throughput"}  # noqa: RUF012


@pytest.fixture
def runtime():
    with calrt.Runtime(threads=2, plugins=[plugin]) as runtime:
        yield runtime


def test_installs_and_leaves_the_default_device(tmp_path):
    script = (
        "import calrt_async, json\n"
        "with calrt_async.Runtime() as runtime:\n"
        "    print(json.dumps([runtime.device().name, runtime.device('onnxruntime').info.path]))"
    )
    result = run_python("-c", script, env=install(PROJECT, tmp_path), cwd=tmp_path)
    assert json.loads(result.stdout) == ["xg:0", "CPUExecutionProvider"], result.stderr


def test_imports_only_the_public_plugin_api():
    trees = [ast.parse(path.read_text()) for path in SOURCE.parent.glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if hasattr(node, "names")]
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    ours = {module for module in modules if module.startswith("calrt_async")}
    assert ours == {"calrt_async.backend", "calrt_async.errors"}


def test_offers_only_local_providers(monkeypatch):
    available = ["AzureExecutionProvider", "CUDAExecutionProvider", "NewCloud", plugin.CPU]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    assert [(info.name, info.path) for info in plugin.calrt_discover({})] == [
        ("onnxruntime:0", "CPUExecutionProvider"),
        ("onnxruntime:1", "CUDAExecutionProvider"),
    ]


def test_runs_an_operator_that_the_runtime_lacks(runtime):
    model = parse_model("g (float[2,2] x) => (float[2,2] y) { y = com.microsoft.Inverse(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(calrt.UnsupportedError, match="Inverse"):
        runtime.load_sync(model)
    x = np.float32([[1, 2], [3, 4]])
    y = runtime.load_sync(model, device="onnxruntime").infer_sync(x)["y"]
    np.testing.assert_allclose(y, np.linalg.inv(x), rtol=1e-5)


def test_external_data(runtime, tmp_path):
    onnx.save(cases.MATMUL.model(), tmp_path / "m.onnx", save_as_external_data=True)
    feed = cases.MATMUL.feed(0)
    y = runtime.load_sync(tmp_path / "m.onnx", device="onnxruntime").infer_sync(feed)["y"]
    np.testing.assert_allclose(y, cases.MATMUL.expected(feed)[0], atol=1e-4)


def test_a_model_from_a_calbin(runtime, tmp_path):
    calrt.Calbin.create(tmp_path / "m.calbin", {"m": cases.CONV.model()}).close()
    feed = cases.CONV.feed(0)
    y = runtime.load_sync(tmp_path / "m.calbin", device="onnxruntime").infer_sync(feed)["y"]
    np.testing.assert_allclose(y, cases.CONV.expected(feed)[0], atol=1e-4)


def test_intermediate_values_can_be_exposed(runtime):
    model = parse_model("g (float[2] x) => (float[2] y) { negated = Neg(x) y = Relu(negated) }")
    outputs = runtime.load_sync(model, device="onnxruntime", expose=True).infer_sync([1.0, -2.0])
    assert {name: y.tolist() for name, y in outputs.items()} == {"y": [0, 2], "negated": [-1, 2]}


@pytest.mark.parametrize(("mode", "slots", "threads"), [("latency", 1, 3), ("throughput", None, 1)])
def test_keeps_to_the_thread_budget(mode, slots, threads):
    sessions = []

    class Spy:
        @hookimpl(wrapper=True)
        def calrt_configure(self):
            configured = yield
            sessions.append(configured.session)
            return configured

    options = {"onnxruntime": {"mode": mode}}
    with calrt.Runtime(threads=3, options=options, plugins=[plugin, Spy()]) as runtime:
        runtime.load_sync(cases.CONV.model(), device="onnxruntime")
        assert runtime.device("onnxruntime").info.slots == slots
    assert [session.get_session_options().intra_op_num_threads for session in sessions] == [threads]
