import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import attrs
import numpy as np
import onnx
import pytest

import calrt_async as calrt
from calrt_async.formats.onnx_writer import write_onnx
from tests.support.models import node_model, parse_model, run_onnxruntime
from tests.support.sample_models import SAMPLES, control_flow, convolution, ramp, sample_feed

# Written by release 1.0 from the samples of that day. It is never to be made again.
VERSION_1 = Path(__file__).parents[1] / "data/version1.calbin"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("calbin") / "modèles.calbin"
    models = {name: make() for name, make in SAMPLES.items()}
    return calrt.Calbin.create(path, models, csrs={"control_flow": ["rate"]})


@pytest.fixture(scope="module")
def runtime():
    with calrt.Runtime(threads=1) as runtime:
        yield runtime


def rewritten(data, change, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w", compression) as new:
        manifest = json.loads(old.read("calbin.json")) | change
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "calbin.json" else old.read(name))
    return result.getvalue()


def test_models_are_listed_and_printed(bundle):
    assert bundle.names == tuple(bundle) == tuple(SAMPLES)
    assert (len(bundle), "indexing" in bundle, bundle.version) == (len(SAMPLES), True, 1)
    assert "  input  'x' float32 ['N', 4, 6, 6]\n  output 'y' float32 ['N', 3]" in str(bundle)
    assert "  csr    'rate' int64 []" in str(bundle)
    assert bundle.info("control_flow").csrs == ("rate",)
    assert bundle.info("quantized").inputs[0].quantization == calrt.Quantization((0.5,), (128,))


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"odd_types"}))
def test_a_loaded_model_and_its_rebuilt_onnx_match_the_original(bundle, runtime, name):
    model = runtime.load_sync(bundle.path, name=name)
    feed = sample_feed(model.inputs)
    (expected,) = run_onnxruntime(SAMPLES[name](), feed)
    (rebuilt,) = run_onnxruntime(onnx.load_from_string(bundle.read(name).original()), feed)
    for got in (model.infer_sync(feed)["y"], rebuilt):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_constant_work_is_done_when_the_calbin_is_made(bundle):
    graph = bundle.read("convolution").graph
    assert "Transpose" not in {node.op_type for node in graph.nodes}
    assert graph.types["p"].shape == ("N", 8, 3, 3)


def test_unusual_attributes_and_subgraph_results_survive(tmp_path):
    model = parse_model(
        """g (float[2] x, bool go) => (float[2] y, float[2] z) {
            y = LeakyRelu <alpha = 1.0> (x)
            z = If (go) <
                then_branch = a () => (float[2] t) { t = Identity(x) },
                else_branch = b () => (float[2] e) { e = Constant <value_floats = [1.0, 2.0]> () }
            >
        }"""
    )
    model.graph.node[0].attribute[0].f = np.inf
    source = calrt.Calbin.create(tmp_path / "m.calbin", {"m": model}).read()
    for go in (True, False):
        feed = {"x": np.float32([-1, 3]), "go": np.array(go)}
        got = run_onnxruntime(onnx.load_from_string(source.original()), feed)
        np.testing.assert_array_equal(got, run_onnxruntime(model, feed))


def test_it_is_a_plain_zip_with_aligned_weights(tmp_path):
    model = node_model("Add", {"x": ramp(1)}, constants={"w": ramp(300_000)})
    onnx.save(model, tmp_path / "big.onnx")
    calbin = calrt.Calbin.create(tmp_path / "b.calbin", [tmp_path / "big.onnx"])
    with zipfile.ZipFile(calbin.path) as archive:
        assert archive.testzip() is None
        assert archive.namelist() == ["0/graph.json", "0/weights.bin", "calbin.json"]
    weights = calbin.read("big").graph.constants["w"]
    assert weights.ctypes.data % 4096 == 0
    assert not weights.flags.writeable

    calrt.Calbin.create(calbin.path, {"other": convolution()})
    np.testing.assert_array_equal(weights, ramp(300_000))


