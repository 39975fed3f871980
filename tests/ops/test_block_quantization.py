import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from calrt_async.errors import InputError, ModelError, UnsupportedError
from tests.support.contrib import assert_agrees_on_kernels
from tests.support.differential import (
    assert_node_agrees,
    assert_same,
    normal,
    positional_model,
    run_outputs,
    whole,
)
from tests.support.models import run_compiled, run_onnxruntime
from tests.support.narrow import CONTRIB, pack_fields, quantized

PRODUCT = {"K": 40, "N": 5, "block_size": 16, "domain": CONTRIB}
A, B, SCALES = normal(2, 40), whole(0, 255, 5, 3, 8, dtype=np.uint8), normal(5, 3) / 16


@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_product(bits, zeros):
    w = quantized(40, 5, bits, 16, zeros).constants
    inputs = (normal(3, 2, 40), w["codes"], w["scales"], w.get("zeros"), None, normal(5))
    assert_node_agrees("MatMulNBits", *inputs, bits=bits, **PRODUCT)


@pytest.mark.parametrize("shape", [(5, 3), (15,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_product_with_real_zero_points(dtype, shape):
    reals = [x.astype(dtype) for x in (A, normal(*shape) / 16, 7 + normal(*shape, seed=1))]
    model, feed = positional_model("MatMulNBits", (reals[0], B, *reals[1:]), **PRODUCT)
    tolerance = 1e-2 if dtype == np.float16 else 1e-4
    assert_same(run_compiled(model, feed), run_onnxruntime(model, feed), tolerance)


def test_product_whose_depths_each_name_their_block():
    b, groups = whole(0, 255, 5, 3, 8, dtype=np.uint8), whole(0, 2, 48, dtype=np.int32)
    options = PRODUCT | {"K": 48}
    assert_node_agrees("MatMulNBits", normal(2, 48), b, SCALES, None, groups, **options)
    with pytest.raises(InputError, match="g_idx"):
        run_outputs("MatMulNBits", normal(2, 48), b, SCALES, None, groups + 1, **options)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_product_with_a_code_book(quant_type):
    x, weights = normal(2, 3, 7), (whole(0, 255, 39, dtype=np.uint8), normal(5))
    options = {"K": 7, "N": 11, "block_size": 16, "quant_type": quant_type}
    assert_agrees_on_kernels("MatMulBnb4", x, *weights, **options)
    options["domain"] = CONTRIB
    assert_node_agrees("MatMulBnb4", x, *weights, **options)
    with pytest.raises(ModelError, match="absmax has 4"):
        run_outputs("MatMulBnb4", x, weights[0], normal(4), **options)

    # Without `transB`, ONNX Runtime's CPU kernel departs from the operator's documentation.
    identity = positional_model("MatMulBnb4", (np.eye(7, dtype=np.float32), *weights), **options)
    (matrix,), x = run_onnxruntime(*identity), normal(2, 11)
    assert_same(run_outputs("MatMulBnb4", x, *weights, transB=0, **options), [x @ matrix.T])


def test_empty_weights_leave_the_bias():
    assert_node_agrees("MatMulNBits", A, B[:0], SCALES[:0], None, None, normal(5), **PRODUCT)


@pytest.mark.parametrize(
    ("inputs", "attributes", "error", "message"),
    [
        ((A, B, SCALES), {"weight_prepacked": 1}, UnsupportedError, "prepacked"),
        ((A, B, SCALES), {"bits": 3}, UnsupportedError, "bits is 3"),
        ((A, B, SCALES), {"from_a_later_release": 1}, ModelError, "from_a_later_release"),
        ((A, B, SCALES), {"block_size": 24}, ModelError, "power of two"),
        ((A, B, SCALES), {"accuracy_level": 5}, ModelError, "accuracy_level"),
        ((A[:, :39], B, SCALES), {}, ModelError, "cannot be multiplied"),
        ((A, B[:, :2], SCALES), {}, ModelError, "B has shape"),
        ((A, B, SCALES[:4]), {}, ModelError, "the scales"),
        ((A, B, SCALES, B[:, 0, :3]), {}, ModelError, "the zero points"),
        ((A, B, SCALES, None, None, normal(1)), {}, ModelError, "the bias"),
    ],
)
def test_product_that_is_refused(inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_outputs("MatMulNBits", *inputs, **PRODUCT | attributes)


INDICES = np.array([[2, -1, 0], [99, -3, -99]])


def assert_gathers_alike(data, scales, zeros, **attributes):
    """ONNX Runtime cannot be fed the narrow types, so the table is a constant."""
    inputs = (data, INDICES, scales, zeros)[: 3 + (zeros is not None)]
    model, feed = positional_model("GatherBlockQuantized", inputs, domain=CONTRIB, **attributes)
    model.graph.initializer.extend(numpy_helper.from_array(feed[x], x) for x in feed if x != "x1")
    for info in [info for info in model.graph.input if info.name != "x1"]:
        model.graph.input.remove(info)
    expected = run_onnxruntime(model, {"x1": INDICES})
    for disable in ((), ("pack",)):
        got = run_compiled(model, feed, disable=disable)
        assert_same(got, expected, 1e-6 if scales.dtype == np.float32 else 1e-3)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("bits", "shape", "dtype"),
    [(4, (5, 40), np.float32), (2, (5, 2, 48), np.float32), (8, (5, 40), np.float16)],
)
def test_gather_from_bytes(bits, shape, dtype, has_zeros):
    scales = normal(*shape[:-1], 3).astype(dtype)
    data, zeros = (pack_fields(whole(0, 2**bits - 1, *x), bits) for x in (shape, scales.shape))
    attributes = {"bits": bits, "block_size": 16, "quantize_axis": -1}
    assert_gathers_alike(data, scales, zeros if has_zeros else None, **attributes)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("gathered", "along"), [(0, 1), (1, 0), (-1, 1), (0, 0)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_from_nibbles(dtype, gathered, along, has_zeros):
    scales = normal(21, 3) if along else normal(2, 35)
    data, zeros = (whole(0, 15, *shape).astype(dtype) for shape in ((21, 35), scales.shape))
    attributes = {"block_size": 16, "gather_axis": gathered, "quantize_axis": along}
    assert_gathers_alike(data, scales, zeros if has_zeros else None, **attributes)


@pytest.mark.parametrize(("block", "scales"), [(16, (5, 3)), (0, (5, 1)), (0, (1, 1))])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_gather_from_narrow_floats(dtype, block, scales):
    assert_gathers_alike(normal(5, 40).astype(dtype), normal(*scales), None, block_size=block)


@pytest.mark.parametrize(
    ("rest", "attributes", "message"),
    [
        ((SCALES[:, :2],), {}, "the scales"),
        ((SCALES, B[:, 0, :3]), {}, "the zero points"),
        ((SCALES,), {"gather_axis": 1}, "gather_axis"),
        ((SCALES,), {"quantize_axis": 2}, "out of range"),
        ((SCALES,), {"bits": 3}, "bits"),
        ((SCALES,), {"block_size": 0}, "power of two"),
    ],
)
def test_gather_that_is_refused(rest, attributes, message):
    options = {"block_size": 16, "domain": CONTRIB} | attributes
    with pytest.raises(ModelError, match=message):
        run_outputs("GatherBlockQuantized", B.reshape(5, -1), INDICES, *rest, **options)
