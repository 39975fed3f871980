import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calrt_async.errors import ModelError, UnsupportedError
from tests.support.contrib import CONTRIB, assert_agrees_on_kernels
from tests.support.differential import (
    assert_node_agrees,
    assert_same,
    normal,
    positional_model,
    run_outputs,
)
from tests.support.models import run_compiled, run_onnxruntime

X = normal(2, 3, 8)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("Gelu", (X,)),
        ("BiasGelu", (X, normal(8))),
        ("FastGelu", (X,)),
        ("FastGelu", (X, normal(8))),
        ("QuickGelu", (X,)),
    ],
)
def test_activations(op_type, inputs):
    assert_node_agrees(op_type, *inputs, **CONTRIB)


IMAGE, FILTERS = normal(2, 4, 5, 6), normal(6, 2, 3, 3)
WINDOW = {"group": 2, "pads": [1, 1, 1, 1], "strides": [1, 2]}


@pytest.mark.parametrize(
    ("others", "activation"),
    [
        ((), {"activation": "Clip", "activation_params": [-0.5, 2.0]}),
        ((normal(6),), {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
        ((normal(6),), {"activation": "LeakyRelu", "activation_params": [0.3]}),
        ((normal(6), normal(2, 6, 5, 3)), {"activation": "Relu"}),
        ((None, normal(2, 6, 5, 3)), {}),
    ],
)
def test_convolution(others, activation):
    inputs = (IMAGE, FILTERS, *others)
    assert_agrees_on_kernels("FusedConv", *inputs, fed=(0, 3), **WINDOW, **activation)


@pytest.mark.parametrize(
    ("activation", "error"), [("Clip", ModelError), ("FromALaterRelease", UnsupportedError)]
)
def test_convolution_refuses_an_activation_that_it_cannot_spell(activation, error):
    with pytest.raises(error, match="FusedConv"):
        run_outputs("FusedConv", IMAGE, FILTERS, activation=activation, **WINDOW, **CONTRIB)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Tanh", ""),
        ("LeakyRelu", "alpha"),
        ("Selu", "alpha gamma"),
        ("ScaledTanh", "alpha beta"),
        ("ParametricSoftplus", "alpha beta"),
    ],
)
def test_gemm(activation, parameters):
    options = {f"activation_{name}": 0.3 + i for i, name in enumerate(parameters.split())}
    options |= {"activation": activation, "transB": 1, "alpha": 0.5, "beta": 2.0}
    assert_node_agrees("FusedGemm", X[0], normal(5, 8), normal(3, 1), **options, **CONTRIB)


@pytest.mark.parametrize("has_ranks", [True, False])
@settings(max_examples=12)
@given(flags=st.lists(st.booleans(), min_size=4, max_size=4), alpha=st.sampled_from([1.0, -0.5]))
def test_matmul_turns_its_operands(flags, alpha, has_ranks):
    operands = [normal(2, 3, 4, 5), normal(2, 3, 5, 6)]
    expected = np.float32(alpha) * operands[0] @ operands[1]
    for index, (turns, leads) in enumerate(zip(flags[:2], flags[2:], strict=True)):
        x = operands[index].swapaxes(2, 3) if turns else operands[index]
        operands[index] = np.moveaxis(x, 2, 0) if leads else x
    names = ("transA", "transB", "transBatchA", "transBatchB")
    options = dict(zip(names, map(int, flags), strict=True))
    model, feed = positional_model("FusedMatMul", operands, alpha=alpha, **options, **CONTRIB)
    for info in () if has_ranks else model.graph.input:
        info.type.tensor_type.ClearField("shape")
    assert_same(run_compiled(model, feed), [expected])
    assert_same(run_onnxruntime(model, feed), [expected])


@pytest.mark.parametrize("op_type", ["FusedMatMul", "TransposeMatMul"])
@pytest.mark.parametrize(("a", "b"), [(normal(8), X), (normal(4, 1, 8, 5), X)])
def test_matmul_broadcasts_and_leaves_a_vector_as_it_is(op_type, a, b):
    assert_node_agrees(op_type, a, b, transA=1, transB=1, **CONTRIB)
