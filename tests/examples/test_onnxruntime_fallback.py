"""The parts of a split model as ONNX, through the example backend that reads it."""

import gc
from pathlib import Path

import numpy as np
import onnx
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.formats import onnx_writer
from calrt_async.operators import Operator, operator
from tests.examples.test_onnxruntime_plugin import plugin

X = np.float32([[-1, 2, 0.5], [3, -4, 1]])
HEADER = '<ir_version: 9, opset_import: ["": {}, "my": 1, "com.microsoft": 1, "ai.onnx.ml": 1]>'


@operator("Twice", domain="my")
class Twice(Operator):
    def compute(self, x):
        return 2 * x

    def infer_types(self, x):
        return [x]


@operator("Opaque", domain="my")
class Opaque(Operator):
    dynamic = True

    def compute(self, x):
        return 2 * x


class Spy:
    def __init__(self):
        self.originals = []

    @hookimpl(wrapper=True)
    def calrt_configure(self, model):
        configured = yield
        self.originals.append(model.original())
        return configured


def parse(text, opset=17):
    return onnx.parser.parse_model(HEADER.format(opset) + text)


def on_host(model):
    return [node.op_type for node in model.placement if node.device == "host"]


@pytest.fixture
def spy():
    return Spy()


@pytest.fixture
def load(spy):
    with calrt.Runtime(threads=1, plugins=[plugin, spy], operators=[Twice, Opaque]) as runtime:
        yield lambda source: runtime.load_sync(source, device="onnxruntime")


CUSTOM = parse(
    "g (float[N,3] x) => (y) { a = Neg(x)  b = my.Twice(a)  c = Relu(b)  y = Add(c, a) }"
)


@pytest.mark.parametrize("calbin", [False, True])
def test_a_custom_operator_of_undeclared_type_runs_on_the_host(load, tmp_path, calbin):
    source = tmp_path / "m.calbin" if calbin else CUSTOM
    if calbin:
        calrt.Calbin.create(source, {"m": CUSTOM}, operators=[Twice]).close()
    model = load(source)
    assert on_host(model) == ["Twice"]
    np.testing.assert_array_equal(model.infer_sync(X)["y"], np.maximum(-2 * X, 0) - X)


def test_what_reads_a_value_of_unknown_dtype_stays_on_the_host(load):
    model = load(parse("g (float[N,3] x) => (y) { a = Neg(x)  b = my.Opaque(a)  y = Abs(b) }"))
    assert on_host(model) == ["Opaque", "Abs"]
    np.testing.assert_array_equal(model.infer_sync(X)["y"], np.abs(2 * X))


def test_a_value_of_unknown_dtype_between_parts_is_named(load):
    text = """g (float[2,2] x) => (y, z) {} {{
        a = com.microsoft.Inverse(x)  z = my.Twice(a)  b = Neg(x)  c = my.Twice(b)  y = Add(a, c)
    }}"""
    with pytest.raises(calrt.UnsupportedError, match=r"dtypes of \['a'\].*value_info"):
        load(parse(text.format("")))
    y = load(parse(text.format("<float[2,2] a>"))).infer_sync(X[:, :2])["y"]
    np.testing.assert_allclose(y, np.linalg.inv(X[:, :2]) - 2 * X[:, :2], atol=1e-5)


def test_a_dtype_without_a_kernel_runs_on_the_host(load):
    model = load(
        parse(
            """g (float[N,3] x) => (y, e) {
                a = Atan(x)  b = Cast<to=11>(a)  c = Atan(b)  d = Cast<to=10>(a)  e = Atan(d)
                y = Cast<to=1>(c)
            }"""
        )
    )
    assert [node.name for node in model.placement if node.device == "host"] == ["c"]
    np.testing.assert_allclose(model.infer_sync(X)["y"], np.arctan(np.arctan(X)), rtol=1e-5)


def test_a_model_that_it_runs_whole_arrives_as_saved(load, spy):
    saved = parse(
        """g (float[N,3] x) => (float[N,3] y, z) {
            a = Neg(x)  y = Identity(a)  z = ai.onnx.ml.ZipMap<classlabels_int64s=[4,5,6]>(a)
        }"""
    ).SerializeToString()
    outputs = load(saved).infer_sync(X)
    assert spy.originals == [saved]
    assert outputs["z"][0] == {4: 1, 5: -2, 6: -0.5}


def test_a_node_that_it_lacks_and_nothing_reads_is_no_obstacle(load):
    model = parse("g (float[N,3] x) => (y) { dead = my.Twice(x)  y = Neg(x) }")
    np.testing.assert_array_equal(load(model).infer_sync(X)["y"], -X)


def test_captures_and_outputs_that_are_inputs_or_constants(load):
    model = load(
        parse(
            """g (float[N,3] x, bool flag, float unused) => (y, float[N,3] x, float[N,3] b, k)
            <float[1] k = {5}> {
                a = Neg(x)
                b = my.Twice(a)
                y = If(flag) <
                    then_branch = t () => (float[N,3] u) { v = Mul(b, k)  u = Add(v, a) },
                    else_branch = e () => (float[N,3] w) { w = Identity(b) }
                >
            }""",
            opset=11,
        )
    )
    assert on_host(model) == ["Twice"]
    for flag, y in ((True, -11 * X), (False, -2 * X)):
        outputs = model.infer_sync({"x": X, "flag": np.array(flag), "unused": np.float32(0)})
        np.testing.assert_array_equal([outputs[name] for name in "yxb"], [y, X, -2 * X])
        assert outputs["k"] == 5


def test_an_identity_in_a_branch_keeps_the_models_opset(load):
    text = """g (float[N,3] x, bool flag) => (y) {
        a = my.Twice(x)
        b = Unsqueeze<axes=[0]>(a)
        y = If(flag) <
            then_branch = t () => (float[1,N,3] u) { u = Identity(b) },
            else_branch = e () => (float[1,N,3] v) { v = Softmax(b) }
        >
    }"""
    y = load(parse(text, opset=11)).infer_sync({"x": X, "flag": np.array(False)})["y"]
    np.testing.assert_allclose(y, [np.exp(2 * X) / np.exp(2 * X).sum()], rtol=1e-5)


def test_functions_of_an_older_opset_are_converted(load):
    text = """g (float[2,3] x) => (y) { a = my.Twice(x)  b = my.Old(a)  c = my.Old(b)  y = Neg(c) }
        <domain: "my", opset_import: ["": 11]>
        Old (p) => (q) { r = Unsqueeze<axes=[0]>(p)  q = ReduceSum<axes=[1], keepdims=0>(r) }"""
    y = load(parse(text, opset=18)).infer_sync(X)["y"]
    np.testing.assert_allclose(y, -2 * X.sum(0, keepdims=True))


def test_large_weights_go_to_files_that_leave_with_the_model(load, spy, monkeypatch):
    monkeypatch.setattr(onnx_writer, "_MOST_INLINE_BYTES", 100)
    source = parse("g (float[N,3] x) => (y) { a = my.Twice(x)  b = MatMul(a, w)  y = Add(b, v) }")
    w, v = np.float32(np.arange(900).reshape(3, 300)), np.float32(np.arange(300))
    source.graph.initializer.extend(map(onnx.numpy_helper.from_array, (w, v), "wv"))
    model = load(source)
    np.testing.assert_allclose(model.infer_sync(X)["y"], 2 * X @ w + v)
    (path,) = map(Path, spy.originals)
    assert path.stat().st_size < w.nbytes
    model.unload().result()
    del model
    gc.collect()
    assert not path.parent.exists()
