"""Products and look-ups on weights that stay narrow, against plain numpy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import helper

from calrt_async.errors import InputError
from calrt_async.kernels.target import target
from tests.support.closeness import assert_close
from tests.support.engine import compile_model, random, run_guarded, run_native
from tests.support.models import node_model
from tests.support.narrow import CONTRIB, contrib_model, quantized

FORMATS = [
    {"bits": 4, "block": 32, "scales": bfloat16},
    {"bits": 4, "block": 256, "zeros": "packed"},
    {"bits": 8, "block": 32, "zeros": "real", "scales": np.float16},
    {"bits": 2, "block": 16},
]
ROWS = (1, 2, 3, 4, 5, 6, 8, 9, 17, 50)


def multiplier(w, **attributes):
    """A function of any number of rows."""
    feed = {"x": random(1, len(w.weights))}
    model = contrib_model([w.product("x", "y", **attributes)], feed, ["y"], w.constants)
    return on_any_rows(model)


def on_any_rows(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    program = compile_model(model)

    def run(x):
        (y,), kinds = run_guarded(program, {"x": x})
        assert "numpy" not in kinds
        return y

    return run


def assert_rows_keep_their_bits(multiply, x, expected):
    together = multiply(x)
    assert_close(together, expected)
    for rows in ROWS:
        np.testing.assert_array_equal(multiply(x[-rows:]), together[-rows:])


def rounded(x, group):
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % group))).reshape(len(x), -1, group)
    largest = abs(groups).max(2, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / largest))
    return (codes * largest / 127).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (7, 1), (4500, 70), (320, 200)])
@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("level", [0, 4])
def test_quantized_product(level, options, depth, columns):
    w, x = quantized(depth, columns, **options), random(61, depth)
    seen = rounded(x, min(options["block"], 32)) if level else x
    assert_rows_keep_their_bits(multiplier(w, accuracy_level=level), x, seen @ w.weights)


@pytest.mark.parametrize("options", FORMATS)
def test_float32_arithmetic_has_the_bits_of_a_float32_product(options):
    w, x = quantized(96, 70, **options), random(3, 96)
    plain = run_native(node_model("MatMul", {"x": x}, constants={"w": w.weights}), {"x": x})
    np.testing.assert_array_equal(multiplier(w)(x), plain)


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_sums_of_bytes_do_not_overflow(options, code):
    w = quantized(256, 3, **options)
    w.constants["codes"][...] = code
    x = np.float32([[1] * 256, [-1] * 256])
    assert_close(multiplier(w, accuracy_level=4)(x), multiplier(w)(x))


def test_rounding_keeps_zeros_and_shows_what_is_not_finite():
    w, x = quantized(64, 5, **FORMATS[0]), random(5, 64)
    x[0], x[1, 40], x[2, 3], x[3] = 0, np.nan, -np.inf, 1e-42
    y = multiplier(w, accuracy_level=4)(x)
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
    assert abs(y[3]).max() < 1e-30
    assert_close(y[4:], rounded(x[4:], 32) @ w.weights)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("depth", "columns"), [(301, 250), (4500, 64)])
def test_float32_weights_that_halves_hold_keep_their_bits(dtype, depth, columns):
    w, x = random(depth, columns, dtype=dtype).astype(np.float32), random(61, depth)
    model = node_model("MatMul", {"x": x}, constants={"w": w})
    if dtype is bfloat16 or target().converts_halves:
        assert compile_model(model).weights.nbytes < 0.55 * w.nbytes
    fed = {"x": x, "w": w}
    wide = run_native(node_model("MatMul", fed), fed)
    multiply = on_any_rows(model)
    np.testing.assert_array_equal(multiply(x), wide)
    assert_rows_keep_their_bits(multiply, x, x @ w)


@pytest.mark.parametrize(("side", "group"), [(3, 1), (12, 2)])
def test_convolution_on_halves(side, group):
    w = random(128, 130, 2, 2, dtype=bfloat16).astype(np.float32)
    fed = {"x": random(1, 130 * group, side, side), "w": w}
    model = node_model("Conv", {"x": fed["x"]}, constants={"w": w}, group=group)
    assert compile_model(model).weights.nbytes < 0.55 * w.nbytes
    wide = run_native(node_model("Conv", fed, group=group), fed)
    np.testing.assert_array_equal(run_native(model, fed), wide)


@pytest.mark.parametrize("options", FORMATS[:2])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_look_up_in_a_quantized_table(options, dtype):
    w, feed = quantized(512, 70, **options), {"i": np.arange(-72, 72, dtype=dtype).reshape(2, -1)}
    constants = w.constants | {"codes": w.constants["codes"].reshape(70, -1)}
    inputs = ["codes", "i", *list(constants)[1:]]
    node = helper.make_node("GatherBlockQuantized", inputs, ["y"], domain=CONTRIB, **w.attributes)
    table, nothing = w.weights.T, np.zeros((2, 512), np.float32)
    expected = np.concatenate([nothing, table, table, nothing]).reshape(2, 72, 512)
    y = run_native(contrib_model([node], feed, ["y"], constants), feed)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("count", "fits"), [(70, np.float32), (250, bfloat16)])
def test_look_up_in_the_weights_of_a_product(count, fits):
    table = random(count, 301, dtype=fits).astype(np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "i"], ["rows"]),
        helper.make_node("Transpose", ["table"], ["w"]),
        helper.make_node("MatMul", ["rows", "w"], ["y"]),
    ]
    feed = {"i": np.arange(-count, count)}
    program = compile_model(contrib_model(nodes, feed, ["rows", "y"], {"table": table}))
    assert program.weights.nbytes < 1.2 * table.size * np.dtype(fits).itemsize
    (rows, y), _ = run_guarded(program, feed)
    np.testing.assert_array_equal(rows, table[feed["i"]])
    assert_close(y, rows @ table.T)
    for wrong in (1, -1):
        with pytest.raises(InputError, match="out of range"):
            run_guarded(program, {"i": feed["i"] + wrong})
