import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from calrt_async.errors import UnsupportedError
from calrt_async.formats.onnx_contrib import ATTRIBUTES, BODIES, IN_DEFAULT_DOMAIN
from tests.support.differential import (
    assert_node_agrees,
    assert_same,
    normal,
    positional_model,
    run_outputs,
    whole,
)
from tests.support.engine import run_native
from tests.support.models import node_model, run_compiled, run_onnxruntime

CONTRIB = {"domain": "com.microsoft"}
RESULT = (np.float32(0.03), np.uint8(110))


def quantized(*shape, seed=0):
    codes = whole(0, 255, *shape, dtype=np.uint8, seed=seed)
    return codes, np.float32(0.02 - 0.004 * seed), np.uint8(120 + 7 * seed)


A, B = quantized(2, 3, 5, 4), quantized(3, 1, 4, seed=1)
BY_COLUMN = (quantized(5, 4)[0], np.abs(normal(5)) / 100, whole(99, 150, 5, dtype=np.uint8))
BIAS = whole(-999, 999, 5, dtype=np.int32)
SHARES = (np.float32(1 / 256), np.uint8(0))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearAdd", (*A, *B, *RESULT), {}),
        ("QLinearMul", (*A, *B, *RESULT), {}),
        ("QLinearSigmoid", (*A, *SHARES), {}),
        ("QLinearLeakyRelu", (*A, *RESULT), {"alpha": 0.3}),
        ("QLinearGlobalAveragePool", (*A, *RESULT), {}),
        ("QLinearAveragePool", (*A, *RESULT), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0]}),
        ("QLinearConcat", (*RESULT, *A, *quantized(2, 1, 5, 4, seed=2)), {"axis": 1}),
        ("QLinearWhere", (A[0] > 99, *A, *B, *RESULT), {}),
        ("QGemm", (*quantized(3, 4), *BY_COLUMN, BIAS, *RESULT), {"transB": 1, "alpha": 0.5}),
        ("QGemm", (*quantized(4, 3), *quantized(4, 5, seed=1), None, *RESULT), {"transA": 1}),
        ("QuantizeLinear", (normal(9), *RESULT), {}),
    ],
)
def test_quantized_operators_are_within_one_step(op_type, inputs, attributes):
    assert_within_one_step(*positional_model(op_type, inputs, **attributes, **CONTRIB))


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax_follows_the_opset_that_it_names(opset):
    model, feed = positional_model("QLinearSoftmax", (*A, *SHARES), axis=2, **CONTRIB)
    model.graph.node[0].attribute.add(name="opset", i=opset, type="INT")
    # ONNX Runtime needs the input's scale to be a constant.
    constant = node_model("Identity", {}, constants={"x1": feed.pop("x1")}).graph.initializer
    model.graph.initializer.extend(constant)
    del model.graph.input[1]
    assert_within_one_step(model, feed)


def test_result_without_a_zero_point_has_the_type_of_the_operands():
    operand = (np.int8([-100, 3]), np.float32(1), None)
    (y,) = run_outputs("QLinearAdd", *operand, *operand, np.float32(1), **CONTRIB)
    assert (y.dtype, y.tolist()) == (np.int8, [-128, 6])


def assert_within_one_step(model, feed):
    (got,), (expected,) = run_compiled(model, feed), run_onnxruntime(model, feed)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert np.abs(got.astype(int) - expected).max() <= 1


X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("Gelu", (X,)),
        ("BiasGelu", (X, normal(8))),
        ("FastGelu", (X,)),
        ("FastGelu", (X, normal(8))),
        ("QuickGelu", (X,)),
        ("DequantizeLinear", A),
        ("QGemm", (*quantized(3, 4), *quantized(4, 5, seed=1), BIAS)),
        ("SkipLayerNormalization", (X, SKIP, normal(8))),
        ("SkipLayerNormalization", (X, SKIP, *(normal(8, seed=seed) for seed in range(3)))),
    ],
)
def test_operators_with_float_results(op_type, inputs):
    assert_node_agrees(op_type, *inputs, **CONTRIB)


def test_an_attribute_from_a_later_release_is_refused():
    with pytest.raises(UnsupportedError, match="QuickGelu"):
        run_outputs("QuickGelu", normal(2), from_a_later_release=1, **CONTRIB)


def test_the_attributes_that_we_know_are_those_of_onnxruntime():
    domains = dict.fromkeys(IN_DEFAULT_DOMAIN, "")
    schemas = [
        x for x in get_all_operator_schema() if x.domain == domains.get(x.name, CONTRIB["domain"])
    ]
    theirs = {x.name: set(x.attributes) for x in schemas}
    for op_type in BODIES:
        assert set(ATTRIBUTES.get(op_type, "").split()) == theirs[op_type], op_type


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    ("scale", "attributes"),
    [(normal(8), {}), (normal(8), {"epsilon": 0.5, "stash_type": 1}), (normal(3, 8), {"axis": 1})],
)
def test_simplified_normalization(scale, attributes, outputs):
    x = X / 300  # so that the default epsilon shows
    assert_node_agrees("SimplifiedLayerNormalization", x, scale, outputs=outputs, **attributes)


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize(
    "inputs", [(X, SKIP, normal(8)), (X, SKIP[0], normal(8), normal(8, seed=1))]
)
def test_simplified_normalization_with_a_skip(inputs, outputs):
    options = CONTRIB | {"epsilon": 0.25, "outputs": outputs}
    assert_node_agrees("SkipSimplifiedLayerNormalization", *inputs, **options)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_normalization_with_a_skip_runs_on_kernels(op_type):
    model, feed = positional_model(op_type, (X, SKIP, normal(8)), **CONTRIB)
    assert_same([run_native(model, feed)], run_onnxruntime(model, feed))


def test_variant_that_is_not_covered_is_refused():
    with pytest.raises(UnsupportedError, match="QLinearGlobalAveragePool"):
        run_outputs("QLinearGlobalAveragePool", *A, *RESULT, channels_last=1, **CONTRIB)