def test_reading_needs_neither_onnx_nor_the_compiler(bundle):
    code = (
        "import sys, calrt_async; str(calrt_async.Calbin(sys.argv[1]));"
        "print([name for name in ('onnx', 'numba') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, bundle.path]).strip() == b"[]"


def test_a_name_is_needed_only_among_several(bundle, runtime, tmp_path):
    with pytest.raises(calrt.InputError, match=r"several models.*'convolution'"):
        runtime.load_sync(bundle)
    with pytest.raises(calrt.InputError, match=r"no model 'nope'.*'convolution'"):
        runtime.load_sync(bundle, name="nope")
    with calrt.Calbin.create(tmp_path / "one.bin", {"only": convolution()}) as single:
        assert runtime.load_sync(single.path.read_bytes()).name == "only"
        model = runtime.load_sync(single)
    with pytest.raises(calrt.ClosedError):
        single.info()
    assert model.infer_sync(ramp(1, 4, 6, 6))["y"].shape == (1, 3)


def test_damaged_truncated_and_newer_files_say_which(bundle, tmp_path):
    data = bundle.path.read_bytes()

    def flipped(marker):
        at = data.index(marker)
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    cases = [
        (flipped(ramp(8, 4, 3, 3).tobytes()), "damaged: the checksum of the weights of 'convol"),
        (flipped(b"MaxPool"), "damaged: the checksum of the graph"),
        (flipped(b"calrt_version"), "damaged: the checksum of its manifest"),
        (flipped(b"PK"), "damaged at its start"),
        *((data[:size], "truncated") for size in (0, 2, 100, len(data) // 2, len(data) - 1)),
        (rewritten(data, {"version": 2, "models": None}), "newer.*version is 2"),
        (rewritten(data, {}, zipfile.ZIP_DEFLATED), "compressed"),
    ]
    for contents, message in cases:
        (tmp_path / "bad.CALBIN").write_bytes(contents)
        with pytest.raises(calrt.ModelError, match=message):
            calrt.Calbin(tmp_path / "bad.CALBIN").verify()


@pytest.mark.parametrize(
    ("models", "csrs", "error", "message"),
    [
        ({}, None, calrt.InputError, "at least one model"),
        (["a/m.onnx", "b/m.onnx"], None, calrt.InputError, "two models are named 'm'"),
        ([b"bytes"], None, calrt.InputError, "needs a name"),
        (["out.calbin"], None, calrt.InputError, "would overwrite"),
        ({"m": control_flow()}, {"n": ["rate"]}, calrt.InputError, r"the models are \['m'\]"),
        ({"m": control_flow()}, {"m": ["x"]}, calrt.InputError, r"scalar inputs are \['rate'\]"),
        ({"m": control_flow(), "n": "missing.onnx"}, None, calrt.ModelError, "missing.onnx"),
    ],
)
def test_a_refused_calbin_leaves_the_old_file(tmp_path, monkeypatch, models, csrs, error, message):
    monkeypatch.chdir(tmp_path)
    Path("out.calbin").write_bytes(b"old")
    with pytest.raises(error, match=message):
        calrt.Calbin.create("out.calbin", models, csrs=csrs)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out.calbin": b"old"}


@pytest.mark.parametrize("field", ["name", "domain"])
def test_half_a_character_is_refused_where_onnx_is_rebuilt(field):
    graph = calrt.Calbin(VERSION_1).read("quantized").graph
    node = attrs.evolve(graph.nodes[0], **{field: "\ud800"})
    with pytest.raises(calrt.ModelError, match="cannot be written as ONNX"):
        write_onnx(attrs.evolve(graph, nodes=(node,)))


def test_names_stay_text_when_printed(tmp_path):
    calbin = calrt.Calbin.create(tmp_path / "m.calbin", {"../\x1b[2J": convolution()})
    assert calbin.names == ("../\x1b[2J",)
    assert "\x1b" not in str(calbin)


def test_a_version_1_file_still_loads(runtime):
    def infer(name, **feed):
        return runtime.load_sync(VERSION_1, name=name).infer_sync(feed)

    x = np.float32([1, 0, -1])
    assert calrt.Calbin(VERSION_1).info("control_flow").csrs == ("rate",)
    assert infer("control_flow", x=x, rate=8000)["y"].tolist() == [5, 6, 7]
    assert infer("control_flow", x=x, rate=16000)["y"].tolist() == [5, 8, 11]
    assert infer("quantized", x=np.full((2, 3), 132, np.uint8))["y"].tolist() == [[8, 1, 7]] * 2
    odd = infer("odd_types", x=np.float32([10, 0, 0]))
    assert odd["y"].tolist() == [0.75, 0.5, 10.5]
    assert (odd["text"].tolist(), odd["flags"].tolist()) == (["née", ""], [False, True])
