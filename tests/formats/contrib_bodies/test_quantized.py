import numpy as np
import pytest

from calrt_async.errors import ModelError
from tests.support.contrib import CONTRIB, assert_agrees_on_kernels, weighted_model
from tests.support.differential import (
    assert_node_agrees,
    assert_same,
    normal,
    positional_model,
    run_outputs,
    whole,
)
from tests.support.engine import run_traced
from tests.support.models import node_model, run_compiled, run_onnxruntime

RESULT = (np.float32(0.03), np.uint8(110))


def quantized(*shape, seed=0):
    codes = whole(0, 255, *shape, dtype=np.uint8, seed=seed)
    return codes, np.float32(0.02 - 0.004 * seed), np.uint8(120 + 7 * seed)


A, B = quantized(2, 3, 5, 4), quantized(3, 1, 4, seed=1)
BY_COLUMN = (quantized(5, 4)[0], np.abs(normal(5)) / 100, whole(99, 150, 5, dtype=np.uint8))
BIAS = whole(-999, 999, 5, dtype=np.int32)
WIDE = (np.float32(0.2), np.uint8(110))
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
        ("QLinearGlobalAveragePool", (*A, *RESULT), {"channels_last": 1}),
        ("QLinearAveragePool", (*A, *RESULT), {"kernel_shape": [2, 3], "channels_last": 1}),
        ("QLinearConv", (*A, *quantized(5, 3, 2, 2, seed=1), *WIDE, BIAS), {"strides": [2, 1]}),
        ("QLinearConv", (*A, *quantized(5, 4, 2, 2, seed=1), *WIDE), {"channels_last": 1}),
        ("NhwcMaxPool", A[:1], {"kernel_shape": [2, 3], "pads": [0, 1, 1, 0]}),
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


STEPS, ZEROS = BY_COLUMN[1:]
W = whole(0, 99, 4, 5, dtype=np.uint8)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("DequantizeLinear", A),
        ("QGemm", (*quantized(3, 4), *quantized(4, 5, seed=1), BIAS)),
        ("MatMulInteger16", (whole(-999, 999, 3, 4, dtype=np.int16), W.astype(np.int16))),
        ("MatMulIntegerToFloat", (A[0], W, np.abs(normal(3, 5, 1)), STEPS)),
        ("DynamicQuantizeMatMul", (normal(3, 2, 4), np.stack([W, W + 1, W + 2]), A[1])),
    ],
)
def test_operators_with_wide_results(op_type, inputs):
    assert_node_agrees(op_type, *inputs, **CONTRIB)


@pytest.mark.parametrize(
    ("weights", "step", "zero", "bias"),
    [(W, STEPS, ZEROS, normal(5)), (W.astype(np.int8) - 50, STEPS[:1], None, None)],
)
def test_scaled_integer_products(weights, step, zero, bias):
    assert_agrees_on_kernels("DynamicQuantizeMatMul", normal(2, 3, 4), weights, step, zero, bias)
    inputs = (A[0], weights, A[1], step, A[2], zero, bias)
    assert_agrees_on_kernels("MatMulIntegerToFloat", *inputs)


def quantized_lstm(directions, by_row, dtype):
    """The inputs of DynamicQuantizeLSTM, and those of the LSTM that it stands for."""
    shape, offset = (directions, 12)[: 1 + by_row], 70 * (dtype == np.uint8)
    codes = [(whole(-60, 60, directions, n, 12) + offset).astype(dtype) for n in (4, 3)]
    steps = [np.abs(normal(*shape, seed=seed)) / 99 for seed in range(2)]
    zero = np.full(shape, offset, dtype)
    real = [
        (x.astype(np.float32) - offset).swapaxes(1, 2) * step.reshape(directions, -1, 1)
        for x, step in zip(codes, steps, strict=True)
    ]
    x, state = normal(5, 2, 4), normal(directions, 2, 3) / 3
    others = normal(directions, 24), None, state, -state, None
    return (x, *codes, *others, steps[0], zero, steps[1], zero), (x, *real, *others)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(
    ("direction", "dtype"), [("reverse", np.uint8), ("bidirectional", np.int8)]
)
def test_quantized_lstm_is_that_of_its_weights(direction, dtype, by_row):
    inputs, plain = quantized_lstm(1 + (direction == "bidirectional"), by_row, dtype)
    options = {"hidden_size": 3, "direction": direction, "outputs": 3}
    model, feed = weighted_model("DynamicQuantizeLSTM", inputs, (0, 5, 6), **options)
    got, kinds = run_traced(model, feed)
    assert "numpy" not in kinds
    assert_same(got, run_onnxruntime(*positional_model("LSTM", plain, **options)))
    assert_same(got, run_onnxruntime(model, feed), 0.03)


def test_quantized_lstm_refuses_scales_that_do_not_fit():
    inputs, _ = quantized_lstm(1, True, np.int8)
    inputs = (*inputs[:8], *(x[:, :6] for x in inputs[8:]))
    with pytest.raises(ModelError, match="its scale has"):
        run_outputs("DynamicQuantizeLSTM", *inputs, hidden_size=3, **CONTRIB)
