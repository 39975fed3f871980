"""Files that break ONNX's rules in ways that tools commonly do."""

import attrs
import numpy as np
import pytest

import calrt_async
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.operators import Operator, operator
from tests.support.differential import assert_model_agrees, normal
from tests.support.models import node_model, parse_model, run_compiled


@pytest.mark.parametrize(
    "call", ["ai.onnx.ml.Binarizer <threshold = 0.25> (x)", "com.microsoft.Gelu (x)"]
)
def test_a_domain_need_not_be_imported(call):
    model = parse_model(f"g (float[1, 5] x) => (float[1, 5] y) {{ y = {call} }}")
    assert_model_agrees(model, {"x": normal(1, 5)})


def test_a_model_must_import_something():
    model = parse_model("g (float[3] x) => (y) { y = Neg (x) }")
    del model.opset_import[:]
    with pytest.raises(ModelError, match="imports no opset"):
        run_compiled(model, {})


def test_private_attributes_are_ignored():
    feed = {"x": normal(2, 3)}
    assert_model_agrees(node_model("Softmax", feed, axis=0, __layer="head"), feed)


def test_an_unknown_operator_is_refused_with_the_ways_out():
    with pytest.raises(UnsupportedError, match=r"other\.Op .* custom operator .* Runtime plugin"):
        run_compiled(parse_model("g (float[3] x) => (y) { y = other.Op (x) }"), {})


@operator("Count", domain="other")
@attrs.frozen
class Count(Operator):
    def compute(self, x):
        return np.array(x.size)


@pytest.mark.parametrize("call", ["Size (x)", "other.Count (x)"])
def test_a_wrongly_declared_output_is_the_model_s_fault(call):
    model = parse_model(f"g (float[3] x) => (float y) {{ y = {call} }}")
    with (
        calrt_async.Runtime(threads=1, operators=[Count]) as runtime,
        pytest.raises(ModelError, match="declared as float32, but the graph gives int64"),
    ):
        runtime.load_sync(model).infer_sync(normal(3))
