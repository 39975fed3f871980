"""Which weights stay narrow, and which are stored once."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from calrt_async.errors import ModelError
from tests.support.closeness import assert_close
from tests.support.differential import assert_same, normal, whole
from tests.support.engine import compile_model, run_guarded
from tests.support.models import node_model, run_compiled, run_reference
from tests.support.narrow import CONTRIB, contrib_model, quantized

node = helper.make_node


def test_bias_activation_and_residual_finish_a_quantized_product():
    w, feed, bias = quantized(64, 64), {"x": normal(3, 64)}, normal(64)
    nodes = [
        w.product("x", "a", "bias"),
        node("Relu", ["a"], ["b"]),
        node("Add", ["b", "x"], ["y"]),
    ]
    program = compile_model(contrib_model(nodes, feed, ["y"], w.constants | {"bias": bias}))
    (y,), kinds = run_guarded(program, feed)
    assert kinds == ["matmul"]
    assert program.weights.nbytes < w.weights.nbytes / 5
    assert_close(y, np.maximum(feed["x"] @ w.weights + bias, 0) + feed["x"])


@pytest.mark.parametrize("zeros", [None, "real"])
def test_quantized_product_of_halves(zeros):
    w, x = quantized(64, 64, zeros=zeros, dtype=np.float16), normal(3, 64).astype(np.float16)
    model = contrib_model([w.product("x", "y")], {"x": x}, ["y"], w.constants)
    (y,), kinds = run_guarded(compile_model(model), {"x": x})
    assert "numpy" not in kinds
    assert_same([y], [(x @ w.weights).astype(np.float16)], 1e-3)


def test_constants_of_the_wrong_shape_are_refused():
    w, feed = quantized(64, 5), {"x": normal(3, 64)}
    constants = w.constants | {"scales": w.constants["scales"][:4]}
    with pytest.raises(ModelError, match="the scales"):
        run_compiled(contrib_model([w.product("x", "y")], feed, ["y"], constants), feed)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_blocked_dequantization_before_a_product_stays_narrow(dtype, has_zeros):
    codes, zeros = (whole(0, 255, *shape).astype(dtype) for shape in ((125, 64), (4, 64)))
    constants = {"codes": codes, "scales": normal(4, 64)} | ({"zeros": zeros} if has_zeros else {})
    nodes = [
        node("DequantizeLinear", constants, ["w"], axis=0, block_size=32),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    feed = {"x": normal(3, 125)}
    model = contrib_model(nodes, feed, ["y"], constants)
    program = compile_model(model)
    assert program.weights.nbytes < 1.3 * codes.size
    assert_close(run_guarded(program, feed)[0], run_reference(model, feed))


@pytest.mark.parametrize("op_type", ["MatMul", "Gemm"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_stay_halves(dtype, op_type):
    w, feed = normal(256, 256).astype(dtype), {"x": normal(3, 256).astype(dtype)}
    program = compile_model(node_model(op_type, feed, constants={"w": w}))
    assert program.weights.nbytes == w.nbytes
    expected = (feed["x"].astype(np.float64) @ w.astype(np.float64)).astype(dtype)
    assert_same(run_guarded(program, feed)[0], [expected], 1e-2)


@pytest.mark.parametrize("odd", [1 + 2**-20, 1e10, 1e-10])
def test_one_weight_that_no_half_holds_keeps_all_wide(odd):
    w, feed = normal(256, 256).round(), {"x": np.eye(256, dtype=np.float32)}
    w[-1, -1] = odd
    program = compile_model(node_model("MatMul", feed, constants={"w": w}))
    np.testing.assert_array_equal(run_guarded(program, feed)[0][0], w)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("differs", [False, True])
def test_a_table_and_a_copy_of_its_transpose_are_stored_once(differs, dtype):
    table, feed = normal(128, 40).astype(dtype), {"i": np.array([[0, -1]])}
    w = table.T.copy()
    w[-1, -1] += differs
    nodes = [node("Gather", ["table", "i"], ["rows"]), node("MatMul", ["rows", "w"], ["y"])]
    program = compile_model(contrib_model(nodes, feed, ["rows", "y"], {"table": table, "w": w}))
    (rows, y), _ = run_guarded(program, feed)
    assert program.weights.nbytes == table.nbytes * (1 + differs)
    np.testing.assert_array_equal(rows, table[feed["i"]], strict=True)
    assert_same([y], [rows @ w], 1e-3)


@pytest.mark.parametrize("level", [0, 4])
def test_a_quantized_table_behind_a_reshape_is_stored_once(level):
    w, feed = quantized(64, 128, zeros="packed"), {"i": np.array([5, 127])}
    inputs = ["table", "i", "scales", "zeros"]
    nodes = [
        node("Reshape", ["codes", "flat"], ["table"]),
        node("GatherBlockQuantized", inputs, ["rows"], domain=CONTRIB, **w.attributes),
        w.product("rows", "y", accuracy_level=level),
    ]
    constants = w.constants | {"flat": np.array([128, -1])}
    program = compile_model(contrib_model(nodes, feed, ["rows", "y"], constants))
    (rows, y), _ = run_guarded(program, feed)
    assert program.weights.nbytes < 1.1 * sum(x.nbytes for x in w.constants.values())
    np.testing.assert_array_equal(rows, w.weights.T[feed["i"]])
    assert_same([y], [rows @ w.weights], 1e-2 if level else 1e-5)
