import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import ModelError
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import assert_node_agrees, normal, run_outputs, whole
from tests.support.models import run_reference

BYTES = st.sampled_from([np.uint8, np.int8])
SIZES = st.integers(1, 9)
STEP = np.float32(1 / 64)


def codes(dtype, *shape, seed=0):
    return whole(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype, seed=seed)


@given(
    dtype=st.sampled_from([np.uint8, np.int8, np.uint16, np.int16]),
    shape=st.lists(SIZES, min_size=2, max_size=4),
    axis=st.integers(-2, 1),
    grain=st.sampled_from(["tensor", "axis", "block"]),
)
def test_quantize_and_dequantize_at_every_granularity(dtype, shape, axis, grain):
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // 2)
    parameters = {"tensor": [], "axis": [shape[axis]], "block": blocked}[grain]
    scale, zero = np.abs(normal(*parameters)) / 50 + STEP, codes(dtype, *parameters)
    options = {"axis": axis, "block_size": 2 * (grain == "block"), "oracle": run_reference}
    assert_node_agrees("QuantizeLinear", 3 * normal(*shape), scale, zero, **options)
    assert_node_agrees("DequantizeLinear", codes(dtype, *shape, seed=1), scale, zero, **options)


def test_quantize_rounds_ties_to_even_before_the_zero_point_and_saturates():
    x = np.float32([0.5, 1.5, 2.5, -0.5, 1e30, -np.inf])
    (y,) = run_outputs("QuantizeLinear", x, np.float32(1), np.uint8(1))
    assert_close(y, np.uint8([1, 3, 3, 1, 255, 0]), OPERATOR)


@pytest.mark.parametrize("x", [normal(3, 7), np.abs(normal(9)), -np.abs(normal(9)), 0 * normal(4)])
def test_dynamic_quantization(x):
    assert_node_agrees("DynamicQuantizeLinear", x, outputs=3)


@given(left=BYTES, right=BYTES, sizes=st.tuples(SIZES, SIZES, SIZES), by_line=st.booleans())
def test_integer_product_is_exact(left, right, sizes, by_line):
    rows, inner, columns = sizes
    a, b = codes(left, 2, rows, inner), codes(right, inner, columns)
    a_zero, b_zero = codes(left, *[rows][:by_line]), codes(right, *[columns][:by_line], seed=1)
    expected = (a.astype(np.int32) - a_zero[..., None]) @ (b.astype(np.int32) - b_zero)
    assert_close(run_outputs("MatMulInteger", a, b, a_zero, b_zero), [expected], OPERATOR)


def test_integer_product_does_not_saturate_pairs():
    a, b = np.full((1, 4096), 255, np.uint8), np.full((4096, 1), -128, np.int8)
    assert run_outputs("MatMulInteger", a, b)[0].item() == -255 * 128 * 4096


@given(sizes=st.tuples(SIZES, SIZES, SIZES), by_column=st.booleans())
def test_quantized_product(sizes, by_column):
    rows, inner, columns = sizes
    shape = [columns][:by_column]
    a = (codes(np.uint8, rows, inner), STEP, np.uint8(120))
    b_scale = STEP / 4 * whole(1, 3, *shape).astype(np.float32)
    b = (codes(np.uint8, inner, columns, seed=1), b_scale, codes(np.uint8, *shape, seed=2))
    assert_node_agrees("QLinearMatMul", *a, *b, 4 * STEP, np.uint8(128))


@given(
    group=st.integers(1, 3),
    stride=st.integers(1, 2),
    pads=st.lists(st.integers(0, 2), min_size=4, max_size=4),
    by_channel=st.booleans(),
)
def test_quantized_convolutions_pad_with_the_zero_point(group, stride, pads, by_channel):
    x, w = codes(np.uint8, 2, 2 * group, 6, 5), codes(np.uint8, 3 * group, 2, 3, 2)
    x_zero, w_zero, bias = np.uint8(100), np.uint8(130), whole(-999, 999, 3 * group, dtype=np.int32)
    w_scale = STEP / 4 * whole(1, 3, *[3 * group][:by_channel]).astype(np.float32)
    geometry = {"group": group, "strides": [stride, 1], "pads": pads}
    assert_node_agrees("ConvInteger", x, w, x_zero, w_zero, **geometry)
    operands = (x, STEP, x_zero, w, w_scale, w_zero, 16 * STEP, np.uint8(128), bias)
    assert_node_agrees("QLinearConv", *operands, **geometry)


MATRIX, IMAGE, FILTERS = codes(np.uint8, 3, 3), codes(np.uint8, 1, 2, 4), codes(np.int8, 3, 2, 1)
QUANTIZED_CONV = (IMAGE, STEP, np.uint8(0), FILTERS, STEP, np.int8(0), STEP, np.uint8(0))


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("QuantizeLinear", (normal(2, 3), normal(2))),
        ("QuantizeLinear", (normal(2, 3), normal(3), np.uint8([1, 2]))),
        ("QuantizeLinear", (normal(2, 3), STEP, np.int64(0))),
        ("DequantizeLinear", (MATRIX, STEP, np.int8(0))),
        ("DequantizeLinear", (normal(3), STEP)),
        ("DynamicQuantizeLinear", (MATRIX,)),
        ("MatMulInteger", (MATRIX, MATRIX[:2])),
        ("MatMulInteger", (MATRIX, MATRIX, None, np.uint8([1, 2]))),
        ("MatMulInteger", (MATRIX, MATRIX.astype(np.int16))),
        ("ConvInteger", (IMAGE, FILTERS[:, :1])),
        ("ConvInteger", (IMAGE, FILTERS, np.uint8([1, 2]))),
        ("QLinearConv", (*QUANTIZED_CONV, np.int32([1, 2]))),
        ("QLinearConv", (*QUANTIZED_CONV, np.int64([1, 2, 3]))),
        ("QLinearConv", (*QUANTIZED_CONV[:4], normal(2), *QUANTIZED_CONV[5:])),
    ],
)
def test_inconsistent_inputs_are_refused(op_type, inputs):
    with pytest.raises(ModelError):
        run_outputs(op_type, *inputs)
